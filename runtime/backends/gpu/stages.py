"""What a GPU back end supplies to the executor: ways to run the dense stages of build/model/stages.py."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

from logitrt.build.model.stages import Stage
from logitrt.build.vision.stages import TowerStage
from logitrt.plugins.cuda.array import DeviceArray
from logitrt.plugins.lora.cuda import LoraKernels

# Finds a stage's input, output or weight by its name. A stage serves many layers, so this differs from call to call.
GetTensor: TypeAlias = Callable[[str], DeviceArray]
# Enqueues a stage, or a part of one, for a number of rows.
RunStage: TypeAlias = Callable[[int, GetTensor], None]


def in_sequence(parts: Sequence[RunStage], scratch: Mapping[str, DeviceArray]) -> RunStage:
    """A stage that runs `parts` in order. `scratch` has the tensors that pass between them."""

    def run(num_rows: int, tensor: GetTensor) -> None:
        def scratch_or_tensor(name: str) -> DeviceArray:
            return scratch[name] if name in scratch else tensor(name)

        for part in parts:
            part(num_rows, scratch_or_tensor)

    return run


def stage_buffers(stage: Stage, dtype: str, buffers: Mapping[str, DeviceArray]) -> dict[str, DeviceArray]:
    """`buffers`, as the stage sees them. Each is as wide as the widest stage needs, and the others pack its start."""
    views = dict(buffers)
    for name, (_, width) in stage.stage_tensors(dtype).items():
        views[name] = buffers[name].view((len(buffers[name]), width))
    return views


@dataclass(frozen=True)
class LmHeadOption:
    """One way to compute the LM head's logits."""

    name: str
    open: Callable[[], RunStage]
    has_logprob_plugin: bool = False  # if so, it writes the records and normalisers too


class SizedStage(NamedTuple):
    stage: TowerStage
    sizes: list[int]  # the numbers of rows at which it will run, rising


class DenseStages(Protocol):
    lm_head_options: list[LmHeadOption]  # in order of preference; the first that passes its check is used

    @property
    def body(self) -> Mapping[Stage, RunStage]:
        """Every stage before the LM head."""

    def open_adapted_body(self, lora: LoraKernels) -> Mapping[Stage, RunStage]:
        """The same stages, for a step with adapters."""

    def open_tower(self, stages: Sequence[SizedStage]) -> Mapping[str, RunStage]:
        """A way to run each of a vision tower's distinct stages, by its name."""
