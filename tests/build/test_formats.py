"""FP8, MXFP4 and compressed-tensors checkpoints give the logprobs of their dequantised models, or are refused."""

import shutil
from functools import cache

import numpy as np
import pytest

from logitrt import LoRARequest, SamplingParams
from logitrt.build.weights.checkpoint import Checkpoint
from logitrt.build.weights.quantization import read_quantization
from logitrt.build.weights.tensors import read_pieces
from logitrt.plugins.gemm.formats import LinearFormat
from support.adapters import peft_logprobs, peft_model, save_adapter
from support.checkpoints import edit_json, random_model
from support.formats import MXFP4, QUANTISED, compressed, fp8, fp8_group, int4_group, load_tensors, save_named
from support.four_bit import TWIN
from support.marks import long_except
from support.reference import TOLERANCE, assert_as_close_as_transformers, assert_matches, random_ids
from support.same_bits import assert_same_bits_everywhere

PARAMS = SamplingParams(max_tokens=3, logprobs=2, prompt_logprobs=2, ignore_eos=True)
ONE_OF_EACH = ("fp8-blocks", "compressed-mixed", "mxfp4")


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    return cache(lambda name, seed=0: save_named(tmp_path_factory.mktemp(name), name, seed))


@pytest.fixture
def damaged(quantised, tmp_path):
    """A copy of a checkpoint, in which each named tensor is what a function makes of it, or is left out for None."""
    from safetensors.torch import save_file

    def make(name, changes):
        folder = shutil.copytree(quantised(name), tmp_path / "model")
        tensors = load_tensors(folder)
        for key, change in changes.items():
            old = tensors.pop(key, None)
            if change:
                tensors[key] = change(old).contiguous()
        save_file(tensors, folder / "model.safetensors")
        return folder

    return make


def check(llm, folder):
    assert_matches(folder, llm.generate(random_ids(40), PARAMS), top=2, prompt_top=2)


def read_weights(folder, **options):
    pieces = Checkpoint(folder, **options).pieces
    return {name: np.concatenate([rows for _, rows in read_pieces(parts)]) for name, parts in pieces.items()}


@pytest.mark.parametrize(
    "name", long_except(QUANTISED, *ONE_OF_EACH, "fp8-tensor", "fp8-hybrid", "fp8-latent", "compressed-int4-reordered")
)
def test_logprobs_are_the_dequantised_models(open_llm, quantised, name):
    check(open_llm(quantised(name)), quantised(name))


@pytest.mark.parametrize("name", long_except(QUANTISED, "mxfp4"))
def test_bits_are_the_same_generated_and_rescored(open_llm, quantised, name):
    assert_same_bits_everywhere(lambda **options: open_llm(quantised(name), deterministic=True, **options), crowd=3)


@pytest.mark.long
@pytest.mark.parametrize("name", [*ONE_OF_EACH, "fp8-latent", "compressed-int4-reordered"])
def test_on_a_gpu_before_and_after_new_weights(open_gpu, open_float32, quantised, name):
    llm = open_gpu(quantised(name))
    if open_float32.is_half and name != "fp8-blocks":
        pytest.skip("in float16, no tolerance covers a token whose routing was nearly tied")
    check(llm, quantised(name))
    llm.update_weights(load_tensors(quantised(name, seed=1)))
    check(llm, quantised(name, seed=1))


@pytest.mark.long
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_half_precision_on_a_gpu_is_as_close_as_transformers_and_repeats(somewhere, open_llm, quantised, name):
    def open_one(**options):
        return open_llm(quantised(name), backend="cublas", dtype="bfloat16", deterministic=True, **options)

    assert_as_close_as_transformers(open_one(max_num_tokens=64), quantised(name), "bfloat16")
    assert_same_bits_everywhere(open_one, crowd=2)


def test_each_linear_keeps_the_format_that_the_checkpoint_gave_it(quantised):
    blocks = LinearFormat("fp8", 32)
    whole_rows = LinearFormat("fp8", 64)
    int4 = LinearFormat("int4", 32)
    assert [dict(layer.formats) for layer in Checkpoint(quantised("compressed-mixed")).spec.layers] == [
        {"up": int4, "down": blocks},
        {"out": whole_rows, "up": int4, "down": blocks},  # V is in floats, so Q and K join it there
        {"qkv": blocks, "out": whole_rows, "up": int4},
    ]


@pytest.mark.parametrize("name", long_except(QUANTISED, *ONE_OF_EACH, "fp8-stacked-experts"))
def test_a_dequantised_checkpoint_is_its_twin(quantised, name):
    """That is what an adapter is merged into."""
    assert Checkpoint(quantised(name), dequantise=True).spec == Checkpoint(quantised(name) / TWIN).spec
    np.testing.assert_equal(read_weights(quantised(name), dequantise=True), read_weights(quantised(name) / TWIN))


@pytest.mark.parametrize("name", long_except(QUANTISED, "compressed-mixed"))
def test_new_weights_as_a_trainers_tensors_and_as_a_folder(open_llm, quantised, name):
    llm = open_llm(quantised(name))
    llm.update_weights(iter(load_tensors(quantised(name, seed=1)).items()))
    check(llm, quantised(name, seed=1))
    llm.update_weights(quantised(name))
    check(llm, quantised(name))


def test_an_update_that_cannot_be_held_is_refused_and_changes_nothing(open_llm, quantised):
    import torch

    llm = open_llm(quantised("fp8-blocks"))
    new = load_tensors(quantised("fp8-blocks", seed=1))
    weight = "model.layers.1.mlp.up_proj.weight"
    scales = f"{weight}_scale_inv"
    not_a_number = torch.full_like(new[weight].float(), torch.nan).to(new[weight].dtype)
    for update, message in [
        ({weight: new[weight].float()}, "up_proj is given in floats, but this model holds it in fp8"),
        ({weight: new[weight]}, "up_proj in FP8, but lacks its weight_scale_inv"),
        ({scales: new[scales]}, "up_proj.weight_scale_inv"),
        (new | {weight: not_a_number}, "up_proj.weight has values that are not finite"),
        (quantised("fp8-blocks") / TWIN, "another model"),
    ]:
        with pytest.raises(ValueError, match=message):
            llm.update_weights(update)
    check(llm, quantised("fp8-blocks"))


@pytest.mark.parametrize("name", long_except(ONE_OF_EACH, "fp8-blocks"))
def test_a_request_may_have_an_adapter(open_llm, quantised, tmp_path, name):
    twin = quantised(name) / TWIN
    adapter = save_adapter(twin, tmp_path / "adapter", target_modules=["q_proj", "o_proj"])
    llm = open_llm(quantised(name), enable_lora=True)
    ids = random_ids(30)
    score = llm.score(ids, full=True, lora_request=LoRARequest("adapter", 1, str(adapter)))
    np.testing.assert_allclose(score.distribution, peft_logprobs(peft_model(twin, adapter), ids[:-1]), atol=TOLERANCE)
    check(llm, quantised(name))


UP = "model.layers.0.mlp.up_proj"
EXPERT = "model.layers.1.mlp.experts.2.up_proj"
STACK = "model.layers.0.mlp.experts.down_proj"


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("fp8-blocks", {f"{UP}.weight_scale_inv": None}, "up_proj in FP8, but lacks"),
        ("fp8-blocks", {f"{UP}.weight_scale_inv": lambda old: old.T}, r"\[1, 2\], but .* calls for \[2, 1\]"),
        ("fp8-blocks", {f"{UP}.weight_scale_inv": lambda old: old.byte()}, "weight_scale_inv uint8"),
        ("fp8-blocks", {f"{UP}.weight_scale_inv": lambda old: old / 0}, "weight_scale_inv has values that are not"),
        ("fp8-blocks", {f"{UP}.weight_scale_inv": lambda old: old + 255}, "not below 255"),
        ("fp8-blocks", {f"{UP}.weight": lambda old: old.float()}, "up_proj.weight_scale_inv, which its config has no"),
        ("fp8-blocks", {f"{UP}.weight": lambda old: old[:-1]}, r"up_proj.weight \[159, "),
        ("compressed-int4", {f"{UP}.weight_shape": lambda old: old.flip(0)}, r"weight_shape is \[64, 192\]"),
        ("compressed-int4", {f"{UP}.weight_scale": lambda old: old.repeat(1, 2)}, r"calls for \[192, 1\]"),
        ("compressed-int4", {f"{UP}.weight_packed": lambda old: old.repeat(1, 2)}, r"calls for int32 \[192, 8\]"),
        ("compressed-int4-reordered", {f"{EXPERT}.weight_zero_point": None}, "lacks .*weight_zero_point"),
        ("compressed-int4-reordered", {f"{EXPERT}.weight_g_idx": None}, "lacks .*weight_g_idx"),
        ("compressed-int4-reordered", {f"{EXPERT}.weight_g_idx": lambda old: old * 0}, "does not agree"),
        ("compressed-int4-reordered", {f"{EXPERT}.weight_g_idx": lambda old: old.flip(0)}, "differ in g_idx"),
        ("mxfp4", {f"{STACK}_scales": None}, "lacks .*down_proj_scales"),
        ("mxfp4", {f"{STACK}_scales": lambda old: old | 255}, "down_proj_scales gives weights that are not finite"),
        ("mxfp4", {f"{STACK}_blocks": lambda old: old.flatten(2)}, "but mxfp4 calls for"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(damaged, name, changes, message):
    with pytest.raises(ValueError, match=message):
        read_weights(damaged(name, changes))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("fp8-blocks", None, "in FP8, but config.json has no quantization_config"),
        ("fp8-blocks", MXFP4, r"in FP8, which its quantization_config \(mxfp4\) does not describe"),
        ("fp8-blocks", fp8(weight_block_size=[64, 64]), "FP8 scheme calls for"),
        ("compressed-int4", compressed(fp8_group(strategy="channel")), "in pack-quantized integers, which"),
        ("compressed-int4-reordered", compressed(int4_group(group_size=32, actorder="group")), "symmetric=True"),
        ("compressed-int4-reordered", compressed(int4_group(group_size=32, symmetric=False)), "and actorder"),
    ],
)
def test_a_config_that_does_not_describe_its_tensors_is_refused(damaged, name, settings, message):
    folder = damaged(name, {})
    edit_json(folder / "config.json", quantization_config=settings)
    with pytest.raises(ValueError, match=message):
        Checkpoint(folder)


def test_what_older_versions_of_compressed_tensors_saved_besides(quantised, damaged):
    import torch

    changes = {
        f"{UP}.weight_zero_point": lambda _: torch.zeros(192, 1, dtype=torch.int8),
        f"{UP}.weight_g_idx": lambda _: torch.full((64,), -1, dtype=torch.int32),
    }
    np.testing.assert_equal(
        read_weights(damaged("compressed-int4", changes)), read_weights(quantised("compressed-int4"))
    )


@pytest.mark.long
def test_lm_eval_counts_weights_and_not_their_scales(open_llm, quantised, tiny):
    pytest.importorskip("lm_eval")
    from logitrt.api.lm_eval import LogitrtLM

    info = LogitrtLM(open_llm(quantised("compressed-mixed"), tokenizer=tiny())).get_model_info()
    assert info["model_num_parameters"] == random_model(QUANTISED["compressed-mixed"][0]).num_parameters()


def test_a_module_that_actorder_never_calibrated_keeps_its_order(damaged):
    changes = {"model.layers.0.self_attn.o_proj.weight_g_idx": lambda old: old * 0 - 1}
    order = read_weights(damaged("compressed-int4-reordered", changes))["layers.0.out.order"]
    assert order.tolist() == list(range(64))


def with_weights(group, **changes):
    return compressed(group | {"weights": group["weights"] | changes})


FP8_ROWS = fp8_group(strategy="channel")
INT4_GROUPS = int4_group(strategy="group", group_size=128)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "fbgemm_fp8"}, "'fbgemm_fp8'; these are supported: .*compressed-tensors"),
        (fp8(fmt="e5m2"), "fmt='e5m2'"),
        (fp8(expert_dtype="fp4"), "expert_dtype='fp4'"),
        (fp8(modules_to_convert=["embed_tokens"]), "modules_to_convert"),
        (fp8(weight_block_size=[128]), r"weight_block_size=\[128\]"),
        (fp8(weight_block_size=[128, 16]), "multiple of 32"),
        (fp8(rotation="hadamard"), "rotation='hadamard'"),
        (MXFP4 | {"group_size": 16}, "group_size=16"),
        (compressed(FP8_ROWS, format="nvfp4-pack-quantized"), "format='nvfp4-pack-quantized'"),
        (compressed(FP8_ROWS, quantization_status="calibration"), "quantization_status"),
        (compressed(FP8_ROWS, sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (compressed(FP8_ROWS, transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (compressed(FP8_ROWS, moe_sparsity_config={"method": "reap"}), "moe_sparsity_config"),
        (compressed(FP8_ROWS, config_groups={}), "config_groups"),
        (compressed(FP8_ROWS | {"weights": None}), r"\(group_0\) with weights=None"),
        (compressed(FP8_ROWS | {"output_activations": FP8_ROWS["weights"]}), "output_activations"),
        (compressed(FP8_ROWS, INT4_GROUPS | {"format": "marlin-24"}), r"\(group_1\) with format='marlin-24'"),
        (compressed(INT4_GROUPS | {"input_activations": FP8_ROWS["weights"]}), "input_activations"),
        (with_weights(FP8_ROWS, num_bits=4), "type='float' and num_bits=4"),
        (with_weights(FP8_ROWS, symmetric=False), "symmetric=False"),
        (with_weights(FP8_ROWS, scale_dtype="torch.uint8"), "scale_dtype"),
        (with_weights(FP8_ROWS, dynamic=True), "dynamic=True"),
        (with_weights(INT4_GROUPS, num_bits=8), "type='int' and num_bits=8"),
        (with_weights(INT4_GROUPS, strategy="tensor"), "strategy='tensor'"),
        (with_weights(INT4_GROUPS, group_size=16), "group_size=16"),
    ],
)
def test_another_scheme_is_refused_by_name(settings, message):
    with pytest.raises(ValueError, match=message):
        read_quantization(settings)
