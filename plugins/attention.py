"""Paged attention in NumPy: RoPE, the K/V write and causal attention with grouped heads.

Every matrix product has one fixed shape, keys are tiled at absolute positions and tiles are summed in order. So a
token's bits do not depend on its neighbours or on chunking. The products are also too small for BLAS to thread, which
keeps its threads from fighting ONNX Runtime's.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from logitrt.plugins.arrays import Array, round_up
from logitrt.plugins.batch import POSITION, ROW, SLOT, Batch

TILE_ROWS = 8
TILE_KEYS = 64
_BLOCK_TOKENS = 32  # queries that share one gather of K/V
_GROUP_FLOATS = 2**18  # blocks are batched until their K/V and scores would leave the processor's cache


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_dim: int
    frequencies: tuple[float, ...] = ()  # RoPE turns dimensions i and i + len(frequencies) together
    rope_scale: float = 1.0

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads


@dataclass(frozen=True)
class _Group:
    """Blocks of queries with equal numbers of tokens and of key tiles."""

    tokens: Array  # [blocks, tokens]
    slots: Array  # [blocks, key tiles, TILE_KEYS]
    hidden: Array  # [blocks, 1, tokens * group, last keys]: the mask, from the first key that any query cannot see


class Attention:
    """One step's attention: planned once, then called for each layer."""

    def __init__(self, shape: AttentionShape, batch: Batch, table: Array) -> None:
        self._shape = shape
        positions, slots = batch.tokens[:, POSITION], batch.tokens[:, SLOT]
        self._written = slice(None) if slots.min() >= 0 else np.flatnonzero(slots >= 0)
        self._slots = slots[self._written]
        angles = positions.astype(np.float32)[:, None, None] * np.array(shape.frequencies, np.float32)
        cos, sin = (f(angles) * np.float32(shape.rope_scale) for f in (np.cos, np.sin))
        self._cos, self._sin = cos[:, :, None], np.stack([-sin, sin], axis=2)

        blocks = defaultdict(list)
        for first, count in zip(batch.first_tokens.tolist(), batch.counts.tolist(), strict=True):
            for start in range(first, first + count, _BLOCK_TOKENS):
                size = min(_BLOCK_TOKENS, first + count - start)
                blocks[size, round_up(int(positions[start]) + size, TILE_KEYS)].append(start)
        self._groups = []
        for (size, keys), starts in blocks.items():
            together = max(1, _GROUP_FLOATS // (keys * (2 * shape.kv_heads * shape.head_dim + size * shape.heads)))
            for at in range(0, len(starts), together):
                tokens = np.array(starts[at : at + together])[:, None] + np.arange(size)
                own = positions[tokens]
                # Keys past a block's end repeat its last one, and are masked.
                group_slots = table[batch.tokens[tokens[:, :1], ROW], np.minimum(np.arange(keys), own[:, -1:])]
                hidden = np.arange(own.min(), keys) > np.repeat(own, shape.group, axis=1)[:, None, :, None]
                self._groups.append(_Group(tokens, group_slots.reshape(len(tokens), -1, TILE_KEYS), hidden))

    @np.errstate(all="ignore")
    def __call__(self, qkv: Array, pool: Array, scale: float) -> Array:
        """`qkv` [tokens, (heads + 2 kv_heads) head_dim] is overwritten. `pool` is [slots, 2, kv_heads, head_dim]."""
        shape, count = self._shape, len(qkv)
        heads = qkv.reshape(count, -1, shape.head_dim)
        if pairs := len(shape.frequencies):
            halves = heads[:, : -shape.kv_heads, : 2 * pairs].reshape(count, -1, 2, pairs)
            np.add(halves * self._cos, halves[:, :, ::-1] * self._sin, out=halves)
        kv = heads[self._written, shape.heads :].reshape(-1, *pool.shape[1:])
        if not np.isfinite(kv[:, 1].sum()):
            # A mask hides a NaN key but not a NaN value. Moving it to the key spoils only the tokens that may see it.
            broken = ~np.isfinite(kv[:, 1])
            kv[:, 0][broken], kv[:, 1][broken] = np.nan, 0
        pool[self._slots] = kv
        queries = (heads[:, : shape.heads] * np.float32(scale)).reshape(count, shape.kv_heads, shape.group, -1)
        attended = np.empty_like(queries)
        for group in self._groups:
            attended[group.tokens] = _attend(queries[group.tokens], pool.take(group.slots, axis=0), group.hidden)
        return attended.reshape(count, -1)


def _attend(queries: Array, kv: Array, hidden: Array) -> Array:
    """`queries` [blocks, tokens, kv_heads, group, dim] against `kv` [blocks, tiles, TILE_KEYS, 2, kv_heads, dim]."""
    blocks, tokens, kv_heads, group, dim = queries.shape
    tiles, rows = kv.shape[1], tokens * group
    padded = np.zeros((blocks, kv_heads, round_up(rows, TILE_ROWS), dim), np.float32)
    padded[:, :, :rows] = queries.swapaxes(1, 2).reshape(blocks, kv_heads, rows, dim)
    keys, values = kv.transpose(3, 0, 4, 1, 2, 5)[:, :, :, None]  # each [blocks, kv_heads, 1, tiles, TILE_KEYS, dim]

    scores = np.empty((*padded.shape[:3], tiles * TILE_KEYS), np.float32)
    tiled = scores.reshape(blocks, kv_heads, -1, TILE_ROWS, tiles, TILE_KEYS).swapaxes(3, 4)
    np.matmul(padded.reshape(blocks, kv_heads, -1, 1, TILE_ROWS, dim), keys.swapaxes(4, 5), out=tiled)
    live = scores[:, :, :rows]
    np.copyto(live[..., -hidden.shape[3] :], -np.inf, where=hidden)
    live -= live.max(axis=3, keepdims=True)
    np.exp(live, out=live)
    # cumsum adds strictly in order, so masked tiles at the end add nothing, not even a different rounding.
    sums = live.reshape(blocks, kv_heads, rows, tiles, TILE_KEYS).sum(axis=4).cumsum(axis=3)[..., -1:]
    mixed = np.matmul(tiled, values).sum(axis=3).reshape(padded.shape)[:, :, :rows] / sums
    return mixed.reshape(blocks, kv_heads, tokens, group, dim).swapaxes(1, 2)
