"""The task behind `LLM.next_token_logprobs`."""

from array import array
from collections.abc import Iterator, Sequence

from logitrt.api.inputs import validation
from logitrt.api.inputs.join import Join
from logitrt.api.inputs.model_info import ModelInfo
from logitrt.api.inputs.prompts import PromptInput, read_prompts
from logitrt.api.scopes import CallScopes
from logitrt.api.scoring.options import checked_flat_ids, checked_logprob_spec
from logitrt.api.scoring.output_processor import BatchState
from logitrt.api.scoring.request import ScoreBatch
from logitrt.api.scoring.tasks.base import partial_failure
from logitrt.utils.arrays import Array

# Scoring any one token after a prompt gives the distribution there. A last token never goes through the model.
_ANY_TOKEN = array("i", [0])


def ids_of_tokens(model_info: ModelInfo, tokens: object) -> list[int]:
    """Each string is read as it would be in the middle of a text, so " yes" and "yes" are different tokens."""
    if not isinstance(tokens, list | tuple) or not tokens:
        raise ValueError("tokens must be a list of at least one string")
    tokenizer = model_info.require_tokenizer()
    token_ids = []
    for token in tokens:
        ids = tokenizer.encode_mid_text(validation.text("each of tokens", token))
        if len(ids) != 1:
            raise ValueError(f"{token!r:.80} in tokens is {len(ids):,} tokens, not one; use choose or score for it")
        token_ids += ids
    return token_ids


class NextTokenTask:
    def __init__(
        self,
        model_info: ModelInfo,
        prompts: Sequence[PromptInput],
        token_ids: Sequence[int] | None,
        temperature: float,
        add_special_tokens: bool,
        scopes: CallScopes,
    ) -> None:
        if token_ids is None:
            selected_ids = None
            logprob_spec = checked_logprob_spec(model_info, full=True, temperature=temperature)
        else:
            selected_ids = checked_flat_ids(model_info, token_ids)
            logprob_spec = checked_logprob_spec(model_info, temperature=temperature)
            logprob_spec = logprob_spec._replace(selected=len(selected_ids))

        add_special_tokens = validation.flag("add_special_tokens", add_special_tokens)
        joins = []
        count = len(prompts)
        checked = read_prompts(model_info, prompts, [add_special_tokens] * count, [None] * count, "shorten it")
        for index, prompt in enumerate(checked):
            model_info.check_pool(f"prompt {index}", len(prompt.ids), "shorten it")
            joins.append(Join(prompt.ids, _ANY_TOKEN, images=prompt.images))
        self._batch = ScoreBatch(joins, logprob_spec, selected_ids, scopes=scopes.of_each("prompt", prompts))

    def pieces(self) -> Iterator[list[ScoreBatch]]:
        yield [self._batch]

    def result(self, states: Sequence[BatchState]) -> Array:
        (state,) = states
        field = "full" if self._batch.selected_ids is None else "selected"
        table = state.first_values(field)
        if errors := state.errors():
            raise partial_failure("prompt", table, errors)
        return table
