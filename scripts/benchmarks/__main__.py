"""`scripts/benchmark`: runs suites, and prints a row for each comparison."""

import importlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import click
import torch
import transformers

from benchmarks import chart, kernel_profile
from benchmarks.bench import SHAPES, Bench
from benchmarks.measure import Row
from logitrt.runtime.backends.select import gpu_unavailable_reason
from logitrt.utils.resources import thread_count

SUITES = (
    "steps",
    "kernels",
    "generation",
    "sampling",
    "scoring",
    "evaluation",
    "startup",
    "host",
    "four_bit",
    "fp8",
    "hybrid",
    "bulk_files",
    "everyday",
    "images",
    "adapters",
    "teacher",
    "sleep",
)
PARTS = ("everyday-chat", "everyday-document", "everyday-compare")
QUICK = ("steps", "kernels", "sleep")
GPU_ONLY = (*QUICK, "fp8")
EMULATED = (*GPU_ONLY, "hybrid")
CPU_BY_DEFAULT = ("evaluation", "bulk_files")


def _default_suites(device: str, quick: bool) -> list[str]:
    if device == "cpu":
        return [name for name in SUITES if name not in GPU_ONLY]
    if quick:
        return list(QUICK)
    if device == "emulator":
        return list(EMULATED)
    return [name for name in SUITES if name not in CPU_BY_DEFAULT]


def _run_suite(name: str, bench: Bench) -> Iterator[Row]:
    """Each is imported only now, since some need packages that the others do not."""
    module, _, part = name.partition("-")
    try:
        suite = importlib.import_module(f"benchmarks.{module}")
    except ModuleNotFoundError as error:
        raise click.ClickException(f"the {name} suite needs {error.name}; install it, or name other suites") from None
    return getattr(suite, f"run_{part}" if part else "run")(bench)


def _hardware(device: str) -> str:
    if device == "gpu":
        return torch.cuda.get_device_name()
    if device == "emulator":
        return "The kernel emulator, whose figures mean nothing"
    return f"{thread_count()} CPU threads"


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(SUITES + PARTS))
@click.option(
    "--device",
    type=click.Choice(["cpu", "gpu", "emulator"]),
    help="The default is the GPU if there is one. The emulator only tries the GPU suites' code, at toy sizes.",
)
@click.option("--model", help="Instead of SmolLM2-135M on a CPU, or a Llama shape with random weights on a GPU.")
@click.option("--image-model", help="For the images suite, instead of SmolVLM-256M.")
@click.option("--hybrid-model", help="For the hybrid suite, instead of a Qwen3.5 shape with random weights.")
@click.option("--rounds", type=click.IntRange(min=1), default=3, show_default=True)
@click.option("--json", "json_path", type=Path, help="Also write the rows to this file.")
@click.option("--chart", "chart_path", type=Path, help="Also draw them, as SVG or PNG.")
@click.option("--shape", type=click.Choice(list(SHAPES)), default="1b", show_default=True, help="On a GPU.")
@click.option("--quick", is_flag=True, help="On a GPU: steps, kernels and sleep, on auto's back end, scoring less.")
@click.option("--tokens", type=click.IntRange(min=4), help="The length of everyday's document and of its comparison.")
@click.option("--profile", is_flag=True, help="Print each kernel's time and the device's idle time, after any SUITES.")
def main(
    suites: tuple[str, ...],
    device: str | None,
    model: str | None,
    image_model: str | None,
    hybrid_model: str | None,
    rounds: int,
    json_path: Path | None,
    chart_path: Path | None,
    shape: str,
    quick: bool,
    tokens: int | None,
    profile: bool,
) -> None:
    """Run the named suites, or all that suit the device."""
    unavailable_reason = gpu_unavailable_reason()
    device = device or ("cpu" if unavailable_reason else "gpu")
    if device == "gpu" and unavailable_reason:
        raise click.ClickException(unavailable_reason)
    if device == "cpu" and (profile or set(suites) & set(GPU_ONLY)):
        raise click.ClickException(f"{', '.join(GPU_ONLY)} and --profile need a GPU, or --device emulator")
    if device == "emulator" and set(suites) - set(EMULATED):
        raise click.ClickException(f"the emulator runs only {', '.join(EMULATED)} and --profile")
    names = list(suites)
    if not names and not profile:
        names = _default_suites(device, quick)

    os.environ.setdefault("LOGITRT_LOG_LEVEL", "WARNING")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(thread_count())
    hardware = _hardware(device)
    click.echo(f"{hardware}; torch {torch.__version__}, transformers {transformers.__version__}; median of {rounds}")
    rows = []
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        bench = Bench(
            on_gpu=device == "gpu",
            model=model,
            rounds=rounds,
            scratch=scratch,
            shape=shape,
            quick=quick,
            tokens=tokens,
            image_model=image_model,
            hybrid_model=hybrid_model,
        )
        if device == "emulator":
            from benchmarks.emulator import emulated

            bench = stack.enter_context(emulated(bench))
        for name in names:
            for row in _run_suite(name, bench):
                click.echo(row)
                rows.append(row)
        if profile:
            for line in kernel_profile.run(bench):
                click.echo(line)
    if json_path:
        report = {"hardware": hardware, "rows": [asdict(row) for row in rows]}
        json_path.write_text(json.dumps(report, indent=1) + "\n")
    if chart_path:
        chart.draw(rows, hardware, chart_path)


if __name__ == "__main__":  # some peers start processes that import this module
    main(prog_name="scripts/benchmark")
