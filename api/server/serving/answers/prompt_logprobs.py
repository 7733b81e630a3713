"""vLLM's `prompt_logprobs`, written as JSON straight from the records.

A distillation teacher's answer has 200,000 entries for each prompt. A dict for each would take several times as long.
"""

from collections.abc import Iterator, Sequence
from json.encoder import encode_basestring
from typing import Any

import numpy as np
import pydantic_core

from logitrt.api.logprobs import LogprobList
from logitrt.api.server.serving.pieces import EncodedJson
from logitrt.utils.arrays import Array
from logitrt.utils.files import LOGPROB_FLOOR, utf8

_PIECE_ENTRIES = 4096  # one piece holds the GIL for a few milliseconds
_ENTRY = '"%d": {"logprob": %s, "rank": %d, "decoded_token": %s}'


def prompt_logprobs_json(logprobs: LogprobList[Any], num_top: int, spellings: Sequence[str]) -> EncodedJson:
    """Each position maps ids to entries: first the actual token's, and then the others of the top `num_top`."""
    return EncodedJson(_pieces(logprobs.parts, num_top, spellings))


def _pieces(parts: Sequence[Array | list[None]], num_top: int, spellings: Sequence[str]) -> Iterator[bytes]:
    piece_length = max(1, _PIECE_ENTRIES // (1 + num_top))
    separator = b""
    yield b"["
    for part in parts:
        for start in range(0, len(part), piece_length):
            piece = part[start : start + piece_length]
            text = ", ".join(["null"] * len(piece)) if isinstance(piece, list) else _encode(piece, num_top, spellings)
            yield separator + utf8(text)
            separator = b", "
    yield b"]"


def _encode(records: Array, num_top: int, spellings: Sequence[str]) -> str:
    top_ids = records["top_ids"][:, :num_top]
    top_logprobs = records["top_logprobs"][:, :num_top]
    ids = np.column_stack([records["token"], top_ids])
    logprobs = np.column_stack([records["logprob"], top_logprobs])
    ranks = np.column_stack([records["rank"], _ranks(top_logprobs)])
    is_shown = (ids != ids[:, :1]) & (logprobs != -np.inf)
    is_shown[:, 0] = True
    logprobs[logprobs == -np.inf] = LOGPROB_FLOOR

    shown_ids = ids[is_shown].tolist()
    values: list[object] = [None] * (4 * len(shown_ids))
    values[0::4] = shown_ids
    # This writes the same numbers as `repr`, ten times as fast.
    values[1::4] = pydantic_core.to_json(logprobs[is_shown].tolist())[1:-1].decode().split(",")
    values[2::4] = ranks[is_shown].tolist()
    values[3::4] = map(encode_basestring, map(spellings.__getitem__, shown_ids))
    template = ", ".join("{" + ", ".join([_ENTRY] * count) + "}" for count in is_shown.sum(axis=1).tolist())
    return template % tuple(values)


def _ranks(top_logprobs: Array) -> Array:
    """Each row is sorted. Tokens that tie share the rank of the first of them."""
    ranks = np.tile(np.arange(1, 1 + top_logprobs.shape[1]), (len(top_logprobs), 1))
    ranks[:, 1:][top_logprobs[:, 1:] == top_logprobs[:, :-1]] = 0
    return np.maximum.accumulate(ranks, axis=1)
