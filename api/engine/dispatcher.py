"""Sends requests to the engine core, and hands each of its outputs to the request that it belongs to."""

import itertools
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, Protocol

from logitrt.api.engine.load import Load
from logitrt.api.engine.stats import RequestTimer, StatLogger
from logitrt.api.errors import EngineError
from logitrt.build.weights.update import Update
from logitrt.runtime.messages import (
    Call,
    CallMethod,
    CallMode,
    Cancel,
    EngineOutputs,
    EngineState,
    ErrorCode,
    Failure,
    Finish,
    PromptDone,
    Request,
    Scored,
    ScoreRequest,
    Shutdown,
    Submit,
    TokenizerInfo,
)
from logitrt.runtime.process import EngineClient

logger = logging.getLogger("logitrt")


class SampleListener(Protocol):
    """Receives the outputs for its `request`. Calls come from the dispatcher's thread, so each must be short."""

    request: Request
    on_record: Callable[[bytes], None]

    def on_prompt(self, done: PromptDone, weight_version: int) -> None: ...

    def on_new_weights(self, weight_version: int) -> None: ...

    def on_finish(self, finish: Finish) -> None: ...


class ScoreListener(Protocol):
    """The same, for a `ScoreRequest`."""

    request: ScoreRequest

    def on_scored(self, scored: Scored, weight_version: int) -> None: ...

    def on_finish(self, finish: Finish) -> None: ...


def _digests(request: Any) -> list[bytes]:
    """Prompts with equal ids share little unless their images are the same."""
    return [image.digest for image, _ in request.images]


def _adapter_digest(request: Request | ScoreRequest) -> str:
    return request.adapter.digest if request.adapter else ""


class Dispatcher:
    """Its thread runs the client until it is shut down. Every request then finishes, and every call is answered."""

    def __init__(self, client: EngineClient, *, sort_prompts: bool, stat_logger: StatLogger | None) -> None:
        self.client = client
        self.stats = client.first_stats
        self.state = EngineState()  # as of the last call that has been answered
        self.unavailable_reason: str | None = None
        self.new_request_id = itertools.count().__next__
        self._sort_prompts = sort_prompts
        self.load = Load()
        self._timer = RequestTimer(stat_logger) if stat_logger else None

        self._listeners: dict[int, Any] = {}  # by request id: a `SampleListener` or a `ScoreListener`
        self._replies: dict[int, Future[Any]] = {}  # by call id
        self._sent_tokenizer_info = False
        self._num_update_holds = 0
        self._num_waiting_updates = 0
        self._lock = threading.Condition()  # reentrant

        self._thread = threading.Thread(target=self._run, name="logitrt", daemon=True)
        self._thread.start()

    @property
    def weight_version(self) -> int:
        return self.stats["weight_version"]

    def submit(self, listeners: Sequence[SampleListener] | Sequence[ScoreListener], group_id: int) -> None:
        """Sends their requests in one message, so they are scheduled together and start on one version of the weights.

        The scheduler takes turns between groups. A call is one group, however many times it submits.
        """
        by_id = {listener.request.id: listener for listener in listeners}
        requests = [listener.request for listener in listeners]
        for request in requests:
            request.group_id = group_id
        if self._sort_prompts and requests and isinstance(requests[0], Request):
            # Prompts that share a prefix become neighbours, so it is computed once however small the K/V pool is.
            requests.sort(key=attrgetter("prompt"))
            if any(request.images for request in requests):
                requests.sort(key=_digests)
        if self.client.limits.max_loras:
            # A call's requests start in order, so those with one adapter should not wait behind another's for a slot.
            requests.sort(key=_adapter_digest)
        with self._lock:
            self._check_running()
            # A call that is on its way may end the refusal, so then the core decides.
            if not self._replies and (refusal := self.state.refusal):
                raise EngineError.from_failure(refusal)
            self._listeners.update(by_id)
            self.load.on_submit(requests, group_id)
            if self._timer:
                self._timer.on_submit(by_id)
            self.client.send(Submit(requests))

    def cancel(self, request_ids: list[int]) -> None:
        """Each request that has not finished yet will finish as "cancelled"."""
        self.client.send(Cancel(request_ids))

    def call(self, method: CallMethod, *arguments: object, mode: CallMode | None = None) -> Future[Any]:
        """Runs a method of the core's `Controller`. The future gives its result, or raises `EngineError`."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # once sent, a call cannot be cancelled
        call = Call(self.new_request_id(), method, arguments, mode)
        with self._lock:
            self._check_running()
            self._replies[call.id] = future
            self.load.on_call()
            self.client.send(call)
        return future

    def send_tokenizer_info(self, tokenizer_info: TokenizerInfo) -> None:
        """Call this before submitting a grammar. The tokenizer is large, so only the first call sends it."""
        with self._lock:
            if not self._sent_tokenizer_info:
                self.call("set_tokenizer", tokenizer_info)
                self._sent_tokenizer_info = True

    def update_weights(self, update: Update) -> Future[int]:
        """The future gives the new version."""
        return self.call_between_jobs("update_weights", update, mode="wait")

    def call_between_jobs(self, method: CallMethod, *arguments: object, mode: CallMode) -> Future[Any]:
        """For an update, or a call that lets one apply at once. Waits until nobody holds those back, and sends it."""
        with self._lock:
            self._num_waiting_updates += 1
            try:
                self._lock.wait_for(lambda: not self._num_update_holds)
            finally:
                self._num_waiting_updates -= 1
                self._lock.notify_all()
            return self.call(method, *arguments, mode=mode)

    @contextmanager
    def hold_weight_updates(self) -> Iterator[None]:
        """No update, pause or sleep is sent inside this block, so all that it scores has one version of the weights."""
        with self._lock:
            # An update that is already waiting goes first. Otherwise overlapping holds could keep it out for ever.
            self._lock.wait_for(lambda: not self._num_waiting_updates)
            self._num_update_holds += 1
        try:
            yield
        finally:
            with self._lock:
                self._num_update_holds -= 1
                self._lock.notify_all()

    def shutdown(self, wait: bool) -> None:
        self.client.send(Shutdown())
        # A dropped LLM may be finalised on this very thread, which cannot wait for itself.
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()

    def _check_running(self) -> None:
        if self.unavailable_reason:
            raise EngineError(self.unavailable_reason, code=ErrorCode.ENGINE_STOPPED)

    def _run(self) -> None:
        failure = None
        try:
            self.client.run(self._deliver)
        except BaseException as error:  # whatever went wrong, nobody may be left waiting
            logger.exception("the engine stopped")
            failure = Failure(ErrorCode.ENGINE_STOPPED, f"the engine stopped: {type(error).__name__}: {error}")
        self._finish_everything(failure)

    def _deliver(self, outputs: EngineOutputs) -> None:
        weight_version = outputs.stats["weight_version"]
        if weight_version != self.weight_version:
            self._announce_weights(weight_version)
        self.stats = outputs.stats
        if outputs.state:
            self.state = outputs.state
        listeners = self._listeners
        # Before any caller wakes, so that its next request finds these places free.
        self.load.on_outputs(outputs, [listeners[finish.id].request for finish in outputs.finished])
        if self._timer:
            self._timer.on_outputs(outputs)
        for done in outputs.prompts:
            listeners[done.id].on_prompt(done, weight_version)
        for scored in outputs.scored:
            listeners[scored.id].on_scored(scored, weight_version)
        for request_id, record in zip(outputs.sampled_request_ids, outputs.sampled_records, strict=True):
            listeners[request_id].on_record(record)
        for finish in outputs.finished:
            listeners[finish.id].on_finish(finish)
            listener = listeners.pop(finish.id)
            if self._timer and isinstance(listener.request, Request):
                self._timer.on_sample_finished(listener)
            elif self._timer:
                self._timer.on_scoring_finished(listener.request, finish)
        for reply in outputs.replies:
            future = self._replies.pop(reply.id)
            if isinstance(reply.result, Failure):
                future.set_exception(EngineError.from_failure(reply.result))
            else:
                future.set_result(reply.result)

    def _announce_weights(self, weight_version: int) -> None:
        with self._lock:
            listeners = list(self._listeners.values())
        for listener in listeners:
            if isinstance(listener.request, Request):
                listener.on_new_weights(weight_version)

    def _finish_everything(self, failure: Failure | None) -> None:
        """`failure` is None after a shutdown."""
        with self._lock:
            self.unavailable_reason = failure.message if failure else "this LLM has been shut down"
        self.stats = self.stats | {"running": 0, "waiting": 0, "kv_tokens_used": 0}
        while self._replies:
            _, future = self._replies.popitem()
            future.set_exception(EngineError(self.unavailable_reason, code=ErrorCode.ENGINE_STOPPED))
        while self._listeners:
            request_id, listener = self._listeners.popitem()
            listener.on_finish(Finish(request_id, "error" if failure else "cancelled", failure))
