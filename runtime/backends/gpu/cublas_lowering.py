"""Turns a dense stage into launches for the cuBLAS back end, and fuses biases and residual additions on the way."""

from dataclasses import dataclass, field

from logitrt.build.model.operations import StageSpec
from logitrt.plugins.cuda.array import DeviceArray
from logitrt.plugins.elementwise.cuda import ActivationKernels, NormKernel, Term
from logitrt.plugins.gemm.cublas import GemmShape
from logitrt.plugins.lora.cuda import LoraKernels
from logitrt.runtime.backends.gpu.gemms.custom import CustomGemms
from logitrt.runtime.backends.gpu.gemms.dense import DenseGemms
from logitrt.runtime.backends.gpu.lora.linears import PARTS
from logitrt.runtime.backends.gpu.stages import GetTensor, RunStage


@dataclass(frozen=True)
class StageKernels:
    dense_gemms: DenseGemms
    custom_gemms: CustomGemms
    norm: NormKernel
    activation: ActivationKernels
    lora: LoraKernels | None = None  # only for the steps that have adapters


@dataclass(eq=False)
class LazyTensor:
    """A buffer, and the additions that it still lacks. The kernel that next reads the buffer does them."""

    name: str
    width: int
    pending_bias: str | None = None  # the name of a weight
    pending_terms: list["LazyTensor"] = field(default_factory=list)  # only for the residual stream
    is_residual: bool = False
    rounded: "LazyTensor | None" = None  # a copy in the model's dtype, if a norm has made one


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
        self.intermediates: list[LazyTensor] = []  # each needs a scratch buffer in the model's dtype

    def _new_tensor(self, name: str, width: int, pending_bias: str | None = None) -> LazyTensor:
        tensor = LazyTensor(name, width, pending_bias)
        self.intermediates.append(tensor)
        return tensor

    def _if_stored(self, module: str | None, kind: str) -> str | None:
        """The name of a module's weight, if the model has it."""
        name = f"{module}.{kind}"
        return name if module and self._spec.stage_weight_shape(name) else None

    def input(self, name: str) -> LazyTensor:
        _, width = self._spec.stage_tensors(self._dtype)[name]
        return LazyTensor(name, width, is_residual=name != "attended")  # the other inputs are fp32

    def experts(self, x: LazyTensor, router_input: LazyTensor, layer: str) -> LazyTensor:
        out = self._new_tensor(layer, x.width)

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

        self.launches.append(launch)
        return out

    def linear(self, x: LazyTensor, module: str) -> LazyTensor:
        outputs, _ = self._spec.matrix_shape(module)
        if self._spec.linear_format(module).is_packed:
            return self._four_bit_linear(x, module, outputs)
        out = self._new_tensor(module, outputs, self._if_stored(module, "bias"))
        shape = GemmShape(outputs, x.width, self._dtype, self._dtype)
        self.gemm_shapes.append(shape)

        def launch(num_rows: int, tensor: GetTensor) -> None:
            weight = tensor(f"{module}.weight")
            self._kernels.dense_gemms(shape, num_rows=num_rows, x=tensor(x.name), weight=weight, out=tensor(out.name))

        self.launches.append(self._with_adapters(launch, module, x, out))
        return out

    def _four_bit_linear(self, x: LazyTensor, module: str, outputs: int) -> LazyTensor:
        out = self._new_tensor(module, outputs)  # this kernel adds the bias itself

        def launch(num_rows: int, tensor: GetTensor) -> None:
            self._kernels.custom_gemms.linear(
                self._spec, num_rows, tensor, module, x=tensor(x.name), out=tensor(out.name)
            )

        self.launches.append(self._with_adapters(launch, module, x, out))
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
        return LazyTensor(residual.name, residual.width, pending_terms=[*residual.pending_terms, x], is_residual=True)

    def norm(self, x: LazyTensor, module: str | None, *, replaces_residual: bool = False) -> LazyTensor:
        if module is None and x.rounded:
            return x.rounded

        if x.is_residual:
            residual_name = x.name
            terms = x.pending_terms
            residual_scale = self._spec.residual_scale
            out = self._new_tensor(f"normed.{x.width}", x.width)
        else:  # a GEMM's output, as the only term of a sum
            residual_name = None
            terms = [x]
            residual_scale = 1.0
            out = self._new_tensor(f"normed.{x.name}", x.width)

        sum_name = None
        if x.pending_terms:  # this launch does the additions, so later readers of `x` find them done
            sum_name = "next_residual"
            x.name = sum_name
            x.pending_terms = []
        weight_name = self._if_stored(module, "weight")
        bias_name = self._if_stored(module, "bias")

        def launch(num_rows: int, tensor: GetTensor) -> None:
            sum_out = _optional(tensor, sum_name)
            self._kernels.norm(
                num_rows=num_rows,
                residual=_optional(tensor, residual_name),
                terms=[Term(tensor(term.name), _optional(tensor, term.pending_bias)) for term in terms],
                residual_scale=residual_scale,
                sum_out=sum_out,
                norm_weight=_optional(tensor, weight_name),
                norm_bias=_optional(tensor, bias_name),
                eps=self._spec.eps_of(module),
                out=tensor(out.name),
                out_fp32=sum_out if replaces_residual else None,
            )

        self.launches.append(launch)
        return out

    def norm_residual(self, residual: LazyTensor, module: str) -> LazyTensor:
        residual.rounded = self.norm(residual, module, replaces_residual=True)
        return residual

    def activate(self, x: LazyTensor, divisor: str | None) -> LazyTensor:
        width = x.width // self._spec.up_parts
        out = self._new_tensor(f"activated.{width}", width)

        def launch(num_rows: int, tensor: GetTensor) -> None:
            self._kernels.activation.activate(
                num_rows=num_rows,
                x=tensor(x.name),
                bias=_optional(tensor, x.pending_bias),
                divisor=_optional(tensor, divisor),
                out=tensor(out.name),
            )

        self.launches.append(launch)
        return out

    def logits(self, hidden: LazyTensor) -> LazyTensor:
        raise NotImplementedError("the LM head is a single GEMM: see cublas.py")

    def output(self, name: str, result: LazyTensor) -> None:
        """Makes `result` the stage's output of that name. No later kernel will add its bias, so that is done here."""
        result.name = name
        self.intermediates = [other for other in self.intermediates if other is not result]
        bias_name = result.pending_bias
        if bias_name is None:
            return

        def launch(num_rows: int, tensor: GetTensor) -> None:
            self._kernels.activation.add_bias(num_rows=num_rows, x=tensor(name), bias=tensor(bias_name))

        self.launches.append(launch)
