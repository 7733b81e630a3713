"""The arguments of `LLM` that come from TensorRT-LLM's scripts."""

from collections.abc import Mapping
from typing import Any

from logitrt.api.compat.rules import check_arguments
from logitrt.api.compat.tensorrt_llm import LLM_RULES


def check_other_arguments(other: Mapping[str, Any], /, **own: Any) -> dict[str, Any]:
    """Returns `own`, the keywords for `engine_options`, with what the `other` arguments say of them."""
    check_arguments("LLM", other, LLM_RULES, [*own, "model", "tokenizer", "revision"])
    if own.get("backend") == "pytorch":
        own["backend"] = "auto"
    return own
