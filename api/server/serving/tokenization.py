"""`/tokenize` and `/detokenize`."""

from array import array
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from logitrt.api.inputs import validation
from logitrt.api.inputs.chat import RenderedChat
from logitrt.api.server import limits
from logitrt.api.server.encoding import json_bytes
from logitrt.api.server.errors import ApiError
from logitrt.api.server.protocol.images import image_urls
from logitrt.api.server.protocol.messages import ChatFields
from logitrt.api.server.protocol.tokenization import DetokenizeRequest, TokenizeRequest
from logitrt.api.server.serving.chat import render_messages
from logitrt.api.server.serving.model import ServedModel
from logitrt.api.server.serving.pieces import answer_bytes, list_of
from logitrt.utils.cancellation import run_in_thread

_TOKENIZER_SETTINGS = ("bos_token", "eos_token", "pad_token", "unk_token", "model_max_length", "split_special_tokens")


async def tokenize(model: ServedModel, request: TokenizeRequest, cleanup: ExitStack) -> bytes:
    answer = await model.prepare(partial(_tokenize, model, request), image_urls(request.messages or ()), cleanup)
    return answer.body


async def detokenize(model: ServedModel, request: DetokenizeRequest, cleanup: ExitStack) -> bytes:
    limits.check("the number of tokens", len(request.tokens), limits.MAX_DETOKENIZE_TOKENS, param="tokens")
    return await run_in_thread(_detokenize, model, request)


def tokenizer_info(model: ServedModel) -> dict[str, Any]:
    """What a client needs to do without the tokenizer's files. Its whole config would show paths."""
    tokenizer = model.tokenizer.hf_tokenizer
    info: dict[str, Any] = {"tokenizer_class": type(tokenizer).__name__}
    info |= {name: getattr(tokenizer, name) for name in _TOKENIZER_SETTINGS}
    info["add_bos_token"] = bool(model.tokenizer.prefix_ids)
    info["chat_template"] = tokenizer.chat_template
    if isinstance(tokenizer.chat_template, dict):
        info["chat_template"] = tokenizer.chat_template.get("default")
    return info


class _Answer(NamedTuple):
    body: bytes

    @property
    def image_sizes(self) -> dict[bytes, int]:
        """It holds no image."""
        return {}


def _tokenize(model: ServedModel, request: TokenizeRequest) -> _Answer:
    add_special_tokens = request.add_special_tokens
    images = []
    if request.messages is not None and request.prompt is None:
        param = "messages"
        prompt = render_messages(model, request.messages, request)
        if isinstance(prompt, RenderedChat):
            images = prompt["images"]
            prompt = prompt["prompt"]
        else:
            add_special_tokens &= "add_special_tokens" in request.model_fields_set
    elif request.prompt is not None and request.messages is None:
        param = "prompt"
        prompt = request.prompt
        if chat_fields := request.model_fields_set & ChatFields.model_fields.keys():
            raise ApiError(400, f"{min(chat_fields)} goes with messages, not with prompt", param=min(chat_fields))
    else:
        raise ApiError(400, "give either prompt or messages", param="prompt")
    prompt = validation.text(param, prompt)
    limits.check(f"the size of {param} in bytes", len(prompt.encode()), limits.MAX_TOKENIZE_BYTES, param)
    limits.check_longest_piece(param, model.tokenizer.longest_piece(prompt), model.max_seq_len)

    token_ids = array("i")
    if images:
        prompts = [{"prompt": prompt, "images": images}]
        (token_ids,) = model.engine.expand_prompts(prompts, add_special_tokens=add_special_tokens)
    else:
        for ids in model.tokenizer.encode_in_pieces(prompt, add_special_tokens):
            token_ids.extend(ids)
    count = len(token_ids)
    token_strs = None
    if request.return_token_strs:
        token_strs = list_of(map(model.tokenizer.hf_tokenizer.backend_tokenizer.id_to_token, token_ids), count=count)
    fields = {"count": count, "max_model_len": model.max_seq_len, "token_strs": token_strs}
    return _Answer(answer_bytes({"tokens": list_of(token_ids, count=count), **fields}))


def _detokenize(model: ServedModel, request: DetokenizeRequest) -> bytes:
    validation.token_ids("tokens", request.tokens, model.engine.model_info.vocab_size)
    num_bytes = model.tokenizer.vocabulary.num_bytes(request.tokens)
    limits.check("the size of the text in bytes", num_bytes, limits.MAX_DECODED_BYTES, param="tokens")
    return json_bytes({"prompt": model.tokenizer.decode(request.tokens)})
