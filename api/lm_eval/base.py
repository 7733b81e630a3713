"""What every kind of request needs: tokens, batches and the limit on length."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar, overload

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from transformers import PreTrainedTokenizerFast

from logitrt.api.inputs import validation
from logitrt.api.inputs.images.sources import strings_as_paths
from logitrt.api.inputs.model_info import ModelInfo
from logitrt.api.inputs.tokenizer import Tokenizer
from logitrt.api.llm import LLM
from logitrt.api.lm_eval.images import TaskImages, describe, image_batches, images_in
from logitrt.api.lora import LoRARequest
from logitrt.utils.progress import progress_bar

logger = logging.getLogger(__name__)

_CACHED_BATCH_SIZE = 1024  # with lm-eval's cache, an interrupted run loses at most this many requests

Result = TypeVar("Result")
_Run: TypeAlias = Callable[[list[Instance], bool], list[Result]]  # from requests, and whether to hide progress


class BaseLM(TemplateLM):
    """`LogitrtLM` sets the attributes."""

    llm: LLM
    tokenizer: PreTrainedTokenizerFast
    max_length: int
    add_bos_token: bool | None
    lora_request: LoRARequest | None
    _model_info: ModelInfo
    _tokenizer: Tokenizer
    _images: TaskImages | None
    _prefix_token_id: int | None

    @property
    def eot_token_id(self) -> int | None:
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        if self._prefix_token_id is not None:
            return self._prefix_token_id
        return self._model_info.prefix_token_id("a text")

    @overload
    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]: ...

    @overload
    def tok_encode(self, string: list[str], add_special_tokens: bool | None = None, **_: Any) -> list[list[int]]: ...

    def tok_encode(
        self,
        string: str | list[str],
        add_special_tokens: bool | None = None,
        left_truncate_len: int | None = None,
        **_: Any,
    ) -> list[int] | list[list[int]]:
        """The ids have at most one BOS, and never an EOS that the tokenizer would append."""
        if add_special_tokens is None:
            add_special_tokens = self.add_bos_token is not False
        texts = [validation.text("a text", text) for text in ([string] if isinstance(string, str) else string)]
        encoded = self._tokenizer.encode(texts, add_special_tokens)
        if add_special_tokens:
            encoded = [[*self._missing_bos(ids), *ids] for ids in encoded]
        if left_truncate_len:
            encoded = [ids[-left_truncate_len:] for ids in encoded]
        return encoded[0] if isinstance(string, str) else encoded

    def _missing_bos(self, ids: Sequence[int]) -> list[int]:
        """What `add_bos_token=True` puts before `ids`, for a tokenizer that has a BOS but does not add it."""
        bos_id = self._tokenizer.bos_id
        if self.add_bos_token and bos_id is not None and bos_id not in ids[:1]:
            return [bos_id]
        return []

    def tok_decode(self, tokens: int | Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens))

    def _by_kind(
        self, requests: list[Instance], run_texts: _Run[Result], run_images: _Run[Result], disable_tqdm: bool
    ) -> list[Result]:
        """The requests without images run together, and the others a few images at a time."""
        with_images = [index for index, request in enumerate(requests) if images_in(request)]
        if not with_images:
            return run_texts(requests, disable_tqdm)
        if self._images is None:
            raise ValueError("the task has images, but this model reads only text")
        texts = sorted(set(range(len(requests))).difference(with_images))
        results = dict(zip(texts, run_texts([requests[index] for index in texts], disable_tqdm), strict=True))
        with progress_bar(len(requests), "request", use_tqdm(disable_tqdm)) as show_progress, strings_as_paths():
            for batch in image_batches(requests, with_images):
                try:
                    results.update(zip(batch, run_images([requests[index] for index in batch], True), strict=True))
                except ValueError as error:
                    raise ValueError(f"counting from {describe(requests[batch[0]])}, {error}") from None
                show_progress(len(results))
        return [results[index] for index in range(len(requests))]

    def _check_fits(self, name: str, length: int) -> None:
        if length > self.max_length:
            raise ValueError(
                f"{name} needs {length:,} tokens, but max_length is {self.max_length:,}, and a prompt with images is "
                "never cut; raise max_length, or lower max_images or image_max_side"
            )

    def _warn_of_truncation(self, num_requests: int, side: str) -> None:
        if num_requests:
            logger.warning("%d prompts were cut on the %s, to fit max_length=%d", num_requests, side, self.max_length)

    def _batches(self, num_requests: int) -> Iterator[slice]:
        """One batch, unless lm-eval has a cache in which to keep results as they come."""
        size = max(num_requests, 1) if self.cache_hook.dbdict is None else _CACHED_BATCH_SIZE
        for start in range(0, num_requests, size):
            yield slice(start, start + size)


def use_tqdm(disable_tqdm: bool) -> bool | None:
    """None shows the bar only on a terminal."""
    return False if disable_tqdm else None
