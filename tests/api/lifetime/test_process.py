"""Forks, interruptions, exits and memory. Each needs a process of its own, which `support.lifetime` gives it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from logitrt import LLM
from logitrt.build.builder import open_model
from logitrt.plugins.cuda import driver
from support.checkpoints import CONFIGS, save_checkpoint

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they fork, and read glibc's use of memory")


def run(program, checkpoint, status=0):
    command = [sys.executable, "-m", "support.lifetime", program, open_model(checkpoint).path]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ORT_")}
    tests = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=tests, env=environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (status, "done\n"), done.stderr
    assert "Exception ignored" not in done.stderr
    return done.stderr


def test_a_forked_child_gets_errors_and_leaves_its_parent_unharmed(tiny):
    run("fork", tiny())


def test_ctrl_c_aborts_a_call_and_exit_does_not_wait_for_requests(tiny):
    assert run("interrupt", tiny(), status=-2).endswith("KeyboardInterrupt\n")


def test_memory_threads_and_descriptors_go_back(tmp_path, monkeypatch):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8}  # 126 MB in fp32
    checkpoint = save_checkpoint(tmp_path, CONFIGS["llama"] | sizes, dtype="bfloat16")
    run("memory", checkpoint)
    # glibc keeps 2 MB in each arena that an engine's thread has used, which would pass for a leak until all have been.
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    run("repeats", checkpoint)


@pytest.mark.parametrize("backend", ["auto", "cublas", "tensorrt"])
def test_a_gpu_is_refused_if_cuda_was_initialised_before_the_fork(tiny, monkeypatch, backend):
    cuda = pytest.importorskip("cuda.bindings.driver")
    monkeypatch.setattr(driver, "has_driver", lambda: True)
    monkeypatch.setattr(driver, "_IMPORTING_PID", os.getppid())
    monkeypatch.setattr(cuda, "cuInit", lambda flags: (cuda.CUresult.CUDA_ERROR_NOT_INITIALIZED,))
    with pytest.raises(ValueError, match=r"initialised before this process was forked.*'spawn'"):
        LLM(tiny(), backend=backend)
    with LLM(tiny(), backend="onnxruntime") as llm:
        assert llm.generate("Hi").finished
