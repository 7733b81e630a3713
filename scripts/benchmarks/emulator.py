"""The GPU benchmarks at toy sizes on the tests' kernel emulator. This tries their code; the figures mean nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from benchmarks import floor
from benchmarks.bench import Bench
from benchmarks.trace import Span
from support import checkpoints, new_families
from support.emulator.device import EmulatedDevice
from support.emulator.tensorrt import Rig


@contextmanager
def emulated(bench: Bench) -> Iterator[Bench]:
    with pytest.MonkeyPatch.context() as patch:
        rig = Rig(patch)
        patch.setattr(floor, "_REPEATS", 1)
        patch.setattr(EmulatedDevice, "free_memory", lambda device: 2**22)

        def trace(work: Callable[[], object]) -> list[Span]:
            rig.device.trace = []
            work()
            return [Span(*each) for each in rig.device.trace]

        model = bench.model or _toy_checkpoint(bench.scratch)
        toy = Bench(False, str(model), bench.rounds, bench.scratch, quick=bench.quick, shrink=128, trace=trace)
        toy.hybrid_model = bench.hybrid_model or str(_toy_hybrid(bench.scratch))
        toy.backends = bench.gpu_backends()
        yield toy


def _toy_checkpoint(scratch: Path) -> Path:
    widths = {"hidden_size": 64, "intermediate_size": 96}  # packed weights need multiples of 32
    return checkpoints.save_checkpoint(scratch / "toy", checkpoints.CONFIGS["llama"] | widths)


def _toy_hybrid(scratch: Path) -> Path:
    return checkpoints.save_checkpoint(scratch / "toy-hybrid", new_families.NEW_CONFIGS["qwen3.5"])
