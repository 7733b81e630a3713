from logitrt.build.config import Config
from logitrt.build.families.registry import family
from logitrt.build.rope import rope_fields
from logitrt.build.spec import ModelSpec


@family("llama")
def llama(config: Config) -> ModelSpec:
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        norm="rms",
        norm_eps=config.rms_norm_eps,
        activation=config.activation("hidden_act"),
        attention_scale=config.head_dim**-0.5,
        gated_mlp=True,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        tied_head=config.tie_word_embeddings,
        **rope_fields(config, config.head_dim),
    )
