"""Checks at start-up that a token's bits do not depend on the step that computes it.

Our kernels are built to keep that. cuBLASLt and ONNX Runtime are only observed to, so each machine is asked.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from logitrt.build.model.spec import ModelSpec
from logitrt.plugins.batch import NO_STATE, NO_WRITE, Batch, StepStates, WindowSlots, plain_lookups
from logitrt.plugins.logprobs.records import START_WORDS, LogprobSpec, lm_head_row
from logitrt.plugins.lora.adapter import NO_ADAPTER, Adapter, LoraPart, StepAdapters
from logitrt.runtime.backends.base import Executor, Limits, LmHeadBatch
from logitrt.utils.arrays import Array, ramps

_PROBE_TOKENS = 150  # past the first key tile and the first split
_ADAPTER_PROBE_TOKENS = 24  # adapters change nothing in attention
_PROBE_RANK = 5
_MOST_HEAD_ROWS = 300


def _run(
    executor: Executor, ids: Array, starts: list[int], counts: list[int], adapters: StepAdapters | None = None
) -> tuple[Array, Array]:
    """One step over runs of one sequence; the first writes K/V. Returns some of the step's rows and their records."""
    positions = _positions(starts, counts)
    slots = np.where(np.arange(len(positions)) < counts[0], positions, NO_WRITE).astype(np.int32)
    tokens = np.stack([ids[positions], np.zeros_like(positions), positions, slots], axis=1, dtype=np.int32)
    edits = np.repeat(np.arange(len(ids), dtype=np.int32)[:, None], 2, axis=1)
    sources = np.linspace(0, len(positions) - 1, min(len(positions), _MOST_HEAD_ROWS)).astype(int)
    rows = lm_head_row(LogprobSpec()).repeat(len(sources))
    rows["logits_index"], rows["target"] = sources, ids[0]
    batch = Batch(
        tokens,
        np.array(counts),
        edits,
        plain_lookups(np.zeros(len(counts))),
        adapters=adapters,
        states=_states(starts, counts, len(ids)) if executor.limits.state_slots else None,
        window=WindowSlots(slots, edits) if executor.limits.window_tokens else None,
    )
    executor.forward(batch)
    records = executor.sample(LmHeadBatch(rows))()
    return sources, records.reshape(-1, START_WORDS)


def _states(starts: list[int], counts: list[int], length: int) -> StepStates:
    """There may be only one state slot. So only the first run that is shorter than the sequence has one."""
    sources = np.full(len(counts), NO_STATE, np.int32)
    targets = sources.copy()
    if min(counts) < length:
        first_short = next(index for index, count in enumerate(counts) if count < length)
        sources[first_short] = 0 if starts[first_short] else NO_STATE
        targets[first_short] = 0
    return StepStates(sources, targets, snapshots=np.zeros((0, 2), np.int32))


def _positions(starts: list[int], counts: list[int]) -> Array:
    return np.repeat(starts, counts) + ramps(np.array(counts))


def _probe_ids(limits: Limits, length: int, vocab_size: int) -> Array:
    length = min(length, limits.max_seq_len, limits.window_tokens or limits.kv_tokens)
    return np.random.default_rng(0).integers(vocab_size, size=length)


def _run_alone(executor: Executor, ids: Array, adapters: StepAdapters | None = None, stop: int | None = None) -> Array:
    """The record at each position before `stop`."""
    most = executor.limits.max_num_tokens
    stop = stop or len(ids)
    steps = [_run(executor, ids, [at], [min(most, stop - at)], adapters) for at in range(0, stop, most)]
    return np.concatenate([records for _, records in steps])


def _ready_runs(
    executor: Executor, ids: Array, sizes: Sequence[int], adapters: StepAdapters | None = None
) -> Iterator[tuple[int, list[int], list[int]]]:
    """For each size: its index, and the starts and counts of runs with that many tokens. Run them before the next.

    A run is the whole sequence, or else the last and ends as late in it as it can. A recurrent layer needs the state
    before that one, so each then starts where the one before it ended. The smallest comes last.
    """
    has_states = bool(executor.limits.state_slots)
    steps = []
    end = len(ids)
    for index in np.argsort(sizes).tolist():
        counts = _run_counts(sizes[index], len(ids))
        if not has_states or counts[-1] > end:
            end = len(ids)
        end -= counts[-1]
        steps.append((index, [0] * (len(counts) - 1) + [end], counts))
    state_at = 0
    for index, starts, counts in reversed(steps):
        if has_states and starts[-1] not in (0, state_at):
            _run_alone(executor, ids, adapters, stop=starts[-1])
        yield index, starts, counts
        state_at = starts[-1] + counts[-1]


def _run_counts(num_tokens: int, longest: int) -> list[int]:
    return [min(longest, num_tokens - at) for at in range(0, num_tokens, longest)]


def _cannot_be_kept(backend: str, where: str) -> ValueError:
    return ValueError(
        f"deterministic=True cannot be kept by the {backend} back end on this machine: "
        f"a token's logprob changed in {where}"
    )


def check_determinism(executor: Executor, vocab_size: int, backend: str) -> None:
    ids = _probe_ids(executor.limits, _PROBE_TOKENS, vocab_size)
    expected = _run_alone(executor, ids)
    for _, starts, counts in _ready_runs(executor, ids, executor.step_sizes):
        rows, records = _run(executor, ids, starts, counts)
        if (records != expected[_positions(starts, counts)[rows]]).any():
            raise _cannot_be_kept(backend, f"a step of {sum(counts)} tokens")


def check_adapter_determinism(executor: Executor, spec: ModelSpec, backend: str) -> None:
    """A sequence with no adapter, and then one with an adapter, must not notice the adapters beside it.

    It leaves adapters of its own in the first slots.
    """
    limits = executor.limits
    if not limits.max_loras:
        return
    ids = _probe_ids(limits, _ADAPTER_PROBE_TOKENS, spec.vocab_size)
    ranks = [min(_PROBE_RANK, limits.max_lora_rank), min(limits.max_lora_rank, spec.hidden_size)]
    loads = list(enumerate(_probe_adapter(spec, rank) for rank in ranks[: limits.max_loras]))
    last_slot = len(loads) - 1
    neighbour = last_slot if last_slot else NO_ADAPTER

    def in_slots(slots: Sequence[int]) -> StepAdapters | None:
        if max(slots) == NO_ADAPTER:
            return None
        adapters = StepAdapters(np.array(slots, np.int32), loads.copy())
        loads.clear()
        return adapters

    for own, other, sizes in (
        (NO_ADAPTER, last_slot, executor.step_sizes[1::2]),
        (0, neighbour, executor.step_sizes[::2]),
    ):
        expected = _run_alone(executor, ids, in_slots([own]))
        own_sizes = [size - size // 3 for size in sizes]
        for index, own_starts, own_counts in _ready_runs(executor, ids, own_sizes, in_slots([own])):
            size = sizes[index]
            other_counts = _run_counts(size // 3, len(ids))
            counts = own_counts + other_counts
            starts = own_starts + [0] * len(other_counts)
            adapters = in_slots([own] * len(own_counts) + [other] * len(other_counts))
            rows, records = _run(executor, ids, starts, counts, adapters)
            is_own = rows < sum(own_counts)
            if (records[is_own] != expected[_positions(starts, counts)[rows[is_own]]]).any():
                raise _cannot_be_kept(backend, f"a step of {size} tokens with adapters; leave enable_lora out")


def _probe_adapter(spec: ModelSpec, rank: int) -> Adapter:
    """Random, on the first and the last layer."""
    rng = np.random.default_rng(rank)
    linears = {}
    for name in spec.adaptable_linears:
        if name.startswith(("layers.0.", f"layers.{spec.num_layers - 1}.")):
            outputs, inputs, _ = spec.linears[name]
            a = rng.standard_normal((rank, inputs), np.float32) * inputs**-0.5
            b = rng.standard_normal((outputs, rank), np.float32) * 0.1 * rank**-0.5
            linears[name] = [LoraPart(0, a, b)]
    return Adapter(f"probe of rank {rank}", linears)
