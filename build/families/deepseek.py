"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, and experts that sigmoid scores choose."""

import math
from dataclasses import replace
from functools import partial

from logitrt.build.families import qwen
from logitrt.build.families.hf_config import Config
from logitrt.build.families.layouts import Part, evens_then_odds, sections
from logitrt.build.families.llama import attention_biases, like_llama
from logitrt.build.families.registry import WeightNames, family
from logitrt.build.families.rope import rope_fields
from logitrt.build.model.layer_spec import LatentSpec, LayerSpec, MlpSpec, RouterSpec
from logitrt.build.model.spec import ModelSpec

_LATENT_NORM_EPS = 1e-6  # transformers gives these two norms its default, whatever rms_norm_eps says


def _latent(is_interleaved: bool, spec: ModelSpec, index: int) -> list[Part]:
    """The checkpoint has the latent first, and RoPE's dimensions after it."""
    (attention,) = spec.attention_shapes
    rope = range(attention.latent_dim, attention.head_dim)
    rope_runs = evens_then_odds(rope) if is_interleaved else (rope,)
    return [Part("self_attn.kv_a_proj_with_mqa", attention.head_dim, (*rope_runs, range(attention.latent_dim)))]


def _expansion(wanted: int, spec: ModelSpec, index: int) -> list[Part]:
    """For each head, kv_b_proj expands the latent into the key's dimensions that have no RoPE, and then the value."""
    layer = spec.layer(index)
    assert layer.attention and layer.latent
    sizes = (layer.latent.query_dim - 2 * len(layer.attention.frequencies), layer.latent.value_dim)
    return [sections("self_attn.kv_b_proj", layer.attention.heads, sizes, [wanted])]


def _names(config: Config) -> WeightNames:
    is_interleaved = bool(config.rope_interleave)
    names = qwen.MOE_NAMES.renamed(
        q_down="self_attn.q_a_proj",
        q_output_norm="self_attn.q_a_layernorm",
        q_up="self_attn.q_b_proj" if config.q_lora_rank else "self_attn.q_proj",
        q_absorb=partial(_expansion, 0),
        v_absorb=partial(_expansion, 1),
        latent=partial(_latent, is_interleaved),
        qk_norm="self_attn.kv_a_layernorm",
        shared_up=("mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"),
        shared_down="mlp.shared_experts.down_proj",
    )
    # The layers that draft later tokens are numbered on from the decoder's.
    num_drafting = config.get("num_nextn_predict_layers", 1)
    drafting = range(config.num_hidden_layers, config.num_hidden_layers + num_drafting)
    return replace(
        names,
        parameters={"selection_bias": "mlp.gate.e_score_correction_bias"},
        interleaved_rope=is_interleaved,
        unused=tuple(map(names.layer.format, drafting)),
    )


def _attention_scale(config: Config) -> float:
    """YaRN's mscale_all_dim scales the whole score, and not only the part of it that RoPE's dimensions give."""
    rope = config.rope_parameters
    growth = 1.0
    if rope["rope_type"] == "yarn" and rope.get("mscale_all_dim"):
        growth += 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))
    return float(growth**2 / math.sqrt(config.qk_nope_head_dim + config.qk_rope_head_dim))


def _router(config: Config) -> RouterSpec:
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    return RouterSpec(
        experts_per_token=config.num_experts_per_tok,
        scoring="sigmoid",
        selection_bias=True,
        num_groups=config.n_group,
        groups_per_token=config.topk_group,
        normalise=bool(config.norm_topk_prob),
        scale=config.routed_scaling_factor,
    )


def _like_deepseek(config: Config, dense_layers: list[int]) -> ModelSpec:
    config.require("moe_layer_freq", 1)
    config.require("num_key_value_heads", config.num_attention_heads)
    if config.n_shared_experts < 1:
        raise ValueError(f"the config's n_shared_experts={config.n_shared_experts} is not supported")
    spec = like_llama(
        config,
        attention_scale=_attention_scale(config),
        mlp_size=config.moe_intermediate_size,
        num_experts=config.n_routed_experts,
        experts_per_token=config.num_experts_per_tok,
        dense_layers=tuple(dense_layers),
        dense_mlp_size=config.intermediate_size,
        **attention_biases(config),
        **rope_fields(config, config.qk_rope_head_dim),
    )
    latent = LatentSpec(
        query_rank=config.q_lora_rank or 0,
        query_dim=config.qk_nope_head_dim + config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
    )
    shared = MlpSpec("shared_up", "shared_down", config.n_shared_experts * config.moe_intermediate_size)
    router = _router(config)

    def describe_layer(index: int, layer: LayerSpec) -> LayerSpec:
        layer = replace(layer, latent=latent).with_attention(
            kv_heads=1,
            head_dim=config.qk_rope_head_dim + config.kv_lora_rank,
            latent_dim=config.kv_lora_rank,
            norm_eps=_LATENT_NORM_EPS,
        )
        if index in dense_layers:
            return layer
        return replace(layer, mlp=replace(layer.mlp, router=router), shared_mlp=shared)

    return spec.with_layers(describe_layer)


@family("deepseek_v3", _names)
def deepseek_v3(config: Config) -> ModelSpec:
    return _like_deepseek(config, list(range(min(config.first_k_dense_replace, config.num_hidden_layers))))


@family("glm4_moe_lite", _names)
def glm4_moe_lite(config: Config) -> ModelSpec:
    kinds = config.kinds_of_layers("mlp_layer_types", "dense", "sparse")
    dense_layers = [index for index, kind in enumerate(kinds) if kind == "dense"]
    if dense_layers != list(range(config.get("first_k_dense_replace", 0))):  # only other engines read that setting
        config.require("first_k_dense_replace")
    return _like_deepseek(config, dense_layers)
