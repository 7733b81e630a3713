"""Array types and index arithmetic that every layer shares."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}
STORED_DTYPES: dict[str, np.dtype[Any]] = DTYPES | {"uint8": np.dtype(np.uint8), "int32": np.dtype(np.int32)}


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def ramps(counts: Array) -> Array:
    """0..n-1 for each n in `counts`, joined: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
