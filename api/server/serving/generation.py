"""What completions and chat share: starting the job, and sending its results whole or as a stream."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from starlette.responses import StreamingResponse

from logitrt.api.engine.generation_job import GenerationJob
from logitrt.api.errors import EngineError
from logitrt.api.logprobs import Position
from logitrt.api.outputs import CompletionOutput, RequestOutput
from logitrt.api.server import limits
from logitrt.api.server.encoding import data_event
from logitrt.api.server.protocol.generation import GenerationRequest, StreamOptions
from logitrt.api.server.request_log import current_request
from logitrt.api.server.serving.answers.prompt_logprobs import prompt_logprobs_json
from logitrt.api.server.serving.model import ServedModel
from logitrt.api.server.serving.pieces import EncodedJson, LazyList, answer_bytes, answer_chunks, choice_event
from logitrt.api.server.serving.preparing import spellings
from logitrt.api.server.serving.usage import usage_json
from logitrt.api.server.transport import Reply
from logitrt.utils.cancellation import run_in_thread
from logitrt.utils.files import LOGPROB_FLOOR

_BYTES_PER_VALUE = 64  # about what a token or a logprob takes while it waits for a stream's reader
_BYTES_PER_PROMPT_LOGPROB = 8  # its id and its value
_TURN_SECONDS = 0.001  # a stream encodes for this long, and then lets the event loop serve the others
_MINUS_INFINITY = float("-inf")
_CUT_SHORT = ("cancelled", "error")
_NO_STREAM_OPTIONS = StreamOptions()


def start_generation(
    model: ServedModel,
    job: GenerationJob,
    cleanup: ExitStack,
    *,
    returns_prompt: bool,
    prompt_logprobs: int | None = None,
) -> list[RequestOutput]:
    """Starts the job if it is within the limits. It is aborted when `cleanup` closes."""
    num_positions = job.max_new_tokens
    if returns_prompt:
        num_positions += job.num_prompt_tokens
    limits.check_response_size(num_positions * (1 + job.num_top_logprobs))
    num_bytes = _BYTES_PER_VALUE * num_positions * (1 + job.num_top_logprobs)
    if prompt_logprobs is not None:
        num_entries = job.num_prompt_tokens * (1 + prompt_logprobs)
        limits.check(
            "the number of entries in prompt_logprobs", num_entries, limits.MAX_PROMPT_LOGPROBS, "prompt_logprobs"
        )
        num_bytes += _BYTES_PER_PROMPT_LOGPROB * num_entries
    model.admission.check(job.num_sequences)
    current_request.get().connection.stream_bytes = num_bytes
    results = job.start()

    def abort() -> None:
        for result in results:
            result.abort()

    cleanup.callback(abort)
    return results


def wire_logprob(position: Position, token_id: int) -> float:
    """JSON has no minus infinity."""
    logprob = position[token_id].logprob
    return LOGPROB_FLOOR if logprob == _MINUS_INFINITY else logprob


def _finish_reason(output: CompletionOutput) -> str | None:
    if output.finish_reason == "stop" and output.tool_calls:
        return "tool_calls"
    return "abort" if output.finish_reason == "cancelled" else output.finish_reason


def _version_spans(versions: Sequence[int]) -> list[dict[str, object]]:
    """vLLM's form of each token's weight version: the runs of tokens that share one."""
    spans: list[dict[str, object]] = []
    start = 0
    for version, run in groupby(versions):
        end = start + len(list(run))
        spans.append({"version": str(version), "start": start, "end": end})
        start = end
    return spans


class _News(NamedTuple):
    """A prompt's result has advanced, and stays as it is until `encoded` is set."""

    prompt_index: int
    encoded: asyncio.Event


class GenerationResponse(ABC):
    """Turns what is new in the results into chunks. A response that is not streamed is one chunk that holds it all."""

    def __init__(
        self,
        model: ServedModel,
        request: GenerationRequest,
        results: list[RequestOutput],
        *,
        id_prefix: str,
        object_name: str,
        echoes_prompt: bool = False,
    ) -> None:
        self._model = model
        self._request = request
        self._stream_options = request.stream_options or _NO_STREAM_OPTIONS
        self._results = results  # one for each prompt
        self._echoes_prompt = echoes_prompt
        # These two hold the indices of choices.
        self._started: set[int] = set()
        self._finished: set[int] = set()
        self._shared_fields = {
            "id": f"{id_prefix}-{request.request_id or uuid.uuid4().hex}",
            "object": object_name,
            "created": int(time.time()),
            "model": model.name_in_answer(request.model),
        }

    @abstractmethod
    def choice_fields(self, prompt_index: int, output: CompletionOutput, is_first: bool) -> dict[str, Any]:
        """The text and logprobs that are new in `output`. `is_first` is true for a choice's first chunk."""

    def first_chunk_fields(self) -> dict[str, Any]:
        """Fields that stand beside the choices in the first chunk only."""
        return {}

    def usage_details(self) -> dict[str, object]:
        """What a route adds to the last `usage`."""
        return {}

    @cached_property
    def _spellings(self) -> Sequence[str]:
        return spellings(self._model, self._request)

    def _prompt_logprobs(self, prompt_index: int) -> EncodedJson | None:
        num_top = self._request.prompt_logprobs
        logprobs = self._results[prompt_index].prompt_logprobs
        if num_top is None or logprobs is None:
            return None
        return prompt_logprobs_json(logprobs, num_top, self._spellings)

    async def reply(self) -> Reply:
        if self._request.stream:
            return self._events()
        for result in self._results:
            await result
        if self._request.prompt_logprobs is None:
            return await run_in_thread(lambda: answer_bytes(self._whole()))
        for result in self._results:
            self._has_failed(result)  # it raises now, since no error can be sent once the body has begun
        # A batch for a teacher comes to hundreds of megabytes of JSON, so that is never held whole.
        return StreamingResponse(answer_chunks(await run_in_thread(self._whole)), media_type="application/json")

    def _whole(self) -> dict[str, Any]:
        fields = self._chunk_fields(0)
        choices = LazyList(choice for index in range(len(self._results)) for choice in self._new_choices(index))
        return fields | {"choices": choices, "usage": self._usage()}

    async def _events(self) -> AsyncGenerator[bytes]:
        """Nothing is encoded ahead of a slow reader. The engine runs on, and its results wait as arrays."""
        # Each prompt's task puts its news here, and at its end None or its error.
        queue: asyncio.Queue[_News | Exception | None] = asyncio.Queue()
        tasks = [asyncio.create_task(self._watch_prompt(index, queue)) for index in range(len(self._results))]
        try:
            num_running = len(tasks)
            seconds_used = 0.0
            while num_running:
                item = await queue.get()
                if item is None:
                    num_running -= 1
                    continue
                if isinstance(item, Exception):
                    raise item
                start = time.perf_counter()
                if self._has_prompt_to_echo(item.prompt_index):  # which is too much to encode on the event loop
                    events = await run_in_thread(self._encode_new_events, item.prompt_index)
                else:
                    events = self._encode_new_events(item.prompt_index)
                item.encoded.set()
                yield events
                seconds_used += time.perf_counter() - start
                if seconds_used > _TURN_SECONDS:  # neither a queue with items nor a socket with room ever suspends
                    seconds_used = 0.0
                    await asyncio.sleep(0)
        finally:
            for task in tasks:
                task.cancel()
        if self._stream_options.include_usage:
            yield data_event(self._shared_fields | {"choices": [], "usage": self._usage()})

    async def _watch_prompt(self, prompt_index: int, queue: asyncio.Queue[_News | Exception | None]) -> None:
        news = _News(prompt_index, asyncio.Event())
        try:
            async for _ in self._results[prompt_index]:
                queue.put_nowait(news)
                await news.encoded.wait()
                news.encoded.clear()
        except Exception as error:
            queue.put_nowait(error)
        else:
            queue.put_nowait(None)

    def _has_prompt_to_echo(self, prompt_index: int) -> bool:
        n = self._request.n
        return self._echoes_prompt and not self._started.issuperset(range(prompt_index * n, (prompt_index + 1) * n))

    def _encode_new_events(self, prompt_index: int) -> bytes:
        fields = self._chunk_fields(prompt_index)
        choices = self._new_choices(prompt_index)
        if self._stream_options.continuous_usage_stats and self._stream_options.include_usage:
            return b"".join(choice_event(fields | {"usage": self._usage_of(choice)}, choice) for choice in choices)
        return b"".join(choice_event(fields, choice) for choice in choices)

    def _chunk_fields(self, prompt_index: int) -> dict[str, Any]:
        # The version is known once any prompt has a result, and is the same for all of them.
        self._shared_fields["weight_version"] = self._results[prompt_index].weight_version or 0
        if self._started:
            return self._shared_fields
        return self._shared_fields | self.first_chunk_fields()

    def _new_choices(self, prompt_index: int) -> Iterator[dict[str, Any]]:
        result = self._results[prompt_index]
        for output in result.outputs:
            if output.finish_reason in _CUT_SHORT and self._has_failed(result):
                continue
            index = prompt_index * self._request.n + output.index
            just_finished = output.finish_reason is not None and index not in self._finished
            if output.token_ids_diff or just_finished:
                yield self._choice(index, prompt_index, output)

    def _has_failed(self, result: RequestOutput) -> bool:
        """A sample that is cancelled while the engine runs on was aborted by a pause or a sleep, which is no failure.

        Until all its samples have finished, a failed result may yet raise an error that says more.
        """
        reasons = {output.finish_reason for output in result.outputs}
        has_failed = "error" in reasons or ("cancelled" in reasons and bool(self._model.engine.unavailable_reason))
        if has_failed and result.finished:
            raise EngineError("the request was cancelled")
        return has_failed

    def _choice(self, index: int, prompt_index: int, output: CompletionOutput) -> dict[str, Any]:
        choice = {"index": index, **self.choice_fields(prompt_index, output, is_first=index not in self._started)}
        self._started.add(index)
        if output.finish_reason:
            self._finished.add(index)
        if self._request.return_token_ids:
            choice["token_ids"] = output.token_ids_diff
        if self._request.return_weight_versions and output.finish_reason:
            choice["weight_versions"] = _version_spans(output.weight_versions)
        choice["finish_reason"] = _finish_reason(output)
        choice["stop_reason"] = output.stop_reason
        return choice

    def _usage_of(self, choice: dict[str, Any]) -> dict[str, object]:
        """Of that choice alone, so far."""
        prompt_index, sample_index = divmod(choice["index"], self._request.n)
        result = self._results[prompt_index]
        return usage_json(
            prompt_tokens=len(result.prompt_token_ids),
            completion_tokens=result.outputs[sample_index].length,
            cached_tokens=result.cached_tokens,
        )

    def _usage(self) -> dict[str, object]:
        usage = usage_json(
            prompt_tokens=sum(len(result.prompt_token_ids) for result in self._results),
            completion_tokens=sum(output.length for result in self._results for output in result.outputs),
            cached_tokens=sum(result.cached_tokens for result in self._results),
        )
        return usage | self.usage_details()
