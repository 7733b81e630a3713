"""A conversation as a prompt or a context: `{"messages": […], "chat_template_kwargs": {…}, "tools": […]}`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from logitrt.api.inputs.chat.template import apply_chat_template
from logitrt.api.inputs.conversation import Message, function_of, image_parts, read_conversation
from logitrt.api.inputs.images.placeholders import Placeholder
from logitrt.api.inputs.images.sources import IMAGE_KEYS, images_of
from logitrt.api.inputs.model_info import ModelInfo
from logitrt.api.inputs.tokenizer import Tokenizer

_KEYS = ("messages", "chat_template_kwargs", "tools", "cache_salt", *IMAGE_KEYS)
ENDING_ARGUMENTS = ("add_generation_prompt", "continue_final_message")


class GuardedChat(dict[str, Any]):
    """A conversation from a client of the server. The template must read every field of its messages."""

    def __init__(self, fields: Mapping[str, Any], check_text: Callable[[str], None]) -> None:
        """`check_text` is given each rendering before it is tokenised, and may refuse it."""
        super().__init__(fields)
        self.check_text = check_text


class RenderedChat(dict[str, Any]):
    """A conversation as `{"prompt": …, "images": […]}`, for a model that takes images.

    Such a model's processor adds the tokenizer's BOS to it, unless the template wrote one.
    """


def chat_prompt(
    model_info: ModelInfo,
    messages: object,
    *,
    tools: Sequence[Mapping[str, Any]] = (),
    template_kwargs: Mapping[str, Any] | None = None,
    refuse_unread_fields: bool = False,
) -> str | RenderedChat:
    """`apply_chat_template` for any model. The result is a prompt with its images, which are not read yet."""
    placeholder = model_info.placeholder
    text = apply_chat_template(
        model_info.require_tokenizer(),
        messages,
        tools=tools,
        template_kwargs=template_kwargs,
        refuse_unread_fields=refuse_unread_fields,
        placeholder=placeholder,
    )
    return RenderedChat(prompt=text, images=_images_in(read_conversation(messages))) if placeholder else text


class ChatInput(NamedTuple):
    messages: list[Message]
    tools: Sequence[Mapping[str, Any]]
    template_kwargs: Mapping[str, Any]
    placeholder: Placeholder | None
    check_text: Callable[[str], None] | None = None  # that of a `GuardedChat`

    def render(self, tokenizer: Tokenizer, messages: list[Message], **template_kwargs: object) -> str:
        """Any messages, with this input's tools and arguments."""
        template_kwargs |= self.template_kwargs
        text = apply_chat_template(
            tokenizer,
            messages,
            tools=self.tools,
            template_kwargs=template_kwargs,
            refuse_unread_fields=self.check_text is not None,
            placeholder=self.placeholder,
        )
        if self.check_text:
            self.check_text(text)
        return text

    def as_prompt(self, text: str, num_messages: int) -> str | RenderedChat:
        """`text` is what the template made of the first `num_messages` messages."""
        if self.placeholder is None:
            return text
        return RenderedChat(prompt=text, images=_images_in(self.messages[:num_messages]))

    def as_continuation(self, text: str, index: int) -> str | dict[str, Any]:
        """`text` is what the template made of the message at `index`."""
        images = [part.source for part in image_parts([self.messages[index]])]
        return {"prompt": text, "images": images} if images else text


def read_chat_input(item: Mapping[str, Any], placeholder: Placeholder | None) -> ChatInput:
    if unknown := item.keys() - _KEYS:
        others = "chat_template_kwargs and tools can, and images and cache_salt"
        raise ValueError(f"{unknown.pop()!r:.80} cannot go with 'messages'; only {others}")
    tools = item.get("tools")
    template_kwargs = item.get("chat_template_kwargs")
    if not isinstance(tools, list | tuple | None):
        raise ValueError("tools must be a list")
    if not isinstance(template_kwargs, Mapping | None):
        raise ValueError("chat_template_kwargs must be a dict")
    for index, tool in enumerate(tools or ()):
        function_of(f"item {index} of tools", tool)
    messages = read_conversation(item["messages"])
    if images := images_of(item):
        if placeholder is None:
            raise ValueError("it has images, but this model reads only text")
        _fill_image_parts(messages, images)
    check_text = item.check_text if isinstance(item, GuardedChat) else None
    return ChatInput(messages, tools or (), template_kwargs or {}, placeholder, check_text)


def _fill_image_parts(messages: list[Message], images: Sequence[object]) -> None:
    """Images that are given beside the messages go, in order, to the image parts that have none."""
    empty_parts = [part for part in image_parts(messages) if part.source is None]
    if len(empty_parts) != len(images):
        raise ValueError(
            f"the number of images beside the messages is {len(images):,}, and that of parts like "
            f'{{"type": "image"}} to put them in is {len(empty_parts):,}'
        )
    for part, image in zip(empty_parts, images, strict=True):
        part.source = image


def _images_in(messages: Sequence[Message]) -> list[object]:
    images = []
    for index, message in enumerate(messages):
        for part in image_parts([message]):
            if part.source is None:
                shape = '{"type": "image", "image": …}'
                raise ValueError(f"message {index} has an image part with no image; it must be like {shape}")
            images.append(part.source)
    return images


def render_prompt(model_info: ModelInfo, item: Mapping[str, Any]) -> str | RenderedChat:
    """It ends with the generation prompt or, if the last message is the assistant's, inside that message."""
    tokenizer = model_info.require_tokenizer()
    chat = read_chat_input(item, model_info.placeholder)
    is_ending_given = any(name in chat.template_kwargs for name in ENDING_ARGUMENTS)
    if chat.messages[-1]["role"] == "assistant" and not is_ending_given:
        text = chat.render(tokenizer, chat.messages, continue_final_message=True)
    else:
        text = chat.render(tokenizer, chat.messages)
    return chat.as_prompt(text, len(chat.messages))
