"""Reads gpt-oss's stacks of MXFP4 experts. Their layout is our own, with more axes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from logitrt.build.weights.formats.matrix import PackedMatrix, mismatch, unpack_nibbles
from logitrt.build.weights.tensors import Tensor
from logitrt.plugins.gemm.formats import E2M1_VALUES, MXFP4_GROUP, POWERS_OF_TWO, LinearFormat
from logitrt.utils.arrays import STORED_DTYPES, Array

_UINT8 = STORED_DTYPES["uint8"]
_MAX_EXPONENT = 252  # with a larger one, the largest weight is not finite in fp32


class Mxfp4Matrix(PackedMatrix):
    def __init__(self, blocks: Tensor, exponents: Tensor, inputs: int) -> None:
        groups = inputs // MXFP4_GROUP
        if len(blocks.shape) != 4 or 0 in blocks.shape:
            raise mismatch(blocks, "mxfp4", f"uint8 [experts, outputs, {groups}, {MXFP4_GROUP // 2}]")
        experts, outputs = blocks.shape[:2]
        super().__init__(blocks.name, experts * outputs, inputs, LinearFormat("mxfp4", MXFP4_GROUP), "mxfp4")
        self._check(blocks, (experts, outputs, groups, MXFP4_GROUP // 2), [_UINT8])
        self._check(exponents, (experts, outputs, groups), [_UINT8])
        if exponents.map().max() > _MAX_EXPONENT:
            raise ValueError(f"{exponents.name} gives weights that are not finite")
        self._blocks = blocks
        self._exponents = exponents

    def _readers(self) -> dict[str, tuple[np.dtype[Any], Callable[[], Array]]]:
        return {"nibbles": (_UINT8, self._read_nibbles), "exponents": (_UINT8, self._read_exponents)}

    def _read_nibbles(self) -> Array:
        return self._blocks.map().reshape(self.rows, -1)

    def _read_exponents(self) -> Array:
        return self._exponents.map().reshape(self.rows, -1)

    def _dequantise(self) -> Array:
        weights = E2M1_VALUES[unpack_nibbles(self._read_nibbles())].reshape(self.rows, -1, MXFP4_GROUP)
        weights *= POWERS_OF_TWO[self._read_exponents()][:, :, None]
        return weights.reshape(self.rows, self.inputs)
