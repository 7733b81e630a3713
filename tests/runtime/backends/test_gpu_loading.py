"""What a GPU back end does at load: it is chosen, checked against float64, warmed up, and given its memory."""

import logging
import shutil

import numpy as np
import pytest

from logitrt import KvCacheConfig, SamplingParams
from logitrt.build.graphs import tensorrt as plans
from logitrt.build.graphs.tensorrt import TensorRtError
from logitrt.plugins.cuda.driver import CudaError
from logitrt.plugins.cuda.kernel import Kernel
from logitrt.runtime.backends.gpu import cuda_graphs as graphs
from logitrt.runtime.backends.gpu import executor
from logitrt.runtime.backends.gpu.checks import reference as reference_stages
from logitrt.runtime.backends.gpu.checks import stages as stage_check
from logitrt.runtime.backends.gpu.checks.stages import AccuracyError
from logitrt.runtime.backends.select import choose_backend
from logitrt.runtime.config import EngineOptions
from support.checkpoints import edit_weights
from support.emulator.device import EmulatedDevice, host_view_at
from support.reference import assert_matches, random_ids

pytestmark = pytest.mark.needs_compiler
PARAMS = SamplingParams(max_tokens=3, temperature=1.0, seed=0, logprobs=2, prompt_logprobs=2, ignore_eos=True)


@pytest.fixture
def load(open_llm, tiny):
    def load_one(backend, model=None, **options):
        defaults = {"dtype": "float32", "max_num_tokens": 32, "kv_cache_config": KvCacheConfig(max_tokens=400)}
        return open_llm(model or tiny(), backend=backend, **defaults | options)

    return load_one


@pytest.fixture
def host_tensorrt():
    return pytest.importorskip("support.emulator.tensorrt")


def assert_right(llm, model, length=20):
    assert_matches(model, llm.generate(random_ids(length), PARAMS), top=2, prompt_top=2)


@pytest.mark.parametrize(
    ("full", "version", "architecture", "expected"),
    [
        (False, "1.6.1", 80, "cublas"),
        (False, "1.6.1", 86, "tensorrt"),
        (False, "1.6.1", 89, "tensorrt"),
        (False, "1.6.1", 90, "cublas"),
        (False, "1.6.1", 100, "cublas"),
        (False, "1.4.0", 120, "tensorrt"),
        (False, "1.4.0", 121, "cublas"),
        (False, "1.5.0", 121, "tensorrt"),
        (True, "10.13.0", 80, "tensorrt"),
        (True, "10.13.0", 90, "tensorrt"),
    ],
)
def test_auto_takes_tensorrt_where_nvidia_supports_it(rig, full, version, architecture, expected):
    rig(full=full, architecture=architecture).__version__ = version
    assert choose_backend(EngineOptions()).backend == expected
    assert choose_backend(EngineOptions(backend="tensorrt")).backend == "tensorrt"


def test_on_hopper_auto_says_why_and_what_to_install(rig, load, caplog):
    rig(architecture=90)
    assert load("auto").backend == "cublas"
    (line,) = [message for message in caplog.messages if message.startswith("using the cublas back end")]
    assert "NVIDIA does not support TensorRT-RTX" in line and "`tensorrt` extra" in line


def test_tf32_is_refused_by_name_and_passed_over_by_auto(rig, load, tiny, caplog):
    trt = rig(rounds_to_tf32=True)
    with pytest.raises(ValueError, match=r"tensorrt back end gives wrong values.*float32 allows.*another dtype"):
        load("tensorrt")
    assert not trt.device.holds_resources
    llm = load("auto")
    assert llm.backend == "cublas" and "tensorrt back end gives wrong values" in caplog.text
    assert_right(llm, tiny())
    assert load("auto", dtype="float16").backend == "tensorrt"


def test_a_head_plan_that_rounds_to_tf32_gives_way_to_cublas(rig, load, host_tensorrt, monkeypatch):
    rig(rounds_to_tf32=True)
    monkeypatch.setattr(host_tensorrt, "is_float32_matrix", lambda name, array: name == "head.weight")
    assert load("tensorrt").engine.executor.lm_head.option.name == "cuBLASLt"


def test_a_test_of_float32_goes_on_in_float16_after_a_refusal(rig, open_float32, tiny):
    rig(rounds_to_tf32=True)
    llm = open_float32(tiny(), backend="tensorrt", max_num_tokens=32, kv_cache_config=KvCacheConfig(max_tokens=99))
    assert open_float32.is_half and llm.backend == "tensorrt"
    assert_right(llm, tiny())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("output", ["hidden", "next_residual"])
def test_one_wrong_value_in_one_profile_is_found(rig, load, host_tensorrt, monkeypatch, output, dtype):
    trt, execute = rig(), host_tensorrt.IExecutionContext.execute_async_v3
    monkeypatch.setattr(plans, "_MAX_DECODE_ROWS", 16)

    def execute_and_spoil(context, stream):
        execute(context, stream)
        if context.profile.least > 1 and output in context.addresses:
            values = host_view_at(context.addresses[output], (32, 48), dtype if output == "hidden" else "float32")
            trt.device.enqueue(lambda: np.add.at(values, (31, 5), 0.5))
        return True

    monkeypatch.setattr(host_tensorrt.IExecutionContext, "execute_async_v3", execute_and_spoil)
    with pytest.raises(AccuracyError, match=f"its {'last' if output == 'hidden' else 'middle'} stage .* size 32"):
        load("tensorrt", dtype=dtype)


def test_when_no_gpu_back_end_is_right_auto_takes_the_cpu_if_it_may(rig, load, monkeypatch, caplog):
    rig()
    monkeypatch.setattr(stage_check, "ERROR_BOUNDS", {"float32": 0, "float16": 0})
    assert load("auto").backend == "onnxruntime"
    assert caplog.records[-1].levelno == logging.WARNING and "cublas back end gives wrong values" in caplog.text
    with pytest.raises(ValueError, match=r"needs a GPU, but the tensorrt back end gives wrong values"):
        load("auto", dtype="float16")


def test_outliers_and_tied_routers_in_the_weights_are_no_reason_to_refuse(rig, load, tiny, tmp_path):
    def make_extreme(weights):
        for name, weight in weights.items():
            weight.flat[::7] *= 1e4
            if name.endswith("gate.weight"):
                weight[:] = weight[0]

    rig()
    edit_weights(model := shutil.copytree(tiny("mixtral"), tmp_path / "extreme"), make_extreme)
    load("cublas", model, dtype="bfloat16", max_num_tokens=16)


def test_the_check_uses_no_row_whose_routing_is_nearly_tied(rig, load, tiny, monkeypatch):
    rig()
    margins, experts = [], reference_stages.ReferenceOperations.experts

    def note_margins(reference, *arguments):
        result = experts(reference, *arguments)
        margins.append(reference.routing_margins.min())
        return result

    monkeypatch.setattr(reference_stages.ReferenceOperations, "experts", note_margins)
    load("cublas", tiny("qwen3-moe"), dtype="bfloat16", max_num_tokens=16)
    assert margins[0] < 2**-6 and margins[-1] > 2**-3


@pytest.mark.parametrize("failing", ["create_execution_context", "execute_async_v3"])
def test_a_context_that_fails_does_so_at_load(rig, load, host_tensorrt, tiny, monkeypatch, caplog, failing):
    rig()
    owner = host_tensorrt.ICudaEngine if failing == "create_execution_context" else host_tensorrt.IExecutionContext
    original, calls = getattr(owner, failing), []

    def fail_ninth(*arguments):
        calls.append(failing)
        return None if len(calls) == 9 else original(*arguments)  # the last stage at the largest size

    monkeypatch.setattr(owner, failing, fail_ninth)
    with pytest.raises(TensorRtError, match="the rig refused"):
        load("tensorrt")
    calls.clear()
    llm = load("auto")
    assert llm.backend == "cublas" and "using the cublas back end: TensorRT cannot" in caplog.text
    assert_right(llm, tiny())


@pytest.mark.parametrize("use_cuda_graph", [True, False])
@pytest.mark.parametrize("backend", ["tensorrt", "cublas"])
def test_nothing_is_compiled_captured_or_allocated_under_traffic(
    rig, load, host_tensorrt, tiny, monkeypatch, backend, use_cuda_graph
):
    trt = rig()
    llm = load(backend, use_cuda_graph=use_cuda_graph)
    for name in ("capture", "load_kernel", "allocate", "allocate_pinned"):
        monkeypatch.delattr(EmulatedDevice, name)
    monkeypatch.delattr(host_tensorrt.ICudaEngine, "create_execution_context")
    for count in (1, 9, 20):
        llm.generate([[token] for token in random_ids(count, count)], PARAMS)
    assert_right(llm, tiny(), 45)

    before = trt.device.graph_launches
    llm.generate([5], SamplingParams(max_tokens=4, ignore_eos=True))
    assert trt.device.graph_launches - before == (2 * 4 if use_cuda_graph else 0)  # the body and the head


@pytest.mark.parametrize("backend", ["tensorrt", "cublas"])
def test_no_kernel_arguments_are_checked_under_traffic(rig, load, tiny, monkeypatch, backend):
    rig()
    llm = load(backend, tiny("gemma2"))  # its soft cap gives the sampler one more launch
    monkeypatch.delattr(Kernel, "_pack")
    processed = SamplingParams(max_tokens=3, top_k=5, repetition_penalty=1.1, logprobs=2, logprobs_mode="processed")
    for count in (1, 9):
        results = llm.generate([[token] for token in random_ids(count, count)], processed)
        assert all(result.outputs[0].logprobs for result in results)
    assert_right(llm, tiny("gemma2"))


def test_a_size_whose_capture_fails_runs_without_a_graph(rig, load, tiny, monkeypatch, caplog):
    trt, capture = rig(), EmulatedDevice.capture

    def fail_at_32(device, enqueue):
        if enqueue.args == (32,):
            raise CudaError("another thread waited for the device")
        return capture(device, enqueue)

    monkeypatch.setattr(EmulatedDevice, "capture", fail_at_32)
    llm = load("tensorrt")
    assert "steps of 32 rows will run without a CUDA graph, which is slower: another thread" in caplog.text
    assert_right(llm, tiny())
    assert trt.device.graph_launches > 0


def test_a_step_larger_than_a_plan_runs_in_pieces(rig, load, tiny, monkeypatch):
    rig()
    monkeypatch.setattr(plans, "MAX_PLAN_ROWS", 16)
    assert_right(load("tensorrt", max_num_tokens=40), tiny(), 40)


def test_large_steps_need_no_sizes_of_plan_but_the_small_steps():
    sizes = graphs.Buckets(8192).sizes
    pieces = {size % plans.MAX_PLAN_ROWS or plans.MAX_PLAN_ROWS for size in sizes}
    assert pieces < set(sizes) and len(pieces) == 13
    assert max(graphs.Buckets(8192).fit(rows) / rows for rows in range(2048, 8193)) < 1.25


@pytest.mark.parametrize(
    ("fraction", "headroom", "share"),
    [(0.25, 2**20, 0.25), (0.9, 2**20, 0.75), (0.9, 2**30, 0.5), (0.95, 2**20, 0.95)],
    ids=["the fraction", "the headroom", "half at least", "a raised fraction"],
)
def test_the_pool_takes_its_share_of_what_the_graphs_leave(rig, load, monkeypatch, fraction, headroom, share):
    trt, left = rig(), 2**22
    monkeypatch.setattr(executor, "GPU_HEADROOM", headroom)
    monkeypatch.setattr(EmulatedDevice, "graph_bytes", 2**20)
    load("cublas", kv_cache_config=KvCacheConfig(max_tokens=1))
    memory = trt.device.allocated + left
    monkeypatch.setattr(EmulatedDevice, "free_memory", lambda device: memory - device.allocated)
    llm = load("cublas", kv_cache_config=KvCacheConfig(free_gpu_memory_fraction=fraction))
    token_bytes = 3 * 2 * 2 * 16 * 4
    assert llm.stats()["kv_tokens_total"] * token_bytes == pytest.approx(share * left, rel=1e-3)
    assert trt.device.free_memory() == pytest.approx((1 - share) * left, rel=1e-2)
