from dataclasses import replace

from logitrt.build.families.hf_config import Config
from logitrt.build.families.llama import attention_biases, like_llama, window_fields
from logitrt.build.families.registry import LLAMA_NAMES, family
from logitrt.build.model.layer_spec import LayerSpec, RouterSpec
from logitrt.build.model.spec import ModelSpec

NAMES = replace(
    LLAMA_NAMES.renamed(router="mlp.router"),
    parameters={"sinks": "self_attn.sinks"},
    stack_layout="transposed_and_interleaved",
)


@family("gpt_oss", NAMES, overflows_float16=True)
def gpt_oss(config: Config) -> ModelSpec:
    config.require("hidden_act", "silu")  # as published, though the experts' activation is their own
    config.require("swiglu_alpha", 1.702)  # x * sigmoid(1.702 * x) is quick_gelu
    config.require("experts_per_token", config.num_experts_per_tok)
    limit = config.get("swiglu_limit", 7.0)
    if not limit > 0:
        raise ValueError(f"the config's swiglu_limit={limit} must be positive")
    spec = like_llama(
        config,
        activation="quick_gelu",
        swiglu_limit=limit,
        mlp_bias=True,
        num_experts=config.num_local_experts,
        experts_per_token=config.num_experts_per_tok,
        **attention_biases(config),
        **window_fields(config, by_layer=True),
    )
    # A softmax over the chosen logits is a softmax over all of them, normalised.
    router = RouterSpec(experts_per_token=spec.experts_per_token, logit_bias=True, normalise=True)

    def describe_layer(index: int, layer: LayerSpec) -> LayerSpec:
        return replace(layer.with_attention(sinks=True), mlp=replace(layer.mlp, router=router))

    return spec.with_layers(describe_layer)
