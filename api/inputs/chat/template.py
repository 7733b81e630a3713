"""Applies a model's chat template to a conversation, in the form that the template was written for."""

import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import xxhash

from logitrt.api.inputs.chat.forms import ContentForm, Form, NoContent, forms_of
from logitrt.api.inputs.chat.harmony import check_reasoning_effort, harmony_messages, is_harmony, with_descriptions
from logitrt.api.inputs.chat.skeleton import Losses, Skeleton, mark_parts
from logitrt.api.inputs.conversation import REASONING_FIELDS, Message, as_parts, image_parts, read_conversation
from logitrt.api.inputs.images.placeholders import Placeholder
from logitrt.api.inputs.tokenizer import Tokenizer
from logitrt.utils.cancellation import stop_if_cancelled

_STANDARD_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id", *REASONING_FIELDS)
_FIELDS_WITH_A_REPLY = ("audio", "function_call", "refusal")  # OpenAI's API puts one there in place of `content`
_MAX_CACHED_FITS = 4096
_MAX_MESSAGES_TRIED = 32768  # over all the forms of one conversation, of which there may be 120
_MIN_FORMS_TRIED = 10
_NUM_OPENING_MESSAGES = 32
_USUAL_PARTS_PER_MESSAGE = 8  # texts and tool calls; a conversation with more counts as a longer one


class SystemTurnError(ValueError):
    """The chat template refuses or drops a system message."""


class _Refusal(ValueError):
    def __init__(self, cause: Exception) -> None:
        super().__init__(f"the chat template refused these messages: {cause}")
        # This class comes only from `raise_exception`, so its text is the template's own explanation.
        self.is_explained = type(cause).__name__ == "TemplateError"


class _Fit(NamedTuple):
    form: Form
    losses: Losses


_cached_fits: dict[bytes, _Fit] = {}  # by a digest of the template, its arguments and the skeleton


def apply_chat_template(
    tokenizer: Tokenizer,
    messages: object,
    *,
    tools: Sequence[Mapping[str, Any]] = (),
    template_kwargs: Mapping[str, Any] | None = None,
    refuse_unread_fields: bool = False,
    placeholder: Placeholder | None = None,
) -> str:
    """The prompt for a conversation. It ends with the generation prompt unless `template_kwargs` say otherwise.

    A message's other fields are there for the template. With `refuse_unread_fields`, it must name each of them.
    Each image becomes the model's `placeholder`, and is refused without one.
    """
    conversation = read_conversation(messages)
    if placeholder is None and image_parts(conversation):
        index = next(index for index, message in enumerate(conversation) if image_parts([message]))
        raise ValueError(f"message {index} has an image, but this model reads only text")
    template = _Template(tokenizer, tools, template_kwargs, placeholder)
    _check_fields(conversation, template.source, refuse_unread_fields)
    _rename_reasoning(conversation, template.source)
    try:
        fit = template.fit(conversation)
    except _Refusal:
        return _render_without_fit(template, conversation)
    _report_losses(conversation, fit.losses)
    return template.render(fit.form.write(conversation, template.image_text), template.tools)


class _Template:
    """The template that transformers would choose, with all its arguments but the messages."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        tools: Sequence[Any],
        template_kwargs: Mapping[str, Any] | None,
        placeholder: Placeholder | None,
    ) -> None:
        if not isinstance(template_kwargs, Mapping | None):
            raise ValueError("chat_template_kwargs must be a dict")
        arguments = dict(template_kwargs or {})
        arguments.setdefault("add_generation_prompt", not arguments.get("continue_final_message"))
        arguments["tokenize"] = False
        self.tools = arguments.pop("tools", list(tools) or None)
        name_or_source = arguments.pop("chat_template", None)
        if not isinstance(self.tools, list | tuple | None) or not isinstance(name_or_source, str | None):
            raise ValueError("in chat_template_kwargs, tools must be a list and chat_template must be a string")

        self._hf_tokenizer = tokenizer.hf_tokenizer
        if not self._hf_tokenizer.chat_template and not name_or_source:
            raise ValueError("this model's tokenizer has no chat template; use generate with plain text")
        self.source: str = self._hf_tokenizer.get_chat_template(name_or_source, self.tools)
        self._is_harmony = is_harmony(self.source)
        if self._is_harmony and "reasoning_effort" in arguments:
            check_reasoning_effort(arguments["reasoning_effort"])
        self._arguments = arguments
        self._placeholder = placeholder.text if placeholder else ""
        self.image_text = placeholder.in_message if placeholder else ""

    def render(self, messages: list[Message], tools: Sequence[Any] | None) -> str:
        stop_if_cancelled()
        if self._is_harmony:
            messages = harmony_messages(messages)
            tools = tools and with_descriptions(tools)
        apply = self._hf_tokenizer.apply_chat_template
        try:
            return str(apply(messages, tools=tools, chat_template=self.source, **self._arguments))
        except Exception as error:  # a template may raise anything
            raise _Refusal(error) from None

    def fit(self, conversation: list[Message]) -> _Fit:
        """The form in which the template loses least. Raises `_Refusal` if it takes none."""
        skeleton = Skeleton(conversation, self.tools, self._placeholder)
        inputs = repr((self._arguments, skeleton.messages, skeleton.tools, self.image_text)) + self.source
        key = xxhash.xxh3_128_digest(inputs.encode(errors="surrogatepass"))
        fit = _cached_fits.get(key)
        if fit is None:
            fit = self._search(skeleton, self._forms_to_try(conversation))
            if len(_cached_fits) >= _MAX_CACHED_FITS:
                _cached_fits.clear()
            _cached_fits[key] = fit
        return fit

    def _forms_to_try(self, conversation: list[Message]) -> list[Form]:
        """All would take too long for a very long conversation. It gets those nearest to what suits its opening."""
        forms = forms_of(conversation, self.source)
        size = max(len(conversation), sum(map(_num_parts, conversation)) // _USUAL_PARTS_PER_MESSAGE)
        limit = max(_MIN_FORMS_TRIED, _MAX_MESSAGES_TRIED // size)
        if len(forms) > limit and len(conversation) > _NUM_OPENING_MESSAGES:
            with suppress(_Refusal):
                forms[1:] = sorted(forms[1:], key=self.fit(conversation[:_NUM_OPENING_MESSAGES]).form.distance_to)
        return forms[:limit]

    def _search(self, skeleton: Skeleton, forms: list[Form]) -> _Fit:
        best: _Fit | None = None
        refusal = None
        for form in forms:
            if best and not _could_improve(best, form):
                continue
            try:
                prompt = self.render(mark_parts(form.write(skeleton.messages, self.image_text)), skeleton.tools)
            except _Refusal as error:
                refusal = error
                continue
            losses = skeleton.losses(prompt)
            if best is None or losses.severity < best.losses.severity:
                best = _Fit(form, losses)
            if not any(losses.severity):
                break
        if best is None:
            assert refusal is not None
            raise refusal
        return best


def _num_parts(message: Message) -> int:
    return len(as_parts(message.get("content", ""))) + len(message.get("tool_calls", ()))


def _could_improve(best: _Fit, form: Form) -> bool:
    """A template that has taken the ids will take them again. Once every text is kept, only calls are left to mend."""
    if best.losses.prints_parts:
        return True
    if form.short_ids != best.form.short_ids:
        return False
    return best.losses.is_fatal or (form.content, form.developer_role) == (best.form.content, best.form.developer_role)


def _render_without_fit(template: _Template, conversation: list[Message]) -> str:
    """For when the template refuses the skeleton. It mostly refuses the conversation too, and this finds its reason.

    A few templates demand something of the texts themselves. Each text must then be in the prompt as it was written.
    """
    refusals = []
    # Short ids come first, so that the reason given is not one that we could have mended.
    forms = [
        Form("system", content, NoContent.EMPTY, json_arguments=False, short_ids=True)
        for content in (ContentForm.STRING, ContentForm.PARTS)
    ]
    for form in forms:
        try:
            prompt = template.render(form.write(conversation, template.image_text), template.tools)
        except _Refusal as refusal:
            refusals.append(refusal)
            continue
        if "'type': 'text'" in prompt and form.content is ContentForm.PARTS:
            continue
        for index, message in enumerate(conversation):
            if any(part.get("text", "").strip() not in prompt for part in as_parts(message.get("content", ""))):
                raise _dropped(index, message)
        return prompt

    reason = str(max(refusals, key=lambda refusal: refusal.is_explained))
    if _works_without_system_turns(template, conversation):
        raise SystemTurnError(f"{reason}; put the text of the system message in a user message")
    raise ValueError(reason)


def _works_without_system_turns(template: _Template, conversation: list[Message]) -> bool:
    others = [message for message in conversation if not _is_system_turn(message)]
    if len(others) in (0, len(conversation)):
        return False
    try:
        return not template.fit(others).losses.is_fatal
    except _Refusal:
        return False


def _check_fields(conversation: list[Message], template: str, refuse_unread_fields: bool) -> None:
    for index, message in enumerate(conversation):
        for field, value in message.items():
            must_be_read = field in _FIELDS_WITH_A_REPLY or (refuse_unread_fields and field not in _STANDARD_FIELDS)
            # An empty one asks for nothing. Clients send those when they pass one of OpenAI's replies back.
            if must_be_read and value and field not in template:
                raise ValueError(f"{field:.80} in message {index} is not supported: the chat template does not read it")


def _rename_reasoning(conversation: list[Message], template: str) -> None:
    """Clients send a reply's reasoning back under either name, and a template reads only one."""
    for given, read in (("reasoning", "reasoning_content"), ("reasoning_content", "reasoning")):
        messages = [message for message in conversation if given in message and read not in message]
        if messages and re.search(rf"""[.'"]{read}\b""", template):
            for message in messages:
                message[read] = message[given]


def _report_losses(conversation: list[Message], losses: Losses) -> None:
    if losses.prints_parts:
        raise ValueError("the chat template refused these messages as strings, and cannot read a list of parts")
    if losses.messages:
        raise _dropped(losses.messages[0], conversation[losses.messages[0]])
    if losses.images:
        raise ValueError("the chat template does not write one placeholder for each image; put images in user messages")
    # These texts never vary, so Python shows each only once.
    if losses.calls:
        warnings.warn("the chat template drops tool calls, so the model does not see them", stacklevel=4)
    if losses.texts_beside_calls:
        warnings.warn("the chat template drops the content of a message that has tool calls", stacklevel=4)
    if losses.tools:
        warnings.warn("the chat template ignores tools; describe them to the model in a message", stacklevel=4)


def _dropped(index: int, message: Message) -> ValueError:
    error_type = SystemTurnError if _is_system_turn(message) else ValueError
    return error_type(
        f"the chat template drops message {index}, whose role is {message['role']!r:.80}, so the model would not see "
        "it; put its text in a user message, or remove it"
    )


def _is_system_turn(message: Message) -> bool:
    return message["role"] in ("system", "developer")
