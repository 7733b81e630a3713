"""Checks a scoring request against the limits, before anything is rendered or tokenised, and prepares its job."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from logitrt.api.engine.scoring_job import ScoringJob
from logitrt.api.inputs.chat.prompt import GuardedChat
from logitrt.api.inputs.conversation import as_conversations
from logitrt.api.inputs.prompts import as_batch
from logitrt.api.scoring.chat import ChatScore
from logitrt.api.scoring.choose import Choice
from logitrt.api.scoring.options import ScoreOptions
from logitrt.api.scoring.score import Score
from logitrt.api.scoring.tasks.choose import as_contexts, choices_of_each
from logitrt.api.scoring.tasks.next_token import ids_of_tokens
from logitrt.api.server import limits
from logitrt.api.server.errors import ApiError
from logitrt.api.server.protocol.images import ImageContext, image_urls
from logitrt.api.server.protocol.messages import ConversationLimits, Messages, TemplateFields
from logitrt.api.server.protocol.scoring import ChatContext, ChooseRequest, ScoreRequest
from logitrt.api.server.serving.model import ServedModel


def prepare_score(model: ServedModel, request: ScoreRequest) -> ScoringJob[list[Score]] | ScoringJob[list[ChatScore]]:
    if request.sequences is not None and request.messages is None:
        return _prepare_sequences(model, request, request.sequences)
    if request.messages is not None and request.sequences is None:
        return _prepare_turns(model, request)
    raise ApiError(400, 'give either sequences or messages; a context is like {"messages": […]}', param="sequences")


def prepare_choose(model: ServedModel, request: ChooseRequest) -> ScoringJob[list[Choice]]:
    contexts, _ = given_contexts(request.context)
    choice_lists = choices_of_each(request.choices, len(contexts))
    counts = list(map(len, choice_lists))
    limits.check("the number of choices over all the contexts", sum(counts), limits.MAX_PROMPTS, "choices")
    choices = [choice for own in choice_lists for choice in own]
    limits.check_text_sizes("choices", choices, max_seq_len=model.max_seq_len)
    limits.check_text_sizes("end", [request.end], max_seq_len=model.max_seq_len, repeats=len(choices))
    return model.engine.prepare_choose(
        _checked_contexts(model, contexts, counts, has_window=False),
        request.choices,
        method=request.method,
        end=request.end,
        add_special_tokens=request.add_special_tokens,
        **_adapter_and_salt(model, request),
    )


def given_contexts(context: object) -> tuple[list[Any], bool]:
    """Returns the contexts, and whether there was a single one rather than a list of them."""
    return ([context], True) if isinstance(context, ChatContext | ImageContext) else as_contexts(context)


def images_in(request: ScoreRequest | ChooseRequest) -> Iterator[str]:
    for context in given_contexts(request.context)[0]:
        if isinstance(context, ChatContext):
            yield from image_urls(context.messages)
        elif isinstance(context, ImageContext):
            yield from context.images
    if isinstance(request, ScoreRequest) and request.messages:
        conversations: Sequence[Any] = as_conversations(request.messages)[0]
        for messages in conversations:
            yield from image_urls(messages)


def _prepare_sequences(model: ServedModel, request: ScoreRequest, sequences: Any) -> ScoringJob[list[Score]]:
    if chat_fields := request.model_fields_set & {"turns", *TemplateFields.model_fields}:
        raise ApiError(400, f"{min(chat_fields)} goes with messages, not with sequences", param=min(chat_fields))
    has_window = request.window is not None
    texts, _ = as_batch("sequences", sequences)
    for text in texts:
        _check_text(model, "sequences", text, has_window=has_window)
    contexts, is_shared = given_contexts(request.context)
    contexts = _checked_contexts(model, contexts, [len(texts) if is_shared else 1] * len(contexts), has_window)
    context = contexts[0] if is_shared else contexts
    return model.engine.prepare_score(sequences, context, _options(model, request), **_adapter_and_salt(model, request))


def _prepare_turns(model: ServedModel, request: ScoreRequest) -> ScoringJob[list[ChatScore]]:
    if request.context is not None:
        raise ApiError(400, "context goes with sequences; a turn's context is the messages before it", param="context")
    conversations: Sequence[Any] = as_conversations(request.messages)[0]
    conversation_limits = ConversationLimits("messages", model.max_seq_len)
    for messages in conversations:
        num_turns = sum(message.get("role") == "assistant" for message in messages) if request.turns == "all" else 1
        # One with no turn is refused later, and must count until then.
        conversation_limits.add(messages, request, max(1, num_turns))
    has_window = request.window is not None
    chats = [_guarded(model, "messages", messages, request, has_window) for messages in conversations]
    options = _options(model, request)
    return model.engine.prepare_score_chat(chats, request.turns, options, **_adapter_and_salt(model, request))


def _adapter_and_salt(model: ServedModel, request: ScoreRequest | ChooseRequest) -> dict[str, Any]:
    return {"lora_request": model.lora_request(request.model), "cache_salt": request.cache_salt}


def _options(model: ServedModel, request: ScoreRequest) -> ScoreOptions:
    if request.tokens is None:
        return request.to_score_options(request.token_ids)
    if request.token_ids is not None:
        raise ApiError(400, "give tokens or token_ids, not both", param="tokens")
    limits.check_text_sizes("tokens", request.tokens, max_seq_len=model.max_seq_len)
    return request.to_score_options(ids_of_tokens(model.engine.model_info, request.tokens))


def _checked_contexts(model: ServedModel, contexts: list[Any], uses: list[int], has_window: bool) -> list[Any]:
    """As the engine takes them. `uses` has the number of sequences that follow each."""
    conversation_limits = ConversationLimits("context", model.max_seq_len)
    checked: list[Any] = []
    total_size = 0
    for context, num_uses in zip(contexts, uses, strict=True):
        if isinstance(context, ChatContext):
            total_size += num_uses * conversation_limits.add(context.messages, context)
            checked.append(_guarded(model, "context", context.messages, context, has_window))
        elif isinstance(context, ImageContext):
            _check_text(model, "context", context.prompt, has_window=has_window)
            total_size += num_uses * len(context.prompt)
            checked.append(dict(context))
        else:
            _check_text(model, "context", context, has_window=has_window)
            total_size += num_uses * len(context or ())
            checked.append(context)
    limits.check("the total size of context", total_size, limits.MAX_INPUT_SIZE, "context")
    return checked


def _check_text(model: ServedModel, param: str, text: str | list[int] | None, *, has_window: bool) -> None:
    limits.check_text_sizes(param, [text], max_seq_len=model.max_seq_len, has_window=has_window)
    if isinstance(text, str) and len(text) > limits.longest_text(model.max_seq_len):
        limits.check_longest_piece(param, model.tokenizer.longest_piece(text), model.max_seq_len)


def _guarded(
    model: ServedModel, param: str, messages: Messages, fields: TemplateFields, has_window: bool
) -> GuardedChat:
    chat = {"messages": messages, "tools": fields.tools, "chat_template_kwargs": fields.template_kwargs()}
    return GuardedChat(chat, partial(_check_text, model, param, has_window=has_window))
