import json
import os
import tempfile
from dataclasses import asdict
from pathlib import Path

import click
import torch
import transformers

from benchmarks import chart, evaluation, four_bit, generation, host, kernels, sampling, scoring, startup, steps
from benchmarks.bench import SHAPES, Bench
from logitrt.runtime.backends import gpu_obstacle
from logitrt.runtime.backends.host import thread_count

SUITES = {
    suite.__name__.rpartition(".")[2]: suite.run
    for suite in (steps, kernels, generation, sampling, scoring, evaluation, startup, host, four_bit)
}
GPU_ONLY, CPU_BY_DEFAULT = ("steps", "kernels"), ("evaluation",)


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--device", type=click.Choice(["cpu", "gpu"]), help="The default is the GPU if there is one.")
@click.option("--model", help="Instead of SmolLM2-135M on a CPU, or a Llama shape with random weights on a GPU.")
@click.option("--rounds", type=click.IntRange(min=1), default=3, show_default=True)
@click.option("--json", "json_path", type=Path, help="Also write the rows to this file.")
@click.option("--chart", "chart_path", type=Path, help="Also draw them, as SVG or PNG.")
@click.option("--shape", type=click.Choice(list(SHAPES)), default="1b", show_default=True, help="On a GPU.")
def main(
    suites: tuple[str, ...],
    device: str | None,
    model: str | None,
    rounds: int,
    json_path: Path | None,
    chart_path: Path | None,
    shape: str,
) -> None:
    """Run the named suites, or all that suit the device."""
    obstacle = gpu_obstacle()
    if device == "gpu" and obstacle:
        raise click.ClickException(obstacle)
    on_gpu = device != "cpu" and not obstacle
    if not on_gpu and set(suites) & set(GPU_ONLY):
        raise click.ClickException(f"{' and '.join(GPU_ONLY)} need a GPU")
    os.environ.setdefault("LOGITRT_LOG_LEVEL", "WARNING")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(thread_count())
    hardware = torch.cuda.get_device_name() if on_gpu else f"{thread_count()} CPU threads"
    click.echo(f"{hardware}; torch {torch.__version__}, transformers {transformers.__version__}; median of {rounds}")
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(on_gpu, model, rounds, Path(scratch), shape)
        for name in suites or [name for name in SUITES if name not in (CPU_BY_DEFAULT if on_gpu else GPU_ONLY)]:
            for row in SUITES[name](bench):
                click.echo(row)
                rows.append(row)
    if json_path:
        json_path.write_text(json.dumps({"hardware": hardware, "rows": list(map(asdict, rows))}, indent=1) + "\n")
    if chart_path:
        chart.draw(rows, hardware, chart_path)


if __name__ == "__main__":  # some peers start processes that import this module
    main(prog_name="scripts/benchmark")
