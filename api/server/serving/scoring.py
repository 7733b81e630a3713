"""`/v1/score` and `/v1/choose`."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from logitrt.api.engine.scoring_job import ScoringJob
from logitrt.api.scoring.chat import ChatScore
from logitrt.api.scoring.choose import Choice
from logitrt.api.scoring.score import Score, requested_fields
from logitrt.api.server import limits
from logitrt.api.server.protocol.scoring import ChooseRequest, ScoreRequest
from logitrt.api.server.serving.model import ServedModel
from logitrt.api.server.serving.pieces import LazyList, answer_bytes, list_of, list_of_array
from logitrt.api.server.serving.scoring_inputs import given_contexts, images_in, prepare_choose, prepare_score
from logitrt.api.server.serving.usage import usage_json
from logitrt.utils.cancellation import run_in_thread


async def score(model: ServedModel, request: ScoreRequest, cleanup: ExitStack) -> bytes:
    job = await model.prepare(partial(prepare_score, model, request), images_in(request), cleanup)
    await _run(model, job, cleanup)
    return await run_in_thread(_encode_scores, model.name_in_answer(request.model), job)


async def choose(model: ServedModel, request: ChooseRequest, cleanup: ExitStack) -> bytes:
    job = await model.prepare(partial(prepare_choose, model, request), images_in(request), cleanup)
    await _run(model, job, cleanup)
    return await run_in_thread(_encode_choices, model.name_in_answer(request.model), request, job)


async def _run(model: ServedModel, job: ScoringJob[Any], cleanup: ExitStack) -> None:
    limits.check_response_size(job.num_context_tokens + job.num_values)
    model.admission.check(job.num_sequences)
    job.start()
    await job.wait_async()


def _encode_scores(model_name: str, job: ScoringJob[list[Score]] | ScoringJob[list[ChatScore]]) -> bytes:
    scores: Sequence[Score | ChatScore] = job.result()
    data = LazyList(
        {"index": index, **(_chat_fields(score) if isinstance(score, ChatScore) else _score_fields(score))}
        for index, score in enumerate(scores)
    )
    response = {"object": "list", "model": model_name, "data": data, **_job_fields(job)}
    return answer_bytes(response, floor=True)


def _encode_choices(model_name: str, request: ChooseRequest, job: ScoringJob[list[Choice]]) -> bytes:
    choices = job.result()
    # Equal choices are scored once, so the job's size does not bound this.
    scores = [each for choice in choices for each in choice.scores]
    limits.check_response_size(sum(len(each.context_token_ids) + len(each.logprobs) for each in scores))
    _, is_single = given_contexts(request.context)
    if is_single:
        response = {"model": model_name, **_choice_fields(choices[0])}
    else:
        response = {"object": "list", "model": model_name, "data": LazyList(map(_choice_fields, choices))}
    return answer_bytes(response | _job_fields(job), floor=True)


def _choice_fields(choice: Choice) -> dict[str, object]:
    fields = {
        "index": choice.index,
        "choice": choice.choice,
        "probs": choice.probs.tolist(),
        "scores": LazyList(map(_score_fields, choice.scores)),
    }
    if choice.warning:
        fields["warning"] = choice.warning
    return fields


def _chat_fields(score: ChatScore) -> dict[str, object]:
    """Those of `as_json`, but the turns are encoded one at a time."""
    totals = {name: getattr(score, name) for name in ("sum", "mean", "num_tokens", "perplexity")}
    return {"turns": LazyList(map(_score_fields, score.turns)), **totals}


def _score_fields(score: Score) -> dict[str, object]:
    fields = requested_fields(score)
    for name, value in fields.items():
        if isinstance(value, np.ndarray):
            fields[name] = list_of_array(value)
        elif isinstance(value, list):
            fields[name] = list_of(value, count=len(value))
    return fields


def _job_fields(job: ScoringJob[Any]) -> dict[str, object]:
    num_tokens = job.num_context_tokens + job.num_scored_tokens
    return {
        "usage": usage_json(prompt_tokens=num_tokens, completion_tokens=0, cached_tokens=job.cached_tokens),
        "weight_version": job.weight_version,
    }
