"""The step loop: messages in, steps through an executor, reports out."""

import logging
import queue
from collections import deque
from collections.abc import Callable
from typing import Protocol

from logitrt.plugins.arrays import Array
from logitrt.runtime.executor import Executor
from logitrt.runtime.messages import Cancel, Message, Report, Shutdown, Submit
from logitrt.runtime.scheduler import Scheduler

logger = logging.getLogger("logitrt")


class Inbox(Protocol):
    def get(self, block: bool = True) -> Message:
        """Raises `queue.Empty` if there is none and `block` is false."""


class StepLoop:
    def __init__(self, executor: Executor, scheduler: Scheduler, inbox: Inbox, send: Callable[[Report], None]) -> None:
        self._executor, self._scheduler, self._inbox, self._send = executor, scheduler, inbox, send
        self._in_flight: deque[Callable[[], Array]] = deque()

    def run(self) -> None:
        """Until a `Shutdown` arrives. Requests that are unfinished then get no further report."""
        while self._read_inbox():
            self.advance()

    def _read_inbox(self) -> bool:
        block = self._scheduler.idle
        while True:
            try:
                message = self._inbox.get(block)
            except queue.Empty:
                return True
            block = False
            match message:
                case Submit(requests):
                    for request in requests:
                        self._scheduler.add(request)
                case Cancel(ids):
                    for request_id in ids:
                        self._scheduler.cancel(request_id)
                case Shutdown():
                    return False

    def advance(self) -> None:
        """Launches a step before it waits for the one ahead, so the device has work while the host does its own."""
        step = self._scheduler.schedule()
        try:
            if step is not None:
                self._in_flight.append(self._executor.launch(step))
            due = self._in_flight and (step is None or len(self._in_flight) >= self._executor.depth)
            records = self._in_flight.popleft()() if due else None
        except Exception as error:  # whatever a back end raises must reach the callers, not end the loop
            logger.exception("a step failed")
            self._in_flight.clear()
            self._scheduler.fail(f"a step failed: {type(error).__name__}: {error}")
        else:
            if records is not None:
                self._scheduler.retire(records)
        self._send(self._scheduler.take_report())
