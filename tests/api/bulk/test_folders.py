"""`logitrt score` on a folder: in one process, and on a real local Ray cluster of two workers."""

import json
import os
import subprocess
import sys

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from click.testing import CliRunner

from logitrt.api.bulk import cluster
from logitrt.api.bulk.progress.blocks import BlockStore
from logitrt.api.bulk.rows import Columns, Row
from logitrt.api.cli import main
from logitrt.api.ray import Scorer
from support.checkpoints import TEXT
from support.reference import reference

CONTEXTS = [f"{number} {TEXT[:90]}" for number in range(30)]


@pytest.fixture(scope="module")
def local_cluster(offline_ray):
    ray.init(
        "local",
        num_cpus=2,
        num_gpus=0,
        include_dashboard=False,
        object_store_memory=2**28,
        _node_ip_address="127.0.0.1",
    )
    yield
    ray.shutdown()


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("inputs"), np.random.default_rng(0)
    rows = [{"id": at, "context": CONTEXTS[rng.integers(30)], "text": f" word {at}"} for at in range(900)]
    (folder / "day=2").mkdir()
    pq.write_table(pa.Table.from_pylist(rows[:500]), folder / "day=2" / "a.parquet")
    odd = [{"Context": "Is it", "choices": [" yes", " no"], "index": 3}, {"text": ""}, {"text": [5, 6, 7]}]
    (folder / "b.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[500:] + odd) + "{broken\n")
    for name in ("empty.jsonl", "_SUCCESS"):
        (folder / name).touch()
    return folder


@pytest.fixture(scope="module")
def score(tiny, inputs):
    def invoke(output, *flags, source=inputs, status=3):
        command = [
            "score",
            tiny(),
            source,
            "-o",
            output,
            "--top-logprobs",
            2,
            "--backend",
            "onnxruntime",
            "--deterministic",
            *flags,
        ]
        result = CliRunner().invoke(main, list(map(str, command)), catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        return result.stderr

    return invoke


def tables(folder):
    return {
        path.relative_to(folder).as_posix(): pq.read_table(path, partitioning=None)
        for path in folder.rglob("*.parquet")
    }


@pytest.fixture(scope="module")
def expected(score, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    assert "2 of 904 rows" in score(folder)
    return tables(folder)


def test_one_process_mirrors_the_folder(expected, llm, tiny):
    assert {name: len(table) for name, table in expected.items()} == {
        "b.parquet": 404,
        "day=2/a.parquet": 500,
        "empty.parquet": 0,
    }
    for row in expected["day=2/a.parquet"].to_pylist()[::100]:
        ids, count = llm.tokenizer.encode(row["context"] + row["text"]), row["num_tokens"]
        assert row["logprobs"] == pytest.approx(reference(tiny(), ids[:-1])[range(-count, 0), ids[-count:]], abs=1e-3)


def watch_blocks(monkeypatch, after_each):
    save = BlockStore.save

    def save_and_tell(store, block):
        save(store, block)
        after_each(block)

    monkeypatch.setattr(BlockStore, "save", save_and_tell)


def our_workers():
    return [
        each
        for each in psutil.Process().children(recursive=True)
        if each.status() != "zombie" and "(ScoringWorker)" in " ".join(each.cmdline())
    ]


def test_ray_equals_one_process_though_a_worker_is_killed(local_cluster, score, expected, tmp_path, monkeypatch):
    blocks, killed = [], []

    def kill_once(block):
        blocks.append(block["number"].to_pylist())
        if not killed:
            workers = our_workers()
            assert len(workers) == 2
            killed.append(workers[0])
            workers[0].kill()

    watch_blocks(monkeypatch, kill_once)
    assert "2 of 904 rows" in score(tmp_path, "--ray", "--workers", 2)
    assert killed and len(blocks) > 8 and tables(tmp_path) == expected
    contexts = [*expected["b.parquet"]["context"].to_pylist(), *expected["day=2/a.parquet"]["context"].to_pylist()]
    assert sum(len({contexts[number] for number in block} - {None}) for block in blocks) == len(CONTEXTS)
    count = len(blocks)
    score(tmp_path, "--ray")
    assert len(blocks) == count and "another set of flags" in score(tmp_path, "--ray", "--no-special-tokens", status=1)


@pytest.mark.long
def test_a_ray_run_that_runs_out_of_room_resumes(local_cluster, score, expected, tmp_path, monkeypatch):
    sizes = []

    def fill_up(block):
        sizes.append(len(block))
        if len(sizes) == 3:
            raise OSError(28, os.strerror(28))

    watch_blocks(monkeypatch, fill_up)
    assert f"no room to write {tmp_path}" in score(tmp_path, "--ray", status=1)
    score(tmp_path, "--ray")
    assert sum(sizes) == 904 and tables(tmp_path) == expected


@pytest.mark.long
def test_ray_equals_one_process_on_conversations_in_windows(local_cluster, score, tmp_path):
    (source := tmp_path / "in").mkdir()
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": TEXT}] for text in CONTEXTS]
    pq.write_table(pa.table({"messages": [*chats, chats[0][:1]]}), source / "a.parquet")
    flags = ["--window", 40, "--entropy", "--temperature", 2, "--result-prefix", "a_"]
    alone = score(tmp_path / "alone", *flags, source=source)
    spread = score(tmp_path / "spread", *flags, "--ray", "--workers", 2, source=source)
    assert tables(tmp_path / "spread") == tables(tmp_path / "alone")
    assert spread.splitlines()[-1] == alone.splitlines()[-1]


def test_one_context_for_every_row_still_spreads(monkeypatch):
    monkeypatch.setattr(cluster, "BLOCK_ROWS", 10)
    rows = (Row({"context": "same", "text": str(at)}) for at in range(35))
    keyed = cluster.keyed_rows(rows, Columns(), done=np.zeros(35, bool))
    assert len({row["key"] for row in keyed}) == 4


def test_the_scorer_in_a_users_own_pipeline(local_cluster, inputs, expected, tiny):
    table = pq.read_table(inputs / "day=2" / "a.parquet", partitioning=None)[:40]
    options = {"model": str(tiny()), "top_logprobs": 2, "backend": "onnxruntime", "deterministic": True}
    scored = ray.data.from_arrow(table).map_batches(
        Scorer, fn_constructor_kwargs=options, compute=ray.data.ActorPoolStrategy(size=1)
    )
    assert scored.take_all() == expected["day=2/a.parquet"][:40].to_pylist()
    direct = Scorer(**options)
    assert direct(table.to_pandas()).to_pylist() == direct(table).to_pylist()
    assert direct({"text": np.array([[5, 6, 7]])})["sum"][0] == expected["b.parquet"]["sum"][402]


@pytest.mark.parametrize("flags", [[], ["--ray"]])
def test_a_folder_that_cannot_be_scored_is_refused_at_once(score, tmp_path, flags):
    (source := tmp_path / "in").mkdir()

    def refusal(output=tmp_path / "out"):
        return score(output, *flags, source=source, status=1)

    assert "no file to score" in refusal()
    (source / "a.jsonl").write_text('{"text": "a b"}\n')
    assert "outside the input" in refusal(source / "out")
    for name, content, said in (
        ("a.csv", "text\nx", "same output"),
        ("b.md", "x", "b.md is not"),
        ("c.jsonl", '{"a": 1}', "c.jsonl: the input needs"),
    ):
        (source / name).write_text(content)
        assert said in refusal()
        (source / name).unlink()
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "a.parquet").write_text("the user's")
    assert "already exists" in refusal() and (tmp_path / "out" / "a.parquet").read_text() == "the user's"


@pytest.mark.long
def test_the_command_starts_its_own_cluster(offline_ray, tiny, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.jsonl").write_text('{"text": "a b"}\n')
    command = [
        sys.executable,
        "-Pm",
        "logitrt.api.cli",
        "score",
        os.path.relpath(tiny(), tmp_path),
        "in",
        "-o",
        "out",
        "--ray",
    ]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"RAY_ADDRESS": "local"}, check=True)
    assert pq.read_table(tmp_path / "out")["error"].to_pylist() == [None]
