"""What is downloaded for a hub name, and what happens when the hub refuses or is out of reach."""

import json
import shutil
import sys
from functools import partial

import huggingface_hub.constants
import huggingface_hub.errors
import pytest

from logitrt.build.adapters.load import read_adapter
from logitrt.build.builder import build_engine, open_model
from logitrt.build.weights.hub import locate
from support.adapters import save_adapter
from support.checkpoints import edit_json, save_as_torch
from support.hub import NAME, serving

TEMPLATE = "additional_chat_templates/tool_use.jinja"
has_file_list = pytest.mark.skipif(
    not hasattr(huggingface_hub.errors, "IncompleteSnapshotError"), reason="this client keeps no list of files"
)


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    """Serves `checkpoint`, with the other files that real repositories have."""
    for name in ("params.json", "tekken.json", "consolidated.safetensors", "onnx/config.json", TEMPLATE):
        (checkpoint / name).parent.mkdir(exist_ok=True)
        (checkpoint / name).write_text(json.dumps({"file": name}))
    with serving(checkpoint) as server:
        download = partial(
            huggingface_hub.snapshot_download, endpoint=server.url, cache_dir=tmp_path / "hub", token=False
        )
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        server.go_offline = partial(monkeypatch.setattr, huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        yield server


def test_only_the_files_that_matter_are_downloaded(hub, checkpoint):
    (checkpoint / "pytorch_model.bin").write_text("the same weights")
    (checkpoint / "model.safetensors.index.json").write_text('{"weight_map": {"a": "a-shard-that-was-deleted"}}')
    assert open_model(NAME).path == open_model(checkpoint).path
    tokenizer = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja", TEMPLATE}
    assert hub.fetched == {"config.json", "generation_config.json", "model.safetensors", *tokenizer}


@pytest.mark.parametrize("has_config", [False, True])
@pytest.mark.parametrize("weight_file", ["adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapter_is_downloaded_without_its_trainers_state(hub, checkpoint, tmp_path, weight_file, has_config):
    saving = {"safe_serialization": weight_file.endswith("safetensors")}
    hub.folder = save_adapter(checkpoint, tmp_path / "adapter", saving=saving)
    (hub.folder / "optimizer.pt").write_text("large")
    if has_config:
        (hub.folder / "config.json").write_bytes((checkpoint / "config.json").read_bytes())
    manifest = open_model(checkpoint).manifest
    assert read_adapter(manifest, NAME, max_rank=4).digest == read_adapter(manifest, hub.folder, max_rank=4).digest
    assert hub.fetched == {"adapter_config.json", weight_file}
    assert open_model(NAME).path == open_model(hub.folder).path
    assert "optimizer.pt" not in hub.fetched


@pytest.mark.parametrize("num_shards", [1, 2])
def test_torch_files_are_downloaded_if_there_are_no_safetensors(hub, checkpoint, num_shards):
    save_as_torch(checkpoint, num_shards)
    assert open_model(NAME).path == open_model(checkpoint).path


def test_torch_files_are_not_downloaded_without_torch(hub, checkpoint, monkeypatch):
    save_as_torch(checkpoint)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ValueError, match="pip install torch"):
        locate(NAME)
    assert "pytorch_model.bin" not in hub.fetched


def test_the_weights_that_the_config_names_are_downloaded(hub, checkpoint):
    shutil.copy(checkpoint / "model.safetensors", checkpoint / "onnx" / "tuned[2].safetensors")
    edit_json(checkpoint / "config.json", transformers_weights="onnx/tuned[2].safetensors")
    assert open_model(NAME).path == open_model(checkpoint).path
    assert "model.safetensors" not in hub.fetched


def test_an_engine_folder_is_downloaded_whole(hub, checkpoint, tmp_path):
    hub.folder = build_engine(checkpoint, tmp_path / "engine", backend="onnxruntime")
    assert TEMPLATE in open_model(NAME).manifest.files


def test_a_gated_repository_says_to_log_in(hub):
    hub.is_gated = True
    with pytest.raises(ValueError, match=r"is a gated repository; ask for access.*hf auth login.*HF_TOKEN$"):
        locate(NAME)


def test_an_unknown_repository_may_be_private(hub):
    with pytest.raises(ValueError, match=r"check the name.*private, log in"):
        locate("someone/else")


def test_a_repository_without_weights_says_so(hub, checkpoint):
    (checkpoint / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"has none of model\.safetensors, "):
        locate(NAME)


@pytest.mark.parametrize("skipped", [["params.json"], ["params.json", "merges.txt"]])
def test_offline_the_cache_is_used_though_it_lacks_some_files(hub, checkpoint, caplog, skipped):
    (checkpoint / "merges.txt").write_text("#version: 0.2\n")
    cached = huggingface_hub.snapshot_download(NAME, ignore_patterns=skipped)
    hub.go_offline()
    assert str(locate(NAME)) == cached
    assert "not cached" not in caplog.text


@has_file_list
def test_offline_a_missing_setting_is_named(hub, caplog):
    cached = huggingface_hub.snapshot_download(NAME, ignore_patterns=["generation_config.json"])
    hub.go_offline()
    assert str(locate(NAME)) == cached
    assert "not cached" in caplog.text and "generation_config.json" in caplog.text


@has_file_list
def test_offline_missing_weights_are_named(hub):
    locate(NAME, weights=False)
    hub.go_offline()
    with pytest.raises(ValueError, match=r"missing \(model\.safetensors\)"):
        locate(NAME)


@pytest.mark.parametrize("takes_images", [True, False])
def test_a_processors_files_are_downloaded_only_if_they_matter(hub, checkpoint, vision_checkpoint, takes_images):
    processor = {"preprocessor_config.json", "processor_config.json", "chat_template.json"}
    for name in processor:
        shutil.copy(vision_checkpoint("smolvlm") / name, checkpoint)
    if takes_images:
        hub.folder = vision_checkpoint("smolvlm")
    assert open_model(NAME).manifest == open_model(hub.folder).manifest
    assert processor & hub.fetched == (processor if takes_images else set())


@pytest.mark.parametrize(
    ("quantization", "kind"),
    [(None, "float"), ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8")],
)
def test_a_model_is_checked_before_its_weights_are_downloaded(hub, checkpoint, quantization, kind):
    def refuse(spec):
        raise ValueError(f"it is too large in {spec.linear_format('layers.0.qkv').kind}")

    edit_json(checkpoint / "config.json", quantization_config=quantization)
    with pytest.raises(ValueError, match=f"too large in {kind}"):
        open_model(NAME, check=refuse)
    assert "model.safetensors" not in hub.fetched
