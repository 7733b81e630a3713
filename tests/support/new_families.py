"""Tiny configs of the families whose layers differ: hybrids, Gemma 4, gpt-oss, latent attention and their like."""

from support.checkpoints import CONFIGS, POSITIONS, WINDOW

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": POSITIONS // 8, "rope_theta": 500.0}


def _config(model_type, **settings):
    return CONFIGS["llama"] | {"model_type": model_type, "pad_token_id": 0, **settings}


def _hybrid(model_type, **settings):
    rope = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.25}
    if model_type != "qwen3_next":
        rope |= {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}
    sizes = {
        "num_hidden_layers": 4,
        "layer_types": [_LINEAR, _LINEAR, _FULL, _LINEAR],
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 16,
        "rope_parameters": rope,
    }
    return _config(model_type, **sizes | settings)


def _gemma4(**settings):
    sizes = {
        "num_hidden_layers": 4,
        "layer_types": [_SLIDING, _FULL, _SLIDING, _FULL],
        "sliding_window": WINDOW,
        "global_head_dim": 32,
        "final_logit_softcapping": 3.0,
        "vocab_size_per_layer_input": CONFIGS["llama"]["vocab_size"],
        "hidden_size_per_layer_input": 0,
    }
    return _config("gemma4_text", **sizes | settings)


def _latent(model_type, **settings):
    sizes = {
        "num_key_value_heads": 4,
        "q_lora_rank": 24,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 24,
        "v_head_dim": 16,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 24,
        "rms_norm_eps": 0.01,  # which the norms inside attention do not take
    }
    return {name: value for name, value in _config(model_type, **sizes | settings).items() if name != "head_dim"}


def _wrapped(model_type, text_config, vision_config, **settings):
    return {"model_type": model_type, "text_config": text_config, "vision_config": vision_config, **settings}


_SHARED_EXPERT = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_QWEN_TOWER = _TOWER | {
    "depth": 1,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": 48,
    "num_position_embeddings": 4,
}
_PLAIN_TOWER = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8, "patch_size": 2}

NEW_CONFIGS = {
    "smollm3": _config("smollm3", no_rope_layer_interval=2),
    "olmo3": _config(
        "olmo3", sliding_window=WINDOW, layer_types=[_SLIDING, _FULL, _SLIDING], rope_scaling=_YARN, rope_theta=500.0
    ),
    "ministral3": _config("ministral3", rope_parameters=_YARN | {"llama_4_scaling_beta": 0.4}),
    "qwen3.5": _hybrid("qwen3_5_text", tie_word_embeddings=True),
    "qwen3.5-moe": _hybrid("qwen3_5_moe_text", **_SHARED_EXPERT),
    "qwen3-next": _hybrid(
        "qwen3_next", mlp_only_layers=[1], norm_topk_prob=False, attention_bias=True, **_SHARED_EXPERT
    ),
    "gemma4": _gemma4(attention_k_eq_v=True, num_global_key_value_heads=1),
    "gemma4-shared-kv": _gemma4(num_kv_shared_layers=2, use_double_wide_mlp=True, hidden_size_per_layer_input=8),
    "gemma4-moe": _gemma4(enable_moe_block=True, num_experts=5, top_k_experts=2, moe_intermediate_size=24),
    "gpt-oss": _config(
        "gpt_oss",
        hidden_size=64,
        intermediate_size=64,  # as in the published models, down_proj is square
        num_local_experts=5,
        num_experts_per_tok=2,
        sliding_window=WINDOW,
        swiglu_limit=1.5,
        rope_parameters=_YARN | {"truncate": False},
    ),
    "glm4-moe-lite": _latent("glm4_moe_lite"),
    "deepseek-v3": _latent(
        "deepseek_v3",
        first_k_dense_replace=1,
        n_group=4,
        topk_group=2,
        n_shared_experts=2,
        rope_parameters=_YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    ),
    "deepseek-v3-direct-queries": _latent(
        "deepseek_v3",
        q_lora_rank=None,
        first_k_dense_replace=0,
        n_group=1,
        topk_group=1,
        norm_topk_prob=False,
        rope_interleave=False,
        attention_bias=True,
    ),
}
# As most of them are published: inside a model that also has a vision tower, which we leave out.
NEW_CONFIGS |= {
    "ministral3-wrapped": _wrapped("mistral3", NEW_CONFIGS["ministral3"], _PLAIN_TOWER | {"image_size": 8}),
    "qwen3.5-wrapped": _wrapped("qwen3_5", NEW_CONFIGS["qwen3.5"], _QWEN_TOWER, tie_word_embeddings=True),
    "gemma4-wrapped": _wrapped(
        "gemma4",
        NEW_CONFIGS["gemma4-shared-kv"],
        _PLAIN_TOWER | {"num_key_value_heads": 2, "position_embedding_size": 4},
    ),
}
