"""Writing engine folders, opening them, and the build cache."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from logitrt import LLM, SamplingParams
from logitrt.build import builder
from logitrt.build.builder import build_engine, open_model
from logitrt.build.engine.manifest import Manifest
from logitrt.build.families import describe, gpt2
from logitrt.build.graphs.tensorrt import TensorRtError
from logitrt.build.weights.safetensors_io import encode_tensors
from support.checkpoints import CONFIGS, edit_json, edit_weights
from support.reference import assert_matches

PARAMS = SamplingParams(max_tokens=3, logprobs=1)


@pytest.fixture
def engine(tiny, tmp_path):
    return build_engine(tiny(), tmp_path / "engine", backend="onnxruntime")


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LOGITRT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "engines"


def test_an_engine_stands_alone_and_is_never_written_to(open_llm, tiny, checkpoint, tmp_path):
    built = build_engine(checkpoint, tmp_path / "a" / "b")
    shutil.rmtree(checkpoint)
    moved = built.rename(tmp_path / "moved é")
    before = {path: path.stat().st_mtime_ns for path in [moved, *moved.iterdir()]}
    llm = open_llm(moved)
    assert_matches(tiny(), llm.chat([{"role": "user", "content": "Hi"}], PARAMS), top=1)
    assert before == {path: path.stat().st_mtime_ns for path in [moved, *moved.iterdir()]}
    manifest = json.loads((moved / "manifest.json").read_text())
    assert manifest["format_version"] == 1
    assert {*manifest["files"], "manifest.json"} == {path.name for path in moved.iterdir()}


def test_an_engine_of_links_opens(open_llm, tiny, engine, tmp_path):
    """As the hub's cache lays a model out."""
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(list(engine.iterdir())):
        path.symlink_to(path.rename(tmp_path / "blobs" / str(number)))
    assert_matches(tiny(), open_llm(engine).generate("Hi", PARAMS), top=1)


def test_weights_keep_their_dtype_and_bits(tiny, tmp_path):
    source = tiny("llama", dtype="bfloat16")
    stored = load_file(build_engine(source, tmp_path / "e") / "weights.safetensors")
    original = load_file(source / "model.safetensors")
    joined = np.concatenate([original[f"model.layers.2.self_attn.{part}_proj.weight"] for part in "qkv"])
    assert stored["layers.2.qkv.weight"].tobytes() == joined.tobytes()
    assert sum(array.nbytes for array in stored.values()) == sum(array.nbytes for array in original.values())
    assert Manifest.read(tmp_path / "e").dtype == "bfloat16"


def test_save_writes_what_build_engine_would(open_llm, tiny, tmp_path):
    saved = open_llm(tiny(tokenizer=None), tokenizer=tiny(), max_num_tokens=9).save(tmp_path / "saved")
    assert Manifest.read(saved).max_num_tokens == 9
    assert_matches(tiny(), open_llm(saved).generate("The capital of France is", PARAMS), top=1)


def truncate(path):
    os.truncate(path, path.stat().st_size - 9)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["weights.safetensors", "tokenizer.json", "manifest.json"])
@pytest.mark.parametrize("damage", [truncate, flip_a_bit, Path.unlink])
def test_a_damaged_engine_is_refused_by_the_files_name(engine, name, damage):
    damage(engine / name)
    with pytest.raises(ValueError, match=name):
        LLM(engine)


def test_a_newer_engine_is_refused(engine):
    edit_json(engine / "manifest.json", format_version=99)
    with pytest.raises(ValueError, match=r"format_version 99.*upgrade logitrt"):
        LLM(engine)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model.safetensors").unlink(), r"model\.safetensors is missing"),
        (lambda folder: truncate(folder / "model.safetensors"), r"model\.safetensors is truncated"),
        (lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"), "truncated or damaged"),
        (lambda folder: (folder / "config.json").unlink(), r"neither config\.json"),
        (lambda folder: truncate(folder / "config.json"), r"cannot read .*config\.json"),
        (lambda folder: truncate(folder / "tokenizer.json"), "cannot load the tokenizer"),
        (lambda folder: edit_json(folder / "config.json", intermediate_size=81), r"gate_proj.*calls for \[81, 48\]"),
        (lambda folder: edit_weights(folder, lambda w: w.pop("model.norm.weight")), r"lacks the tensor norm\.weight"),
        (
            lambda f: edit_weights(f, lambda w: w.update({"model.norm.weight": np.ones(48, np.int8)})),
            "norm.weight.* is int8",
        ),
    ],
)
def test_a_bad_checkpoint_is_refused_and_leaves_nothing(checkpoint, tmp_path, damage, message):
    damage(checkpoint)
    with pytest.raises(ValueError, match=message):
        build_engine(checkpoint, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [checkpoint]


def test_a_missing_shard_is_named(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama", dtype="bfloat16", max_shard_size="20KB"), tmp_path / "sharded")
    shard = sorted(folder.glob("*.safetensors"))[2]
    shard.unlink()
    with pytest.raises(ValueError, match=shard.name):
        LLM(folder)


@pytest.mark.parametrize(
    ("model", "message"),
    [("/no/such/folder", "does not exist"), (__file__, "is a file"), ("", "hub name or a folder"), (None, "not None")],
)
def test_an_unknown_model_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        LLM(model)


def test_an_unknown_hub_name_is_refused(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match="nobody/nothing is not a local folder, and the hub did not supply it"):
        LLM("nobody/nothing")


def test_only_an_engine_is_overwritten(tiny, engine, checkpoint):
    assert Manifest.read(build_engine(tiny("gpt2"), engine, backend="onnxruntime")).spec.learned_positions
    (engine / "notes.txt").write_text("mine")
    for target in (engine, checkpoint, engine / "notes.txt"):
        with pytest.raises(ValueError, match=r"already holds|is a file"):
            build_engine(tiny(), target)
    assert (engine / "notes.txt").read_text() == "mine" and (checkpoint / "model.safetensors").exists()


def test_a_failed_rebuild_keeps_the_old_engine(tiny, engine, monkeypatch):
    def absent():
        raise TensorRtError("TensorRT is not installed")

    monkeypatch.setattr(builder, "import_tensorrt", absent)
    with pytest.raises(ValueError, match="TensorRT is not installed"):
        build_engine(tiny("gpt2"), engine, backend="tensorrt")
    assert not Manifest.read(engine).spec.learned_positions
    assert not Manifest.read(build_engine(tiny(), engine)).plans  # "auto" does without


def test_the_cache_key_covers_config_weights_and_tokenizer_but_not_the_path(checkpoint, own_cache, tmp_path):
    seen = [open_model(checkpoint).path]
    assert open_model(shutil.copytree(checkpoint, tmp_path / "copy")).path == seen[0]
    stamp = (checkpoint / "model.safetensors").stat()
    flip_a_bit(checkpoint / "model.safetensors")
    os.utime(checkpoint / "model.safetensors", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    seen.append(open_model(checkpoint).path)
    for name, changes in [
        ("config.json", {"rms_norm_eps": 0.1}),
        ("generation_config.json", {"eos_token_id": [2, 9]}),
        ("tokenizer_config.json", {"eos_token": "<unk>"}),
    ]:
        edit_json(checkpoint / name, **changes)
        seen.append(open_model(checkpoint).path)
    (checkpoint / "chat_template.jinja").write_text("{{ messages }}")
    seen.append(open_model(checkpoint).path)
    assert len(set(seen)) == 6


def test_an_end_token_that_the_model_cannot_produce_is_dropped(checkpoint):
    edit_json(checkpoint / "generation_config.json", eos_token_id=[-1, 2, 50256])
    assert open_model(checkpoint).manifest.end_ids == [2]


def test_a_damaged_cache_entry_is_built_again(tiny, own_cache):
    truncate(open_model(tiny()).path / "weights.safetensors")
    assert open_model(tiny()).spec.num_layers == 3


BUILD = """
import os, signal, sys
from logitrt.build import builder

if sys.argv[2:]:
    builder.Manifest.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
print(builder.open_model(sys.argv[1]).path)
"""


def test_killed_and_simultaneous_builds_leave_one_whole_engine(tiny, own_cache):
    command = [sys.executable, "-P", "-c", BUILD, tiny()]
    assert subprocess.run([*command, "die"]).returncode == -signal.SIGKILL
    assert list(own_cache.glob("*/weights.safetensors")) and not list(own_cache.glob("*/manifest.json"))
    racers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    (built,) = {racer.communicate()[0].strip() for racer in racers}
    assert list(own_cache.iterdir()) == [Path(built)] and Manifest.read(Path(built))


@pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")
def test_peak_memory_is_under_the_checkpoints_size_plus_1_gb(tmp_path):
    """One tensor is nearly the whole checkpoint, so even a single copy of it would show."""
    config = CONFIGS["gpt2"] | {"vocab_size": 640_000, "n_embd": 512, "n_head": 4, "n_layer": 1}
    layout = {}
    for name, shape in describe(config).weight_shapes.items():
        *layer, module, kind = name.split(".")
        hf_name = f"{gpt2.NAMES.modules[module]}.{kind}"
        if layer:
            layout[f"h.0.{hf_name}"] = (np.dtype("f4"), shape[::-1])
        else:
            layout[hf_name] = (np.dtype("f4"), shape)
    source = tmp_path / "large"
    source.mkdir()
    (source / "config.json").write_text(json.dumps(config))
    with (source / "model.safetensors").open("wb") as file:
        file.write(next(encode_tensors(layout, {})))
        size = file.tell() + sum(4 * int(np.prod(shape)) for _, shape in layout.values())
        file.truncate(size)
    with safe_open(source / "model.safetensors", "np"):
        assert size > 1.3e9
    program = "import sys; from logitrt.build.builder import *; build_engine(*sys.argv[1:]); "
    program += "print(open('/proc/self/status').read())"
    status = subprocess.check_output([sys.executable, "-P", "-c", program, source, tmp_path / "out"], text=True)
    shutil.rmtree(tmp_path / "out")
    assert int(status.split("VmHWM:")[1].split()[0]) * 1024 < size + 1e9
