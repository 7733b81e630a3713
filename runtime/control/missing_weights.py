"""Which weights are still to be written, after a sleep that dropped them."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from logitrt.utils.arrays import Array

if TYPE_CHECKING:
    from logitrt.build.weights.update import Update

_MAX_NAMED = 3


class MissingWeights:
    """Counts rows, since an update may bring only one of the checkpoint's tensors that make up one of our weights."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], names_of: Callable[[str, Array], list[str]]) -> None:
        """`names_of` takes one of our weights and a mask of its rows, and gives the checkpoint's names for those."""
        self._shapes = shapes
        self._names_of = names_of
        self._is_missing: dict[str, Array] = {}  # for each row of each weight that lacks any

    def __bool__(self) -> bool:
        return bool(self._is_missing)

    def drop_all(self) -> None:
        self._is_missing = {name: np.ones(shape[0], bool) for name, shape in self._shapes.items()}

    def note_written(self, update: "Update") -> None:
        for name in self._is_missing.keys() & update.keys():
            for piece in update[name]:
                self._is_missing[name][piece.at : piece.at + len(piece.rows)] = False
            if not self._is_missing[name].any():
                del self._is_missing[name]

    def describe(self) -> str:
        names = list(
            dict.fromkeys(each for name, rows in self._is_missing.items() for each in self._names_of(name, rows))
        )
        rest = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
        return ", ".join(names[:_MAX_NAMED]) + rest
