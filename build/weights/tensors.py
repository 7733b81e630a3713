"""Tensors that are read only when needed, and the pieces of them that make up each of our weights."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import dropwhile, groupby
from typing import Any, Protocol

import numpy as np

from logitrt.utils.arrays import DTYPES, Array

_BATCH_ELEMENTS = 2**23
# torch.compile, FSDP and activation checkpointing may wrap any module, and DistributedDataParallel the whole model.
_INNER_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class ShapeError(ValueError):
    def __init__(self, name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
        super().__init__(name, shape, expected)
        self.name = name
        self.shape = shape
        self.expected = expected

    def __str__(self) -> str:
        return f"the checkpoint has {self.name} {list(self.shape)}, but its config calls for {list(self.expected)}"


class UnknownWeightError(ValueError):
    """A tensor was given for a weight that the model lacks."""


class Tensor(Protocol):
    """An array whose contents are not touched until `map` is called."""

    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def map(self) -> Array: ...


class ArrayTensor:
    """A `Tensor` that is in memory already."""

    def __init__(self, name: str, array: Array) -> None:
        self.name = name
        self.shape = array.shape
        self.dtype = array.dtype
        self._array = array

    def map(self) -> Array:
        return self._array


@dataclass(frozen=True)
class ConvertedTensor:
    """A `Tensor` that is computed each time it is mapped."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[], Array]  # no lambda: a weight update is pickled to reach the engine's process

    def map(self) -> Array:
        return self.read()


def check_float(tensor: Tensor) -> None:
    if tensor.dtype not in DTYPES.values():
        raise ValueError(f"{tensor.name} is {tensor.dtype}; weights must be F32, F16 or BF16")


def check_shape(tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ShapeError(tensor.name, tensor.shape, shape)


def check_finite(tensor: Tensor, dtype: str = "float32") -> None:
    """Refuses a float tensor unless all its values are finite, also after rounding to `dtype`."""
    measure = getattr(tensor, "largest_magnitude", None)  # one on a GPU can answer without being copied
    largest = measure() if measure else largest_magnitude(tensor.map())
    if not math.isfinite(largest):
        raise ValueError(f"{tensor.name} has values that are not finite")
    with np.errstate(over="ignore"):
        if not np.isfinite(np.float32(largest).astype(DTYPES[dtype])):
            raise ValueError(f"{tensor.name} reaches {largest:.6g}, which is not finite in the engine's {dtype}")


def largest_magnitude(array: Array) -> float:
    """NaN if any value is. NumPy's own maximum of 16-bit floats is many times slower."""
    # Without its sign, a float's bits order as an integer does, with infinity and then NaN at the top. As signed
    # integers the positive values come last, and as unsigned ones the negative.
    size = array.dtype.itemsize
    without_sign = 2 ** (8 * size - 1) - 1
    bits = max(int(array.view(f"{kind}{size}").max(initial=0)) & without_sign for kind in "iu")
    return float(np.array(bits, f"u{size}").view(array.dtype))


def without_wrappers(name: str) -> str:
    """A parameter's name as it was before a trainer wrapped the model."""
    parts = [part for part in name.split(".") if part not in _INNER_WRAPPERS]
    return ".".join(dropwhile(lambda part: part == "module", parts))


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of one of our weights, and where they come from. `qkv` may have one each for Q, K and V."""

    at: int  # the first row, in our weight
    source: Tensor
    rows: range  # in the source, after it is transposed, or after a stack of matrices is flattened; it may have a step
    transposed: bool = False
    plus_one: bool = False  # for norms that multiply by 1 + their weight

    @property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES["float32"] if self.plus_one else self.source.dtype

    def extract(self, array: Array) -> Array:
        """This piece's rows, given the contents of its source."""
        if self.transposed:
            array = array.T
        elif array.ndim == 3:
            array = array.reshape(-1, array.shape[2])
        array = array[self.rows.start : self.rows.stop : self.rows.step]
        return 1 + array.astype(np.float32) if self.plus_one else array


def read_pieces(pieces: Iterable[Piece]) -> Iterator[tuple[Piece, Array]]:
    """Each piece with its rows. Consecutive pieces of one source read it once."""
    for _, group in groupby(pieces, lambda piece: id(piece.source)):
        same_source = list(group)
        array = same_source[0].source.map()
        for piece in same_source:
            yield piece, piece.extract(array)


def common_dtype(dtypes: Iterable[np.dtype[Any]]) -> np.dtype[Any]:
    """A dtype that holds all of these exactly."""
    first, *others = set(dtypes)
    return DTYPES["float32"] if others else first


def in_batches(array: Array) -> Iterator[Array]:
    """Slices of rows, each small enough that copying it adds little to peak memory."""
    batch_rows = max(1, _BATCH_ELEMENTS * len(array) // array.size)
    for start in range(0, len(array), batch_rows):
        yield array[start : start + batch_rows]
