"""The tokens of one step, packed with no padding, and the words in which they go to a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from logitrt.plugins.images import ImageRows
from logitrt.plugins.lora.adapter import StepAdapters
from logitrt.utils.arrays import Array
from logitrt.utils.structs import column_of, int32_struct, num_words

TOKEN = int32_struct("id", "req_index", "position", "slot")
ID = column_of(TOKEN, "id")
REQ_INDEX = column_of(TOKEN, "req_index")  # read only if the id is LAST_SAMPLED
POSITION = column_of(TOKEN, "position")
SLOT = column_of(TOKEN, "slot")  # where in the K/V cache the token's keys and values are written
LAST_SAMPLED = -1  # as an id: the token last sampled for this request, which the host may not have seen yet
NO_WRITE = -1  # as a slot: this position's K/V are in the cache already, and other sequences may share them

LOOKUP = int32_struct("prefix_at", "fork", "own_at")  # where a sequence's slots are in the slot table: see `Batch`
PREFIX_AT = column_of(LOOKUP, "prefix_at")
FORK = column_of(LOOKUP, "fork")
OWN_AT = column_of(LOOKUP, "own_at")

TABLE_EDIT = int32_struct("cell", "slot")

# What else a GPU knows of each token, if the model takes images. `Batch` explains the first four fields.
TOKEN_EXTRA = int32_struct("rope_time", "rope_row", "rope_column", "last_visible", "feature_row")
_ROPE_POSITIONS = slice(column_of(TOKEN_EXTRA, "rope_time"), column_of(TOKEN_EXTRA, "rope_column") + 1)
_LAST_VISIBLE = column_of(TOKEN_EXTRA, "last_visible")
_FEATURE_ROW = column_of(TOKEN_EXTRA, "feature_row")  # among the features of all the step's images, end to end
NO_FEATURE = -1  # as a feature row: the token is text

# For each of a step's arrays, its length and its offset in words. The last four arrays are an `AttentionPlan`.
STEP_HEADER = int32_struct(
    "num_tokens",
    "tokens_at",
    "num_edits",
    "edits_at",
    "num_wide_tiles",
    "wide_tiles_at",
    "num_tails",
    "tails_at",
    "num_narrow_tiles",
    "narrow_tiles_at",
    "num_merges",
    "merges_at",
)
_HEADER_WORDS = num_words(STEP_HEADER)
# What step.cuh needs.
STEP_STRUCTS = {"Token": TOKEN, "TokenExtra": TOKEN_EXTRA, "TableEdit": TABLE_EDIT, "StepHeader": STEP_HEADER}


NO_STATE = -1  # as a source: the sequence starts from zeros. As a target: its last state is not kept


class StepStates(NamedTuple):
    """Where the recurrent layers' states come from and go. A state slot holds one for every such layer.

    A sequence may write the slot that it reads. No other slot is both read and written in a step, or written twice.
    """

    sources: Array  # int32 [sequences]: the slot with the state before each one's first token in this step
    targets: Array  # int32 [sequences]: the slot for the state after its last
    snapshots: Array  # int32 [snapshots, 2]: the index of a token, ascending, and a slot for the state after it


class WindowSlots(NamedTuple):
    """What sliding-window layers use in place of the tokens' SLOT and of `Batch.table_edits`.

    Those layers have a pool and a slot table of their own. The table has the same cells, and so the same lookups.
    The cell of a position that no token of the step sees may hold any slot of the pool.
    """

    slots: Array  # int32 [tokens]: each may be NO_WRITE
    table_edits: Array


@dataclass(frozen=True)
class Batch:
    """A sequence finds its K/V through the slot table, a flat array that the executor keeps between steps.

    The slot of position p is in cell `PREFIX_AT + p` if p is below `FORK`, and otherwise in cell `OWN_AT + p`.
    So the continuations of one context share its cells. A sequence may read K/V that any other writes in the same step.
    """

    tokens: Array  # int32 [tokens, 4]: each row is a TOKEN
    counts: Array  # [sequences]: how many tokens each has. They are adjacent in `tokens`, at consecutive positions
    table_edits: Array  # int32 [edits, 2]: each row is a TABLE_EDIT, which gives a cell of the slot table a new slot
    lookups: Array  # int32 [sequences, 3]: each row is a LOOKUP
    images: Sequence[ImageRows] = ()
    # int32 [tokens, 3]: RoPE's time, row and column. None if all three equal the position, for every token.
    rope_positions: Array | None = None
    # int32 [tokens]: the last position that each token sees, which is never past its sequence's last in this step.
    # None if that is its own, for every token.
    last_visible: Array | None = None
    adapters: StepAdapters | None = None  # None if no sequence has one
    states: StepStates | None = None  # exactly when `Limits.state_slots` is not 0
    window: WindowSlots | None = None  # exactly when `Limits.window_tokens` is not 0

    @property
    def first_tokens(self) -> Array:
        """The index in `tokens` at which each sequence starts."""
        return np.cumsum(self.counts) - self.counts


def plain_lookups(first_cells: Array) -> Array:
    """Lookups for sequences with no shared prefix of cells: each one's slots start at its entry in `first_cells`."""
    lookups = np.zeros((len(first_cells), 3), np.int32)
    lookups[:, OWN_AT] = first_cells
    return lookups


def table_cells(lookups: Array, positions: Array) -> Array:
    """The cells [sequences, n] that hold the slots of `positions`, which is [sequences, n] or [n]."""
    in_prefix = positions < lookups[:, FORK, None]
    return np.where(in_prefix, lookups[:, PREFIX_AT, None], lookups[:, OWN_AT, None]) + positions


def token_extras(batch: Batch) -> Array:
    """A TOKEN_EXTRA for each token."""
    extras = batch.tokens[:, POSITION, None].repeat(num_words(TOKEN_EXTRA), axis=1)
    if batch.rope_positions is not None:
        extras[:, _ROPE_POSITIONS] = batch.rope_positions
    if batch.last_visible is not None:
        extras[:, _LAST_VISIBLE] = batch.last_visible
    extras[:, _FEATURE_ROW] = NO_FEATURE
    if batch.images:
        image_tokens = np.concatenate([rows.token_indices for rows in batch.images])
        extras[image_tokens, _FEATURE_ROW] = np.arange(len(image_tokens))
    return extras


def max_step_words(max_tokens: int, max_edits: int, max_plan_words: int, *, with_extras: bool = False) -> int:
    """The most words that `pack_step` can return."""
    token_words = num_words(TOKEN)
    if with_extras:
        token_words += num_words(TOKEN_EXTRA)
    return _HEADER_WORDS + max_tokens * token_words + max_edits * num_words(TABLE_EDIT) + max_plan_words


def pack_step(tokens: Array, table_edits: Array, plan: Sequence[Array] = (), extras: Array | None = None) -> Array:
    """The int32 words that the kernels read as a `Step`: a STEP_HEADER, and then its arrays.

    `plan` comes from the `AttentionPlanner`, and `extras` from `token_extras`. The extras lie right after the header.
    So they need no entry in it, and a text model's step has no trace of them.
    """
    arrays = (tokens, table_edits, *plan)
    header = [0] * _HEADER_WORDS
    offset = _HEADER_WORDS if extras is None else _HEADER_WORDS + extras.size
    for index, array in enumerate(arrays):
        header[2 * index] = len(array)
        header[2 * index + 1] = offset
        offset += array.size
    if extras is not None:
        arrays = (extras, *arrays)
    return np.concatenate([header, *(array.ravel() for array in arrays)], dtype=np.int32)
