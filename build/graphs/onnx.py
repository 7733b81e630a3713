"""Lowers the dense stages' operations to standard ONNX, for both TensorRT and ONNX Runtime."""

from abc import ABC, abstractmethod
from typing import Generic, Literal, TypeVar

import onnx_ir as ir

from logitrt.build.graphs.tape import FLOAT, GraphTape
from logitrt.build.model.kinds import Activation
from logitrt.build.model.operations import StageSpec
from logitrt.utils.arrays import DTYPES

ROWS = "rows"  # the name of the dynamic axis: one row for each token
Spec = TypeVar("Spec", bound=StageSpec)


def onnx_dtype(name: str) -> ir.DataType:
    return ir.DataType.from_numpy(DTYPES[name])


class OnnxLowering(GraphTape, ABC, Generic[Spec]):
    """The `stages.Operations` that need only standard ONNX. A subclass says where the weights come from."""

    def __init__(self, spec: Spec, dtype: str) -> None:
        super().__init__()
        self.spec = spec
        self.inputs: list[ir.Value] = []
        self._dtype = onnx_dtype(dtype)

    @abstractmethod
    def weight(self, name: str) -> ir.Value:
        """The value for a stage's weight, such as "this.up.weight"."""

    def add_input(self, name: str, dtype: ir.DataType, shape: tuple[int | str, ...]) -> ir.Value:
        value = ir.val(name, dtype, shape)
        self.inputs.append(value)
        return value

    def _to_fp32(self, x: ir.Value) -> ir.Value:
        return x if self._dtype == FLOAT else self.emit("Cast", x, to=FLOAT)

    def _from_fp32(self, x: ir.Value) -> ir.Value:
        return x if self._dtype == FLOAT else self.emit("Cast", x, to=self._dtype)

    def norm(self, x: ir.Value, module: str | None) -> ir.Value:
        if module is None:
            return self.emit("Cast", x, to=self._dtype)
        if module.endswith("output_norm"):  # the other norms read the residual stream, which is fp32 already
            x = self._to_fp32(x)
        return self._from_fp32(self.norm_residual(x, module))

    def norm_residual(self, residual: ir.Value, module: str) -> ir.Value:
        scale = self.weight(f"{module}.weight")
        if self.spec.norm == "layer":
            bias = self.weight(f"{module}.bias")
            return self.emit("LayerNormalization", residual, scale, bias, epsilon=float(self.spec.eps_of(module)))
        return self.rms_norm(residual, scale, self.spec.eps_of(module))

    def rms_norm(self, x: ir.Value, scale: ir.Value, eps: float) -> ir.Value:
        squares = self.emit("Pow", x, self.constant(2))
        mean = self.emit("ReduceMean", squares, self.int64s(-1))
        root = self.emit("Sqrt", self.emit("Add", mean, self.constant(eps)))
        return self.emit("Mul", self.emit("Div", x, root), scale)

    def gemm(self, x: ir.Value, module: str) -> ir.Value:
        weight = self.weight(f"{module}.weight")
        if self._dtype != ir.DataType.FLOAT16:
            return self.emit("Gemm", x, weight, transB=1)
        # TensorRT folds these casts into one fp16 GEMM that accumulates in fp32. Without them it may do so in fp16.
        return self._from_fp32(self.emit("Gemm", self._to_fp32(x), self._to_fp32(weight), transB=1))

    def linear(self, x: ir.Value, module: str) -> ir.Value:
        x = self.gemm(x, module)
        if self.spec.stage_weight_shape(f"{module}.bias"):
            x = self.emit("Add", x, self.weight(f"{module}.bias"))
        return x

    def linear_by_head(self, x: ir.Value, module: str) -> ir.Value:
        outputs, inputs = self.spec.matrix_shape(module)
        matrices = self.reshape(self.weight(f"{module}.weight"), -1, outputs, inputs)
        heads = self.emit("Transpose", self.reshape(x, 0, -1, inputs), perm=[1, 0, 2])
        matrices = self.emit("Transpose", matrices, perm=[0, 2, 1])
        products = self._from_fp32(self.emit("MatMul", self._to_fp32(heads), self._to_fp32(matrices)))
        return self.reshape(self.emit("Transpose", products, perm=[1, 0, 2]), 0, -1)

    def activate(self, x: ir.Value, divisor: str | None) -> ir.Value:
        if self.spec.gated_mlp:
            halves = self.op_multi_out("Split", [x], {"axis": 1, "num_outputs": 2}, num_outputs=2)
            gate, up = map(self._to_fp32, halves)
            if limit := self.spec.swiglu_limit:
                gate = self.emit("Min", gate, self.constant(limit))
                up = self.emit("Max", self.emit("Min", up, self.constant(limit)), self.constant(-limit))
                up = self.emit("Add", up, self.constant(1))
            x = self.emit("Mul", self._activation(gate, self.spec.activation), up)
        else:
            x = self._activation(self._to_fp32(x), self.spec.activation)
        if divisor is not None:
            x = self.emit("Div", x, self.weight(divisor))
        return self._from_fp32(x)

    def gate(self, x: ir.Value, gate: ir.Value, activation: Activation | Literal["sigmoid"]) -> ir.Value:
        return self._from_fp32(self.emit("Mul", self._to_fp32(x), self._activation(self._to_fp32(gate), activation)))

    def sum(self, x: ir.Value, y: ir.Value, scale: float) -> ir.Value:
        total = self.emit("Add", self._to_fp32(x), self._to_fp32(y))
        return self._from_fp32(total if scale == 1 else self.emit("Mul", total, self.constant(scale)))

    def scale(self, residual: ir.Value, weight: str) -> ir.Value:
        return self.emit("Mul", residual, self.weight(weight))

    def _activation(self, x: ir.Value, activation: Activation | Literal["sigmoid"]) -> ir.Value:
        match activation:
            case "sigmoid":
                return self.emit("Sigmoid", x)
            case "relu":
                return self.emit("Relu", x)
            case "gelu":
                return self.emit("Gelu", x, approximate="none")
            case "gelu_tanh":
                return self.emit("Gelu", x, approximate="tanh")
            case "quick_gelu":
                scaled = self.emit("Mul", x, self.constant(1.702))
                return self.emit("Mul", x, self.emit("Sigmoid", scaled))
            case "silu":
                return self.emit("Mul", x, self.emit("Sigmoid", x))

    def add(self, residual: ir.Value, x: ir.Value) -> ir.Value:
        x = self._to_fp32(x)
        if self.spec.residual_scale != 1:
            x = self.emit("Mul", x, self.constant(self.spec.residual_scale))
        return self.emit("Add", residual, x)

    def logits(self, hidden: ir.Value) -> ir.Value:
        # Casting the operands instead would make TensorRT copy the whole matrix to fp32 on every run.
        # The back end checks at load that TensorRT does not round the result to 16 bits before this cast.
        return self._to_fp32(self.linear(hidden, "head"))
