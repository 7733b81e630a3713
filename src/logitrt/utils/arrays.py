"""Array types and index arithmetic that every layer shares."""

from array import array
from collections.abc import Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
# The int32s of one sequence, such as its token ids. Slicing, joining or comparing them costs a tenth of a NumPy call.
Ints: TypeAlias = "array[int]"

# What a model may compute in.
DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}
# What a tensor may be stored as. Quantised matrices add the others.
STORED_DTYPES: dict[str, np.dtype[Any]] = DTYPES | {
    "float8_e4m3fn": np.dtype(ml_dtypes.float8_e4m3fn),
    "uint8": np.dtype(np.uint8),
    "int8": np.dtype(np.int8),
    "int32": np.dtype(np.int32),
    "int64": np.dtype(np.int64),
}
_INT32 = STORED_DTYPES["int32"]


def as_ints(values: Array) -> Ints:
    return array("i", np.asarray(values, _INT32).tobytes())


def as_array(ints: Ints) -> Array:
    """A view, not a copy. `ints` cannot be resized while the view exists."""
    return np.frombuffer(ints, _INT32)


def join_ints(runs: Sequence[Any]) -> Array:
    """Concatenates `Ints` or contiguous int32 arrays into one read-only array."""
    return np.frombuffer(b"".join(runs), _INT32)


def common_length(first: Ints, second: Ints) -> int:
    """The length of the longest common prefix."""
    length = min(len(first), len(second))
    # Read as two long integers, their XOR has its highest bit in the first value that differs.
    difference = int.from_bytes(first[:length], "big") ^ int.from_bytes(second[:length], "big")
    return length - (difference.bit_length() + 31) // 32


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def ramps(counts: Array) -> Array:
    """0..n-1 for each n in `counts`, joined: [2, 3] gives [0, 1, 0, 1, 2]."""
    starts = counts.cumsum() - counts
    return np.arange(counts.sum()) - starts.repeat(counts)


def bounds_of(lengths: Sequence[int]) -> Array:
    """The offsets of runs laid end to end, with the total last: [2, 3] gives [0, 2, 5]."""
    return np.cumsum([0, *lengths])
