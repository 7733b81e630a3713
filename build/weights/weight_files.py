"""Which files of a checkpoint or an adapter hold its weights. The order of preference is transformers' and PEFT's."""

from pathlib import Path

from logitrt.utils.files import read_json

CONFIG = "config.json"
SAFETENSORS_FILE = "model.safetensors"
TORCH_FILE = "pytorch_model.bin"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_INDEX_SUFFIX = ".index.json"


def candidates(folder: Path) -> list[str]:
    """The files that may hold the weights, or index their shards. The first that exists is the one to use."""
    config = read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}
    name = config.get("transformers_weights")
    if name is None:
        return [SAFETENSORS_FILE, SAFETENSORS_FILE + _INDEX_SUFFIX, TORCH_FILE, TORCH_FILE + _INDEX_SUFFIX]
    if not _is_inside_folder(name) or not name.removesuffix(_INDEX_SUFFIX).endswith(".safetensors"):
        raise ValueError(
            f"the config's transformers_weights={name!r} must name a safetensors file or index in the model's folder"
        )
    return [name]


def shard_names(folder: Path) -> list[str]:
    """The weight files that transformers would load. They may be missing."""
    names = candidates(folder)
    name = next((name for name in names if (folder / name).exists()), names[0])
    if not name.endswith(_INDEX_SUFFIX) or not (folder / name).exists():
        return [name]
    weight_map = read_json(folder / name).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict) or not all(map(_is_inside_folder, weight_map.values())):
        raise ValueError(f"{folder / name} needs a weight_map that names files in the model's folder")
    return sorted(set(weight_map.values()))


def is_adapter_folder(folder: Path) -> bool:
    """A merged model is often published with the adapter that it already includes, so whole weights come first."""
    return (folder / ADAPTER_CONFIG).exists() and not any((folder / name).exists() for name in candidates(folder))


def _is_inside_folder(name: object) -> bool:
    return isinstance(name, str) and not Path(name).anchor and ".." not in Path(name).parts
