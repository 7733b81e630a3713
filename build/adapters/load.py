"""Reads an adapter for requests to use: its matrices, placed on our fused linears."""

import hashlib
import os
from collections.abc import Mapping, Sequence

import numpy as np

from logitrt.build.adapters.placement import place_low_ranks
from logitrt.build.adapters.stored import StoredAdapter, naming_adapter
from logitrt.build.engine.manifest import Manifest
from logitrt.build.weights.hub import locate_adapter
from logitrt.plugins.lora.adapter import Adapter, LoraPart


def read_adapter(manifest: Manifest, path: str | os.PathLike[str], *, max_rank: int) -> Adapter:
    """`path` is a folder or a hub name. The result holds copies, so the files may change afterwards.

    Raises `ValueError` for an adapter that does not fit the model, or that only merging can honour.
    """
    folder = locate_adapter(path)
    with naming_adapter(folder):
        stored = StoredAdapter(folder)
        placed = place_low_ranks(manifest.spec, manifest.checkpoint_config, stored.low_ranks)
        _check_is_low_rank(stored)
        adaptable = manifest.spec.adaptable_linears
        linears: dict[str, list[LoraPart]] = {}
        for name, low_ranks in placed.items():
            linear = name.removesuffix(".weight")
            for at, low_rank in low_ranks:
                if linear in adaptable and low_rank.rank > max_rank:
                    raise ValueError(
                        f"it has rank {low_rank.rank} for {low_rank.target}, but max_lora_rank is {max_rank}"
                    )
                # Training on text alone leaves the adapters of a vision tower at zero.
                if not low_rank.a.any() or not low_rank.b.any():
                    continue
                if linear not in adaptable:
                    raise _needs_merging(f"its change to {low_rank.target}")
                part = LoraPart(at, np.ascontiguousarray(low_rank.a), np.ascontiguousarray(low_rank.b))
                linears.setdefault(linear, []).append(part)
    return Adapter(_digest(linears), linears)


def _check_is_low_rank(stored: StoredAdapter) -> None:
    config = stored.config
    settings = {
        "use_dora": config.use_dora,
        "lora_bias": config.lora_bias,
        "modules_to_save": config.modules_to_save,
        "trainable_token_indices": stored.token_rows,
    }
    for key, is_set in settings.items():
        if is_set:
            raise _needs_merging(f"its {key}")
    if stored.base_weights:
        raise _needs_merging(f"its own copy of {min(stored.base_weights)}")


def _needs_merging(feature: str) -> ValueError:
    return ValueError(
        f"{feature} cannot be applied per request. Merging honours it: give the adapter as the model, "
        "to LLM or to build-engine"
    )


def _digest(linears: Mapping[str, Sequence[LoraPart]]) -> str:
    hasher = hashlib.sha256()
    for linear, parts in linears.items():
        for at, a, b in parts:
            hasher.update(repr((linear, at, a.shape, b.shape)).encode())
            hasher.update(a.data)
            hasher.update(b.data)
    return hasher.hexdigest()
