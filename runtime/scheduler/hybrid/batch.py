"""Adds to a step's batch the slots of its recurrent states and of its sliding-window layers."""

from dataclasses import replace

import numpy as np

from logitrt.plugins.batch import SLOT, Batch, StepStates, WindowSlots
from logitrt.runtime.kv_cache.hybrid import HybridCache, HybridChunk
from logitrt.runtime.kv_cache.windows import NO_SLOT, WindowCache
from logitrt.runtime.scheduler.hybrid.decodes import DecodeCarries
from logitrt.runtime.scheduler.step import InFlightStep
from logitrt.utils.arrays import Array


def add_hybrid_slots(step: InFlightStep, decode_indices: Array, carries: DecodeCarries, hybrid: HybridCache) -> None:
    """Call it before the step's pins are released. `decode_indices` has the `req_index` of each decode."""
    chunks = [chunk.hybrid for chunk in step.chunks if chunk.hybrid]
    for part in step.score_parts:
        chunks += part.hybrid_chunks
    states = None
    if hybrid.states:
        states = _step_states(step.batch, *carries.sources_and_targets(decode_indices), chunks)
    window = None
    if hybrid.windows:
        window = _window_slots(step.batch, len(decode_indices), chunks, hybrid.windows)
    step.batch = replace(step.batch, states=states, window=window)


def _step_states(batch: Batch, sources: Array, targets: Array, chunks: list[HybridChunk]) -> StepStates:
    """`sources` and `targets` are those of the decodes."""
    snapshots = []
    if chunks:
        for chunk, first_token in zip(chunks, batch.first_tokens[len(sources) :].tolist(), strict=True):
            snapshots += [(first_token + index, slot) for index, slot in chunk.snapshots]
        sources = np.concatenate([sources, [chunk.source for chunk in chunks]], dtype=np.int32)
        targets = np.concatenate([targets, [chunk.target for chunk in chunks]], dtype=np.int32)
    return StepStates(sources, targets, np.array(snapshots, np.int32).reshape(-1, 2))


def _window_slots(batch: Batch, num_decodes: int, chunks: list[HybridChunk], windows: WindowCache) -> WindowSlots:
    """Every cell that a token sees is of a pinned slot, so the cells of tokens that are not resident can be left."""
    decode_slots = windows.slots_of(batch.tokens[:num_decodes, SLOT])
    slots = np.concatenate([decode_slots, *(chunk.window_slots for chunk in chunks)])
    edits = batch.table_edits.copy()
    edits[:, 1] = windows.slots_of(edits[:, 1])
    return WindowSlots(slots, edits[edits[:, 1] != NO_SLOT])
