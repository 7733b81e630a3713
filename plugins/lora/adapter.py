"""An adapter as the back ends take it, and the adapters of one step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from logitrt.utils.arrays import Array

NO_ADAPTER = -1  # as a slot: the sequence runs on the base model


class LoraPart(NamedTuple):
    """Adds `x @ a.T @ b.T` to a linear's outputs from `at` on. `x` is the linear's input, in the model's own order."""

    at: int
    a: Array  # float32 [rank, inputs]
    b: Array  # float32 [outputs of this part, rank], already times the adapter's scale


@dataclass(frozen=True, eq=False)
class Adapter:
    """A fused linear has a part for each adapted linear of the checkpoint: up to three, which never overlap."""

    digest: str  # SHA-256 of all that decides its results, so an adapter is known by its content
    linears: Mapping[str, Sequence[LoraPart]]  # by our name for the linear, such as "layers.3.qkv"


class StepAdapters(NamedTuple):
    """A back end has `Limits.max_loras` slots. Each keeps its adapter between steps, but not through a sleep."""

    slots: Array  # int32 [sequences]: each one's slot, or NO_ADAPTER
    loads: Sequence[tuple[int, Adapter]] = ()  # slots to fill first; steps in flight must still see the old contents
