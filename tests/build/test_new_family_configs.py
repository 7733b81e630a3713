"""The configs of families whose layers differ: those that are published, and those that must be refused."""

import copy

import pytest

from logitrt.build.adapters.placement import stand_in
from logitrt.build.families import describe
from logitrt.build.weights.mapping import WeightMapping
from support.checkpoints import CONFIGS
from support.new_families import NEW_CONFIGS

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
YARN = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0}
# Published settings, in their published spellings. Those that are transformers' defaults are left out.
PUBLISHED = {
    "SmolLM3-3B": {
        "model_type": "smollm3",
        "max_position_embeddings": 65536,
        "max_window_layers": 28,
        "no_rope_layers": [1, 1, 1, 0] * 9,
        "layer_types": [FULL] * 36,
        "pretraining_tp": 2,
        "rope_scaling": None,
        "rope_theta": 5000000.0,
    },
    "Olmo-3-7B": {"model_type": "olmo3", "vocab_size": 100278, "max_position_embeddings": 8192, "rope_theta": 500000},
    "Devstral-Small-2": {
        "model_type": "mistral3",
        "architectures": ["Mistral3ForConditionalGeneration"],
        "text_config": {
            "model_type": "ministral3",
            "hidden_size": 5120,
            "intermediate_size": 32768,
            "num_hidden_layers": 40,
            "rope_parameters": {
                **YARN,
                "type": "yarn",
                "rope_theta": 1e8,
                "factor": 48.0,
                "original_max_position_embeddings": 8192,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.1,
            },
        },
    },
    "Qwen3.5-35B-A3B": {
        "model_type": "qwen3_5_moe",
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "text_config": {
            "model_type": "qwen3_5_moe_text",
            "full_attention_interval": 4,
            "layer_types": [LINEAR, LINEAR, LINEAR, FULL] * 10,
            "mtp_num_hidden_layers": 1,
            "rope_parameters": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [11, 11, 10]},
        },
    },
    "Qwen3-Coder-Next": {"model_type": "qwen3_next", "full_attention_interval": 4},
    "gemma-4-E2B": {
        "model_type": "gemma4",
        "text_config": {
            "model_type": "gemma4_text",
            "hidden_size": 1536,
            "intermediate_size": 6144,
            "num_hidden_layers": 35,
            "num_key_value_heads": 1,
            "global_head_dim": 512,
            "num_kv_shared_layers": 20,
            "layer_types": [*[SLIDING] * 4, FULL] * 7,
        },
    },
    "gemma-4-31B": {
        "model_type": "gemma4",
        "text_config": {
            "model_type": "gemma4_text",
            "hidden_size": 5376,
            "num_hidden_layers": 60,
            "num_attention_heads": 32,
            "num_key_value_heads": 16,
            "num_global_key_value_heads": 4,
            "attention_k_eq_v": True,
            "hidden_size_per_layer_input": 0,
            "num_experts": None,
            "sliding_window": 1024,
            "use_bidirectional_attention": "vision",
        },
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "num_local_experts": 32,
        "experts_per_token": 4,
        "initial_context_length": 4096,
        "rope_theta": 150000,
        "rope_scaling": YARN | {"factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False},
    },
    "GLM-4.7-Flash": {"model_type": "glm4_moe_lite", "num_nextn_predict_layers": 1, "rope_theta": 1000000},
    "DeepSeek-V3": {"model_type": "deepseek_v3", "scoring_func": "sigmoid", "topk_method": "noaux_tc"},
}


@pytest.mark.long
@pytest.mark.parametrize("name", PUBLISHED)
def test_at_published_sizes_every_tensor_of_transformers_has_its_place(name):
    import torch
    import transformers

    fields = PUBLISHED[name]
    kind = transformers.AutoModelForImageTextToText if "text_config" in fields else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = kind.from_config(transformers.AutoConfig.for_model(**copy.deepcopy(fields)))
    spec = describe(fields)
    tensors = {name: stand_in(name, tuple(tensor.shape)) for name, tensor in model.state_dict().items()}
    if spec.tied_head:
        del tensors["lm_head.weight"]
    pieces = WeightMapping(spec, fields, tensors).pieces
    assert {name: sum(len(piece.rows) for piece in pieces[name]) for name in pieces} == {
        name: shape[0] for name, shape in spec.weight_shapes.items()
    }


def test_gemmas_later_layers_read_the_last_cache_of_their_own_type():
    layers = describe(PUBLISHED["gemma-4-E2B"]).layers
    assert [layer.kv_layer for layer in layers] == [None] * 15 + [13, 13, 13, 13, 14] * 4
    assert [layer.attention.head_dim for layer in layers] == [256, 256, 256, 256, 512] * 7


def test_a_latent_layer_caches_one_latent_and_not_a_key_for_each_head():
    (attention,) = describe(PUBLISHED["DeepSeek-V3"]).attention_shapes
    assert (attention.heads, attention.kv_heads, attention.head_dim, attention.latent_dim) == (128, 1, 576, 512)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3.5", {"attn_output_gate": True, "output_gate_type": "swish", "mlp_only_layers": []}),
        ("qwen3.5-moe", {"norm_topk_prob": True, "mlp_only_layers": [], "mamba_ssm_dtype": "float32"}),
        ("qwen3-next", {"use_sliding_window": False, "decoder_sparse_step": 1}),
        ("gemma4", {"use_bidirectional_attention": "vision", "expert_intermediate_size": None}),
        ("glm4-moe-lite", {"first_k_dense_replace": 1, "partial_rotary_factor": 1.0, "topk_method": "noaux_tc"}),
        ("deepseek-v3", {"moe_layer_freq": 1, "ep_size": 1, "num_nextn_predict_layers": 0}),
    ],
)
def test_a_harmless_key_is_accepted(name, changes):
    assert describe(NEW_CONFIGS[name] | changes) == describe(NEW_CONFIGS[name])


def text(name, **changes):
    return {"text_config": NEW_CONFIGS[name] | changes}


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("smollm3", {"no_rope_layers": [1], "layer_types": [FULL] * 3}, "no_rope_layers"),
        ("smollm3", {"per_layer_config": {"1": {"head_dim": 8}}}, "per_layer_config"),
        ("olmo3", {"rope_scaling": None, "rope_parameters": NEW_CONFIGS["olmo3"]["rope_scaling"]}, "rope_parameters"),
        ("olmo3", {"clip_qkv": 8.0}, "clip_qkv"),
        ("ministral3", {"sliding_window": 8, "layer_types": [FULL, SLIDING, FULL]}, "layer_types"),
        ("qwen3.5", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3.5", {"layer_types": [LINEAR, SLIDING, FULL, FULL]}, "layer_types has sliding_attention"),
        ("qwen3.5", {"linear_num_value_heads": 3}, "value_heads cannot be 3"),
        ("qwen3.5", {"linear_conv_kernel_dim": 0}, "conv_size cannot be 0"),
        ("qwen3.5", {"num_experts": 8}, "num_experts"),
        ("qwen3.5-moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3.5-moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config sets intermediate_size"),
        ("gemma4", {"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers|layer types"),
        ("gemma4", {"num_global_key_value_heads": 3}, "kv_heads cannot be 3"),
        ("gemma4-shared-kv", {"vocab_size_per_layer_input": 400}, "vocab_size_per_layer_input"),
        ("gemma4-moe", {"top_k_experts": None}, "experts_per_token cannot be None"),
        ("gpt-oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("gpt-oss", {"swiglu_limit": 0.0}, "swiglu_limit"),
        ("gpt-oss", {"experts_per_token": 3}, "experts_per_token"),
        ("glm4-moe-lite", {"first_k_dense_replace": 2}, "first_k_dense_replace"),
        ("glm4-moe-lite", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek-v3", {"topk_method": "greedy"}, "topk_method"),
        ("deepseek-v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek-v3", {"num_key_value_heads": 2}, "num_key_value_heads"),
        ("deepseek-v3", {"n_shared_experts": 0}, "n_shared_experts"),
        ("deepseek-v3", {"n_group": 3}, "num_groups cannot be 3"),
        ("deepseek-v3", {"topk_group": 1}, "experts_per_token cannot be 3"),
        ("ministral3-wrapped", {"text_config": {"model_type": "cohere2"}}, "'cohere2' is not a supported family"),
        ("ministral3-wrapped", {"text_config": CONFIGS["granite"]}, "scales or caps the logits"),
        ("ministral3-wrapped", {"logit_scale": 0.5}, "logit_scale"),
        ("qwen3.5-wrapped", text("qwen3.5", sliding_window=8, attention_chunk_size=8), "attention_chunk_size"),
        ("gemma4-wrapped", text("gemma4", use_bidirectional_attention="all"), "use_bidirectional_attention"),
    ],
)
def test_a_setting_that_is_not_applied_is_refused_by_name(name, changes, named):
    with pytest.raises(ValueError, match=named):
        describe(NEW_CONFIGS[name] | changes)
