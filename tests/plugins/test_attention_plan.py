"""Plans for steps too large to emulate: a plain model of the kernels must find each row's splits once, in order."""

import numpy as np
import pytest

from logitrt.plugins.attention import plan as attention_plan
from logitrt.plugins.attention.plan import AttentionPlanner
from logitrt.plugins.attention.shape import AttentionShape
from logitrt.plugins.attention.tiles import (
    FIRST_ROW,
    KEY_BEGIN,
    KEY_END,
    NARROW_ROWS,
    NO_MERGE,
    NUM_ROWS,
    TO_CARRY,
    WIDE_MIN_TOKENS,
    scratch_tokens,
    split_keys,
    wide_rows,
)
from logitrt.plugins.batch import POSITION, Batch

LLAMA_1B = AttentionShape(32, 8, 64)
SHAPES = [LLAMA_1B, AttentionShape(4, 4, 128), AttentionShape(7, 1, 256), AttentionShape(17, 1, 64)]
DEEPSEEK = AttentionShape(128, 1, 576, (1.0,) * 32, latent_dim=512)


def make_batch(contexts, sequences):
    """`contexts` are lengths. A sequence is (its context, fork, first position, tokens). Also gives the slot table."""
    context_cells = np.cumsum([0, *contexts])
    num_cells = context_cells[-1]
    lookups, positions = [], []
    for context, fork, position, count in sequences:
        lookups.append((context_cells[context], fork, num_cells - fork))
        positions.extend(range(position, position + count))
        num_cells += position + count - fork
    table = np.arange(num_cells, dtype=np.int32)[::-1]
    tokens = np.zeros((len(positions), 4), np.int32)
    tokens[:, POSITION] = positions
    counts = np.array([count for *_, count in sequences])
    edits = np.stack([np.arange(num_cells), table], axis=1, dtype=np.int32)
    return Batch(tokens, counts, edits, np.array(lookups, np.int32)), table


def plan_and_check(shape, multiprocessors, contexts, sequences):
    batch, table = make_batch(contexts, sequences)
    planner = AttentionPlanner(shape, multiprocessors, len(table))
    plan = planner(batch)
    assert sum(array.size for array in plan) <= planner.max_words(len(batch.tokens))
    assert len(batch.tokens) >= WIDE_MIN_TOKENS or not len(plan.wide_tiles)

    size = split_keys(shape)
    ends = batch.tokens[:, POSITION].repeat(shape.group) + 1  # by row, like all below
    own_lookups = batch.lookups.repeat(batch.counts * shape.group, axis=0)
    folded = np.zeros(len(ends), int)  # how many keys the total holds
    is_carried = np.zeros(len(ends), bool)
    times_written = np.zeros(len(ends), int)

    def walk(span, rows):
        *lookups, first_row, num_rows, key_begin, key_end = span
        rows = rows[(rows >= first_row) & (rows < first_row + num_rows)]
        seen_ends = np.minimum(ends[rows], key_end)
        assert len(rows) and key_begin < key_end and key_begin % size == 0
        assert (folded[rows] == np.minimum(ends[rows], key_begin)).all()
        assert ((seen_ends == ends[rows]) | (seen_ends % size == 0)).all()
        sees_some = seen_ends > key_begin
        for keys in (key_begin, seen_ends[sees_some] - 1):
            prefix_at, fork, own_at = own_lookups[rows[sees_some]].T
            read = np.where(keys < lookups[1], lookups[0], lookups[2]) + keys
            assert (table[read] == table[np.where(keys < fork, prefix_at, own_at) + keys]).all()
        folded[rows] = seen_ends

    for *span, first_tail, num_tails in plan.wide_tiles.tolist():
        rows = span[FIRST_ROW] + np.arange(span[NUM_ROWS])
        assert len(rows) <= wide_rows(shape)
        walk(span, rows)
        if num_tails == TO_CARRY:
            assert rows[-1] < scratch_tokens(shape, len(batch.tokens)) * shape.group
            is_carried[rows] = True
            continue
        for tail in plan.tails[first_tail : first_tail + num_tails].tolist():
            walk(tail, rows)
        times_written[rows] += 1

    tiles_of_merge = [[] for _ in plan.merges]
    for *span, from_carry, merge in sorted(plan.narrow_tiles.tolist(), key=lambda tile: tile[KEY_BEGIN]):
        rows = span[FIRST_ROW] + np.arange(span[NUM_ROWS])
        assert len(rows) <= NARROW_ROWS and (is_carried[rows] == from_carry).all()
        is_carried[rows] = False
        walk(span, rows)
        if merge == NO_MERGE:
            times_written[rows] += 1
        else:
            tiles_of_merge[merge].append(span)

    num_partials = 0
    for merge, spans in zip(plan.merges.tolist(), tiles_of_merge, strict=True):
        first_row, num_rows, first_split, split_end, first_partial, num_tiles = merge
        assert [span[FIRST_ROW:KEY_BEGIN] for span in spans] == [[first_row, num_rows]] * num_tiles
        assert spans[0][KEY_END] == (first_split + 1) * size and split_end == -(-spans[-1][KEY_END] // size)
        assert first_partial == num_partials
        num_partials += (split_end - first_split) * num_rows
        times_written[first_row : first_row + num_rows] += 1
    assert num_partials <= scratch_tokens(shape, attention_plan.PARTIAL_TOKENS) * shape.group
    assert (folded == ends).all() and (times_written == 1).all()
    return plan


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: f"group-{shape.group}")
def test_random_steps_are_covered_exactly(shape, monkeypatch):
    rng = np.random.default_rng(0)
    for _ in range(60):
        monkeypatch.setattr(attention_plan, "PARTIAL_TOKENS", rng.choice([1, 30, 8192]))
        contexts = rng.choice([1, 63, 127, 128, 129, 512, 700, 5000], rng.integers(1, 5)).tolist()
        sequences = []
        for context, length in enumerate(contexts):
            counts = rng.choice([1, 1, 1, 2, 5, 16, 64, 65, 129, 300], rng.integers(1, 3))
            cached = rng.choice([-1, -1, 0, 30, 200, 3000], rng.integers(1, 3))
            for _ in range(rng.choice([1, 2, 9])):
                fork = length if rng.random() < 0.8 else rng.integers(1, length + 1)
                sequences.append((context, fork, fork + rng.choice(cached), rng.choice(counts)))
        plan_and_check(shape, rng.choice([1, 8, 132]), contexts, sequences)


def test_a_scoring_step_fills_its_wide_tiles_and_needs_no_others():
    continuations = [(context, 512, 511, 16) for context in range(4) for _ in range(100)]
    plan = plan_and_check(LLAMA_1B, 132, [512] * 4, [(3, 512, 0, 512), *continuations])
    assert (plan.wide_tiles[:, NUM_ROWS] == 128).all()
    assert not len(plan.narrow_tiles)


def test_samples_of_one_prompt_read_it_together_and_unrelated_decodes_are_left_whole():
    together = plan_and_check(LLAMA_1B, 132, [1000], [(0, 1000, 1020, 1)] * 256)
    assert together.wide_tiles[:, KEY_END].tolist() == [896] * 8
    apart = plan_and_check(LLAMA_1B, 132, [0], [(0, 0, 540, 1)] * 256)
    assert [len(array) for array in apart] == [0, 0, 256, 0]


def test_the_largest_heads_stay_inside_their_smaller_scratch_memory():
    room = scratch_tokens(DEEPSEEK, 8192)
    assert room < 1100
    samples = plan_and_check(DEEPSEEK, 132, [200], [(0, 200, 210, 1)] * 1100)
    assert samples.wide_tiles[:, NUM_ROWS].sum() == room * DEEPSEEK.group
    assert len(plan_and_check(DEEPSEEK, 132, [0], [(0, 0, 2**17, 1)]).merges) == 8


@pytest.mark.parametrize(
    ("num_sequences", "length"), [(1, 2**17 + 1), (1, 2**20), (8, 2**17), (32, 2**15), (40, 2**17)]
)
def test_long_sequences_are_split_however_many_and_however_long(num_sequences, length):
    plan = plan_and_check(LLAMA_1B, 132, [0], [(0, 0, length - 1, 1)] * num_sequences)
    assert len(plan.merges) == num_sequences
    num_keys = plan.narrow_tiles[:, KEY_END] - plan.narrow_tiles[:, KEY_BEGIN]
    assert num_keys.max() <= num_sequences * length / 44  # with 8 K/V heads, work for over 350 warps at once
