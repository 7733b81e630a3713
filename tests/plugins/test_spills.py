"""A spill moves registers to memory inside attention's loops, so the usual shapes must have none."""

import re

import pytest

from logitrt.plugins.attention.cuda import attention_defines
from logitrt.plugins.attention.kernel_specs import ATTENTION_CU
from logitrt.plugins.attention.shape import AttentionShape
from logitrt.plugins.cuda.nvrtc import compile_with_report
from support.marks import long_except

SHAPES = {
    "llama-1b": AttentionShape(32, 8, 64, (1.0,) * 32),
    "qwen3-8b": AttentionShape(32, 8, 128, (1.0,) * 64, qk_norm="head"),
    "gemma2-9b": AttentionShape(16, 8, 256, (1.0,) * 128, window=4096, cap=50.0),
    "gemma3-4b": AttentionShape(8, 4, 256, (1.0,) * 128, window=1024, qk_norm="head"),
    "gemma3-27b": AttentionShape(32, 16, 128, (1.0,) * 64, window=1024, qk_norm="head"),
    "qwen3.5-27b": AttentionShape(24, 4, 256, (1.0,) * 32, qk_norm="head"),
    "gemma4-sliding": AttentionShape(32, 16, 256, (1.0,) * 128, window=1024, qk_norm="head", value_norm=True),
    "gemma4-full": AttentionShape(32, 4, 512, (1.0,) * 256, qk_norm="head", value_norm=True),
    "gemma4-shared": AttentionShape(8, 1, 512, (1.0,) * 256, qk_norm="head", reads_only=True),
    "gpt-oss": AttentionShape(64, 8, 64, (1.0,) * 32, window=128, sinks=True),
    "ministral3": AttentionShape(32, 8, 128, (1.0,) * 64, query_growth=0.1, query_growth_period=16384),
    "glm4-moe-lite": AttentionShape(20, 1, 576, (1.0,) * 32, latent_dim=512),
    "deepseek-v3": AttentionShape(128, 1, 576, (1.0,) * 32, latent_dim=512),
    "qwen3-vl-8b": AttentionShape(32, 8, 128, (1.0,) * 64, qk_norm="head", rope_axes=(0,) * 64),
    "clip-tower": AttentionShape(16, 16, 64),
    "siglip-tower": AttentionShape(16, 16, 72),
    "qwen3-tower": AttentionShape(16, 16, 72, (1.0,) * 36, rope_axes=(1,) * 36),
    "qwen-tower": AttentionShape(16, 16, 80, (1.0,) * 40, rope_axes=(1,) * 40),
}
BIDIRECTIONAL = ("gemma3-4b", "gemma3-27b", "clip-tower", "siglip-tower", "qwen3-tower", "qwen-tower")


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    long_except(
        [(80, "bfloat16"), (89, "float16"), (90, "bfloat16"), (90, "float16"), (120, "float16")], (90, "bfloat16")
    ),
)
@pytest.mark.parametrize("name", long_except(SHAPES, "llama-1b", "qwen3-8b", "gemma4-full"))
def test_attention_does_not_spill(name, architecture, dtype):
    defines = attention_defines(SHAPES[name], dtype, bidirectional=name in BIDIRECTIONAL)
    _, report = compile_with_report(ATTENTION_CU, defines, architecture)
    spills = dict(re.findall(r"Function properties for (\w+)\n.* (\d+) bytes spill stores", report))
    assert {"attend_wide", "attend_narrow", "attend_one_token"} <= spills.keys()
    assert set(spills.values()) == {"0"}, spills
