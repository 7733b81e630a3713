"""Results with vLLM's fields. In each dict of logprobs the actual token is first, and the rest follow by rank."""

from dataclasses import dataclass

from logitrt.api import outputs as native
from logitrt.api.logprobs import Position
from logitrt.api.lora import LoRARequest


@dataclass
class CompletionOutput:
    """One sample. Its fields are those of `logitrt.CompletionOutput`, but a cancelled one's reason is "abort"."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[Position] | None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    lora_request: LoRARequest | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """The result for one prompt. Entry i of `prompt_logprobs` scores prompt token i, and entry 0 is None."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Position | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    lora_request: LoRARequest | None = None
    num_cached_tokens: int | None = None
    # As in vLLM with its statistics off, and for a model that has no encoder.
    metrics: None = None
    encoder_prompt: None = None
    encoder_prompt_token_ids: None = None


def latest_part(
    request_id: str,
    result: native.RequestOutput,
    lora_request: LoRARequest | None,
    *,
    with_prompt_logprobs: bool = True,
) -> RequestOutput:
    """What is new in `result` since its stream last yielded. If it is not streamed, that is all of it."""
    prompt_logprobs = result.prompt_logprobs if with_prompt_logprobs else None
    return RequestOutput(
        request_id=request_id,
        prompt=result.prompt,
        prompt_token_ids=result.prompt_token_ids,
        prompt_logprobs=None if prompt_logprobs is None else prompt_logprobs.with_actual_first(),
        outputs=[_latest_of_sample(output, lora_request) for output in result.outputs],
        finished=all(output.finish_reason for output in result.outputs),
        lora_request=lora_request,
        num_cached_tokens=result.cached_tokens,
    )


def _latest_of_sample(output: native.CompletionOutput, lora_request: LoRARequest | None) -> CompletionOutput:
    return CompletionOutput(
        index=output.index,
        text=output.text_diff,
        token_ids=output.token_ids_diff,
        cumulative_logprob=output.cumulative_logprob,
        logprobs=None if output.logprobs_diff is None else output.logprobs_diff.with_actual_first(),
        finish_reason="abort" if output.finish_reason == "cancelled" else output.finish_reason,
        stop_reason=output.stop_reason,
        lora_request=lora_request,
    )


def prepend(earlier: RequestOutput, part: RequestOutput) -> None:
    """Makes `part`, which follows `earlier`, hold both. `earlier` is left as it is, since its reader may keep it."""
    part.prompt_logprobs = earlier.prompt_logprobs or part.prompt_logprobs
    for before, output in zip(earlier.outputs, part.outputs, strict=True):
        output.text = before.text + output.text
        output.token_ids = before.token_ids + output.token_ids
        if before.logprobs is not None and output.logprobs is not None:
            output.logprobs = before.logprobs + output.logprobs
