"""Reads and writes safetensors files, one tensor at a time.

The safetensors library validates them. It cannot give a tensor's offset or stream a file, so that is done here.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from safetensors import SafetensorError, safe_open

from logitrt.build.weights.tensors import in_batches
from logitrt.utils.arrays import STORED_DTYPES, Array, round_up

Layout: TypeAlias = Mapping[str, tuple[np.dtype[Any], tuple[int, ...]]]  # each tensor's dtype and shape
Stamp: TypeAlias = tuple[int, int]  # a file's size and time of modification

_DTYPE_NAMES = {
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "uint8",  # a power of two, read as its exponent's bits; the next entry is the one that is written
    "U8": "uint8",
    "I8": "int8",
    "I32": "int32",
    "I64": "int64",
}
_LENGTH_BYTES = 8  # a file is the length of its header, then that JSON header, then the data
_DATA_ALIGNMENT = 64
_MAX_RANK = 64
_MAX_ELEMENTS = 2**60


@dataclass(frozen=True)
class StoredTensor:
    """A `Tensor` in a file."""

    name: str
    path: Path
    offset: int
    code: str  # the format's name for its dtype
    shape: tuple[int, ...]
    stamp: Stamp  # the file's, when its header was read

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.code not in _DTYPE_NAMES:
            raise ValueError(f"{self.name} in {self.path.name} is {self.code}; weights must be F32, F16 or BF16")
        return STORED_DTYPES[_DTYPE_NAMES[self.code]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def map(self) -> Array:
        """A read-only memory map. Its pages leave this process when the array is dropped."""
        self.check_unchanged()
        if not self.nbytes:  # no bytes cannot be mapped
            return np.empty(self.shape, self.dtype)
        return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, self.shape))

    def check_unchanged(self) -> None:
        if not self.path.is_file() or file_stamp(self.path) != self.stamp:
            raise ValueError(f"the weight file {self.path} changed while it was in use; try again once it is complete")

    def chunk(self, index: int, count: int) -> "StoredTensor":
        """One of `count` equal slices of its rows."""
        return replace(
            self,
            name=f"{self.name}.{index}",
            offset=self.offset + index * (self.nbytes // count),
            shape=(self.shape[0] // count, *self.shape[1:]),
        )


def file_stamp(path: Path) -> Stamp:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def read_tensors(path: Path) -> dict[str, StoredTensor]:
    """Reads only the header."""
    if not path.is_file():
        raise ValueError(f"the weight file {path} is missing")
    try:
        stamp = file_stamp(path)
        with safe_open(path, "np"), path.open("rb") as file:
            header_size = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            header = json.loads(file.read(header_size))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            _check_entry(name, entry)
    except (SafetensorError, OSError, ValueError, RecursionError) as error:
        raise ValueError(f"the weight file {path} is truncated or damaged ({error}); fetch it again") from None
    data_start = _LENGTH_BYTES + header_size
    tensors = {}
    for name, entry in header.items():
        offset = data_start + entry["data_offsets"][0]
        tensors[name] = StoredTensor(name, path, offset, entry["dtype"], tuple(entry["shape"]), stamp)
    return tensors


def _check_entry(name: str, entry: Any) -> None:
    """The library also accepts other spellings of an entry, and shapes that NumPy cannot hold."""
    if not isinstance(entry, dict) or not isinstance(entry["dtype"], str):
        raise ValueError(f"the entry of {name!r:.80} is malformed")
    shape = entry["shape"]
    if len(shape) > _MAX_RANK or math.prod(filter(None, shape)) > _MAX_ELEMENTS:
        raise ValueError(f"{name!r:.80} cannot have shape {shape!r:.80}")


def encode_tensors(layout: Layout, contents: Mapping[str, Iterable[Array]]) -> Iterator[bytes | memoryview]:
    """Yields a file's header, and then its data in chunks.

    Each tensor's `contents` are slices of its rows, in order. They are not read before their turn.
    """
    dtypes = {name: dtype for name, (dtype, _) in layout.items()}
    # The format allows no gaps, so the widest types go first to keep every tensor aligned.
    names = sorted(layout, key=lambda name: -dtypes[name].itemsize)
    yield _encode_header({name: layout[name] for name in names})
    for name in names:
        for rows in contents[name]:
            for batch in in_batches(rows):
                yield np.ascontiguousarray(batch, dtypes[name]).reshape(-1).view(np.uint8).data


def _encode_header(layout: Layout) -> bytes:
    codes = {STORED_DTYPES[name]: code for code, name in _DTYPE_NAMES.items()}
    header = {}
    offset = 0
    for name, (dtype, shape) in layout.items():
        size = math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": codes[dtype], "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    text = json.dumps(header).encode()
    data_start = round_up(_LENGTH_BYTES + len(text), _DATA_ALIGNMENT)
    text = text.ljust(data_start - _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text
