"""The graphs that ONNX Runtime runs for the dense stages, in fp32."""

from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir

from logitrt.build.graphs.onnx import ROWS, OnnxLowering
from logitrt.build.graphs.onnx_lora import OuterGraph, add_term, term_inputs
from logitrt.build.graphs.tape import FLOAT, INT64, GraphTape, as_output
from logitrt.build.model.layer_spec import RouterSpec
from logitrt.build.model.stages import Stage
from logitrt.build.weights.safetensors_io import StoredTensor
from logitrt.plugins.lora.cpu import ranks_per_term, term_name
from logitrt.utils.arrays import Array

_ACCURACY_FP32 = 1  # an `accuracy_level` of MatMulNBits


class FourBitOperand(NamedTuple):
    """A matrix in the layout of `weights/four_bit.py`."""

    nibbles: ir.Value
    scales: ir.Value
    zeros: ir.Value
    outputs: int
    inputs: int
    group: int


class CpuLowering(OnnxLowering[Stage]):
    """All of `stages.Operations`.

    Matrices are initializers that point into the weight file, since ONNX Runtime prepacks only constant ones. Vectors
    are copied into the graph: they are not prepacked, so they would stay mapped, and change if the file did.
    """

    def __init__(self, stage: Stage, weights: Mapping[str, StoredTensor], deterministic: bool) -> None:
        super().__init__(stage, "float32")
        self._weights = weights
        self._deterministic = deterministic
        self._constants: dict[object, ir.Value] = {}
        self._outer: OuterGraph | None = None
        self._max_lora_rank = 0
        self._adaptable: Container[str] = ()

    def become_branch(self, outer: OuterGraph, max_lora_rank: int) -> None:
        """With a rank of 0, it is the branch that has no adapters."""
        self._outer = outer
        self._max_lora_rank = max_lora_rank
        self._adaptable = self.spec.spec.adaptable_linears if max_lora_rank else ()

    def add_input(self, name: str, dtype: ir.DataType, shape: tuple[int | str, ...]) -> ir.Value:
        return self._outer.input(name, dtype, shape) if self._outer else super().add_input(name, dtype, shape)

    def constant(self, value: object, dtype: type = np.float32) -> ir.Value:
        """Each is made once: with many experts, repeats would be most of the graph, and slow its loading."""
        array: Array = np.array(value, dtype)
        key = (dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = super().constant(array, dtype)
        return self._constants[key]

    def input(self, name: str) -> ir.Value:
        _, width = self.spec.stage_tensors("float32")[name]
        return self.add_input(name, FLOAT, (ROWS, width))

    def weight(self, name: str, expert: int | None = None, shape: tuple[int, ...] = ()) -> ir.Value:
        """The whole weight or one expert's part of it, in its own shape unless `shape` is given."""
        tensor = self._weights[self.spec.stored_name(name)]
        if expert is not None:
            tensor = tensor.chunk(expert, self.spec.routed_mlp.num_experts)
        dtype = ir.DataType.from_numpy(tensor.dtype)
        external = ir.ExternalTensor(
            location=tensor.path.resolve().name,
            offset=tensor.offset,
            length=tensor.nbytes,
            dtype=dtype,
            shape=ir.Shape(shape or tensor.shape),
            name=tensor.name,
        )
        is_vector = len(tensor.shape) == 1

        def add_to(tape: GraphTape) -> ir.Value:
            value = tape.initializer(ir.tensor(tensor.map().copy(), name=tensor.name) if is_vector else external)
            return value if dtype == FLOAT or dtype.is_integer() else tape.emit("Cast", value, to=FLOAT)

        # ONNX Runtime fuses a norm only if its vectors are in the same graph.
        return self._outer.matrix(tensor.name, add_to) if self._outer and not is_vector else add_to(self)

    def gemm(self, x: ir.Value, module: str, expert: int | None = None) -> ir.Value:
        """The adapters come before any bias, so that both branches fuse the bias with what follows in the same way."""
        y = self._base_gemm(x, module, expert)
        linear = self.spec.stored_name(module)
        if not self._outer or linear not in self._adaptable:
            return y
        outputs, inputs = self.spec.matrix_shape(module)
        for first_rank in range(0, self._max_lora_rank, ranks_per_term(self._max_lora_rank, self._deterministic)):
            term = term_inputs(self._outer, term_name(linear, first_rank), inputs, outputs)
            y = add_term(self, x, y, term, self._deterministic)
        return y

    def _base_gemm(self, x: ir.Value, module: str, expert: int | None) -> ir.Value:
        if not self.spec.linear_format(module).is_packed:
            return self.emit("Gemm", x, self.weight(f"{module}.weight", expert), transB=1)
        if self.spec.linear_format(module).reordered:
            x = self.emit("Gather", x, self.weight(f"{module}.order", expert), axis=1)
        outputs, inputs = self.spec.matrix_shape(module)
        group = self.spec.linear_format(module).group
        matrix = FourBitOperand(
            nibbles=self.weight(f"{module}.nibbles", expert, shape=(outputs, inputs // group, group // 2)),
            scales=self.weight(f"{module}.scales", expert),
            zeros=self.weight(f"{module}.zeros", expert),
            outputs=outputs,
            inputs=inputs,
            group=group,
        )
        return self.four_bit_gemm(x, matrix)

    def four_bit_gemm(self, x: ir.Value, matrix: FourBitOperand) -> ir.Value:
        if not self._deterministic:
            return self.mat_mul_n_bits(x, matrix, _ACCURACY_FP32)
        # A single row takes another kernel, which rounds differently. So a spare row is added, and then dropped.
        spare_row = self.emit("Slice", x, self.int64s(0), self.int64s(1))
        padded = self.emit("Concat", x, spare_row, axis=0)
        result = self.mat_mul_n_bits(padded, matrix, _ACCURACY_FP32)
        return self.emit("Slice", result, self.int64s(0), self.int64s(-1))

    def mat_mul_n_bits(self, x: ir.Value, matrix: FourBitOperand, accuracy_level: int) -> ir.Value:
        return self.emit(
            "MatMulNBits",
            x,
            matrix.nibbles,
            matrix.scales,
            matrix.zeros,
            domain="com.microsoft",
            accuracy_level=accuracy_level,
            N=matrix.outputs,
            K=matrix.inputs,
            bits=4,
            block_size=matrix.group,
        )

    @property
    def _router(self) -> RouterSpec:
        router = self.spec.routed_mlp.router
        assert router
        return router

    def experts(self, x: ir.Value, router_input: ir.Value, layer: str) -> ir.Value:
        """Works on pairs of a token and one of its experts, sorted by expert. An expert with none costs nothing."""
        top_k = self._router.experts_per_token
        routing_weights, expert_ids = self._route(router_input, layer)
        expert_of_pair = self.reshape(expert_ids, -1)
        num_pairs = self.emit("Shape", expert_of_pair)
        order = self._argsort(expert_of_pair, num_pairs)
        pairs_per_expert = self._count_by_expert(expert_of_pair)

        token_of_pair = self.emit("Div", order, self.int64s(top_k))
        rows = self.emit("Gather", x, token_of_pair)
        rows = self._grouped_gemm(rows, pairs_per_expert, f"{layer}.up")
        rows = self.activate(rows, divisor=None)
        rows = self._grouped_gemm(rows, pairs_per_expert, f"{layer}.down")

        rows = self.emit("Gather", rows, self._argsort(order, num_pairs))  # back in the tokens' order
        rows = self.emit("Mul", rows, self.reshape(routing_weights, -1, 1))
        return self._sum_over_experts(self.reshape(rows, -1, top_k * self.spec.spec.hidden_size))

    def _route(self, x: ir.Value, layer: str) -> tuple[ir.Value, ir.Value]:
        """The routing weights and the ids of each token's experts."""
        probabilities = self.emit("Softmax", self.gemm(x, f"{layer}.router"))
        top_k = self.int64s(self._router.experts_per_token)
        weights, ids = self.op_multi_out("TopK", [probabilities, top_k], num_outputs=2)
        if self._router.normalise:
            weights = self.emit("Div", weights, self._sum_over_experts(weights))
        return weights, ids

    def _argsort(self, x: ir.Value, length: ir.Value) -> ir.Value:
        _, indices = self.op_multi_out("TopK", [x, length], {"largest": 0}, num_outputs=2)
        return indices

    def _count_by_expert(self, expert_ids: ir.Value) -> ir.Value:
        every_expert = self.constant(np.arange(self.spec.routed_mlp.num_experts)[:, None], np.int64)
        matches = self.emit("Cast", self.emit("Equal", expert_ids, every_expert), to=INT64)
        return self.emit("ReduceSum", matches, self.int64s(1), keepdims=0)

    def _grouped_gemm(self, rows: ir.Value, rows_per_expert: ir.Value, module: str) -> ir.Value:
        groups = self.op_multi_out(
            "Split", [rows, rows_per_expert], {"axis": 0}, num_outputs=self.spec.routed_mlp.num_experts
        )
        results = [self.gemm(group, module, expert) for expert, group in enumerate(groups)]
        return self.emit("Concat", *results, axis=0)

    def _sum_over_experts(self, x: ir.Value) -> ir.Value:
        """Each row holds one part for each of its token's experts. They are added in order.

        ReduceSum would not do: the order of its additions depends on the number of rows.
        """
        top_k = self._router.experts_per_token
        parts = self.op_multi_out("Split", [x], {"axis": 1, "num_outputs": top_k}, num_outputs=top_k)
        return self.emit("Sum", *parts)


Lowering = TypeVar("Lowering", bound=CpuLowering)


def cpu_graph(
    new_lowering: Callable[[], Lowering], record: Callable[[Lowering], dict[str, ir.Value]], max_lora_rank: int
) -> bytes:
    """`record` calls the graph's operations, and returns its outputs by name. A rank of 0 means no adapters."""
    if not max_lora_rank:
        lowering = new_lowering()
        outputs = [as_output(value, name) for name, value in record(lowering).items()]
        return lowering.serialize(lowering.inputs, outputs)
    outer = OuterGraph()
    branches = []
    for prefix, rank in (("adapted.", max_lora_rank), ("plain.", 0)):
        lowering = new_lowering()
        lowering.become_branch(outer, rank)
        values = record(lowering)
        outputs = [as_output(value, prefix + name) for name, value in values.items()]
        branches.append(lowering.to_graph([], outputs, prefix))
    adapted, plain = branches
    return outer.serialize_branches(adapted, plain, list(values))


def cpu_stage_graph(
    stage: Stage, weights: Mapping[str, StoredTensor], deterministic: bool, max_lora_rank: int = 0
) -> bytes:
    return cpu_graph(partial(CpuLowering, stage, weights, deterministic), stage.define, max_lora_rank)
