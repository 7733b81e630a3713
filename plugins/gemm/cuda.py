"""Launches the custom GEMMs: gemm.cu, and gemm_packed.cu for packed weights in half precision.

On a CPU the same work is in the stages' ONNX graphs.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from logitrt.plugins.cuda.array import DeviceArray
from logitrt.plugins.cuda.device import Device
from logitrt.plugins.cuda.source import SCALAR_CODES, Defines, KernelSource
from logitrt.plugins.gemm import kernel_specs as specs
from logitrt.plugins.gemm.experts import Routing
from logitrt.plugins.gemm.formats import FLOAT, LinearFormat
from logitrt.plugins.gemm.kernel_specs import Tile
from logitrt.utils.arrays import DTYPES, ceil_div

_REORDER_THREADS = 256
# The tensors of a `LinearFormat` that a `Matrix` has under another name.
_MATRIX_FIELDS = {
    "weight": "weights",
    "nibbles": "weights",
    "bytes": "weights",
    "block_scales": "scales",
    "exponents": "scales",
}


class Matrix(NamedTuple):
    """A linear layer's weights. With experts, each array has all of theirs, one expert after another."""

    weights: DeviceArray  # [outputs, inputs], in floats or packed
    scales: DeviceArray | None = None  # of packed weights
    zeros: DeviceArray | None = None  # of int4 weights
    order: DeviceArray | None = None  # if the columns are reordered: column i takes input order[i]
    bias: DeviceArray | None = None

    @classmethod
    def of(cls, tensors: Mapping[str, DeviceArray]) -> "Matrix":
        """`tensors` are a `LinearFormat`'s, and perhaps a "bias"."""
        return cls(**{_MATRIX_FIELDS.get(kind, kind): tensor for kind, tensor in tensors.items()})


def gemm_variant(dtype: str, inputs: int, held_as: LinearFormat = FLOAT) -> tuple[KernelSource, Defines]:
    if not held_as.is_possible(inputs):
        raise ValueError(f"a matrix with {inputs} inputs cannot be held in {held_as}")
    defines = {"SCALAR": SCALAR_CODES[dtype], "FORMAT": specs.FORMAT_CODES[held_as.kind], "GROUP_SIZE": held_as.group}
    if held_as.is_packed and dtype != "float32":
        return specs.GEMM_PACKED_CU, defines | {"INPUTS": inputs}
    row_bytes = inputs * DTYPES[dtype].itemsize
    return specs.GEMM_CU, defines | {"WHOLE_UNITS": int(row_bytes % 16 == 0)}


class GemmKernel:
    """out = x W^T + bias, for matrices W of one shape. A row's bits are the same at any number of rows."""

    def __init__(
        self,
        device: Device,
        dtype: str,
        *,
        outputs: int,
        inputs: int,
        held_as: LinearFormat = FLOAT,
        reorder_scratch: DeviceArray | None = None,
    ) -> None:
        """Reordered matrices need `reorder_scratch`, for a copy of x."""
        self._outputs = outputs
        self._inputs = inputs
        self._reorder_scratch = reorder_scratch
        self._multiprocessors = device.multiprocessors
        source, defines = gemm_variant(dtype, inputs, held_as)
        self.tiles = specs.TILES[source]
        self._kernels = {
            tile: device.load_kernel(specs.GEMMS[source, tile], defines, tile.shared_bytes) for tile in self.tiles
        }
        if reorder_scratch is not None:
            self._reorder = device.load_kernel(specs.REORDER, {"SCALAR": SCALAR_CODES[dtype]})

    def tile_for(self, num_rows: int, num_experts: int = 1) -> Tile:
        """The largest tile that the rows need, and that still gives a block to half of the multiprocessors."""
        rows_per_expert = ceil_div(num_rows, num_experts)
        for tile, smaller in pairwise(self.tiles):
            blocks = num_experts * ceil_div(rows_per_expert, tile.rows) * ceil_div(self._outputs, tile.outputs)
            if rows_per_expert > smaller.rows and 2 * blocks >= self._multiprocessors:
                return tile
        return self.tiles[-1]

    def __call__(
        self,
        *,
        num_rows: int,
        x: DeviceArray,
        matrix: Matrix,
        out: DeviceArray,
        routing: Routing | None = None,
        fan_out: int = 1,
    ) -> None:
        """`out` may be float32 whatever the dtype.

        With `routing`, each of the `num_rows` is a pair of a token and an expert, and pair p reads x[p // fan_out].
        The routing may have been cut for a tile of another format.
        """
        if routing is None:
            tile = self.tile_for(num_rows)
            tiles_down = ceil_div(num_rows, tile.rows)
        else:
            tile = next(tile for tile in reversed(self.tiles) if tile.rows >= routing.tile.rows)
            tiles_down = routing.max_runs

        if matrix.order is not None:
            assert self._reorder_scratch is not None
            self._reorder(
                grid=num_rows,
                block=_REORDER_THREADS,
                x=x,
                width=self._inputs,
                orders=matrix.order,
                expert_ids=routing.expert_ids if routing else None,
                fan_out=fan_out,
                out=self._reorder_scratch,
            )
            x = self._reorder_scratch
            fan_out = 1  # the copy has a row for every pair

        self._kernels[tile](
            grid=tiles_down * ceil_div(self._outputs, tile.outputs),
            block=tile.threads,
            x=x,
            weights=matrix.weights,
            scales=matrix.scales,
            zeros=matrix.zeros,
            bias=matrix.bias,
            num_rows=num_rows,
            inputs=self._inputs,
            outputs=self._outputs,
            runs=routing.runs if routing else None,
            sorted_pairs=routing.sorted_pairs if routing else None,
            fan_out=fan_out,
            out=out,
            fp32_out=out.dtype == np.float32,
        )
