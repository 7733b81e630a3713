"""A Hugging Face checkpoint, checked and seen under our own weight names."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from logitrt.build.config import read_json
from logitrt.build.families import describe, find_family
from logitrt.build.hub import shard_names
from logitrt.build.manifest import MANIFEST
from logitrt.build.tensor_file import StoredTensor, in_pieces, read_tensors
from logitrt.plugins.arrays import DTYPES, Array

logger = logging.getLogger("logitrt")
_OLD_BUFFERS = ("attn.bias", "attention.bias", "masked_bias", "inv_freq")


def weight_files(folder: Path) -> list[Path]:
    if not (folder / "config.json").is_file():
        raise ValueError(f"{folder} has neither config.json (a checkpoint) nor {MANIFEST} (an engine folder)")
    paths = [folder / name for name in shard_names(folder)]
    for path in paths:
        if not path.is_file():
            raise ValueError(
                f"the weight file {path} is missing. Only safetensors are read: to convert pytorch_model.bin, "
                "load the model in transformers and call save_pretrained"
            )
    return paths


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        paths = weight_files(folder)
        self.config = read_json(folder / "config.json")
        generation = folder / "generation_config.json"
        self.generation_config = read_json(generation) if generation.exists() else {}
        self.spec = describe(self.config)
        self._names = find_family(self.config).names
        stored = {name: tensor for path in paths for name, tensor in read_tensors(path).items()}
        self._stored = {name.removeprefix(self._names.prefix): tensor for name, tensor in stored.items()}
        self._head = next((n for n in self._names.heads if f"{n}.weight" in self._stored), self._names.heads[0])
        if self.spec.tied_head:
            self._settle_tie()
        shapes = self.spec.weight_shapes()
        self._parts = {name: self._find(name, shape) for name, shape in shapes.items()}
        self.layout = {name: (self._dtype(name), shape) for name, shape in shapes.items()}
        self.nbytes = sum(dtype.itemsize * math.prod(shape) for dtype, shape in self.layout.values())
        used = {part.name for parts in self._parts.values() for part in parts} | {f"{self._head}.weight"}
        if unused := sorted(name for name in stored if name not in used and not name.endswith(_OLD_BUFFERS)):
            logger.warning(
                "the config has no use for %d of the checkpoint's tensors, such as %s", len(unused), unused[0]
            )

    def _settle_tie(self) -> None:
        """Like transformers: one stored matrix serves both ends, and two that differ are both used."""
        if (head := self._stored.get(f"{self._head}.weight")) is None:
            return
        embedding = self._stored.setdefault(f"{self._names.modules['embedding']}.weight", head)
        pairs = zip(in_pieces(head.map()), in_pieces(embedding.map()), strict=True)
        if head.shape != embedding.shape or not all(np.array_equal(*pair) for pair in pairs):
            self.spec = replace(self.spec, tied_head=False)

    def _is_transposed(self, name: str) -> bool:
        return self._names.transposed and name.startswith("layers.")

    def _find(self, name: str, shape: tuple[int, ...]) -> list[StoredTensor]:
        *layer, module, kind = name.split(".")
        theirs = self._head if module == "head" else self._names.modules[module]
        prefix = self._names.layer.format(layer[1]) if layer else ""
        parts = []
        for part in [theirs] if isinstance(theirs, str) else theirs:
            if (key := f"{prefix}{part}.{kind}") not in self._stored:
                raise ValueError(f"the checkpoint lacks the tensor {key}, which its config calls for")
            parts.append(self._stored[key])
        shapes = [part.shape[::-1] if self._is_transposed(name) else part.shape for part in parts]
        if any(not s or s[1:] != shape[1:] for s in shapes) or sum(s[0] for s in shapes) != shape[0]:
            found = " + ".join(f"{part.name} {list(part.shape)}" for part in parts)
            raise ValueError(f"the checkpoint has {found}, but its config calls for {list(shape)}")
        return parts

    def _dtype(self, name: str) -> np.dtype[Any]:
        dtypes = {part.dtype for part in self._parts[name]}
        return dtypes.pop() if len(dtypes) == 1 else DTYPES["float32"]

    def rows_of(self, name: str) -> Iterator[Array]:
        """One of our tensors, as views of runs of its rows."""
        for part in self._parts[name]:
            array = part.map().T if self._is_transposed(name) else part.map()
            if self._names.qkv_by_head and ".qkv." in name:
                by_head = array.reshape(self.spec.num_heads, 3, self.spec.head_dim, *array.shape[1:])
                yield from (by_head[head, which] for which in range(3) for head in range(self.spec.num_heads))
            else:
                yield array

    def stop_settings(self) -> tuple[list[int], list[str]]:
        """The ids and the strings at which transformers' `generate` would stop."""
        ids = self.generation_config.get("eos_token_id")
        ids = _as_list(self.config.get("eos_token_id") if ids is None else ids)
        strings = _as_list(self.generation_config.get("stop_strings"))
        if not all(isinstance(i, int) for i in ids) or not all(isinstance(s, str) and s for s in strings):
            raise ValueError(f"the config's eos_token_id ({ids}) must be ids, and its stop_strings ({strings}) text")
        return ids, strings


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
