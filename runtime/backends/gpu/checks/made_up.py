"""Made-up weights of the model's shapes and formats, for the checks at load.

Trained weights would make a poor test of a back end: their outliers move the error that rounding alone causes.
These are well scaled, so one error bound fits every model.
Each matrix repeats a few rows, so the reference is quick and small however large the model is.
"""

import math
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from logitrt.build.model.operations import StageSpec
from logitrt.build.model.segments import segments
from logitrt.build.model.stages import Stage, weight_dtype
from logitrt.utils.arrays import STORED_DTYPES, Array

_DISTINCT_ROWS = 31  # a prime, so that a kernel which reads the wrong tile finds different rows there
# The standard deviation of each packed format's values, before their scales.
_INT4_SPREAD = 4.7
_MXFP4_SPREAD = 2.9
_FP8_SPREAD = 64.0
_FP8_LARGEST = 448.0


def make_weights(stage: Stage, dtype: str, rng: np.random.Generator) -> dict[str, Array]:
    """The first rows of each weight that the stage reads, by the stage's name for it. Later rows repeat them."""
    weights = {}
    for name in dict.fromkeys(_possible_weights(stage, dtype)):
        if shape := stage.stage_weight_shape(name):
            values = make_weight(stage, name, shape, rng, _gain(stage, name))
            weights[name] = values.astype(STORED_DTYPES[weight_dtype(name, dtype)])
    return weights


def _possible_weights(stage: Stage, dtype: str) -> Iterator[str]:
    for segment in segments(stage, dtype):
        for call in segment.calls:
            names = [name for name in call.names if isinstance(name, str)]
            if call.operation == "experts":
                mlp = stage.routed_mlp
                names = [f"this.{name}" for name in ("router", mlp.up, mlp.down, "selection_bias", "expert_scales")]
            for name in names:  # of a weight, or of a module
                yield name
                kinds = stage.linear_format(name).shapes(outputs=1, inputs=1)
                yield from (f"{name}.{kind}" for kind in (*kinds, "bias"))


def _gain(stage: Stage, name: str) -> float:
    """A SwiGLU's inputs must be large enough to meet its limit, and its outputs are then brought back."""
    gain = max(1.0, stage.swiglu_limit / 2)
    module = name.rpartition(".")[0]
    for mlp in stage.this.mlps if stage.this else []:
        if module == f"this.{mlp.up}":
            return gain
        if module == f"this.{mlp.down}":
            return gain**-2
    return 1.0


def make_weight(
    spec: StageSpec, name: str, shape: tuple[int, ...], rng: np.random.Generator, gain: float = 1.0
) -> Array:
    """A matrix makes its inputs about `gain` times larger."""
    module, _, kind = name.rpartition(".")
    if kind == "bias":
        return rng.normal(0, 0.3, shape)
    if kind == "divisor" or module.endswith(("expert_scales", "residual_scale")):
        return rng.uniform(0.7, 1.4, shape)
    if module.endswith("selection_bias"):
        return rng.uniform(0, 0.2, shape)
    if module.endswith("norm"):
        return rng.normal(1, 0.2, shape)
    _, inputs = spec.matrix_shape(module)
    if kind == "order":
        return np.concatenate([rng.permutation(inputs) for _ in range(shape[0] // inputs)])
    if not module.endswith("router"):  # repeated rows in a router would make experts tie
        shape = (min(shape[0], _DISTINCT_ROWS), shape[1])
    return _make_matrix_part(kind, shape, gain / math.sqrt(inputs), rng)


def _make_matrix_part(kind: str, shape: tuple[int, ...], spread: float, rng: np.random.Generator) -> Array:
    """One of the tensors of a `LinearFormat`, for a matrix whose values have about that standard deviation."""
    match kind:
        case "nibbles":
            return rng.integers(256, size=shape)
        case "zeros":  # two to a byte, and near the middle of their range, as a quantiser would put them
            return rng.integers(6, 10, shape) + 16 * rng.integers(6, 10, shape)
        case "scales":
            return rng.uniform(0.5, 1.5, shape) * spread / _INT4_SPREAD
        case "exponents":
            return 127 + round(math.log2(spread / _MXFP4_SPREAD)) + rng.integers(-1, 1, shape)
        case "bytes":
            values = rng.normal(0, _FP8_SPREAD, shape).clip(-_FP8_LARGEST, _FP8_LARGEST)
            return values.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
        case "block_scales":
            return rng.uniform(0.5, 1.5, shape) * spread / _FP8_SPREAD
    return rng.standard_normal(shape) * spread
