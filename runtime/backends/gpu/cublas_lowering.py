"""Turns a dense stage into launches for the cuBLAS back end, and fuses biases and residual additions on the way."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

from logitrt.build.model.layer_weights import Linear
from logitrt.build.model.operations import StageSpec
from logitrt.plugins.cuda.array import DeviceArray
from logitrt.plugins.elementwise.cuda import ActivationKernels, NormKernel, Term
from logitrt.plugins.gemm.cublas import GemmShape
from logitrt.plugins.lora.cuda import LoraKernels
from logitrt.runtime.backends.gpu.gemms.by_head import HeadGemms
from logitrt.runtime.backends.gpu.gemms.custom import CustomGemms
from logitrt.runtime.backends.gpu.gemms.dense import DenseGemms
from logitrt.runtime.backends.gpu.lora.linears import PARTS
from logitrt.runtime.backends.gpu.stages import GetTensor, RunStage


@dataclass(frozen=True)
class StageKernels:
    dense_gemms: DenseGemms
    custom_gemms: CustomGemms
    head_gemms: HeadGemms
    norm: NormKernel
    activation: ActivationKernels
    lora: LoraKernels | None = None  # only for the steps that have adapters


@dataclass(eq=False)
class LazyTensor:
    """A buffer, and the arithmetic that it still lacks. The kernel that next reads the buffer does that."""

    name: str
    width: int
    pending_bias: str | None = None  # the name of a weight
    pending_terms: list["LazyTensor"] = field(default_factory=list)  # only for the residual stream
    pending_factor: str | None = None  # the same; the name of a weight that multiplies it after those terms
    is_residual: bool = False
    rounded: "LazyTensor | None" = None  # a copy in the model's dtype, if a norm has made one


class ScratchSlot(NamedTuple):
    """Names a buffer in the model's dtype. Stages run one after another, so those with the same slot can share it."""

    width: int
    number: int


def _optional(tensor: GetTensor, name: str | None) -> DeviceArray | None:
    return None if name is None else tensor(name)


class CublasLowering:
    """A `stages.Operations` that collects `launches`.

    A launch looks its tensors up by name each time that it runs. So `output` can redirect a result by renaming it.
    """

    def __init__(self, spec: StageSpec, dtype: str, kernels: StageKernels) -> None:
        self._spec = spec
        self._dtype = dtype
        self._kernels = kernels
        self.launches: list[RunStage] = []
        self.gemm_shapes: list[GemmShape] = []  # of the dense GEMMs among them
        self._first_write: dict[LazyTensor, int] = {}  # of each intermediate result, as an index in `launches`
        self._last_read: dict[LazyTensor, int] = {}

    def _new_tensor(self, width: int, pending_bias: str | None = None) -> LazyTensor:
        """The result of the launch that comes next."""
        index = len(self.launches)
        tensor = LazyTensor(f"scratch.{index}", width, pending_bias)
        self._first_write[tensor] = self._last_read[tensor] = index
        return tensor

    def _append(self, launch: RunStage, *, reads: Sequence[LazyTensor]) -> None:
        for tensor in reads:
            self._last_read[tensor] = len(self.launches)
        self.launches.append(launch)

    def scratch_slots(self) -> dict[str, ScratchSlot]:
        """The buffer of each intermediate result, by its name. A buffer is used again after its last reader."""
        slots = {}
        busy_until: dict[ScratchSlot, int] = {}
        for tensor, written in self._first_write.items():
            candidates = (ScratchSlot(tensor.width, number) for number in count())
            slot = next(each for each in candidates if busy_until.get(each, -1) < written)
            busy_until[slot] = self._last_read[tensor]
            slots[tensor.name] = slot
        return slots

    def _add_pending_bias(self, x: LazyTensor) -> None:
        """For a reader that cannot add the bias itself."""
        bias_name = x.pending_bias
        if bias_name is None:
            return
        x.pending_bias = None

        def launch(num_rows: int, tensor: GetTensor) -> None:
            self._kernels.activation.add_bias(num_rows=num_rows, x=tensor(x.name), bias=tensor(bias_name))

        self._append(launch, reads=[x])

    def _if_stored(self, module: str | None, kind: str) -> str | None:
        """The name of a module's weight, if the model has it."""
        name = f"{module}.{kind}"
        return name if module and self._spec.stage_weight_shape(name) else None

    def input(self, name: str) -> LazyTensor:
        _, width = self._spec.stage_tensors(self._dtype)[name]
        return LazyTensor(name, width, is_residual=name != "attended")  # the other inputs are fp32

    def experts(self, x: LazyTensor, router_input: LazyTensor, layer: str) -> LazyTensor:
        out = self._new_tensor(x.width)

        def launch(num_rows: int, tensor: GetTensor) -> None:
            self._kernels.custom_gemms.experts(
                self._spec,
                num_rows,
                tensor,
                layer,
                x=tensor(x.name),
                router_input=tensor(router_input.name),
                out=tensor(out.name),
            )

        self._append(launch, reads=[x, router_input])
        return out

    def linear(self, x: LazyTensor, module: str) -> LazyTensor:
        self._add_pending_bias(x)
        outputs, _ = self._spec.matrix_shape(module)
        if self._spec.linear_format(module).is_packed:
            return self._packed_linear(x, module, outputs)
        out = self._new_tensor(outputs, self._if_stored(module, "bias"))
        shape = GemmShape(outputs, x.width, self._dtype, self._dtype)
        self.gemm_shapes.append(shape)

        def launch(num_rows: int, tensor: GetTensor) -> None:
            weight = tensor(f"{module}.weight")
            self._kernels.dense_gemms(shape, num_rows=num_rows, x=tensor(x.name), weight=weight, out=tensor(out.name))

        self._append(self._with_adapters(launch, module, x, out), reads=[x])
        return out

    def _packed_linear(self, x: LazyTensor, module: str, outputs: int) -> LazyTensor:
        out = self._new_tensor(outputs)  # this kernel adds the bias itself

        def launch(num_rows: int, tensor: GetTensor) -> None:
            self._kernels.custom_gemms.linear(
                self._spec, num_rows, tensor, module, x=tensor(x.name), out=tensor(out.name)
            )

        self._append(self._with_adapters(launch, module, x, out), reads=[x])
        return out

    def linear_by_head(self, x: LazyTensor, module: str) -> LazyTensor:
        self._add_pending_bias(x)
        outputs, inputs = self._spec.matrix_shape(module)
        heads = x.width // inputs
        gemm = self._kernels.head_gemms.load(Linear(outputs, inputs, heads))
        out = self._new_tensor(heads * outputs)

        def launch(num_rows: int, tensor: GetTensor) -> None:
            gemm(num_rows=num_rows, x=tensor(x.name), weight=tensor(f"{module}.weight"), out=tensor(out.name))

        self._append(launch, reads=[x])
        return out

    def _with_adapters(self, gemm: RunStage, module: str, x: LazyTensor, out: LazyTensor) -> RunStage:
        """The GEMM is the same with adapters as without, so a row that has none keeps its bits."""
        lora = self._kernels.lora
        if lora is None or not (shape := lora.layout.linears.get(self._spec.stored_name(module))):
            return gemm

        def launch(num_rows: int, tensor: GetTensor) -> None:
            parts = tensor(f"{module}.{PARTS}")
            with lora.adding(shape, num_rows=num_rows, parts=parts, x=tensor(x.name), out=tensor(out.name)):
                gemm(num_rows, tensor)

        return launch

    def add(self, residual: LazyTensor, x: LazyTensor) -> LazyTensor:
        assert not residual.pending_factor, "the norm kernel multiplies after it adds"
        return LazyTensor(residual.name, residual.width, pending_terms=[*residual.pending_terms, x], is_residual=True)

    def scale(self, residual: LazyTensor, weight: str) -> LazyTensor:
        return replace(residual, pending_factor=weight, rounded=None)

    def norm(self, x: LazyTensor, module: str | None, *, replaces_residual: bool = False) -> LazyTensor:
        if module is None and x.rounded:
            return x.rounded

        if x.is_residual:
            residual_name = x.name
            terms = x.pending_terms
            residual_scale = self._spec.residual_scale
        else:  # a GEMM's output, as the only term of a sum
            residual_name = None
            terms = [x]
            residual_scale = 1.0
        out = self._new_tensor(x.width)

        sum_name = None
        factor_name = x.pending_factor
        if x.pending_terms or factor_name:  # this launch does that arithmetic, so later readers of `x` find it done
            sum_name = "next_residual"
            x.name = sum_name
            x.pending_terms = []
            x.pending_factor = None
        weight_name = self._if_stored(module, "weight")
        bias_name = self._if_stored(module, "bias")

        def launch(num_rows: int, tensor: GetTensor) -> None:
            sum_out = _optional(tensor, sum_name)
            self._kernels.norm(
                num_rows=num_rows,
                residual=_optional(tensor, residual_name),
                terms=[Term(tensor(term.name), _optional(tensor, term.pending_bias)) for term in terms],
                residual_scale=residual_scale,
                factor=_optional(tensor, factor_name),
                sum_out=sum_out,
                norm_weight=_optional(tensor, weight_name),
                norm_bias=_optional(tensor, bias_name),
                eps=self._spec.eps_of(module),
                out=tensor(out.name),
                out_fp32=sum_out if replaces_residual else None,
            )

        self._append(launch, reads=terms)
        return out

    def norm_residual(self, residual: LazyTensor, module: str) -> LazyTensor:
        residual.rounded = self.norm(residual, module, replaces_residual=True)
        return residual

    def activate(self, x: LazyTensor, divisor: str | None) -> LazyTensor:
        out = self._new_tensor(x.width // self._spec.up_parts)

        def launch(num_rows: int, tensor: GetTensor) -> None:
            self._kernels.activation.activate(
                num_rows=num_rows,
                x=tensor(x.name),
                bias=_optional(tensor, x.pending_bias),
                divisor=_optional(tensor, divisor),
                out=tensor(out.name),
            )

        self._append(launch, reads=[x])
        return out

    def gate(self, x: LazyTensor, gate: LazyTensor, activation: str) -> LazyTensor:
        self._add_pending_bias(x)
        self._add_pending_bias(gate)
        out = self._new_tensor(x.width)

        def launch(num_rows: int, tensor: GetTensor) -> None:
            self._kernels.activation.gate(
                num_rows=num_rows, x=tensor(x.name), gate=tensor(gate.name), activation=activation, out=tensor(out.name)
            )

        self._append(launch, reads=[x, gate])
        return out

    def sum(self, x: LazyTensor, y: LazyTensor, scale: float) -> LazyTensor:
        self._add_pending_bias(x)
        self._add_pending_bias(y)
        out = self._new_tensor(x.width)

        def launch(num_rows: int, tensor: GetTensor) -> None:
            self._kernels.activation.sum(
                num_rows=num_rows, x=tensor(x.name), y=tensor(y.name), scale=scale, out=tensor(out.name)
            )

        self._append(launch, reads=[x, y])
        return out

    def logits(self, hidden: LazyTensor) -> LazyTensor:
        raise NotImplementedError("the LM head is a single GEMM: see cublas.py")

    def output(self, name: str, result: LazyTensor) -> None:
        """Makes `result` the stage's output of that name. No later kernel will add its bias, so that is done here."""
        result.name = name
        self._first_write.pop(result, None)
        self._add_pending_bias(result)
