"""lm-eval on a five-shot multiple-choice task: through our server, and through its own `hf` back end."""

import contextlib
import io
from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.lm_eval_tasks import evaluate, make_task, through_server, through_transformers
from benchmarks.measure import Row, compare, race
from benchmarks.server import serving

QUESTIONS, BATCH = 12, 16


def run(bench: Bench) -> Iterator[Row]:
    if not (bench.checkpoint / "tokenizer.json").exists():
        return  # a model of random weights has no text
    tasks = [make_task("choice", bench.scratch, QUESTIONS, shots=5, seed=seed) for seed in range(bench.rounds + 1)]
    flags = ("--backend", bench.backend, "--free-gpu-memory-fraction", 0.5)
    with serving(bench.engine, *flags) as server, contextlib.redirect_stderr(io.StringIO()):
        ours = through_server(server.url, str(bench.engine), str(bench.checkpoint), batch_size=BATCH)
        peer = through_transformers(bench.peer, str(bench.checkpoint), batch_size=BATCH)
        seconds = race(
            {"ours": lambda n: evaluate(ours, tasks[n]), "peer": lambda n: evaluate(peer, tasks[n])}, bench.rounds
        )
    work, target = f"lm-eval, {QUESTIONS} five-shot questions", None if bench.on_gpu else 2
    yield compare(work, seconds["ours"], "its hf back end", seconds["peer"], None, target)
