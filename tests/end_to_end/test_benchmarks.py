"""The benchmarks' own code runs at toy sizes, the GPU's on the emulator. Their figures mean nothing here."""

import json
import re
import sys

import pytest
import torch
from click.testing import CliRunner

from benchmarks import __main__ as command
from benchmarks.bench import Bench
from benchmarks.kernel_profile import table
from benchmarks.trace import Span
from support.vision_models import save_vision_checkpoint


@pytest.mark.needs_compiler
def test_gpu_suites_and_the_profile_run_on_the_emulator(tiny, tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setenv("LOGITRT_LOG_LEVEL", "INFO")  # the command would otherwise quieten later tests
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    outputs = ["--json", tmp_path / "rows.json", "--chart", tmp_path / "chart.svg"]
    arguments = ["steps", "kernels", "--profile", "--device", "emulator", "--model", tiny(), "--rounds", 1, *outputs]
    result = CliRunner().invoke(command.main, list(map(str, arguments)), catch_exceptions=False)

    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert len(rows) == 2 * 8 + 1 + 7 and all(row["ratio"] > 0 for row in rows)
    assert all(bool(row["target"]) != row["work"].startswith("cublas") for row in rows)
    assert "cublas: prefill" in (tmp_path / "chart.svg").read_text()
    tables = result.stdout.split("\n\n")[1:]
    assert len(tables) == 2 * 6
    for text in tables:
        shares = [float(share) for share in re.findall(r"(-?[\d.]+)%$", text, re.MULTILINE)]
        assert "embed" in text and "idle" in text and min(shares) >= 0 and sum(shares) == pytest.approx(100, abs=1.5)


@pytest.mark.skipif(sys.platform != "linux", reason="the memory rows read /proc")
@pytest.mark.parametrize(
    ("suite", "units"),
    [
        ("everyday-chat", ["s"]),
        pytest.param("everyday", ["s", "tokens/s", "MB", "tokens/s", "MB"], marks=pytest.mark.long),
    ],
)
def test_the_everyday_suite_runs_whole_or_in_part(tiny, tmp_path, monkeypatch, suite, units):
    monkeypatch.setenv("LOGITRT_LOG_LEVEL", "INFO")
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    output = tmp_path / "rows.json"
    arguments = [suite, "--device", "cpu", "--model", tiny(), "--rounds", 1, "--tokens", 1200, "--json", output]
    CliRunner().invoke(command.main, list(map(str, arguments)), catch_exceptions=False)

    rows = json.loads(output.read_text())["rows"]
    assert [row["unit"] for row in rows] == units and all(row["ratio"] > 0 and row["target"] for row in rows)
    assert "8 turns" in rows[0]["work"] and all("1,200 tokens" in row["work"] for row in rows[1:])


def rows_of(arguments, folder, monkeypatch):
    monkeypatch.setenv("LOGITRT_LOG_LEVEL", "INFO")
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    arguments = [*arguments, "--rounds", 1, "--json", folder / "rows.json"]
    CliRunner().invoke(command.main, list(map(str, arguments)), catch_exceptions=False)
    return json.loads((folder / "rows.json").read_text())["rows"]


@pytest.mark.needs_compiler
def test_the_sleep_suite_runs_on_the_emulator(tiny, tmp_path, monkeypatch):
    freed, woken = rows_of(["sleep", "--device", "emulator", "--model", tiny(), "--quick"], tmp_path, monkeypatch)
    assert (freed["unit"], freed["target"], woken["unit"]) == ("MiB", 0.9, "s") and woken["ratio"] > 0


@pytest.mark.long
def test_the_hybrid_suite_runs(tiny, tmp_path, monkeypatch):
    rows = rows_of(["hybrid", "--device", "cpu", "--hybrid-model", tiny("qwen3.5")], tmp_path, monkeypatch)
    assert [row["target"] for row in rows] == [1.5, 1.5, 10, None] and all(row["ratio"] > 0 for row in rows)
    assert rows[2]["note"] == "the peer is timed on 4 of the 100"


@pytest.mark.long
@pytest.mark.needs_compiler
@pytest.mark.parametrize(("suite", "targets"), [("hybrid", [1 / 1.35]), ("fp8", [None, 1 / 0.7])])
def test_the_hybrid_and_fp8_suites_run_on_the_emulator(tmp_path, monkeypatch, suite, targets):
    rows = rows_of([suite, "--device", "emulator", "--quick"], tmp_path, monkeypatch)
    assert [row["target"] for row in rows] == targets and all(row["ratio"] > 0 for row in rows)


@pytest.mark.long
def test_the_adapters_suite_runs(tiny, tmp_path, monkeypatch):
    *speeds, accuracy = rows_of(["adapters", "--device", "cpu", "--model", tiny()], tmp_path, monkeypatch)
    assert len(speeds) == 6 and all(row["ratio"] > 0 for row in speeds)
    assert speeds[0]["work"].endswith("decode 16, 4 adapters") and accuracy["ratio"] > 1


@pytest.mark.long
def test_the_images_suite_runs(tmp_path, monkeypatch):
    model = save_vision_checkpoint(tmp_path / "model", "smolvlm")
    rows = rows_of(["images", "--device", "cpu", "--image-model", model], tmp_path, monkeypatch)
    assert [row["target"] for row in rows] == [10, 1] and all(row["ratio"] > 0 for row in rows)


def test_the_profile_counts_overlapping_kernels_once_as_busy():
    spans = [Span("b", 0.002, 0.003), Span("a", 0.001, 0.004), Span("b", 0.0035, 0.005), Span("a", 0.007, 0.008)]
    _title, _heading, *lines = (line.split() for line in table("work", spans, 0.01))
    assert lines[:2] == [["a", "2", "2,000.0", "4.00", "40.0%"], ["b", "2", "1,250.0", "2.50", "25.0%"]]
    assert lines[2][-2:] == ["5.00", "50.0%"]


@pytest.mark.parametrize(("architecture", "expected"), [(89, ["tensorrt", "cublas"]), (90, ["cublas", "tensorrt"])])
def test_the_default_back_end_is_the_one_that_auto_picks(rig, tmp_path, architecture, expected):
    rig(architecture=architecture)
    assert Bench(True, None, 1, tmp_path).backends == expected
    assert Bench(True, None, 1, tmp_path, quick=True).backends == expected[:1]
