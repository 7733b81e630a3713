"""The dense stages in float64 NumPy, on the weights of made_up.py."""

import math
from typing import Generic, Literal, TypeVar

import numpy as np

from logitrt.build.model.kinds import Activation
from logitrt.build.model.operations import StageSpec
from logitrt.build.model.stages import Stage
from logitrt.plugins.gemm.formats import E2M1_VALUES, E4M3_VALUES
from logitrt.runtime.backends.gpu.checks.routing import route
from logitrt.utils.arrays import Array

Spec = TypeVar("Spec", bound=StageSpec)


def _unpack_nibbles(packed: Array) -> Array:
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1).astype(np.int64)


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

    def _add_bias(self, x: Array, module: str, expert: int = 0) -> Array:
        if not self._has_weight(module, "bias"):
            return x
        return x + self._weight(module, "bias").reshape(-1, x.shape[1])[expert].astype(np.float64)

    def linear(self, x: Array, module: str, expert: int = 0) -> Array:
        outputs, inputs = self._spec.matrix_shape(module)
        if self._has_weight(module, "order"):
            order = self._weight(module, "order")[expert * inputs : (expert + 1) * inputs]
            x = x[:, order]
        matrix = self._matrix(module)
        rows = np.arange(expert * outputs, (expert + 1) * outputs) % len(matrix)
        return self._add_bias((x @ matrix.T)[:, rows], module, expert)

    def activate(self, x: Array, divisor: str | None) -> Array:
        if self._spec.gated_mlp:
            gate, up = np.split(x, 2, axis=1)
            if limit := self._spec.swiglu_limit:
                gate = np.minimum(gate, limit)
                up = up.clip(-limit, limit) + 1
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
        self.routing_margins = np.full(len(inputs["residual"]), np.inf)  # see `ReferenceRouting`

    def _matrix(self, module: str) -> Array:
        if module not in self._matrices:
            if self._spec.linear_format(module).is_packed:
                self._matrices[module] = self._dequantise(module)
            else:
                self._matrices[module] = super()._matrix(module)
        return self._matrices[module]

    def _dequantise(self, module: str) -> Array:
        held_as = self._spec.linear_format(module)
        _, inputs = self._spec.matrix_shape(module)
        groups = np.arange(inputs) // held_as.group
        if held_as.kind == "fp8":
            values = E4M3_VALUES[self._weight(module, "bytes")].astype(np.float64)
            return values * self._weight(module, "block_scales")[:, groups]
        nibbles = _unpack_nibbles(self._weight(module, "nibbles"))
        if held_as.kind == "mxfp4":
            return E2M1_VALUES[nibbles] * 2 ** (self._weight(module, "exponents")[:, groups] - 127.0)
        zeros = _unpack_nibbles(self._weight(module, "zeros"))[:, groups]
        return (nibbles - zeros) * self._weight(module, "scales").astype(np.float64)[:, groups]

    def experts(self, x: Array, router_input: Array, layer: str) -> Array:
        mlp = self._spec.routed_mlp
        assert mlp.router
        routing = route(
            mlp.router,
            self.linear(router_input, f"{layer}.router"),
            selection_bias=self._weights.get(f"{layer}.selection_bias.weight"),
            scales=self._weights.get(f"{layer}.expert_scales.weight"),
        )
        self.routing_margins = routing.margins
        total = np.zeros_like(x)
        for expert in np.flatnonzero(routing.is_chosen.any(axis=0)).tolist():
            rows = routing.is_chosen[:, expert]
            activated = self.activate(self.linear(x[rows], f"{layer}.{mlp.up}", expert), divisor=None)
            total[rows] += routing.weights[rows, expert, None] * self.linear(activated, f"{layer}.{mlp.down}", expert)
        return total
