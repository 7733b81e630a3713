"""Multimodal models whose towers we do not have. Given only text, each computes exactly what its decoder does."""

from dataclasses import replace
from functools import partial

from logitrt.build.families.hf_config import Config
from logitrt.build.families.registry import FAMILIES, LLAMA_NAMES, Family, WeightNames
from logitrt.build.families.vision import qwen_vl
from logitrt.build.model.spec import ModelSpec

_LLAVA_PARTS = ("vision_tower.", "multi_modal_projector.")
_AUDIO_PARTS = ("audio_tower.", "multi_modal_projector.")
_GEMMA_PARTS = ("vision_tower.", "vision_embedder.", "embed_vision.", "audio_tower.", "embed_audio.")
_DEEPSEEK_PARTS = ("vision_model.", "aligner.")
_GRANITE_PARTS = ("encoder.", "projector.")
_MINICPM_PARTS = ("vision_tower.", "merger.")
_GEMMAS = ("gemma4", "gemma4_unified")
_GRANITES = ("granite_speech", "granite_speech_plus")
# By model_type: how the names begin of the tensors that are no part of the decoder. A type is listed only once it is
# known to leave text alone. PaliGemma, for one, lets a prompt's tokens see later ones.
OTHER_PARTS = {
    "audioflamingo3": _AUDIO_PARTS,
    "deepseek_vl": _DEEPSEEK_PARTS,
    "deepseek_vl_hybrid": (*_DEEPSEEK_PARTS, "high_res_vision_"),
    "fast_vlm": _LLAVA_PARTS,
    "fun_asr_nano": _AUDIO_PARTS,
    "gemma4": _GEMMA_PARTS,
    "gemma4_unified": _GEMMA_PARTS,
    "glmasr": _AUDIO_PARTS,
    "got_ocr2": _LLAVA_PARTS,
    "granite_speech": _GRANITE_PARTS,
    "granite_speech_plus": _GRANITE_PARTS,
    "idefics2": ("vision_model.", "connector."),
    "internvl": _LLAVA_PARTS,
    "janus": (*_DEEPSEEK_PARTS, "generation_", "vqmodel."),
    "kimi_k25": ("vision_tower.", "mm_projector."),
    "lighton_ocr": ("vision_encoder.", "vision_projection."),
    "llava_next_video": (*_LLAVA_PARTS, "image_newline"),
    "llava_onevision": (*_LLAVA_PARTS, "image_newline"),
    "llava_onevision1_5": ("visual.",),
    "minicpm_ocr": _MINICPM_PARTS,
    "minicpmv4_6": _MINICPM_PARTS,
    "minicpmv4_7": _MINICPM_PARTS,
    "mistral3": _LLAVA_PARTS,
    "moss_transcribe_diarize": _AUDIO_PARTS,
    "musicflamingo": (*_AUDIO_PARTS, "rotary_emb."),
    "omniasr": _AUDIO_PARTS,
    "ovis2": ("vision_tower.", "visual_embeddings_table."),
    "qwen2_audio": _AUDIO_PARTS,
    "qwen2_vl": ("visual.",),
    "qwen3_5": ("visual.",),
    "qwen3_5_moe": ("visual.",),
    "qwen3_asr": _AUDIO_PARTS,
    "vibevoice_asr": ("acoustic_tokenizer_encoder.", "semantic_tokenizer_encoder.", "multi_modal_projector."),
    "video_llama_3": ("vision_model.", "projector."),
    "video_llava": ("image_tower.", "video_tower.", "multi_modal_projector."),
    "vipllava": _LLAVA_PARTS,
    "voxtral": _AUDIO_PARTS,
}
_INNER_DECODERS = {"qwen2_vl_text": Family(qwen_vl.qwen2_decoder, LLAMA_NAMES)}  # published only inside a wrapper


def _decoder(config: Config) -> Family:
    model_type = config.text.model_type
    decoder = FAMILIES.get(model_type) or _INNER_DECODERS.get(model_type)
    if decoder is None or decoder.has_text_config:
        raise ValueError(f"the text_config's model_type {model_type!r} is not a supported family")
    return decoder


def _describe(config: Config) -> ModelSpec:
    spec = _decoder(config).describe(config.text)
    drops_scale = spec.logit_scale != 1 and config.model_type not in _GRANITES
    drops_cap = spec.logit_cap and config.model_type not in _GEMMAS
    if drops_scale or drops_cap:
        raise ValueError(f"the text_config scales or caps the logits, which {config.model_type} models do not apply")
    # The outer model ties its own lm_head, and the decoder's setting counts when that is loaded alone.
    return replace(spec, tied_head=bool(spec.tied_head or config.get("tie_word_embeddings")))


def _names(other_parts: tuple[str, ...], config: Config) -> WeightNames:
    names = _decoder(config).weight_names(config.text)
    decoder_module = "text_model." if config.model_type == "idefics2" else "language_model."
    return replace(names, outer_prefixes=("model.", decoder_module), unused=(*names.unused, *other_parts))


for _model_type, _parts in OTHER_PARTS.items():
    FAMILIES[_model_type] = Family(
        _describe, partial(_names, _parts), overflows_float16=_model_type in _GEMMAS, has_text_config=True
    )
