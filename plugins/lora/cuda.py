"""Holds the adapters' slots on a GPU, and launches lora.cu."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from logitrt.plugins.cuda.array import DeviceArray
from logitrt.plugins.cuda.device import Device
from logitrt.plugins.cuda.kernel import Argument
from logitrt.plugins.cuda.source import SCALAR_CODES, Defines
from logitrt.plugins.lora import kernel_specs as specs
from logitrt.plugins.lora.layout import LinearShape, SlotLayout, max_plan_words, max_tiles
from logitrt.utils.arrays import DTYPES, ceil_div

_BLOCK_OUTPUTS = specs.THREADS // 32 * specs.CHUNK


def lora_defines(dtype: str, shapes: Iterable[LinearShape]) -> Defines:
    is_aligned = all(shape.outputs % 8 == shape.inputs % 8 == 0 for shape in shapes)
    return {"SCALAR": SCALAR_CODES[dtype], "ALIGNED": int(is_aligned)}


class LoraKernels:
    """The launches read `plan`, `tables` and `matrices` when they run. So one CUDA graph serves any adapters."""

    def __init__(self, device: Device, layout: SlotLayout, *, num_slots: int, max_rows: int) -> None:
        self._device = device
        self.layout = layout
        shapes = layout.linears.values()
        defines = lora_defines(layout.dtype, shapes)
        self._shrink = device.load_kernel(specs.SHRINK, defines)
        self._expand = device.load_kernel(specs.EXPAND, defines)

        dtype = DTYPES[layout.dtype]
        self.plan = device.allocate(max_plan_words(max_rows, num_slots), np.int32)  # takes the result of `plan_tiles`
        # A row of each of these two takes the results of `SlotLayout.pack`.
        self.tables = device.allocate((num_slots, len(shapes), specs.MAX_PARTS), specs.SLOT_PART)
        self.matrices = device.allocate((num_slots, layout.max_elements), dtype)
        max_groups = max(map(layout.max_groups, shapes))
        shrunk_shape = (max_tiles(max_rows, num_slots), max_groups, specs.TILE_ROWS, specs.GROUP_RANKS)
        self._shrunk = device.allocate(shrunk_shape, dtype)

    def parts_of(self, linear: str) -> DeviceArray:
        """What tells `adding` which linear it is to change."""
        return self.tables[0][self.layout.table_rows[linear]]

    @contextmanager
    def adding(
        self, shape: LinearShape, *, num_rows: int, parts: DeviceArray, x: DeviceArray, out: DeviceArray
    ) -> Iterator[None]:
        """Adds each row's adapter to `out`. Inside the context, enqueue the GEMM that computes `out` from `x`.

        The shrink runs beside that GEMM. With few rows it takes a few blocks, which mostly wait for memory.
        """
        num_tiles = max_tiles(num_rows, len(self.tables))
        max_groups = self.layout.max_groups(shape)
        shared: dict[str, Argument] = {
            "plan": self.plan,
            "parts": parts,
            "parts_per_slot": self.tables[0].size,
            "matrices": self.matrices,
            "elements_per_slot": self.layout.max_elements,
            "max_groups": max_groups,
            "shrunk": self._shrunk,
        }
        with self._device.fork() as stream:
            grid = num_tiles * max_groups
            self._shrink(grid=grid, block=specs.THREADS, stream=stream, x=x, inputs=shape.inputs, **shared)
            yield
        grid = num_tiles * ceil_div(shape.outputs, _BLOCK_OUTPUTS)
        self._expand(grid=grid, block=specs.THREADS, stream=None, outputs=shape.outputs, out=out, **shared)
