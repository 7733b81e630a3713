"""Times contenders in turns, so that a machine's drifting speed falls on all alike."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    work: str
    peer: str
    unit: str
    ours: float
    theirs: float
    ratio: float  # above 1, we are faster
    spread: tuple[float, float]  # the lowest and highest ratio of any round
    target: float | None
    note: str = ""

    def __str__(self) -> str:
        verdict = (
            ""
            if self.target is None
            else f"  target {self.target:.2f}x: {'met' if self.ratio >= self.target else 'MISSED'}"
        )
        return (
            f"{self.work:<48} {self.ours:>9,.1f} against {self.theirs:>8,.1f} {self.unit} ({self.peer}): "
            f"{self.ratio:.2f}x ({self.spread[0]:.2f} to {self.spread[1]:.2f}){verdict}  {self.note}"
        )


def race(contenders: Mapping[str, Callable[[int], object]], rounds: int) -> dict[str, list[float]]:
    """Seconds for each round. A contender is given the round's number; round 0 warms up, and is not counted."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds + 1):
        for name, run in contenders.items():
            start = time.perf_counter()
            run(number)
            seconds[name].append(time.perf_counter() - start)
    return {name: times[1:] for name, times in seconds.items()}


def compare(
    work: str,
    ours: list[float],
    peer: str,
    theirs: list[float],
    amount: tuple[float, str] | None,
    target: float | None,
    note: str = "",
) -> Row:
    """Medians. `amount` turns seconds into a rate, such as (64, "tokens"). A floor is given as a single time."""
    ratios = [their / our for our, their in zip(ours, itertools.cycle(theirs))]
    figures = [amount[0] / statistics.median(t) if amount else statistics.median(t) for t in (ours, theirs)]
    unit = f"{amount[1]}/s" if amount else "s"
    return Row(
        work, peer, unit, figures[0], figures[1], statistics.median(ratios), (min(ratios), max(ratios)), target, note
    )
