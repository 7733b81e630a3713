"""The `logitrt` model for lm-eval. It does what the `hf` and `vllm` models do, so that results compare."""

import logging
import math
import os
from collections.abc import Mapping
from typing import Any

import lm_eval.models  # noqa: F401  (lm-eval loads its own models only while its registry is empty)
import numpy as np
from lm_eval.api.registry import register_model

from logitrt import __version__
from logitrt.api.inputs import validation
from logitrt.api.llm import LLM
from logitrt.api.lm_eval.arguments import check_quantization, engine_flags, find_adapter, hub_commit, open_llm
from logitrt.api.lm_eval.chat import ChatMethods
from logitrt.api.lm_eval.generating import GenerationMethods
from logitrt.api.lm_eval.images import ImageArguments, TaskImages
from logitrt.api.lm_eval.scoring import ScoringMethods
from logitrt.build.model.spec import ModelSpec

logger = logging.getLogger(__name__)

_TRUNCATION_SIDES = ("left", "right", "middle")


@register_model("logitrt")
class LogitrtLM(ChatMethods, ScoringMethods, GenerationMethods):
    """Runs lm-eval's tasks in this process.

    Args:
        pretrained: A model as `LLM` takes it, or an `LLM`.
        max_length: The most tokens that the model sees at once. The default is all that the engine holds.
        max_gen_toks: The most tokens to generate, for a task that does not say.
        add_bos_token: Whether a text starts with BOS. By default the tokenizer decides.
        prefix_token_id: The context of a text that has none. The default is BOS, or else EOS.
        think_end_token: What is generated up to and including the last of this string or token id is dropped.
        seed: Seeds the tasks that sample.
        device: "cpu" runs on ONNX Runtime. Pick a GPU with CUDA_VISIBLE_DEVICES.
        batch_size: Ignored, because the engine makes its own batches.
        enable_thinking: Goes to the chat template. True needs `think_end_token`, and tasks that generate.
        chat_template_args: More arguments for the chat template.
        max_model_len: Sets `max_length`, and also the engine's `max_seq_len`.
        truncation: Whether a prompt for generation is first cut to the tokenizer's `model_max_length`.
        truncation_side: Where a prompt loses tokens to leave room for generation: "left", "right" or "middle".
        quantization: Must be how the checkpoint is stored, if it is given.
        peft, lora_local_path: The names that `hf` and `vllm` give a LoRA adapter to run the model with.
        options: The commands' engine flags, such as `kv_cache_tokens`, and the other arguments of `hf` and `vllm`,
            with those of `hf-multimodal` and `vllm-vlm` for a model that takes images.
    """

    def __init__(
        self,
        pretrained: str | os.PathLike[str] | LLM,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | int | None = None,
        seed: int = 1234,
        device: str | None = None,
        batch_size: int | str | None = None,
        *,
        enable_thinking: bool | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        max_model_len: int | None = None,
        truncation: bool | None = False,
        truncation_side: str = "left",
        quantization: str | None = None,
        peft: str | os.PathLike[str] | None = None,
        lora_local_path: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        max_length = validation.optional_integer("max_length", max_length, 1)
        max_model_len = validation.optional_integer("max_model_len", max_model_len, 1)
        if max_length and max_model_len and max_length != max_model_len:
            raise ValueError("max_length and max_model_len set the same thing, and disagree; give only one")
        if truncation_side not in _TRUNCATION_SIDES:
            raise ValueError(f"truncation_side must be left, right or middle, not {truncation_side!r}")
        self.truncation_side = truncation_side
        self.truncation = truncation is not None and validation.flag("truncation", truncation)
        self.max_gen_toks = validation.integer("max_gen_toks", max_gen_toks, 0)
        self.add_bos_token = None if add_bos_token is None else validation.flag("add_bos_token", add_bos_token)
        self.think_end_token = _think_end_token(think_end_token)
        self.chat_template_args = _chat_template_args(chat_template_args, enable_thinking)
        self.enable_thinking = enable_thinking
        if enable_thinking and self.think_end_token is None:
            raise ValueError("enable_thinking=True needs think_end_token, to tell the answer from the reasoning")
        self._rng = np.random.default_rng(validation.optional_integer("seed", seed, 0))
        self._has_dropped_system_turn = False

        image_arguments = ImageArguments.take_from(options)
        flags = engine_flags(device, options | {"max_model_len": max_model_len})
        self._revision = flags.get("revision")
        adapter = find_adapter(peft, lora_local_path, self._revision)
        self.llm = open_llm(pretrained, flags, adapter.folder if adapter else None)
        self.lora_request = self.llm.engine.pin_adapter(adapter.name, adapter.folder) if adapter else None
        self._adapter_info = {"peft_sha": adapter.commit} if adapter else {}
        check_quantization(self.llm, quantization)
        self._commit = hub_commit(pretrained, self._revision)
        self._model_info = self.llm.engine.model_info
        self._tokenizer = self._model_info.require_tokenizer()
        self.tokenizer = self._tokenizer.hf_tokenizer

        placeholder = self._model_info.placeholder
        self.MULTIMODAL = placeholder is not None  # lm-eval runs a task with images only if this is true
        self._images = TaskImages(image_arguments, placeholder) if placeholder else None
        if image_arguments != ImageArguments() and not placeholder:
            raise ValueError("interleave, max_images and the image sizes are for a model that takes images")

        self.max_length = self._checked_max_length(max_length or max_model_len)
        self._prefix_token_id = validation.optional_integer("prefix_token_id", prefix_token_id)
        for name, token in {"prefix_token_id": prefix_token_id, "think_end_token": self.think_end_token}.items():
            if validation.is_integer(token):
                validation.token_ids(name, [token], self._model_info.vocab_size)
        if self.add_bos_token and self._tokenizer.bos_id is None:
            logger.warning("add_bos_token=True adds nothing, because this tokenizer has no BOS")

    def _checked_max_length(self, max_length: int | None) -> int:
        longest = self._model_info.longest_sequence
        if max_length is None:
            if longest < self._model_info.limits.max_seq_len:
                logger.warning("max_length is only %d tokens, because the K/V cache holds no more", longest)
            return longest
        if max_length > longest:
            raise ValueError(f"max_length is {max_length:,}, but the engine holds {longest:,} tokens")
        return max_length

    def get_model_info(self) -> dict[str, Any]:
        """What lm-eval records with the results."""
        return {
            "model_num_parameters": _num_parameters(self._model_info.manifest.spec),
            "model_dtype": self.llm.engine.dtype,
            "model_revision": self._revision or "main",
            "model_sha": self._commit,
            **self._adapter_info,
            "logitrt_backend": self.llm.backend,
            "logitrt_version": __version__,
        }


def _think_end_token(token: object) -> str | int | None:
    """A string of digits is an id, as it is for `hf`."""
    if isinstance(token, str):
        return int(token) if token.isdecimal() else token or None
    return validation.optional_integer("think_end_token", token)


def _chat_template_args(arguments: Mapping[str, Any] | None, enable_thinking: bool | None) -> dict[str, Any]:
    if not isinstance(arguments, Mapping | None):
        raise ValueError(f"chat_template_args must be a dict, not {arguments!r}; give --model_args as JSON")
    checked = dict(arguments or {})
    for name in ("add_generation_prompt", "continue_final_message", "tokenize"):
        if name in checked:
            raise ValueError(f"chat_template_args cannot set {name}, which lm-eval decides for each prompt")
    if enable_thinking is not None:
        checked["enable_thinking"] = validation.flag("enable_thinking", enable_thinking)
    return checked


def _num_parameters(spec: ModelSpec) -> int:
    """A quantised matrix counts as its weights, without their scales and zeros."""
    weights_per_element = {"weight": 1, "bias": 1, "bytes": 1, "nibbles": 2}
    return sum(
        math.prod(shape) * weights_per_element.get(name.rpartition(".")[2], 0)
        for name, shape in spec.weight_shapes.items()
    )
