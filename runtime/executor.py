"""The interface between the scheduler and a back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from logitrt.plugins.arrays import Array
from logitrt.plugins.batch import Batch


@dataclass(frozen=True)
class Limits:
    max_batch_size: int
    max_num_tokens: int
    max_seq_len: int
    kv_tokens: int


@dataclass(frozen=True)
class Step:
    batch: Batch
    head_rows: Array  # HEAD_ROW; their `record` offsets are the executor's to set
    chosen_ids: Array


class Executor(Protocol):
    limits: Limits
    depth: int  # how many steps may be in flight
    step_sizes: list[int]  # numbers of tokens that between them take every path through its libraries

    def launch(self, step: Step) -> Callable[[], Array]:
        """Steps run in the order launched. The result waits, and gives the head rows' records end to end."""

    def close(self) -> None: ...
