"""Engine folders of format 3, which have a spec for each layer; and refusing a model before it is built."""

import json
import shutil
from pathlib import Path

import pytest

from logitrt.build import builder
from logitrt.build.engine.folder import EngineFolder
from logitrt.build.engine.manifest import MANIFEST, _checksum
from logitrt.build.families import describe
from logitrt.build.model.spec import ModelSpec
from support.new_families import NEW_CONFIGS

RELEASED = Path(__file__).parent / "released"
HYBRID, GEMMA, LATENT = "format-3-hybrid", "format-3-shared-kv", "format-3-latent"


@pytest.mark.parametrize("name", NEW_CONFIGS)
def test_a_spec_survives_being_stored(name):
    spec = describe(NEW_CONFIGS[name])
    assert ModelSpec.from_json(json.loads(json.dumps(spec.to_json()))) == spec


@pytest.mark.parametrize(("name", "version"), [(HYBRID, 3), ("format-1-experts", 1), ("format-2", 2)])
def test_a_folder_has_the_oldest_format_that_holds_it(tmp_path, name, version):
    folder = builder.build_engine(RELEASED / name, tmp_path / "engine", backend="onnxruntime")
    assert json.loads((folder / MANIFEST).read_text())["format_version"] == version


def packed(module, kind, group):
    return [[module, {"kind": kind, "group": group, "reordered": False}]]


@pytest.mark.parametrize(
    ("name", "path", "value", "message"),
    [
        (HYBRID, "0.delta_net.key_heads", 0, "in layer 0, key_heads cannot be 0"),
        (HYBRID, "0.delta_net.norm_eps", "small", "layer_specs cannot be"),
        (HYBRID, "0.output_gate", "tanh", "output_gate cannot be 'tanh'"),
        (HYBRID, "0.mlp.router.experts_per_token", 9, "experts_per_token cannot be 9"),
        (HYBRID, "0.mlp.router", None, "num_experts cannot be"),
        (HYBRID, "0.mlp.up", "a.b", "mlp cannot be"),
        (HYBRID, "0.shared_mlp", None, "shared_gate cannot be True"),
        (HYBRID, "0.formats", packed("out", "fp8", 0), "'out' cannot have the format"),
        (HYBRID, "0.formats", packed("out", "int3", 32), "'out' cannot have the format"),
        (HYBRID, "0.formats", packed("router", "fp8", 128), "'router' cannot have the format"),
        (HYBRID, "1.attention.frequencies", [1.0] * 99, "frequencies cannot be"),
        (HYBRID, "1.attention.window", -1, "window cannot be -1"),
        (GEMMA, "2.kv_layer", 1, "in layer 2, kv_layer cannot be 1"),
        (GEMMA, "2.kv_layer", 2, "kv_layer cannot be 2"),
        (GEMMA, "2.kv_layer", None, "kv_layer cannot be None"),
        (GEMMA, "1.embedding_size", 0, "embedding_size cannot be 0"),
        (LATENT, "0.latent", None, "latent cannot be None"),
        (LATENT, "1.mlp.router.num_groups", 0, "num_groups cannot be 0"),
        (LATENT, "1.mlp.router.scoring", "tanh", "scoring cannot be 'tanh'"),
    ],
)
def test_a_manifest_with_an_impossible_layer_is_refused(tmp_path, name, path, value, message):
    folder = shutil.copytree(RELEASED / name, tmp_path / "engine")
    document = json.loads((folder / MANIFEST).read_text())
    index, *keys, last = path.split(".")
    part = document["spec"]["layer_specs"][int(index)]
    for key in keys:
        part = part[key]
    part[last] = value
    content = {key: each for key, each in document.items() if key not in ("format_version", "checksum")}
    (folder / MANIFEST).write_text(json.dumps(document | {"checksum": _checksum(content)}))
    with pytest.raises(ValueError, match=f"is damaged: .*{message}"):
        EngineFolder(folder)


def refuse(spec):
    raise ValueError(f"{spec.num_layers} layers are too many")


def test_a_model_is_checked_before_it_is_converted(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("LOGITRT_CACHE", str(tmp_path / "cache"))
    with pytest.raises(ValueError, match="3 layers are too many"):
        builder.open_model(checkpoint, check=refuse)
    assert not list(tmp_path.glob("cache/**/*.safetensors"))


def test_a_large_model_is_checked_before_it_is_hashed(checkpoint, monkeypatch):
    monkeypatch.setattr(builder, "_QUICKLY_HASHED_BYTES", 1000)
    monkeypatch.delattr(builder, "_cache_key")
    with pytest.raises(ValueError, match="3 layers are too many"):
        builder.open_model(checkpoint, check=refuse)
