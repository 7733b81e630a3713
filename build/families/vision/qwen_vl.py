"""Qwen2.5-VL and Qwen3-VL. Their towers take an image whole, and their decoders' RoPE has three axes."""

import math
from dataclasses import replace
from typing import Any

from logitrt.build.families import qwen
from logitrt.build.families.hf_config import Config
from logitrt.build.families.llama import attention_biases, like_llama, window_fields
from logitrt.build.families.registry import LLAMA_NAMES, TowerNames, WeightNames, vision_family
from logitrt.build.families.rope import axial_frequencies, rope_fields
from logitrt.build.families.vision.clip import side_of
from logitrt.build.families.vision.decoder import with_tower, with_tower_names
from logitrt.build.model.spec import ModelSpec
from logitrt.build.model.vision_spec import VisionSpec

_NORM_EPS = 1e-6  # the towers have no setting for it
_NUM_AXES = 3
_LAYER = "visual.blocks.{}."
_ATTENTION_NAMES = {"attention_norm": "norm1", "qkv": "attn.qkv", "out": "attn.proj", "mlp_norm": "norm2"}
_QWEN2_5_TOWER_NAMES = TowerNames(
    layer=_LAYER,
    layer_modules={**_ATTENTION_NAMES, "up": ("mlp.gate_proj", "mlp.up_proj"), "down": "mlp.down_proj"},
    modules={
        "patch": "visual.patch_embed.proj",
        "final_norm": "visual.merger.ln_q",
        "projectors.0.up": "visual.merger.mlp.0",
        "projectors.0.down": "visual.merger.mlp.2",
    },
)


def _tower(config: Config, **changes: Any) -> VisionSpec:
    tower = config.tower
    if tower.out_hidden_size != config.text.hidden_size:
        raise ValueError(
            f"the vision_config's out_hidden_size={tower.out_hidden_size} differs from the decoder's hidden_size, "
            f"{config.text.hidden_size}"
        )
    patch_size = side_of(tower, "patch_size")
    return VisionSpec(
        family=config.model_type,
        image_token_id=config.image_token_id,
        hidden_size=tower.hidden_size,
        mlp_size=tower.intermediate_size,
        num_layers=tower.depth,
        num_heads=tower.num_heads,
        patch_size=patch_size,
        patch_values=tower.in_channels * side_of(tower, "temporal_patch_size") * patch_size**2,
        norm_eps=_NORM_EPS,
        activation=tower.activation("hidden_act"),
        output_size=tower.out_hidden_size,
        rope_frequencies=axial_frequencies(tower, tower.hidden_size // tower.num_heads),
        merge_size=tower.spatial_merge_size,
        projector_size=tower.hidden_size * tower.spatial_merge_size**2,
        projector_bias=True,
        **changes,
    )


def _sections(text: Config, default: list[int]) -> list[int]:
    """How many of RoPE's frequencies each axis has."""
    sections = text.rope_parameters.get("mrope_section", default)
    if not isinstance(sections, list) or list(map(type, sections)) != [int] * _NUM_AXES or min(sections) < 0:
        raise ValueError(f"the config's mrope_section={sections!r:.80} must be three counts: time, rows and columns")
    return sections


def qwen2_decoder(text: Config) -> ModelSpec:
    """For text alone, which has one position on all three axes."""
    head_dim = text.hidden_size // text.num_attention_heads
    rope = rope_fields(text, head_dim, also_read=("mrope_section",))
    decoder = like_llama(text, qkv_bias=True, **rope, **window_fields(text, by_layer=True))
    if decoder.head_dim != head_dim:
        raise ValueError(f"the config's head_dim={decoder.head_dim} is not supported for {text.model_type} models")
    return decoder


@vision_family("qwen2_5_vl", with_tower_names(LLAMA_NAMES, "language_model", _QWEN2_5_TOWER_NAMES))
def qwen2_5_vl(config: Config) -> ModelSpec:
    tower = config.tower
    decoder = qwen2_decoder(config.text)
    sections = _sections(config.text, default=[16, 24, 24])
    if 2 * sum(sections) != decoder.head_dim:
        raise ValueError(
            f"the config's mrope_section={sections} must sum to half of a head's {decoder.head_dim} values"
        )
    vision = _tower(
        config,
        norm="rms",
        gated_mlp=True,
        window=tower.window_size // tower.spatial_merge_size // side_of(tower, "patch_size"),
        window_layers=tuple(layer for layer in range(tower.depth) if layer not in tower.fullatt_block_indexes),
    )
    axes = tuple(axis for axis, count in enumerate(sections) for _ in range(count))
    return with_tower(config, decoder, vision, rope_axes=axes)


def _qwen3_tower_names(config: Config) -> TowerNames:
    modules = {"patch": "visual.patch_embed.proj", "positions": "visual.pos_embed", "final_norm": "visual.merger.norm"}
    num_deepstack = len(config.tower.deepstack_visual_indexes)
    mergers = ["visual.merger", *(f"visual.deepstack_merger_list.{index}" for index in range(num_deepstack))]
    for index, merger in enumerate(mergers):
        for ours, theirs in (("norm", "norm"), ("up", "linear_fc1"), ("down", "linear_fc2")):
            modules[f"projectors.{index}.{ours}"] = f"{merger}.{theirs}"
    return TowerNames(
        layer=_LAYER,
        layer_modules={**_ATTENTION_NAMES, "up": "mlp.linear_fc1", "down": "mlp.linear_fc2"},
        modules=modules,
    )


def _qwen3_names(config: Config) -> WeightNames:
    return with_tower_names(LLAMA_NAMES, "language_model", _qwen3_tower_names(config))


def _qwen3_moe_names(config: Config) -> WeightNames:
    decoder = replace(qwen.moe_names(config.text), stack_layout="either")
    return with_tower_names(decoder, "language_model", _qwen3_tower_names(config))


def _qwen3_attention(text: Config) -> dict[str, Any]:
    """The axes take turns, until rows and columns have had their share. Time has the rest."""
    rope = rope_fields(text, text.head_dim, also_read=("mrope_section", "mrope_interleaved"))
    if text.rope_parameters.get("mrope_interleaved") is False:  # transformers would interleave even so
        raise ValueError("the config's mrope_interleaved=False is not supported for Qwen3-VL models")
    sections = _sections(text, default=[24, 20, 20])
    turns = (divmod(pair, _NUM_AXES) for pair in range(len(rope["rope_frequencies"])))
    axes = tuple(axis if turn < sections[axis] else 0 for turn, axis in turns)
    return {"qk_norm": "head", "rope_axes": axes, **rope, **attention_biases(text)}


def _with_qwen3_tower(config: Config, decoder: ModelSpec) -> ModelSpec:
    tower = config.tower
    deepstack = list(tower.deepstack_visual_indexes)
    if deepstack != sorted(set(deepstack) & set(range(tower.depth))) or len(deepstack) >= decoder.num_layers:
        raise ValueError(
            f"the vision_config's deepstack_visual_indexes={deepstack} must be rising layers of the tower, and fewer "
            f"than the decoder's {decoder.num_layers} layers"
        )
    num_positions = tower.num_position_embeddings
    side = math.isqrt(max(1, num_positions))
    if side**2 != num_positions:
        raise ValueError(f"the vision_config's num_position_embeddings={num_positions} must be a square")
    vision = _tower(
        config,
        norm="layer",
        patch_bias=True,
        positions_per_side=side,
        interpolates_positions=True,
        deepstack_layers=tuple(layer + 1 for layer in deepstack),
    )
    return with_tower(config, decoder, vision, num_deepstack_layers=len(deepstack))


@vision_family("qwen3_vl", _qwen3_names)
def qwen3_vl(config: Config) -> ModelSpec:
    return _with_qwen3_tower(config, like_llama(config.text, **_qwen3_attention(config.text)))


@vision_family("qwen3_vl_moe", _qwen3_moe_names)
def qwen3_vl_moe(config: Config) -> ModelSpec:
    text = config.text
    experts = qwen.expert_fields(text, normalise_shares=True)
    if experts and text.get("norm_topk_prob") is False:  # transformers would normalise even so
        raise ValueError("the config's norm_topk_prob=False is not supported for qwen3_vl_moe models")
    return _with_qwen3_tower(config, like_llama(text, **_qwen3_attention(text), **experts))
