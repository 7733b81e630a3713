"""A Hugging Face checkpoint folder."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from logitrt.build.engine.manifest import MANIFEST
from logitrt.build.families import describe, has_text_config
from logitrt.build.weights.mapping import WeightMapping
from logitrt.build.weights.safetensors_io import read_tensors
from logitrt.build.weights.tensors import Tensor, common_dtype
from logitrt.build.weights.torch_io import read_torch_tensors
from logitrt.build.weights.weight_files import ADAPTER_CONFIG, CONFIG, is_adapter_folder, shard_names
from logitrt.utils.files import read_json

logger = logging.getLogger("logitrt")


def weight_files(folder: Path) -> list[Path]:
    """Raises `ValueError` unless `folder` is a checkpoint that has them all."""
    paths = [folder / name for name in shard_names(folder)]
    if not (folder / CONFIG).is_file():
        raise ValueError(f"{folder} has neither {CONFIG} (a checkpoint) nor {MANIFEST} (an engine folder)")
    for path in paths:
        if not path.is_file():
            raise ValueError(f"the weight file {path} is missing; fetch the checkpoint again")
    return paths


def warn_of_adapter(folder: Path) -> None:
    """Not an error, because a merged model is often published with the adapter that it already includes."""
    if (folder / ADAPTER_CONFIG).exists() and not is_adapter_folder(folder):
        logger.warning(
            "%s has an %s beside its weights. logitrt runs the weights alone, while transformers applies the adapter "
            "if peft is installed. If the weights do not include it yet, load a folder that has only the adapter",
            folder,
            ADAPTER_CONFIG,
        )


def read_weight_file(path: Path) -> Mapping[str, Tensor]:
    return read_torch_tensors(path) if path.suffix == ".bin" else read_tensors(path)


class Checkpoint:
    def __init__(self, folder: Path, *, dequantise: bool = False) -> None:
        paths = weight_files(folder)
        self.config = read_json(folder / CONFIG)
        generation_path = folder / "generation_config.json"
        self.generation_config = read_json(generation_path) if generation_path.exists() else {}
        spec = describe(self.config)
        tensors = {name: tensor for path in paths for name, tensor in read_weight_file(path).items()}
        mapping = WeightMapping(spec, self.config, tensors, dequantise=dequantise)
        self.spec = mapping.spec
        self.pieces = mapping.pieces
        # What the model was saved in. A quantised layer does not show that.
        first_linear = next(name for name in spec.linears if name.startswith("layers."))
        is_quantised = self.config.get("quantization_config") is not None
        typical = self.pieces["embedding.weight" if is_quantised else f"{first_linear}.weight"]
        self.stored_dtype = common_dtype(piece.dtype for piece in typical)

    def stop_settings(self) -> tuple[list[int], list[str]]:
        """The ids and the strings at which transformers' `generate` would stop."""
        ids = self.generation_config.get("eos_token_id")
        if ids is None:
            ids = stated_setting(self.config, "eos_token_id")
        ids = _as_list(ids)
        strings = _as_list(self.generation_config.get("stop_strings"))
        ids_are_valid = all(isinstance(token, int) for token in ids)
        strings_are_valid = all(isinstance(text, str) and text for text in strings)
        if not (ids_are_valid and strings_are_valid):
            raise ValueError(f"the config's eos_token_id ({ids}) must be ids, and its stop_strings ({strings}) text")
        return ids, strings


def stated_setting(config: dict[str, Any], name: str) -> Any:
    """What a config.json itself says, or None. A multimodal model's may say it only in its `text_config`."""
    text_config = config.get("text_config") if has_text_config(config) else None
    if config.get(name) is None and isinstance(text_config, dict):
        return text_config.get(name)
    return config.get(name)


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
