"""Opens ONNX Runtime sessions, with the settings and the shared memory arena that the CPU back end needs."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime

from logitrt.build.graphs.tape import FLOAT, GraphTape, as_output
from logitrt.plugins.lora.cpu import IS_ADAPTED, AdaptedRows
from logitrt.utils import resources
from logitrt.utils.arrays import Array

_MAX_TOTAL_THREADS = 1024
_LOG_ERRORS_ONLY = 3


class AdaptableSession:
    """A session that has optional inputs for the adapters of its linears, if the engine takes adapters."""

    def __init__(self, session: onnxruntime.InferenceSession) -> None:
        self._session = session
        self._outputs = [each.name for each in session.get_outputs()]
        names = [each.name for each in session.get_overridable_initializers() if each.name != IS_ADAPTED]
        self._terms = tuple(dict.fromkeys(name.rpartition(".")[0] for name in names))

    def run(self, inputs: dict[str, Array], adapted: AdaptedRows | None) -> dict[str, Array]:
        """The outputs, by name and in the graph's order."""
        outputs = self._session.run(self._outputs, inputs | adapted.inputs(self._terms) if adapted else inputs)
        return dict(zip(self._outputs, outputs, strict=True))


@cache
def _register_arena(pid: int) -> None:
    """One arena serves all our sessions.

    With an arena each, every layer would keep a step's activations. With none, malloc fragments by hundreds of MB.
    A forked child has another `pid`, and so replaces its parent's arena, whose lock may have been held at the fork.
    """
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    with suppress(RuntimeError):  # the application has registered its own, which will do
        onnxruntime.create_and_register_allocator(memory, None)


def open_sessions(graphs: list[bytes], weight_file: Path, packed: bool) -> list[onnxruntime.InferenceSession]:
    """A session for each graph, each with a thread pool of its own. None goes on using the file.

    One session that branched to each stage would need only one pool, but ONNX Runtime does not prepack the weights of
    a branch, and steps would take a third longer. Its process-wide pool would break the user's other sessions.
    """
    _register_arena(os.getpid())
    num_threads = _threads_for_each(len(graphs))
    sessions = []
    for graph in graphs:
        sessions.append(_open_session(graph, weight_file.resolve(), packed, num_threads))
        if packed:  # the next session would reuse little of what converting this one's matrices has freed
            resources.release_freed_memory()
    return sessions


def open_one_thread_session(graph: bytes, weight_file: Path) -> onnxruntime.InferenceSession:
    """It computes on the thread that calls it, and several may call at once."""
    _register_arena(os.getpid())
    return _open_session(graph, weight_file.resolve(), packed=False, num_threads=1)


def open_session_with(graph: bytes, weights: Mapping[str, Array], num_sessions: int) -> onnxruntime.InferenceSession:
    """The session copies `weights` into the initializers of those names. `num_sessions` share the limit on threads."""
    _register_arena(os.getpid())
    options = _session_options(_threads_for_each(num_sessions))
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in weights.values()]
    if values:
        options.add_external_initializers(list(weights), values)
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


def _threads_for_each(num_sessions: int) -> int:
    return resources.thread_count(limit=max(1, _MAX_TOTAL_THREADS // num_sessions))


def _session_options(num_threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = num_threads
    options.enable_mem_pattern = False  # it would keep a memory plan for every number of rows that it has seen
    options.log_severity_level = _LOG_ERRORS_ONLY
    entries = {
        "session.force_spinning_stop": "1",  # or each pool would go on spinning, and slow the next
        "session.use_env_allocators": "1",  # the shared arena
        "session.use_device_allocator_for_initializers": "1",  # weights stay out of the arena
        # Or a 16-bit matrix that is over 1 GB in fp32 would stay mapped, and be converted again in every step.
        "optimization.constant_folding_max_output_size_in_bytes": str(2**60),
    }
    for name, value in entries.items():
        options.add_session_config_entry(name, value)
    return options


def _open_session(graph: bytes, weight_file: Path, packed: bool, num_threads: int) -> onnxruntime.InferenceSession:
    options = _session_options(num_threads)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(weight_file.parent))
    if packed:
        # What ONNX Runtime does not prepack stays mapped, and for packed matrices that depends on the processor.
        # From a buffer it copies everything. Other models do without that, as it would slow their loading by a tenth.
        content = np.memmap(weight_file, np.uint8, "r")
        options.add_external_initializers_from_files_in_memory([weight_file.name], [content], [len(content)])
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


class Arena:
    """The shared arena outlives its sessions. It gives its free memory back only at the end of a session's run."""

    def __init__(self) -> None:
        _register_arena(os.getpid())
        tape = GraphTape()
        x = ir.val("x", FLOAT, [1])
        graph = tape.serialize([x], [as_output(tape.emit("Neg", x), "y")])
        self._session = onnxruntime.InferenceSession(graph, _session_options(num_threads=1), ["CPUExecutionProvider"])

    def shrink(self) -> None:
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        self._session.run(None, {"x": np.zeros(1, np.float32)}, options)
