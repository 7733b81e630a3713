from logitrt.build.families.hf_config import Config
from logitrt.build.families.llama import attention_biases, like_llama, window_fields
from logitrt.build.families.registry import family
from logitrt.build.model.spec import ModelSpec


@family("smollm3")
def smollm3(config: Config) -> ModelSpec:
    spec = like_llama(
        config, mlp_bias=config.mlp_bias, **attention_biases(config), **window_fields(config, by_layer=True)
    )
    has_rope = config.no_rope_layers  # despite its name, 1 means that the layer has RoPE
    if len(has_rope) < spec.num_layers:
        raise ValueError(f"the config's no_rope_layers needs {spec.num_layers} values, one for each layer")
    return spec.with_layers(
        lambda index, layer: layer if has_rope[index] else layer.with_attention(frequencies=(), rope_scale=1.0)
    )
