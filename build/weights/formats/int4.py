"""The one layout of 4-bit integers, which our kernel and ONNX Runtime's MatMulNBits both take.

A weight is (nibble - zero) * scale. The layout has three tensors, each with a row for each output:

    nibbles  [outputs, inputs / 2]
    scales   [outputs, groups]
    zeros    [outputs, groups / 2, rounded up]

A byte holds two values, the earlier one in its low half. In a reordered matrix, column i takes input `order[i]`.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from logitrt.build.weights.formats.matrix import PackedMatrix, pack_nibbles
from logitrt.build.weights.tensors import Tensor
from logitrt.plugins.gemm.formats import LinearFormat
from logitrt.utils.arrays import STORED_DTYPES, Array

NIBBLES_PER_WORD = 8  # every writer packs its values into int32s
INT32 = [STORED_DTYPES["int32"]]
_MAX_GROUP = 128  # the largest that our kernel and ONNX Runtime both take


def stored_group(*sizes: int) -> int:
    """The engine's group size. It divides the checkpoint's own: a larger group is cut up, and its scale is repeated."""
    return math.gcd(_MAX_GROUP, *sizes)


class Int4Matrix(PackedMatrix):
    """A subclass unpacks one writer's tensors."""

    def __init__(
        self, name: str, rows: int, inputs: int, held_as: LinearFormat, scheme: str, group_size: int, scales: Tensor
    ) -> None:
        """`group_size` is the checkpoint's."""
        super().__init__(name, rows, inputs, held_as, scheme)
        self._group_size = group_size
        self._scales = scales
        # For each of the engine's groups, the checkpoint's group that it is a part of.
        self._source_groups = np.arange(0, inputs, held_as.group) // group_size
        self._order = super().input_order()

    def input_order(self) -> Array:
        return self._order

    def _follow_groups(self, g_idx: Tensor, setting: str) -> None:
        """`g_idx` has the group of each input. In our order, each group's inputs are adjacent."""
        self._check(g_idx, (self.inputs,), INT32)
        group_of_input = g_idx.map()
        if self.format.reordered:
            self._order = np.argsort(group_of_input, kind="stable").astype(np.int32)
        if (group_of_input[self._order] != np.arange(self.inputs) // self._group_size).any():
            raise ValueError(f"{g_idx.name} does not agree with the config's group_size and {setting}")

    def _readers(self) -> dict[str, tuple[np.dtype[Any], Callable[[], Array]]]:
        return {
            "nibbles": (STORED_DTYPES["uint8"], self._read_nibbles),
            "scales": (self._scales.dtype, self._read_scales),
            "zeros": (STORED_DTYPES["uint8"], self._read_zeros),
        }

    def _read_nibbles(self) -> Array:
        return pack_nibbles(self._unpacked_weights().take(self._order, axis=1))

    def _read_scales(self) -> Array:
        return self._scales_by_output()[:, self._source_groups]

    def _read_zeros(self) -> Array:
        return pack_nibbles(self._unpacked_zeros()[:, self._source_groups])

    def _dequantise(self) -> Array:
        group_of_input = np.argsort(self._order) // self._group_size
        zeros = self._unpacked_zeros()[:, group_of_input]
        scales = self._scales_by_output()[:, group_of_input].astype(np.float32)
        return (self._unpacked_weights().astype(np.float32) - zeros) * scales

    @abstractmethod
    def _unpacked_weights(self) -> Array:
        """[outputs, inputs], with the inputs in their original order."""

    @abstractmethod
    def _unpacked_zeros(self) -> Array:
        """[outputs, the checkpoint's groups]."""

    @abstractmethod
    def _scales_by_output(self) -> Array:
        """[outputs, the checkpoint's groups]."""
