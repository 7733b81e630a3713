"""Chooses a back end, and opens it."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

from logitrt.build.engine_folder import EngineFolder
from logitrt.build.plans import TensorRtError, import_tensorrt
from logitrt.plugins.cuda import CudaDevice, CudaError, find_gpu, has_driver
from logitrt.runtime.backends.cublas import CublasStages
from logitrt.runtime.backends.gpu.executor import GpuExecutor
from logitrt.runtime.backends.tensorrt import TensorRtStages
from logitrt.runtime.determinism import check_determinism
from logitrt.runtime.executor import Executor
from logitrt.runtime.options import EngineOptions

logger = logging.getLogger("logitrt")


@dataclass(frozen=True)
class BackendChoice:
    backend: str
    reason: str


def gpu_obstacle() -> str | None:
    """Why no GPU back end can run here, if none can."""
    try:
        return find_gpu().obstacle
    except CudaError as error:
        return str(error)


def tensorrt_obstacle() -> str | None:
    if obstacle := gpu_obstacle():
        return obstacle
    try:
        trt = import_tensorrt()
    except TensorRtError as error:
        return str(error)
    version = tuple(int(part) for part in trt.__version__.split(".")[:2])
    if trt.__name__ == "tensorrt_rtx" and version >= (1, 7) and find_gpu().architecture == 90:
        return f"TensorRT-RTX {trt.__version__} refuses Hopper GPUs; install 'tensorrt-rtx<1.7'"
    return None


def _obstacle(backend: str, options: EngineOptions) -> str | None:
    if backend == "tensorrt":
        varies = "TensorRT cannot keep deterministic=True" if options.deterministic else None
        return tensorrt_obstacle() or varies
    if backend == "cublas":
        return gpu_obstacle() or (None if find_spec("nvmath") else "nvmath-python is missing; install the `cuda` extra")
    if os.environ.get("LOGITRT_REQUIRE_GPU", "0") not in ("", "0") and options.backend == "auto":
        return "LOGITRT_REQUIRE_GPU needs a GPU"
    return None if options.dtype in (None, "float32") else f"dtype={options.dtype!r} needs a GPU"


def choose_backend(options: EngineOptions, tensorrt_failure: str | None = None) -> BackendChoice:
    """The first that can do what was asked. A back end asked for by name never falls back."""
    if options.backend != "auto":
        if obstacle := _obstacle(options.backend, options):
            raise ValueError(
                f"backend={options.backend!r} is not available: {obstacle}; leave backend out to pick one that is"
            )
        return BackendChoice(options.backend, "it was asked for")
    obstacles: dict[str, None] = {}
    for backend in ("tensorrt", "cublas", "onnxruntime"):
        obstacle = (backend == "tensorrt" and tensorrt_failure) or _obstacle(backend, options)
        if obstacle is None:
            return BackendChoice(
                backend, "; ".join(obstacles) or f"found {find_gpu().name} and {import_tensorrt().__name__}"
            )
        obstacles[obstacle] = None
    *why, need = obstacles
    raise ValueError(f"{need}, but {'; '.join(why)}; leave it out to run in float32 on the CPU")


def _open(backend: str, engine: EngineFolder, options: EngineOptions) -> Executor:
    executor: Executor
    close: Callable[[], None] | None = None
    try:
        if backend == "onnxruntime":
            from logitrt.runtime.backends.onnxruntime import OnnxRuntimeExecutor

            executor = OnnxRuntimeExecutor(engine, options)
        else:
            device = CudaDevice()
            close, stages = device.close, TensorRtStages if backend == "tensorrt" else CublasStages
            executor = GpuExecutor(device, engine, options, partial(stages, device, engine))
        if options.deterministic:
            check_determinism(executor, engine.spec.vocab_size, backend)
    except BaseException:
        if close:
            close()
        raise
    return executor


def open_executor(engine: EngineFolder, options: EngineOptions) -> tuple[str, Executor]:
    choice = choose_backend(options)
    try:
        executor = _open(choice.backend, engine, options)
    except TensorRtError as error:
        if options.backend != "auto":
            raise
        choice = choose_backend(options, tensorrt_failure=str(error))
        executor = _open(choice.backend, engine, options)
    gpu_unused = options.backend == "auto" and choice.backend == "onnxruntime" and has_driver()
    logger.log(
        logging.WARNING if gpu_unused else logging.INFO, "using the %s back end: %s", choice.backend, choice.reason
    )
    return choice.backend, executor
