"""Collects each sample's records as they arrive, turns them into text, and finds where the sample stops.

The dispatcher's thread writes these objects. Callers read `RequestOutput`s, which `api/outputs.py` fills from them.
"""

import sys
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from logitrt.api.generation.calls.reader import Call
from logitrt.api.generation.detokenizer import Detokenizer
from logitrt.api.generation.harmony.detokenizer import ChannelDetokenizer
from logitrt.api.generation.resolved_params import ResolvedParams
from logitrt.api.inputs.prompts import Prompt
from logitrt.runtime.messages import Failure, Finish, PromptDone, Request
from logitrt.utils.arrays import Array
from logitrt.utils.waiting import Signal


class StreamUpdate(NamedTuple):
    """How far a streamed sample had come at one moment. Its tokens and text only grow, so their lengths are enough."""

    sample_index: int
    num_tokens: int
    num_characters: int
    finished: bool
    num_reasoning_characters: int = 0


class RequestState:
    """One prompt and its samples."""

    # Defaults on the class cost nothing when an instance is made, and a call may make thousands.
    weight_version: int | None = None
    cached_tokens = 0
    prompt_records: Array | None = None
    last_prompt_record: Array | None = None  # from the sample that gave `prompt_records`, and so from the same weights
    error: Failure | None = None
    finished = False
    on_finished: Callable[["RequestState"], None] | None = None

    def __init__(
        self,
        resolved: ResolvedParams,
        prompt: Prompt,
        max_tokens: int,
        requests: list[Request],
        streaming: bool,
        cancel: Callable[[list[int]], None],
    ) -> None:
        self.resolved = resolved
        self.prompt = prompt
        self.max_tokens = max_tokens
        self.streaming = streaming
        self.cancel = cancel
        self.changed = Signal()
        if streaming:
            self.updates: deque[StreamUpdate] = deque()  # those that the reader has not seen yet
        sample_type = IncrementalSample if streaming or resolved.stop_strings or resolved.channels else Sample
        self.samples: list[Sample] = []
        for index, request in enumerate(requests):
            self.samples.append(sample_type(self, index, request))
        self._num_unfinished = len(requests)

    def abort(self) -> None:
        if not self.finished:
            self.cancel([sample.request.id for sample in self.samples])

    def on_sample_finished(self, error: Failure | None) -> None:
        if error and not self.error:
            self.error = error
            self.abort()  # the other samples are of no use now
        self._num_unfinished -= 1
        if not self._num_unfinished:
            n = self.resolved.params.n
            if self.resolved.num_samples > n:  # best_of
                self.samples = sorted(self.samples, key=Sample.cumulative_logprob, reverse=True)[:n]
            if self.on_finished:
                self.on_finished(self)
                self.on_finished = None
            self.finished = True  # only now, because a reader on another thread goes ahead as soon as it sees this
        self.changed.notify()


class Sample:
    """A sample that is read only when it finishes. Until then a token costs no Python call."""

    first_record: Array | None = None  # kept only if it also scores the prompt's last position
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    text = ""
    reasoning = ""  # these two are only for an answer in channels
    calls: Sequence[Call] = ()
    _first_version: int | None = None  # of the weights, once its prompt is done
    _new_versions: tuple[tuple[int, int], ...] = ()  # each with the number of tokens that came before it

    def __init__(self, state: RequestState, index: int, request: Request) -> None:
        self._state = state
        self._resolved = state.resolved
        self._index = index
        self.request = request
        self.records = bytearray()  # a record for each token, end to end
        self.token_ids: list[int] = []
        self.on_record: Callable[[bytes], None] = self.records.extend

    def on_prompt(self, done: PromptDone, weight_version: int) -> None:
        state = self._state
        self._first_version = weight_version
        if self._index == 0 or state.weight_version is None:  # the first sample is the one that scores the prompt
            state.weight_version = weight_version
        if self._index == 0:
            state.cached_tokens = done.cached_tokens
            if done.records is not None:
                state.prompt_records = done.records.reshape(-1).view(self._resolved.prompt_record_dtype)

    def on_new_weights(self, weight_version: int) -> None:
        if self._first_version is not None:
            self._new_versions += ((self._num_tokens(), weight_version),)

    def _num_tokens(self) -> int:
        """Until it finishes, its first record may be wider than the others."""
        resolved = self._resolved
        if not self.records:
            return 0
        first_dtype = resolved.first_record_dtype if resolved.scores_prompt else resolved.record_dtype
        return 1 + (len(self.records) - first_dtype.itemsize) // resolved.record_dtype.itemsize

    def weight_versions(self, start: int, stop: int) -> list[int]:
        """The version that sampled each of these tokens."""
        versions = [self._first_version or 0] * (stop - start)
        for num_before, version in self._new_versions:
            first = max(start, num_before)
            versions[first - start :] = [version] * (stop - first)
        return versions

    def on_finish(self, finish: Finish) -> None:
        resolved = self._resolved
        self.finish_reason = finish.reason
        if resolved.scores_prompt and self.records:
            size = resolved.first_record_dtype.itemsize
            self.records[:size] = self._keep_first_record(bytes(self.records[:size]))
            if not self._state.max_tokens:
                self.finish_reason = "length"
        if self.records:
            # A record is a run of 32-bit words, and the first is its token.
            words_per_record = resolved.record_dtype.itemsize // 4
            self.token_ids = memoryview(self.records).cast("i")[::words_per_record].tolist()
            text_ids = self.token_ids
            if text_ids[-1] in resolved.stop_ids:
                self.finish_reason = "stop"
                if not self._stop_at_token(text_ids[-1]):
                    text_ids = text_ids[:-1]
            if resolved.vocabulary:
                text_bytes = resolved.vocabulary.joined_bytes(text_ids, resolved.hidden_ids)
                self.text = text_bytes.decode(errors="replace")
        self._state.on_sample_finished(finish.error if self.finish_reason == "error" else None)

    def cumulative_logprob(self) -> float:
        records = np.frombuffer(self.records, self._resolved.record_dtype)
        return float(records["logprob"].sum(dtype=np.float64))

    def _keep_first_record(self, record: bytes) -> bytes:
        """Keeps the first record, which may be wider than the others, for the prompt's logprobs and logits.

        Returns it cut to the width of the others, or no bytes if its token was sampled only for the prompt's sake.
        """
        resolved = self._resolved
        self.first_record = np.frombuffer(record, resolved.first_record_dtype)
        if self._index == 0:
            self._state.last_prompt_record = self.first_record
        if not self._state.max_tokens:
            return b""
        if resolved.first_logprob_spec == resolved.logprob_spec:
            return record
        narrow = np.empty(1, resolved.record_dtype)
        for name in resolved.record_dtype.names or ():
            values = self.first_record[name]
            if values.ndim > 1:
                values = values[:, : narrow[name].shape[1]]
            narrow[name] = values
        return narrow.tobytes()

    def _stop_at_token(self, token: int) -> bool:
        """Sets `stop_reason` for an end or stop token, and returns whether the token belongs in the text."""
        if token in self._resolved.end_ids:
            return False
        self.stop_reason = token
        return self._resolved.params.include_stop_str_in_output


class IncrementalSample(Sample):
    """A sample that is streamed or has stop strings or channels, so each token must be read as it arrives."""

    def __init__(self, state: RequestState, index: int, request: Request) -> None:
        super().__init__(state, index, request)
        self.on_record = self._add_record
        # Set when the last token arrives. The engine core may still send more records before its `Finish`.
        self._pending_finish_reason: str | None = None
        self._detokenizer = _detokenizer_for(state.resolved)

    def _num_tokens(self) -> int:
        return len(self.token_ids)

    def _add_record(self, record: bytes) -> None:
        if self._pending_finish_reason:
            return
        resolved = self._resolved
        if resolved.scores_prompt and self.first_record is None:
            record = self._keep_first_record(record)
            if not record:
                self._pending_finish_reason = "length"
                return
        token = int.from_bytes(record[:4], sys.byteorder)
        self.records += record
        self.token_ids.append(token)

        detokenizer = self._detokenizer
        if token in resolved.stop_ids:
            self._pending_finish_reason = "stop"
            is_in_text = self._stop_at_token(token)
            if detokenizer:
                detokenizer.add_stop_token(token, is_in_text)
                self.stop_reason = detokenizer.matched_stop or self.stop_reason
            return
        if detokenizer:
            detokenizer.add_token(token, may_stop=len(self.token_ids) > (resolved.params.min_tokens or 0))
            self.text = detokenizer.text
            if detokenizer.matched_stop is not None:
                self._pending_finish_reason = "stop"
                self.stop_reason = detokenizer.matched_stop
                self._state.cancel([self.request.id])  # the engine core knows nothing of stop strings
                return
        if len(self.token_ids) == self._state.max_tokens:
            self._pending_finish_reason = "length"  # the last token is streamed together with the finish
        elif self._state.streaming:
            self._add_update()
            self._state.changed.notify()

    def on_finish(self, finish: Finish) -> None:
        del self.on_record  # a bound method, and so a reference cycle
        if self._detokenizer:
            self._detokenizer.finish()
            self.text = self._detokenizer.text
        if isinstance(self._detokenizer, ChannelDetokenizer):
            self.reasoning = self._detokenizer.reasoning.text
            self.calls = self._detokenizer.calls
        self.finish_reason = self._pending_finish_reason or finish.reason
        if self._state.streaming:
            self._add_update()
        self._state.on_sample_finished(finish.error if self.finish_reason == "error" else None)

    def _add_update(self) -> None:
        num_characters = self._detokenizer.stable_length if self._detokenizer else 0
        finished = self.finish_reason is not None
        num_reasoning = 0
        if isinstance(self._detokenizer, ChannelDetokenizer):
            self.reasoning = self._detokenizer.reasoning.text
            num_reasoning = self._detokenizer.reasoning.stable_length
        self._state.updates.append(
            StreamUpdate(self._index, len(self.token_ids), num_characters, finished, num_reasoning)
        )


def _detokenizer_for(resolved: ResolvedParams) -> Detokenizer | ChannelDetokenizer | None:
    if not resolved.vocabulary:
        return None
    new_detokenizer = partial(
        Detokenizer,
        resolved.vocabulary,
        resolved.stop_strings,
        hidden_ids=resolved.hidden_ids,
        include_stop_string=resolved.params.include_stop_str_in_output,
    )
    if resolved.tools and resolved.channels:
        return ChannelDetokenizer(resolved.channels, resolved.stop_strings, new_detokenizer, resolved.tools.read_call)
    return new_detokenizer()
