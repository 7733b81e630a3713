from logitrt.build.families.hf_config import Config
from logitrt.build.families.llama import attention_biases, head_dim_of, like_llama, window_fields
from logitrt.build.families.registry import LLAMA_NAMES, family
from logitrt.build.families.rope import attention_rope, rope_fields
from logitrt.build.model.spec import ModelSpec

NAMES = LLAMA_NAMES.renamed(
    attention_output_norm="post_attention_layernorm", mlp_output_norm="post_feedforward_layernorm"
)


@family("olmo2", NAMES)
def olmo2(config: Config) -> ModelSpec:
    return like_llama(config, norm_places=("output",), qk_norm="whole", **attention_biases(config))


@family("olmo3", NAMES)
def olmo3(config: Config) -> ModelSpec:
    if config.rope_parameters.get("rope_type", "default") != "default":  # transformers would drop it in silence
        raise ValueError("the config's rope_parameters must give each layer type its own rope_type")
    windows = window_fields(config, by_layer=True)
    ropes = [rope_fields(config, head_dim_of(config), layer_type=kind) for kind in config.layer_types]
    longest = max(ropes, key=lambda rope: rope["max_positions"])
    spec = like_llama(
        config, norm_places=("output",), qk_norm="whole", **attention_biases(config), **windows, **longest
    )
    return spec.with_layers(lambda index, layer: layer.with_attention(**attention_rope(ropes[index])))
