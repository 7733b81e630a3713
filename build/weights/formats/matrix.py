"""What the reader of each format has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import numpy as np

from logitrt.build.weights.tensors import ConvertedTensor, Tensor
from logitrt.plugins.gemm.formats import INPUTS_MULTIPLE, LinearFormat
from logitrt.utils.arrays import DTYPES, Array

# Gives a tensor of one module from the last part of its name, or raises `ValueError`.
FindTensor: TypeAlias = Callable[[str], Tensor]


class PackedMatrix(ABC):
    """One module's tensors in a checkpoint. They are checked at once, and converted only when read.

    A stack of experts is one matrix, with their rows one after another.
    """

    def __init__(self, name: str, rows: int, inputs: int, held_as: LinearFormat, scheme: str) -> None:
        """`scheme` says, for an error, what the config asks for."""
        self.name = name
        self.rows = rows
        self.inputs = inputs
        self.format = held_as
        self._scheme = scheme
        if not held_as.is_possible(inputs):
            raise ValueError(
                f"{name} has {inputs} inputs, of which {held_as.group} share a scale; "
                f"quantised weights need both to be multiples of {INPUTS_MULTIPLE}"
            )

    def tensor(self, kind: str) -> Tensor:
        """One of the format's tensors, or for "weight" the dequantised matrix."""
        if kind == "weight":
            return ConvertedTensor(self.name, (self.rows, self.inputs), DTYPES["float32"], self._dequantise)
        dtype, read = self._readers()[kind]
        return ConvertedTensor(self.name, self.format.shapes(self.rows, self.inputs)[kind], dtype, read)

    def input_order(self) -> Array:
        """Column i of the packed matrix takes this input."""
        return np.arange(self.inputs, dtype=np.int32)

    @abstractmethod
    def _readers(self) -> dict[str, tuple[np.dtype[Any], Callable[[], Array]]]:
        """The dtype of each of the format's tensors, and the method that reads it."""

    @abstractmethod
    def _dequantise(self) -> Array: ...

    def _check(self, tensor: Tensor, shape: tuple[int, ...], dtypes: Collection[np.dtype[Any]]) -> None:
        if tensor.shape != shape or tensor.dtype not in dtypes:
            raise mismatch(tensor, self._scheme, f"{next(iter(dtypes))} {list(shape)}")


def mismatch(tensor: Tensor, scheme: str, expected: str) -> ValueError:
    return ValueError(
        f"the checkpoint has {tensor.name} {tensor.dtype} {list(tensor.shape)}, but {scheme} calls for {expected}"
    )


def find_if_present(find: FindTensor, kind: str) -> Tensor | None:
    try:
        return find(kind)
    except ValueError:
        return None


def unpack_nibbles(packed: Array) -> Array:
    """The nibbles of each row's bytes, lowest first."""
    data = np.ascontiguousarray(packed).view(np.uint8)
    return np.stack([data & 15, data >> 4], axis=-1).reshape(len(data), -1)


def pack_nibbles(nibbles: Array) -> Array:
    padded = np.pad(nibbles, [(0, 0), (0, nibbles.shape[1] % 2)])
    return padded[:, ::2] | (padded[:, 1::2] << 4)
