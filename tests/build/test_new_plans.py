"""Real TensorRT-RTX plans of the families whose layers differ."""

import re
from functools import cache

import onnx
import pytest

from logitrt.build.families import describe
from logitrt.build.graphs.tensorrt import plan_recipes
from support.marks import long_except
from support.new_families import NEW_CONFIGS

trt = pytest.importorskip("tensorrt_rtx")
build_once = cache(lambda recipe: recipe.build(trt))  # families share many graphs


def assert_plans_build(config, dtype, max_num_tokens):
    for recipe in plan_recipes(trt, describe(config), dtype, max_num_tokens).values():
        onnx.checker.check_model(onnx.load_from_string(recipe.graph), full_check=True)
        plan = build_once(recipe)
        # These plans describe their operations in text. Type 2 is a sum in fp32; no weight may be copied for it.
        assert set(re.findall(rb"accumulation_type=(\d)", plan)) <= {b"2"} or dtype != "float16"
        assert b"TranCast" not in plan


CASES = [(name, dtype) for name in NEW_CONFIGS for dtype in ("float16", "bfloat16")]


@pytest.mark.parametrize(("name", "dtype"), long_except(CASES, ("deepseek-v3", "float16")))
def test_every_familys_plans_build(name, dtype):
    assert_plans_build(NEW_CONFIGS[name], dtype, 64)


@pytest.mark.long
@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "gemma4_text", "gpt_oss", "glm4_moe_lite", "deepseek_v3"])
def test_plans_build_at_the_default_widths_of_transformers(model_type):
    import transformers

    assert_plans_build(transformers.AutoConfig.for_model(model_type).to_dict(), "bfloat16", 2048)
