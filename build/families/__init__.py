"""The supported model families."""

from typing import Any

from logitrt.build.config import Config
from logitrt.build.families import gpt2, gpt_neox, llama  # noqa: F401  (importing registers them)
from logitrt.build.families.registry import FAMILIES, Family
from logitrt.build.spec import ModelSpec


def find_family(fields: dict[str, Any]) -> Family:
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ValueError(f"model_type {model_type!r} is not a supported family; these are: {', '.join(FAMILIES)}")
    for architecture in fields.get("architectures") or []:
        if "For" in str(architecture) and not str(architecture).endswith("ForCausalLM"):
            raise ValueError(f"the architecture {architecture} is not a causal language model")
    return FAMILIES[model_type]


def describe(fields: dict[str, Any]) -> ModelSpec:
    """The spec for the contents of a config.json."""
    family, config = find_family(fields), Config(fields)
    try:
        spec = family.describe(config)
    except (ArithmeticError, KeyError, TypeError) as error:
        raise ValueError(f"config.json has a missing or impossible value: {error!r}") from None
    config.refuse_unread_settings()
    return spec
