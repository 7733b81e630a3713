"""Chooses a back end, and opens it."""

import logging
from dataclasses import dataclass

from logitrt.build.engine_folder import EngineFolder
from logitrt.build.plans import TensorRtError, import_tensorrt
from logitrt.plugins.cuda import CudaError, find_gpu, has_driver
from logitrt.runtime.executor import Executor
from logitrt.runtime.options import EngineOptions

logger = logging.getLogger("logitrt")


@dataclass(frozen=True)
class Choice:
    backend: str
    reason: str


def tensorrt_obstacle() -> str | None:
    """Why the TensorRT back end cannot run here, if it cannot."""
    try:
        gpu = find_gpu()
        if gpu.obstacle:
            return gpu.obstacle
        trt = import_tensorrt()
    except (CudaError, TensorRtError) as error:
        return str(error)
    version = tuple(int(part) for part in trt.__version__.split(".")[:2])
    if trt.__name__ == "tensorrt_rtx" and version >= (1, 7) and gpu.architecture == 90:
        return f"TensorRT-RTX {trt.__version__} refuses Hopper GPUs; install 'tensorrt-rtx<1.7'"
    return None


def choose_backend(backend: str, dtype: str | None) -> Choice:
    """A back end asked for by name never falls back."""
    if backend == "onnxruntime":
        return Choice(backend, "it was asked for")
    obstacle = tensorrt_obstacle()
    if obstacle is None:
        return Choice("tensorrt", f"found {find_gpu().name} and {import_tensorrt().__name__}")
    if backend == "tensorrt":
        raise ValueError(f"backend='tensorrt' is not available: {obstacle}; backend='onnxruntime' runs on the CPU")
    if dtype not in (None, "float32"):
        raise ValueError(f"dtype={dtype!r} needs a GPU, but {obstacle}; leave dtype out to run in float32 on the CPU")
    return Choice("onnxruntime", obstacle)


def open_executor(engine: EngineFolder, options: EngineOptions) -> tuple[str, Executor]:
    choice = choose_backend(options.backend, options.dtype)
    if choice.backend == "tensorrt":
        from logitrt.runtime.backends.tensorrt import open_tensorrt

        try:
            executor = open_tensorrt(engine, options)
        except TensorRtError as error:
            if options.backend == "tensorrt" or options.dtype not in (None, "float32"):
                raise
            choice = Choice("onnxruntime", str(error))
        else:
            logger.info("using the tensorrt back end: %s", choice.reason)
            return choice.backend, executor
    from logitrt.runtime.backends.onnxruntime import OnnxRuntimeExecutor

    gpu_unused = options.backend == "auto" and has_driver()
    logger.log(logging.WARNING if gpu_unused else logging.INFO, "using the onnxruntime back end: %s", choice.reason)
    return choice.backend, OnnxRuntimeExecutor(engine, options)
