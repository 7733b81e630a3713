"""Reads the 4-bit matrices of compressed-tensors, whose format is called "pack-quantized".

It stores each signed value plus 8, eight to an int32 with the first in the lowest bits. That is our own order.
"""

from collections.abc import Collection

import numpy as np

from logitrt.build.weights.formats.int4 import INT32, NIBBLES_PER_WORD, Int4Matrix, stored_group
from logitrt.build.weights.formats.matrix import FindTensor, find_if_present, mismatch, unpack_nibbles
from logitrt.build.weights.formats.schemes import WHOLE, Int4Scheme
from logitrt.build.weights.tensors import Tensor
from logitrt.plugins.gemm.formats import LinearFormat
from logitrt.utils.arrays import DTYPES, STORED_DTYPES, Array, ceil_div

_OFFSET = 8
_SCHEME = "the config's 4-bit scheme"


class PackQuantizedMatrix(Int4Matrix):
    def __init__(self, find: FindTensor, inputs: int, schemes: Collection[Int4Scheme]) -> None:
        """The shape of the scales tells which of the config's `schemes` is this module's."""
        self._words = find("weight_packed")
        scales = find("weight_scale")
        rows = self._words.shape[0] if self._words.shape else 0
        group_size, fitting = _fitting_schemes(schemes, scales, rows, inputs)
        is_asymmetric = not any(scheme.symmetric for scheme in fitting)
        self._zeros = find("weight_zero_point") if is_asymmetric else find_if_present(find, "weight_zero_point")
        is_reordered = all(scheme.reordered for scheme in fitting)
        g_idx = find("weight_g_idx") if is_reordered else find_if_present(find, "weight_g_idx")
        may_be_reordered = g_idx is not None and any(scheme.reordered for scheme in fitting)
        held_as = LinearFormat("int4", stored_group(group_size, inputs), may_be_reordered)
        super().__init__(self._words.name, rows, inputs, held_as, _SCHEME, group_size, scales)

        self._check(self._words, (rows, inputs // NIBBLES_PER_WORD), INT32)
        self._check(scales, scales.shape, DTYPES.values())
        self._check_zeros(must_be_symmetric=all(scheme.symmetric for scheme in fitting))
        if g_idx is not None and (g_idx.map() != -1).any():  # a module that was never calibrated keeps its order
            self._follow_groups(g_idx, "actorder")
        shape = find_if_present(find, "weight_shape")
        if shape is not None and shape.map().tolist() != [rows, inputs]:
            raise ValueError(f"{shape.name} is {shape.map().tolist()!r:.80}, but the config calls for {[rows, inputs]}")

    def _check_zeros(self, must_be_symmetric: bool) -> None:
        if self._zeros is None:
            return
        if self._zeros.dtype == STORED_DTYPES["int8"]:  # older versions did not pack them
            self._check(self._zeros, self._scales.shape, [STORED_DTYPES["int8"]])
            if self._unpacked_zeros().max() > 15:
                raise ValueError(f"{self._zeros.name} has values that do not fit in 4 bits")
        else:
            self._check(self._zeros, (ceil_div(self.rows, NIBBLES_PER_WORD), self._scales.shape[1]), INT32)
        if must_be_symmetric and (self._unpacked_zeros() != _OFFSET).any():
            raise ValueError(f"{self._zeros.name} is not zero, but the config says symmetric=True")

    def _read_nibbles(self) -> Array:
        if self.format.reordered:
            return super()._read_nibbles()
        return np.ascontiguousarray(self._words.map()).view(np.uint8)

    def _scales_by_output(self) -> Array:
        return self._scales.map()

    def _unpacked_weights(self) -> Array:
        return unpack_nibbles(self._words.map())

    def _unpacked_zeros(self) -> Array:
        if self._zeros is None:
            return np.full(self._scales.shape, _OFFSET, np.uint8)
        zeros = self._zeros.map()
        if zeros.dtype == np.int8:
            return zeros.view(np.uint8) + np.uint8(_OFFSET)
        return unpack_nibbles(zeros.T)[:, : self.rows].T  # these are packed along the outputs


def _fitting_schemes(
    schemes: Collection[Int4Scheme], scales: Tensor, rows: int, inputs: int
) -> tuple[int, list[Int4Scheme]]:
    """The size of a group, and the schemes that have it."""
    by_size: dict[int, list[Int4Scheme]] = {}
    for scheme in schemes:
        size = inputs if scheme.group_size == WHOLE else min(scheme.group_size, inputs)
        by_size.setdefault(size, []).append(scheme)
    sizes = [size for size in by_size if scales.shape == (rows, ceil_div(inputs, size))]
    if not sizes:
        raise mismatch(scales, _SCHEME, " or ".join(str([rows, ceil_div(inputs, size)]) for size in by_size))
    if len(sizes) > 1:
        raise ValueError(f"{scales.name} fits each group_size of {sizes}, which is not supported")
    return sizes[0], by_size[sizes[0]]
