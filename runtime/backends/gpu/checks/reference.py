"""The dense stages in float64 NumPy, on made-up weights of the model's shapes.

Trained weights would make a poor test of a back end: their outliers move the error that rounding alone causes.
These are well scaled, so one error bound fits every model.
Each matrix repeats a few rows, so the reference is quick and small however large the model is.
"""

import math
from typing import Generic, Literal, TypeVar

import numpy as np

from logitrt.build.model.kinds import Activation
from logitrt.build.model.operations import StageSpec
from logitrt.build.model.segments import segments
from logitrt.build.model.stages import Stage, weight_dtype
from logitrt.utils.arrays import STORED_DTYPES, Array

_DISTINCT_ROWS = 31  # a prime, so that a kernel which reads the wrong tile finds different rows there
_NIBBLE_SPREAD = 4.7  # the standard deviation of a 4-bit weight minus its zero point
Spec = TypeVar("Spec", bound=StageSpec)


def make_weights(stage: Stage, dtype: str, rng: np.random.Generator) -> dict[str, Array]:
    """The first rows of each weight that the stage reads, by the stage's name for it. Later rows repeat them."""
    calls = [call for segment in segments(stage, dtype) for call in segment.calls]
    modules = {name for call in calls for name in call.names if isinstance(name, str)}
    weights = {}
    for stored, shape in stage.spec.weight_shapes.items():
        for name in (
            stored,
            stored.replace(f"layers.{stage.index - 1}.", "this."),
            stored.replace(f"layers.{stage.index}.", "next."),
        ):
            module = name.rpartition(".")[0]
            is_expert = "this" in modules and module in ("this.router", "this.up", "this.down")
            if name in modules or module in modules or is_expert:
                weights[name] = make_weight(stage, name, shape, rng).astype(STORED_DTYPES[weight_dtype(name, dtype)])
    return weights


def make_weight(spec: StageSpec, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    module, _, kind = name.rpartition(".")
    if kind == "bias":
        return rng.normal(0, 0.3, shape)
    if kind == "divisor":
        return rng.uniform(0.7, 1.4, shape)
    if module.endswith("norm"):
        return rng.normal(1, 0.2, shape)
    _, inputs = spec.matrix_shape(module)
    if kind == "order":
        return np.concatenate([rng.permutation(inputs) for _ in range(shape[0] // inputs)])
    if not module.endswith("router"):  # repeated rows in a router would make experts tie
        shape = (min(shape[0], _DISTINCT_ROWS), shape[1])
    if kind == "nibbles":
        return rng.integers(256, size=shape)
    if kind == "zeros":  # two to a byte, and near the middle of their range, as a quantiser would put them
        return rng.integers(6, 10, shape) + 16 * rng.integers(6, 10, shape)
    if kind == "scales":
        return rng.uniform(0.5, 1.5, shape) / (_NIBBLE_SPREAD * math.sqrt(inputs))
    return rng.standard_normal(shape) / math.sqrt(inputs)


def _unpack_nibbles(packed: Array) -> Array:
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1).astype(np.float64)


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


class DenseReference(Generic[Spec]):
    """`stages.Operations` for dense layers. `weights` has the first rows of each weight, by the stage's name for it."""

    def __init__(self, spec: Spec, weights: dict[str, Array], inputs: dict[str, Array]) -> None:
        self._spec = spec
        self._weights = weights
        self._inputs = inputs

    def _matrix(self, module: str) -> Array:
        return self._weight(module, "weight").astype(np.float64)

    def _weight(self, module: str, kind: str) -> Array:
        return self._weights[f"{module}.{kind}"]

    def _has_weight(self, module: str, kind: str) -> bool:
        return f"{module}.{kind}" in self._weights

    def input(self, name: str) -> Array:
        return self._inputs[name].astype(np.float64)

    def norm(self, x: Array, module: str | None) -> Array:
        return x if module is None else self.norm_residual(x, module)

    def norm_residual(self, residual: Array, module: str) -> Array:
        x = residual
        if self._spec.norm == "layer":
            x = x - x.mean(axis=1, keepdims=True)
        x = x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + self._spec.eps_of(module))
        return self._add_bias(x * self._weight(module, "weight"), module)

    def _add_bias(self, x: Array, module: str) -> Array:
        if not self._has_weight(module, "bias"):
            return x
        return x + self._weight(module, "bias").astype(np.float64)

    def linear(self, x: Array, module: str, expert: int = 0) -> Array:
        outputs, inputs = self._spec.matrix_shape(module)
        if self._has_weight(module, "order"):
            order = self._weight(module, "order")[expert * inputs : (expert + 1) * inputs]
            x = x[:, order]
        matrix = self._matrix(module)
        rows = np.arange(expert * outputs, (expert + 1) * outputs) % len(matrix)
        return self._add_bias((x @ matrix.T)[:, rows], module)

    def activate(self, x: Array, divisor: str | None) -> Array:
        if self._spec.gated_mlp:
            gate, up = np.split(x, 2, axis=1)
            x = self._activation(gate, self._spec.activation) * up
        else:
            x = self._activation(x, self._spec.activation)
        return x if divisor is None else x / self._weights[divisor]

    def linear_by_head(self, x: Array, module: str) -> Array:
        _, inputs = self._spec.matrix_shape(module)
        heads = np.split(x, x.shape[1] // inputs, axis=1)
        return np.hstack([self.linear(head, module, index) for index, head in enumerate(heads)])

    def gate(self, x: Array, gate: Array, activation: Activation | Literal["sigmoid"]) -> Array:
        return x * self._activation(gate, activation)

    def sum(self, x: Array, y: Array, scale: float) -> Array:
        return (x + y) * scale

    def scale(self, residual: Array, weight: str) -> Array:
        return residual * self._weights[weight]

    def _activation(self, x: Array, activation: Activation | Literal["sigmoid"]) -> Array:
        match activation:
            case "sigmoid":
                return _sigmoid(x)
            case "relu":
                return np.maximum(x, 0)
            case "gelu":
                return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2
            case "gelu_tanh":
                return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
            case "quick_gelu":
                return x * _sigmoid(1.702 * x)
            case "silu":
                return x * _sigmoid(x)

    def experts(self, x: Array, router_input: Array, layer: str) -> Array:
        raise NotImplementedError("only a decoder has experts")

    def add(self, residual: Array, x: Array) -> Array:
        return residual + self._spec.residual_scale * x

    def logits(self, hidden: Array) -> Array:
        raise NotImplementedError("the LM head has a check of its own: see lm_head.py")


class ReferenceOperations(DenseReference[Stage]):
    """`stages.Operations` for the decoder's body, on the result of `make_weights`."""

    def __init__(self, spec: Stage, weights: dict[str, Array], inputs: dict[str, Array]) -> None:
        super().__init__(spec, weights, inputs)
        self._matrices: dict[str, Array] = {}
        # For each row, by how much its last chosen expert beat the best of the others.
        self.routing_margins = np.full(len(inputs["residual"]), np.inf)

    def _matrix(self, module: str) -> Array:
        if module not in self._matrices:
            if self._spec.linear_format(module).is_packed:
                self._matrices[module] = self._dequantise(module)
            else:
                self._matrices[module] = super()._matrix(module)
        return self._matrices[module]

    def _dequantise(self, module: str) -> Array:
        nibbles = _unpack_nibbles(self._weight(module, "nibbles"))
        groups = np.arange(nibbles.shape[1]) // self._spec.linear_format(module).group
        zeros = _unpack_nibbles(self._weight(module, "zeros"))[:, groups]
        return (nibbles - zeros) * self._weight(module, "scales").astype(np.float64)[:, groups]

    def experts(self, x: Array, router_input: Array, layer: str) -> Array:
        mlp = self._spec.routed_mlp
        router = mlp.router
        assert router
        logits = self.linear(router_input, f"{layer}.router")
        ranked = -np.sort(-logits, axis=1)
        last_chosen = ranked[:, router.experts_per_token - 1]
        if router.experts_per_token < mlp.num_experts:
            self.routing_margins = last_chosen - ranked[:, router.experts_per_token]

        is_chosen = logits >= last_chosen[:, None]
        scores = np.exp(logits - ranked[:, :1])
        counted_scores = np.where(is_chosen, scores, 0) if router.normalise else scores
        routing_weights = scores / counted_scores.sum(axis=1, keepdims=True)
        total = np.zeros_like(x)
        for expert in np.flatnonzero(is_chosen.any(axis=0)).tolist():
            rows = is_chosen[:, expert]
            activated = self.activate(self.linear(x[rows], f"{layer}.up", expert), divisor=None)
            total[rows] += routing_weights[rows, expert, None] * self.linear(activated, f"{layer}.down", expert)
        return total
