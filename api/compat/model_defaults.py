"""The defaults that vLLM reads from files: sampling settings, and a chat template."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from logitrt.build.adapters.source import open_source
from logitrt.build.weights.hub import locate
from logitrt.build.weights.weight_files import is_adapter_folder
from logitrt.utils.files import read_json

_GENERATION_CONFIG = "generation_config.json"
_SAME_NAMES = ("temperature", "top_k", "top_p", "min_p", "skip_special_tokens")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
# From a generation config's names to those of `SamplingParams`. These are the ones that vLLM applies.
SAMPLING_FIELDS = {**{name: name for name in (*_SAME_NAMES, *_PENALTIES)}, "max_new_tokens": "max_tokens"}


def sampling_defaults(
    source: str, overrides: Mapping[str, Any], model: str | os.PathLike[str], revision: str | None
) -> dict[str, Any]:
    """Keywords for `SamplingParams`, from a generation config.

    `source` is "auto" for the model's own, "vllm" for none, or a folder. An engine folder holds no such config.
    """
    if unknown := overrides.keys() - SAMPLING_FIELDS.keys():
        raise ValueError(f"override_generation_config cannot honour {min(unknown)}")
    config: dict[str, Any] = {}
    if source != "vllm":
        folder = _checkpoint_folder(model, revision) if source == "auto" else Path(source).expanduser()
        path = folder / _GENERATION_CONFIG
        if path.exists():
            config = read_json(path)
        elif source != "auto":
            raise ValueError(
                f"generation_config must be 'auto', 'vllm' or a folder with a {_GENERATION_CONFIG}, not {source!r}"
            )
    config |= overrides
    return {ours: config[theirs] for theirs, ours in SAMPLING_FIELDS.items() if config.get(theirs) is not None}


def _checkpoint_folder(model: str | os.PathLike[str], revision: str | None) -> Path:
    """For an adapter, that of its base model."""
    folder = locate(model, revision, weights=False)
    return open_source(locate(model, revision)).folder if is_adapter_folder(folder) else folder


def read_chat_template(name: str, given: str | os.PathLike[str] | None) -> str | None:
    """`given` is a Jinja template, or the path of one."""
    if given is None or (isinstance(given, str) and ("{{" in given or "{%" in given)):
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8")
    except OSError as error:
        raise ValueError(f"{name} is neither a Jinja template nor a file that can be read: {error}") from None
