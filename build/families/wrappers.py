"""Multimodal models whose towers we do not have. Given only text, each computes exactly what its decoder does."""

from dataclasses import replace
from functools import partial

from logitrt.build.families.hf_config import Config
from logitrt.build.families.registry import FAMILIES, Family, WeightNames
from logitrt.build.model.spec import ModelSpec

_LLAVA_PARTS = ("vision_tower.", "multi_modal_projector.")
# By model_type: how the names begin of the tensors that are no part of the decoder.
_OTHER_PARTS = {
    "gemma4": ("vision_tower.", "embed_vision.", "audio_tower.", "embed_audio."),
    "mistral3": _LLAVA_PARTS,
    "qwen3_5": ("visual.",),
    "qwen3_5_moe": ("visual.",),
}


def _decoder(config: Config) -> Family:
    model_type = config.text.model_type
    decoder = FAMILIES.get(model_type)
    if decoder is None or decoder.has_text_config:
        raise ValueError(f"the text_config's model_type {model_type!r} is not a supported family")
    return decoder


def _describe(config: Config) -> ModelSpec:
    spec = _decoder(config).describe(config.text)
    # The outer model ties its own lm_head, and the decoder's setting counts when that is loaded alone.
    return replace(spec, tied_head=bool(spec.tied_head or config.get("tie_word_embeddings")))


def _names(other_parts: tuple[str, ...], config: Config) -> WeightNames:
    names = _decoder(config).weight_names(config.text)
    return replace(names, outer_prefixes=("model.", "language_model."), unused=(*names.unused, *other_parts))


for _model_type, _parts in _OTHER_PARTS.items():
    FAMILIES[_model_type] = Family(
        _describe, partial(_names, _parts), overflows_float16=_model_type == "gemma4", has_text_config=True
    )
