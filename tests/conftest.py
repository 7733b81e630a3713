import os
import platform
import shutil
import time
from contextlib import ExitStack, closing
from functools import cache

import pytest

from logitrt import LLM, KvCacheConfig
from logitrt.plugins.cuda import CudaDevice
from logitrt.runtime.backends import tensorrt_obstacle
from support import checkpoints
from support.host_device import HostDevice


def pytest_collection_modifyitems(items):
    # The longest files go first, so that parallel workers end together.
    items.sort(key=lambda item: item.path.name not in ("test_cuda.py", "test_gpu_executor.py"))
    obstacle = tensorrt_obstacle()
    can_host = platform.system() == "Linux" and platform.machine() == "x86_64" and shutil.which("g++")
    for item in items:
        if obstacle and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason=obstacle))
        if not can_host and any(map(item.get_closest_marker, ("host_kernels", "needs_compiler"))):
            item.add_marker(pytest.mark.skip(reason="running kernels on the host needs g++ on x86-64 Linux"))


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    os.environ["LOGITRT_CACHE"] = str(folder)
    yield
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny checkpoint, by its name in `checkpoints.CONFIGS`. Shared: copy it before changing it."""

    @cache
    def make(name="llama", **options):
        return checkpoints.save_checkpoint(tmp_path_factory.mktemp(name), checkpoints.CONFIGS[name], **options)

    return make


@pytest.fixture
def checkpoint(tiny, tmp_path):
    """A tiny Llama that the test may damage."""
    return shutil.copytree(tiny(), tmp_path / "checkpoint")


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny(), backend="onnxruntime") as opened:
        yield opened


@pytest.fixture
def open_llm():
    """Opens LLMs, on the CPU unless told otherwise. At the end none may hold a request or a slot."""
    opened = []

    def open_one(model, **options):
        opened.append(LLM(model, **{"backend": "onnxruntime", **options}))
        return opened[-1]

    yield open_one
    for each in opened:
        deadline = time.monotonic() + 10
        while (
            held := sum(each.stats()[k] for k in ("running", "waiting", "kv_tokens_used"))
        ) and time.monotonic() < deadline:
            time.sleep(0.01)
        each.shutdown()
        assert not held


@pytest.fixture
def open_device():
    """Opens a "host" or a "gpu" device."""
    with ExitStack() as stack:
        yield lambda kind: stack.enter_context(closing(HostDevice() if kind == "host" else CudaDevice()))


@pytest.fixture
def rig(monkeypatch):
    host_tensorrt = pytest.importorskip("support.host_tensorrt")
    return lambda **options: host_tensorrt.Rig(monkeypatch, **options)


@pytest.fixture(
    params=[pytest.param("host", marks=pytest.mark.host_kernels), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def somewhere(request):
    if request.param == "host":
        request.getfixturevalue("rig")()


@pytest.fixture(params=["tensorrt", "cublas"])
def open_gpu(request, somewhere, open_llm):
    defaults = {"backend": request.param, "dtype": "float32", "max_num_tokens": 64, "max_batch_size": 8}
    return lambda model, pool=2000, **options: open_llm(
        model, kv_cache_config=KvCacheConfig(max_tokens=pool), **defaults | options
    )


@pytest.fixture(
    params=["cpu", pytest.param("host", marks=pytest.mark.host_kernels), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def open_anywhere(request, open_llm):
    """On the CPU, and on the GPU executor, which runs a step ahead of the host."""
    if request.param == "host":
        request.getfixturevalue("rig")()
    defaults = {
        "backend": "onnxruntime" if request.param == "cpu" else "cublas",
        "dtype": "float32",
        "max_num_tokens": 64,
    }
    return lambda model, pool=2000, **options: open_llm(
        model, kv_cache_config=KvCacheConfig(max_tokens=pool), **defaults | options
    )
