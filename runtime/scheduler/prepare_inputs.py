"""Builds a step's inputs: turns what the scheduler chose into the arrays that an executor takes."""

from array import array
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from logitrt.plugins.batch import ID, LAST_SAMPLED, NO_WRITE, POSITION, REQ_INDEX, SLOT, Batch, plain_lookups
from logitrt.plugins.logprobs.records import LM_HEAD_ROW, lm_head_row, lm_head_row_bytes
from logitrt.runtime.backends.base import LmHeadBatch
from logitrt.runtime.scheduler.adapters.slots import AdapterSlots
from logitrt.runtime.scheduler.images.batch import with_images
from logitrt.runtime.scheduler.images.layout import ImageChunk
from logitrt.runtime.scheduler.request_table import Decodes
from logitrt.runtime.scheduler.scoring.part import ScorePart
from logitrt.runtime.scheduler.sequence import Chunk, Sequence
from logitrt.runtime.scheduler.step import InFlightStep
from logitrt.utils.arrays import Array, Ints, as_array, as_ints, join_ints, ramps

_NO_WRITE = array("i", [NO_WRITE])
_NO_WORDS = np.empty(0, np.int32)


class _Piece(NamedTuple):
    """The inputs of some of a step's sequences. `logits_index` and `selected_at` count from the piece's own start."""

    tokens: Array
    counts: Array
    table_edits: Array
    lookups: Array
    lm_head_rows: Array
    selected_ids: Array = _NO_WORDS


def prepare_step(
    decodes: Decodes | None, chunks: list[Chunk], score_parts: list[ScorePart], max_seq_len: int
) -> InFlightStep:
    pieces = []
    sampled_indices = _NO_WORDS
    if decodes:
        pieces.append(_pack_decodes(decodes))
        sampled_indices = decodes.req_indices
    if chunks:
        pieces.append(_pack_chunks(chunks, max_seq_len))
        starting = [chunk.sequence.req_index for chunk in chunks if chunk.samples]
        sampled_indices = np.concatenate([sampled_indices, np.array(starting, np.int64)])
    for part in score_parts:
        pieces.append(_pack_score_part(part))

    whole = pieces[0] if len(pieces) == 1 else _join(pieces)
    batch = Batch(whole.tokens, whole.counts, whole.table_edits, whole.lookups)
    lm_head = LmHeadBatch(whole.lm_head_rows, whole.selected_ids)
    return InFlightStep(batch, lm_head, sampled_indices, chunks, score_parts)


def _join(pieces: list[_Piece]) -> _Piece:
    num_tokens = 0
    num_selected = 0
    for piece in pieces:
        piece.lm_head_rows["logits_index"] += num_tokens
        piece.lm_head_rows["selected_at"] += num_selected
        num_tokens += len(piece.tokens)
        num_selected += len(piece.selected_ids)
    tokens, counts, table_edits, lookups, lm_head_rows, selected_ids = zip(*pieces, strict=True)
    # Joined as plain words: NumPy would compare the fields of structured arrays pair by pair, which takes far longer.
    lm_head_words = np.concatenate([rows.view(np.int32) for rows in lm_head_rows])
    return _Piece(
        np.concatenate(tokens),
        np.concatenate(counts),
        np.concatenate(table_edits),
        np.concatenate(lookups),
        lm_head_words.view(LM_HEAD_ROW),
        np.concatenate(selected_ids),
    )


def _table_edits(cells: Array, slots: Array) -> Array:
    edits = np.empty((len(cells), 2), np.int32)
    edits[:, 0] = cells
    edits[:, 1] = slots
    return edits


def _pack_decodes(decodes: Decodes) -> _Piece:
    req_indices, positions, slots, first_cells, lm_head_rows = decodes
    count = len(req_indices)
    tokens = np.empty((count, 4), np.int32)
    tokens[:, ID] = LAST_SAMPLED
    tokens[:, REQ_INDEX] = req_indices
    tokens[:, POSITION] = positions
    tokens[:, SLOT] = slots
    lm_head_rows["logits_index"] = np.arange(count)
    lm_head_rows["position"] = positions
    edits = _table_edits(first_cells + positions, slots)
    return _Piece(tokens, np.ones(count, np.int64), edits, plain_lookups(first_cells), lm_head_rows)


@lru_cache(maxsize=4)
def _all_positions(max_seq_len: int) -> Ints:
    """Slicing these is much cheaper than an `np.arange` for each chunk."""
    return as_ints(np.arange(max_seq_len))


def _pack_chunks(chunks: list[Chunk], max_seq_len: int) -> _Piece:
    counts = np.array([chunk.stop - chunk.start for chunk in chunks])
    first_cells = np.array([chunk.sequence.req_index * max_seq_len for chunk in chunks], np.int32)
    all_positions = _all_positions(max_seq_len)
    return _Piece(
        _chunk_tokens(chunks, all_positions),
        counts,
        _chunk_table_edits(chunks, first_cells, all_positions),
        plain_lookups(first_cells),
        _chunk_lm_head_rows(chunks),
    )


def _chunk_tokens(chunks: list[Chunk], all_positions: Ints) -> Array:
    ids = join_ints([chunk.sequence.tokens[chunk.start : chunk.stop] for chunk in chunks])
    slots = []
    for chunk in chunks:
        if chunk.first_new > chunk.start:
            num_recomputed = min(chunk.first_new, chunk.stop) - chunk.start
            slots.append(_NO_WRITE * num_recomputed)
        slots.append(chunk.sequence.cache_handle.slots[chunk.first_new : chunk.stop])
    tokens = np.zeros((len(ids), 4), np.int32)
    tokens[:, ID] = ids
    tokens[:, POSITION] = join_ints([all_positions[chunk.start : chunk.stop] for chunk in chunks])
    tokens[:, SLOT] = join_ints(slots)
    return tokens


def _chunk_table_edits(chunks: list[Chunk], first_cells: Array, all_positions: Ints) -> Array:
    """They cover the cached positions that a chunk skipped too, since it attends to them."""
    counts = [chunk.stop - chunk.first_edit for chunk in chunks]
    positions = join_ints([all_positions[chunk.first_edit : chunk.stop] for chunk in chunks])
    slots = join_ints([chunk.sequence.cache_handle.slots[chunk.first_edit : chunk.stop] for chunk in chunks])
    return _table_edits(first_cells.repeat(counts) + positions, slots)


def _chunk_lm_head_rows(chunks: list[Chunk]) -> Array:
    """The chunks' samples come first, and then the prompt tokens that they score."""
    samples = []
    scored = []
    num_tokens = 0
    for chunk in chunks:
        sequence = chunk.sequence
        if chunk.record_plan and (computed := chunk.record_plan.computed):
            # A token is scored by the position before it.
            first_index = num_tokens + computed.start - 1 - chunk.start
            rows = lm_head_row(chunk.record_plan.prompt.logprob_spec).repeat(len(computed))
            rows["logits_index"] = np.arange(first_index, first_index + len(computed))
            rows["target"] = as_array(sequence.tokens[computed.start : computed.stop])
            scored.append(chunk.record_plan.rows_to_compute(rows).tobytes())
        num_tokens += chunk.stop - chunk.start
        if chunk.samples:
            samples.append(_first_sample_row(sequence, num_tokens - 1))
    return np.frombuffer(bytearray().join(samples + scored), LM_HEAD_ROW)


def _first_sample_row(sequence: Sequence, logits_index: int) -> bytes:
    """The LM head row for the sample that ends a prefill."""
    request = sequence.request
    logprob_spec = request.logprob_spec
    if request.first_logprob_spec and len(sequence.tokens) == len(request.prompt):
        logprob_spec = request.first_logprob_spec
    return lm_head_row_bytes(
        logprob_spec,
        request.sampling_spec,
        row=sequence.req_index,
        source=logits_index,
        position=sequence.prefill_end - 1,
    )


def _pack_score_part(part: ScorePart) -> _Piece:
    """Also tells the part which of its records the step computes."""
    chunks = part.chunk_table()
    counts = chunks.stop - chunks.start
    chunk_ends = counts.cumsum(dtype=np.int32)  # among the part's tokens
    cells = as_array(part.cells)

    positions = np.arange(len(part.tokens), dtype=np.int32) + (chunks.stop - chunk_ends).repeat(counts)
    is_new = positions >= chunks.first_new.repeat(counts)
    own_cells = (chunks.own_at - part.first_cell).repeat(counts) + positions
    tokens = np.zeros((len(positions), 4), np.int32)
    tokens[:, ID] = as_array(part.tokens)
    tokens[:, POSITION] = positions
    tokens[:, SLOT] = np.where(is_new, cells.take(own_cells, mode="clip"), NO_WRITE)

    # A token is scored by the position before it, so a chunk's last positions compute its last records.
    num_records = np.maximum(chunks.stop + 1 - chunks.first_scored, 0)
    num_computed = np.minimum(num_records, counts)
    from_end = ramps(num_computed) - num_computed.repeat(num_computed)  # -n to -1 for each chunk
    part.computed = num_records.cumsum().repeat(num_computed) + from_end
    lm_head_rows, selected_ids = _score_lm_head_rows(part, chunk_ends.repeat(num_computed) + from_end)

    edits = _table_edits(np.arange(part.first_cell, part.first_cell + len(cells), dtype=np.int32), cells)
    lookups = np.stack([chunks.prefix_at, chunks.fork, chunks.own_at], axis=1)
    return _Piece(tokens, counts, edits, lookups, lm_head_rows, selected_ids)


def _score_lm_head_rows(part: ScorePart, logits_indices: Array) -> tuple[Array, Array]:
    """The rows of the part's computed records, and their selected ids."""
    request = part.progress.request
    record_indices = part.first_record + part.computed
    if part.progress.is_text is not None:
        is_text = part.progress.is_text[record_indices]
        record_indices = record_indices[is_text]
        logits_indices = logits_indices[is_text]
    rows = lm_head_row(request.logprob_spec).repeat(len(record_indices))
    rows["logits_index"] = logits_indices
    rows["target"] = request.tokens.take(record_indices)
    if request.selected_ids.ndim == 1:  # the same ids for every token
        return rows, request.selected_ids
    rows["selected_at"] = np.arange(len(rows)) * request.logprob_spec.selected
    return rows, request.selected_ids[record_indices].ravel()


def add_images(step: InFlightStep, decodes: Decodes | None, rope_shifts: Mapping[int, int]) -> None:
    """Gives the step's batch what its sequences' images add. `rope_shifts` are by `req_index`."""
    req_indices = decodes.req_indices.tolist() if decodes else []
    image_chunks = []
    num_tokens = len(req_indices)
    for chunk in step.chunks:
        if chunk.sequence.images:
            image_chunks.append(ImageChunk(chunk.sequence.images, chunk.start, chunk.stop, num_tokens))
        num_tokens += chunk.stop - chunk.start
    for part in step.score_parts:
        image_chunks += [each._replace(first_token=num_tokens + each.first_token) for each in part.image_chunks]
        num_tokens += len(part.tokens)
    step.batch = with_images(step.batch, image_chunks, [rope_shifts.get(index, 0) for index in req_indices])


def add_adapters(step: InFlightStep, decode_slots: Array, adapters: AdapterSlots, step_number: int) -> None:
    """Gives the step's batch its sequences' adapter slots. `decode_slots` are those of its decodes."""
    prefilled = [chunk.sequence.request.adapter for chunk in step.chunks]
    slots = list(map(adapters.slot_of, prefilled))
    for part in step.score_parts:
        adapter = part.progress.request.adapter
        prefilled.append(adapter)
        slots += [adapters.slot_of(adapter)] * part.num_chunks
    all_slots = np.concatenate([decode_slots, np.array(slots, np.int32)])
    if step_adapters := adapters.for_step(all_slots, filter(None, prefilled), step_number):
        step.batch = replace(step.batch, adapters=step_adapters)


def add_logits_processors(step: InFlightStep, sequences: Mapping[int, Sequence]) -> LmHeadBatch:
    """The step's LM head batch, with the processors and grammar bitmasks of `sequences`, which are by `req_index`."""
    words = [_NO_WORDS]
    row_indices = []
    sizes = []
    is_masked = []
    for row_index, req_index in enumerate(step.sampled_indices.tolist()):
        sequence = sequences.get(req_index)
        if sequence is None or sequence.request.processors is None:
            continue
        words.append(sequence.request.processors)
        size = len(sequence.request.processors)
        if sequence.matcher:
            words.append(sequence.matcher.bitmask)
            size += len(sequence.matcher.bitmask)
        row_indices.append(row_index)
        sizes.append(size)
        is_masked.append(sequence.matcher is not None)

    rows = step.lm_head.lm_head_rows
    rows["processors"][row_indices] = sizes
    rows["masked"][row_indices] = is_masked
    rows["processors_at"] = rows["processors"].cumsum() - rows["processors"]
    starting = [chunk.sequence for chunk in step.chunks if chunk.samples and chunk.sequence.req_index in sequences]
    histories = [(sequence.req_index, as_array(sequence.tokens)) for sequence in starting]
    return LmHeadBatch(rows, step.lm_head.selected_ids, np.concatenate(words), histories)
