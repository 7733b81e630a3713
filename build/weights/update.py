"""New weights for a running model. They are all checked before any is applied."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import TypeAlias

from logitrt.build.adapters.source import open_source
from logitrt.build.engine.folder import EngineFolder
from logitrt.build.engine.manifest import Manifest, is_engine_folder
from logitrt.build.model.layer_spec import LayerSpec
from logitrt.build.model.spec import ModelSpec
from logitrt.build.model.stages import weight_dtype
from logitrt.build.model.vision_spec import VisionSpec
from logitrt.build.weights.arrays.spool import take_arrays
from logitrt.build.weights.mapping import WeightMapping
from logitrt.build.weights.safetensors_io import StoredTensor, encode_tensors
from logitrt.build.weights.tensors import Piece, check_finite, common_dtype, read_pieces
from logitrt.utils.arrays import DTYPES, Array

Update: TypeAlias = Mapping[str, list[Piece]]  # by our weights' names; rows that no piece covers stay as they are
_Spec: TypeAlias = ModelSpec | VisionSpec | LayerSpec


def full_update(weights: Mapping[str, StoredTensor]) -> Update:
    """An update that writes every row of an engine's weights."""
    return {name: [Piece(at=0, source=tensor, rows=range(tensor.shape[0]))] for name, tensor in weights.items()}


def read_update(manifest: Manifest, source: object, dtype: str = "float32") -> Update:
    """`source` is a folder that gives every weight, or any of them as a mapping or as (name, array) pairs.

    The names are Hugging Face's. `dtype` is what the engine computes in, and every value must be finite in it.
    """
    if isinstance(source, str | os.PathLike):
        spec, update = _read_folder(source)
    else:
        mapping = WeightMapping(manifest.spec, manifest.checkpoint_config, take_arrays(source), allow_missing=True)
        spec = mapping.spec
        update = {name: pieces for name, pieces in mapping.pieces.items() if pieces}
    _check_same_model(spec, manifest.spec)
    for name, pieces in update.items():
        for tensor in {id(piece.source): piece.source for piece in pieces}.values():
            if tensor.dtype in DTYPES.values():
                check_finite(tensor, weight_dtype(name, dtype))
    return update


def _read_folder(path: str | os.PathLike[str]) -> tuple[ModelSpec, Update]:
    folder = Path(path).expanduser().absolute()
    if not folder.is_dir():
        raise ValueError(f"{path} is not a folder")
    if is_engine_folder(folder):
        engine = EngineFolder(folder)
        return engine.spec, full_update(engine.weights)
    checkpoint = open_source(folder).read()
    return checkpoint.spec, checkpoint.pieces


def _check_same_model(new: _Spec, running: _Spec, part: str = "") -> None:
    for field in fields(running):
        new_value = getattr(new, field.name)
        old_value = getattr(running, field.name)
        if isinstance(new_value, VisionSpec) and isinstance(old_value, VisionSpec):
            _check_same_model(new_value, old_value, "the vision tower's ")
        elif field.name == "layer_specs" and isinstance(new, ModelSpec) and isinstance(running, ModelSpec):
            for index, layers in enumerate(zip(new.layers, running.layers, strict=True)):
                _check_same_model(*layers, f"layer {index}'s ")
        elif new_value != old_value:
            raise ValueError(
                f"the new weights are for another model: {part}{field.name} is {new_value!r:.80}, not {old_value!r:.80}"
            )


def checkpoint_names(manifest: Manifest, name: str, rows: Array) -> list[str]:
    """The names under which an update gives some rows of our weight `name`. `rows` is a mask."""
    mapping = WeightMapping(manifest.spec, manifest.checkpoint_config, {}, allow_missing=True)
    hf_names = []
    at = 0
    for hf_name, num_rows in mapping.hf_names(name):
        if rows[at : at + num_rows].any():
            hf_names.append(hf_name)
        at += num_rows
    return list(dict.fromkeys(hf_names))


def is_partial(update: Update, weights: Mapping[str, StoredTensor]) -> bool:
    return any(_keeps_old_rows(tensor, update.get(name, [])) for name, tensor in weights.items())


def _keeps_old_rows(tensor: StoredTensor, pieces: list[Piece]) -> bool:
    return sum(len(piece.rows) for piece in pieces) < tensor.shape[0]


def write_updated(weights: Mapping[str, StoredTensor], update: Update, path: Path) -> None:
    """Writes a copy of the file that holds `weights`, with `update` applied."""
    layout = {}
    contents = {}
    for name, tensor in weights.items():
        pieces = update.get(name, [])
        dtypes = [piece.dtype for piece in pieces]
        if _keeps_old_rows(tensor, pieces):
            dtypes.append(tensor.dtype)
        layout[name] = (common_dtype(dtypes), tensor.shape)
        contents[name] = _updated_rows(tensor, pieces)
    with path.open("wb") as file:
        file.writelines(encode_tensors(layout, contents))


def _updated_rows(tensor: StoredTensor, pieces: list[Piece]) -> Iterator[Array]:
    """The pieces' rows, with the tensor's old rows in the gaps."""
    at = 0
    for piece, new_rows in read_pieces(pieces):
        if at < piece.at:
            yield tensor.map()[at : piece.at]
        yield new_rows
        at = piece.at + len(new_rows)
    if at < tensor.shape[0]:
        yield tensor.map()[at:]
