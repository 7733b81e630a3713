from dataclasses import replace

from logitrt.build.families.hf_config import Config
from logitrt.build.families.llama import like_llama, window_fields
from logitrt.build.families.registry import LLAMA_NAMES, family
from logitrt.build.families.rope import rope_fields
from logitrt.build.model.spec import ModelSpec

MIXTRAL_NAMES = replace(LLAMA_NAMES, aliases=(("block_sparse_moe.", "mlp."),)).renamed(
    router="mlp.gate", up=("mlp.experts.{}.w1", "mlp.experts.{}.w3"), down="mlp.experts.{}.w2"
)


@family("mistral")
def mistral(config: Config) -> ModelSpec:
    return like_llama(config, **window_fields(config))


@family("ministral")
def ministral(config: Config) -> ModelSpec:
    return like_llama(config, **window_fields(config, by_layer=True))


@family("mixtral", MIXTRAL_NAMES)
def mixtral(config: Config) -> ModelSpec:
    return replace(
        mistral(config),
        num_experts=config.num_local_experts,
        experts_per_token=config.num_experts_per_tok,
        normalise_shares=True,
    )


@family("ministral3")
def ministral3(config: Config) -> ModelSpec:
    # The length among RoPE's parameters is a copy, which nothing reads.
    rope = rope_fields(config, config.head_dim, also_read=("llama_4_scaling_beta", "max_position_embeddings"))
    spec = like_llama(config, **window_fields(config), **rope)
    growth = config.rope_parameters["llama_4_scaling_beta"]
    if not growth:
        return spec
    period = config.rope_parameters["original_max_position_embeddings"]
    return spec.with_layers(lambda _, layer: layer.with_attention(query_growth=growth, query_growth_period=period))
