"""Lays out a step's adapters and rows as inputs for ONNX Runtime. `build/graphs/onnx_lora.py` has the arithmetic.

Rows are sorted into tiles of one height, each with one adapter. So whatever the number of adapters, a linear takes two
batched matrix products. `a` is cut into chunks of `CHUNK` ranks, and `b` into blocks of outputs that each lie in one
part of a fused linear. So no part is multiplied by another's zeros.

A row's bits depend only on its own adapter. ONNX Runtime groups a product's additions by the width of the result, which
in the first product is always `CHUNK`. In the second it adds up to `EXACT_RANK` terms in order, and padding adds zeros.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from logitrt.plugins.lora.adapter import NO_ADAPTER, Adapter, LoraPart, StepAdapters
from logitrt.utils.arrays import Array, ceil_div, ramps

CHUNK = 16
EXACT_RANK = 128
IS_ADAPTED = "is_adapted"  # the input that says whether any row has an adapter
# Reading a tile's matrices takes about as long as computing this many rows, and so does copying them.
_READ_ROWS = 8
_COPY_ROWS = 16
_TILE_HEIGHTS = (16, 32, 64, 128, 256)

Value = TypeVar("Value")


class TermInputs(NamedTuple, Generic[Value]):
    """The inputs for one term `x @ a @ b` of one linear. By default they are empty, and change no row."""

    a: Value  # float32 [tiles, chunks, inputs, CHUNK]
    b: Value  # float32 [tiles, blocks, rank, block width]
    tile_rows: Value  # int32 [tiles, 1, height]: rows of `x`. A tile that is not full repeats its last
    block_chunks: Value  # int32 [tiles, blocks, height, rank / CHUNK]: which rows of `x @ a` each block multiplies
    ranks_shape: Value  # int64 [4]: tiles, blocks, height and rank
    row_blocks: Value  # int32 [adapted rows, blocks]: which rows of the second product make up each row's term
    rows: Value  # int64 [adapted rows, 1]: where those terms are added


def input_names(term: str) -> TermInputs[str]:
    return TermInputs(*(f"{term}.{field}" for field in TermInputs._fields))


def term_name(linear: str, first_rank: int) -> str:
    return f"{linear}.lora{first_rank}"


def ranks_per_term(max_rank: int, deterministic: bool) -> int:
    """An adapter with more is applied as a sum of several terms."""
    return EXACT_RANK if deterministic else max_rank


class _Layout(NamedTuple):
    """A shape that holds several adapters' parts of one term."""

    num_inputs: int
    rank: int  # a multiple of CHUNK
    block_width: int
    # For each block, the first of the chunks that it multiplies. Blocks that no part covers have zeros in `b`.
    first_chunks: tuple[int, ...]

    @classmethod
    def of(cls, parts: Sequence[LoraPart], num_outputs: int) -> "_Layout":
        spans = {(part.at, part.at + len(part.b)) for part in parts}
        edges = sorted({edge for span in spans for edge in span})
        width = math.gcd(num_outputs, *edges)
        num_chunks = ceil_div(max(len(part.a) for part in parts), CHUNK)
        covered = [(start, stop) for start, stop in pairwise(edges) if any(at <= start < end for at, end in spans)]
        first_chunks = [0] * (num_outputs // width)
        for index, (start, stop) in enumerate(covered):
            for block in range(start // width, stop // width):
                first_chunks[block] = index * num_chunks
        return cls(parts[0].a.shape[1], num_chunks * CHUNK, width, tuple(first_chunks))

    @property
    def num_chunks(self) -> int:
        return max(self.first_chunks) + self.rank // CHUNK


class _Stack:
    """One term's matrices, for each of the adapters in use."""

    def __init__(self, term: str, layout: _Layout, capacity: int) -> None:
        self.layout = layout
        self.names = input_names(term)
        self.a = np.empty((capacity, layout.num_chunks, layout.num_inputs, CHUNK), np.float32)
        self.b = np.empty((capacity, len(layout.first_chunks), layout.rank, layout.block_width), np.float32)

    def write(self, place: int, parts: Sequence[LoraPart]) -> None:
        width = self.layout.block_width
        a = np.zeros((self.layout.num_chunks * CHUNK, self.layout.num_inputs), np.float32)
        self.b[place] = 0
        for part in parts:
            rank = len(part.a)
            blocks = slice(part.at // width, (part.at + len(part.b)) // width)
            self.b[place, blocks, :rank] = part.b.reshape(-1, width, rank).swapaxes(1, 2)
            for first_chunk in set(self.layout.first_chunks[blocks]):
                a[first_chunk * CHUNK :][:rank] = part.a
        self.a[place] = a.reshape(-1, CHUNK, self.layout.num_inputs).swapaxes(1, 2)


class AdapterBank:
    """The slots. The adapters of the latest step are also kept stacked, each at a place, with no gaps between them.

    So while the same adapters keep running, a step copies none of their matrices, and pays for no idle one.
    """

    def __init__(self, num_outputs: dict[str, int], ranks_per_term: int) -> None:
        """`num_outputs` is by the name of each linear that may be adapted."""
        self._num_outputs = num_outputs
        self._ranks_per_term = ranks_per_term
        self.clear()

    def clear(self) -> None:
        self._slots: dict[int, Adapter] = {}
        self._stacked: list[Adapter] = []  # by place
        self._capacity = 0
        self._stacks: dict[str, _Stack] = {}  # by term
        self._last_rows: AdaptedRows | None = None

    def start_step(self, adapters: StepAdapters, counts: Array) -> "AdaptedRows | None":
        """`counts` says how many tokens each sequence has. Returns None if no row would be changed."""
        self._slots.update(adapters.loads)
        slots = np.unique(adapters.slots[adapters.slots != NO_ADAPTER]).tolist()
        if not slots:
            return None
        self._stack(list(dict.fromkeys(self._slots[slot] for slot in slots)))
        places = np.full(len(counts), NO_ADAPTER, np.int32)
        for slot in slots:
            places[adapters.slots == slot] = self._stacked.index(self._slots[slot])
        if not self._stacks:
            return None
        places = places.repeat(counts)
        # While the same sequences decode, every step has the same inputs.
        if self._last_rows is None or not np.array_equal(places, self._last_rows.places):
            self._last_rows = AdaptedRows(self._stacks, places)
        return self._last_rows

    def _stack(self, adapters: list[Adapter]) -> None:
        """Those that can stay at their places do."""
        if set(adapters) == set(self._stacked):
            return
        self._last_rows = None
        terms = {adapter: self._terms(adapter) for adapter in adapters}
        layouts = self._layouts(terms.values())
        old = self._stacked[: len(adapters)]
        self._stacked = []  # in case memory runs out
        if len(adapters) > self._capacity or layouts != {term: stack.layout for term, stack in self._stacks.items()}:
            old = []
            self._stacks = {}
            self._capacity = 2 * len(adapters)  # a place takes no memory until it is written
            self._stacks = {term: _Stack(term, layout, self._capacity) for term, layout in layouts.items()}
        newcomers = [adapter for adapter in adapters if adapter not in old]
        stacked = []
        for place in range(len(adapters)):
            if place < len(old) and old[place] in terms:
                stacked.append(old[place])
                continue
            stacked.append(newcomers.pop())
            for term, stack in self._stacks.items():
                stack.write(place, terms[stacked[-1]].get(term, ()))
        self._stacked = stacked

    def _terms(self, adapter: Adapter) -> dict[str, list[LoraPart]]:
        terms: dict[str, list[LoraPart]] = {}
        for linear, parts in adapter.linears.items():
            for at, a, b in parts:
                for first in range(0, len(a), self._ranks_per_term):
                    ranks = slice(first, first + self._ranks_per_term)
                    terms.setdefault(term_name(linear, first), []).append(LoraPart(at, a[ranks], b[:, ranks]))
        return terms

    def _layouts(self, adapters: Iterable[dict[str, list[LoraPart]]]) -> dict[str, _Layout]:
        parts: dict[str, list[LoraPart]] = {}
        for terms in adapters:
            for term, own_parts in terms.items():
                parts.setdefault(term, []).extend(own_parts)
        return {term: _Layout.of(each, self._num_outputs[term.rpartition(".")[0]]) for term, each in parts.items()}


def _tile_height(counts: Array) -> int:
    """Tall tiles waste work on adapters that have few rows. Short ones need copies of the others' matrices."""
    tallest = int(counts.max())

    def cost(height: int) -> int:
        num_tiles = int((-(-counts // height)).sum())
        return num_tiles * (height + _READ_ROWS + (_COPY_ROWS if height < tallest else 0))

    return min([tallest, *(height for height in _TILE_HEIGHTS if height < tallest)], key=cost)


class AdaptedRows:
    """The inputs that apply each row's adapter. They are valid until the bank stacks other adapters."""

    def __init__(self, stacks: dict[str, _Stack], places: Array) -> None:
        """`places` has each row's place in the stacks, or NO_ADAPTER. At least one row has a place."""
        self._stacks = stacks
        self.places = places
        rows = np.flatnonzero(places != NO_ADAPTER)
        rows = rows[np.argsort(places[rows], kind="stable")]
        used_places, counts = np.unique(places[rows], return_counts=True)
        height = _tile_height(counts)
        num_tiles = -(-counts // height)
        self._rows = rows.astype(np.int64)[:, None]

        tile_places = used_places.repeat(num_tiles)
        is_run = (np.diff(tile_places) == 1).all()  # then a view will do
        self._tile_places = slice(tile_places[0], tile_places[-1] + 1) if is_run else tile_places

        ends = np.cumsum(counts)
        tile_starts = (ends - counts).repeat(num_tiles) + height * ramps(num_tiles)
        cells = np.minimum(tile_starts[:, None] + np.arange(height), ends.repeat(num_tiles)[:, None] - 1)
        self._tile_rows = rows[cells].astype(np.int32)[:, None]
        self._tile_of_row = (np.cumsum(num_tiles) - num_tiles).repeat(counts) + ramps(counts) // height
        self._cell_of_row = ramps(counts) % height
        self._indices: dict[_Layout, tuple[Array, ...]] = {}
        self._inputs: dict[tuple[str, ...], dict[str, Array]] = {}  # by the graph's terms

    def select(self, rows: Array) -> "AdaptedRows | None":
        """For a stage that runs on only these rows."""
        places = self.places[rows]
        if np.array_equal(places, self.places):
            return self
        return AdaptedRows(self._stacks, places) if (places != NO_ADAPTER).any() else None

    def inputs(self, terms: tuple[str, ...]) -> dict[str, Array]:
        """For a graph that has these terms."""
        if terms in self._inputs:
            return self._inputs[terms]
        inputs: dict[str, Array] = {}
        for term in terms:
            if stack := self._stacks.get(term):
                matrices = stack.a[self._tile_places], stack.b[self._tile_places]
                inputs.update(zip(stack.names, matrices + self._indices_for(stack.layout), strict=True))
        if inputs:
            inputs[IS_ADAPTED] = np.array(True)
        if isinstance(self._tile_places, slice):  # copies of the matrices are too large to keep
            self._inputs[terms] = inputs
        return inputs

    def _indices_for(self, layout: _Layout) -> tuple[Array, ...]:
        """The last five of `TermInputs`."""
        if layout not in self._indices:
            num_tiles, _, height = self._tile_rows.shape
            num_blocks = len(layout.first_chunks)
            tile, block, cell, chunk = np.ogrid[:num_tiles, :num_blocks, :height, : layout.rank // CHUNK]
            chunks = tile * layout.num_chunks + np.array(layout.first_chunks)[block] + chunk
            block_chunks = (chunks * height + cell).astype(np.int32)
            blocks = self._tile_of_row[:, None] * num_blocks + np.arange(num_blocks)
            row_blocks = (blocks * height + self._cell_of_row[:, None]).astype(np.int32)
            ranks_shape = np.array([num_tiles, num_blocks, height, layout.rank], np.int64)
            self._indices[layout] = (self._tile_rows, block_chunks, ranks_shape, row_blocks, self._rows)
        return self._indices[layout]
