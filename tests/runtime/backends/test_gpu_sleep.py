"""Sleep on the GPU back ends. The emulator fills memory that was given back with NaN."""

import shutil

import numpy as np
import pytest

from logitrt import EngineError, KvCacheConfig, SamplingParams
from logitrt.plugins.cuda.device import to_device, to_host
from logitrt.plugins.cuda.offload import Offloader
from support.checkpoints import edit_weights
from support.emulator.device import EmulatedDevice
from support.reference import assert_matches, random_ids

PARAMS = SamplingParams(max_tokens=3, logprobs=2, prompt_logprobs=2, ignore_eos=True, repetition_penalty=1.2)


def assert_right(llm, model):
    assert_matches(model, llm.generate(random_ids(20), PARAMS), top=2, prompt_top=2)


def free_memory(llm):
    device = llm.engine.executor.device
    device.activate()
    return device.free_memory()


@pytest.fixture
def device():
    device = EmulatedDevice()
    yield device
    device.close()


@pytest.fixture
def on_emulator(rig, open_llm, tiny):
    rig()
    cache = KvCacheConfig(max_tokens=400)
    return open_llm(tiny(), backend="cublas", dtype="float32", max_num_tokens=32, kv_cache_config=cache)


def test_offloaded_arrays_come_back_and_discarded_ones_are_zeros(device):
    values = np.arange(1, 100, dtype=np.float32)
    kept = to_device(device, values)
    dropped_at_once = to_device(device, values)
    dropped_later = to_device(device, values)
    offloader = Offloader(device)
    offloader.offload(discard=[dropped_at_once])
    offloader.offload(discard=[dropped_later])
    assert device.allocated == 0
    offloader.restore([kept])
    assert device.allocated == values.nbytes
    offloader.restore()
    np.testing.assert_array_equal(to_host(device, kept), values)
    assert not to_host(device, dropped_at_once).any()
    assert not to_host(device, dropped_later).any()


def test_a_driver_without_virtual_memory_refuses_sleep(device, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="no virtual memory management"):
        patch.setattr(device, "virtual_memory", None)
        Offloader(device).offload(discard=[])


def test_sleep_frees_the_cache_and_wakes_with_the_same_graphs(open_gpu, tiny, monkeypatch):
    llm = open_gpu(tiny(), pool=20000)
    assert_right(llm, tiny())
    executor = llm.engine.executor
    monkeypatch.setattr(executor.device, "capture", None)
    free_awake = free_memory(llm)
    llm.sleep()
    assert free_memory(llm) - free_awake >= sum(cache.nbytes for cache in executor.decoder.pools)
    llm.wake_up()
    assert_right(llm, tiny())


@pytest.mark.host_kernels
@pytest.mark.parametrize("level", [1, 2])
def test_weights_can_be_replaced_while_asleep(on_emulator, tiny, tmp_path, level):
    changed = shutil.copytree(tiny(), tmp_path / "changed")
    edit_weights(changed, lambda weights: weights.update({name: array * 0.5 for name, array in weights.items()}))
    on_emulator.sleep(level)
    assert on_emulator.engine.executor.device.allocated == 0
    on_emulator.update_weights(changed)
    on_emulator.wake_up()
    assert_right(on_emulator, changed)


@pytest.mark.host_kernels
def test_waking_without_room_leaves_it_asleep_and_whole(on_emulator, tiny):
    device = on_emulator.engine.executor.device
    held = device.allocated
    on_emulator.sleep()
    device.is_memory_bounded = True
    taken = device.gpu.memory - held // 2
    device.allocated += taken
    with pytest.raises((MemoryError, EngineError), match="MiB are free"):
        on_emulator.wake_up()
    assert device.allocated == taken
    device.allocated -= taken
    on_emulator.wake_up()
    assert_right(on_emulator, tiny())
