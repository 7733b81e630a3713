import os
import platform
import shutil
import time
from contextlib import ExitStack, closing
from functools import cache
from types import SimpleNamespace

import pytest

from logitrt import LLM, KvCacheConfig
from logitrt.build.graphs.tensorrt import import_tensorrt
from logitrt.plugins.cuda.driver import CudaDevice
from logitrt.runtime.backends import select as backends
from logitrt.runtime.backends.gpu.checks.stages import AccuracyError
from logitrt.runtime.config import EngineOptions
from support import checkpoints, new_families, quirks, reference, vision_models
from support.emulator.device import EmulatedDevice

OWN_PACKAGES = ("logitrt", "support", "benchmarks")
GPU_POOL_TOKENS = 2**14  # the default pool would take most of a card that other tests are using


class ModuleOfGpuRun(pytest.Module):
    """A GPU host often lacks some of the `dev` extra. A file that needs a missing package is skipped there."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            cause = error.__cause__
            if not isinstance(cause, ModuleNotFoundError) or cause.name.startswith(OWN_PACKAGES):
                raise
            pytest.skip(f"{self.path.name} needs {cause.name}", allow_module_level=True)


def pytest_pycollect_makemodule(module_path, parent):
    if parent.config.option.markexpr.startswith("gpu"):
        return ModuleOfGpuRun.from_parent(parent, path=module_path)
    return None


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="Also run the tests marked `long`, which CI leaves out.")


def is_long(item):
    """A GPU makes short work of any case."""
    return item.get_closest_marker("long") and not item.get_closest_marker("gpu")


def pytest_collection_modifyitems(config, items):
    if not config.option.all:
        config.hook.pytest_deselected(items=list(filter(is_long, items)))
        items[:] = [item for item in items if not is_long(item)]
    # The longest files go first, so that parallel workers end together.
    items.sort(key=lambda item: item.path.name not in ("test_cuda.py", "test_gpu_executor.py"))
    unavailable_reason = backends.gpu_unavailable_reason()
    can_host = platform.system() == "Linux" and platform.machine() == "x86_64" and shutil.which("g++")
    for item in items:
        if unavailable_reason and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason=unavailable_reason))
        if not can_host and any(map(item.get_closest_marker, ("host_kernels", "needs_compiler"))):
            item.add_marker(pytest.mark.skip(reason="running kernels on the host needs g++ on x86-64 Linux"))


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("cache")
    # A compiled kernel's key covers its source and its compiler, so all workers and later runs can share it.
    for kind in ("kernels", "host-kernels"):
        (folder / kind).symlink_to(pytestconfig.cache.mkdir(kind))
    os.environ["LOGITRT_CACHE"] = str(folder)
    yield
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny checkpoint, by its name in `CONFIGS` or `NEW_CONFIGS`. Copy it before changing it."""
    configs = checkpoints.CONFIGS | new_families.NEW_CONFIGS

    @cache
    def make(name="llama", **options):
        return checkpoints.save_checkpoint(tmp_path_factory.mktemp(name), configs[name], **options)

    return make


@pytest.fixture(scope="session")
def vision_checkpoint(tmp_path_factory):
    """The folder of a tiny checkpoint, by its name in `VISION_MODELS`. Shared: copy it before changing it."""
    return cache(lambda name: vision_models.save_vision_checkpoint(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def checkpoint(tiny, tmp_path):
    """A tiny Llama that the test may damage."""
    return shutil.copytree(tiny(), tmp_path / "checkpoint")


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny(), backend="onnxruntime") as opened:
        yield opened


@pytest.fixture(scope="module", params=quirks.TOKENIZERS)
def quirky(request, tiny):
    """A tiny Llama with each quirky tokenizer: its `folder`, its `llm`, and its tokenizer in transformers, `hf`."""
    import transformers

    folder = quirks.add_end_token(tiny(tokenizer=quirks.TOKENIZERS[request.param]))
    hf = transformers.AutoTokenizer.from_pretrained(folder)
    with LLM(folder, backend="onnxruntime") as opened:
        yield SimpleNamespace(name=request.param, folder=folder, llm=opened, hf=hf)


@pytest.fixture
def open_llm(request):
    """Opens LLMs, on the CPU unless told otherwise. At the end none may hold a request or a slot."""
    opened = []

    def open_one(model, **options):
        backend = options.setdefault("backend", "onnxruntime")
        if request.node.get_closest_marker("gpu"):
            if backend != "auto" and (reason := backends.unavailable_reason(backend, EngineOptions(backend=backend))):
                pytest.skip(reason)
            options.setdefault("kv_cache_config", KvCacheConfig(max_tokens=GPU_POOL_TOKENS))
        opened.append(LLM(model, **options))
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
def open_float32(open_llm, monkeypatch):
    """Opens LLMs in float32, unless told otherwise.

    TensorRT-RTX alone may refuse that, for rounding to TF32. The test then goes on in float16, `is_half` is set, and
    the reference's default tolerance follows from the error of transformers in float16.
    """

    def open_one(model, checkpoint=None, **options):
        """`checkpoint` is what transformers can load, if `model` is an engine folder."""
        if options.setdefault("dtype", "float32") != "float32":
            return open_llm(model, **options)
        try:
            return open_llm(model, **options)
        except AccuracyError as error:
            assert "tensorrt back end" in str(error) and "float32 allows" in str(error)
            assert import_tensorrt().__name__ == "tensorrt_rtx"
        open_one.is_half = True
        monkeypatch.setattr(reference, "TOLERANCE", reference.half_tolerance(checkpoint or model, "float16"))
        return open_llm(model, **options | {"dtype": "float16"})

    open_one.is_half = False
    return open_one


@pytest.fixture
def open_device():
    """Opens a "host" or a "gpu" device."""
    with ExitStack() as stack:
        yield lambda kind: stack.enter_context(closing(EmulatedDevice() if kind == "host" else CudaDevice()))


@pytest.fixture
def rig(monkeypatch):
    host_tensorrt = pytest.importorskip("support.emulator.tensorrt")
    return lambda **options: host_tensorrt.Rig(monkeypatch, **options)


@pytest.fixture(
    params=[pytest.param("host", marks=pytest.mark.host_kernels), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def somewhere(request):
    if request.param == "host":
        request.getfixturevalue("rig")()


@pytest.fixture(params=["tensorrt", "cublas"])
def open_gpu(request, somewhere, open_float32):
    defaults = {"backend": request.param, "max_num_tokens": 64, "max_batch_size": 8}
    return lambda model, pool=2000, **options: open_float32(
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
