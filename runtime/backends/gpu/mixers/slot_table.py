"""A K/V pool's slot table on a GPU, and the packed steps through which attention reads and writes that pool."""

from collections.abc import Hashable, Mapping

import numpy as np

from logitrt.plugins.attention.cuda import prepare_slot_table_edits
from logitrt.plugins.attention.plan import AttentionPlan
from logitrt.plugins.batch import max_step_words, pack_step
from logitrt.plugins.cuda.device import Device
from logitrt.runtime.backends.gpu.staging import StagingBuffer
from logitrt.utils.arrays import Array

MAX_TABLE_EDITS = 2**18  # in one upload


def step_sizes(max_tokens: int, plan_words: Mapping[Hashable, int], *, with_extras: bool) -> dict[Hashable, int]:
    """The most words in the step of each geometry of attention. Only the first carries the table's edits."""
    return {
        geometry: max_step_words(max_tokens, 0 if index else MAX_TABLE_EDITS, words, with_extras=with_extras)
        for index, (geometry, words) in enumerate(plan_words.items())
    }


class SlotTable:
    def __init__(self, device: Device, num_cells: int, step_words: Mapping[Hashable, int]) -> None:
        """`step_words` comes from `step_sizes`."""
        self.cells = device.allocate(num_cells, np.int32)
        self.steps = {geometry: device.allocate(words, np.int32) for geometry, words in step_words.items()}
        self.first_step = next(iter(self.steps.values()))
        self.enqueue_edits = prepare_slot_table_edits(device, self.first_step, self.cells)

    def upload(
        self,
        staging: StagingBuffer,
        *,
        tokens: Array,
        edits: Array,
        plans: Mapping[Hashable, AttentionPlan],
        extras: Array | None,
    ) -> None:
        while len(edits) > MAX_TABLE_EDITS:  # many long cache hits at once; the surplus goes first, with no tokens
            staging.upload(self.first_step, pack_step(tokens[:0], edits[:MAX_TABLE_EDITS]))
            self.enqueue_edits()
            edits = edits[MAX_TABLE_EDITS:]
        for geometry, step in self.steps.items():
            staging.upload(step, pack_step(tokens, edits, plans[geometry], extras))
            edits = edits[:0]
