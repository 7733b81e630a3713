"""The step loop: reads messages, runs the scheduler's steps on an executor, and sends the outputs."""

import logging
import queue
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Protocol

from logitrt.runtime.backends.base import Executor
from logitrt.runtime.control.controller import Controller
from logitrt.runtime.control.missing_weights import MissingWeights
from logitrt.runtime.messages import (
    Call,
    Cancel,
    EngineOutputs,
    ErrorCode,
    Failure,
    Finish,
    Message,
    Reply,
    Request,
    ScoreRequest,
    Shutdown,
    Submit,
)
from logitrt.runtime.scheduler.policy import Scheduler
from logitrt.runtime.scheduler.step import InFlightStep
from logitrt.utils.arrays import Array

logger = logging.getLogger("logitrt")
_MAX_BITMASK_WAIT_SECONDS = 0.005


class Inbox(Protocol):
    def get(self, block: bool = True) -> Message:
        """Raises `queue.Empty` if there is none and `block` is false."""


class EngineCore:
    def __init__(
        self,
        executor: Executor,
        scheduler: Scheduler,
        missing_weights: MissingWeights,
        inbox: Inbox,
        send: Callable[[EngineOutputs], None],
    ) -> None:
        self._executor = executor
        self._scheduler = scheduler
        self._controller = Controller(executor, scheduler, missing_weights)
        self._inbox = inbox
        self._send = send
        self._in_flight: deque[Callable[[], Array]] = deque()  # each waits for a step's records; oldest first
        self._held: deque[Request | ScoreRequest | Call] = deque()  # a call that waits, and all that came after it
        self._last_output_time = 0.0
        self._step_seconds = 0.0  # between the last two outputs

    def run(self) -> None:
        """Runs until a `Shutdown` arrives. Requests that are unfinished then get no further output."""
        try:
            while self._read_inbox():
                self.step()
        finally:
            self._scheduler.guided.close()

    def _read_inbox(self) -> bool:
        """Takes every message there is, and waits for one if there is no other work. Returns False on `Shutdown`."""
        block = (self._scheduler.idle or self._controller.state.is_halted) and not self._held
        while True:
            try:
                message = self._inbox.get(block)
            except queue.Empty:
                return True
            block = False
            if isinstance(message, Shutdown):
                return False
            self.receive(message)

    def receive(self, message: Submit | Cancel | Call) -> None:
        match message:
            case Submit() if self._held:
                self._held.extend(message.requests)
            case Submit():
                self._add(message.requests)
            case Cancel():
                self._cancel(message.ids)
            case Call():
                self._held.append(message)

    def _add(self, requests: Iterable[Request | ScoreRequest]) -> None:
        if refusal := self._controller.state.refusal:
            self._send_finished([Finish(request.id, "error", refusal) for request in requests])
            return
        for request in requests:
            self._scheduler.add(request)

    def _cancel(self, ids: list[int]) -> None:
        for request_id in ids:
            self._scheduler.cancel(request_id)
        held_ids = {item.id for item in self._held if not isinstance(item, Call)}
        if cancelled := held_ids.intersection(ids):
            self._held = deque(item for item in self._held if isinstance(item, Call) or item.id not in cancelled)
            self._send_finished([Finish(request_id, "cancelled") for request_id in cancelled])

    def _send_finished(self, finishes: list[Finish]) -> None:
        """Of requests that never reached the scheduler."""
        outputs = self._scheduler.take_outputs()
        outputs.finished += finishes
        self._send(outputs)

    def _release_held(self) -> None:
        """Goes through what is held in order, up to the first call that must still wait."""
        while self._held:
            if isinstance(self._held[0], Call) and self._must_wait(self._held[0]):
                return
            item = self._held.popleft()
            if isinstance(item, Call):
                self._run_call(item)
            else:
                self._add([item])

    def _must_wait(self, call: Call) -> bool:
        if self._controller.state.is_halted:
            return False
        if call.mode == "keep":
            return self._scheduler.is_scoring
        return call.mode == "wait" and not self._scheduler.idle

    def _run_call(self, call: Call) -> None:
        while self._in_flight:  # they come in outputs of their own, which have the version of the weights before
            self._advance(None)
        if call.mode == "abort":
            self._scheduler.cancel_all()
        result = getattr(self._controller, call.method)(*call.arguments)
        outputs = self._scheduler.take_outputs()
        outputs.replies.append(Reply(call.id, result))
        outputs.state = self._controller.state
        self._send(outputs)

    def step(self) -> None:
        """Runs the calls whose time has come, and then a step, unless the engine is halted."""
        self._release_held()
        if self._controller.state.is_halted:
            self._send(self._scheduler.take_outputs())
        else:
            self._advance(self._scheduler.schedule())

    def _advance(self, step: InFlightStep | None) -> None:
        """Launches a step before it waits for the one ahead, so that the device works while the host does."""
        launched_at = time.perf_counter()
        if step is None and not self._in_flight:
            self._scheduler.guided.wait_for_any()
        records = None
        try:
            if step is not None:
                self._launch(step)
            if self._in_flight and (step is None or len(self._in_flight) >= self._executor.depth):
                records = self._wait_for_oldest()
        except Exception as error:  # whatever a back end raises must reach the callers, and not end the loop
            logger.exception("a step failed")
            self._in_flight.clear()
            message = f"a step failed: {type(error).__name__}: {error}"
            self._scheduler.fail_running(Failure(ErrorCode.STEP_FAILED, message))
        if records is not None:
            self._scheduler.update_from_output(records)
        outputs = self._scheduler.take_outputs()
        outputs.seconds_since_launch = time.perf_counter() - launched_at
        self._send(outputs)

    def _launch(self, step: InFlightStep) -> None:
        self._executor.forward(step.batch)
        if self._scheduler.guided.running:
            self._apply_grammar_bitmask(step)
        self._in_flight.append(self._executor.sample(self._scheduler.lm_head_batch(step)))

    def _apply_grammar_bitmask(self, step: InFlightStep) -> None:
        # A bitmask follows from the token before it, so the earlier steps' outputs are needed first.
        while self._in_flight and self._scheduler.guided.running:
            self._scheduler.update_from_output(self._wait_for_oldest())
        timeout = 0.0
        if self._executor.depth > 1:  # the device is busy with the step's layers for a while yet, so waiting is free
            timeout = min(self._step_seconds / 2, _MAX_BITMASK_WAIT_SECONDS)
        self._scheduler.apply_grammar_bitmask(step, timeout)

    def _wait_for_oldest(self) -> Array:
        wait_for_records = self._in_flight.popleft()
        records = wait_for_records()
        now = time.perf_counter()
        self._step_seconds = now - self._last_output_time
        self._last_output_time = now
        return records
