import json
import os
import tempfile
from dataclasses import asdict
from pathlib import Path

import click
import torch
import transformers

from benchmarks import evaluation, generation, scoring, startup
from benchmarks.bench import Bench
from logitrt.runtime.backends import host, tensorrt_obstacle

SUITES = {"generation": generation.run, "scoring": scoring.run, "evaluation": evaluation.run, "startup": startup.run}


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--device", type=click.Choice(["cpu", "gpu"]), help="The default is the GPU if there is one.")
@click.option("--model", help="Instead of SmolLM2-135M on a CPU, or the 1B shape with random weights on a GPU.")
@click.option("--rounds", type=click.IntRange(min=1), default=3, show_default=True)
@click.option("--json", "json_path", type=Path, help="Also write the rows to this file.")
def main(suites: tuple[str, ...], device: str | None, model: str | None, rounds: int, json_path: Path | None) -> None:
    """Run the named suites, or all of them."""
    obstacle = tensorrt_obstacle()
    if device == "gpu" and obstacle:
        raise click.ClickException(obstacle)
    on_gpu = device != "cpu" and not obstacle
    os.environ.setdefault("LOGITRT_LOG_LEVEL", "WARNING")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(host.thread_count())
    hardware = torch.cuda.get_device_name() if on_gpu else f"{host.thread_count()} CPU threads"
    click.echo(f"{hardware}; torch {torch.__version__}, transformers {transformers.__version__}; median of {rounds}")
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(on_gpu, model, rounds, Path(scratch))
        for name in suites or SUITES:
            for row in SUITES[name](bench):
                click.echo(row)
                rows.append(asdict(row))
    if json_path:
        json_path.write_text(json.dumps({"hardware": hardware, "rows": rows}, indent=1) + "\n")


main(prog_name="scripts/benchmark")
