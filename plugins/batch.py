"""The tokens of one step, packed with no padding. `kernels/step.cuh` mirrors these layouts."""

from dataclasses import dataclass

import numpy as np

from logitrt.plugins.arrays import Array

ID, ROW, POSITION, SLOT = range(4)
LAST_SAMPLED = -1  # as an id: the token last drawn for this row, which the host may not have seen yet
NO_WRITE = -1  # as a slot: this position's K/V are in the pool already, perhaps shared
HEADER_WORDS = 10


@dataclass(frozen=True)
class Batch:
    tokens: Array  # int32 [tokens, 4]: ID, ROW, POSITION, SLOT
    counts: Array  # [sequences]: each one's tokens are adjacent, at consecutive positions
    table_edits: Array  # int32 [edits, 2]: a flat index into the slot table [rows, positions], and its new slot

    @property
    def first_tokens(self) -> Array:
        return np.cumsum(self.counts) - self.counts


def pack_step(tokens: Array, table_edits: Array, shared_tiles: Array, tiles: Array, merges: Array) -> Array:
    """The int32 words of a `Step` struct and its arrays."""
    header, at = [], HEADER_WORDS
    arrays = (tokens, table_edits, shared_tiles, tiles, merges)
    for array in arrays:
        header += [len(array), at]
        at += array.size
    return np.concatenate([header, *(array.ravel() for array in arrays)], dtype=np.int32)
