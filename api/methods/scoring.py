"""The methods of `LLM` that score."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, overload

from logitrt.api.engine.handle import EngineHandle
from logitrt.api.inputs.conversation import Conversation, as_conversations
from logitrt.api.inputs.images.sources import strings_as_paths
from logitrt.api.inputs.prompts import Array1D, Array2D, PromptInput, TextOrIds, as_batch
from logitrt.api.lora import LoRARequests
from logitrt.api.scopes import CacheSalts
from logitrt.api.scoring.chat import ChatScore
from logitrt.api.scoring.choose import Choice
from logitrt.api.scoring.options import ScoreOptions, SelectedIds
from logitrt.api.scoring.score import Score
from logitrt.api.scoring.tasks.choose import as_contexts
from logitrt.api.scoring.tasks.next_token import ids_of_tokens
from logitrt.api.scoring.tasks.score import Contexts, Sequences
from logitrt.utils.arrays import Array


class ScoringMethods:
    _engine: EngineHandle

    @overload
    def score(  # type: ignore[overload-overlap]  # to a type checker, a string is also a sequence of strings
        self,
        sequences: str | Sequence[int] | Array1D | Mapping[str, Any],
        *,
        context: Contexts = None,
        top_logprobs: int = 0,
        token_ids: SelectedIds | None = None,
        entropy: bool = False,
        full: bool = False,
        temperature: float = 1.0,
        add_special_tokens: bool = True,
        window: int | None = None,
        stride: int | None = None,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> Score: ...

    @overload
    def score(
        self,
        sequences: Sequence[PromptInput] | Array2D,
        *,
        context: Contexts = None,
        top_logprobs: int = 0,
        token_ids: SelectedIds | None = None,
        entropy: bool = False,
        full: bool = False,
        temperature: float = 1.0,
        add_special_tokens: bool = True,
        window: int | None = None,
        stride: int | None = None,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> list[Score]: ...

    def score(
        self,
        sequences: Sequences,
        *,
        context: Contexts = None,
        top_logprobs: int = 0,
        token_ids: SelectedIds | None = None,
        entropy: bool = False,
        full: bool = False,
        temperature: float = 1.0,
        add_special_tokens: bool = True,
        window: int | None = None,
        stride: int | None = None,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> Score | list[Score]:
        """The logprobs of given text or ids. One sequence gives a `Score`, and a list gives a list.

        A context and its sequence are tokenised as one text, and scoring starts at the first token that differs from
        the context's own. Shared text is computed once, so one large call is the fastest way to score.

        Args:
            sequences: Each is text, token ids, or a prompt with images, whose own positions are left out.
            context: What comes before, and is not scored: one for all the sequences, or one each. With None, a
                sequence's first token is its context. With "", BOS is put first and every token is scored.
            top_logprobs: How many of the likeliest tokens to return at each position.
            token_ids: Ids whose logprobs to return: one list for every position, or [positions, n] for each sequence.
            entropy: Whether to return the entropy at each position.
            full: Whether to return the whole distribution at each position.
            temperature: Divides the logits first, and so changes every value. It must be above 0.
            add_special_tokens: Whether text gets the special tokens that the tokenizer adds, such as BOS.
            window: Scores a sequence of any length in windows of this many tokens, each token once. One with images
                must fit in a window.
            stride: How many tokens each window after the first scores. The default is half the window.
            use_tqdm: Whether to show a progress bar. By default there is one for several sequences on a terminal.

        Raises:
            EngineError: A sequence failed. The error's `outputs` has a `Score` or an error for each sequence.
        """
        options = ScoreOptions(
            top_logprobs=top_logprobs,
            token_ids=token_ids,
            entropy=entropy,
            full=full,
            temperature=temperature,
            add_special_tokens=add_special_tokens,
            window=window,
            stride=stride,
        )
        items, is_single = as_batch("sequences", sequences)
        with strings_as_paths():
            scores = self._engine.score(
                items[0] if is_single else items,
                context,
                options,
                use_tqdm,
                lora_request=lora_request,
                cache_salt=cache_salt,
            )
        return scores[0] if is_single else scores

    @overload
    def score_chat(
        self,
        messages: Conversation,
        *,
        turns: str = "all",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        top_logprobs: int = 0,
        token_ids: SelectedIds | None = None,
        entropy: bool = False,
        full: bool = False,
        temperature: float = 1.0,
        add_special_tokens: bool = False,
        window: int | None = None,
        stride: int | None = None,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> ChatScore: ...

    @overload
    def score_chat(
        self,
        messages: Sequence[Conversation],
        *,
        turns: str = "all",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        top_logprobs: int = 0,
        token_ids: SelectedIds | None = None,
        entropy: bool = False,
        full: bool = False,
        temperature: float = 1.0,
        add_special_tokens: bool = False,
        window: int | None = None,
        stride: int | None = None,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> list[ChatScore]: ...

    def score_chat(
        self,
        messages: Conversation | Sequence[Conversation],
        *,
        turns: str = "all",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        top_logprobs: int = 0,
        token_ids: SelectedIds | None = None,
        entropy: bool = False,
        full: bool = False,
        temperature: float = 1.0,
        add_special_tokens: bool = False,
        window: int | None = None,
        stride: int | None = None,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> ChatScore | list[ChatScore]:
        """The logprobs of the assistant's messages. One conversation gives a `ChatScore`, and a list gives a list.

        A turn's context is what the model would have seen when writing it: the earlier messages, rendered with the
        generation prompt. It is scored up to and including its end token. The other arguments are those of `chat` and
        `score`, but the template writes the special tokens, so by default none are added. A model that takes images
        always gets the BOS that its processor would add.

        Args:
            turns: "all", or "last" for only the last assistant message.
            token_ids: One list of ids for every position, or [positions, n] for each scored turn of the call, in order.
        """
        options = ScoreOptions(
            top_logprobs=top_logprobs,
            token_ids=token_ids,
            entropy=entropy,
            full=full,
            temperature=temperature,
            add_special_tokens=add_special_tokens,
            window=window,
            stride=stride,
        )
        conversations, is_single = as_conversations(messages)
        items = [
            {"messages": each, "tools": tools, "chat_template_kwargs": chat_template_kwargs} for each in conversations
        ]
        with strings_as_paths():
            job = self._engine.prepare_score_chat(
                items, turns, options, lora_request=lora_request, cache_salt=cache_salt
            )
        scores = job.run(use_tqdm)
        return scores[0] if is_single else scores

    @overload
    def choose(  # type: ignore[overload-overlap]
        self,
        context: str | Sequence[int] | Array1D | Mapping[str, Any],
        choices: Sequence[TextOrIds],
        *,
        method: str = "token_length_normalized",
        end: str | None = None,
        add_special_tokens: bool = True,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> Choice: ...

    @overload
    def choose(
        self,
        context: Sequence[PromptInput] | Array2D,
        choices: Sequence[TextOrIds] | Sequence[Sequence[TextOrIds]],
        *,
        method: str = "token_length_normalized",
        end: str | None = None,
        add_special_tokens: bool = True,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> list[Choice]: ...

    def choose(
        self,
        context: PromptInput | Sequence[PromptInput],
        choices: Sequence[TextOrIds] | Sequence[Sequence[TextOrIds]],
        *,
        method: str = "token_length_normalized",
        end: str | None = None,
        add_special_tokens: bool = True,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> Choice | list[Choice]:
        """Picks the likeliest of several continuations of `context`. A tie goes to the first.

        A list of contexts gives a list. `choices` is then one list for all of them, or one for each. Contexts
        may have images: ask all the questions about one image in one call, and it is encoded once.

        `end` is text that is scored after every choice. Without it "1" is credited with all of "10", so there is a
        `UserWarning` if one choice's tokens begin another's.

        `method` says what is compared:
            "token_length_normalized": The mean logprob.
            "sum": The sum of the logprobs.
            "character_length_normalized": The sum, divided by the choice's length in characters.
            "unconditional_likelihood_normalized": The mean, less the mean after an empty context.
            "greedy_token_selection": One token after another, keeping only the best choices each time.
        """
        contexts, is_single = as_contexts(context)
        with strings_as_paths():
            job = self._engine.prepare_choose(
                contexts,
                choices,
                method=method,
                end=end,
                add_special_tokens=add_special_tokens,
                lora_request=lora_request,
                cache_salt=cache_salt,
            )
        results = job.run(False if is_single and use_tqdm is None else use_tqdm)
        if warning := next((result.warning for result in results if result.warning), None):
            warnings.warn(warning, UserWarning, stacklevel=2)
        return results[0] if is_single else results

    def next_token_logprobs(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        token_ids: Sequence[int] | None = None,
        *,
        tokens: Sequence[str] | None = None,
        temperature: float = 1.0,
        add_special_tokens: bool = True,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> Array:
        """The logprobs of the token after each prompt, as a float32 array with a row for each prompt.

        There is a column for each of `token_ids`, or of `tokens`, which are strings of one token each. By default there
        is one for every token of the vocabulary. One prompt, outside a list, gives just its row.
        """
        if tokens is not None:
            if token_ids is not None:
                raise ValueError("give tokens or token_ids, not both")
            token_ids = ids_of_tokens(self._engine.model_info, tokens)
        items, is_single = as_batch("prompts", prompts)
        with strings_as_paths():
            job = self._engine.prepare_next_token(
                items,
                token_ids,
                temperature=temperature,
                add_special_tokens=add_special_tokens,
                lora_request=lora_request,
                cache_salt=cache_salt,
            )
        table = job.run(use_tqdm)
        return table[0] if is_single else table
