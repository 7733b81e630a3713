"""Logits processors, which change a row's logits before sampling: bias, then penalties, then bans and bitmasks.

They read the tokens so far from a history that the sampler itself extends, so the host can stay a step ahead.
A request's processors are packed into 32-bit words, which `logits_processors.cuh` reads too:

    the repetition, presence and frequency penalties, as floats
    the prompt's length, and the length before which no stop token may be sampled
    the numbers of biased tokens, of stop tokens and of bad sequences, and the length of the next section
    a bitmask of the allowed tokens, if the request lists them
    the biased tokens, and then their biases as floats
    the stop tokens
    the offset of each bad sequence, and of the end of the last
    the bad sequences' tokens
    a grammar's bitmask, if the step appended one
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

from logitrt.utils.arrays import Array, bounds_of, ceil_div
from logitrt.utils.structs import column_of, num_words

MAX_BAD_TOKENS = 16384  # so that one request's processors always fit in the GPU's buffer for them
PROCESSORS_HEADER = np.dtype(
    [
        ("repetition", "f4"),
        ("presence", "f4"),
        ("frequency", "f4"),
        ("prompt_length", "i4"),
        ("min_length", "i4"),
        ("num_biases", "i4"),
        ("num_stop_ids", "i4"),
        ("num_bad_sequences", "i4"),
        ("num_allowed_words", "i4"),
    ]
)
_PENALTY_WORDS = column_of(PROCESSORS_HEADER, "prompt_length")
_HEADER_WORDS = num_words(PROCESSORS_HEADER)
# What each value of one byte of a bitmask adds to its eight logits.
_BITS_OF_BYTE = (np.arange(256)[:, None] >> np.arange(8)) & 1
_BIAS_OF_BYTE = np.where(_BITS_OF_BYTE, np.float32(0), np.float32(-np.inf))


def pack_logits_processors(
    prompt_length: int,
    penalties: tuple[float, float, float] = (1.0, 0.0, 0.0),
    bias: Mapping[int, float] | None = None,
    min_tokens: int = 0,
    stop_ids: Collection[int] = (),
    bad: Sequence[Sequence[int]] = (),
    allowed: Array | None = None,
) -> Array:
    """`penalties` are repetition, presence and frequency. No `bad` sequence may be completed.

    `allowed`, from `bitmask_of`, bans every token that it leaves out.
    """
    biases = dict(bias or {})
    bad_sequences = []
    for sequence in bad:
        if len(sequence) == 1:
            biases[sequence[0]] = -np.inf
        elif len(sequence) > 1:
            bad_sequences.append(sequence)
    stops = sorted(stop_ids) if min_tokens else []
    allowed_words = [] if allowed is None else allowed.tolist()
    words = [
        *_float_words(penalties),
        prompt_length,
        prompt_length + min_tokens,
        len(biases),
        len(stops),
        len(bad_sequences),
        len(allowed_words),
        *allowed_words,
        *biases,
        *_float_words(list(biases.values())),
        *stops,
        *bounds_of([len(sequence) for sequence in bad_sequences]),
        *(token for sequence in bad_sequences for token in sequence),
    ]
    return np.array(words, np.int32)


def _float_words(values: Sequence[float]) -> list[int]:
    return np.array(values, np.float32).view(np.int32).tolist()


def mask_words(vocab_size: int) -> int:
    """The length of a bitmask. Bit i % 32 of word i // 32 says whether token i is allowed."""
    return ceil_div(vocab_size, 32)


def bitmask_of(token_ids: Collection[int], vocab_size: int) -> Array:
    """The bitmask that allows only these tokens."""
    is_allowed = np.zeros(32 * mask_words(vocab_size), bool)
    is_allowed[list(token_ids)] = True
    return np.packbits(is_allowed, bitorder="little").view(np.int32)


def apply_logits_processors(logits: Array, processors: Array, masked: bool, history: Array) -> Array:
    """Returns a processed copy of `logits`. `history` is the prompt, and then the tokens sampled so far."""
    repetition, presence, frequency = processors[:_PENALTY_WORDS].view(np.float32)
    lengths = processors[_PENALTY_WORDS:_HEADER_WORDS].tolist()
    prompt_length, min_length, num_biases, num_stops, num_bad, num_allowed_words = lengths
    starts = accumulate([_HEADER_WORDS, num_allowed_words, num_biases, num_biases, num_stops, num_bad + 1])
    sections = [processors[start:stop] for start, stop in pairwise([*starts, None])]
    allowed, biased_ids, biases, stop_ids, bad_bounds, bad_tokens = sections

    logits = logits.copy()
    logits[biased_ids] += biases.view(np.float32)
    if repetition != 1:
        seen_ids = history[history < len(logits)]  # an image's placeholder may lie outside the vocabulary
        seen = logits[seen_ids]
        logits[seen_ids] = np.where(seen < 0, seen * repetition, seen / repetition)
    if presence or frequency:
        sampled_ids, counts = np.unique(history[prompt_length:], return_counts=True)
        logits[sampled_ids] -= presence + frequency * counts.astype(np.float32)
    if len(history) < min_length:
        logits[stop_ids] = -np.inf
    _ban_bad_sequences(logits, bad_bounds, bad_tokens, history)
    if num_allowed_words:
        _apply_bitmask(logits, allowed)
    if masked:
        _apply_bitmask(logits, processors[-mask_words(len(logits)) :])
    return logits


def _apply_bitmask(logits: Array, bitmask: Array) -> None:
    mask_bias = _BIAS_OF_BYTE.take(bitmask.view(np.uint8), axis=0).ravel()
    logits += mask_bias[: len(logits)]


def _ban_bad_sequences(logits: Array, bounds: Array, tokens: Array, history: Array) -> None:
    """Bans each token that would complete a bad sequence."""
    next_to_last = tokens[bounds[1:] - 2]  # comparing these first rules out nearly every sequence at once
    for index in np.flatnonzero(next_to_last == history[-1]).tolist():
        *prefix, last = tokens[bounds[index] : bounds[index + 1]].tolist()
        if history[-len(prefix) :].tolist() == prefix:
            logits[last] = -np.inf
