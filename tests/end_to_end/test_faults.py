"""A full disk, a failing step and a full device: each gets a clear error, and loses nothing."""

import json
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from logitrt import EngineError, GuidedDecodingParams, KvCacheConfig, SamplingParams
from logitrt.build.builder import build_engine
from logitrt.plugins.cuda.driver import CudaDevice, CudaError, find_gpu
from support.emulator.device import EmulatedDevice
from support.marks import long_except
from support.reference import assert_matches, random_ids


def command(module, *arguments, room=None):
    """With `room`, the system lets no file grow past so many bytes, and cuts the write that would."""
    program = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room or resource.RLIM_INFINITY},) * 2); "
    program += f"from logitrt.api.{module} import main; main()"
    run = subprocess.run(
        [sys.executable, "-PBc", program, *map(str, arguments), "--backend", "onnxruntime"],
        capture_output=True,
        text=True,
    )
    assert run.returncode == bool(room) and "Traceback" not in run.stderr, run.stderr
    return run.stderr


@pytest.mark.parametrize("room", [12_000, 100_000], ids=["in the tokenizer", "in the weights"])
def test_a_full_disk_during_a_build_keeps_the_old_engine(open_llm, tiny, tmp_path, room):
    engine = build_engine(tiny("gpt2"), tmp_path / "engine", backend="onnxruntime")
    assert f"no room to write {engine}" in command("cli.build_engine", tiny(), "-o", engine, room=room)
    assert list(tmp_path.iterdir()) == [engine]
    assert_matches(tiny("gpt2"), open_llm(engine).generate([5, 6], logprobs=1), top=1)


@pytest.mark.long
def test_a_full_temporary_folder_is_named(tiny, tmp_path):
    assert "set TMPDIR" in command("cli.build_engine", tiny(), "-o", tmp_path / "engine", room=3000)


@pytest.mark.parametrize("name", long_except(["out.jsonl", "out.parquet"], "out.jsonl"))
def test_a_full_disk_during_scoring_resumes_to_the_same_file(tiny, tmp_path, name):
    engine, source = build_engine(tiny(), tmp_path / "engine", backend="onnxruntime"), tmp_path / "rows.jsonl"
    source.write_text("".join(json.dumps({"text": f"row {at} of many"}) + "\n" for at in range(300)))
    arguments = ("cli", "score", engine, source, "--deterministic", "-o")
    assert f"no room to write {tmp_path / name}" in command(*arguments, tmp_path / name, room=20_000)
    assert "resuming after row" in command(*arguments, tmp_path / name)
    command(*arguments, tmp_path / f"whole-{name}")
    assert (tmp_path / name).read_bytes() == (tmp_path / f"whole-{name}").read_bytes()


def test_a_failing_step_spares_the_queue_and_poisons_no_cache(open_anywhere, tiny):
    llm, ids = open_anywhere(tiny(), max_batch_size=2), random_ids(30)
    executor, steps = llm.engine.executor, iter(range(99))
    sample = executor.sample

    def fail_once(rows):
        collect = sample(rows)
        return (lambda: 1 / 0) if next(steps) == 3 else collect

    executor.sample = fail_once
    params = SamplingParams(
        max_tokens=8, logprobs=1, prompt_logprobs=1, guided_decoding=GuidedDecodingParams(regex="[a-z]{99}")
    )
    with pytest.raises(EngineError, match="a step failed: ZeroDivisionError") as caught:
        llm.generate([ids] * 4, params)
    spared = [result for result in caught.value.outputs if result.outputs[0].finish_reason == "length"]
    assert len(spared) >= 2
    for result in [*spared, llm.generate(ids, params)]:
        assert_matches(tiny(), result, top=1, prompt_top=1)


@pytest.mark.needs_compiler
@pytest.mark.parametrize("backend", ["tensorrt", "cublas"])
def test_a_full_device_at_start_up_says_so_and_is_left_empty(rig, open_llm, tiny, monkeypatch, backend):
    trt, allocate, options = rig(), EmulatedDevice.allocate, {"backend": backend, "max_num_tokens": 16}
    with monkeypatch.context() as patch:
        patch.setattr(EmulatedDevice, "free_memory", lambda device: 100)
        with pytest.raises(MemoryError, match=r"needs at least .* of GPU memory"):
            open_llm(tiny(), **options)
        # Here the weights fit, and the memory has gone by the time that the pool is sized.
        answers = iter([2**30])
        patch.setattr(EmulatedDevice, "free_memory", lambda device: next(answers, 100))
        with pytest.raises(MemoryError, match="no memory is left for the K/V pool"):
            open_llm(tiny(), **options)
    assert not trt.device.holds_resources
    for allowed in range(0, len(trt.device.allocations), 4):

        def refuse_at_last(device, shape, dtype, allowed=allowed):
            if len(device.allocations) == allowed:
                raise CudaError("cannot allocate")
            return allocate(device, shape, dtype)

        monkeypatch.setattr(EmulatedDevice, "allocate", refuse_at_last)
        with pytest.raises(RuntimeError, match="cannot allocate"):
            open_llm(tiny(), **options)
        assert not trt.device.holds_resources


@pytest.mark.gpu
def test_a_real_device_that_runs_out_of_memory_recovers(open_llm, tiny, monkeypatch):
    """The pool asks for more than the whole card, so the driver refuses it whatever else runs there, and takes none."""
    with monkeypatch.context() as patch:
        patch.setattr(CudaDevice, "free_memory", lambda device: 2**60)
        with pytest.raises(CudaError, match=r"cannot allocate .*OUT_OF_MEMORY.*free_gpu_memory_fraction"):
            open_llm(tiny(), backend="cublas", kv_cache_config=KvCacheConfig(max_tokens=find_gpu().memory))
    assert_matches(tiny(), open_llm(tiny(), backend="cublas", dtype="float32").generate([5, 6], logprobs=1), top=1)


@pytest.mark.long
def test_a_short_soak_passes(tiny, tmp_path):
    arguments = ["--minutes", "0.15", "--model", tiny(), "--plot", tmp_path / "memory.svg", "--dtype", "float32"]
    arguments += ["--rounds", "1", "--turn-seconds", "1"]
    run = subprocess.run(
        [sys.executable, "-m", "benchmarks.soak", *map(str, arguments)],
        cwd=Path(__file__).parents[2] / "scripts",
        capture_output=True,
        text=True,
    )
    # Nine seconds say nothing about memory, and a busy machine says nothing about speed.
    checks = ("5xx", "largest error", "slots", "unexpected answers or leaks with hostile clients")
    assert all(f"ok: {check}" in run.stdout for check in checks), run.stdout + run.stderr
    assert "engine process" in (tmp_path / "memory.svg").read_text()
