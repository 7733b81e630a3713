"""The gated delta net in NumPy.

Every token takes the same recurrent step on a float32 state, and no sum crosses tokens or heads. So the bits do not
depend on where a sequence is cut, or on what shares its step, and a NaN stays in its sequence.

A state is its matrices, and then the convolution's inputs [conv_size - 1, qkv_size], oldest first. No column of a
matrix depends on another, so it lies as panels of adjacent columns, and the recurrence takes each panel for a head.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from logitrt.plugins.batch import NO_STATE, Batch
from logitrt.plugins.delta_net.cpu_plan import Chain, share_out
from logitrt.plugins.delta_net.shape import UNIT_EPS, DeltaNetShape
from logitrt.plugins.delta_net.weights import DeltaNetWeights
from logitrt.utils.arrays import Array, ramps

_BLOCK_VALUES = 100_000  # the convolution takes this many at once, so that its arrays stay in a core's cache
_PANEL_COLUMNS = 32  # ONNX Runtime takes this many at once. If they lie together, a decode reads memory in order

Part = TypeVar("Part")


class Threads(Protocol):
    count: int

    def map(self, function: Callable[[Part], None], parts: Sequence[Part]) -> list[None]: ...


class Steps(NamedTuple):
    """What the recurrence takes for each token. Every array starts with [key heads, tokens]."""

    queries: Array  # [..., key_dim], of unit length
    keys: Array  # [..., key_dim], of unit length
    values: Array  # [..., panels * columns]
    log_decays: Array  # [..., panels]
    rates: Array  # [..., panels]


Recur: TypeAlias = Callable[[Steps, Array, Array], Array]


def panels_per_key_head(shape: DeltaNetShape) -> int:
    if shape.value_dim % _PANEL_COLUMNS:
        return shape.group_size
    return shape.group_size * shape.value_dim // _PANEL_COLUMNS


def recur(steps: Steps, before: Array, after: Array) -> Array:
    """Returns what the queries read, in the shape of the values, and leaves the last state in `after`.

    The states are [key heads, panels, key_dim, columns]. They may be one array.
    """
    num_heads, num_panels, key_dim, num_columns = after.shape
    values = steps.values.reshape(num_heads, -1, num_panels, 1, num_columns)
    queries = steps.queries[:, :, None, None] * np.float32(key_dim**-0.5)
    keys = steps.keys[:, :, None, None]
    decays = np.exp(steps.log_decays)[..., None, None]
    rates = steps.rates[..., None, None]
    read = np.empty_like(values)
    for token in range(values.shape[1]):
        np.multiply(after if token else before, decays[:, token], out=after)
        change = rates[:, token] * (values[:, token] - keys[:, token] @ after)
        after += keys[:, token].swapaxes(2, 3) * change
        read[:, token] = queries[:, token] @ after
    return read.reshape(steps.values.shape)


class _Earlier(NamedTuple):
    """Where to find, for each of some tokens, the convolution's input a fixed distance before it."""

    rows: Array  # of `qkv`
    stored: Array  # which of the tokens find theirs in a state instead
    stored_rows: Array  # for those, the row among the stored inputs

    def gather(self, qkv: Array, stored_inputs: Array) -> Array:
        if len(self.stored) == len(self.rows):
            return stored_inputs[self.stored_rows]
        inputs = qkv[self.rows]
        if len(self.stored):
            inputs[self.stored] = stored_inputs[self.stored_rows]
        return inputs


class _Block(NamedTuple):
    tokens: slice
    earlier: list[_Earlier]  # oldest first


class DeltaNet:
    """One step's delta net: planned once, and then called for each layer."""

    def __init__(
        self, shape: DeltaNetShape, batch: Batch, fast_recur: Recur | None = None, threads: Threads | None = None
    ) -> None:
        """A back end may supply a faster version of `recur`, which several threads can call at once."""
        assert batch.states
        self._shape = shape
        self._recur = fast_recur or recur
        self._threads = threads
        num_threads = threads.count if threads else 1
        self._shares = share_out(batch, shape.key_heads, shape.matrices_size, num_threads)

        sources, targets, snapshots = batch.states
        self._sources, source_indices = np.unique(sources, return_inverse=True)
        self._offsets = ramps(batch.counts)
        # For each token, the row of the stored inputs that would hold its sequence's first token.
        self._stored_ends = ((source_indices + 1) * (shape.conv_size - 1)).repeat(batch.counts)

        tokens = np.arange(len(batch.tokens))
        block_size = max(1, _BLOCK_VALUES // shape.qkv_size)
        spans = [slice(start, start + block_size) for start in tokens[::block_size].tolist()]
        distances = range(shape.conv_size - 1, 0, -1)
        blocks = [_Block(span, [self._earlier(tokens[span], distance) for distance in distances]) for span in spans]
        self._block_shares = [blocks[first::num_threads] for first in range(min(num_threads, len(blocks)))]

        is_kept = targets != NO_STATE
        kept_tokens = np.concatenate([(np.cumsum(batch.counts) - 1)[is_kept], snapshots[:, 0]])
        self._kept_slots = np.concatenate([targets[is_kept], snapshots[:, 1]])
        self._kept_inputs = [self._earlier(kept_tokens, distance - 1) for distance in distances]

    def _earlier(self, tokens: Array, distance: int) -> _Earlier:
        offsets = self._offsets[tokens] - distance
        stored = np.flatnonzero(offsets < 0)
        return _Earlier(np.maximum(tokens - distance, 0), stored, (self._stored_ends[tokens] + offsets)[stored])

    def __call__(self, qkv: Array, decay: Array, states: Array, weights: DeltaNetWeights[Array]) -> Array:
        """`states` is the layer's [state_slots, state_size], C-contiguous. Returns [tokens, attended_size]."""
        shape = self._shape
        num_tokens = len(qkv)
        mixed = self._convolve(qkv, states, weights.conv)
        keys_at = shape.key_heads * shape.key_dim
        columns = (mixed[:, :keys_at], mixed[:, keys_at : 2 * keys_at], mixed[:, 2 * keys_at :])
        num_panels = panels_per_key_head(shape)
        gates = (each.repeat(num_panels // shape.group_size, axis=1) for each in _gates(decay, weights))
        by_token = (*columns, *gates)
        steps = Steps(*(each.reshape(num_tokens, shape.key_heads, -1).swapaxes(0, 1) for each in by_token))

        matrices = states[:, : shape.matrices_size].reshape(len(states), shape.key_heads, num_panels, shape.key_dim, -1)
        attended = np.empty((num_tokens, shape.key_heads, shape.group_size, shape.value_dim), np.float32)
        self._spread(partial(self._run_chains, steps, matrices, weights.state_norm, attended), self._shares)
        return attended.reshape(num_tokens, -1)

    def _spread(self, function: Callable[[Part], None], parts: Sequence[Part]) -> None:
        if self._threads and len(parts) > 1:
            self._threads.map(function, parts)
        else:
            function(*parts)

    def _convolve(self, qkv: Array, states: Array, weight: Array) -> Array:
        """Returns Q, K and V as the recurrence takes them, and writes the inputs that the new states keep."""
        shape = self._shape
        inputs = states[:, shape.matrices_size :].reshape(len(states), shape.conv_size - 1, shape.qkv_size)
        stored = inputs[self._sources]
        stored[self._sources == NO_STATE] = 0
        stored = stored.reshape(-1, shape.qkv_size)
        mixed = np.empty_like(qkv)
        taps = np.ascontiguousarray(weight.T)
        self._spread(partial(self._convolve_blocks, qkv, stored, taps, mixed), self._block_shares)
        for index, earlier in enumerate(self._kept_inputs):
            inputs[self._kept_slots, index] = earlier.gather(qkv, stored)
        return mixed

    @np.errstate(all="ignore")
    def _convolve_blocks(self, qkv: Array, stored: Array, taps: Array, mixed: Array, blocks: list[_Block]) -> None:
        shape = self._shape
        for block in blocks:
            x = np.multiply(qkv[block.tokens], taps[-1], out=mixed[block.tokens])
            for earlier, tap in zip(block.earlier, taps, strict=False):
                term = earlier.gather(qkv, stored)
                term *= tap
                x += term
            divisor = np.exp(-x)
            divisor += 1
            x /= divisor
            heads = x[:, : 2 * shape.key_heads * shape.key_dim].reshape(len(x), -1, shape.key_dim)
            heads /= np.sqrt(np.square(heads).sum(axis=2, keepdims=True) + np.float32(UNIT_EPS))

    @np.errstate(all="ignore")
    def _run_chains(self, steps: Steps, matrices: Array, norm: Array, attended: Array, chains: list[Chain]) -> None:
        shape = self._shape
        scratch = np.empty_like(matrices[0])  # for states that are not kept
        for heads, source, runs in chains:
            unkept = scratch[heads]
            if source == NO_STATE:
                unkept.fill(0)
            before = unkept if source == NO_STATE else matrices[source, heads]
            for tokens, target in runs:
                after = unkept if target == NO_STATE else matrices[target, heads]
                if tokens.start < tokens.stop:
                    read = self._recur(Steps(*(each[heads, tokens] for each in steps)), before, after)
                    read = read.reshape(*read.shape[:2], shape.group_size, shape.value_dim)
                    mean_square = np.square(read).sum(axis=3, keepdims=True) / np.float32(shape.value_dim)
                    read /= np.sqrt(mean_square + np.float32(shape.norm_eps))
                    np.multiply(read.swapaxes(0, 1), norm, out=attended[tokens, heads])
                elif target != NO_STATE:
                    after[...] = before
                before = after


@np.errstate(all="ignore")
def _gates(decay: Array, weights: DeltaNetWeights[Array]) -> tuple[Array, Array]:
    """The logarithm of each head's decay, and the rate of its step: [tokens, value_heads]."""
    b, a = decay.reshape(len(decay), 2, -1).swapaxes(0, 1)
    log_decays = -np.exp(weights.log_rate) * np.logaddexp(np.float32(0), a + weights.time_bias)
    return log_decays, 1 / (1 + np.exp(-b))
