"""Merges an adapter into its base model's weights.

A changed weight is computed when it is read, and stays in float32: rounding it to bf16 would lose much of the change.
"""

import copy
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from logitrt.build.adapters.placement import Placed, place_low_ranks, place_tensors, stand_in
from logitrt.build.adapters.stored import StoredAdapter, TokenRows, naming_adapter
from logitrt.build.families import has_text_config, weight_names
from logitrt.build.weights.checkpoint import Checkpoint
from logitrt.build.weights.tensors import ArrayTensor, ConvertedTensor, Piece, check_finite, read_pieces
from logitrt.utils.arrays import DTYPES, Array
from logitrt.utils.files import read_json

_EMBEDDING = "embedding.weight"
_HEAD = "head.weight"


@dataclass
class _Changes:
    """What an adapter does to one of our weights, in the order that it happens."""

    replaced: list[Piece] = field(default_factory=list)
    token_rows: TokenRows | None = None
    low_ranks: list[Placed] = field(default_factory=list)
    added: list[tuple[int, Array]] = field(default_factory=list)  # values for a bias, each from a first row on
    divisors: list[Piece] = field(default_factory=list)  # of a linear's inputs

    @property
    def only_replaces(self) -> bool:
        return self.token_rows is None and not (self.low_ranks or self.added or self.divisors)


class MergedCheckpoint(Checkpoint):
    """A quantised base is dequantised, since its layout cannot hold the sums."""

    def __init__(self, base: Path, adapter: Path) -> None:
        with naming_adapter(adapter):
            self._adapter = StoredAdapter(adapter)
        super().__init__(base, dequantise=True)
        if (adapter / "generation_config.json").exists():
            self.generation_config = read_json(adapter / "generation_config.json")
        self.config.pop("quantization_config", None)
        with naming_adapter(adapter):
            self._check_copies_are_stored()
            self._resize_vocabulary()
            self._merge(self._find_changes())

    def _check_copies_are_stored(self) -> None:
        """As in PEFT, an entry of `modules_to_save` may name nothing in this model."""
        in_base = [piece.source.name for pieces in self.pieces.values() for piece in pieces]
        stored = [*self._adapter.trained_copies, *self._adapter.base_weights]
        for module in self._adapter.config.modules_to_save:
            if any(f"{module}." in name for name in in_base) and not any(f"{module}." in name for name in stored):
                raise ValueError(f"its modules_to_save has {module}, but it lacks that module's tensors")

    def _resize_vocabulary(self) -> None:
        """Training may have added tokens. PEFT then saves the embedding and the lm_head whole."""
        names = weight_names(self.config)
        endings = tuple(f".{module}.weight" for module in (names.modules["embedding"], *names.lm_heads))
        for name, tensor in (self._adapter.base_weights | self._adapter.trained_copies).items():
            if f".{name}".endswith(endings) and tensor.shape and tensor.shape[0] != self.spec.vocab_size:
                self.spec = replace(self.spec, vocab_size=tensor.shape[0])
                self.config = _with_vocab_size(self.config, tensor.shape[0])
                return

    def _find_changes(self) -> dict[str, _Changes]:
        adapter = self._adapter
        changes: dict[str, _Changes] = defaultdict(_Changes)
        for name, pieces in place_tensors(self.spec, self.config, adapter.base_weights).items():
            is_shared = self.spec.tied_head and name in (_EMBEDDING, _HEAD)
            for changed in (_EMBEDDING, _HEAD) if is_shared else (name,):
                changes[changed].replaced = pieces
        for target, token_rows in adapter.token_rows.items():
            changes[self._place_token_rows(target, token_rows)].token_rows = token_rows
        if self.spec.tied_head and changes[_HEAD].token_rows is None:
            changes[_HEAD].token_rows = changes[_EMBEDDING].token_rows
        for name, pieces in place_tensors(self.spec, self.config, adapter.trained_copies).items():
            copied = {piece.at for piece in pieces}
            changes[name].replaced = [piece for piece in changes[name].replaced if piece.at not in copied] + pieces
        if self.spec.tied_head and adapter.config.ensure_weight_tying and changes[_EMBEDDING].replaced:
            changes[_HEAD].replaced = changes[_EMBEDDING].replaced
        for name, low_ranks in place_low_ranks(self.spec, self.config, adapter.low_ranks).items():
            changes[name].low_ranks = low_ranks
            for at, low_rank in low_ranks:
                if low_rank.bias is not None:
                    changes[name.removesuffix("weight") + "bias"].added.append((at, low_rank.bias))
        if self.spec.scaled_activation:  # AWQ's divisors have no place in a float model
            for layer in range(self.spec.num_layers):
                changes[f"layers.{layer}.down.weight"].divisors = self.pieces[f"layers.{layer}.activation.divisor"]
        return changes

    def _place_token_rows(self, target: str, token_rows: TokenRows) -> str:
        shape = (self.spec.vocab_size, token_rows.rows.shape[1])
        names = list(place_tensors(self.spec, self.config, {target: stand_in(target, shape)}))
        if names not in ([_EMBEDDING], [_HEAD]):
            raise ValueError(f"trainable_token_indices is not supported for {target}")
        if not all(0 <= index < self.spec.vocab_size for index in token_rows.indices):
            raise ValueError(f"trainable_token_indices goes outside the vocabulary of {self.spec.vocab_size:,}")
        return names[0]

    def _merge(self, changes: dict[str, _Changes]) -> None:
        """`changes` gives an empty entry for a weight that stays as it is."""
        base = {_HEAD: self.pieces[_EMBEDDING]} | self.pieces
        embedding = changes[_EMBEDDING]
        head = changes[_HEAD]
        stays_tied = (
            self.spec.tied_head
            and embedding.replaced == head.replaced
            and embedding.token_rows is head.token_rows
            and not (embedding.low_ranks or head.low_ranks)
        )
        self.spec = replace(self.spec, tied_head=stays_tied, scaled_activation=False)
        self.pieces = {
            name: _merged_pieces(name, shape, base[name], changes[name])
            for name, shape in self.spec.weight_shapes.items()
        }


def _with_vocab_size(config: dict[str, Any], vocab_size: int) -> dict[str, Any]:
    config = copy.deepcopy(config)
    decoder = config.get("text_config") if has_text_config(config) else None
    (decoder or config)["vocab_size"] = vocab_size
    return config


def _merged_pieces(name: str, shape: tuple[int, ...], base: list[Piece], changes: _Changes) -> list[Piece]:
    if _num_rows(changes.replaced) == shape[0]:
        base = sorted(changes.replaced, key=lambda piece: piece.at)
        changes = replace(changes, replaced=[])
    if _num_rows(base) != shape[0]:
        missing = "lm_head" if name == _HEAD else "embedding"
        raise ValueError(f"it resizes the vocabulary to {shape[0]:,}, but does not hold the {missing}")
    if changes.only_replaces and not changes.replaced:
        return base
    merged = ConvertedTensor(name, shape, DTYPES["float32"], partial(_compute, name, shape, base, changes))
    return [Piece(at=0, source=merged, rows=range(shape[0]))]


def _num_rows(pieces: list[Piece]) -> int:
    return sum(len(piece.rows) for piece in pieces)


def _compute(name: str, shape: tuple[int, ...], base: list[Piece], changes: _Changes) -> Array:
    weight = np.empty(shape, np.float32)
    for piece, rows in read_pieces(base + changes.replaced):
        weight[piece.at : piece.at + len(rows)] = rows
    if changes.token_rows is not None:
        weight[changes.token_rows.indices] = changes.token_rows.rows
    with np.errstate(all="ignore"):  # the result is checked
        for at, low_rank in changes.low_ranks:
            matrix = weight[at : at + len(low_rank.b)]
            matrix += low_rank.b @ low_rank.a
            if low_rank.magnitude is not None:
                by_output = matrix.T if low_rank.is_embedding else matrix
                lengths = np.sqrt(np.einsum("oi,oi->o", by_output, by_output, dtype=np.float64))
                by_output *= (low_rank.magnitude / lengths)[:, None]
        for at, values in changes.added:
            weight[at : at + len(values)] += values
        for _, divisors in read_pieces(changes.divisors):
            weight /= divisors.astype(np.float32)
    check_finite(ArrayTensor(f"{name}, with the adapter merged,", weight))
    return weight
