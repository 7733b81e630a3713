"""Many scoring requests, submitted together and awaited as one."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

from logitrt.api.client import EngineError
from logitrt.api.model import Model
from logitrt.api.progress import progress_bar
from logitrt.api.scoring.score import Score
from logitrt.api.waiting import Signal
from logitrt.plugins.arrays import Array
from logitrt.plugins.records import record_dtype
from logitrt.runtime.messages import NAN_ERROR, Finish, PromptDone, Request, Scoring

Result = TypeVar("Result")


@dataclass(frozen=True)
class Task(Generic[Result]):
    """What to score, and how to read the records of each."""

    name: str
    questions: list[tuple[Array, Scoring]]
    read: Callable[[list[Array]], Result]


class Job(Generic[Result]):
    """A `client.Listener` for all of its requests."""

    def __init__(self, model: Model, tasks: Sequence[Task[Result]]) -> None:
        self._model, self._tasks = model, tasks
        self._ids = [[model.client.new_id() for _ in task.questions] for task in tasks]
        self._answers: dict[int, Array | None] = {}
        self._errors: dict[int, str] = {}
        self._changed = Signal()
        self.cached_tokens = self._finished = 0
        self.weight_version = model.client.weight_version
        work = [
            (Request(request_id, ids, scoring=scoring), self)
            for task, own in zip(tasks, self._ids, strict=True)
            for request_id, (ids, scoring) in zip(own, task.questions, strict=True)
        ]
        self._total = len(work)
        model.client.submit(work)

    def on_prompt(self, done: PromptDone) -> None:
        self._answers[done.id] = done.records
        self.cached_tokens += done.cached_tokens
        self.weight_version = self._model.client.weight_version

    def on_record(self, record: bytes) -> None:
        raise AssertionError("scoring draws no tokens")

    def on_finish(self, finish: Finish) -> None:
        if finish.id not in self._answers:
            self._errors[finish.id] = finish.error or "it was cancelled"
        self._finished += 1
        if self._done():
            self._changed.notify()

    def _done(self) -> bool:
        return self._finished == self._total

    def abort(self) -> None:
        if not self._done():
            self._model.client.cancel([request_id for own in self._ids for request_id in own])

    def wait(self, use_tqdm: bool | None = False) -> None:
        try:
            with progress_bar(self._total, "sequence", use_tqdm) as bar:
                while True:
                    with suppress(TimeoutError):
                        self._changed.wait(self._done, 0.2)
                    done = self._done()
                    bar.update(self._finished - bar.n)
                    if done:
                        return
        finally:
            self.abort()

    async def finish(self) -> None:
        try:
            await self._changed.await_(self._done)
        finally:
            self.abort()

    def raise_unless_rows_are_to_blame(self) -> None:
        for error in self._errors.values():
            if error != NAN_ERROR:
                raise EngineError(error)

    def outcomes(self) -> list[Result | EngineError]:
        """Each task's result, or why it failed."""
        outcomes: list[Result | EngineError] = []
        for task, own in zip(self._tasks, self._ids, strict=True):
            records = []
            for request_id, (_, scoring) in zip(own, task.questions, strict=True):
                if (words := self._answers.get(request_id)) is None:
                    outcomes.append(EngineError(f"{task.name} failed: {self._errors[request_id]}"))
                    break
                records.append(words.reshape(-1).view(record_dtype(scoring.wants, self._model.vocab_size)))
            else:
                outcomes.append(result := task.read(records))
                for score in getattr(result, "scores", [result]):
                    if isinstance(score, Score):
                        score.weight_version = self.weight_version
        return outcomes

    def results(self) -> list[Result]:
        outcomes = self.outcomes()
        if failures := [str(outcome) for outcome in outcomes if isinstance(outcome, EngineError)]:
            raise EngineError.of_some(failures, outcomes)
        return [outcome for outcome in outcomes if not isinstance(outcome, EngineError)]
