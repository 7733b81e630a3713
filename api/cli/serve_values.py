"""The values of `logitrt serve`'s flags that need more reading than click gives."""

import json
from collections.abc import Iterable
from typing import Any

from logitrt.api.compat import model_defaults
from logitrt.api.params import SamplingParams
from logitrt.build.engine.manifest import is_engine_folder
from logitrt.build.weights.hub import locate


def json_object(flag: str, text: str | None) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except ValueError as error:
        raise ValueError(f"{flag} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{flag} must be a JSON object")
    return value


def lora_modules(texts: Iterable[str]) -> dict[str, str]:
    """The paths by name. Each text is NAME=PATH, or a JSON object with `name` and `path`."""
    paths: dict[str, str] = {}
    for text in texts:
        if text.startswith("{"):
            module = json_object("--lora-modules", text)
            if unknown := module.keys() - {"name", "path", "base_model_name"}:
                raise ValueError(f"--lora-modules cannot honour {min(unknown)}")
            name, path = module.get("name"), module.get("path")
        else:
            name, _, path = text.partition("=")
        if not (name and path and isinstance(name, str) and isinstance(path, str)):
            raise ValueError(f'--lora-modules takes NAME=PATH or {{"name": …, "path": …}}, not {text!r}')
        if name in paths:
            raise ValueError(f"--lora-modules has the name {name!r} twice")
        paths[name] = path
    return paths


def sampling_defaults(source: str, overrides: str | None, model: str, revision: str | None) -> dict[str, Any]:
    """From --generation-config and --override-generation-config, by the names of a request's fields."""
    overriding = json_object("--override-generation-config", overrides)
    if "max_new_tokens" in overriding:  # there, vLLM takes it as a bound on every request, and not as a default
        raise ValueError("--override-generation-config cannot honour max_new_tokens; --max-seq-len bounds a request")
    if source == "auto" and is_engine_folder(locate(model, revision, weights=False)):
        raise ValueError("an engine folder has no generation config; give --generation-config the checkpoint's folder")
    defaults = model_defaults.sampling_defaults("vllm" if source == "none" else source, overriding, model, revision)
    try:
        SamplingParams(**defaults)
    except ValueError as error:
        raise ValueError(f"the generation config cannot be used: {error}") from None
    return defaults
