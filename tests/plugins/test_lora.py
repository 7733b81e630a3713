"""The LoRA kernels against float64, and the slots and tiles that they read."""

import re

import numpy as np
import pytest

from logitrt.plugins.cuda.device import to_device, to_host, write
from logitrt.plugins.cuda.nvrtc import compile_with_report
from logitrt.plugins.lora.adapter import NO_ADAPTER, Adapter, LoraPart
from logitrt.plugins.lora.cuda import LoraKernels, lora_defines
from logitrt.plugins.lora.kernel_specs import LORA_CU, NO_ROW, TILE_ROWS
from logitrt.plugins.lora.layout import LinearShape, SlotLayout, max_tiles, plan_tiles
from logitrt.utils.arrays import DTYPES
from support.devices import on_each_device
from support.marks import long_except

ROUNDING = {"float32": 2**-20, "float16": 2**-11, "bfloat16": 2**-8}  # in float32, that of a long sum
MAX_RANK = 40


def random_part(rng, shape, at, end, rank, dtype="float32"):
    def matrix(rows, columns):
        return (rng.standard_normal((rows, columns)) / columns**0.5).astype(DTYPES[dtype]).astype(np.float32)

    return LoraPart(at, matrix(rank, shape.inputs), matrix(end - at, rank))


def random_adapters(rng, shape, dtype):
    """The largest that fits; parts out of order, with a gap and with odd edges; another linear's alone; nothing."""
    width = shape.outputs
    spans = [
        [(0, 64, MAX_RANK), (64, 96, MAX_RANK), (96, width, MAX_RANK)],
        [(width - 21, width, 17), (3, 12, 1), (12, 45, 16)],
    ]
    adapters = [
        {name: [random_part(rng, shape, *span, dtype) for span in own] for name in ("other", "linear")} for own in spans
    ]
    adapters += [{"other": adapters[0]["other"]}, {}]
    return [Adapter(str(number), linears) for number, linears in enumerate(adapters)]


class Linear:
    def __init__(self, device, shape, dtype, num_slots, max_rows):
        self._device = device
        self._shape = shape
        layout = SlotLayout({"other": shape, "linear": shape}, MAX_RANK, dtype)
        self._kernels = LoraKernels(device, layout, num_slots=num_slots, max_rows=max_rows)
        write(device, self._kernels.matrices, np.full(self._kernels.matrices.shape, np.nan, DTYPES[dtype]))

    def load(self, slot, adapter):
        table, matrices = self._kernels.layout.pack(adapter)
        write(self._device, self._kernels.tables[slot], table)
        write(self._device, self._kernels.matrices[slot], matrices)

    def __call__(self, slots, x, base):
        kernels = self._kernels
        write(self._device, kernels.plan, plan_tiles(np.array(slots)))
        on_device = {"x": to_device(self._device, x), "out": to_device(self._device, base)}
        with kernels.adding(self._shape, num_rows=len(x), parts=kernels.parts_of("linear"), **on_device):
            pass
        return to_host(self._device, on_device["out"])


@on_each_device
@pytest.mark.parametrize(
    ("dtype", "outputs", "inputs"),
    [
        *((dtype, 296, 1096) for dtype in DTYPES),  # two blocks across, and a second pass along the inputs, not whole
        ("float32", 131, 77),  # rows that are not aligned to 16 bytes
        ("bfloat16", 131, 301),
    ],
)
def test_each_row_gets_its_own_adapter_with_the_same_bits_anywhere(open_device, kind, dtype, outputs, inputs):
    rng = np.random.default_rng(0)
    shape = LinearShape(outputs, inputs, max_parts=3)
    adapters = random_adapters(rng, shape, dtype)
    slots = rng.permutation(np.repeat([0, 1, 2, 3, NO_ADAPTER], [2 * TILE_ROWS + 1, TILE_ROWS, 2, 1, 5]))
    x = rng.standard_normal((len(slots), inputs)).astype(DTYPES[dtype])
    base = rng.standard_normal((len(slots), outputs)).astype(DTYPES[dtype])
    x[slots == NO_ADAPTER] = np.nan
    linear = Linear(open_device(kind), shape, dtype, len(adapters), len(slots))
    for slot, adapter in enumerate(adapters):
        linear.load(slot, adapter)
    together = linear(slots, x, base)

    exact = base.astype(float)
    is_changed = np.zeros(exact.shape, bool)
    for slot, adapter in enumerate(adapters):
        for at, a, b in adapter.linears.get("linear", ()):
            exact[slots == slot, at : at + len(b)] += x[slots == slot].astype(float) @ a.T @ b.T
            is_changed[slots == slot, at : at + len(b)] = True
    # The shrunk values and the result are each rounded once, and both are about 1 in size.
    np.testing.assert_allclose(together.astype(float), exact, rtol=ROUNDING[dtype], atol=4 * ROUNDING[dtype])
    assert together[~is_changed].tobytes() == base[~is_changed].tobytes()

    # Each slot now gets another adapter over its old one, and a few rows run in other places of other tiles.
    for slot, adapter in enumerate(reversed(adapters)):
        linear.load(slot, adapter)
    few = np.flatnonzero(slots != NO_ADAPTER)[::-5]
    for rows in (few, few[:1], np.flatnonzero(slots >= 2)):
        assert linear(len(adapters) - 1 - slots[rows], x[rows], base[rows]).tobytes() == together[rows].tobytes()


def test_tiles_hold_each_adapted_row_once_and_never_outnumber_the_grid():
    rng = np.random.default_rng(0)
    worst = np.repeat([0, 1, 2], [1, TILE_ROWS + 1, 2 * TILE_ROWS + 1])
    assert plan_tiles(worst)[0] == max_tiles(len(worst), 3) == 6
    for _ in range(200):
        num_slots = rng.integers(1, 9)
        slots = rng.integers(NO_ADAPTER, num_slots, rng.integers(1, 90))
        count, *words = plan_tiles(slots)
        tiles = np.reshape(words, (count, 1 + TILE_ROWS))
        assert count <= max_tiles(len(slots), num_slots)
        pairs = sorted((row, slot) for slot, *rows in tiles.tolist() for row in rows if row != NO_ROW)
        assert pairs == [(row, slot) for row, slot in enumerate(slots) if slot != NO_ADAPTER]


@pytest.mark.parametrize(
    ("name", "spans", "inputs"),
    [
        ("unknown", [(0, 8, 4)], 24),
        ("linear", [(0, 2, 4), (2, 4, 4), (4, 8, 4)], 24),
        ("linear", [(0, 8, 5)], 24),
        ("linear", [(0, 8, 4)], 23),
        ("linear", [(1, 9, 4)], 24),
        ("linear", [(4, 8, 4), (0, 5, 4)], 24),
    ],
)
def test_an_adapter_that_would_overrun_its_slot_is_refused(name, spans, inputs):
    layout = SlotLayout({"linear": LinearShape(8, 24, max_parts=2)}, 4, "float32")
    parts = [random_part(np.random.default_rng(0), LinearShape(8, inputs), *span) for span in spans]
    with pytest.raises(ValueError, match=name):
        layout.pack(Adapter("", {name: parts}))


@pytest.mark.parametrize("architecture", long_except([80, 89, 90, 120], 90))
@pytest.mark.parametrize(
    ("dtype", "width"), long_except([(dtype, width) for dtype in DTYPES for width in (2048, 77)], ("bfloat16", 2048))
)
def test_the_kernels_keep_everything_in_registers(architecture, dtype, width):
    _, report = compile_with_report(LORA_CU, lora_defines(dtype, [LinearShape(width, width)]), architecture)
    pattern = r"Function properties for (\w+)\n.* (\d+) bytes stack frame, (\d+) bytes spill stores"
    assert sorted(re.findall(pattern, report)) == [("lora_expand", "0", "0"), ("lora_shrink", "0", "0")]
