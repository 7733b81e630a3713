"""The layout of the K/V pool on a CPU, and the index arrays that a step's attention needs. Every layer shares them."""

import mmap
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from logitrt.plugins.attention.shape import AttentionShape
from logitrt.plugins.batch import POSITION, SLOT, Batch, table_cells
from logitrt.utils.arrays import DTYPES, Array, round_up

TILE_KEYS = 64
_PAGE_SLOTS = 64  # within a page each head's keys are adjacent, so that gathering a prompt reads straight through
_BLOCK_ROWS = 192  # how many query rows share one gather of K/V
_MAX_BATCH_FLOATS = 2**21  # blocks are batched until their K/V and scores would leave the processor's cache
_MAX_PADDING_FLOATS = 2**19  # this much padding costs less than another call


def slot_bytes(shape: AttentionShape) -> int:
    """What one token takes in a layer's pool."""
    return shape.cached_tensors * shape.kv_heads * shape.head_dim * np.float32().itemsize


def new_pool(shape: AttentionShape, slots: int) -> Array:
    """One layer's K/V. It is [pages, K or V, kv_heads, slots in a page, head_dim], flattened to rows of head_dim."""
    # NumPy would ask for huge pages, and then every layer's memory would grow 2 MB at a time.
    zeros = mmap.mmap(-1, round_up(slots, _PAGE_SLOTS) * slot_bytes(shape), access=mmap.ACCESS_COPY)
    return np.frombuffer(zeros, np.float32).reshape(-1, shape.head_dim)


def value_offset(shape: AttentionShape) -> int:
    """How many rows of the pool a value lies after its key."""
    return 0 if shape.latent_dim else shape.kv_heads * _PAGE_SLOTS


def _pool_rows(shape: AttentionShape, slots: Array, heads: Array) -> Array:
    """The value heads are numbered after the key heads."""
    page = slots // _PAGE_SLOTS
    return (page * shape.cached_tensors * shape.kv_heads + heads) * _PAGE_SLOTS + slots % _PAGE_SLOTS


@dataclass(frozen=True)
class Blocks:
    """Blocks of one size, which are computed together. A block is consecutive tokens of one sequence.

    It has a query row for each of its tokens and each query head that shares the key/value head.
    """

    query_rows: Array  # int32 [kv_heads, blocks, rows]: indices into the step's [tokens * heads] queries
    pool_rows: Array  # int32 [kv_heads, blocks, keys]: where each key is in the pool
    mask: Array  # float32 [kv_heads or 1, blocks, rows or 1, keys]: added to the scores


@dataclass(frozen=True)
class BlocksWithSinks(Blocks):
    # float32 [kv_heads, blocks, rows, TILE_KEYS]: scores that go before the keys', and have no values. The first is the
    # sink, and the rest are minus infinity. They fill a tile, so that every key keeps its place in the softmax's sum.
    sinks: Array


class StepPlan:
    """Where a step's new K/V go, how RoPE rotates them, and which keys each query sees."""

    def __init__(self, shape: AttentionShape, batch: Batch, table: Array) -> None:
        """With `batch.window`, a sliding-window layer takes the window pool's slot table."""
        self._shape = shape
        self._batch = batch
        self._table = table
        self._positions = batch.tokens[:, POSITION]
        self._last_visible = self._positions if batch.last_visible is None else batch.last_visible
        self._lookups = batch.lookups.repeat(batch.counts, axis=0)  # for each token
        self._first_keys = self._first_key(self._positions)
        # How many keys lie between the start of each token's first tile and the last key that it sees.
        self.keys_before = self._last_visible - self._first_keys

        slots = batch.window.slots if shape.window and batch.window else batch.tokens[:, SLOT]
        self.written_tokens = slice(None) if slots.min() >= 0 else np.flatnonzero(slots >= 0)
        kv_heads = np.arange(shape.cached_tensors * shape.kv_heads).reshape(-1, shape.kv_heads)
        # [written tokens, K or V, kv_heads]
        self.written_rows = _pool_rows(shape, slots[self.written_tokens, None, None], kv_heads)

        # RoPE is x * cos + (x with its halves swapped) * sin, on [tokens, heads, 2 halves, pairs].
        rope_positions = self._positions[:, None]
        if shape.rope_axes and batch.rope_positions is not None:
            rope_positions = batch.rope_positions.take(shape.rope_axes, axis=1)
        angles = rope_positions.astype(np.float32)[:, None] * np.array(shape.frequencies, np.float32)
        cos = np.cos(angles) * np.float32(shape.rope_scale)
        sin = np.sin(angles) * np.float32(shape.rope_scale)
        self.cos = cos[:, :, None]
        self.sin = np.stack([-sin, sin], axis=2)

    def query_growth(self) -> Array:
        """What each token's queries are multiplied by: [tokens, 1, 1]."""
        periods = self._positions // self._shape.query_growth_period
        return (1 + self._shape.query_growth * np.log1p(periods)).astype(np.float32)[:, None, None]

    def _first_key(self, positions: Array) -> Array:
        """The start of the first tile that a query at each position can see."""
        if not self._shape.window:
            return np.zeros_like(positions)
        oldest = np.maximum(positions - self._shape.window + 1, 0)
        return oldest // TILE_KEYS * TILE_KEYS

    def all_blocks(self) -> list[Blocks]:
        """Cuts each sequence into blocks, and batches the blocks that are alike."""
        shape = self._shape
        max_tokens = max(1, _BLOCK_ROWS // shape.group)
        first_keys = self._first_keys.tolist()
        last_visible = self._last_visible.tolist()
        by_size = defaultdict(list)
        for first, count in zip(self._batch.first_tokens.tolist(), self._batch.counts.tolist(), strict=True):
            for start in range(first, first + count, max_tokens):
                num_tokens = min(max_tokens, first + count - start)
                num_keys = round_up(last_visible[start + num_tokens - 1] + 1 - first_keys[start], TILE_KEYS)
                by_size[num_tokens].append((num_keys, start))

        batches = []
        for num_tokens, blocks in by_size.items():
            floats_per_key = 2 * (shape.kv_heads * shape.head_dim + num_tokens * shape.heads)
            for num_keys, starts in _batch_by_length(blocks, floats_per_key):
                batches.append(self.blocks(np.array(starts), num_tokens, num_keys))
        return batches

    def blocks(self, starts: Array, num_tokens: int, num_keys: int) -> Blocks:
        """The blocks that begin at these tokens of the step."""
        shape = self._shape
        num_rows = num_tokens * shape.group
        # A single row is computed twice: libraries round a vector product differently from a matrix product.
        rows = np.arange(max(2, num_rows)) % num_rows
        kv_heads = np.arange(shape.kv_heads, dtype=np.int32)[:, None, None]
        tokens = starts[:, None] + rows // shape.group  # [blocks, rows]
        heads = kv_heads * shape.group + rows % shape.group  # [kv_heads, 1, rows]

        positions = self._positions[tokens]
        key_positions = self._first_key(positions[:, :1]) + np.arange(num_keys)  # [blocks, keys]
        last_visible = self._last_visible[tokens]
        # Keys past the last that a block sees may have no slot. They repeat that key, and are masked.
        stored_positions = np.minimum(key_positions, last_visible[:, -1:])
        if shape.window:  # so do those before the first, whose cells may name another sequence's slots
            stored_positions = np.maximum(stored_positions, positions[:, :1] - shape.window + 1)
        slots = self._table[table_cells(self._lookups[starts], stored_positions)]
        if shape.latent_dim and num_tokens == 1:  # its many rows can share one row of the mask
            positions = positions[:, :1]
            last_visible = last_visible[:, :1]
        return Blocks(
            query_rows=(tokens * shape.heads + heads).astype(np.int32),
            pool_rows=_pool_rows(shape, slots, kv_heads),
            mask=_mask(shape, positions[:, :, None], last_visible[:, :, None], key_positions[:, None], heads),
        )


def _mask(
    shape: AttentionShape, query_positions: Array, last_visible: Array, key_positions: Array, heads: Array
) -> Array:
    """Minus infinity where a query may not see a key, and otherwise ALiBi's bias or 0."""
    is_masked = key_positions > last_visible
    if shape.window:  # it reaches back from the query itself, and hides no later key of the query's image
        is_masked |= key_positions <= query_positions - shape.window
    mask = np.where(is_masked, np.float32(-np.inf), np.float32(0))[None]
    if shape.slopes:
        # Falcon rounds each factor and their product to bfloat16, in every dtype, so that is part of the model.
        bfloat16 = DTYPES["bfloat16"]
        slopes = np.array(shape.slopes, np.float32)[heads, None].astype(bfloat16)
        bias = slopes * key_positions.astype(np.float32).astype(bfloat16)
        mask = mask + bias.astype(np.float32) * shape.head_dim**-0.5
    return mask


def _batch_by_length(blocks: list[tuple[int, int]], floats_per_key: int) -> list[tuple[int, list[int]]]:
    """From (keys, first token) for each block, to (keys, first tokens) for each batch, padded to its longest."""
    batches: list[tuple[int, list[int]]] = []
    padding = 0
    for num_keys, start in sorted(blocks, reverse=True):
        if batches:
            longest, starts = batches[-1]
            padding += (longest - num_keys) * floats_per_key
            size = (len(starts) + 1) * longest * floats_per_key
            if padding <= _MAX_PADDING_FLOATS and size <= _MAX_BATCH_FLOATS:
                starts.append(start)
                continue
        batches.append((num_keys, [start]))
        padding = 0
    return batches
