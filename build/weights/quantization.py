"""Reads a config's `quantization_config`."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from logitrt.build.weights.formats.int4 import stored_group
from logitrt.build.weights.formats.schemes import SCHEME_READERS, Schemes
from logitrt.plugins.gemm.formats import INPUTS_MULTIPLE

WHOLE_ROW = -1  # as a group size

# The settings that change the format or the forward pass, with the values that we can read.
_SUPPORTED_BY_BOTH: dict[str, tuple[object, ...]] = {
    "bits": (4,),
    "w_bit": (4,),
    "wbits": (4,),
    "pack_dtype": ("int32",),
    "is_marlin_format": (False,),
    "activation": ({},),  # quantised activations
    "adapter": ({},),
    "rotation": (),
}
_SUPPORTED = {
    "awq": _SUPPORTED_BY_BOTH | dict.fromkeys(("version", "format", "checkpoint_format"), ("gemm",)),
    "gptq": _SUPPORTED_BY_BOTH | dict.fromkeys(("format", "checkpoint_format"), ("gptq", "gptq_v2")),
}


@dataclass(frozen=True)
class FourBitQuantization:
    """How an AWQ or GPTQ checkpoint stores its matrices."""

    method: str  # "awq" or "gptq"
    group_size: int  # how many inputs share a scale and a zero point, or WHOLE_ROW
    reordered: bool  # GPTQ's desc_act
    zeros_less_one: bool  # GPTQ's first format
    is_by_gptqmodel: bool  # otherwise the writer is not known

    def stored_group(self, *widths: int) -> int:
        """The engine's group size, for matrices with these numbers of inputs."""
        sizes = widths if self.group_size == WHOLE_ROW else (self.group_size, *widths)
        group = stored_group(*sizes)
        if group < INPUTS_MULTIPLE:
            raise ValueError(
                f"4-bit weights need group_size ({self.group_size}) and the widths {list(widths)} "
                f"to be multiples of {INPUTS_MULTIPLE}"
            )
        return group


Quantization: TypeAlias = FourBitQuantization | Schemes


def read_quantization(config: Any) -> Quantization | None:
    """None for a checkpoint that is not quantised. A format that we cannot read is refused by name."""
    if config is None:
        return None
    method = str(config.get("quant_method") if isinstance(config, dict) else config).lower()
    methods = [*_SUPPORTED, *SCHEME_READERS]
    if not isinstance(config, dict) or method not in methods:
        raise ValueError(
            f"the config's quantization_config is {method!r:.80}; these are supported: {', '.join(methods)}"
        )
    return SCHEME_READERS[method](config) if method in SCHEME_READERS else _read_four_bit(method, config)


def _read_four_bit(method: str, config: dict[str, Any]) -> FourBitQuantization:
    settings = {
        name: value.lower() if isinstance(value, str) else value for name, value in config.items() if value is not None
    }
    if name := _unsupported_setting(method, settings):
        raise ValueError(f"{method} with {name}={settings[name]!r} is not supported; only plain 4-bit checkpoints are")
    group_size = settings.get("group_size", settings.get("q_group_size", 128))
    if not isinstance(group_size, int) or (group_size < 1 and group_size != WHOLE_ROW):
        raise ValueError(f"{method} with group_size={group_size!r} is not valid")
    checkpoint_format = settings.get("checkpoint_format", settings.get("format", "gptq"))
    return FourBitQuantization(
        method=method,
        group_size=group_size,
        reordered=method == "gptq" and bool(settings.get("desc_act")) and group_size != WHOLE_ROW,
        zeros_less_one=method == "gptq" and checkpoint_format == "gptq",
        is_by_gptqmodel="gptqmodel:" in str(settings.get("meta")),  # meta.quantizer lists each tool and its version
    )


def _unsupported_setting(method: str, settings: dict[str, Any]) -> str | None:
    for name, supported in _SUPPORTED[method].items():
        if name in settings and settings[name] not in supported:
            return name
    if settings.get("backend") == "llm-awq":  # a layout of its own; the other back ends only choose a kernel
        return "backend"
    # A rule that starts with "-:" leaves modules in floats, which their tensors show. The others change their format.
    rules = settings.get("dynamic", {})
    if not isinstance(rules, dict) or not all(rule.startswith("-:") for rule in rules):
        return "dynamic"
    return None
