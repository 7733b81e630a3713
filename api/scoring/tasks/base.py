"""What every scoring task offers to the job that runs it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol, TypeVar

from logitrt.api.errors import EngineError
from logitrt.api.scoring.output_processor import BatchState
from logitrt.api.scoring.request import ScoreBatch
from logitrt.runtime.messages import Failure
from logitrt.utils.arrays import Array

Result_co = TypeVar("Result_co", covariant=True)


class ScoringTask(Protocol[Result_co]):
    def pieces(self) -> Iterator[list[ScoreBatch]]:
        """The sequences to score. A piece may already be running while the next is prepared."""

    def result(self, states: Sequence[BatchState]) -> Result_co:
        """`states` has a finished state for each batch of `pieces`, in the same order."""


def partial_failure(noun: str, results: Sequence[object] | Array, failures: Mapping[int, Failure]) -> EngineError:
    """The error for a call in which some inputs failed. Its `outputs` are the results, with errors in their places."""
    outputs = list(results)
    errors = []
    for index in sorted(failures):
        error = EngineError.from_failure(failures[index], f"{noun} {index}")
        outputs[index] = error
        errors.append(error)
    return EngineError.of_some([str(error) for error in errors], outputs, errors[0].code)
