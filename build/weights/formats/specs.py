"""Gives a spec's linears the formats that a checkpoint has them in."""

from collections.abc import Callable
from dataclasses import replace

from logitrt.build.model.layer_spec import LayerSpec
from logitrt.build.model.spec import ModelSpec
from logitrt.plugins.gemm.formats import LinearFormat

# The first two are small, and the others are made from the checkpoint's matrix, and not copied from it.
_ALWAYS_IN_FLOATS = ("router", "shared_gate", "q_absorb", "v_absorb")


def with_formats(spec: ModelSpec, format_of: Callable[[str], LinearFormat]) -> ModelSpec:
    """`format_of` takes a name such as "layers.3.qkv".

    A spec that has these formats already stays as it is, and so keeps its fingerprint.
    """

    def formatted(index: int, layer: LayerSpec) -> LayerSpec:
        modules = [module for module in spec.layer_weights[index].linears if module not in _ALWAYS_IN_FLOATS]
        formats = {module: format_of(f"layers.{index}.{module}") for module in modules}
        return replace(layer, formats=tuple((module, held) for module, held in formats.items() if held.is_packed))

    changed = spec.with_layers(formatted)
    if changed.layers == spec.layers:
        return spec
    return replace(changed, four_bit_group=0, four_bit_reordered=False)


def without_formats(spec: ModelSpec) -> ModelSpec:
    """The spec of the dequantised model."""
    spec = replace(spec, four_bit_group=0, four_bit_reordered=False)
    if not any(layer.formats for layer in spec.layer_specs):
        return spec
    in_floats = spec.with_layers(lambda _, layer: replace(layer, formats=()))
    plain = replace(spec, layer_specs=())
    return plain if plain.layers == in_floats.layers else in_floats
