"""The sampling plugin: greedy, temperature, top-k and top-p.

A draw is the largest of logit plus Gumbel noise, and the noise is a hash of (stream, position, token id). So it needs
no state and no sort, and a rounding difference in the logits changes the token only when two are all but tied.
"""

from dataclasses import replace

import numpy as np
import xxhash

from logitrt.plugins.arrays import Array
from logitrt.plugins.device import Device
from logitrt.plugins.logprobs import THREADS, LogprobKernel, TileAddresses, padded_vocab
from logitrt.plugins.records import Draw

_GOLDEN = 0x9E3779B97F4A7C15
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


def _widest_gap(gaps: Array, draw: Draw) -> float:
    """How far below the best logit a token may be. Tokens tied with the last one kept are kept too."""
    widest = np.inf
    if 0 < draw.top_k < len(gaps):
        widest = np.partition(gaps, draw.top_k - 1)[draw.top_k - 1]
        gaps = gaps[gaps <= widest]
    if draw.top_p < 1:
        weights = np.exp(-gaps / np.float32(draw.temperature))
        total = weights.sum(dtype=np.float64)
        # Tokens this light weigh less than 1 - top_p all together, so they are out and need no sorting.
        heavy = np.sort(gaps[weights >= (1 - draw.top_p) * total / (2 * len(gaps))])
        mass = np.cumsum(np.exp(-heavy / np.float32(draw.temperature)), dtype=np.float64)
        widest = heavy[min(int(np.searchsorted(mass, draw.top_p * total)), len(heavy) - 1)]
    return float(widest)


@np.errstate(all="ignore")
def draw_token(logits: Array, draw: Draw, position: int) -> tuple[int, Array]:
    """The token, and the logits of the distribution that it was drawn from."""
    best = int(logits.argmax())
    if draw.temperature == 0:
        processed = np.full_like(logits, -np.inf)
        processed[best] = 0
        return best, processed
    gaps = logits[best] - logits
    processed = -gaps / np.float32(draw.temperature)
    if (widest := _widest_gap(gaps, draw)) < np.inf:
        processed[gaps > widest] = -np.inf
    ids = np.flatnonzero(processed > -_NOISE_SPAN)
    return int(ids[(processed[ids] + _gumbel(draw.stream, position, ids)).argmax()]), processed


class SamplingKernel:
    """Draws for a tile whose raw records are written, then adds the processed records that were asked for."""

    def __init__(self, device: Device, vocab_size: int, max_rows: int) -> None:
        self._sample = device.kernel("sampling.cu", "sample", {})
        self._logprobs = LogprobKernel(device, vocab_size)
        self._shape = (padded_vocab(vocab_size), vocab_size)
        self._processed = device.allocate(4 * max_rows * padded_vocab(vocab_size))

    def __call__(self, rows: int, tile: TileAddresses, last_tokens: int) -> None:
        buffers = (tile.head_rows, tile.normalisers, tile.records, self._processed, last_tokens)
        self._sample(rows, THREADS, tile.logits, *self._shape, *buffers)
        self._logprobs(rows, replace(tile, logits=self._processed), processed=True)
