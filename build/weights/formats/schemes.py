"""Reads the `quantization_config` of the methods "fp8", "mxfp4" and "compressed-tensors".

The lists of modules to convert or to leave are not read, because the tensors show which is which.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from logitrt.plugins.gemm.formats import INPUTS_MULTIPLE

WHOLE = -1  # as a size: all of a matrix's outputs, or inputs

_MODULE_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore")
# Activations and K/V stay in the model's dtype, so how another engine would round them makes no difference.
_FP8_SETTINGS: dict[str, tuple[object, ...]] = {
    "activation_scheme": ("dynamic", "static"),
    "kv_cache_scheme": ("static",),
    "act_per_tensor": (True,),
    "weight_per_tensor": (True,),
    "fmt": ("e4m3",),
    "scale_fmt": ("float", "ue8m0"),
    "expert_dtype": ("fp8",),
}
_FP8_FORMATS = ("float-quantized", "naive-quantized")
_COMPRESSED_SETTINGS: dict[str, tuple[object, ...]] = {
    "format": (*_FP8_FORMATS, "pack-quantized", "mixed-precision"),
    "quantization_status": ("compressed", "frozen"),
}
_FLOAT_DTYPES = ("torch.float32", "torch.float16", "torch.bfloat16")
_WEIGHT_SETTINGS: dict[str, tuple[object, ...]] = {
    "scale_dtype": _FLOAT_DTYPES,
    "actorder": ("weight", "static", "group", "dynamic", True),
}


class Block(NamedTuple):
    """The part of a matrix that shares one scale."""

    outputs: int
    inputs: int


class Int4Scheme(NamedTuple):
    group_size: int
    symmetric: bool
    reordered: bool  # each input's group is in "weight_g_idx"


@dataclass(frozen=True)
class Schemes:
    """The forms that a checkpoint's quantised matrices may have."""

    method: str
    fp8_blocks: tuple[Block, ...] = ()
    has_exponent_scales: bool = False  # an FP8 scale may be one byte, for a power of two
    int4: tuple[Int4Scheme, ...] = ()


def _check_settings(
    where: str, settings: Mapping[str, Any], supported: Mapping[str, tuple[object, ...]], others: Collection[str]
) -> None:
    """Refuses a setting that is on, unless it has a `supported` value or is one of the `others`."""
    for name, value in settings.items():
        is_off = value is None or value is False or value in ({}, [])
        if not is_off and name not in others and value not in supported.get(name, ()):
            raise _unsupported(where, name, value, supported.get(name, ()))


def _unsupported(where: str, name: str, value: object, supported: Collection[object] = ()) -> ValueError:
    choices = f"; it must be {' or '.join(map(repr, supported))}" if supported else ""
    return ValueError(f"{where} with {name}={value!r:.80} is not supported{choices}")


def _is_group_size(size: object) -> bool:
    return type(size) is int and size > 0 and size % INPUTS_MULTIPLE == 0


def _read_block(where: str, name: str, value: Any) -> Block:
    sizes = value
    if isinstance(value, str):  # such as "128x128"
        sizes = [int(size) if size.isdecimal() else 0 for size in value.split("x")]
    is_pair = isinstance(sizes, list | tuple) and len(sizes) == 2
    if not (is_pair and type(sizes[0]) is int and sizes[0] > 0 and _is_group_size(sizes[1])):
        raise ValueError(
            f"{where} with {name}={value!r:.80} is not supported; "
            f"it must be two sizes, the second a multiple of {INPUTS_MULTIPLE}"
        )
    return Block(*sizes)


def _read_fp8(config: dict[str, Any]) -> Schemes:
    _check_settings("fp8", config, _FP8_SETTINGS, ("quant_method", "weight_block_size", "dequantize", *_MODULE_LISTS))
    if "weight_block_size" not in config:  # transformers' default is blocks, and AutoFP8 knows only whole matrices
        blocks = [Block(128, 128), Block(WHOLE, WHOLE)]
    elif config["weight_block_size"] is None:
        blocks = [Block(WHOLE, WHOLE)]
    else:
        blocks = [_read_block("fp8", "weight_block_size", config["weight_block_size"])]
    return Schemes("fp8", fp8_blocks=tuple(blocks), has_exponent_scales=config.get("scale_fmt") == "ue8m0")


def _read_mxfp4(config: dict[str, Any]) -> Schemes:
    _check_settings("mxfp4", config, {}, ("quant_method", "dequantize", *_MODULE_LISTS))
    return Schemes("mxfp4")


def _read_compressed_tensors(config: dict[str, Any]) -> Schemes:
    where = "compressed-tensors"
    notes = ("quant_method", "version", "global_compression_ratio", "kv_cache_scheme", *_MODULE_LISTS)
    _check_settings(where, config, _COMPRESSED_SETTINGS, ("config_groups", "sparsity_config", *notes))
    sparsity = config.get("sparsity_config")
    if sparsity and not (isinstance(sparsity, dict) and sparsity.get("format") == "dense"):  # that stores its zeros
        raise _unsupported(where, "sparsity_config", sparsity)
    groups = config.get("config_groups")
    if not groups or not isinstance(groups, dict):
        raise _unsupported(where, "config_groups", groups)
    schemes = [_read_group(f"{where} ({name})", group, config.get("format")) for name, group in groups.items()]
    return Schemes(
        where,
        fp8_blocks=tuple(scheme for scheme in schemes if isinstance(scheme, Block)),
        int4=tuple(scheme for scheme in schemes if isinstance(scheme, Int4Scheme)),
    )


def _read_group(where: str, group: Any, outer_format: object) -> Block | Int4Scheme:
    weights = group.get("weights") if isinstance(group, dict) else None
    if not isinstance(weights, dict):
        raise _unsupported(where, "weights", weights)
    _check_settings(where, group, {}, ("targets", "weights", "format", "input_activations"))
    read = ("type", "num_bits", "symmetric", "strategy", "group_size", "block_structure")
    _check_settings(where, weights, _WEIGHT_SETTINGS, (*read, "observer", "observer_kwargs", "zp_dtype"))
    number_type = (weights.get("type", "int"), weights.get("num_bits", 8))
    if number_type not in (("float", 8), ("int", 4)):
        raise ValueError(
            f"{where} with type={number_type[0]!r:.80} and num_bits={number_type[1]!r:.80} is not supported; "
            "weights must be 8-bit floats or 4-bit integers"
        )
    is_fp8 = number_type == ("float", 8)
    formats = _FP8_FORMATS if is_fp8 else ("pack-quantized",)
    stored_as = group.get("format") or outer_format
    if stored_as not in formats:
        raise _unsupported(where, "format", stored_as, formats)
    block = _read_strategy(where, weights, ("channel", "group", "tensor", "block") if is_fp8 else ("channel", "group"))
    symmetric = weights.get("symmetric", True)
    if symmetric is not True and (is_fp8 or symmetric is not False):
        raise _unsupported(where, "symmetric", symmetric)
    reordered = block.inputs != WHOLE and weights.get("actorder") in ("group", "dynamic", True)
    if is_fp8 and reordered:
        raise _unsupported(where, "actorder", weights["actorder"])
    if not is_fp8 and group.get("input_activations"):
        raise _unsupported(f"{where}, in 4 bits,", "input_activations", group["input_activations"])
    return block if is_fp8 else Int4Scheme(block.inputs, symmetric, reordered)


def _read_strategy(where: str, weights: dict[str, Any], strategies: tuple[str, ...]) -> Block:
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == WHOLE else "group"
    strategy = weights.get("strategy") or implied
    if strategy not in strategies:
        raise _unsupported(where, "strategy", strategy, strategies)
    if strategy == "block":
        return _read_block(where, "block_structure", weights.get("block_structure"))
    if strategy != "group":
        return Block(1 if strategy == "channel" else WHOLE, WHOLE)
    if not _is_group_size(size):
        raise ValueError(
            f"{where} with group_size={size!r:.80} is not supported; it must be a multiple of {INPUTS_MULTIPLE}"
        )
    return Block(1, weights["group_size"])


SCHEME_READERS: dict[str, Callable[[dict[str, Any]], Schemes]] = {
    "fp8": _read_fp8,
    "mxfp4": _read_mxfp4,
    "compressed-tensors": _read_compressed_tensors,
}
