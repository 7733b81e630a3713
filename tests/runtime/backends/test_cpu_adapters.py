"""Steps of the CPU executor with several adapters. No scheduler takes part."""

from contextlib import closing

import numpy as np
import pytest

from logitrt.build.adapters.load import read_adapter
from logitrt.build.builder import open_model
from logitrt.build.weights.update import full_update
from logitrt.plugins.batch import Batch, plain_lookups
from logitrt.plugins.logprobs.records import Full, LogprobSpec, lm_head_row, record_dtype
from logitrt.plugins.lora.adapter import NO_ADAPTER, Adapter, LoraPart, StepAdapters
from logitrt.runtime.backends.base import LmHeadBatch
from logitrt.runtime.backends.cpu.executor import OnnxRuntimeExecutor
from logitrt.runtime.backends.determinism import check_adapter_determinism
from logitrt.runtime.config import EngineOptions
from logitrt.utils.arrays import ramps
from support.adapters import peft_logprobs, peft_model, save_adapter
from support.checkpoints import CONFIGS
from support.marks import long_except
from support.reference import random_ids, reference

LENGTH = 100
WHOLE_ROW = LogprobSpec(full=Full.LOGPROBS)


def open_executor(checkpoint, **options):
    sizes = {"max_batch_size": 6, "max_seq_len": LENGTH, "kv_tokens": 6 * LENGTH, "max_loras": 4, "max_lora_rank": 40}
    return closing(OnnxRuntimeExecutor(open_model(checkpoint), EngineOptions(**sizes | options)))


def run_step(executor, ids, starts, counts, slots, loads=()):
    """Sequence i runs `counts[i]` tokens of `ids` from `starts[i]` on. Returns each sequence's logprobs."""
    running = np.flatnonzero(counts)
    own_counts = np.array(counts)[running]
    positions = np.array(starts)[running].repeat(own_counts) + ramps(own_counts)
    cells = (LENGTH * running).repeat(own_counts) + positions
    own_slots = np.array(slots, np.int32)[running]
    batch = Batch(
        tokens=np.stack([np.array(ids)[positions], 0 * cells, positions, cells], axis=1, dtype=np.int32),
        counts=own_counts,
        table_edits=np.stack([cells, cells], axis=1),
        lookups=plain_lookups(LENGTH * running),
        adapters=StepAdapters(own_slots, loads) if loads or own_slots.max() != NO_ADAPTER else None,
    )
    rows = lm_head_row(WHOLE_ROW).repeat(len(positions))
    rows["logits_index"] = np.arange(len(positions))
    rows["target"] = 0
    executor.forward(batch)
    records = executor.sample(LmHeadBatch(rows))()
    return np.split(records.view(record_dtype(WHOLE_ROW, 411))["full"], np.cumsum(counts)[:-1])


def run_at_random(executor, ids, adapters, seed):
    """A sequence for each of `adapters`, in random chunks and with slots that change. Returns their logprobs."""
    rng = np.random.default_rng(seed)
    distinct = [adapter for adapter in dict.fromkeys(adapters) if adapter]
    done = np.zeros(len(adapters), int)
    results = [[] for _ in adapters]
    slots = None
    while (done < len(ids)).any():
        counts = np.minimum(rng.choice([0, 0, 0, 1, 1, 1, 2, 5, 70], len(adapters)), len(ids) - done)
        if not counts.any():
            continue
        loads = []
        if slots is None or rng.random() < 0.3:
            slot_of = dict(zip(distinct, rng.permutation(executor.limits.max_loras).tolist(), strict=False))
            slots = [slot_of.get(adapter, NO_ADAPTER) for adapter in adapters]
            loads = [(slot, adapter) for adapter, slot in slot_of.items()]
        for result, logprobs in zip(results, run_step(executor, ids, done, counts, slots, loads), strict=True):
            result.append(logprobs)
        done += counts
    return [np.concatenate(result) for result in results]


def random_adapter(spec, seed, rank, modules=("qkv", "out", "up", "down")):
    rng = np.random.default_rng(seed)
    linears = {}
    for index, layer in enumerate(spec.layers):
        for module in set(modules) & {"qkv", "out", *(() if layer.mlp.num_experts else (layer.mlp.up, layer.mlp.down))}:
            outputs, inputs, _ = spec.linears[f"layers.{index}.{module}"]
            a = rng.standard_normal((rank, inputs), np.float32) * inputs**-0.5
            b = rng.standard_normal((outputs - 4 * seed, rank), np.float32) * 0.3 * rank**-0.5
            linears[f"layers.{index}.{module}"] = [LoraPart(4 * seed, a, b)]
    return Adapter(str(seed), linears)


def saved(checkpoint, folder, ids, seed, **config):
    """An adapter, and PEFT's logprobs with it."""
    save_adapter(checkpoint, folder, seed, **config)
    adapter = read_adapter(open_model(checkpoint).manifest, folder, max_rank=config.get("r", 40))
    return adapter, peft_logprobs(peft_model(checkpoint, folder), ids)


@pytest.mark.parametrize("name", long_except(CONFIGS, "llama"))
def test_each_row_gets_its_own_adapter_as_in_peft(tiny, tmp_path, name):
    ids = random_ids(LENGTH)
    plain = (None, reference(tiny(name), ids))
    small = saved(tiny(name), tmp_path / "small", ids, 1)
    large = saved(tiny(name), tmp_path / "large", ids, 2, r=33, rank_pattern={"k_proj": 3})
    # In a mixture of experts, PEFT refuses to part the gate from the up projection.
    gate = "" if "moe" in name or "mixtral" in name else "|gate_proj"
    first_layer = "" if "one-layer" in name else r"|\.0\..*"
    few = saved(tiny(name), tmp_path / "few", ids, 3, exclude_modules=f".*(k_proj|c_fc{gate}{first_layer})")
    adapters, expected = zip(small, plain, large, few, small, strict=True)
    assert np.abs(small[1] - plain[1]).max() > 0.1
    with open_executor(tiny(name)) as executor:
        for seed in range(3):
            np.testing.assert_allclose(run_at_random(executor, ids, adapters, seed), expected, atol=2e-4)


def test_small_steps_of_a_four_bit_model_take_their_adapters_in_one_graph(tiny, tmp_path, monkeypatch):
    checkpoint, ids = tiny("qwen2-gptq"), random_ids(3)
    first, first_logprobs = saved(checkpoint, tmp_path / "first", ids, 1)
    second, second_logprobs = saved(checkpoint, tmp_path / "second", ids, 2, r=20)
    monkeypatch.delattr(OnnxRuntimeExecutor, "run_in_stages")
    with open_executor(checkpoint) as executor:
        steps = [
            run_step(executor, ids, [at] * 3, [1] * 3, [1, NO_ADAPTER, 0], [(1, first), (0, second)]) for at in range(3)
        ]
    expected = [first_logprobs, reference(checkpoint, ids), second_logprobs]
    np.testing.assert_allclose(np.concatenate(steps, axis=1), expected, atol=2e-4)


@pytest.mark.parametrize("name", long_except(CONFIGS, "qwen2-gptq"))
def test_bits_depend_on_no_other_adapter_slot_or_chunk(tiny, name):
    engine, ids = open_model(tiny(name)), random_ids(LENGTH)
    adapters = [random_adapter(engine.spec, seed, rank) for seed, rank in enumerate([1, 20, 150])]
    adapters += [None, random_adapter(engine.spec, 3, 300, modules=["qkv"])]
    with open_executor(tiny(name), deterministic=True, max_lora_rank=300) as executor:
        check_adapter_determinism(executor, engine.spec, "onnxruntime")
        alone = [run_step(executor, ids, [0], [LENGTH], [0], [(0, each)])[0] for each in adapters if each]
        alone.insert(3, run_step(executor, ids, [0], [LENGTH], [NO_ADAPTER])[0])
        for seed in range(3):
            np.testing.assert_array_equal(run_at_random(executor, ids, adapters, seed), alone)
    with open_executor(tiny(name), deterministic=True, max_loras=0, max_lora_rank=0) as executor:
        np.testing.assert_array_equal(run_step(executor, ids, [0], [LENGTH], [NO_ADAPTER])[0], alone[3])


def test_a_rank_that_takes_several_terms_matches_peft(tiny, tmp_path):
    ids = random_ids(20)
    adapter, expected = saved(tiny(), tmp_path, ids, 1, r=140)
    with open_executor(tiny(), deterministic=True, max_lora_rank=140) as executor:
        np.testing.assert_allclose(run_at_random(executor, ids, [adapter], 0)[0], expected, atol=2e-4)


def test_an_adapter_that_overflows_or_is_untrained_spoils_no_other_row(tiny):
    ids, spec = random_ids(9), open_model(tiny()).spec
    good = random_adapter(spec, 0, 4)
    huge = {name: [LoraPart(0, part.a * 1e30, part.b * 1e30)] for name, (part,) in good.linears.items()}
    loads = [(0, good), (1, Adapter("huge", huge)), (2, Adapter("untrained", {}))]
    with open_executor(tiny(), deterministic=True) as executor, np.errstate(all="ignore"):
        (alone,) = run_step(executor, ids, [0], [9], [0], loads)
        (untrained,) = run_step(executor, ids, [0], [9], [2])
        mixed = run_step(executor, ids, [0] * 4, [9] * 4, [1, 0, NO_ADAPTER, 2])
    np.testing.assert_allclose(untrained, reference(tiny(), ids), atol=1e-4)
    np.testing.assert_array_equal(mixed[1:], [alone, untrained, untrained])


def test_slots_outlive_new_weights_and_loading_opens_no_session(tiny, tmp_path, monkeypatch):
    ids = random_ids(9)
    adapter, expected = saved(tiny(seed=1), tmp_path, ids, 1)
    with open_executor(tiny()) as executor:
        with monkeypatch.context() as patch:
            patch.delattr("onnxruntime.InferenceSession")
            run_step(executor, ids, [0], [9], [2], [(2, adapter)])
        executor.update_weights(full_update(open_model(tiny(seed=1)).weights))
        np.testing.assert_allclose(run_step(executor, ids, [0], [9], [2])[0], expected, atol=2e-4)


@pytest.mark.parametrize("max_loras", [1, 4])
def test_the_check_at_load_notices_a_row_that_feels_its_neighbours(tiny, monkeypatch, max_loras):
    embed = OnnxRuntimeExecutor._embed

    def leaky(executor, batch, features):
        inputs = embed(executor, batch, features)
        if batch.adapters and len(set(batch.adapters.slots)) > 1:
            inputs["residual"] *= 1.0001
        return inputs

    spec = open_model(tiny()).spec
    with open_executor(tiny(), deterministic=True, max_loras=max_loras) as executor:
        check_adapter_determinism(executor, spec, "onnxruntime")
        monkeypatch.setattr(OnnxRuntimeExecutor, "_embed", leaky)
        with pytest.raises(ValueError, match="tokens with adapters"):
            check_adapter_determinism(executor, spec, "onnxruntime")
