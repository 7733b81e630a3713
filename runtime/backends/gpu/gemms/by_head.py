"""GEMMs in which each head has its own matrix. They run as experts do, under a routing that never changes."""

from collections.abc import Sequence

import numpy as np

from logitrt.build.model.layer_weights import Linear
from logitrt.plugins.cuda.array import DeviceArray
from logitrt.plugins.cuda.device import Device, to_device
from logitrt.plugins.gemm.cuda import GemmKernel, Matrix
from logitrt.plugins.gemm.experts import Routing
from logitrt.plugins.gemm.kernel_specs import EXPERT_RUN


class HeadGemm:
    """Head h of token t is pair t * heads + h, so the pairs' rows are the tokens' rows, cut into heads."""

    def __init__(self, device: Device, dtype: str, linear: Linear, sizes: Sequence[int]) -> None:
        """`sizes` are the numbers of tokens at which it will run, rising."""
        self._device = device
        self._heads = linear.copies
        self._max_tokens = sizes[-1]
        self._kernel = GemmKernel(device, dtype, outputs=linear.outputs, inputs=linear.inputs)
        pairs = np.arange(self._max_tokens * self._heads, dtype=np.int32)
        self._head_ids = to_device(device, pairs % self._heads)
        self._sorted_pairs = to_device(device, pairs.reshape(-1, self._heads).T)
        self._routings = {size: self._route(size) for size in sizes}

    def _route(self, num_tokens: int) -> Routing:
        tile = self._kernel.tile_for(num_tokens * self._heads, self._heads)
        runs = [
            (head, head * self._max_tokens + start, min(tile.rows, num_tokens - start))
            for head in range(self._heads)
            for start in range(0, num_tokens, tile.rows)
        ]
        runs_on_device = to_device(self._device, np.array(runs, EXPERT_RUN))
        return Routing(self._head_ids, self._sorted_pairs, runs_on_device, len(runs), tile)

    def __call__(self, *, num_rows: int, x: DeviceArray, weight: DeviceArray, out: DeviceArray) -> None:
        routing = self._routings[num_rows]
        self._kernel(num_rows=num_rows * self._heads, x=x, matrix=Matrix(weight), out=out, routing=routing)


class HeadGemms:
    """One `HeadGemm` for each shape."""

    def __init__(self, device: Device, dtype: str, sizes: Sequence[int]) -> None:
        self._device = device
        self._dtype = dtype
        self._sizes = sizes
        self._gemms: dict[Linear, HeadGemm] = {}

    def load(self, linear: Linear) -> HeadGemm:
        if linear not in self._gemms:
            self._gemms[linear] = HeadGemm(self._device, self._dtype, linear, self._sizes)
        return self._gemms[linear]
