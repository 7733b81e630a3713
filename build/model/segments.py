"""Cuts a stage into TensorRT plans and the parts between them: routed experts and 4-bit GEMMs are our own kernels."""

from dataclasses import dataclass
from itertools import groupby

from logitrt.build.model.operations import StageSpec
from logitrt.build.model.stages import Stage
from logitrt.build.vision.stages import TowerStage
from logitrt.plugins.logprobs.cuda import padded_vocab


@dataclass(eq=False)
class TracedTensor:
    """A tensor with a row for each token."""

    name: str
    dtype: str
    width: int


@dataclass(frozen=True)
class TracedOp:
    """One call of a method of `stages.Operations`."""

    operation: str  # the method's name
    inputs: tuple[TracedTensor, ...]
    names: tuple[str | float | None, ...]  # its other arguments, such as the module or weight that it uses
    output: TracedTensor


@dataclass(frozen=True)
class Segment:
    """Consecutive operations that all run in one TensorRT plan, or all run in our kernels."""

    name: str
    calls: list[TracedOp]
    is_plan: bool
    inputs: list[TracedTensor]
    outputs: list[TracedTensor]


class _Tracer:
    """A `stages.Operations` that computes nothing, and records each call."""

    def __init__(self, spec: StageSpec, dtype: str) -> None:
        self._spec = spec
        self._dtype = dtype
        self.tensors: list[TracedTensor] = []
        self.calls: list[TracedOp] = []

    def _record(
        self, operation: str, inputs: tuple[TracedTensor, ...], *names: str | float | None, dtype: str, width: int
    ) -> TracedTensor:
        output = TracedTensor(f"{operation}.{len(self.calls)}", dtype, width)
        self.tensors.append(output)
        self.calls.append(TracedOp(operation, inputs, names, output))
        return output

    def input(self, name: str) -> TracedTensor:
        dtype, width = self._spec.stage_tensors(self._dtype)[name]
        tensor = TracedTensor(name, dtype, width)
        self.tensors.append(tensor)
        return tensor

    def norm(self, x: TracedTensor, module: str | None) -> TracedTensor:
        return self._record("norm", (x,), module, dtype=self._dtype, width=x.width)

    def norm_residual(self, residual: TracedTensor, module: str) -> TracedTensor:
        return self._record("norm_residual", (residual,), module, dtype="float32", width=residual.width)

    def linear(self, x: TracedTensor, module: str) -> TracedTensor:
        outputs, _ = self._spec.matrix_shape(module)
        return self._record("linear", (x,), module, dtype=self._dtype, width=outputs)

    def activate(self, x: TracedTensor, divisor: str | None) -> TracedTensor:
        return self._record("activate", (x,), divisor, dtype=self._dtype, width=x.width // self._spec.up_parts)

    def linear_by_head(self, x: TracedTensor, module: str) -> TracedTensor:
        outputs, inputs = self._spec.matrix_shape(module)
        return self._record("linear_by_head", (x,), module, dtype=self._dtype, width=x.width // inputs * outputs)

    def gate(self, x: TracedTensor, gate: TracedTensor, activation: str) -> TracedTensor:
        return self._record("gate", (x, gate), activation, dtype=self._dtype, width=x.width)

    def sum(self, x: TracedTensor, y: TracedTensor, scale: float) -> TracedTensor:
        return self._record("sum", (x, y), scale, dtype=self._dtype, width=x.width)

    def experts(self, x: TracedTensor, router_input: TracedTensor, layer: str) -> TracedTensor:
        return self._record("experts", (x, router_input), layer, dtype=self._dtype, width=x.width)

    def scale(self, residual: TracedTensor, weight: str) -> TracedTensor:
        return self._record("scale", (residual,), weight, dtype="float32", width=residual.width)

    def add(self, residual: TracedTensor, x: TracedTensor) -> TracedTensor:
        return self._record("add", (residual, x), dtype="float32", width=residual.width)

    def logits(self, hidden: TracedTensor) -> TracedTensor:
        vocab_size, _ = self._spec.stage_weight_shape("head.weight")
        return self._record("logits", (hidden,), dtype="float32", width=padded_vocab(vocab_size))


def segments(stage: Stage, dtype: str) -> list[Segment]:
    """A stage's segments, in the order that they run."""
    tracer = _Tracer(stage, dtype)
    return _cut(stage.name, stage, tracer, stage.define(tracer))


def tower_segment(stage: TowerStage, dtype: str) -> Segment:
    """A tower has no experts and no 4-bit matrices, so each of its stages is one plan."""
    tracer = _Tracer(stage, dtype)
    (segment,) = _cut(stage.name, stage, tracer, stage.define(tracer))
    return segment


def _cut(stage: str, spec: StageSpec, tracer: _Tracer, stage_outputs: dict[str, TracedTensor]) -> list[Segment]:
    for name, tensor in stage_outputs.items():
        tensor.name = name

    found = []
    num_plans = 0
    for is_plan, group in groupby(tracer.calls, lambda call: _runs_in_tensorrt(call, spec)):
        calls = list(group)
        written = {call.output for call in calls}
        read = {tensor for call in calls for tensor in call.inputs}
        read_by_others = [tensor for call in tracer.calls if call not in calls for tensor in call.inputs]
        needed_outside = dict.fromkeys([*stage_outputs.values(), *read_by_others])
        segment = Segment(
            name=f"{stage}_{num_plans + 1}" if num_plans else stage,  # a plan's file is named after this
            calls=calls,
            is_plan=is_plan,
            inputs=[tensor for tensor in tracer.tensors if tensor in read and tensor not in written],
            outputs=[tensor for tensor in needed_outside if tensor in written],
        )
        found.append(segment)
        if is_plan:
            num_plans += 1
    return found


def _runs_in_tensorrt(call: TracedOp, spec: StageSpec) -> bool:
    if call.operation == "linear":
        (module,) = call.names
        return not spec.linear_format(str(module)).is_packed
    return call.operation != "experts"
