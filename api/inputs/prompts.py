"""Reads a prompt in any of its forms: text, token ids, a dict that holds them, or a conversation."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from logitrt.api.inputs import validation
from logitrt.api.inputs.chat.prompt import RenderedChat, render_prompt
from logitrt.api.inputs.images.cache import PreparedImage
from logitrt.api.inputs.images.placeholders import images_in_end
from logitrt.api.inputs.images.reader import ImageReader
from logitrt.api.inputs.images.sources import IMAGE_KEYS, images_of
from logitrt.api.inputs.model_info import ModelInfo, prefixed
from logitrt.api.inputs.tokenizer import batches
from logitrt.runtime.messages import PromptImage
from logitrt.utils.arrays import Array, Ints

TextOrIds: TypeAlias = str | Sequence[int] | Array
PromptInput: TypeAlias = TextOrIds | Mapping[str, Any]
Array1D: TypeAlias = np.ndarray[tuple[int], Any]
Array2D: TypeAlias = np.ndarray[tuple[int, int], Any]
_UNUSED_ENCODING_KEYS = ("token_type_ids", "offset_mapping", "special_tokens_mask", "length")


class Prompt(NamedTuple):
    text: str | None  # None if only ids were given
    ids: Ints
    images: Sequence[PromptImage] = ()


def as_batch(name: str, inputs: Any) -> tuple[list[Any], bool]:
    """Returns the inputs as a list, and whether they were a single input rather than a list of them."""
    if hasattr(inputs, "tolist") and getattr(inputs, "ndim", 0) == 1:  # an array or a tensor
        inputs = inputs.tolist()
    if isinstance(inputs, Mapping) and "input_ids" in inputs:
        rows, is_single = _rows_of_encoding(name, inputs)
        if salt := salt_of(name, inputs):
            rows = [{"prompt_token_ids": row, "cache_salt": salt} for row in rows]
        return rows, is_single
    if isinstance(inputs, str | Mapping):
        return [inputs], True
    if isinstance(inputs, bytes | set | frozenset) or not isinstance(inputs, Iterable):
        raise ValueError(f"{name} must be text, token ids or a list of those, not {reprlib.repr(inputs)}")
    items = list(inputs)
    if items and validation.is_integer(items[0]):
        return [items], True
    return items, False


def _rows_of_encoding(name: str, encoding: Mapping[str, Any]) -> tuple[list[Any], bool]:
    """Like `as_batch`, for a tokenizer's own output. Padding is taken out."""
    if unknown := encoding.keys() - {"input_ids", "attention_mask", "cache_salt", *_UNUSED_ENCODING_KEYS}:
        message = f"{name} has the key {min(unknown, key=repr)!r:.80}, which cannot go with 'input_ids'"
        if not unknown.isdisjoint(("pixel_values", *IMAGE_KEYS)):
            message += '; give images as {"prompt_token_ids": …, "images": […]}'
        raise ValueError(message)
    if isinstance(encoding["input_ids"], str | Mapping):
        raise ValueError(f"the input_ids of {name} must be token ids")
    rows, is_single = as_batch(name, encoding["input_ids"])
    if not rows:
        return [[]], True
    if encoding.get("attention_mask") is None:
        return rows, is_single
    masks, _ = as_batch(name, np.asarray(encoding["attention_mask"], object).tolist())
    try:
        rows = [np.asarray(row).tolist() for row in rows]
        unpadded = [
            [token for token, is_real in zip(row, mask, strict=True) if is_real]
            for row, mask in zip(rows, masks, strict=True)
        ]
    except (TypeError, ValueError):
        raise ValueError(f"the attention_mask of {name} must have the shape of its input_ids") from None
    return unpadded, is_single


def has_dicts(items: Sequence[object]) -> bool:
    """It looks at each type once, which is far quicker than `isinstance` on each item."""
    return any(issubclass(kind, Mapping) for kind in set(map(type, items)))


def is_conversation(item: object) -> bool:
    return isinstance(item, Mapping) and ("messages" in item or isinstance(item, RenderedChat))


def checked_salt(name: str, salt: object) -> str | None:
    if salt is None:
        return None
    if not (text := validation.text(name, salt)):
        raise ValueError(f"{name} must not be empty; leave it out for none")
    return text


def salt_of(name: str, item: object) -> str | None:
    """Nothing else here reads a prompt's "cache_salt", so whoever takes prompts must call this."""
    return checked_salt(f"the cache_salt of {name}", item.get("cache_salt")) if isinstance(item, Mapping) else None


def read_prompts(
    model_info: ModelInfo,
    inputs: Sequence[Any],
    add_special_tokens: Sequence[bool],
    num_kept: Sequence[int | None],
    advice: str,
) -> list[Prompt]:
    """Tokenises and checks the inputs, and stops at the first that is too long, with `advice` on what to do.

    `add_special_tokens` has an entry for each. So has `num_kept`: how many of its last tokens to keep, or None for all.
    """
    num_input_ids = model_info.num_input_ids
    max_seq_len = model_info.limits.max_seq_len
    reader = ImageReader(model_info) if model_info.placeholder else None
    # The quick way, for when every input is a valid list of ids that fits.
    checked = None if reader else validation.try_id_lists(inputs, num_input_ids)
    if checked and all(checked) and not any(num_kept) and max(map(len, checked)) <= max_seq_len:
        return [Prompt(None, ids) for ids in checked]

    # A chat template writes the special tokens itself, but see `RenderedChat`.
    add_special_tokens = [
        reader is not None if is_conversation(item) else add
        for add, item in zip(add_special_tokens, inputs, strict=True)
    ]
    images_by_index: dict[int, list[PreparedImage]] = {}
    texts = []
    sources = []  # ids, or the text to tokenise
    for index, item in enumerate(inputs):
        name = f"prompt {index}"
        text, source, given_images = read_prompt(model_info, name, item)
        if isinstance(source, str):
            raise ValueError(f"{name} must be a list of token ids, not {reprlib.repr(source)}")
        if source is None:
            source = text
        count = num_kept[index]
        if reader and given_images:
            source, images_by_index[index] = reader.read(name, source, given_images, must_fit=not count)
        # An image is found by counting tokens from the start, so such a text is tokenised whole before it is cut.
        if isinstance(source, str) and not (count and given_images):
            source = _text_to_tokenize(model_info, name, source, count, advice)
        texts.append(text)
        sources.append(source)

    prompts = []
    for batch in batches([len(source) if isinstance(source, str) else 0 for source in sources]):
        id_lists = _tokenize_texts(model_info, sources[batch], add_special_tokens[batch])
        checked = validation.try_id_lists(id_lists, num_input_ids)
        for index, unchecked in enumerate(id_lists, batch.start):
            name = f"prompt {index}"
            ids = checked[index - batch.start] if checked else validation.token_ids(name, unchecked, num_input_ids)
            if not ids:
                raise ValueError(f"{name} is empty; it needs at least one token")
            images: Sequence[PromptImage] = ()
            if reader:
                ids, images = reader.placeholder.unfold(name, ids, images_by_index.get(index, ()))
            if count := num_kept[index]:
                if images:
                    images = images_in_end(name, images, max(len(ids) - count, 0))
                ids = ids[-count:]
            model_info.check_length(name, len(ids), advice)
            prompts.append(Prompt(texts[index], ids, images))
    return prompts


def _text_to_tokenize(model_info: ModelInfo, name: str, text: str, num_kept: int | None, advice: str) -> str:
    if num_kept and num_kept <= model_info.limits.max_seq_len:
        return model_info.require_tokenizer().enough_of_end(text, num_kept)
    if len(text) > model_info.limits.max_seq_len and model_info.cannot_fit(text):
        raise model_info.cannot_fit_error(name, advice)
    return text


def read_prompt(model_info: ModelInfo, name: str, item: object) -> tuple[str | None, object, Sequence[object]]:
    """Its text, ids and images. Either of the first two may be None. The ids and the images are not checked yet."""
    if isinstance(item, str):
        return validation.text(name, item), None, ()
    if not isinstance(item, Mapping):
        return None, item, ()
    if "messages" in item:
        try:
            return read_prompt(model_info, "its text", render_prompt(model_info, item))
        except ValueError as error:
            raise prefixed(name, error) from None
    if "input_ids" in item:
        rows, _ = _rows_of_encoding(name, item)
        if len(rows) > 1:
            raise ValueError(f"{name} must be one list of token ids, and its input_ids have {len(rows):,}")
        return None, rows[0], ()
    if "role" in item:
        raise ValueError(f'{name} is a message; give a conversation as {{"messages": […]}}')
    if unknown := item.keys() - {"prompt", "prompt_token_ids", "cache_salt", *IMAGE_KEYS}:
        supported = (
            "'prompt', 'prompt_token_ids', 'input_ids', 'messages', 'images', 'multi_modal_data' and 'cache_salt'"
        )
        raise ValueError(f"{name} has the key {unknown.pop()!r:.80}; only {supported} are supported")
    text = item.get("prompt")
    if text is not None:
        text = validation.text(name, text)
    try:
        images = images_of(item)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    if images and model_info.placeholder is None:
        raise ValueError(f"{name} has images, but this model reads only text")
    return text, item.get("prompt_token_ids"), images


def _tokenize_texts(model_info: ModelInfo, sources: list[object], add_special_tokens: Sequence[bool]) -> list[object]:
    """A copy of `sources` with ids in place of each text."""
    id_lists = list(sources)
    groups: dict[bool, dict[int, str]] = {}  # texts by index, for each value of add_special_tokens
    for index, source in enumerate(sources):
        if isinstance(source, str):
            groups.setdefault(add_special_tokens[index], {})[index] = source
    for add_special, group in groups.items():
        encoded = model_info.require_tokenizer().encode(list(group.values()), add_special)
        for index, ids in zip(group, encoded, strict=True):
            id_lists[index] = ids
    return id_lists
