"""Which rows of which of a checkpoint's modules make up one of our weights, where that is not plain stacking."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

from logitrt.build.model.spec import ModelSpec


class Part(NamedTuple):
    """Some rows of one of the checkpoint's modules. A weight's parts lie one below another."""

    module: str
    num_rows: int  # that the module has
    runs: tuple[range, ...]  # the rows that we take, in our order
    is_in_layer: bool = True  # otherwise one module serves all the layers

    @property
    def num_taken(self) -> int:
        return sum(map(len, self.runs))


Layout = Callable[[ModelSpec, int], list[Part]]  # for the layer of this index


def whole(module: str, num_rows: int) -> Part:
    return Part(module, num_rows, (range(num_rows),))


def sections(module: str, repeats: int, sizes: Sequence[int], wanted: Sequence[int]) -> Part:
    """The module is `repeats` blocks, such as heads, and each is cut into sections of `sizes` rows.

    Takes the first wanted section of every block, then the second of every block, and so on.
    """
    *starts, block_size = accumulate(sizes, initial=0)
    num_rows = repeats * block_size
    runs = [
        range(start, start + sizes[section])
        for section in wanted
        for start in range(starts[section], num_rows, block_size)
    ]
    return Part(module, num_rows, tuple(runs))


def evens_then_odds(rows: range) -> tuple[range, range]:
    return rows[::2], rows[1::2]


def qkv_by_head(module: str) -> Layout:
    """For each key/value head, the module has its queries, its K and its V."""

    def layout(spec: ModelSpec, index: int) -> list[Part]:
        attention = spec.layer(index).attention
        assert attention
        sizes = (attention.group * attention.head_dim, attention.head_dim, attention.head_dim)
        return [sections(module, attention.kv_heads, sizes, wanted=(0, 1, 2))]

    return layout
