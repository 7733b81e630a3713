"""Paged attention in NumPy: Q/K norms, RoPE, the K/V write, and attention with grouped heads, causal but in images.

Keys are tiled at absolute positions, and the tiles are summed in order. So the masked keys that pad a block change
nothing. How a prompt is chunked, and what shares its step, can change only the rounding inside `attend_tiles`.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from logitrt.plugins.attention.cpu_plan import TILE_KEYS, Blocks, BlocksWithSinks, StepPlan, value_offset
from logitrt.plugins.attention.shape import AttentionShape
from logitrt.plugins.batch import Batch
from logitrt.utils.arrays import Array

AttendTiles: TypeAlias = Callable[[Array, Array, Array, Blocks], Array]


class BlockThreads(NamedTuple):
    """Threads that each take whole `Blocks`. Given enough of those, that is faster than all sharing each one."""

    attend_tiles: AttendTiles  # it uses only the thread that calls it
    map: Callable[[Callable[[Blocks], None], list[Blocks]], list[None]]
    min_blocks: int


def attend_tiles(
    queries: Array, keys: Array, values: Array, blocks: Blocks, cap: float = 0.0, is_latent: bool = False
) -> Array:
    """Each key tile's part of the result: [kv_heads, blocks, tiles, rows, head_dim].

    The queries come already scaled, and divided by the soft `cap` if there is one.
    """
    scores = queries[blocks.query_rows] @ keys[blocks.pool_rows].swapaxes(2, 3)
    if cap:
        scores = cap * np.tanh(scores)
    scores = np.where(blocks.mask == -np.inf, -np.inf, scores + blocks.mask)  # this masks even a NaN
    num_keys = scores.shape[3]
    if isinstance(blocks, BlocksWithSinks):
        scores = np.concatenate([blocks.sinks, scores], axis=3)
    weights = np.exp(scores - scores.max(axis=3, keepdims=True))
    weights = weights[..., -num_keys:] / weights.sum(axis=3, keepdims=True)
    kv_heads, num_blocks, num_rows, _ = weights.shape
    tiled_weights = weights.reshape(kv_heads, num_blocks, num_rows, -1, TILE_KEYS).swapaxes(2, 3)
    tiled_values = values[blocks.pool_rows.reshape(kv_heads, num_blocks, -1, TILE_KEYS)]
    if is_latent:  # its NaNs have reached the scores already, through the keys
        tiled_values[np.isnan(tiled_values)] = 0
    return tiled_weights @ tiled_values


def _rms_norm(x: Array, eps: float) -> None:
    x /= np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + np.float32(eps))


def _with_sinks(blocks: Blocks, sinks: Array) -> BlocksWithSinks:
    scores = np.full((*blocks.query_rows.shape, TILE_KEYS), -np.inf, np.float32)
    scores[..., 0] = sinks[blocks.query_rows % len(sinks)]
    return BlocksWithSinks(**vars(blocks), sinks=scores)


class Attention:
    """One step's attention: planned once, and then called for each layer."""

    def __init__(
        self,
        shape: AttentionShape,
        batch: Batch,
        table: Array,
        fast_attend_tiles: AttendTiles | None = None,
        threads: BlockThreads | None = None,
    ) -> None:
        """A back end may supply a faster version of `attend_tiles`."""
        self._shape = shape
        self._plan = StepPlan(shape, batch, table)
        self._all_blocks = self._plan.all_blocks()
        self._numpy_attend_tiles = partial(attend_tiles, cap=shape.cap, is_latent=bool(shape.latent_dim))
        self._attend_tiles = fast_attend_tiles or self._numpy_attend_tiles
        self._map: Callable[..., Iterable[None]] = map
        if threads and len(self._all_blocks) >= threads.min_blocks:
            self._attend_tiles = threads.attend_tiles
            self._map = threads.map

    @np.errstate(all="ignore")
    def __call__(
        self,
        qkv: Array,
        pool: Array,
        scale: float,
        qk_norm: Array | None = None,
        *,
        latent: Array | None = None,
        sinks: Array | None = None,
    ) -> Array:
        """From [tokens, qkv_size] to [tokens, attended_size]. `qkv` and `latent` are overwritten."""
        shape = self._shape
        assert (sinks is not None) == shape.sinks
        assert (latent is not None) == bool(shape.latent_dim)
        num_tokens = len(qkv)
        heads = qkv.reshape(num_tokens, -1, shape.head_dim)
        new_heads = heads[:, shape.heads :]  # what the pool gets, which is nothing if the layer only reads
        if latent is not None:
            new_heads = self._latent_keys(latent, qk_norm)
        elif qk_norm is not None:
            self._norm_qk(heads, qk_norm)
        if shape.value_norm:
            _rms_norm(new_heads[:, shape.kv_heads :], shape.norm_eps)
        if shape.frequencies:
            self._apply_rope(heads[:, : shape.heads + shape.kv_heads])
        queries = heads[:, : shape.heads] * np.float32(scale / (shape.cap or 1))
        if shape.query_growth:
            queries *= self._plan.query_growth()
        queries = queries.reshape(-1, shape.head_dim)
        kv = None
        if not shape.reads_only:
            kv = new_heads[self._plan.written_tokens].reshape(-1, shape.cached_tensors, shape.kv_heads, shape.head_dim)
            pool[self._plan.written_rows] = kv

        attended = self._attend(self._attend_tiles, queries, pool, sinks)
        if not np.isfinite(attended.sum()):
            # A NaN must spoil only the tokens that may see it. A masked value still spreads it, as 0 * NaN is NaN, so
            # it is moved to its key. The NumPy version then masks that key, which merely adding the mask would not.
            if kv is not None:
                is_broken = ~np.isfinite(kv[:, -1])
                kv[:, -1][is_broken] = 0
                kv[:, 0][is_broken] = np.nan
                pool[self._plan.written_rows] = kv
            careful = self._attend(self._numpy_attend_tiles, queries, pool, sinks)
            attended = np.where(np.isfinite(attended), attended, careful)  # so other sequences keep their bits
        return attended.reshape(num_tokens, -1)

    def _latent_keys(self, latent: Array, weight: Array | None) -> Array:
        """[tokens, 1, head_dim], after the norm and RoPE."""
        keys = latent[:, None]
        values = keys[:, :, -self._shape.latent_dim :]
        _rms_norm(values, self._shape.norm_eps)
        values *= weight
        self._apply_rope(keys)
        return keys

    def _norm_qk(self, heads: Array, weight: Array) -> None:
        shape = self._shape
        scales = weight.reshape(-1, shape.head_dim)
        num_query_scales = 1 if shape.qk_norm == "head" else shape.heads
        normed = [(heads[:, : shape.heads], scales[:num_query_scales])]
        if not shape.reads_only:
            normed.append((heads[:, shape.heads : -shape.kv_heads], scales[num_query_scales:]))
        for x, scale in normed:
            mean_square = np.square(x).mean(axis=2, keepdims=True)
            if shape.qk_norm == "whole":
                mean_square = mean_square.mean(axis=1, keepdims=True)
            x *= scale / np.sqrt(mean_square + np.float32(shape.norm_eps))

    def _apply_rope(self, heads: Array) -> None:
        pairs = len(self._shape.frequencies)
        halves = heads[:, :, : 2 * pairs].reshape(len(heads), -1, 2, pairs)
        np.add(halves * self._plan.cos, halves[:, :, ::-1] * self._plan.sin, out=halves)

    def _attend(self, attend: AttendTiles, queries: Array, pool: Array, sinks: Array | None) -> Array:
        values = pool[value_offset(self._shape) :]  # shifted, so that one index finds both a key and its value
        value_dim = self._shape.value_dim  # a latent's whole key is multiplied, and RoPE's dimensions are dropped
        attended = np.empty((len(queries), value_dim), np.float32)

        def attend_blocks(blocks: Blocks) -> None:
            with np.errstate(all="ignore"):  # each thread has its own
                partials = attend(queries, pool, values, blocks if sinks is None else _with_sinks(blocks, sinks))
                attended[blocks.query_rows] = np.add.reduce(partials[..., -value_dim:], axis=2)

        list(self._map(attend_blocks, self._all_blocks))
        return attended
