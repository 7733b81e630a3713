"""Steps with adapters, given straight to the GPU executor."""

import numpy as np
import pytest

from logitrt import KvCacheConfig
from logitrt.build.adapters.load import read_adapter
from logitrt.build.builder import open_model
from logitrt.plugins.batch import Batch, plain_lookups
from logitrt.plugins.logprobs.records import LOGPROB, START_WORDS, LogprobSpec, lm_head_row
from logitrt.plugins.lora import layout
from logitrt.plugins.lora.adapter import NO_ADAPTER, StepAdapters
from logitrt.runtime.backends.base import LmHeadBatch
from logitrt.runtime.backends.gpu import executor as gpu_executor
from logitrt.runtime.backends.gpu.staging import StagingBuffer
from support import reference as references
from support.adapters import peft_logprobs, peft_model, save_adapter
from support.reference import random_ids, reference

IDS = random_ids(12)
LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 20}
SMALL = {"dtype": "float32", "max_num_tokens": 32, "kv_cache_config": KvCacheConfig(max_tokens=99)}


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    """Two adapters, each with PEFT's logprobs of `IDS`."""
    found = []
    for seed, config in enumerate([{"r": 20}, {"r": 3, "target_modules": ["v_proj", "up_proj"]}]):
        folder = save_adapter(tiny(), tmp_path_factory.mktemp("adapter"), seed, **config)
        adapter = read_adapter(open_model(tiny()).manifest, folder, max_rank=20)
        found.append((adapter, of_ids(peft_logprobs(peft_model(tiny(), folder), IDS))))
    return found


def of_ids(logprobs):
    return logprobs[np.arange(len(IDS) - 1), IDS[1:]]


def launch(executor, slots, loads=()):
    """One step, with a copy of `IDS` for each slot. Returns a function that waits for their logprobs."""
    length = len(IDS) - 1
    cells = np.arange(len(slots) * length, dtype=np.int32)
    tokens = np.stack([IDS[:-1] * len(slots), 0 * cells, cells % length, cells], axis=1, dtype=np.int32)
    has_adapters = loads or set(slots) != {NO_ADAPTER}
    batch = Batch(
        tokens,
        counts=np.full(len(slots), length),
        table_edits=np.stack([cells, cells], axis=1),
        lookups=plain_lookups(cells[::length]),
        adapters=StepAdapters(np.array(slots, np.int32), loads) if has_adapters else None,
    )
    rows = lm_head_row(LogprobSpec()).repeat(len(cells))
    rows["logits_index"] = cells
    rows["target"] = IDS[1:] * len(slots)
    executor.forward(batch)
    wait = executor.sample(LmHeadBatch(rows))
    return lambda: wait().view(np.float32).reshape(len(slots), length, START_WORDS)[:, :, LOGPROB]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=references.TOLERANCE)


@pytest.mark.parametrize("staging_words", [None, 2500], ids=["at once", "in pieces"])
def test_a_slot_is_refilled_only_after_the_step_in_flight(open_gpu, tiny, adapters, monkeypatch, staging_words):
    if staging_words:
        monkeypatch.setattr(gpu_executor, "StagingBuffer", lambda device, _: StagingBuffer(device, staging_words))
    executor = open_gpu(tiny(), **LORA).engine.executor
    (large, of_large), (small, of_small) = adapters
    of_base = of_ids(reference(tiny(), IDS))
    assert min(np.abs(each - of_base).max() for each in (of_large, of_small)) > 0.1

    first = launch(executor, [0, NO_ADAPTER, 1], [(0, large), (1, small)])
    second = launch(executor, [0, 1, 1], [(0, small), (1, large)])
    assert_close(first(), [of_large, of_base, of_small])
    third = launch(executor, [NO_ADAPTER], [(0, large)])
    assert_close(second(), [of_small, of_large, of_large])
    assert_close(third(), [of_base])
    assert_close(launch(executor, [0])(), [of_large])


@pytest.mark.host_kernels
@pytest.mark.parametrize("backend", ["tensorrt", "cublas"])
def test_only_a_step_with_adapters_pays_for_them(rig, open_llm, tiny, adapters, monkeypatch, backend):
    rig()
    plain, enabled = (open_llm(tiny(), backend=backend, **SMALL, **lora).engine.executor for lora in ({}, LORA))
    for method in ("capture", "allocate", "load_kernel"):
        monkeypatch.setattr(enabled.device, method, None)

    def traced(executor, *step):
        executor.device.synchronize()
        executor.device.trace = []
        logprobs = launch(executor, *step)()
        return [name for name, _, _ in executor.device.trace], logprobs.tobytes()

    launches = enabled.device.graph_launches
    names, _ = traced(enabled, [1, NO_ADAPTER], [(1, adapters[0][0])])
    assert enabled.device.graph_launches == launches + 2  # the layers, and the lm_head
    assert names.count("lora_shrink") == names.count("lora_expand") == 3 * 4
    assert traced(enabled, [NO_ADAPTER] * 2) == traced(plain, [NO_ADAPTER] * 2)


@pytest.mark.host_kernels
@pytest.mark.parametrize("backend", ["tensorrt", "cublas"])
def test_the_check_at_load_covers_the_adapters_kernels(rig, open_llm, tiny, monkeypatch, backend):
    rig()
    pack = layout.SlotLayout.pack

    def slightly_wrong(self, adapter):
        table, matrices = pack(self, adapter)
        return table, matrices * 1.01

    monkeypatch.setattr(layout.SlotLayout, "pack", slightly_wrong)
    with pytest.raises(ValueError, match=f"the {backend} back end gives wrong values.*first stage"):
        open_llm(tiny(), backend=backend, **SMALL, **LORA)
