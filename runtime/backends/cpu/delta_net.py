"""Runs the delta net's recurrence in ONNX Runtime, on the states where they lie."""

import logging
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from logitrt.build.graphs.onnx_delta_net import recur_graph
from logitrt.plugins.delta_net.cpu import Recur, Steps, panels_per_key_head, recur
from logitrt.plugins.delta_net.shape import DeltaNetShape
from logitrt.runtime.backends.cpu.sessions import open_one_thread_session
from logitrt.utils.arrays import Array

logger = logging.getLogger("logitrt")


def open_recur(shape: DeltaNetShape, weight_file: Path) -> Recur:
    """The fastest `recur` that this ONNX Runtime has."""
    try:
        session = open_one_thread_session(recur_graph(panels_per_key_head(shape)), weight_file)
    except Fail as error:
        if "is not a registered" not in str(error):  # the operator came in 1.25.1, and was vectorised in 1.30
            raise
        logger.warning(
            "onnxruntime %s has no kernel for delta-net layers, so they run in NumPy, several times slower; "
            "upgrade it to 1.30 or later",
            onnxruntime.__version__,
        )
        return recur
    return partial(_run, session)


def _run(session: onnxruntime.InferenceSession, steps: Steps, before: Array, after: Array) -> Array:
    assert after.flags.c_contiguous
    inputs = {name: np.ascontiguousarray(array) for name, array in zip(Steps._fields, steps, strict=True)}
    read = np.empty(steps.values.shape, np.float32)
    binding = session.io_binding()
    for name, array in (inputs | {"before": before}).items():
        binding.bind_cpu_input(name, array)
    for name, array in (("read", read), ("after", after)):
        binding.bind_output(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
    session.run_with_iobinding(binding)
    return read
