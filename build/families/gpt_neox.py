from logitrt.build.families.hf_config import Config
from logitrt.build.families.layouts import qkv_by_head
from logitrt.build.families.registry import WeightNames, family
from logitrt.build.families.rope import rope_fields
from logitrt.build.model.spec import ModelSpec

NAMES = WeightNames(
    prefix="gpt_neox.",
    layer="layers.{}.",
    modules={
        "embedding": "embed_in",
        "attention_norm": "input_layernorm",
        "qkv": qkv_by_head("attention.query_key_value"),
        "out": "attention.dense",
        "mlp_norm": "post_attention_layernorm",
        "up": "mlp.dense_h_to_4h",
        "activation": "mlp.act",  # only AWQ gives it a weight
        "down": "mlp.dense_4h_to_h",
        "final_norm": "final_layer_norm",
    },
    lm_heads=("embed_out", "lm_head"),
)


@family("gpt_neox", NAMES)
def gpt_neox(config: Config) -> ModelSpec:
    head_dim = config.hidden_size // config.num_attention_heads
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_attention_heads,
        head_dim=head_dim,
        norm="layer",
        norm_eps=config.layer_norm_eps,
        activation=config.activation("hidden_act"),
        attention_scale=head_dim**-0.5,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        mlp_bias=True,
        parallel_residual=config.use_parallel_residual,
        tied_head=config.tie_word_embeddings,
        **rope_fields(config, head_dim, partial=True),
    )
