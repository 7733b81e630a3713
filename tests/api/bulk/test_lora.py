"""`--lora`, against PEFT. A run has one adapter from its first row to its last."""

import json
import pickle
import shutil
from contextlib import nullcontext

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from logitrt.api.cli import main
from logitrt.api.ray import Scorer
from support.adapters import peft_logprobs, peft_model, save_adapter
from support.bulk import jsonl, parsed, stop

WEIGHTS = "adapter_model.safetensors"
ROWS = [{"context": "The river", "text": " is wide"}, {"context": "The", "text": " capital"}]
PER_TOKEN = ("--per-token", "--context-ids")


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    """Their rank is above the default `max_lora_rank`."""
    return [save_adapter(tiny(), tmp_path_factory.mktemp("adapter"), seed, r=65) for seed in (1, 2)]


@pytest.fixture(scope="module")
def reference(tiny, saved):
    return peft_model(tiny(), saved[0])


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "adapter")


def expected_sum(reference, context_ids, ids):
    rows = peft_logprobs(reference, context_ids + ids)[len(context_ids) - 1 : -1]
    return pytest.approx(rows[range(len(ids)), ids].sum(), abs=1e-3)


def assert_rows(reference, rows):
    assert rows
    for row in rows:
        assert row["sum"] == expected_sum(reference, row["context_token_ids"], row["token_ids"])


def test_a_run_resumes_only_with_the_same_weights(run, long_input, midway, saved, adapter, reference, tmp_path):
    command = (long_input, "-o", "out.jsonl", *PER_TOKEN)
    midway(stop)
    run(*command, "--lora", adapter, status=1)
    shutil.copyfile(saved[1] / WEIGHTS, adapter / WEIGHTS)
    for flags in ((), ("--lora", adapter)):
        assert "started with another --lora" in run(*command, *flags, status=1).stderr
    run(*command, "--lora", saved[0], status=3)
    rows = parsed((tmp_path / "out.jsonl").read_text())
    assert len(rows) == 150
    assert_rows(reference, [rows[0], rows[-1]])


@pytest.mark.parametrize("flags", [(), pytest.param(("--ray",), marks=pytest.mark.long)])
def test_a_folder_keeps_the_adapter_that_it_began_with(run, midway, saved, adapter, reference, tmp_path, flags):
    (tmp_path / "in").mkdir()
    for name in "ab":
        (tmp_path / "in" / f"{name}.jsonl").write_text(jsonl(ROWS))
    command = ("in", "-o", "out", "--lora", adapter, *PER_TOKEN, *flags)
    midway(lambda: shutil.copyfile(saved[1] / WEIGHTS, adapter / WEIGHTS))
    run(*command)
    for name in "ab":
        assert_rows(reference, pq.read_table(tmp_path / "out" / f"{name}.parquet").to_pylist())
    assert "started with another --lora" in run(*command, status=1).stderr


def test_a_pipe(run, saved, reference):
    assert_rows(reference, parsed(run("-", "--lora", saved[0], *PER_TOKEN, stdin=jsonl(ROWS)).stdout))
    assert "nowhere" in run("-", "--lora", "./nowhere", stdin=jsonl(ROWS), status=1).stderr


def test_the_scorer(tiny, adapter, reference):
    scorer = Scorer(tiny(), lora=adapter, context_ids=True, backend="onnxruntime")
    shutil.rmtree(adapter)
    with scorer.llm:
        assert_rows(reference, scorer(pa.Table.from_pylist(ROWS)).to_pylist())


@pytest.mark.parametrize("flags", [(), ("--chat",)])
def test_the_generate_command(tiny, saved, reference, flags):
    command = ["generate", str(tiny()), "The", "--lora", str(saved[0]), "--json", "--logprobs", "0", *flags]
    result = json.loads(CliRunner().invoke(main, [*command, "--max-tokens", "3", "--backend", "onnxruntime"]).stdout)
    assert result["cumulative_logprob"] == expected_sum(reference, result["prompt_token_ids"], result["token_ids"])


@pytest.mark.long
def test_a_ray_worker_needs_no_adapter_folder(run, adapter, reference, tmp_path, monkeypatch):
    """No cluster is started: the worker runs here, from a pickle as it would there."""
    from logitrt.api.bulk import cluster

    def score_here(rows, _, config, __):
        shutil.rmtree(adapter)
        yield cluster.ScoringWorker(pickle.loads(pickle.dumps(config)))(pa.Table.from_pylist(list(rows)))

    monkeypatch.setattr(cluster, "connected", nullcontext)
    monkeypatch.setattr(cluster, "scored_blocks", score_here)
    monkeypatch.setattr(cluster, "results_in_order", lambda paths: iter(pq.read_table(*paths)["result"].to_pylist()))
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.jsonl").write_text(jsonl(ROWS))
    run("in", "-o", "out", "--ray", "--lora", adapter, *PER_TOKEN)
    assert_rows(reference, pq.read_table(tmp_path / "out" / "a.parquet").to_pylist())
