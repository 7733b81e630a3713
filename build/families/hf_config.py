"""A checkpoint's config, read so that no setting which changes the forward pass goes unnoticed."""

import copy
import math
import os
from functools import cached_property
from types import ModuleType
from typing import Any

from logitrt.build.model.kinds import Activation
from logitrt.build.model.spec import ModelSpec
from logitrt.build.model.vision_spec import VisionSpec

# Settings that change the forward pass in some family, each with the values that mean "off" (None always does).
# If one is on and the family never read it, the model would be computed wrongly, so it is refused.
_FORWARD_SETTINGS: dict[str, tuple[object, ...]] = {
    "add_cross_attention": (False,),
    "alibi": (False,),
    "attention_chunk_size": (),
    "attention_multiplier": (),
    "attn_logit_softcapping": (0,),
    "clip_qkv": (),
    "configuration_files": ([],),  # other files that transformers reads in place of config.json
    "decoder_sparse_step": (1,),
    "embedding_multiplier": (1,),
    "final_logit_softcapping": (0,),
    "head_dim": (),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "kv_sharing_modes": (),
    "layer_norm_elementwise_affine": (True,),
    "layer_types": (),
    "logit_scale": (1,),
    "logits_scaling": (1,),
    "mlp_only_layers": ([],),
    "num_experts": (0, 1),
    "num_local_experts": (0, 1),
    "quantization_config": (),
    "query_pre_attn_scalar": (),
    "residual_multiplier": (1,),
    "rope_interleaved": (False,),
    "rope_parameters": ({},),
    "sliding_window": (0,),
    "use_bidirectional_attention": (False,),
    "use_qk_norm": (False,),
}

_SIZED_BY_LAYER = ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text")  # these call `Config.by_layer`

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
}


def import_transformers() -> ModuleType:
    """Imported late because it takes seconds, and without its notice that PyTorch is missing: we do not need it."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import transformers

    return transformers


def model_type_of(fields: dict[str, Any]) -> Any:
    """The type that transformers loads a config.json as. Ministral was published before it had a type of its own."""
    model_type = fields.get("model_type")
    return "ministral" if model_type == "mistral" and "layer_types" in fields else model_type


def read_config(fields: dict[str, Any]) -> "Config":
    """`fields` are the contents of a config.json."""
    transformers = import_transformers()
    model_type = model_type_of(fields)
    own_fields = copy.deepcopy(fields) | {"model_type": model_type}  # transformers writes into nested values
    for part in (fields, fields.get("text_config"), fields.get("vision_config")):
        if isinstance(part, dict) and part.get("per_layer_config") and model_type not in _SIZED_BY_LAYER:
            raise ValueError("the config's per_layer_config is not supported: every layer must have the same sizes")
    if model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(f"transformers {transformers.__version__} cannot read {model_type} configs; upgrade it")
    try:
        return Config(transformers.CONFIG_MAPPING[model_type].from_dict(own_fields))
    except Exception as error:  # transformers raises many kinds
        raise ValueError(f"config.json is not valid: {' '.join(str(error).split())}") from None


class Config:
    """A transformers config that records which settings are read.

    Attributes are transformers' own, so its defaults and its old and new spellings all apply.
    """

    def __init__(self, hf_config: Any, read: set[str] | None = None) -> None:
        self._config = hf_config
        self._read = set() if read is None else read

    @cached_property
    def text(self) -> "Config":
        """The decoder's part of a multimodal model's config."""
        return Config(self._config.text_config)

    @cached_property
    def tower(self) -> "Config":
        return Config(self._config.vision_config)

    def __getattr__(self, name: str) -> Any:
        self._read.add(name)
        return getattr(self._config, name)

    def get(self, name: str, default: Any = None) -> Any:
        """For a setting that not every family has."""
        value = getattr(self, name, None)
        return default if value is None else value

    def mark_read(self, *names: str) -> None:
        """For a setting that is right to ignore."""
        self._read.update(names)

    def require(self, name: str, *supported: Any) -> None:
        """Refuses the setting unless it is absent or has one of these values."""
        value = self.get(name)
        if value is not None and value not in supported:
            raise self._unsupported(name, value)

    def _unsupported(self, name: str, value: Any) -> ValueError:
        return ValueError(f"the config's {name}={value!r} is not supported for {self._config.model_type} models")

    def kinds_of_layers(self, name: str, *supported: str) -> list[str]:
        """A setting that names a kind for each layer."""
        kinds = list(getattr(self, name))
        if unknown := set(kinds) - set(supported):
            raise ValueError(f"the config's {name} has {min(unknown)}, which is not supported")
        if len(kinds) < self.num_hidden_layers:
            raise ValueError(f"the config's {name} needs {self.num_hidden_layers} values, one for each layer")
        return kinds

    def by_layer(self, *may_differ: str) -> list["Config"]:
        """Each layer's own config. Only the named settings may differ between them."""
        if not hasattr(self._config, "per_layer_attributes"):
            raise ValueError(f"this version of transformers cannot read {self.model_type} configs; upgrade it")
        if others := set(self._config.per_layer_attributes or ()) - set(may_differ):
            raise ValueError(f"the config's per_layer_config sets {min(others)}, which is not supported")
        return [Config(layer, self._read) for layer in self._config.per_layer_config]

    def activation(self, name: str) -> Activation:
        """Our name for the activation function that the setting `name` asks for."""
        value = self.__getattr__(name)  # not getattr: Falcon calls its setting "activation", like this method
        if value not in _ACTIVATIONS:
            raise ValueError(f"the config's {name}={value!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[value]

    def refuse_unread_outside_text(self, spec: ModelSpec) -> None:
        """For a multimodal model: the settings of the outer config, and those of the tower if it is used."""
        # Some versions of transformers saved the decoder's settings at both levels. Only the inner ones count.
        self.mark_read(*(name for name in _FORWARD_SETTINGS if self.text._has(name)))
        if self.get("quantization_config") is not None:  # this one is read from the outer config
            self.text.mark_read("quantization_config")
        self.refuse_unread_settings(spec)
        if spec.vision:
            self.tower.refuse_unread_settings(spec.vision)

    def _has(self, name: str) -> bool:
        """Asking transformers for a setting that differs by layer would raise."""
        return name in (getattr(self._config, "per_layer_attributes", None) or ()) or hasattr(self._config, name)

    def refuse_unread_settings(self, spec: ModelSpec | VisionSpec) -> None:
        for name, off_values in _FORWARD_SETTINGS.items():
            value = None if name in self._read else getattr(self._config, name, None)
            is_on = value is not None and value not in off_values
            if is_on and not self._changes_nothing(name, value, spec):
                raise self._unsupported(name, value)

    def _changes_nothing(self, name: str, value: Any, spec: ModelSpec | VisionSpec) -> bool:
        """Whether a setting that the family did not read asks only for what `spec` does anyway."""
        if isinstance(spec, VisionSpec):
            return name == "head_dim" and bool(value == spec.head_dim)
        match name:
            case "attention_chunk_size":
                return _spans_all_positions(value, spec)
            case "attention_multiplier":
                return isinstance(value, float) and math.isclose(value, spec.attention_scale)
            case "head_dim" | "query_pre_attn_scalar":
                return bool(value == spec.head_dim)
            case "decoder_sparse_step" | "mlp_only_layers":
                return not spec.num_experts
            case "sliding_window":
                is_switched_off = getattr(self._config, "use_sliding_window", None) is False
                layer_types = getattr(self._config, "layer_types", None) or ["sliding_attention"]
                is_in_no_layer = "sliding_attention" not in layer_types
                return is_switched_off or is_in_no_layer or _spans_all_positions(value, spec)
            case "layer_types":
                if set(value) - {"full_attention", "sliding_attention"}:
                    return False
                # A window that the spec lacks is judged as `sliding_window`.
                if not spec.window_layers or _spans_all_positions(spec.window, spec):
                    return True
                return "full_attention" not in value
        return False


def _spans_all_positions(size: Any, spec: ModelSpec) -> bool:
    return isinstance(size, int) and size >= spec.max_positions
