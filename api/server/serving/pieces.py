"""Encodes a large answer a piece at a time.

One call of the JSON encoder holds the GIL until it returns, and values take ten times more memory as Python objects
than as JSON. So a long list is made and encoded in pieces, and the work can stop between them.
"""

from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

from logitrt.api.server import limits
from logitrt.api.server.encoding import data_event, json_bytes
from logitrt.utils.arrays import Array
from logitrt.utils.cancellation import run_in_thread, stop_if_cancelled

_PIECE_VALUES = 2048
_CHUNK_BYTES = 2**20


@dataclass
class LazyList:
    """A list whose items are made as they are encoded. With one item to a piece, the items may hold lazy lists too."""

    items: Iterable[object]
    items_per_piece: int = 1


@dataclass
class EncodedJson:
    """A value that encodes itself. It may stand wherever a `LazyList` may."""

    pieces: Iterable[bytes]


_LAZY_TYPES = (LazyList, EncodedJson)


def list_of(items: Iterable[object], *, count: int, values_each: int = 1) -> list[object] | LazyList:
    if count * values_each <= _PIECE_VALUES:
        return list(items)
    return LazyList(items, max(1, _PIECE_VALUES // values_each))


def list_of_array(array: Array) -> object:
    if array.size <= _PIECE_VALUES:
        return array.tolist()
    if array.ndim > 1:
        return list_of(map(list_of_array, array), count=len(array), values_each=array[0].size)
    slices = (array[start : start + _PIECE_VALUES].tolist() for start in range(0, len(array), _PIECE_VALUES))
    return LazyList(chain.from_iterable(slices), _PIECE_VALUES)


def answer_bytes(value: object, *, floor: bool = False) -> bytes:
    """What `json_bytes` would give if the lazy lists were lists. They may stand as the values of dicts."""
    pieces = []
    num_bytes = 0
    for piece in _encode(value, floor):
        stop_if_cancelled()
        num_bytes += len(piece)
        limits.check_response_bytes(num_bytes)
        pieces.append(piece)
    return b"".join(pieces)


async def answer_chunks(value: object) -> AsyncIterator[bytes]:
    """`answer_bytes` for an answer of any size. A chunk is encoded only when the one before has been taken."""
    pieces = _encode(value, floor=False)
    while chunk := await run_in_thread(_next_chunk, pieces):
        yield chunk


def _next_chunk(pieces: Iterator[bytes]) -> bytes:
    chunk = bytearray()
    for piece in pieces:
        chunk += piece
        if len(chunk) >= _CHUNK_BYTES:
            break
    return bytes(chunk)


def choice_event(fields: dict[str, object], choice: dict[str, object]) -> bytes:
    if _is_lazy(choice):
        return b"data: " + answer_bytes(fields | {"choices": LazyList([choice])}) + b"\n\n"
    return data_event(fields | {"choices": [choice]})


def _is_lazy(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_is_lazy, value.values()))
    return isinstance(value, _LAZY_TYPES)


def _encode(value: object, floor: bool) -> Iterator[bytes]:
    if isinstance(value, EncodedJson):
        yield from value.pieces
    elif isinstance(value, LazyList):
        yield b"["
        items = iter(value.items)
        separator = b""
        while piece := list(islice(items, value.items_per_piece)):
            yield separator
            separator = b", "
            if len(piece) == 1:
                yield from _encode(piece[0], floor)
            else:
                yield json_bytes(piece, floor=floor)[1:-1]
        yield b"]"
    elif isinstance(value, dict) and _is_lazy(value):
        separator = b"{"
        for key, item in value.items():
            yield separator + json_bytes(key) + b": "
            separator = b", "
            yield from _encode(item, floor)
        yield b"}"
    else:
        yield json_bytes(value, floor=floor)
