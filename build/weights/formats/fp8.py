"""Reads matrices of E4M3 bytes, with a scale for each block, each row or the whole matrix."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from logitrt.build.weights.formats.matrix import PackedMatrix, mismatch
from logitrt.build.weights.formats.schemes import WHOLE, Block, Schemes
from logitrt.build.weights.tensors import Tensor, in_batches
from logitrt.plugins.gemm.formats import E4M3_VALUES, FP8_SCALE_LIMIT, POWERS_OF_TWO, LinearFormat
from logitrt.utils.arrays import DTYPES, STORED_DTYPES, Array, ceil_div

E4M3 = STORED_DTYPES["float8_e4m3fn"]
_NAN_BITS = 0x7F  # with either sign
_SCHEME = "the config's FP8 scheme"


class Fp8Matrix(PackedMatrix):
    def __init__(self, weight: Tensor, scales: Tensor, inputs: int, schemes: Schemes) -> None:
        """`weight` is [outputs, inputs], or [experts, outputs, inputs]."""
        if len(weight.shape) not in (2, 3) or weight.shape[-1] != inputs or 0 in weight.shape or weight.dtype != E4M3:
            raise mismatch(weight, _SCHEME, f"{E4M3} with {inputs} inputs")
        self._weight = weight
        self._scales = scales
        self._block = _fitting_block(weight, scales, schemes.fp8_blocks)
        held_as = LinearFormat("fp8", self._block.inputs)
        super().__init__(weight.name, math.prod(weight.shape[:-1]), inputs, held_as, _SCHEME)
        exponent_dtypes = [STORED_DTYPES["uint8"]] if schemes.has_exponent_scales else []
        self._check(scales, scales.shape, [*DTYPES.values(), *exponent_dtypes])

    def _readers(self) -> dict[str, tuple[np.dtype[Any], Callable[[], Array]]]:
        return {
            "bytes": (STORED_DTYPES["uint8"], self._read_bytes),
            "block_scales": (DTYPES["float32"], self._read_scales),
        }

    def _read_bytes(self) -> Array:
        return self._weight.map().view(np.uint8).reshape(self.rows, self.inputs)

    def _read_scales(self) -> Array:
        """A row for each output. This checks the bytes too, because an update reads only floats before it starts."""
        if any((batch & _NAN_BITS).max() == _NAN_BITS for batch in in_batches(self._read_bytes())):
            raise ValueError(f"{self.name} has values that are not finite")
        stored = self._scales.map()
        scales = POWERS_OF_TWO[stored] if stored.dtype == np.uint8 else stored.astype(np.float32)
        if not (np.abs(scales) < FP8_SCALE_LIMIT).all():
            raise ValueError(f"{self._scales.name} has values that are not finite, or not below {FP8_SCALE_LIMIT}")
        outputs = self._weight.shape[-2]
        grids = scales.reshape(self.rows // outputs, *_grid(self._block, outputs, self.inputs))
        return grids[:, np.arange(outputs) // self._block.outputs].reshape(self.rows, -1)

    def _dequantise(self) -> Array:
        weights = E4M3_VALUES[self._read_bytes()]
        for group, scales in enumerate(self._read_scales().T):
            weights[:, group * self._block.inputs : (group + 1) * self._block.inputs] *= scales[:, None]
        return weights


def _grid(block: Block, outputs: int, inputs: int) -> tuple[int, int]:
    return ceil_div(outputs, block.outputs), ceil_div(inputs, block.inputs)


def _fitting_block(weight: Tensor, scales: Tensor, blocks: tuple[Block, ...]) -> Block:
    """The one of the config's `blocks` that gives the scales their shape, cut to the size of the matrix."""
    *experts, outputs, inputs = weight.shape
    shapes: dict[Block, list[tuple[int, ...]]] = {}
    for declared in blocks:
        block = Block(
            outputs if declared.outputs == WHOLE else min(declared.outputs, outputs),
            inputs if declared.inputs == WHOLE else min(declared.inputs, inputs),
        )
        grid = _grid(block, outputs, inputs)
        shapes[block] = [(*experts, *grid)]
        if grid == (1, 1):
            shapes[block] += [(*experts, 1), tuple(experts)]
        if experts and grid[0] == 1 and outputs % 2 == 0:  # in a stack, gate and up never share a scale
            shapes[Block(outputs // 2, block.inputs)] = [(*experts, 2, grid[1])]
    fitting = [block for block, allowed in shapes.items() if scales.shape in allowed]
    if not fitting:
        raise mismatch(scales, _SCHEME, " or ".join(str(list(allowed[0])) for allowed in shapes.values()))
    if len(fitting) > 1:
        raise ValueError(f"{scales.name} fits blocks of {[list(block) for block in fitting]}, which is not supported")
    return fitting[0]
