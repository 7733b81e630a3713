"""Checks the values in a manifest. Its checksum shows only that no accident changed them, not that they make sense."""

from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from logitrt.build.model.layer_checks import impossible_fields, impossible_layers
from logitrt.build.model.layer_weights import NormPlace
from logitrt.build.model.spec import ModelSpec
from logitrt.build.model.stages import weight_dtype
from logitrt.build.model.stored import field_types, item_types
from logitrt.build.model.vision_spec import VisionSpec
from logitrt.build.weights.formats.specs import with_formats, without_formats
from logitrt.build.weights.safetensors_io import StoredTensor
from logitrt.plugins.gemm.formats import LinearFormat
from logitrt.utils.arrays import DTYPES

_LARGEST_INTEGER = 2**31 - 1
_LARGEST_FLOAT = 3.4e38  # float32's


def wrong_types(cls: type, values: Mapping[str, Any]) -> Iterator[str]:
    """`values` are JSON for a dataclass. Keys that it lacks are passed over, since a newer release may know them."""
    for name, expected in field_types(cls).items():
        if name in values and not _has_type(values[name], expected):
            yield f"{name} cannot be {values[name]!r:.80}"


def _has_type(value: Any, expected: Any) -> bool:
    origin = get_origin(expected)
    arguments = get_args(expected)
    if origin in (Union, UnionType):
        return any(_has_type(value, option) for option in arguments)
    if origin is tuple:
        if not isinstance(value, list):
            return False
        types = item_types(expected, len(value))
        return len(types) == len(value) and all(map(_has_type, value, types))
    if origin is list:
        return isinstance(value, list) and all(_has_type(item, arguments[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(_has_type(item, arguments[1]) for item in value.values())
    if origin is Literal:
        return isinstance(value, str)
    if expected in (ModelSpec, VisionSpec):
        return isinstance(value, dict)
    if isinstance(expected, type) and is_dataclass(expected):
        return isinstance(value, dict) and not any(wrong_types(expected, value))
    if expected is bool:  # a flag is stored as the checkpoint's config gave it
        return value in (True, False, None)
    if expected is int:
        return type(value) is int and abs(value) <= _LARGEST_INTEGER
    if expected is float:
        return type(value) in (int, float) and abs(value) <= _LARGEST_FLOAT
    return expected is Any or isinstance(value, expected)


def impossible_settings(spec: ModelSpec) -> Iterator[str]:
    """Those that `ModelSpec` accepts, and that the weights' shapes would not show."""
    num_deepstack_projectors = len(spec.vision.deepstack_layers) if spec.vision else 0
    is_possible = {
        "norm_eps": spec.norm_eps >= 0,
        "norm_places": bool(spec.norm_places) and set(spec.norm_places) <= set(get_args(NormPlace)),
        "qk_norm": spec.qk_norm in (None, "head", "whole"),
        "rope_frequencies": 2 * len(spec.rope_frequencies) <= spec.head_dim,
        "window_frequencies": 2 * len(spec.window_frequencies) <= spec.head_dim,
        "alibi_slopes": len(spec.alibi_slopes) in (0, spec.num_heads),
        "four_bit_group": spec.four_bit_group in (0, 16, 32, 64, 128, 256),
        "num_experts": spec.num_experts >= 0,
        "rope_axes": len(spec.rope_axes) in (0, len(spec.rope_frequencies)) and set(spec.rope_axes) <= {0, 1, 2},
        "num_deepstack_layers": spec.num_deepstack_layers == num_deepstack_projectors < spec.num_layers,
    }
    yield from impossible_fields(spec, is_possible)
    yield from impossible_layers(spec)
    yield from _impossible_formats(spec)
    if vision := spec.vision:
        is_possible = {
            "norm_eps": vision.norm_eps >= 0,
            "output_size": vision.output_size == spec.hidden_size,
            "image_size": not vision.image_size or vision.image_size // vision.patch_size == vision.positions_per_side,
        }
        yield from (f"the vision tower's {problem}" for problem in impossible_fields(vision, is_possible))


def _impossible_formats(spec: ModelSpec) -> Iterator[str]:
    if not spec.layer_specs:
        return
    plain = without_formats(spec)  # an impossible format has no shapes
    # These are the linears that may have a format at all.
    allowed = with_formats(plain, lambda linear: LinearFormat("fp8", 128))
    for index, layer in enumerate(spec.layer_specs):
        for module, held_as in layer.formats:
            is_allowed = allowed.layer(index).linear_format(module).is_packed
            if not is_allowed or not held_as.is_possible(plain.linears[f"layers.{index}.{module}"].inputs):
                yield f"in layer {index}, {module!r:.80} cannot have the format {held_as!r:.80}"


def mismatched_weights(spec: ModelSpec, weights: Mapping[str, StoredTensor]) -> Iterator[str]:
    num_layers = spec.num_layers + (spec.vision.num_layers if spec.vision else 0)
    if num_layers > len(weights):  # listing the weights of so many layers could take for ever
        yield f"it has too few tensors for {num_layers:,} layers"
        return
    for name, shape in spec.weight_shapes.items():
        if name not in weights:
            yield f"{name} is missing"
        elif weights[name].shape != shape:
            yield f"{name} has shape {weights[name].shape}, not {shape}"
        elif _integer_type(weights[name].dtype.name) != _integer_type(weight_dtype(name, "float32")):
            yield f"{name} cannot be {weights[name].dtype.name}"
    for name in weights.keys() - spec.weight_shapes.keys():
        yield f"the model has no use for {name}"


def _integer_type(dtype: str) -> str | None:
    """None for a floating-point type, any of which will do."""
    return None if dtype in DTYPES else dtype
