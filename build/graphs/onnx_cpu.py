"""The graphs that ONNX Runtime runs for the dense stages, in fp32."""

from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir

from logitrt.build.graphs import onnx_formats
from logitrt.build.graphs.onnx import ROWS, OnnxLowering
from logitrt.build.graphs.onnx_experts import RoutedExperts
from logitrt.build.graphs.onnx_lora import OuterGraph, add_term, term_inputs
from logitrt.build.graphs.tape import FLOAT, GraphTape, as_output
from logitrt.build.model.stages import Stage
from logitrt.build.weights.safetensors_io import StoredTensor
from logitrt.plugins.lora.cpu import ranks_per_term, term_name
from logitrt.utils.arrays import Array

_ACCURACY_FP32 = 1  # an `accuracy_level` of MatMulNBits


class FourBitOperand(NamedTuple):
    """A matrix in the layout of `weights/formats/int4.py`."""

    nibbles: ir.Value
    scales: ir.Value
    zeros: ir.Value | None  # None if they are all 8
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
        self.model = stage.spec
        self._weights = weights
        self._file_name = weights["embedding.weight"].path.resolve().name
        self._deterministic = deterministic
        self._constants: dict[object, ir.Value] = {}
        self._outer: OuterGraph | None = None
        self._max_lora_rank = 0
        self._adaptable: Container[str] = ()

    def become_branch(self, outer: OuterGraph, max_lora_rank: int) -> None:
        """With a rank of 0, it is the branch that has no adapters."""
        self._outer = outer
        self._max_lora_rank = max_lora_rank
        self._adaptable = self.model.adaptable_linears if max_lora_rank else ()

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

    def _num_copies(self, module: str) -> int:
        return self.model.linears[self.spec.stored_name(module)].copies

    def weight(self, name: str, copy: int | None = None, shape: tuple[int, ...] = ()) -> ir.Value:
        """The whole weight, or one expert's or head's part of it, in its own shape unless `shape` is given."""
        tensor = self._weights[self.spec.stored_name(name)]
        if copy is not None:
            tensor = tensor.chunk(copy, self._num_copies(name.rpartition(".")[0]))
        dtype = ir.DataType.from_numpy(tensor.dtype)
        external = ir.ExternalTensor(
            location=self._file_name,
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

    def gemm(self, x: ir.Value, module: str, copy: int | None = None) -> ir.Value:
        """The adapters come before any bias, so that both branches fuse the bias with what follows in the same way."""
        y = self._base_gemm(x, module, copy)
        linear = self.spec.stored_name(module)
        if not self._outer or linear not in self._adaptable:
            return y
        outputs, inputs = self.spec.matrix_shape(module)
        for first_rank in range(0, self._max_lora_rank, ranks_per_term(self._max_lora_rank, self._deterministic)):
            term = term_inputs(self._outer, term_name(linear, first_rank), inputs, outputs)
            y = add_term(self, x, y, term, self._deterministic)
        return y

    def _base_gemm(self, x: ir.Value, module: str, copy: int | None) -> ir.Value:
        if not self.spec.linear_format(module).is_packed:
            return self.emit("Gemm", x, self.weight(f"{module}.weight", copy), transB=1)
        if self.spec.linear_format(module).kind != "int4":
            return self._converted_gemm(x, module, copy)
        if self.spec.linear_format(module).reordered:
            x = self.emit("Gather", x, self.weight(f"{module}.order", copy), axis=1)
        outputs, inputs = self.spec.matrix_shape(module)
        group = self.spec.linear_format(module).group
        matrix = FourBitOperand(
            nibbles=self.weight(f"{module}.nibbles", copy, shape=(outputs, inputs // group, group // 2)),
            scales=self.weight(f"{module}.scales", copy),
            zeros=self.weight(f"{module}.zeros", copy),
            outputs=outputs,
            inputs=inputs,
            group=group,
        )
        return self.four_bit_gemm(x, matrix)

    def _converted_gemm(self, x: ir.Value, module: str, copy: int | None) -> ir.Value:
        """For the formats that ONNX Runtime does not take as they are stored."""
        held_as = self.spec.linear_format(module)
        outputs, inputs = self.spec.matrix_shape(module)

        def tensor(kind: str, shape: tuple[int, ...]) -> ir.Value:
            return self.weight(f"{module}.{kind}", copy, shape)

        def operand(name: str, make: Callable[[GraphTape], ir.Value]) -> ir.Value:
            return self._outer.matrix(f"{module}.{copy}.{name}", make) if self._outer else make(self)

        if held_as.kind == "fp8":
            weight = operand(
                "weight", lambda tape: onnx_formats.fp8_in_floats(tape, tensor, outputs, inputs, held_as.group)
            )
            return self.emit("Gemm", x, weight, transB=1)
        matrix = FourBitOperand(
            nibbles=operand("nibbles", lambda tape: onnx_formats.mxfp4_nibbles(tape, tensor, outputs, inputs)),
            scales=operand("scales", lambda tape: onnx_formats.mxfp4_scales(tape, tensor)),
            zeros=None,
            outputs=outputs,
            inputs=2 * inputs,
            group=onnx_formats.MXFP4_AS_INT4_GROUP,
        )
        return self.four_bit_gemm(onnx_formats.each_input_twice(self, x, inputs), matrix)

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
            *([] if matrix.zeros is None else [matrix.zeros]),
            domain="com.microsoft",
            accuracy_level=accuracy_level,
            N=matrix.outputs,
            K=matrix.inputs,
            bits=4,
            block_size=matrix.group,
        )

    def linear_by_head(self, x: ir.Value, module: str) -> ir.Value:
        """A GEMM for each head. One batched MatMul would not be prepacked, and would round a single row differently."""
        num_heads = self._num_copies(module)
        heads = self.op_multi_out("Split", [x], {"axis": 1, "num_outputs": num_heads}, num_outputs=num_heads)
        return self.emit("Concat", *(self.gemm(head, module, index) for index, head in enumerate(heads)), axis=1)

    def experts(self, x: ir.Value, router_input: ir.Value, layer: str) -> ir.Value:
        return RoutedExperts(self, self.spec.routed_mlp, layer)(x, router_input)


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
