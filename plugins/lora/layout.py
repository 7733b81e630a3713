"""How an adapter lies in one of a GPU's slots, and how a step's rows are sorted into tiles for lora.cu."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from logitrt.plugins.lora.adapter import NO_ADAPTER, Adapter, LoraPart
from logitrt.plugins.lora.kernel_specs import CHUNK, GROUP_RANKS, MATRIX_UNIT, MAX_PARTS, NO_ROW, SLOT_PART, TILE_ROWS
from logitrt.utils.arrays import DTYPES, Array, ceil_div, ramps, round_up

_TILE_WORDS = 1 + TILE_ROWS  # its slot, and then its rows


class LinearShape(NamedTuple):
    """A linear that adapters may change."""

    outputs: int
    inputs: int
    max_parts: int = 1


class SlotLayout:
    """A slot has a table of each linear's parts, and their matrices end to end. So a small adapter is a small copy."""

    def __init__(self, linears: Mapping[str, LinearShape], max_rank: int, dtype: str) -> None:
        self.linears = linears
        self.dtype = dtype
        self.table_rows = {name: row for row, name in enumerate(linears)}
        self.max_rank = max_rank
        self._part_groups = ceil_div(max_rank, GROUP_RANKS)
        widths = [shape.max_parts * round_up(shape.inputs, CHUNK) + shape.outputs for shape in linears.values()]
        self.max_elements = self._part_groups * GROUP_RANKS * sum(widths)

    def max_groups(self, shape: LinearShape) -> int:
        return shape.max_parts * self._part_groups

    def pack(self, adapter: Adapter) -> tuple[Array, Array]:
        """The table and the matrices: all that the kernels will read of the slot."""
        table = np.zeros((len(self.linears), MAX_PARTS), SLOT_PART)
        matrices = [np.empty(0, DTYPES[self.dtype])]
        units = 0
        for name, parts in adapter.linears.items():
            self._check(name, parts)
            first_group = 0
            for index, part in enumerate(parts):
                a, b = self._padded(part)
                end_group = first_group + len(b)
                b_at = units + a.size // MATRIX_UNIT
                entry = (part.at, part.at + len(part.b), first_group, end_group, units, b_at)
                table[self.table_rows[name], index] = entry
                matrices += [a.ravel(), b.ravel()]
                first_group = end_group
                units = b_at + b.size // MATRIX_UNIT
        return table, np.concatenate(matrices)

    def _padded(self, part: LoraPart) -> tuple[Array, Array]:
        """A and B in the model's dtype, as `SLOT_PART` describes them."""
        rank, inputs = part.a.shape
        padded_rank = round_up(rank, GROUP_RANKS)
        a = np.zeros((padded_rank, round_up(inputs, CHUNK)), DTYPES[self.dtype])
        b = np.zeros((len(part.b), padded_rank), DTYPES[self.dtype])
        with np.errstate(over="ignore"):  # an overflow shows in the logits of this adapter's requests alone
            a[:rank, :inputs] = part.a
            b[:, :rank] = part.b
        return a, b.reshape(len(b), -1, GROUP_RANKS).swapaxes(0, 1)

    def _check(self, name: str, parts: Sequence[LoraPart]) -> None:
        """The kernels trust the table, so a part that does not fit would make them read outside the slot."""
        shape = self.linears.get(name)
        if shape is None or len(parts) > shape.max_parts:
            raise ValueError(f"an adapter's slot has no room for {len(parts)} parts of {name}")
        end = 0
        for at, a, b in sorted(parts, key=lambda part: part.at):
            has_its_rank = len(a) == b.shape[1] <= self.max_rank
            if not (has_its_rank and a.shape[1] == shape.inputs and end <= at <= shape.outputs - len(b)):
                raise ValueError(f"an adapter's A {a.shape} and B {b.shape} do not fit {name} at output {at}")
            end = at + len(b)


def max_tiles(num_rows: int, num_slots: int) -> int:
    """Each slot may start a tile with a single row, and after that a tile takes `TILE_ROWS` more."""
    used_slots = min(num_rows, num_slots)
    return used_slots + (num_rows - used_slots) // TILE_ROWS


def max_plan_words(num_rows: int, num_slots: int) -> int:
    return 1 + max_tiles(num_rows, num_slots) * _TILE_WORDS


def plan_tiles(row_slots: Array) -> Array:
    """The words of a `TilePlan`: the number of tiles, and then the tiles. Takes each row's slot, or NO_ADAPTER."""
    adapted_rows = np.flatnonzero(row_slots != NO_ADAPTER)
    slots = row_slots[adapted_rows]
    slot_rows = np.bincount(slots)
    slot_tiles = -(-slot_rows // TILE_ROWS)
    first_tiles = np.cumsum(slot_tiles) - slot_tiles
    tile_in_slot, place = np.divmod(ramps(slot_rows), TILE_ROWS)

    num_tiles = slot_tiles.sum()
    words = np.full(1 + num_tiles * _TILE_WORDS, NO_ROW, np.int32)
    words[0] = num_tiles
    tiles = words[1:].reshape(num_tiles, _TILE_WORDS)
    tiles[:, 0] = np.arange(len(slot_tiles)).repeat(slot_tiles)
    tiles[first_tiles.repeat(slot_rows) + tile_in_slot, 1 + place] = adapted_rows[np.argsort(slots, kind="stable")]
    return words
