"""Llama, and the parts of it that most families share."""

from typing import Any

from logitrt.build.families.hf_config import Config
from logitrt.build.families.registry import family
from logitrt.build.families.rope import rope_fields
from logitrt.build.model.spec import ModelSpec


def head_dim_of(config: Config) -> int:
    return int(config.get("head_dim", config.hidden_size // config.num_attention_heads))


def like_llama(config: Config, **changes: Any) -> ModelSpec:
    """Llama's spec, with `changes` in place of its fields."""
    head_dim = head_dim_of(config)
    fields = {
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "mlp_size": changes.get("mlp_size") or config.intermediate_size,
        "num_layers": config.num_hidden_layers,
        "num_heads": config.num_attention_heads,
        "num_kv_heads": config.num_key_value_heads,
        "head_dim": head_dim,
        "norm": "rms",
        "norm_eps": config.rms_norm_eps,
        "activation": changes.get("activation") or config.activation("hidden_act"),
        "attention_scale": head_dim**-0.5,
        "gated_mlp": True,
        "tied_head": getattr(config, "tie_word_embeddings", False),  # a `text_config` may leave it to the outer one
    }
    if "rope_frequencies" not in changes:
        fields |= rope_fields(config, head_dim)
    return ModelSpec(**(fields | changes))


def attention_biases(config: Config) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "out_bias": config.attention_bias}


def window_fields(config: Config, *, by_layer: bool = False) -> dict[str, Any]:
    """The fields for a sliding window: in every layer, or with `by_layer` in those that `layer_types` marks."""
    window = config.sliding_window
    layers = tuple(range(config.num_hidden_layers))
    if not by_layer:
        return {} if window is None else {"window": window, "window_layers": layers}
    kinds = config.kinds_of_layers("layer_types", "full_attention", "sliding_attention")
    windowed = tuple(layer for layer in layers if kinds[layer] == "sliding_attention")
    return {"window": window, "window_layers": windowed} if windowed else {}


@family("llama")
def llama(config: Config) -> ModelSpec:
    return like_llama(config, mlp_bias=config.mlp_bias, **attention_biases(config))
