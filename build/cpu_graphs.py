"""The graphs that ONNX Runtime runs: each dense stage in fp32, and attention's products."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto

import numpy as np
import onnx_ir as ir

from logitrt.build.onnx_stages import FLOAT, INT, Lowering, Nodes, serialize
from logitrt.build.spec import ModelSpec
from logitrt.build.stages import Stage, define, stage_tensors, stored_name
from logitrt.build.tensor_file import StoredTensor
from logitrt.plugins.attention import TILE_KEYS

_IN_FP32, _IN_INT8 = 1, 4  # MatMulNBits' accuracy levels
_DIGITS = 3  # with two, logprobs are off by up to 7e-3; with three they are as in fp32


class Purpose(Enum):
    """How a graph does its 4-bit products. All are as exact as fp32."""

    ANY_ROWS = auto()  # in fp32
    FEW_ROWS = auto()  # in int8, once for each digit of a row: faster, until the rows outweigh reading the matrix
    SAME_BITS = auto()  # in fp32 with a spare row, since a lone one is rounded differently


def _output(value: ir.Value, name: str) -> ir.Value:
    value.name, value.type = name, ir.TensorType(FLOAT)
    return value


class _CpuLowering(Lowering):
    """`stages.Operations`. Weights are constants, read from their file: ONNX Runtime packs only those for speed."""

    def __init__(self, spec: ModelSpec, index: int, weights: Mapping[str, StoredTensor], purpose: Purpose) -> None:
        super().__init__(spec, "float32", self._weight)
        self._index, self._weights, self._purpose = index, weights, purpose
        self.inputs: list[ir.Value] = []
        self.constants: list[ir.Value] = []

    def input(self, name: str) -> ir.Value:
        self.inputs.append(ir.val(name, FLOAT, ["rows", stage_tensors(self._spec, "float32")[name][1]]))
        return self.inputs[-1]

    def _integers(self, *values: int) -> ir.Value:
        return self.constant(values, np.int64)

    def _weight(self, name: str, expert: int | None = None, shape: tuple[int, ...] = ()) -> ir.Value:
        tensor = self._weights[stored_name(name, self._index, self._spec)]
        if expert is not None:
            tensor = tensor.share(expert, self._spec.num_experts)
        element, size, file = (
            ir.DataType.from_numpy(tensor.dtype),
            ir.Shape(shape or tensor.shape),
            tensor.path.resolve(),
        )
        data = ir.ExternalTensor(file.name, tensor.offset, tensor.nbytes, element, shape=size, name=tensor.name)
        self.constants.append(value := ir.val(tensor.name, element, size, const_value=data))
        return value if element == FLOAT or element.is_integer() else self.emit("Cast", value, to=FLOAT)

    def _product(self, x: ir.Value, module: str, expert: int | None = None) -> ir.Value:
        if not self._spec.is_four_bit(module):
            return self.emit("Gemm", x, self._weight(f"{module}.weight", expert), transB=1)
        (outputs, inputs), group = self._spec.matrix_shape(module), self._spec.four_bit_group
        if self._spec.four_bit_reordered:
            x = self.emit("Gather", x, self._weight(f"{module}.order", expert), axis=1)
        nibbles = self._weight(f"{module}.nibbles", expert, (outputs, inputs // group, group // 2))
        matrix = (nibbles, *(self._weight(f"{module}.{kind}", expert) for kind in ("scales", "zeros")))
        if self._purpose == Purpose.FEW_ROWS:
            digits = self.emit("Reshape", self._digits(x), self._integers(-1, inputs))
            products = self._four_bit(digits, matrix, (outputs, inputs), _IN_INT8)
            zero_or_nan = self.emit("MatMul", x, self.constant(np.zeros((inputs, 1))))  # int8 has no NaN to pass on
            return self.emit(
                "Sum", *self.emit_many("Split", [products], _DIGITS, axis=0, num_outputs=_DIGITS), zero_or_nan
            )
        if self._purpose == Purpose.ANY_ROWS:
            return self._four_bit(x, matrix, (outputs, inputs), _IN_FP32)
        spare = self.emit("Slice", x, self._integers(0), self._integers(1))
        products = self._four_bit(self.emit("Concat", x, spare, axis=0), matrix, (outputs, inputs), _IN_FP32)
        return self.emit("Slice", products, self._integers(0), self._integers(-1))

    def _four_bit(self, x: ir.Value, matrix: Sequence[ir.Value], shape: tuple[int, int], level: int) -> ir.Value:
        sizes = {"N": shape[0], "K": shape[1], "bits": 4, "block_size": self._spec.four_bit_group}
        product = self.emit("MatMulNBits", x, *matrix, accuracy_level=level, **sizes)
        self.nodes[-1].domain = "com.microsoft"
        return product

    def _digits(self, x: ir.Value) -> ir.Value:
        """`x`, then what rounding it to int8 loses, and so on. A product with the identity does that very rounding."""
        group = self._spec.four_bit_group
        eye = np.eye(group)[:, None]
        tensors = [
            (eye[..., ::2] + 16 * eye[..., 1::2], np.uint8),
            (np.ones(group), np.float32),
            (np.zeros(group), np.uint8),
        ]
        identity, digits = (
            [self.constant(*each) for each in tensors],
            [self.emit("Reshape", x, self._integers(-1, group))],
        )
        while len(digits) < _DIGITS:
            digits.append(self.emit("Sub", digits[-1], self._four_bit(digits[-1], identity, (group, group), _IN_INT8)))
        return self.emit("Concat", *digits, axis=0)

    def experts(self, x: ir.Value, layer: str) -> ir.Value:
        """A pair is a row and one of its experts. Pairs are sorted by expert, and an expert with none costs nothing."""
        count, each = self._spec.num_experts, self._spec.experts_per_token
        chances = self.emit("Softmax", self._product(x, f"{layer}.router"))
        shares, chosen = self.emit_many("TopK", [chances, self._integers(each)], 2)
        if self._spec.normalise_shares:
            shares = self.emit("Div", shares, self._sum_of_columns(shares))
        chosen = self.emit("Reshape", chosen, self._integers(-1))
        pairs = self.emit("Shape", chosen)
        order = self.emit_many("TopK", [chosen, pairs], 2, largest=0)[1]
        matches = self.emit("Equal", chosen, self.constant(np.arange(count)[:, None], np.int64))
        sizes = self.emit("ReduceSum", self.emit("Cast", matches, to=ir.DataType.INT64), self._integers(1), keepdims=0)

        def grouped(rows: ir.Value, module: str) -> ir.Value:
            runs = self.emit_many("Split", [rows, sizes], count, axis=0)
            return self.emit("Concat", *(self._product(run, module, e) for e, run in enumerate(runs)), axis=0)

        routed = self.emit("Gather", x, self.emit("Div", order, self._integers(each)))
        routed = grouped(self.activate(grouped(routed, f"{layer}.up")), f"{layer}.down")
        routed = self.emit("Gather", routed, self.emit_many("TopK", [order, pairs], 2, largest=0)[1])
        weighed = self.emit("Mul", routed, self.emit("Reshape", shares, self._integers(-1, 1)))
        return self._sum_of_columns(self.emit("Reshape", weighed, self._integers(-1, each * self._spec.hidden_size)))

    def _sum_of_columns(self, x: ir.Value) -> ir.Value:
        """Over a row's experts, in order. ReduceSum's order would depend on the number of rows."""
        each = self._spec.experts_per_token
        return self.emit("Sum", *self.emit_many("Split", [x], each, axis=1, num_outputs=each))


def cpu_stage_graph(
    stage: Stage, index: int, spec: ModelSpec, weights: Mapping[str, StoredTensor], purpose: Purpose
) -> bytes:
    lowering = _CpuLowering(spec, index, weights, purpose)
    outputs = [_output(value, name) for name, value in define(stage, spec, lowering).items()]
    return serialize(lowering.inputs, outputs, lowering, initializers=lowering.constants)


def mix_graph(cap: float) -> bytes:
    """`plugins.attention.mix`, which runs up to three times faster here than in NumPy."""
    queries, keys, values = (ir.val(name, FLOAT, [None, None]) for name in ("queries", "keys", "values"))
    rows, cells = (ir.val(name, INT, [None] * 3) for name in ("rows", "cells"))
    mask, nodes = ir.val("mask", FLOAT, [None] * 4), Nodes()

    def in_tiles(x: ir.Value, rank: int) -> ir.Value:
        return nodes.emit("Reshape", x, nodes.constant([0] * (rank - 1) + [-1, TILE_KEYS], np.int64))

    turned_keys = nodes.emit("Transpose", nodes.emit("Gather", keys, cells), perm=[0, 1, 3, 2])
    scores = nodes.emit("MatMul", nodes.emit("Gather", queries, rows), turned_keys)
    if cap:
        scores = nodes.emit("Mul", nodes.emit("Tanh", scores), nodes.constant(cap))
    weights = in_tiles(nodes.emit("Softmax", nodes.emit("Add", scores, mask)), 4)
    weights = nodes.emit("Transpose", weights, perm=[0, 1, 3, 2, 4])
    shares = nodes.emit("MatMul", weights, nodes.emit("Gather", values, in_tiles(cells, 3)))
    return serialize([queries, keys, values, rows, cells, mask], [_output(shares, "shares")], nodes)
