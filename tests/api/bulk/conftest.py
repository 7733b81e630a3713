from contextlib import nullcontext

import pytest
from click.testing import CliRunner

from logitrt.api.bulk.progress.journal import Journal
from logitrt.api.bulk.writers.sink import StreamSink
from logitrt.api.cli import main
from support.bulk import jsonl, read_rows


@pytest.fixture(scope="session")
def ray_home(tmp_path_factory):
    """All clusters share one home, because Ray keeps its token there and a process reads that only once."""
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return home


@pytest.fixture(scope="module", autouse=True)
def offline_ray(ray_home):
    """Without a cluster config in the home folder, a new Ray cluster asks the clouds' metadata services where it is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(ray_home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        yield


@pytest.fixture
def run(tiny, tmp_path, monkeypatch):
    """Runs `logitrt score` in `tmp_path`."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments, status=0, model=None, stdin=None):
        command = ["score", str(model or tiny()), *map(str, arguments), "--backend", "onnxruntime"]
        result = CliRunner().invoke(main, command, input=stdin, catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        return result

    return invoke


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, data, **options):
        path = tmp_path / name
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return read_rows(path, **options)

    return write_and_read


@pytest.fixture
def long_input(tmp_path):
    """Three batches, with one bad row."""
    (tmp_path / "in.jsonl").write_text(jsonl({"n": n, "text": f"The river {n}" * (n != 3)} for n in range(150)))
    return "in.jsonl"


@pytest.fixture
def midway(monkeypatch):
    """Arranges for an action to happen once, when the first rows have been written."""
    from logitrt.api.bulk.progress.blocks import BlockStore  # a GPU host loads this file, and may lack the extras

    def arrange(action):
        pending = [action]

        def hook(owner, name, has_rows):
            method = getattr(owner, name)

            def call_and_act(self, *arguments):
                method(self, *arguments)
                if pending and has_rows(self):
                    pending.pop()()

            monkeypatch.setattr(owner, name, call_and_act)

        hook(Journal, "append", lambda journal: journal.counts.rows)
        hook(StreamSink, "append", lambda sink: sink.counts.rows)
        hook(BlockStore, "save", lambda store: True)

    return arrange


@pytest.fixture
def folder(tmp_path, long_input, monkeypatch):
    """A folder of inputs. The cluster's part of `--ray` is done in this process, in blocks of 32 rows."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from logitrt.api.bulk import cluster

    def scored_blocks(rows, num_rows, config, num_workers):
        worker = cluster.ScoringWorker(config)
        table = pa.Table.from_pylist(list(rows))
        return (worker(table[start : start + 32]) for start in range(0, len(table), 32))

    def in_order(paths):
        return iter(pa.concat_tables(map(pq.read_table, paths)).sort_by("number")["result"].to_pylist())

    monkeypatch.setattr(cluster, "connected", nullcontext)
    monkeypatch.setattr(cluster, "scored_blocks", scored_blocks)
    monkeypatch.setattr(cluster, "results_in_order", in_order)
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.jsonl").write_bytes((tmp_path / long_input).read_bytes())
    return tmp_path / "in"
