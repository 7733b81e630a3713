"""Divides a step's attention into the tiles of tiles.py. The division decides who does the work, never the result.

It runs on the host in every step, so it makes few NumPy calls, and has no Python loop over sequences.
"""

from typing import NamedTuple

import numpy as np

from logitrt.plugins.attention.shape import AttentionShape
from logitrt.plugins.attention.tiles import (
    FIRST_ROW,
    FIRST_TAIL,
    FROM_CARRY,
    KEY_BEGIN,
    KEY_END,
    MERGE,
    MERGE_INDEX,
    NARROW_ROWS,
    NO_MERGE,
    NUM_ROWS,
    NUM_TAILS,
    PARTIAL_TOKENS,
    SPAN_WORDS,
    TILE_WORDS,
    TO_CARRY,
    WARPS_PER_MULTIPROCESSOR,
    WIDE_MIN_TOKENS,
    narrow_tiles_per_token,
    num_slices,
    scratch_tokens,
    split_keys,
    wide_rows,
)
from logitrt.plugins.batch import FORK, OWN_AT, POSITION, PREFIX_AT, Batch, table_cells
from logitrt.utils.arrays import Array, ceil_div, ramps, round_up
from logitrt.utils.structs import num_words

# When a long sequence is divided, no piece after the first has more splits than this.
# A sliding-window layer reads only the last splits, and this spreads those over several blocks too.
_MAX_PIECE_SPLITS = 8

_EMPTY = np.empty((0, TILE_WORDS), np.int32)


class AttentionPlan(NamedTuple):
    """Integer arrays with one struct in each row."""

    wide_tiles: Array  # WIDE_TILE
    tails: Array  # SPAN
    narrow_tiles: Array  # NARROW_TILE
    merges: Array  # MERGE


def _longest_first(tiles: Array) -> Array:
    """Sorts tiles by their number of keys. Blocks start in order, so the short tiles then fill the gaps at the end."""
    order = (tiles[:, KEY_BEGIN] - tiles[:, KEY_END]).argsort(kind="stable")
    return tiles.take(order, axis=0)


def _cut_rows(tiles: Array, max_rows: int) -> Array:
    """The same work in tiles of at most `max_rows` rows."""
    pieces = (tiles[:, NUM_ROWS] + (max_rows - 1)) // max_rows
    cut = tiles.repeat(pieces, axis=0)
    offset = ramps(pieces) * max_rows
    cut[:, FIRST_ROW] += offset
    cut[:, NUM_ROWS] = np.minimum(cut[:, NUM_ROWS] - offset, max_rows)
    return cut


def _run_starts(continues: Array) -> Array:
    """The first sequence of each run. `continues[i]` says whether sequence i + 1 is in the same run as sequence i."""
    return np.concatenate([[True], ~continues]).nonzero()[0]


class AttentionPlanner:
    """One plan serves every layer of a geometry: the kernels themselves skip the keys that a sliding window hides.

    Sequences share only prefixes. So if two have the same slot at some position, they share every earlier slot too.
    That holds in the table of `Batch.table_edits`, and not in that of `Batch.window`, which the planner never reads.
    """

    def __init__(self, shape: AttentionShape, multiprocessors: int, table_size: int) -> None:
        self._shape = shape
        self._group = shape.group
        self._split_keys = split_keys(shape)
        self._wide_rows = wide_rows(shape)
        # How many narrow tiles the GPU runs at once. Each takes a warp for every slice.
        self._tiles_at_once = max(1, multiprocessors * WARPS_PER_MULTIPROCESSOR // num_slices(shape))
        self._table = np.zeros(table_size, np.int32)  # a copy of the device's slot table

    def max_words(self, max_tokens: int) -> int:
        """A bound on the size of a plan for a step of `max_tokens`."""
        row_tiles = max_tokens * narrow_tiles_per_token(self._shape)  # bounds the wide tiles, and also the narrow ones
        pieces = row_tiles + max(self._tiles_at_once, self._max_partials() // _MAX_PIECE_SPLITS)
        return TILE_WORDS * (2 * row_tiles + pieces) + SPAN_WORDS * max_tokens + num_words(MERGE) * row_tiles

    def _max_partials(self) -> int:
        return scratch_tokens(self._shape, PARTIAL_TOKENS) * self._group

    def __call__(self, batch: Batch) -> AttentionPlan:
        # NumPy scatters fastest from a contiguous array, with intp indices.
        cells = batch.table_edits[:, 0].astype(np.intp)
        self._table[cells] = batch.table_edits[:, 1].copy()

        positions = batch.tokens[:, POSITION]
        narrow = self._sequence_tiles(batch, positions)
        last_visible = positions if batch.last_visible is None else batch.last_visible
        wide = tails = merges = _EMPTY
        if len(positions) >= WIDE_MIN_TOKENS:
            has_prefill = len(positions) > len(narrow)
            if has_prefill:
                wide, tails, narrow = self._plan_prefill(narrow, batch, last_visible)
            prefixes = self._carry_prefixes(narrow, batch)
            if len(prefixes):
                wide = np.concatenate([wide, prefixes])
        if len(wide):
            wide = _longest_first(wide)
        if len(narrow):
            narrow[:, MERGE_INDEX] = NO_MERGE
            if narrow[:, NUM_ROWS].max() > NARROW_ROWS:
                narrow = self._cut_causal(narrow, NARROW_ROWS, last_visible)
            narrow, merges = self._split_long_tiles(_longest_first(narrow))
        return AttentionPlan(wide, tails, narrow, merges)

    def _sequence_tiles(self, batch: Batch, positions: Array) -> Array:
        """One tile for each sequence, with all its rows and keys."""
        token_ends = batch.counts.cumsum()
        tiles = np.zeros((len(token_ends), TILE_WORDS), np.int32)
        tiles[:, :FIRST_ROW] = batch.lookups
        tiles[:, FIRST_ROW] = (token_ends - batch.counts) * self._group
        tiles[:, NUM_ROWS] = batch.counts * self._group
        tiles[:, KEY_END] = positions[token_ends - 1] + 1
        return tiles

    def _slots(self, sequences: Array, keys: Array | int) -> Array:
        """The slot of one key of each sequence. The value is arbitrary for a key that the sequence does not have."""
        cells = np.where(sequences[:, FORK] > keys, sequences[:, PREFIX_AT], sequences[:, OWN_AT])
        cells += keys
        return self._table.take(cells, mode="clip")

    def _join_rows(self, sequences: Array, run_starts: Array, batch: Batch) -> Array:
        """One tile for each run of adjacent sequences, with the rows of all of them and the keys of the first."""
        runs = sequences.take(run_starts, axis=0)
        runs[:, NUM_ROWS] = np.add.reduceat(sequences[:, NUM_ROWS], run_starts)
        if batch.window:
            # A sequence's window cells are right only from its own window on. So the lookup is that of the sequence
            # whose window starts first.
            first_positions = sequences[:, KEY_END] - sequences[:, NUM_ROWS] // self._group
            ranks = first_positions.astype(np.int64) * len(sequences) + np.arange(len(sequences))
            earliest = np.minimum.reduceat(ranks, run_starts) % len(sequences)
            runs[:, :FIRST_ROW] = sequences[earliest, :FIRST_ROW]
        return runs

    def _cut_causal(self, tiles: Array, max_rows: int, last_visible: Array) -> Array:
        """Like `_cut_rows`, but also drops from each tile the keys after the last one that its last row sees."""
        cut = _cut_rows(tiles, max_rows)
        last_tokens = (cut[:, FIRST_ROW] + cut[:, NUM_ROWS] - 1) // self._group
        cut[:, KEY_END] = np.minimum(cut[:, KEY_END], last_visible[last_tokens] + 1)
        return cut

    def _plan_prefill(self, sequences: Array, batch: Batch, last_visible: Array) -> tuple[Array, Array, Array]:
        """The wide tiles, their tails, and the sequences that are left for narrow tiles.

        Short continuations of one context share wide tiles. Such a tile reads their common splits once.
        It then reads each continuation's tail, which is at most two splits.
        """
        counts = batch.counts
        max_narrow_rows = max(2 * NARROW_ROWS, self._group)
        # The end of the last whole split that every one of a sequence's new tokens can see.
        prefix_ends = (sequences[:, KEY_END] - counts + 1) // self._split_keys * self._split_keys
        may_share = (counts > 1) & (counts <= self._split_keys) & (prefix_ends > 0)
        if np.count_nonzero(may_share) < 2:
            is_wide = sequences[:, NUM_ROWS] > max_narrow_rows
            wide = self._cut_causal(sequences[is_wide], self._wide_rows, last_visible)
            return wide, _EMPTY, sequences[~is_wide]

        # Adjacent sequences whose prefixes end in the same slot form a run.
        last_slots = self._slots(sequences, prefix_ends - 1)
        continues = (last_slots[1:] == last_slots[:-1]) & may_share[1:] & may_share[:-1]
        starts = _run_starts(continues)
        runs = self._join_rows(sequences, starts, batch)
        is_shared = runs[:, NUM_ROWS] > counts[starts] * self._group
        is_wide = is_shared | (runs[:, NUM_ROWS] > max_narrow_rows)
        runs[:, KEY_END] = np.where(is_shared, prefix_ends[starts], runs[:, KEY_END])
        runs[:, NUM_TAILS] = is_shared  # for now 1 or 0, which is multiplied by the count below
        wide = self._cut_causal(runs[is_wide], self._wide_rows, last_visible)

        # The tails are the sequences themselves. A tile has those whose rows overlap its own.
        first_rows = sequences[:, FIRST_ROW]
        wide[:, FIRST_TAIL] = first_rows.searchsorted(wide[:, FIRST_ROW], side="right") - 1
        tail_ends = first_rows.searchsorted(wide[:, FIRST_ROW] + wide[:, NUM_ROWS])
        wide[:, NUM_TAILS] *= tail_ends - wide[:, FIRST_TAIL]
        sequences[:, KEY_BEGIN] = prefix_ends
        return wide, sequences[:, :SPAN_WORDS], runs[~is_wide]

    def _carry_prefixes(self, sequences: Array, batch: Batch) -> Array:
        """Wide tiles for the prefixes that adjacent decodes share, so that each prefix is read once.

        Changes those `sequences` in place, to start after their prefix and from its carry.
        """
        # One block reads all of a wide tile's keys. If fewer adjacent pairs than this share a prefix, the GPU has
        # blocks to spare, and it is faster for each sequence to read the prefix itself.
        min_pairs = max(1, self._tiles_at_once // 2)
        if len(sequences) <= min_pairs:
            return _EMPTY
        first_slots = self._slots(sequences, self._split_keys - 1)
        continues = first_slots[1:] == first_slots[:-1]
        has_whole_split = sequences[1:, KEY_END] > self._split_keys
        if np.count_nonzero(continues & has_whole_split) < min_pairs:
            return _EMPTY

        # `depths` counts the whole splits before a sequence's first query, and `reach` those that a pair could share.
        depths = (sequences[:, KEY_END] - sequences[:, NUM_ROWS] // self._group) // self._split_keys
        reach = np.minimum(depths[1:], depths[:-1])
        continues &= reach > 0
        continues &= sequences[1:, FIRST_ROW] == sequences[:-1, FIRST_ROW] + sequences[:-1, NUM_ROWS]
        carried_rows = scratch_tokens(self._shape, len(batch.tokens)) * self._group
        continues &= sequences[1:, FIRST_ROW] + sequences[1:, NUM_ROWS] <= carried_rows
        if np.count_nonzero(continues) < min_pairs:
            return _EMPTY
        splits = np.arange(reach[continues].max())
        last_slots = self._table.take(table_cells(sequences, (splits + 1) * self._split_keys - 1), mode="clip")
        common = ((last_slots[1:] == last_slots[:-1]) & (splits < reach[:, None])).sum(axis=1)

        # A run's prefix is the least that any of its pairs has in common. Its last sequence starts no pair.
        starts = _run_starts(continues)
        sizes = np.diff(starts, append=len(sequences))
        limits = np.append(np.where(continues, common, len(splits)), len(splits))
        prefix_ends = np.minimum.reduceat(limits, starts) * self._split_keys
        prefix_ends[sizes == 1] = 0
        runs = self._join_rows(sequences, starts, batch)
        runs[:, KEY_END] = prefix_ends
        runs[:, NUM_TAILS] = TO_CARRY
        sequences[:, KEY_BEGIN] = prefix_ends.repeat(sizes)
        sequences[:, FROM_CARRY] = sequences[:, KEY_BEGIN] > 0
        return _cut_rows(runs[sizes > 1], self._wide_rows)

    def _split_long_tiles(self, tiles: Array) -> tuple[Array, Array]:
        """Divides the keys of tiles that would run much longer than the rest. Returns all tiles, and the merges.

        `tiles` must be sorted, longest first. A long tile keeps its leading splits, which need only one partial,
        and its later splits go to new tiles. Each later split needs a partial of its own. So if the scratch memory
        has too few partials, the long tiles keep more of their splits.
        """
        num_keys = tiles[:, KEY_END] - tiles[:, KEY_BEGIN]
        fair_keys = round_up(ceil_div(int(num_keys.sum()), self._tiles_at_once), self._split_keys)
        max_keys = fair_keys * 5 // 4  # a tile only a little over its fair share is not worth a merge
        if num_keys[0] <= max_keys:
            return tiles, _EMPTY
        num_splits = (num_keys[num_keys > max_keys] + (self._split_keys - 1)) // self._split_keys
        fair_splits = fair_keys // self._split_keys
        kept = fair_splits
        while True:
            later = num_splits[num_splits > kept] - kept
            long = tiles[: len(later)]
            partials = (later + 1) * long[:, NUM_ROWS]
            if partials.sum(dtype=np.int64) <= self._max_partials():
                break
            kept += kept // 8 + 1

        piece_splits = min(fair_splits, _MAX_PIECE_SPLITS)
        num_pieces = (later + (piece_splits - 1)) // piece_splits
        kept_ends = long[:, KEY_BEGIN] // self._split_keys + kept
        merge_columns = (
            long[:, FIRST_ROW],
            long[:, NUM_ROWS],
            kept_ends - 1,  # first_split
            kept_ends + later,  # split_end
            partials.cumsum() - partials,  # first_partial
            num_pieces + 1,  # num_tiles
        )
        merges = np.array(merge_columns).T
        long[:, MERGE_INDEX] = np.arange(len(long))
        pieces = long.repeat(num_pieces, axis=0)
        pieces[:, FROM_CARRY] = False
        pieces[:, KEY_BEGIN] += (kept + ramps(num_pieces) * piece_splits) * self._split_keys
        pieces[:, KEY_END] = np.minimum(pieces[:, KEY_END], pieces[:, KEY_BEGIN] + piece_splits * self._split_keys)
        long[:, KEY_END] = kept_ends * self._split_keys
        return np.concatenate([tiles, pieces]), merges
