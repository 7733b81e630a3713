"""The GPU benchmarks' own code runs, at toy sizes on the host rig. Their figures mean nothing here."""

import pytest

from benchmarks import chart, floor, kernels, steps
from benchmarks.bench import Bench


@pytest.mark.needs_compiler
def test_gpu_suites_run_on_the_rig(tiny, tmp_path, monkeypatch):
    rig = pytest.importorskip("support.host_tensorrt").Rig(monkeypatch)
    monkeypatch.setattr(floor, "_REPEATS", 1)
    monkeypatch.setattr(type(rig._open_device()), "free_memory", lambda device: 2**21)
    bench = Bench(False, str(tiny()), 1, tmp_path, shrink=128)
    bench.backends = ["tensorrt", "cublas"]
    rows = [*steps.run(bench), *kernels.run(bench)]
    assert len(rows) == 2 * 8 + 1 + 7 and all(row.ratio > 0 and row.target for row in rows)
    chart.draw(rows, "The rig", tmp_path / "chart.svg")
    assert "cublas: prefill" in (tmp_path / "chart.svg").read_text()
