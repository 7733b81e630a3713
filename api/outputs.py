"""The results of `generate`. A streamed result changes only when its reader advances it."""

import asyncio
import os
from collections.abc import AsyncIterator, Generator, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np

from logitrt.api.errors import EngineError, check_not_forked
from logitrt.api.generation.output_processor import RequestState, Sample, StreamUpdate
from logitrt.api.generation.resolved_params import ResolvedParams
from logitrt.api.generation.tool_calls import ToolCall
from logitrt.api.logprobs import LogprobList, Position
from logitrt.runtime.messages import ErrorCode, Failure
from logitrt.utils.arrays import Array

_COPIED_EARLY = Failure(ErrorCode.CANCELLED, "this copy was made before its request finished; copy it after result()")


class CompletionOutput:
    """One sample of a prompt. What was not asked for is None.

    Attributes:
        index: Its place among the `n` samples.
        text: The generated text, without the end token, a stop token or a stop string.
        reasoning: In a chat with gpt-oss, what it wrote in its analysis channel. `text` then has only the answer.
        token_ids: Every sampled token, those that `text` leaves out too.
        logprobs: For each of those tokens, a `{token id: Logprob}` dict of the top logprobs and the token itself.
        token_logprobs: The sampled tokens' own logprobs as a float32 array, which is quicker to read than `logprobs`.
        cumulative_logprob: Their sum.
        weight_versions: For each of `token_ids`, the version of the weights that sampled it and gave its logprobs.
        text_diff, token_ids_diff, logprobs_diff: What is new since a stream last yielded; without streaming, all.
        prompt_logprobs: As in TensorRT-LLM: entry i scores prompt token i + 1, and the last the first generated token.
            Those of an image's own positions are None.
        generation_logits: The raw float32 logits, [generated tokens, vocabulary].
        tool_calls: The calls that it made, in OpenAI's shape, once a chat with tools has finished.
        finish_reason: "stop", "length", "cancelled" or "error"; None while it runs.
        stop_reason: The stop string or stop token id that ended it; None for an end token.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        self.text = ""
        self.text_diff = ""
        self.reasoning: str | None = None
        self.token_ids: list[int] = []
        self.token_ids_diff: list[int] = []
        self.weight_versions: list[int] = []
        self.logprobs: LogprobList[Position] | None = None
        self.logprobs_diff: LogprobList[Position] | None = None
        self.token_logprobs: Array | None = None
        self.cumulative_logprob: float | None = None
        self.prompt_logprobs: LogprobList[Position | None] | None = None
        self.generation_logits: Array | None = None
        self.tool_calls: list[ToolCall] | None = None
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None

    @property
    def length(self) -> int:
        """The number of sampled tokens."""
        return len(self.token_ids)

    def __repr__(self) -> str:
        return _repr(
            self, "index", "text", "token_ids", "logprobs", "cumulative_logprob", "finish_reason", "stop_reason"
        )


class RequestOutput:
    """The result for one prompt. Wait for it with `result()` or `await`; stream it with `for` or `async for`.

    Attributes:
        request_id: A number that no other request of this `LLM` has.
        prompt: The prompt's text, with one placeholder for each image. None if it was given as ids.
        outputs: A `CompletionOutput` for each of the `n` samples.
        prompt_logprobs: As in vLLM: entry i scores prompt token i. Entry 0 is None, as are an image's own positions.
        context_logits: The raw float32 logits, [prompt tokens, vocabulary].
        cached_tokens: How many of the prompt's tokens came from the cache.
        weight_version: The version of the weights that computed its prompt; None until it has begun to run.
    """

    def __init__(self, state: RequestState, owner: object) -> None:
        resolved = state.resolved
        self.request_id = state.samples[0].request.id
        self.prompt = state.prompt.text
        self.outputs = list(map(CompletionOutput, range(resolved.params.n)))
        self.prompt_logprobs: LogprobList[Position | None] | None = None
        self.context_logits: Array | None = None
        self.cached_tokens = 0
        self.weight_version: int | None = None

        self._prompt_ids = state.prompt.ids
        # None once everything has been copied out of it. The dispatcher's thread may clear it at any moment, so each
        # method reads it just once.
        self._state: RequestState | None = state
        self._owner = owner  # the LLM, which must outlive its unfinished requests
        self._pid = os.getpid()
        self._error: Failure | None = None
        self._streams: list[_SampleStream] = []
        self._is_streamed = state.streaming
        self._is_early_copy = False
        self._is_iterating = False
        self._has_yielded_finished = False

        if resolved.shows_records:  # what was asked for starts out empty, not None
            for output in self.outputs:
                _set_records(output, resolved, resolved.no_records, 0)
        if state.streaming:
            self._streams = [_SampleStream(state, output) for output in self.outputs]
        else:
            state.on_finished = self._copy_finished

    @cached_property
    def prompt_token_ids(self) -> list[int]:
        """The prompt as the model saw it, with any special tokens and images' tokens, and after any truncation."""
        return self._prompt_ids.tolist()

    @property
    def finished(self) -> bool:
        """Whether the request has ended, and this object holds all of it."""
        state = self._live_state()
        # While a loop iterates over this object, only that loop may advance it.
        if state is not None and state.streaming and state.finished and not self._is_iterating:
            self._apply_updates(state, len(state.updates))
        return self._state is None and not self._is_early_copy

    def result(self, timeout: float | None = None) -> Self:
        """Waits until the request has finished, and returns this object. Ctrl-C aborts the request.

        Raises:
            EngineError: The request failed.
            TimeoutError: It has not finished after `timeout` seconds. It is left running.
        """
        state = self._live_state()
        if state is not None:
            try:
                state.changed.wait(lambda: state.finished, timeout)
            except KeyboardInterrupt:
                self.abort()
                raise
        return self._final_result()

    async def aresult(self) -> Self:
        """`result` for coroutines, and the same as awaiting this object. Cancelling the task aborts the request."""
        state = self._live_state()
        if state is not None:
            try:
                await state.changed.wait_async(lambda: state.finished)
            except asyncio.CancelledError:
                self.abort()
                raise
        return self._final_result()

    def abort(self) -> None:
        """Ends the request soon. It keeps what it has, and its `finish_reason` becomes "cancelled"."""
        state = self._state
        if state is not None and self._pid == os.getpid():  # a forked child leaves the parent's request alone
            state.abort()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.aresult().__await__()

    def __iter__(self) -> Iterator[Self]:
        """Yields this object after each token, or just once if it is not streamed. Leaving early aborts the request."""
        self._is_iterating = True
        try:
            while (state := self._live_state()) is not None and state.streaming:
                state.changed.wait(state.updates.__len__)
                self._apply_updates(state, 1)
                if self._state is not None:  # the last update is yielded below, once it is known not to be an error
                    yield self
            self.result()
            if not self._has_yielded_finished:
                self._has_yielded_finished = True
                yield self
        finally:
            self._is_iterating = False
            self.abort()

    async def __aiter__(self) -> AsyncIterator[Self]:
        """`__iter__` for coroutines."""
        self._is_iterating = True
        try:
            while (state := self._live_state()) is not None and state.streaming:
                await state.changed.wait_async(state.updates.__len__)
                self._apply_updates(state, 1)
                if self._state is not None:
                    yield self
            await self.aresult()
            if not self._has_yielded_finished:
                self._has_yielded_finished = True
                yield self
        finally:
            self._is_iterating = False
            self.abort()

    def __repr__(self) -> str:
        names = ["request_id", "prompt", "prompt_token_ids", "outputs"]
        if self._state is None or self._pid == os.getpid():
            names.append("finished")
        return _repr(self, *names)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a stream holds what has been read so far, and never advances."""
        if self.finished or self._is_early_copy:
            return vars(self) | {"_is_iterating": False}
        if not self._is_streamed:  # the dispatcher's thread may be filling it in
            raise TypeError("a request that has not finished cannot be pickled or copied; call result() first")
        detached: dict[str, Any] = {"_state": None, "_owner": None, "_streams": [], "_is_iterating": False}
        return vars(self) | detached | {"_is_early_copy": True, "_error": _COPIED_EARLY}

    def _live_state(self) -> RequestState | None:
        """`_state`, or an error if this process would wait for it in vain."""
        state = self._state
        if state is not None and not state.finished:
            check_not_forked(self._pid)
        return state

    def _final_result(self) -> Self:
        """For a request that has finished."""
        state = self._state
        if state is not None:  # it is streamed, and its reader has not reached the end
            self._apply_updates(state, len(state.updates))
        if self._error:
            raise EngineError.from_failure(self._error)
        return self

    def _copy_finished(self, state: RequestState) -> None:
        """Called from the dispatcher's thread when a request that is not streamed finishes."""
        resolved = state.resolved
        for output, sample in zip(self.outputs, state.samples, strict=True):
            output.token_ids = sample.token_ids
            output.token_ids_diff = sample.token_ids.copy()
            output.weight_versions = sample.weight_versions(0, len(sample.token_ids))
            output.text = sample.text
            output.text_diff = sample.text
            output.reasoning = sample.reasoning or None
            if resolved.shows_records:
                _set_records(output, resolved, np.frombuffer(sample.records, resolved.record_dtype), 0)
            if resolved.scores_prompt:
                _set_prompt_logprobs(output, state, sample)
            _set_finish(output, state, sample)
        self._copy_prompt(state)
        self._release(state)

    def _apply_updates(self, state: RequestState, count: int) -> None:
        """Advances a streamed request by its next `count` updates."""
        for stream in self._streams:
            stream.clear_diffs()
        latest = {}
        for _ in range(count):
            update = state.updates.popleft()
            latest[update.sample_index] = update
        for index, update in latest.items():
            self._streams[index].advance_to(update)
        self._copy_prompt(state)
        if all(output.finish_reason for output in self.outputs):
            self._release(state)

    def _copy_prompt(self, state: RequestState) -> None:
        self.cached_tokens = state.cached_tokens
        self.weight_version = state.weight_version
        records = state.prompt_records
        if records is None:
            return
        resolved = state.resolved
        if resolved.num_prompt_logprobs is not None:
            parts = _prompt_parts(state, records)
            self.prompt_logprobs = LogprobList([[None], *parts], resolved.num_prompt_logprobs, resolved.vocabulary)
        last_record = state.last_prompt_record
        if resolved.params.return_context_logits and last_record is not None and self.context_logits is None:
            self.context_logits = np.concatenate([records["full"], last_record["full"]])

    def _release(self, state: RequestState) -> None:
        self._error = state.error
        self._state = None
        self._owner = None
        self._streams = []
        state.samples = []  # they point back at the state, and a cycle would keep their records until it is collected


class _SampleStream:
    """Copies a streamed sample into its `CompletionOutput`, a part at a time."""

    def __init__(self, state: RequestState, output: CompletionOutput) -> None:
        self._state = state
        self._output = output
        self._records = state.resolved.no_records  # a copy of the sample's, with room to grow
        self._num_tokens = 0
        self._diff_start = 0

    def clear_diffs(self) -> None:
        output = self._output
        self._diff_start = self._num_tokens
        output.text_diff = ""
        output.token_ids_diff = []
        if output.logprobs_diff is not None:
            output.logprobs_diff = LogprobList([], 0, None)

    def advance_to(self, update: StreamUpdate) -> None:
        output = self._output
        resolved = self._state.resolved
        sample = self._state.samples[output.index]
        new_ids = sample.token_ids[self._num_tokens : update.num_tokens]
        output.token_ids += new_ids
        output.token_ids_diff += new_ids
        output.weight_versions += sample.weight_versions(self._num_tokens, update.num_tokens)
        output.text_diff += sample.text[len(output.text) : update.num_characters]
        output.text = sample.text[: update.num_characters]
        output.reasoning = sample.reasoning[: update.num_reasoning_characters] or None
        if resolved.shows_records and new_ids:
            self._copy_records(sample, update)
            _set_records(output, resolved, self._records[: update.num_tokens], self._diff_start)
        self._num_tokens = update.num_tokens
        _set_prompt_logprobs(output, self._state, sample)
        if update.finished:
            _set_finish(output, self._state, sample)

    def _copy_records(self, sample: Sample, update: StreamUpdate) -> None:
        """A view would not do: the sample's bytearray cannot grow while anything views it."""
        dtype = self._records.dtype
        if update.num_tokens > len(self._records):
            grown = np.empty(update.num_tokens if update.finished else 2 * update.num_tokens, dtype)
            grown[: self._num_tokens] = self._records[: self._num_tokens]
            self._records = grown
        new_bytes = slice(self._num_tokens * dtype.itemsize, update.num_tokens * dtype.itemsize)
        self._records.view(np.uint8).data[new_bytes] = sample.records[new_bytes]


def _set_records(output: CompletionOutput, resolved: ResolvedParams, records: Array, diff_start: int) -> None:
    """`records` are those of all the output's tokens, and they are new from `diff_start` on."""
    if resolved.num_logprobs is not None:
        shown = records["processed"] if resolved.shows_processed else records
        output.logprobs = LogprobList([shown], resolved.num_logprobs, resolved.vocabulary)
        output.logprobs_diff = LogprobList([shown[diff_start:]], resolved.num_logprobs, resolved.vocabulary)
        output.token_logprobs = shown["logprob"].copy()
        output.cumulative_logprob = 0.0
        if len(records):  # every result starts with none, and even an empty sum is slow in NumPy
            output.cumulative_logprob = float(np.add.reduce(output.token_logprobs, dtype=np.float64))
    if resolved.params.return_generation_logits:
        output.generation_logits = records["full"]


def _set_prompt_logprobs(output: CompletionOutput, state: RequestState, sample: Sample) -> None:
    resolved = state.resolved
    if resolved.num_prompt_logprobs is None or state.prompt_records is None:
        return
    parts = _prompt_parts(state, state.prompt_records)
    # The first token's record is at temperature 1, and one list must not mix two temperatures.
    if output.token_ids and sample.first_record is not None and resolved.params.prompt_logprobs_temperature == 1:
        parts.append(sample.first_record)
    output.prompt_logprobs = LogprobList(parts, resolved.num_prompt_logprobs, resolved.vocabulary)


def _prompt_parts(state: RequestState, records: Array) -> list[Array | list[None]]:
    """`records` are those of the prompt's tokens after the first. Those of an image's own positions become None."""
    if not state.prompt.images:
        return [records]
    is_image = np.zeros(len(state.prompt.ids), bool)
    for _, positions in state.prompt.images:
        is_image[positions] = True
    is_image = is_image[1:]
    bounds = [0, *(np.flatnonzero(np.diff(is_image)) + 1).tolist(), len(records)]
    return [
        [None] * (stop - start) if is_image[start:stop].any() else records[start:stop]
        for start, stop in pairwise(bounds)
    ]


def _set_finish(output: CompletionOutput, state: RequestState, sample: Sample) -> None:
    output.finish_reason = sample.finish_reason
    output.stop_reason = sample.stop_reason
    resolved = state.resolved
    if resolved.tools and resolved.channels:
        if resolved.tools.finds_calls:
            output.tool_calls = resolved.tools.as_tool_calls(sample.calls)
    elif resolved.tools and resolved.vocabulary:
        _, output.tool_calls = resolved.tools.split(output.text, state.prompt.text)
        if resolved.params.skip_special_tokens and not output.tool_calls and not state.streaming:
            output.text = resolved.tools.without_special_markers(output.text, resolved.vocabulary)
            output.text_diff = output.text


def _repr(result: object, *names: str) -> str:
    fields = ", ".join(f"{name}={getattr(result, name)!r}" for name in names)
    return f"{type(result).__name__}({fields})"
