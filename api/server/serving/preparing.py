"""What a completion or chat request means on this server: its parameters, and its prompts after truncation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

from logitrt.api.inputs import validation
from logitrt.api.params import SamplingParams
from logitrt.api.server.errors import ApiError
from logitrt.api.server.protocol.generation import GenerationRequest
from logitrt.api.server.serving.model import ServedModel


def sampling_params(model: ServedModel, request: GenerationRequest) -> SamplingParams:
    """With the server's defaults. In `request`, a count of -1 logprobs is replaced by the size of the vocabulary."""
    for name in request.logprob_count_fields:
        setattr(request, name, _num_logprobs(model, name, getattr(request, name)))
    if "logprobs_mode" not in request.model_fields_set:
        request.logprobs_mode = model.settings.logprobs_mode
    params = request.to_sampling_params()

    # A request's own `logprobs_mode` leaves the prompt's logprobs raw, as the Python API does.
    is_processed = model.settings.logprobs_mode == request.logprobs_mode == "processed"
    if is_processed and params.temperature and params.prompt_logprobs is not None:
        params.prompt_logprobs_temperature = params.temperature
    return params


def _num_logprobs(model: ServedModel, name: str, count: int | None) -> int | None:
    asked = f"{name} is {count}"
    if count == -1:
        count = model.engine.model_info.vocab_size
        asked += f", which is all {count:,} tokens"
    limit = model.settings.max_logprobs
    if count is not None and count > limit:
        raise ApiError(400, f"{asked}, and --max-logprobs is {limit:,}", param=name, code="limit_exceeded")
    return count


def spellings(model: ServedModel, request: GenerationRequest) -> Sequence[str]:
    """How the answer's logprobs name each token."""
    texts = model.tokenizer.vocabulary.spellings
    return _id_spellings(len(texts)) if spells_ids(model, request) else texts


def spells_ids(model: ServedModel, request: GenerationRequest) -> bool:
    if request.return_tokens_as_token_ids is None:
        return model.settings.return_tokens_as_token_ids
    return request.return_tokens_as_token_ids


@lru_cache(maxsize=1)
def _id_spellings(num_ids: int) -> list[str]:
    return [f"token_id:{token}" for token in range(num_ids)]


def num_kept_tokens(model: ServedModel, request: GenerationRequest, params: SamplingParams) -> int | None:
    """A `truncate_prompt_tokens` of -1 keeps as many as leave room for one new token."""
    count = request.truncate_prompt_tokens
    if count == 0:
        message = "truncate_prompt_tokens must be at least 1, or -1 for as many as fit"
        raise ApiError(400, message, param="truncate_prompt_tokens")
    if count == -1:
        return max(1, model.engine.model_info.longest_sequence - (params.max_tokens != 0))
    return count


def truncated_ids(
    model: ServedModel, prompt: str | list[int], count: int, *, side: str, add_special_tokens: bool
) -> list[int] | None:
    """None if nothing is cut off. As in vLLM, a BOS that the tokenizer adds to a text stays, and takes one place."""
    prefix: list[int] = []
    count = min(count, model.max_seq_len + 1)  # so that no more is tokenised than shows that it cannot fit
    if isinstance(prompt, str):
        tokenizer = model.tokenizer
        text = validation.text("the prompt", prompt)
        if side == "left":
            (ids,) = tokenizer.encode([tokenizer.enough_of_end(text, count + 1)], add_special_tokens)
        else:
            ids = []
            for piece in tokenizer.encode_in_pieces(text, add_special_tokens):
                ids += piece
                if len(ids) > count:
                    break
        if add_special_tokens and len(tokenizer.prefix_ids) < count:
            prefix = tokenizer.prefix_ids
    else:
        ids = prompt
    if len(ids) <= count:
        return None
    return ids[:count] if side == "right" else prefix + ids[len(prefix) - count :]


@contextmanager
def errors_in_own_words(request: GenerationRequest) -> Iterator[None]:
    """The engine's errors name `guided_decoding`, which a client may have sent as `structured_outputs`."""
    try:
        yield
    except ValueError as error:
        if request.structured_outputs is None or "guided_decoding" not in str(error):
            raise
        message = str(error).replace("guided_decoding", "structured_outputs")
        raise ApiError(400, message, param="structured_outputs") from None
