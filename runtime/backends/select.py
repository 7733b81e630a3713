"""Chooses a back end, and opens it."""

import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from types import ModuleType

from logitrt.build.engine.faults import warn_of_float16
from logitrt.build.engine.folder import EngineFolder
from logitrt.build.graphs.tensorrt import TensorRtError, import_tensorrt
from logitrt.plugins.cuda.driver import (
    CudaDevice,
    CudaError,
    CudaForkError,
    find_gpu,
    has_driver,
    keeping_current_context,
)
from logitrt.runtime.backends.base import Executor
from logitrt.runtime.backends.determinism import check_adapter_determinism, check_determinism
from logitrt.runtime.backends.gpu.checks.stages import AccuracyError
from logitrt.runtime.backends.gpu.cublas import CublasStages
from logitrt.runtime.backends.gpu.executor import GpuExecutor
from logitrt.runtime.backends.gpu.tensorrt import TensorRtStages
from logitrt.runtime.config import EngineOptions

logger = logging.getLogger("logitrt")
BACKENDS_IN_ORDER = ("tensorrt", "cublas", "onnxruntime")
# NVIDIA's support matrix for TensorRT-RTX: each compute capability, and the first release that lists it.
# Full TensorRT supports every GPU that we do.
_RTX_SUPPORTED_SINCE = {86: (1, 0), 89: (1, 0), 120: (1, 0), 121: (1, 5)}


@dataclass(frozen=True)
class BackendChoice:
    backend: str
    reason: str


def gpu_unavailable_reason() -> str | None:
    """Why no GPU back end can run here, if none can."""
    try:
        return find_gpu().unavailable_reason
    except CudaError as error:
        return str(error)


def _release(trt: ModuleType) -> tuple[int, ...]:
    return tuple(int(part) for part in trt.__version__.split(".")[:2])


def tensorrt_unavailable_reason() -> str | None:
    if unavailable_reason := gpu_unavailable_reason():
        return unavailable_reason
    try:
        trt = import_tensorrt()
    except TensorRtError as error:
        return str(error)
    if trt.__name__ == "tensorrt_rtx" and _release(trt) >= (1, 7) and find_gpu().architecture == 90:
        return f"TensorRT-RTX {trt.__version__} refuses Hopper GPUs; install logitrt's `tensorrt` extra"
    return None


def _unsupported_reason() -> str | None:
    """Why `auto` passes over a TensorRT that would run here."""
    trt = import_tensorrt()
    gpu = find_gpu()
    since = _RTX_SUPPORTED_SINCE.get(gpu.architecture)
    if trt.__name__ != "tensorrt_rtx" or (since and _release(trt) >= since):
        return None
    return (
        f"NVIDIA does not support TensorRT-RTX {trt.__version__} on {gpu.name} "
        f"(compute capability {gpu.architecture / 10}); for TensorRT here, install logitrt's `tensorrt` extra"
    )


def unavailable_reason(backend: str, options: EngineOptions) -> str | None:
    """Why `backend` will not be used with these options, as far as is known before a model loads."""
    is_auto = options.backend == "auto"
    if backend == "tensorrt":
        if unavailable_reason := tensorrt_unavailable_reason():
            return unavailable_reason
        if options.deterministic:
            return "TensorRT cannot keep deterministic=True"
        if options.max_loras and not find_spec("nvmath"):
            return "enable_lora=True needs nvmath-python, which is missing; install the `cuda` extra"
        return _unsupported_reason() if is_auto else None
    if backend == "cublas":
        return gpu_unavailable_reason() or (
            None if find_spec("nvmath") else "nvmath-python is missing; install the `cuda` extra"
        )
    if is_auto and os.environ.get("LOGITRT_REQUIRE_GPU", "0") not in ("", "0"):
        return "LOGITRT_REQUIRE_GPU needs a GPU"
    return None if options.dtype in (None, "float32") else f"dtype={options.dtype!r} needs a GPU"


def _refuse_gpu_after_fork() -> None:
    """The parent had a GPU, so falling back to the CPU would be a surprise."""
    try:
        find_gpu()
    except CudaForkError as error:
        raise ValueError(
            f"{error}; start workers with multiprocessing's 'spawn' method, or pass backend='onnxruntime' for the CPU"
        ) from None
    except CudaError:
        return


def choose_backend(options: EngineOptions, failures: Mapping[str, str] | None = None) -> BackendChoice:
    """The first that can do what was asked, and is not among the `failures` to load. No timing has a say.

    A back end asked for by name never falls back.
    """
    if options.backend != "onnxruntime":
        _refuse_gpu_after_fork()
    if options.backend != "auto":
        if reason := unavailable_reason(options.backend, options):
            raise ValueError(
                f"backend={options.backend!r} is not available: {reason}; leave backend out to pick one that is"
            )
        return BackendChoice(options.backend, "it was asked for")
    reasons: dict[str, None] = {}
    for backend in BACKENDS_IN_ORDER:
        reason = (failures or {}).get(backend) or unavailable_reason(backend, options)
        if reason is None:
            return BackendChoice(
                backend, "; ".join(reasons) or f"found {find_gpu().name} and {import_tensorrt().__name__}"
            )
        reasons[reason] = None
    *why, need = reasons
    raise ValueError(f"{need}, but {'; '.join(why)}; leave it out to run in float32 on the CPU")


def auto_goes_on_after(backend: str, error: Exception) -> bool:
    """Whether `auto` tries the next back end after this failure to load.

    A CUDA error under TensorRT may be TensorRT's own. Under cuBLAS it is the GPU's, and the CPU must not hide it.
    """
    if isinstance(error, AccuracyError):
        return True
    return backend == "tensorrt" and isinstance(error, TensorRtError | CudaError)


def _open_on_gpu(backend: str, engine: EngineFolder, options: EngineOptions) -> Executor:
    with keeping_current_context(), ExitStack() as on_failure:
        device = CudaDevice()
        on_failure.callback(device.close)
        stages = TensorRtStages if backend == "tensorrt" else partial(CublasStages, deterministic=options.deterministic)
        try:
            executor = GpuExecutor(device, engine, options, partial(stages, device, engine))
        except AccuracyError as error:
            raise AccuracyError(f"the {backend} back end gives wrong values on {device.gpu.name}: {error}") from None
        if options.deterministic:
            check_determinism(executor, engine.spec.vocab_size, backend)
            check_adapter_determinism(executor, engine.spec, backend)
        on_failure.pop_all()
    return executor


def _open(backend: str, engine: EngineFolder, options: EngineOptions) -> Executor:
    if backend != "onnxruntime":
        return _open_on_gpu(backend, engine, options)
    from logitrt.runtime.backends.cpu.executor import OnnxRuntimeExecutor

    executor = OnnxRuntimeExecutor(engine, options)
    if options.deterministic:
        check_determinism(executor, engine.spec.vocab_size, backend)
        check_adapter_determinism(executor, engine.spec, backend)
    return executor


def open_executor(engine: EngineFolder, options: EngineOptions) -> tuple[str, Executor]:
    """The executor is checked and warm: no step will compile or capture anything."""
    failures: dict[str, str] = {}
    while True:
        choice = choose_backend(options, failures)
        try:
            executor = _open(choice.backend, engine, options)
            break
        except Exception as error:
            if options.backend == "auto" and auto_goes_on_after(choice.backend, error):
                failures[choice.backend] = str(error)
            elif isinstance(error, AccuracyError):
                raise AccuracyError(f"{error}; choose another dtype, or leave backend out") from None
            else:
                raise
    gpu_unused = options.backend == "auto" and choice.backend == "onnxruntime" and has_driver()
    level = logging.WARNING if gpu_unused or failures else logging.INFO
    logger.log(level, "using the %s back end: %s", choice.backend, choice.reason)
    if choice.backend != "onnxruntime" and options.dtype is None:
        warn_of_float16(engine)
    return choice.backend, executor
