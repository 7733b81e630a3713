"""What the CPU back end refuses at the start."""

from dataclasses import replace

import numpy as np
import pytest

from logitrt.build import builder
from logitrt.build.families import describe
from logitrt.plugins.delta_net.cpu import DeltaNet
from logitrt.runtime.backends.cpu import executor
from logitrt.runtime.backends.cpu.memory import loading_bytes
from logitrt.utils import resources
from support.checkpoints import CONFIGS, random_model
from support.new_families import NEW_CONFIGS


def never(*arguments, **options):
    raise AssertionError("the long work was started")


@pytest.mark.parametrize("name", ["qwen3.5-moe", "deepseek-v3"])
def test_the_memory_needed_is_the_matrices_in_float32_and_one_layer_more(name):
    config = NEW_CONFIGS[name] | {"tie_word_embeddings": True}
    weight_bytes = 4 * sum(parameter.numel() for parameter in random_model(config).parameters())
    assert weight_bytes < loading_bytes(describe(config), deterministic=False) < 1.6 * weight_bytes


def test_four_bit_weights_are_counted_packed_and_twice_with_the_step_graph():
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 30}
    plain = describe(CONFIGS["mistral-awq"] | sizes | {"quantization_config": None})
    packed = replace(plain, four_bit_group=32)
    ratios = [loading_bytes(packed, deterministic) / loading_bytes(plain, False) for deterministic in (True, False)]
    assert ratios == pytest.approx([5 / 32, 10 / 32], rel=0.05)


def test_a_checkpoint_that_does_not_fit_is_refused_before_it_is_converted(open_llm, tiny, monkeypatch):
    monkeypatch.setattr(resources, "most_memory", lambda: 2**16)
    monkeypatch.setattr(builder, "_convert_checkpoint", never)
    with pytest.raises(MemoryError, match=r"needs [\d.,]+ .iB of memory on the CPU"):
        open_llm(tiny(seed=19))  # no other test has put it in the cache


def test_an_engine_that_does_not_fit_is_refused_before_it_is_loaded(open_llm, tiny, tmp_path, monkeypatch):
    engine = builder.build_engine(tiny(), tmp_path / "engine", backend="onnxruntime")
    monkeypatch.setattr(resources, "most_memory", lambda: 2**16)
    monkeypatch.setattr(executor, "Network", never)
    with pytest.raises(MemoryError, match=r"needs [\d.,]+ .iB of memory on the CPU"):
        open_llm(engine)


@pytest.mark.parametrize("enable_lora", [False, True])
def test_the_check_at_load_notices_a_state_that_is_rounded_between_steps(open_llm, tiny, monkeypatch, enable_lora):
    run = DeltaNet.__call__

    def rounding(self, qkv, decay, states, weights):
        attended = run(self, qkv, decay, states, weights)
        states[0] = states[0].astype(np.float16)
        return attended

    monkeypatch.setattr(DeltaNet, "__call__", rounding)
    if enable_lora:
        monkeypatch.setattr("logitrt.runtime.backends.select.check_determinism", lambda *arguments: None)
    with pytest.raises(ValueError, match="with adapters" if enable_lora else "cannot be kept"):
        open_llm(tiny("qwen3.5"), deterministic=True, enable_lora=enable_lora)
