"""Finds the layers that no model can have. A config may describe one, and so may a manifest that someone edited."""

from collections.abc import Iterator, Mapping
from typing import Any

from logitrt.build.model.layer_spec import LayerSpec, MlpSpec
from logitrt.build.model.spec import ModelSpec
from logitrt.plugins.attention.shape import AttentionShape
from logitrt.plugins.delta_net.shape import DeltaNetShape

_MLP_NAMES = (("up", "down"), ("dense_up", "dense_down"))


def impossible_layers(spec: ModelSpec) -> Iterator[str]:
    """Only the first that this yields is sure to be found without an exception: later checks rely on earlier ones."""
    for index, layer in enumerate(spec.layer_specs):
        yield from (f"in layer {index}, {problem}" for problem in _layer_problems(spec, index, layer))
    if not spec.swiglu_limit >= 0 or (spec.swiglu_limit and not spec.gated_mlp):
        yield f"swiglu_limit cannot be {spec.swiglu_limit}"


def _layer_problems(spec: ModelSpec, index: int, layer: LayerSpec) -> Iterator[str]:
    if layer.attention:
        yield from _attention_problems(layer.attention)
    if layer.delta_net:
        yield from _delta_net_problems(layer.delta_net)
    for mlp in layer.mlps:
        yield from _mlp_problems(mlp)
    if layer.latent:
        yield from _not_positive(layer.latent, "query_dim", "value_dim")
    shared = layer.shared_mlp
    is_shared_plain = shared and (shared.up, shared.down, shared.num_experts) == ("shared_up", "shared_down", 0)
    is_possible = {
        "kv_layer": _reads_matching_cache(spec, index, layer),
        "latent": _has_matching_latent(layer),
        "output_gate": layer.output_gate in (None, "sigmoid", "silu"),
        "mlp": (layer.mlp.up, layer.mlp.down) in _MLP_NAMES,
        "shared_mlp": not shared or bool(is_shared_plain and layer.mlp.num_experts),
        "shared_gate": not layer.shared_gate or bool(shared),
        "separate_norms": not layer.separate_norms or bool(shared),
        "embedding_size": 0 <= layer.embedding_size == spec.layer(0).embedding_size,
    }
    yield from impossible_fields(layer, is_possible)


def _reads_matching_cache(spec: ModelSpec, index: int, layer: LayerSpec) -> bool:
    reader = layer.attention
    if not reader or not reader.reads_only:
        return layer.kv_layer is None
    if layer.kv_layer is None or not 0 <= layer.kv_layer < index:
        return False
    writer = spec.layer(layer.kv_layer).attention
    same = ("kv_heads", "head_dim", "window", "latent_dim")
    return bool(writer and not writer.reads_only) and all(
        getattr(writer, name) == getattr(reader, name) for name in same
    )


def _has_matching_latent(layer: LayerSpec) -> bool:
    attention = layer.attention
    if not attention or not attention.latent_dim:
        return layer.latent is None
    rope_dim = attention.head_dim - attention.latent_dim
    return layer.latent is not None and layer.latent.query_rank >= 0 and layer.latent.query_dim > rope_dim


def _attention_problems(attention: AttentionShape) -> Iterator[str]:
    yield from _not_positive(attention, "heads", "kv_heads", "head_dim")
    rope_dim = 2 * len(attention.frequencies)
    is_plain_latent = attention.latent_dim > 0 and not attention.reads_only and not attention.qk_norm
    is_possible = {
        "kv_heads": attention.heads % attention.kv_heads == 0,
        "frequencies": rope_dim <= attention.head_dim,
        "window": attention.window >= 0,
        "cap": attention.cap >= 0,
        "slopes": len(attention.slopes) in (0, attention.heads),
        "qk_norm": attention.qk_norm in (None, "head", "whole"),
        "norm_eps": attention.norm_eps >= 0,
        "rope_axes": len(attention.rope_axes) in (0, rope_dim // 2) and set(attention.rope_axes) <= {0, 1, 2},
        "latent_dim": attention.latent_dim == 0 or is_plain_latent,
    }
    yield from impossible_fields(attention, is_possible)


def _delta_net_problems(net: DeltaNetShape) -> Iterator[str]:
    yield from _not_positive(net, "key_heads", "value_heads", "key_dim", "value_dim", "conv_size")
    yield from impossible_fields(
        net, {"value_heads": net.value_heads % net.key_heads == 0, "norm_eps": net.norm_eps >= 0}
    )


def _mlp_problems(mlp: MlpSpec) -> Iterator[str]:
    yield from _not_positive(mlp, "size")
    router = mlp.router
    if not router:
        yield from impossible_fields(mlp, {"num_experts": mlp.num_experts == 0})
        return
    yield from _not_positive(mlp, "num_experts")
    yield from _not_positive(router, "experts_per_token", "num_groups", "groups_per_token")
    group_size, remainder = divmod(mlp.num_experts, router.num_groups)
    is_possible = {
        "scoring": router.scoring in ("softmax", "sigmoid"),
        "num_groups": router.num_groups == 1 or (group_size >= 2 and not remainder),
        "groups_per_token": router.groups_per_token <= router.num_groups,
        "experts_per_token": router.experts_per_token <= router.groups_per_token * group_size,
    }
    yield from impossible_fields(router, is_possible)


def _not_positive(holder: Any, *names: str) -> Iterator[str]:
    sizes = {name: getattr(holder, name) for name in names}
    return impossible_fields(holder, {name: isinstance(size, int) and size > 0 for name, size in sizes.items()})


def impossible_fields(holder: Any, is_possible: Mapping[str, bool]) -> Iterator[str]:
    for name, possible in is_possible.items():
        if not possible:
            yield f"{name} cannot be {getattr(holder, name)!r:.80}"
