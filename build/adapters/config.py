"""`adapter_config.json`, read so that no setting which changes the forward pass goes unnoticed."""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from logitrt.build.weights.weight_files import ADAPTER_CONFIG
from logitrt.utils.files import read_json

# They matter only in training, or the adapter's tensors and the base model already show what they say.
WITHOUT_EFFECT = (
    "astra_config",
    "auto_mapping",
    "bias",
    "corda_config",
    "eva_config",
    "fan_in_fan_out",
    "inference_mode",
    "loftq_config",
    "lora_dropout",
    "lora_ga_config",
    "megatron_config",
    "megatron_core",
    "merge_weights",
    "monteclora_config",
    "peft_version",
    "qalora_group_size",
    "runtime_config",
    "velora_config",
)
# Each is refused if it is set, and so is a key that we do not know.
REFUSED = {
    "alora_invocation_tokens": "an activated LoRA applies to only some of a sequence's tokens",
    "arrow_config": "Arrow routes each token among several adapters",
    "enable_lora": "that layout of a fused linear is from before PEFT 0.3",
    "kasa_config": "KaSA changes the base model's weights",
    "layer_replication": "it adds layers to the model",
    "use_bdlora": "its matrices are stored as diagonal blocks",
    "use_qalora": "QA-LoRA pools each linear's input",
}
# The others subtract the initial adapter from the base model, or quantise it, so the saved one is for other weights.
_INITS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")


class AdapterConfig:
    """Modules are named as in the model that was trained, which is what PEFT matches its patterns against."""

    def __init__(self, folder: Path) -> None:
        self._unread = read_json(folder / ADAPTER_CONFIG)
        self._check_kind()
        self.base_model: str = self._take("base_model_name_or_path", str, "")
        self.revision: str | None = self._take("revision", str, None) or None
        self.use_dora: bool = self._take("use_dora", bool, False)
        self.lora_bias: bool = self._take("lora_bias", bool, False)
        self.ensure_weight_tying: bool = self._take("ensure_weight_tying", bool, False)
        self.modules_to_save: list[str] = self._take_list("modules_to_save", str)
        self._use_rslora: bool = self._take("use_rslora", bool, False)
        self._rank: int = self._take("r", int, 8)
        self._alpha: float = self._take("lora_alpha", int | float, 8)
        self._rank_pattern = self._take_pattern("rank_pattern", int)
        self._alpha_pattern = self._take_pattern("alpha_pattern", int | float)
        self._targets = self._take_selection("target_modules")
        self._excluded = self._take_selection("exclude_modules")
        self._target_parameters: list[str] = self._take_list("target_parameters", str)
        self._layers: list[int] = self._take_list("layers_to_transform", int)
        self._layer_containers = [
            _compile("layers_pattern", rf"(?:^|.*?\.){name}\.(?P<layer>\d+)\.")
            for name in self._take_list("layers_pattern", str)
            if name
        ]
        self._token_indices = self._take_token_indices()
        self._refuse_unread()

    def _check_kind(self) -> None:
        if (kind := self._take("peft_type", str, None)) != "LORA":
            raise ValueError(f"peft_type={kind!r:.80} is not supported; only LORA is")
        if (task := self._take("task_type", str, "CAUSAL_LM")) != "CAUSAL_LM":
            raise ValueError(f"task_type={task!r:.80} is not supported; only CAUSAL_LM is")
        init = self._take("init_lora_weights", bool | str, True)
        if isinstance(init, str) and init.lower() not in _INITS_THAT_KEEP_THE_BASE:
            raise ValueError(
                f"init_lora_weights={init!r:.80} is not supported, because training did not start from the base "
                "model's own weights; save the adapter with path_initial_model_for_weight_conversion, or merge it with "
                "PEFT's merge_and_unload. If the base model has the changed weights, set init_lora_weights to true"
            )

    def _take(self, key: str, kind: Any, default: Any) -> Any:
        value = self._unread.pop(key, None)
        return default if value is None else _checked(key, value, kind)

    def _take_list(self, key: str, kind: type) -> list[Any]:
        value = self._take(key, list | kind, [])
        return [_checked(key, item, kind) for item in (value if isinstance(value, list) else [value])]

    def _take_pattern(self, key: str, kind: Any) -> dict[re.Pattern[str], Any]:
        values = self._take(key, dict, {})
        return {_compile(key, rf"(.*\.)?({name})"): _checked(key, value, kind) for name, value in values.items()}

    def _take_selection(self, key: str) -> re.Pattern[str] | list[str]:
        """A string is a regular expression for whole names, and a list holds the ends of names."""
        if not isinstance(self._unread.get(key), str):
            return self._take_list(key, str)
        pattern = self._unread.pop(key)
        return _compile(key, ".*" if pattern.lower() == "all-linear" else pattern)

    def _take_token_indices(self) -> dict[str, list[int]]:
        """By the end of a module's name. A plain list is for the one module that has trainable tokens."""
        key = "trainable_token_indices"
        value = self._take(key, list | dict, {})
        by_module = value if isinstance(value, dict) else {"": value}
        return {
            name: [_checked(key, index, int) for index in _checked(key, indices, list)]
            for name, indices in by_module.items()
        }

    def _refuse_unread(self) -> None:
        for key, value in self._unread.items():
            if value and key not in WITHOUT_EFFECT:
                reason = REFUSED.get(key, "logitrt does not know it; if it cannot change a result, remove it")
                raise ValueError(f"{key:.80}={value!r:.80} in {ADAPTER_CONFIG} is not supported: {reason}")

    def rank(self, target: str) -> int:
        return _first_match(self._rank_pattern, target, self._rank)

    def scale(self, target: str) -> float:
        rank = self.rank(target)
        alpha = _first_match(self._alpha_pattern, target, self._alpha)
        return alpha / (math.sqrt(rank) if self._use_rslora else rank)

    def targets_module(self, module: str) -> bool:
        if _selects(self._excluded, module) or not _selects(self._targets, module):
            return False
        # A regular expression or a whole name picks its own layers.
        if not self._layers or isinstance(self._targets, re.Pattern) or module in self._targets:
            return True
        patterns = self._layer_containers or [re.compile(r".*?\.[^.]*\.(?P<layer>\d+)\.")]
        match = next(filter(None, (pattern.match(module) for pattern in patterns)), None)
        return match is not None and int(match["layer"]) in self._layers

    def targets_parameter(self, parameter: str) -> bool:
        return _selects(self._target_parameters, parameter)

    def saves_whole(self, module: str) -> bool:
        """Whether PEFT trains a copy of the module. Here the end of a name need not follow a dot."""
        return module.endswith(tuple(self.modules_to_save))

    def token_indices(self, module: str) -> list[int]:
        return next((indices for name, indices in self._token_indices.items() if module.endswith(name)), [])

    @property
    def has_trainable_tokens(self) -> bool:
        return any(self._token_indices.values())


def _checked(key: str, value: Any, kind: Any) -> Any:
    is_bool_as_number = isinstance(value, bool) and isinstance(1, kind)
    is_unbounded = isinstance(value, int | float) and not abs(value) < 2**63
    if not isinstance(value, kind) or is_bool_as_number or is_unbounded:
        raise ValueError(f"{key} in {ADAPTER_CONFIG} cannot be or hold {value!r:.80}")
    return value


def _compile(key: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{key} in {ADAPTER_CONFIG} has a bad regular expression: {error.msg}") from None


def _first_match(values: Mapping[re.Pattern[str], Any], name: str, default: Any) -> Any:
    return next((value for pattern, value in values.items() if pattern.fullmatch(name)), default)


def _selects(selection: re.Pattern[str] | Iterable[str], name: str) -> bool:
    if isinstance(selection, re.Pattern):
        return selection.fullmatch(name) is not None
    return any(f".{name}".endswith(f".{end}") for end in selection)
