"""What a GPU back end supplies to the executor."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from logitrt.build.stages import Stage

# Enqueues a stage on so many rows, given a function from each of its tensors' names to an address.
RunStage: TypeAlias = Callable[[int, Callable[[str], int]], None]


@dataclass(frozen=True)
class HeadOption:
    name: str
    open: Callable[[], RunStage]
    has_logprobs: bool = False  # it ends in the logprob plugin, so it also writes records and normalisers


class DenseStages(Protocol):
    heads: list[HeadOption]  # the first that passes its check is used

    @property
    def body(self) -> Mapping[Stage, RunStage]: ...
