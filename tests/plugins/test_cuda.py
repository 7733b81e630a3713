"""What can be checked of CUDA itself with no GPU: compilation, memory safety, and our calls into the libraries."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from logitrt.build.model.layer_spec import RouterSpec
from logitrt.plugins.attention.cuda import attention_defines
from logitrt.plugins.attention.kernel_specs import ATTENTION_CU, SLOT_TABLE_CU
from logitrt.plugins.attention.shape import AttentionShape
from logitrt.plugins.cuda import nvrtc
from logitrt.plugins.cuda.device import to_device, to_host
from logitrt.plugins.cuda.nvrtc import compile_kernels
from logitrt.plugins.cuda.source import PLUGINS, SCALAR_CODES
from logitrt.plugins.delta_net.cuda import delta_net_defines
from logitrt.plugins.delta_net.kernel_specs import DELTA_NET_CU
from logitrt.plugins.delta_net.shape import DeltaNetShape
from logitrt.plugins.elementwise.cuda import activation_defines, norm_defines
from logitrt.plugins.elementwise.kernel_specs import ACTIVATION_CU, CONVERT_CU, EMBED_CU, NORM_CU
from logitrt.plugins.gemm.cublas import Cublas, GemmShape
from logitrt.plugins.gemm.cuda import gemm_variant
from logitrt.plugins.gemm.experts import router_defines
from logitrt.plugins.gemm.experts_specs import EXPERTS_CU
from logitrt.plugins.gemm.formats import LinearFormat
from logitrt.plugins.gemm.kernel_specs import REORDER_CU
from logitrt.plugins.logprobs.kernel_specs import GATHER_CU, LOGPROBS_CU
from logitrt.plugins.lora.cuda import lora_defines
from logitrt.plugins.lora.kernel_specs import LORA_CU
from logitrt.plugins.lora.layout import LinearShape
from logitrt.plugins.sampling.kernel_specs import SAMPLING_CU
from logitrt.utils.arrays import DTYPES
from logitrt.utils.structs import int32_struct
from support.emulator.compiler import STAND_INS
from support.marks import long_except

ROOT = Path(__file__).parents[2]


ROUTERS = {
    "float32": (128, RouterSpec(experts_per_token=8, normalise=True, expert_scales=True)),
    "float16": (512, RouterSpec(experts_per_token=10)),
    "bfloat16": (256, RouterSpec(experts_per_token=8, scoring="sigmoid", selection_bias=True, num_groups=8)),
}


def variants():
    """Each .cu file, with the defines for each dtype."""
    yield SLOT_TABLE_CU, {}
    yield LOGPROBS_CU, {}  # logits are fp32 in every dtype
    yield SAMPLING_CU, {}
    yield gemm_variant("bfloat16", inputs=77)
    # Every feature at once. The usual shapes are compiled in test_spills.py.
    shape = AttentionShape(4, 2, 12, frequencies=(1.0,) * 3, window=512, cap=50.0, slopes=(1.0,) * 4, qk_norm="whole")
    for dtype, code in SCALAR_CODES.items():
        yield ATTENTION_CU, attention_defines(shape, dtype)
        yield EMBED_CU, {"SCALAR": code}
        yield GATHER_CU, {"SCALAR": code}
        yield REORDER_CU, {"SCALAR": code}
        yield CONVERT_CU, {"SCALAR": code, "SOURCE": 2 - code}
        yield NORM_CU, norm_defines(dtype, [2048], layer_norm=False)
        yield NORM_CU, norm_defines(dtype, [2048], layer_norm=True)
        yield ACTIVATION_CU, activation_defines(dtype, [2048], "silu", gated=True)
        yield ACTIVATION_CU, activation_defines(dtype, [2048], "gelu", gated=False)
        yield NORM_CU, norm_defines(dtype, [588], layer_norm=True)  # CLIP's patches
        yield ACTIVATION_CU, activation_defines(dtype, [3420], "silu", gated=True)  # Qwen2.5-VL's tower
        yield EXPERTS_CU, router_defines(dtype, *ROUTERS[dtype])
        yield gemm_variant(dtype, inputs=4096)
        for held_as in (LinearFormat("int4", 128), LinearFormat("fp8", 128), LinearFormat("mxfp4", 32)):
            if dtype == "float32" or held_as.kind == "int4":  # test_gemm.py compiles the others
                yield gemm_variant(dtype, inputs=4096, held_as=held_as)
        yield DELTA_NET_CU, delta_net_defines(DeltaNetShape(2, 6, 35, 128, 4, 1e-6), dtype)
        yield LORA_CU, lora_defines(dtype, [LinearShape(3072, 2048)])


@pytest.mark.parametrize("architecture", long_except([80, 89, 90, 120], 90))
def test_every_kernel_compiles_in_every_dtype(architecture):
    assert {PLUGINS / source.path for source, _ in variants()} == set(PLUGINS.rglob("*.cu"))
    for source, defines in variants():
        assert compile_kernels(source, defines, architecture).startswith(b"\x7fELF")


def test_a_compile_error_carries_the_compilers_words():
    with pytest.raises(RuntimeError, match=r"attention\.cu for sm_90.*undefined"):
        compile_kernels(ATTENTION_CU, {}, 90)


def test_the_kernel_cache_serves_a_file_until_what_python_gives_it_changes(monkeypatch):
    cubin = compile_kernels(SLOT_TABLE_CU, {}, 90)
    swapped = SLOT_TABLE_CU.structs | {"TableEdit": int32_struct("slot", "cell")}
    assert compile_kernels(replace(SLOT_TABLE_CU, structs=swapped), {}, 90) != cubin
    monkeypatch.delattr(nvrtc, "compile_with_report")
    assert compile_kernels(SLOT_TABLE_CU, {}, 90) == cubin


def library(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


def run_under_address_sanitizer(*selection):
    environment = {
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:alloc_dealloc_mismatch=0",
    }
    command = [sys.executable, "-m", "pytest", "-qxs", "--all", "-m", "host_kernels", *selection]
    run = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[:4000]


@pytest.mark.needs_compiler
def test_attention_and_the_logprob_kernels_pass_under_address_sanitizer():
    run_under_address_sanitizer(
        "tests/plugins/test_attention.py::test_a_prefix_is_shared_within_one_step_and_recomputing_does_not_write",
        "tests/plugins/test_lm_head.py::test_every_field_matches_float64",
    )


@pytest.mark.long
@pytest.mark.needs_compiler
def test_host_kernel_tests_pass_under_address_sanitizer():
    # Left out: thousands of launches along one path, and families whose kernels others use too.
    families = "(gemma3 or olmo2 or norm-after or alibi or mixtral-gptq or depth-scaled)"
    slow = "follow_the_processed or asking_for_processed or half_precision or test_guided or results_equal_a_fresh"
    slow += " or published_towers or test_gpu_images or (attention_sees and (gemma3 or large)) or test_gpu_adapters"
    run_under_address_sanitizer("-k", f"not ({slow}) and (not families_match or {families})")


DRIVER_CALLS = """
import contextlib, ctypes, itertools, numpy as np, pytest
from unittest.mock import Mock
from cuda.bindings import driver
from nvmath.bindings import cublasLt
from logitrt.plugins.gemm.cublas import Cublas, GemmShape
from logitrt.plugins.cuda.driver import CudaDevice, CudaError, Gpu
from logitrt.plugins.attention.kernel_specs import SLOT_TABLE_CU
from logitrt.plugins.cuda.device import to_device, to_host
from logitrt.plugins.cuda.kernel import KernelSpec, Output
from logitrt.plugins.cuda.offload import Offloader
from logitrt.runtime.backends import select as backends
from logitrt.runtime.config import EngineOptions

library, device = ctypes.CDLL("libcuda.so.1"), CudaDevice()
assert device.gpu == Gpu("Stand-in", 89, 2**34, 24, 13000) and device.free_memory() == 2**33
staged = device.allocate_pinned(3)
device.download(staged, to_device(device, np.array([4, 5, 6], np.int32)))
assert staged.tolist() == [4, 5, 6]
# The stand-in runs no kernel. It writes what it was given to the first argument.
spec = KernelSpec(SLOT_TABLE_CU, "echo", {"seen": Output("float64"), "integer": int, "real": float})
kernel = device.load_kernel(spec, {}, shared_bytes=70000)
seen = device.allocate(6, np.float64)
for stream in (None, 99):
    kernel(grid=3, block=64, stream=stream, real=0.5, integer=-2**40, seen=seen)
    assert to_host(device, seen).tolist() == [3, 64, 70000, stream or device.stream, -2**40, 0.5]

with device.fork() as side_stream:
    assert side_stream not in (0, device.stream)

def spoil_the_capture():
    library.cuCtxSynchronize()
    raise LookupError("a library's own error")

with pytest.raises(CudaError, match="CAPTURE_INVALIDATED.*a library's own error"):
    device.capture(spoil_the_capture)
with pytest.raises(CudaError, match="CAPTURE_INVALIDATED"):
    device.capture(library.cuCtxSynchronize)
with pytest.raises(ZeroDivisionError):
    device.capture(lambda: 1 / 0)
device.capture(lambda: None).close()
device.capture(kernel.prepare(grid=1, block=32, seen=seen, integer=0, real=0.0)).replay()
assert library.graphs_launched() == 1
device.synchronize_all_streams()
with pytest.raises(CudaError, match="cannot allocate 32,768 MiB on Stand-in.*OUT_OF_MEMORY"):
    device.allocate(2**35, np.uint8)

values = np.arange(2**19 + 1, dtype=np.int32)  # just over a granule
kept, dropped, offloader = to_device(device, values), to_device(device, values), Offloader(device)
held = library.resources_held()
offloader.offload(discard=[dropped])
assert library.resources_held() == held - 2
offloader.restore()
assert (to_host(device, kept) == values).all() and not to_host(device, dropped).any()
offloader.offload(discard=[])
offloader.restore([kept])  # so that closing meets a mapped range and an unmapped one

with device.temporary(16, np.int32) as scratch:
    held = library.resources_held()
    assert not to_host(device, scratch).any()
assert library.resources_held() == held - 1

# With no GPU there is no cuBLAS handle, so each call must be refused by the library, not by its bindings.
cublasLt.create = cublasLt.destroy = lambda *handle: 0
cublas, shape = Cublas(device), GemmShape(128, 16, "bfloat16", "float32")
with pytest.raises(cublasLt.cuBLASLtError, match="NOT_INITIALIZED"):
    cublas.has_algorithm(shape, 3)

def heuristic(handle, operation, weight, x, c, d, preference, count, results, found):
    asked.append(x)
    if x == cublas.matrix_layout("bfloat16", 5, 16):
        raise cublasLt.cuBLASLtError(15)
    ctypes.c_int32.from_address(found).value = x != cublas.matrix_layout("bfloat16", 6, 16)

asked, cublasLt.matmul_algo_get_heuristic = [], heuristic
assert [cublas.has_algorithm(shape, rows) for rows in (3, 5, 6)] == [True, False, False]
x = device.allocate((3, 16), "bfloat16")
weight = device.allocate((128, 16), "bfloat16")
out = device.allocate((3, 128), np.float32)
with pytest.raises(cublasLt.cuBLASLtError, match="NOT_INITIALIZED"):
    cublas.gemm(shape, num_rows=3, x=x, weight=weight, out=out)
with pytest.raises(TypeError, match="out of bfloat16"):
    cublas.gemm(shape, num_rows=3, x=x, weight=weight, out=x)
with pytest.raises(cublasLt.cuBLASLtError, match="NOT_INITIALIZED"):
    cublas.has_algorithm(shape, 1)  # the algorithm for two rows is checked for one
assert asked[-1] == cublas.matrix_layout("bfloat16", 2, 16)
device.close()
assert library.resources_held() == 0

# Loading leaves the thread in the context that it had, or in none, whether it succeeds or fails.
for before, outcome in itertools.product((0, 1234), (None, MemoryError)):
    driver.cuCtxSetCurrent(driver.CUcontext(before))
    backends.GpuExecutor = Mock(side_effect=outcome)
    with contextlib.suppress(MemoryError):
        backends.open_executor(Mock(), EngineOptions(backend="cublas"))
    assert backends.GpuExecutor.called and int(driver.cuCtxGetCurrent()[1]) == before
"""


@pytest.mark.needs_compiler
def test_driver_calls_get_through_cuda_python_and_nvmath(tmp_path):
    subprocess.run(
        [
            "gcc",
            "-D_GNU_SOURCE",
            "-shared",
            "-fPIC",
            "-Wl,-soname,libcuda.so.1",
            STAND_INS / "driver.c",
            "-olibcuda.so.1",
        ],
        cwd=tmp_path,
        check=True,
    )
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    subprocess.run([sys.executable, "-Xfaulthandler", "-c", DRIVER_CALLS], env=environment, check=True)
    probe = (
        "from logitrt.runtime.backends.select import tensorrt_unavailable_reason; print(tensorrt_unavailable_reason())"
    )
    said = subprocess.check_output([sys.executable, "-c", probe], env=environment | {"NO_DEVICE": "1"}, text=True)
    assert "no NVIDIA GPU is visible" in said and "NO_DEVICE" in said


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_cublas_gemm_keeps_an_fp32_output(open_device, dtype):
    device = open_device("gpu")
    rng = np.random.default_rng(0)
    x = rng.standard_normal((5, 96)).astype(DTYPES[dtype])
    weight = rng.standard_normal((256, 96)).astype(DTYPES[dtype])
    out = device.allocate((5, 256), np.float32)
    shape = GemmShape(256, 96, dtype, "float32")
    Cublas(device).gemm(shape, num_rows=5, x=to_device(device, x), weight=to_device(device, weight), out=out)
    np.testing.assert_allclose(to_host(device, out), x.astype(float) @ weight.astype(float).T, atol=1e-4)
