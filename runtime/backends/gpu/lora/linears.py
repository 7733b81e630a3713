"""The linears that a request's adapter may change: those of the layers, except routers and experts."""

from logitrt.build.model.spec import ModelSpec
from logitrt.plugins.lora.layout import LinearShape

PARTS = "lora_parts"  # a stage finds a linear's table of parts as if it were a weight of this kind


def adaptable_linears(spec: ModelSpec) -> dict[str, LinearShape]:
    """By their stored names, such as "layers.3.qkv"."""
    return {
        name: LinearShape(spec.linears[name].outputs, spec.linears[name].inputs, max_parts=count)
        for name, count in spec.adaptable_linears.items()
    }
