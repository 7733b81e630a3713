"""Real TensorRT plans, which TensorRT-RTX builds with no GPU."""

import re
from functools import cache

import onnx
import pytest

from logitrt.build.builder import build_engine
from logitrt.build.engine.folder import EngineFolder
from logitrt.build.families import describe
from logitrt.build.graphs.onnx_plan import plan_graph
from logitrt.build.graphs.tensorrt import LM_HEAD_WITH_PLUGIN, PlanRecipe, TensorRtError, import_tensorrt, plan_recipes
from logitrt.build.model.segments import segments
from logitrt.build.model.stages import lm_head_stage
from logitrt.utils.arrays import DTYPES
from support.checkpoints import CONFIGS
from support.vision_models import vision_config

trt = pytest.importorskip("tensorrt_rtx")
build_once = cache(lambda recipe: recipe.build(trt))  # families share most graphs


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["llama", "gpt2", "neox"])
def test_every_stage_builds(name, dtype):
    recipes = plan_recipes(trt, describe(CONFIGS[name]), dtype, 512)
    assert list(recipes) == ["first", "middle", "last", "head"] and LM_HEAD_WITH_PLUGIN not in recipes
    for recipe in recipes.values():
        onnx.checker.check_model(onnx.load_from_string(recipe.graph), full_check=True)
        plan = recipe.build(trt)
        # These plans describe their operations in text. Type 2 is a sum in fp32; no weight may be copied for it.
        assert set(re.findall(rb"accumulation_type=(\d)", plan)) == {b"2"} or dtype != "float16"
        assert b"tf32=0" in plan and b"TranCast" not in plan


@pytest.mark.parametrize("name", [name for name in CONFIGS if CONFIGS[name]["model_type"] not in ("llama", "gpt2")])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_familys_plans_build(name, dtype):
    for recipe in plan_recipes(trt, describe(CONFIGS[name]), dtype, 64).values():
        onnx.checker.check_model(onnx.load_from_string(recipe.graph), full_check=True)
        assert build_once(recipe)


PUBLISHED_TOWERS = {
    "llava": {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "image_size": 336},
    "idefics3": {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "image_size": 364},
    "gemma3": {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "image_size": 840},
    "qwen2.5-vl": {"hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "window_size": 112},
    "qwen3-vl": {"hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16},
}


@pytest.mark.long
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", PUBLISHED_TOWERS)
def test_a_towers_plans_build_at_its_published_widths(name, dtype):
    spec = describe(vision_config(name, vision_config=PUBLISHED_TOWERS[name] | {"patch_size": 14}))
    recipes = {key: recipe for key, recipe in plan_recipes(trt, spec, dtype, 64).items() if key.startswith("vision_")}
    assert len(recipes) == (5 if spec.num_deepstack_layers else 4)
    for recipe in recipes.values():
        onnx.checker.check_model(onnx.load_from_string(recipe.graph), full_check=True)
        plan = build_once(recipe)
        assert set(re.findall(rb"accumulation_type=(\d)", plan)) == {b"2"} or dtype != "float16"
        assert b"TranCast" not in plan and b"out of bounds [257, 2048]" in plan


def test_a_folder_holds_its_towers_plans_for_any_size_of_step(vision_checkpoint, tmp_path, monkeypatch):
    if import_tensorrt() is not trt:
        pytest.skip("full TensorRT is installed, and would build the folder's plans")
    folder = build_engine(vision_checkpoint("qwen3-vl"), tmp_path / "engine", backend="tensorrt", max_num_tokens=64)
    engine = EngineFolder(folder)
    monkeypatch.delattr(PlanRecipe, "build")
    recipes = plan_recipes(trt, engine.spec, engine.manifest.dtype, 4096)
    for stage in ("first", "middle", "last", "projector", "deepstack"):
        assert engine.plan(recipes[f"vision_{stage}"], trt) == (folder / f"vision_{stage}.plan").read_bytes()


def test_inputs_outputs_and_profiles():
    recipes = plan_recipes(trt, describe(CONFIGS["llama"]), "bfloat16", 1000)

    def signature(stage):
        _builder, network, _config, _parser = recipes[stage].network(trt)
        inputs = [network.get_input(i) for i in range(network.num_inputs)]
        outputs = [network.get_output(i) for i in range(network.num_outputs)]
        return [{tensor.name: (tensor.dtype, *tensor.shape) for tensor in side} for side in (inputs, outputs)]

    half = trt.bfloat16
    full = trt.float32
    assert signature("middle") == [
        {
            "residual": (full, -1, 48),
            "attended": (half, -1, 64),
            "this.out.weight": (half, 48, 64),
            "this.mlp_norm.weight": (full, 48),
            "this.up.weight": (half, 160, 48),
            "this.down.weight": (half, 48, 80),
            "next.attention_norm.weight": (full, 48),
            "next.qkv.weight": (half, 128, 48),
        },
        {"qkv": (half, -1, 128), "next_residual": (full, -1, 48)},
    ]
    assert signature("head") == [
        {"hidden": (half, -1, 48), "head.weight": (half, 512, 48)},
        {"logits": (full, -1, 512)},
    ]
    assert set(re.findall(rb"out of bounds (\[.*?\])", recipes["middle"].build(trt))) == {b"[1, 256]", b"[257, 1000]"}
    assert b"out of bounds [1, 256]" in recipes["head"].build(trt)


def test_the_lm_head_with_the_plugin_feeds_it_fp32_logits():
    spec = describe(CONFIGS["gpt2"])
    (segment,) = segments(lm_head_stage(spec), "float16")
    graph = onnx.load_from_string(plan_graph(segment, lm_head_stage(spec), "float16", with_plugin=True)).graph
    plugin = graph.node[-1]
    assert plugin.op_type == "LogitrtLogprobs"
    assert plugin.input == ["logits", "lm_head_rows", "selected_ids"]
    assert plugin.output == ["records", "normalisers"]
    assert graph.output[0].name == "logits" and graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT


def test_a_folders_plan_is_used_when_it_fits_and_rebuilt_into_the_cache_when_not(tiny, tmp_path, monkeypatch):
    if import_tensorrt() is not trt:
        pytest.skip("full TensorRT is installed, and would build the folder's plans")
    engine = EngineFolder(build_engine(tiny(), tmp_path / "engine", backend="tensorrt", max_num_tokens=64))
    assert sorted(path.stem for path in engine.path.glob("*.plan")) == ["first", "head", "last", "middle"]
    built = []
    monkeypatch.setattr(PlanRecipe, "build", lambda recipe, trt: built.append(recipe) or b"plan %d" % len(built))

    def middle(dtype="float16", tokens=64):
        return engine.plan(plan_recipes(trt, engine.spec, dtype, tokens)["middle"], trt)

    assert middle() == (engine.path / "middle.plan").read_bytes()
    assert [middle("float32"), middle(tokens=65), middle("float32")] == [b"plan 1", b"plan 2", b"plan 1"]
    monkeypatch.setattr(trt, "__version__", "0.0")
    assert middle() == b"plan 3"


def test_a_graph_that_tensorrt_cannot_read_gives_its_reason():
    with pytest.raises(TensorRtError, match="cannot read a stage"):
        PlanRecipe(b"not onnx", 4).build(trt)


def test_a_plan_allocates_nothing_itself_and_is_no_larger_than_a_piece_of_a_step(monkeypatch):
    recipe = plan_recipes(trt, describe(CONFIGS["llama"]), "float32", 8192)["middle"]
    _builder, _network, config, _parser = recipe.network(trt)
    assert config.get_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    assert recipe.profiles[-1].most == 2048
    key = recipe.key(trt)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert b"nvidia_tf32_override=0" in recipe.build(trt) and recipe.key(trt) != key
