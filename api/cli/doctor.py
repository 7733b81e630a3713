"""`logitrt doctor`."""

import platform
from importlib.metadata import PackageNotFoundError, version

import click

from logitrt import __version__
from logitrt.api.cli.common import plain_errors
from logitrt.build.plans import TensorRtError, import_tensorrt
from logitrt.plugins.cuda import CudaError, find_gpu, has_driver
from logitrt.plugins.disk_cache import cache_root
from logitrt.plugins.tensorrt_plugin import accepts_plugins
from logitrt.runtime.backends import choose_backend, host
from logitrt.runtime.options import EngineOptions


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


@click.command()
@plain_errors
def doctor() -> None:
    """Say what GPU, driver and TensorRT are here, which back end would run, and what to install."""
    lines = {"logitrt": f"{__version__} on Python {platform.python_version()}"}
    try:
        gpu = find_gpu()
        lines["GPU"] = f"{gpu.name}, compute capability {gpu.architecture / 10}, {gpu.memory / 2**30:.0f} GiB"
        lines["Driver"] = f"supports CUDA {gpu.driver_text}"
    except CudaError as error:
        lines["GPU"], lines["Driver"] = f"none: {error}", "installed" if has_driver() else "not found"
    try:
        trt = import_tensorrt()
        where = "in" if accepts_plugins(trt) else "beside"
        lines["TensorRT"] = f"{trt.__name__} {trt.__version__}; the logprob plugin runs {where} the head engine"
    except TensorRtError as error:
        lines["TensorRT"] = f"none: {error}"
    lines["cuda-python"] = _version("cuda-bindings")
    lines["nvmath-python"] = _version("nvmath-python")
    lines["ONNX Runtime"] = f"{_version('onnxruntime')}, {host.thread_count()} threads"
    lines["Cache"] = str(cache_root())
    choice = choose_backend(EngineOptions())
    lines["Back end"] = f"{choice.backend}: {choice.reason}"
    if choice.backend == "tensorrt":
        lines["To install"] = "nothing"
    elif has_driver():
        lines["To install"] = 'for this GPU, what the line above names; from a checkout, pip install ".[rtx]"'
    else:
        lines["To install"] = 'nothing for the CPU. For an NVIDIA GPU: driver 580 or later, and pip install ".[rtx]"'
    for name, value in lines.items():
        click.echo(f"{name:<14} {value}")
