"""Qwen3-Next and Qwen3.5, in which most layers have a gated delta net in place of attention."""

from dataclasses import replace
from functools import partial
from typing import Any

from logitrt.build.families import qwen
from logitrt.build.families.hf_config import Config
from logitrt.build.families.layouts import Part, sections, whole
from logitrt.build.families.llama import attention_biases, like_llama
from logitrt.build.families.registry import LLAMA_NAMES, WeightNames, family
from logitrt.build.families.rope import rope_fields
from logitrt.build.model.layer_spec import LayerSpec, MlpSpec
from logitrt.build.model.spec import ModelSpec
from logitrt.plugins.delta_net.shape import DeltaNetShape


def _half_of_each_query(spec: ModelSpec, half: int) -> Part:
    """Each head of q_proj is a query and then its gate."""
    return sections("self_attn.q_proj", spec.num_heads, (spec.head_dim, spec.head_dim), [half])


def _qkv(spec: ModelSpec, index: int) -> list[Part]:
    kv_rows = spec.num_kv_heads * spec.head_dim
    return [_half_of_each_query(spec, 0), whole("self_attn.k_proj", kv_rows), whole("self_attn.v_proj", kv_rows)]


def _gate(spec: ModelSpec, index: int) -> list[Part]:
    return [_half_of_each_query(spec, 1)]


def _from_qkvz(wanted: tuple[int, ...], spec: ModelSpec, index: int) -> list[Part]:
    """For each key head: its Q, its K, and the V and then the gate of its value heads."""
    (net,) = spec.delta_net_shapes
    values = net.attended_size // net.key_heads
    return [sections("linear_attn.in_proj_qkvz", net.key_heads, (net.key_dim, net.key_dim, values, values), wanted)]


def _from_ba(spec: ModelSpec, index: int) -> list[Part]:
    (net,) = spec.delta_net_shapes
    group = net.value_heads // net.key_heads
    return [sections("linear_attn.in_proj_ba", net.key_heads, (group, group), (0, 1))]


def _hybrid_names(mlp_names: WeightNames, **projections: Any) -> WeightNames:
    names = mlp_names.renamed(
        qkv=_qkv,
        gate=_gate,
        conv="linear_attn.conv1d",
        state_norm="linear_attn.norm",
        shared_up=("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
        shared_down="mlp.shared_expert.down_proj",
        shared_gate="mlp.shared_expert_gate",
    )
    return replace(
        names,
        norms_add_one=True,
        aliases=(("model.language_model.", "model."),),  # a decoder that is saved alone may keep its wrapper's names
        parameters={"log_rate": "linear_attn.A_log", "time_bias": "linear_attn.dt_bias"},
        delta_net_modules={"out": "linear_attn.out_proj", **projections},
    )


def _next_names(config: Config) -> WeightNames:
    qkv = partial(_from_qkvz, (0, 1, 2))
    return _hybrid_names(qwen.moe_names(config), qkv=qkv, gate=partial(_from_qkvz, (3,)), decay=_from_ba)


_PROJECTIONS = {
    "qkv": "linear_attn.in_proj_qkv",
    "gate": "linear_attn.in_proj_z",
    "decay": ("linear_attn.in_proj_b", "linear_attn.in_proj_a"),
}


def _hybrid(config: Config, **experts: Any) -> ModelSpec:
    config.require("hidden_act", "silu", "swish")  # it is also the convolution's
    config.require("attn_output_gate", True)
    config.require("output_gate_type", "silu", "swish")
    layer_types = config.kinds_of_layers("layer_types", "full_attention", "linear_attention")
    # A text token has one position on all three axes, so it does not matter which frequency turns with which.
    rope = rope_fields(config, config.head_dim, partial=True, also_read=("mrope_section", "mrope_interleaved"))
    spec = like_llama(config, qk_norm="head", **attention_biases(config), **rope, **experts)
    delta_net = DeltaNetShape(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        conv_size=config.linear_conv_kernel_dim,
        norm_eps=config.rms_norm_eps,
    )

    def describe_layer(index: int, layer: LayerSpec) -> LayerSpec:
        if layer_types[index] == "linear_attention":
            layer = LayerSpec(delta_net=delta_net, output_gate="silu", mlp=layer.mlp)
        else:
            layer = replace(layer, output_gate="sigmoid")
        if not layer.mlp.num_experts:
            return layer
        shared = MlpSpec("shared_up", "shared_down", config.shared_expert_intermediate_size)
        return replace(layer, shared_mlp=shared, shared_gate=True)

    return spec.with_layers(describe_layer)


@family("qwen3_next", _next_names)
def qwen3_next(config: Config) -> ModelSpec:
    return _hybrid(config, **qwen.expert_fields(config, config.norm_topk_prob))


@family("qwen3_5_text", _hybrid_names(LLAMA_NAMES, **_PROJECTIONS))
def qwen3_5(config: Config) -> ModelSpec:
    return _hybrid(config)


@family("qwen3_5_moe_text", _hybrid_names(qwen.MOE_NAMES, **_PROJECTIONS))
def qwen3_5_moe(config: Config) -> ModelSpec:
    config.require("norm_topk_prob", True)
    return _hybrid(
        config,
        mlp_size=config.moe_intermediate_size,
        num_experts=config.num_experts,
        experts_per_token=config.num_experts_per_tok,
        normalise_shares=True,
    )
