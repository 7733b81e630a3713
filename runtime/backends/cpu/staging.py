"""Keeps partial updates on disk until, together, they hold every weight."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

from logitrt.build.engine.manifest import WEIGHTS
from logitrt.build.model.kinds import Shapes
from logitrt.build.weights.safetensors_io import encode_tensors, read_tensors
from logitrt.build.weights.tensors import Piece, read_pieces
from logitrt.build.weights.update import Update


def temporary_weight_file(files: ExitStack) -> Path:
    """A path to write to, which is deleted when `files` closes."""
    folder = mkdtemp(prefix="logitrt-weights-")  # a forked child would delete a TemporaryDirectory on exit
    files.callback(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder) / WEIGHTS


class StagedUpdates:
    """Each update gets a file of its own, so many small ones cost no more than one large one."""

    def __init__(self) -> None:
        self._pieces: Update = {}
        self._files = ExitStack()

    def followed_by(self, update: Update) -> Update:
        """One update with the effect of those kept and then `update`."""
        combined = dict(self._pieces)
        for name, new_pieces in update.items():
            pieces = combined.get(name, [])
            for new in new_pieces:
                pieces = [rest for old in pieces for rest in _outside(old, new)]
            combined[name] = sorted([*pieces, *new_pieces], key=lambda piece: piece.at)
        return combined

    def keep(self, update: Update, shapes: Shapes) -> None:
        """Copies `update`, whose sources are only borrowed. If that fails, nothing has changed."""
        layout = {}
        contents = {}
        for name, pieces in update.items():
            for piece in pieces:
                layout[f"{name}@{piece.at}"] = (piece.dtype, (len(piece.rows), *shapes[name][1:]))
                contents[f"{name}@{piece.at}"] = (rows for _, rows in read_pieces([piece]))
        with ExitStack() as files:
            path = temporary_weight_file(files)
            with path.open("wb") as file:
                file.writelines(encode_tensors(layout, contents))
            copies = read_tensors(path)
            self._files.push(files.pop_all())
        self._pieces = self.followed_by(
            {
                name: [Piece(piece.at, copies[f"{name}@{piece.at}"], range(len(piece.rows))) for piece in pieces]
                for name, pieces in update.items()
            }
        )

    def clear(self) -> None:
        self._pieces = {}
        self._files.close()


def _outside(old: Piece, new: Piece) -> Iterator[Piece]:
    """What `new` leaves of `old`: the rows before it, and those after."""
    if before := old.rows[: max(0, new.at - old.at)]:
        yield replace(old, rows=before)
    num_skipped = max(0, new.at + len(new.rows) - old.at)
    if after := old.rows[num_skipped:]:
        yield replace(old, at=old.at + num_skipped, rows=after)
