"""The linears that a request's adapter may change: those of the layers, except routers and experts."""

from collections.abc import Iterable

from logitrt.build.model.spec import ModelSpec
from logitrt.plugins.lora.layout import LinearShape

PARTS = "lora_parts"  # a stage finds a linear's table of parts as if it were a weight of this kind


def adaptable_linears(spec: ModelSpec) -> dict[str, LinearShape]:
    """By their stored names, such as "layers.3.qkv"."""
    linears = {}
    for index, layer in enumerate(spec.layers):
        max_parts = {"qkv": 3, "out": 1}
        if not layer.mlp.num_experts:
            max_parts |= {layer.mlp.up: spec.up_parts, layer.mlp.down: 1}
        for module, count in max_parts.items():
            linears[f"layers.{index}.{module}"] = LinearShape(*spec.matrix_shape(module), max_parts=count)
    return linears


def first_linear(linears: Iterable[str], module: str) -> str | None:
    """The first of `linears` that a stage's module can stand for, such as "layers.0.up" for "this.up"."""
    _, _, name_in_layer = module.partition(".")
    return next((name for name in linears if name.rpartition(".")[2] == name_in_layer), None)
