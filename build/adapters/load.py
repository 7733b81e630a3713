"""Reads an adapter for requests to use: its matrices, placed on our fused linears."""

import hashlib
import math
import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from logitrt.build.engine.manifest import Manifest
from logitrt.build.families import weight_names
from logitrt.build.weights.mapping import WeightMapping
from logitrt.build.weights.safetensors_io import read_tensors
from logitrt.build.weights.tensors import ConvertedTensor
from logitrt.plugins.lora.adapter import Adapter, LoraPart
from logitrt.utils.files import read_json


def read_adapter(manifest: Manifest, path: str | os.PathLike[str], *, max_rank: int) -> Adapter:
    """Raises `ValueError` for an adapter that does not fit the model, or that only merging can honour."""
    folder = Path(path)
    if not (folder / "adapter_config.json").is_file():
        raise ValueError(f"{folder} has no adapter_config.json")
    config = read_json(folder / "adapter_config.json")
    tensors = read_tensors(folder / "adapter_model.safetensors")
    transposed = weight_names(manifest.config).transposed
    pairs = {}
    for name, tensor in tensors.items():
        match = re.fullmatch(r"base_model\.model\.(.+)\.lora_([AB])\.weight", name)
        if not match:
            raise ValueError(f"{name} cannot be applied per request; merging the adapter honours it")
        if match[2] == "A":
            a = np.array(tensor.map(), np.float32)
            if len(a) > max_rank:
                raise ValueError(f"{name} has rank {len(a)}, but max_lora_rank is {max_rank}")
            b = tensors[name.replace("lora_A", "lora_B")].map().astype(np.float32)
            scale = config["lora_alpha"] / (math.sqrt(len(a)) if config.get("use_rslora") else len(a))
            pairs[f"{match[1]}.weight"] = (a, b * np.float32(scale))
    stand_ins = {}
    for name, (a, b) in pairs.items():
        shape = (len(b), a.shape[1])
        stand_ins[name] = ConvertedTensor(name, shape[::-1] if transposed else shape, a.dtype, b.copy)
    spec = replace(manifest.spec, four_bit_group=0)
    linears: dict[str, list[LoraPart]] = {}
    digest = hashlib.sha256()
    for name, pieces in WeightMapping(spec, manifest.config, stand_ins, allow_missing=True).pieces.items():
        for source in dict.fromkeys(piece.source.name for piece in pieces):
            own = [piece for piece in pieces if piece.source.name == source]
            a, b = pairs[source]
            part = LoraPart(own[0].at, a, b[[row for piece in own for row in piece.rows]])
            linears.setdefault(name.removesuffix(".weight"), []).append(part)
            digest.update(f"{name} {part.at}".encode() + part.a.tobytes() + part.b.tobytes())
    return Adapter(digest.hexdigest(), linears)
