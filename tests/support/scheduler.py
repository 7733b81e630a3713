"""Runs the scheduler on the fake executor, and checks every answer."""

import queue
from array import array
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import chain, groupby

import numpy as np

from logitrt.plugins.logprobs.records import Full, LogprobSpec
from logitrt.runtime.backends.base import Limits
from logitrt.runtime.core import EngineCore
from logitrt.runtime.messages import Call, EngineState, ErrorCode, Request, ScoreRequest, Submit
from logitrt.runtime.scheduler.policy import Scheduler
from support.fake_executor import (
    POISON,
    VOCAB,
    FakeExecutor,
    FakeGrammarManager,
    expected_records,
    expected_samples,
    fake_missing_weights,
)

INJECTED = (ErrorCode.STEP_FAILED, "a step failed: OSError: injected")
REFUSALS = (ErrorCode.ASLEEP, ErrorCode.WEIGHTS_MISSING)


class Harness:
    def __init__(
        self,
        *,
        batch=8,
        budget=64,
        pool=4000,
        depth=2,
        reuse=True,
        pace=None,
        length=64,
        bidirectional=False,
        patch_cost=0,
        loras=0,
        states=0,
        window=0,
        window_pool=0,
    ):
        limits = Limits(batch, budget, length, pool, pace, bidirectional, patch_cost, loras)
        limits = replace(limits, state_slots=states, window=window, window_tokens=window_pool)
        self.bidirectional = bidirectional
        self.executor = FakeExecutor(limits, depth)
        self.scheduler = Scheduler(limits, VOCAB, reuse=reuse, image_features=self.executor.image_features)
        self.core = EngineCore(
            self.executor, self.scheduler, fake_missing_weights(), queue.SimpleQueue(), self._receive
        )
        self.scheduler.guided.grammars = FakeGrammarManager(np.random.default_rng(0))
        self.requests = []
        self.replies = []
        self.state = EngineState()
        # These are by request id.
        self.admitted = set()
        self.prompts = {}
        self.samples = defaultdict(list)
        self.finishes = {}
        self.pairs = {}
        self.scored = defaultdict(dict)
        self.cached = Counter()
        self.versions = defaultdict(list)  # of the weights: for the prompt and then each sample, or for each `Scored`

    def _receive(self, outputs):
        """Called after every step."""
        self.stats = outputs.stats
        answered = [each.id for each in outputs.prompts + outputs.scored] + outputs.sampled_request_ids
        for request_id in answered:
            self.versions[request_id].append(self.stats["weight_version"])
        for request_id in outputs.admitted:
            assert request_id not in self.admitted and request_id not in self.finishes
            self.admitted.add(request_id)
        for done in outputs.prompts:
            assert done.id in self.admitted and done.id not in self.prompts and done.id not in self.finishes
            self.prompts[done.id] = done
        for scored in outputs.scored:
            assert scored.id not in self.finishes
            self.cached[scored.id] += scored.cached_tokens
            for at, record in enumerate(scored.records, scored.start):
                assert self.scored[scored.id].setdefault(at, record) is record
        for request_id, record in zip(outputs.sampled_request_ids, outputs.sampled_records, strict=True):
            assert request_id in self.prompts and request_id not in self.finishes
            self.samples[request_id].append(record)
        for finish in outputs.finished:
            assert self.finishes.setdefault(finish.id, finish) is finish
        self.replies += [reply.result for reply in outputs.replies]
        self.state = outputs.state or self.state
        self.scheduler.check_integrity()
        self.scheduler.guided.grammars.deliver()

    def add(self, prompt, **fields):
        self.requests.append(request := Request(len(self.requests), array("i", prompt), **fields))
        self.core.receive(Submit([request]))
        return request

    def score(self, pairs, logprob_spec=LogprobSpec(), selected_ids=(), extra_keys=None, group_id=None, **fields):  # noqa: B008
        """`pairs` are (context, continuation). Neighbours with equal contexts form a group."""
        groups = [(context, len(list(members))) for context, members in groupby(context for context, _ in pairs)]
        contexts, continuations = [context for context, _ in groups], [own for _, own in pairs]
        request = ScoreRequest(
            id=len(self.requests),
            logprob_spec=logprob_spec,
            context_tokens=np.array(list(chain(*contexts)), np.int32),
            context_bounds=np.cumsum([0, *map(len, contexts)]),
            context_of=np.array([index for index, (_, size) in enumerate(groups) for _ in range(size)], int),
            tokens=np.array(list(chain(*continuations)), np.int32),
            bounds=np.cumsum([0, *map(len, continuations)]),
            selected_ids=np.array(selected_ids, np.int32),
            extra_keys=extra_keys,
            group_id=group_id,
            **fields,
        )
        self.requests.append(request)
        self.pairs[request.id] = pairs
        self.core.receive(Submit([request]))
        return request

    def call(self, method, *arguments, mode=None):
        """It runs in a later step, and its result is then the next of `replies`."""
        self.core.receive(Call(0, method, arguments, mode))

    def drain(self):
        """Runs to the end, checks every answer, and returns the positions computed since the start."""
        for _ in range(5000):
            self.core.step()
            if self.scheduler.idle and len(self.finishes) == len(self.requests):
                break
        assert len(self.finishes) == len(self.requests)
        assert [self.stats[name] for name in ("kv_tokens_used", "running", "waiting")] == [0, 0, 0]
        for request in self.requests:
            if isinstance(request, ScoreRequest):
                self._check_scores(request, self.finishes[request.id], self.scored[request.id])
            else:
                self._check(request, self.finishes[request.id], self.samples[request.id])
        return self.stats["computed_tokens"]

    def _check_scores(self, request, finish, records):
        assert finish.reason != "error" or finish.error == INJECTED or finish.error.code in REFUSALS
        assert finish.reason != "length" or len(records) == len(request.tokens)
        (version,) = set(self.versions[request.id]) or {0}
        model = {"adapter": request.adapter, "version": version}
        for index, (context, own) in enumerate(self.pairs[request.id]):
            start = request.bounds.item(index)
            images = request.images[request.context_of[index]] if request.images else ()
            ids = request.selected_ids[start:] if request.selected_ids.ndim == 2 else request.selected_ids
            for at, expected in enumerate(
                expected_records(
                    [*context, *own], len(context), request.logprob_spec, ids, images, self.bidirectional, **model
                ),
                start,
            ):
                assert at not in records or records[at].tolist() == expected.tolist()

    def _check(self, request, finish, samples):
        placeholders = [position for _, positions in request.images for position in positions]
        is_poisoned = POISON in np.delete(request.prompt, placeholders)
        if finish.reason == "error" and finish.error != INJECTED and finish.error.code not in REFUSALS:
            assert is_poisoned and finish.error.code == ErrorCode.NAN_LOGITS
        prompt_version, *versions = self.versions[request.id] or [0]
        expected = expected_samples(request, self.bidirectional, versions or [0])
        assert samples == expected[: len(samples)]
        if finish.reason in ("stop", "length"):
            assert len(samples) == len(expected) and request.id in self.prompts
            stopped = bool(samples) and np.frombuffer(samples[-1], np.int32)[0] in request.stop_ids
            assert finish.reason == ("stop" if stopped else "length")
            assert not is_poisoned or not request.max_tokens
        if request.prompt_logprob_spec and request.id in self.prompts:
            end = None if request.max_tokens else -1
            keeps_logits = request.prompt_logprob_spec.full == Full.LOGITS
            expected = expected_records(
                request.prompt.tolist(),
                1,
                request.prompt_logprob_spec,
                (),
                request.images,
                self.bidirectional,
                end,
                keeps_logits,
                request.adapter,
                prompt_version,
            )
            np.testing.assert_array_equal(self.prompts[request.id].records, expected)
