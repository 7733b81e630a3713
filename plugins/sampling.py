"""The sampling plugin: greedy, temperature, top-k, top-p and min-p.

A draw is the largest of logit plus Gumbel noise, and the noise is a hash of (stream, position, token id). So it needs
no state and no sort, and a rounding difference in the logits changes the token only when two are all but tied.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import xxhash

from logitrt.plugins.arrays import Array
from logitrt.plugins.device import Device
from logitrt.plugins.logprobs import THREADS, LogprobKernel, TileAddresses, padded_vocab
from logitrt.plugins.records import Draw

_GOLDEN = 0x9E3779B97F4A7C15
_BINS_PER_NAT = 64
_NOISE_SPAN = 26.0  # the noise lies between -3 and 23


def random_stream(seed: int, sample_index: int) -> int:
    return xxhash.xxh64_intdigest(f"{seed}/{sample_index}".encode())


def _mix(x: Array) -> Array:
    """The finaliser of SplitMix64."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def _gumbel(stream: int, position: int, ids: Array) -> Array:
    position_key = _mix(np.array([(stream + position * _GOLDEN) % 2**64], np.uint64))
    bits = (_mix(position_key + ids.astype(np.uint64) * np.uint64(_GOLDEN)) >> np.uint64(32)).astype(np.uint32)
    uniform = (bits.astype(np.float32) + np.float32(0.5)) * np.float32(2**-32)
    return -np.log(-np.log1p(-np.minimum(uniform, np.float32(1 - 2**-24))))


def _nucleus_edge(depths: Array, top_p: float) -> float:
    """The least depth such that the tokens down to it hold `top_p` of the mass. Only one bin of them is sorted."""
    weights = np.exp(-depths)
    goal = top_p * (total := float(weights.sum()))
    # Tokens this light weigh less than 1 - top_p all together, so they are out.
    heavy = np.flatnonzero(weights >= (1 - top_p) * total / (2 * len(depths)))
    depths, weights = depths[heavy], weights[heavy]
    bins = (depths * _BINS_PER_NAT).astype(np.intp)
    mass = np.cumsum(np.bincount(bins, weights))
    last = min(int(np.searchsorted(mass, goal)), len(mass) - 1)
    edge = np.sort(depths[bins == last])
    mass = np.cumsum(np.exp(-edge), dtype=np.float64) + (mass[last - 1] if last else 0)
    return float(edge[min(int(np.searchsorted(mass, goal)), len(edge) - 1)])


def _deepest(depths: Array, draw: Draw) -> float:
    """How far below the best a token may be, in nats. Tokens tied with the last one kept are kept too."""
    deepest = np.inf
    if 0 < draw.top_k < len(depths):
        deepest = np.partition(depths, draw.top_k - 1)[draw.top_k - 1]
        depths = depths[depths <= deepest]
    if draw.top_p < 1:
        deepest = _nucleus_edge(depths, draw.top_p)
    return float(min(deepest, -np.log(draw.min_p)))


@np.errstate(all="ignore")
def draw_token(logits: Array, draw: Draw, position: int, keep: bool) -> tuple[int, Array | None]:
    """The token, and if asked to `keep` them, the logits of the distribution that it was drawn from."""
    best = int(logits.argmax())
    if draw.temperature == 0:
        return best, np.where(np.arange(len(logits)) == best, np.float32(0), np.float32(-np.inf)) if keep else None
    depths = logits[best] - logits
    if draw.temperature != 1:
        depths /= np.float32(draw.temperature)
    deepest = _deepest(depths, draw)
    ids = np.flatnonzero(depths <= min(deepest, _NOISE_SPAN))
    token = int(ids[(_gumbel(draw.stream, position, ids) - depths[ids]).argmax()])
    return token, np.where(depths <= deepest, -depths, np.float32(-np.inf)) if keep else None


class SamplerMemory(NamedTuple):
    """Addresses of what outlasts a tile, by the sequence's row."""

    last_tokens: int
    histories: int  # int32 [rows, history_width]; kept only for rows that have rules
    history_width: int


class SamplingKernel:
    """Draws for a tile whose raw records are written, then adds the processed records that were asked for."""

    def __init__(self, device: Device, vocab_size: int, max_rows: int) -> None:
        self._sample = device.kernel("sampling.cu", "sample", {})
        self._logprobs = LogprobKernel(device, vocab_size)
        self._shape = (padded_vocab(vocab_size), vocab_size)
        self._processed = device.allocate(4 * max_rows * padded_vocab(vocab_size))

    def __call__(self, rows: int, tile: TileAddresses, rules: int, memory: SamplerMemory) -> None:
        buffers = (tile.head_rows, tile.normalisers, tile.records, self._processed, memory.last_tokens, rules)
        self._sample(rows, THREADS, tile.logits, *self._shape, *buffers, memory.histories, memory.history_width)
        self._logprobs(rows, replace(tile, logits=self._processed), processed=True)
