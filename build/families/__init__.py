"""The supported model families."""

from dataclasses import replace
from typing import Any

# Importing a family registers it.
from logitrt.build.families import (  # noqa: F401
    deepseek,
    falcon,
    gemma,
    gemma4,
    gpt2,
    gpt_neox,
    gpt_oss,
    granite,
    llama,
    mistral,
    olmo,
    opt,
    phi3,
    qwen,
    qwen_hybrid,
    smollm3,
    vision,
    wrappers,
)
from logitrt.build.families.hf_config import model_type_of, read_config
from logitrt.build.families.registry import FAMILIES, Family, WeightNames
from logitrt.build.model.layer_checks import impossible_layers
from logitrt.build.model.spec import ModelSpec
from logitrt.build.weights.quantization import FourBitQuantization, read_quantization

_VISION_SETTINGS = ("vision_config", "visual", "img_processor", "mm_vision_tower")


def takes_images(fields: dict[str, Any]) -> bool:
    """Whether the contents of a config.json are those of a supported vision-language model."""
    family = _registered(fields)
    return family is not None and family.takes_images


def has_text_config(fields: dict[str, Any]) -> bool:
    """Whether they are those of a multimodal model that we run, with its tower or without."""
    family = _registered(fields)
    return family is not None and family.has_text_config


def _registered(fields: dict[str, Any]) -> Family | None:
    model_type = fields.get("model_type")
    return FAMILIES.get(model_type) if isinstance(model_type, str) else None


def find_family(fields: dict[str, Any]) -> Family:
    """The family for the contents of a config.json."""
    model_type = model_type_of(fields)
    for name in _VISION_SETTINGS:
        if fields.get(name) is not None and not has_text_config(fields):
            known = ", ".join(sorted(name for name, family in FAMILIES.items() if family.has_text_config))
            raise ValueError(
                f"{model_type!r} is a vision-language model (it has {name}), but not of a supported family; "
                f"these are: {known}"
            )
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        known = ", ".join(sorted(FAMILIES))
        raise ValueError(f"model_type {model_type!r} is not a supported family; these are: {known}")
    heads = ("ForCausalLM", "ForConditionalGeneration") if has_text_config(fields) else ("ForCausalLM",)
    for architecture in map(str, fields.get("architectures") or []):
        if "For" in architecture and not architecture.endswith(heads):
            raise ValueError(f"the architecture {architecture} is not a causal language model")
    return FAMILIES[model_type]


def describe(fields: dict[str, Any]) -> ModelSpec:
    """The spec for the contents of a config.json. A setting that the family would not apply is refused."""
    family = find_family(fields)
    config = read_config(fields)
    try:
        spec = family.describe(config)
        problem = next(impossible_layers(spec), None)
    except (ArithmeticError, LookupError, TypeError) as error:
        raise ValueError(f"config.json has a missing or impossible value: {error!r}") from None
    if problem:
        raise ValueError(f"config.json has an impossible value: {problem}")
    quantization = read_quantization(config.get("quantization_config"))
    # The tensors say which linears are quantised. Only a plain model in AWQ or GPTQ has that in its own fields.
    if isinstance(quantization, FourBitQuantization) and not spec.layer_specs:
        group = quantization.stored_group(spec.hidden_size, spec.attended_size, *(mlp.size for mlp in spec.mlps))
        is_scaled = quantization.method == "awq" and "activation" in weight_names(fields).modules
        spec = replace(
            spec, four_bit_group=group, four_bit_reordered=quantization.reordered, scaled_activation=is_scaled
        )
    decoder_config = config.text if family.has_text_config else config
    if spec.num_experts:
        # Two names of one setting, and the family read one.
        decoder_config.mark_read("num_experts", "num_local_experts")
    if family.has_text_config:
        config.refuse_unread_outside_text(spec)
    decoder_config.refuse_unread_settings(spec)
    return spec


def weight_names(fields: dict[str, Any]) -> WeightNames:
    """Where a checkpoint with this config.json keeps each weight."""
    names = find_family(fields).names
    return names if isinstance(names, WeightNames) else names(read_config(fields))
