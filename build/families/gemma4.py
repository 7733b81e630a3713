"""Gemma 4: heads that differ by layer, and optionally shared K/V, an embedding for each layer, and experts."""

from dataclasses import replace
from functools import partial

from logitrt.build.families import gemma
from logitrt.build.families.hf_config import Config
from logitrt.build.families.layouts import Part, whole
from logitrt.build.families.llama import attention_biases, like_llama, window_fields
from logitrt.build.families.registry import WeightNames, family
from logitrt.build.families.rope import attention_rope, proportional_rope_fields
from logitrt.build.model.layer_spec import LayerSpec, MlpSpec, RouterSpec
from logitrt.build.model.spec import ModelSpec


def _qkv(keys_are_values: bool, spec: ModelSpec, index: int) -> list[Part]:
    attention = spec.layer(index).attention
    assert attention
    queries = whole("self_attn.q_proj", attention.heads * attention.head_dim)
    if attention.reads_only:
        return [queries]
    kv_rows = attention.kv_heads * attention.head_dim
    values = "self_attn.k_proj" if keys_are_values and not attention.window else "self_attn.v_proj"
    return [queries, whole("self_attn.k_proj", kv_rows), whole(values, kv_rows)]


def _qk_norm(spec: ModelSpec, index: int) -> list[Part]:
    attention = spec.layer(index).attention
    assert attention
    modules = ["self_attn.q_norm"] if attention.reads_only else ["self_attn.q_norm", "self_attn.k_norm"]
    return [whole(module, attention.head_dim) for module in modules]


def _embedding_project(spec: ModelSpec, index: int) -> list[Part]:
    size = spec.layer(index).embedding_size
    rows = range(index * size, (index + 1) * size)
    return [Part("per_layer_model_projection", spec.layer_embedding_size, (rows,), is_in_layer=False)]


def _names(config: Config) -> WeightNames:
    names = gemma.NAMES.renamed(
        qkv=partial(_qkv, config.attention_k_eq_v),
        qk_norm=_qk_norm,
        layer_embedding="embed_tokens_per_layer",
        embedding_output_norm="per_layer_projection_norm",
        embedding_project=_embedding_project,
        embedding_gate="per_layer_input_gate",
        embedding_up="per_layer_projection",
        embedding_up_output_norm="post_per_layer_input_norm",
    )
    if config.get("enable_moe_block"):
        names = names.renamed(
            router="router.proj",
            up=("experts.{}.gate_proj", "experts.{}.up_proj"),
            down="experts.{}.down_proj",
            experts_norm="pre_feedforward_layernorm_2",
            experts_output_norm="post_feedforward_layernorm_2",
            shared_up=names.modules["up"],
            shared_down=names.modules["down"],
            shared_output_norm="post_feedforward_layernorm_1",
        )
    readers = range(_first_reader(config), config.num_hidden_layers)
    return replace(
        names,
        norms_add_one=False,
        aliases=(("model.language_model.", "model."),),  # a decoder that is saved alone may keep its wrapper's names
        parameters={
            "residual_scale": "layer_scalar",
            "router_norm": "router.scale",
            "expert_scales": "router.per_expert_scale",
        },
        stacks={"up": "experts.gate_up_proj", "down": "experts.down_proj"},
        unused=tuple(
            f"layers.{index}.self_attn.{module}." for index in readers for module in ("k_proj", "v_proj", "k_norm")
        ),
    )


def _first_reader(config: Config) -> int:
    """From this layer on, each reads the K/V of the last earlier layer of its type that has its own."""
    return int(config.num_hidden_layers - config.num_kv_shared_layers)


def _check(config: Config) -> None:
    config.require("use_bidirectional_attention", "vision")  # which changes nothing in text
    config.mark_read("kv_sharing_modes", "num_experts")
    if not 0 <= config.num_kv_shared_layers < config.num_hidden_layers:
        raise ValueError(f"the config's num_kv_shared_layers={config.num_kv_shared_layers} is not supported")
    if unwritten := set(config.layer_types) - set(config.layer_types[: _first_reader(config)]):
        raise ValueError(f"the config's num_kv_shared_layers leaves no {min(unwritten)} layer that has its own K/V")
    if config.get("hidden_size_per_layer_input") and config.vocab_size_per_layer_input != config.vocab_size:
        raise ValueError("the config's vocab_size_per_layer_input must equal its vocab_size")


def _with_experts(config: Config, layer: LayerSpec) -> LayerSpec:
    router = RouterSpec(
        experts_per_token=config.top_k_experts,
        logit_scale=config.hidden_size**-0.5,
        normalise=True,
        expert_scales=True,
    )
    return replace(
        layer,
        mlp=MlpSpec("up", "down", config.moe_intermediate_size, config.num_experts, router),
        shared_mlp=MlpSpec("shared_up", "shared_down", layer.mlp.size),
        separate_norms=True,
    )


@family("gemma4_unified_text", _names, overflows_float16=True)  # it has no experts and no embeddings by layer
@family("gemma4_text", _names, overflows_float16=True)
def gemma4(config: Config) -> ModelSpec:
    _check(config)
    first_reader = _first_reader(config)
    writers = {kind: index for index, kind in enumerate(config.layer_types[:first_reader])}
    by_layer = config.by_layer("head_dim", "num_key_value_heads")
    windows = window_fields(config, by_layer=True)
    ropes = [proportional_rope_fields(own, kind) for own, kind in zip(by_layer, config.layer_types, strict=True)]

    def describe_layer(index: int, layer: LayerSpec) -> LayerSpec:
        is_reader = index >= first_reader
        layer = layer.with_attention(
            head_dim=by_layer[index].head_dim,
            kv_heads=by_layer[index].num_key_value_heads,
            value_norm=not is_reader,
            reads_only=is_reader,
            **attention_rope(ropes[index]),
        )
        layer = replace(
            layer,
            kv_layer=writers[config.layer_types[index]] if is_reader else None,
            mlp=replace(layer.mlp, size=layer.mlp.size * (2 if is_reader and config.use_double_wide_mlp else 1)),
            embedding_size=config.get("hidden_size_per_layer_input", 0),
            scales_residual=True,
        )
        return _with_experts(config, layer) if config.get("enable_moe_block") else layer

    spec = like_llama(
        by_layer[0],
        activation=config.activation("hidden_activation"),
        attention_scale=1.0,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.get("final_logit_softcapping", 0.0),
        norm_places=("input", "output"),
        qk_norm="head",
        **attention_biases(config),
        **windows,
        **ropes[0],
    )
    return spec.with_layers(describe_layer)
