"""Reads the flags of `vllm serve` and `trtllm-serve` as ours. docs/migrating.md lists these tables."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress

import click

from logitrt.api.compat import reasons
from logitrt.api.compat.rules import Ignored, Refused, Rules, ignored, refused
from logitrt.api.compat.vllm import ENGINE_RULES

# Theirs, and ours that it stands for.
RENAMED: Mapping[str, str] = {
    "max_model_len": "--max-seq-len",
    "max_num_seqs": "--max-batch-size",
    "max_num_batched_tokens": "--max-num-tokens",
    "gpu_memory_utilization": "--free-gpu-memory-fraction",
    "kv_cache_free_gpu_memory_fraction": "--free-gpu-memory-fraction",
    "hf_revision": "--revision",
    "enable_prefix_caching": "--block-reuse",
    "no_enable_prefix_caching": "--no-block-reuse",
    "enforce_eager": "--no-cuda-graph",
    "no_enforce_eager": "--cuda-graph",
    "tool_parser": "--tool-call-parser",
}
_SHORT_NAMES = {
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-dp": "data_parallel_size",
    "-q": "quantization",
}
_TOOL_FORMATS = (
    "hermes",
    "qwen3_coder",
    "qwen3_xml",
    "llama3_json",
    "mistral",
    "openai",
    "gemma4",
    "glm45",
    "glm47",
    "deepseek_v3",
    "deepseek_v31",
    "olmo3",
)
# The flags that are not also arguments of vLLM's `LLM`, or that mean more to a server.
SERVER_RULES: Rules = {
    **ignored("enable_auto_tool_choice", "enable_scale_out", "enable_prompt_tokens_details"),
    **ignored("enable_request_id_headers", "disable_fastapi_docs", "api_server_count", "num_postprocess_workers"),
    **ignored("disable_log_requests", "enable_log_requests", "disable_uvicorn_access_log", "max_log_len"),
    **ignored("uvicorn_log_level", "log_level"),
    **refused(reasons.ONE_DEVICE, tp_size=1, pp_size=1, ep_size=1),
    **refused(reasons.NO_BEAM_SEARCH, max_beam_width=1),
    **refused("the checkpoint says how it is quantised; leave this out", quantization=None),
    **refused("the server needs a tokenizer", skip_tokenizer_init=False),
    **refused("give --tokenizer a folder that holds that revision", tokenizer_revision=None),
    **refused("set --kv-cache-tokens", kv_cache_memory_bytes=None, num_gpu_blocks_override=None),
    **refused("requests have no priority", scheduling_policy="fcfs"),
    **refused("new weights come from a folder, with --allow-weight-updates", weight_transfer_config=None),
    **refused("a request cannot bring a template", trust_request_chat_template=False),
    **refused("the form of a message's content is found from the template", chat_template_content_format="auto"),
    **refused("answers are the assistant's", response_role="assistant"),
    **refused(f"the formats are {', '.join(_TOOL_FORMATS)}", tool_call_parser=("auto", *_TOOL_FORMATS)),
    **refused("the server reads no file that a request names", allowed_local_media_path=""),
    **refused("the server's limit on images is fixed", limit_mm_per_prompt=None, language_model_only=False),
    **refused("give the settings as flags", config=None, extra_llm_api_options=None),
    **refused("put a proxy in front of the server", ssl_keyfile=None, ssl_certfile=None, root_path=None, uds=None),
    **refused("put a proxy in front of the server", allowed_origins=None, middleware=None),
    **refused("set HF_HOME instead", download_dir=None),
}
_HONOURED_HERE = ("max_logprobs", "reasoning_parser", "served_model_name")
RULES: Rules = {name: rule for name, rule in {**ENGINE_RULES, **SERVER_RULES}.items() if name not in _HONOURED_HERE}
# These take no value, and may begin with --no-.
SWITCHES = frozenset(name for name in RULES if name.startswith(("enable_", "disable_", "trust_", "skip_"))) | {
    "async_scheduling",
    "fully_sharded_loras",
    "language_model_only",
    "return_sampling_mask",
    "use_tqdm_on_load",
}
# Each of these takes several values in a row. Ours takes the second and later ones, one at a time.
_LISTS = {"--served-model-name": "--served-model-alias", "--lora-modules": "--lora-modules"}
_DTYPES = {"half": "float16", "float": "float32"}
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kKmM])")
_SIZE_UNITS = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


class ServeCommand(click.Command):
    """Rewrites the command line in our own flags, before click parses it."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        takes_value = {flag: not each.is_flag for each in options for flag in (*each.opts, *each.secondary_opts)}
        return super().parse_args(ctx, _Translation(takes_value, args).run())


class _Translation:
    def __init__(self, takes_value: Mapping[str, bool], words: list[str]) -> None:
        self._takes_value = takes_value  # by each of our flags
        self._words = list(words)
        self._flags: list[str] = []
        self._models: list[str] = []
        self._last_listed: int | None = None  # where in `_flags` the last value is that may be the model

    def run(self) -> list[str]:
        while self._words:
            word = self._words.pop(0)
            if word == "--":
                self._models += self._words
                break
            if word.startswith("-"):
                self._read_flag(word)
            else:
                self._models.append(word)
        if not self._models and self._last_listed is not None:  # as in `--served-model-name NAME MODEL`
            self._models.append(self._flags.pop(self._last_listed).partition("=")[2])
        return [*self._flags, "--", *self._models]

    def _read_flag(self, word: str) -> None:
        typed, equals, attached = word.partition("=")
        name = _SHORT_NAMES.get(typed) or typed.removeprefix("--").replace("-", "_")
        flag = RENAMED.get(name) or "--" + name.replace("_", "-")
        name = flag.removeprefix("--").replace("-", "_")

        def value() -> str:
            if not (equals or self._words):
                raise click.UsageError(f"{typed} needs a value")
            return attached if equals else self._words.pop(0)

        if flag == "--model":
            self._models.append(value())
        elif self._takes_value.get(flag):
            self._add(flag, value())
        elif flag in self._takes_value:
            self._flags.append(flag + equals + attached)
        elif name.removeprefix("no_") in SWITCHES and not equals:
            _check(typed, RULES[name.removeprefix("no_")], not name.startswith("no_"))
        elif (rule := RULES.get(name.partition(".")[0])) and name not in SWITCHES:  # --flag.key sets one key
            text = value()
            _check(f"{typed} {text}" if name != "hf_token" else typed, rule, _parsed(text))
        else:
            self._flags.append(word)  # click says that it is unknown, and suggests ours

    def _add(self, flag: str, value: str) -> None:
        if flag == "--dtype":
            value = _DTYPES.get(value, value)
        elif flag == "--backend" and value == "pytorch":
            value = "auto"
        elif flag == "--max-seq-len" and value in ("auto", "-1"):
            return
        elif flag in ("--max-seq-len", "--max-num-tokens") and (size := _SIZE.fullmatch(value)):
            value = str(int(float(size[1]) * _SIZE_UNITS[size[2]]))
        self._flags.append(f"{flag}={value}")
        while flag in _LISTS and self._words and not self._words[0].startswith("-"):
            if "=" not in self._words[0] and not self._words[0].startswith("{"):  # or it is an adapter
                self._last_listed = len(self._flags)
            self._flags.append(f"{_LISTS[flag]}={self._words.pop(0)}")


def _parsed(text: str) -> object:
    with suppress(ValueError):
        return json.loads(text)
    return None if text == "None" else text


def _check(typed: str, rule: Ignored | Refused, value: object) -> None:
    if isinstance(rule, Refused) and not rule.accepts(value):
        raise click.UsageError(f"{typed} cannot be honoured: {rule.reason}")
