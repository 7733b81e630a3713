"""Position encodings: RoPE with linear, dynamic, llama3, YaRN or LongRoPE scaling, and ALiBi."""

import math
from typing import Any

import numpy as np

from logitrt.build.families.hf_config import Config
from logitrt.utils.arrays import Array

_ORIGINAL_LENGTH = "original_max_position_embeddings"  # the context length before it was extended
_COMMON_PARAMETERS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "finetuned", _ORIGINAL_LENGTH}
_PARAMETERS_BY_TYPE: dict[str, set[str]] = {
    "default": set(),
    "dynamic": {"factor"},  # it scales only past max_position_embeddings, which is not served
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "longrope": {"factor", "attention_factor", "short_factor", "long_factor"},
    "yarn": {"factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"},
}
# These only say how a type's own formula scales, so under another type they have no meaning.
_FORMULA_PARAMETERS = {"beta_fast", "beta_slow", "truncate", "low_freq_factor", "high_freq_factor"}
# Any type may have these with the value that does nothing. Some are known only to other engines.
_NEUTRAL_VALUES = {
    "attention_factor": 1,
    "attn_factor": 1,
    "extrapolation_factor": 1,
    "factor": 1,
    "interleaved": False,
    "llama_4_scaling_beta": 0,
    "mrope_interleaved": False,
    "mscale": 1,
    "mscale_all_dim": 0,
}


def rope_fields(
    config: Config, head_dim: int, *, partial: bool = False, layer_type: str = "", also_read: tuple[str, ...] = ()
) -> dict[str, Any]:
    """The `ModelSpec` fields for RoPE.

    `partial` says whether the family may rotate only part of each head, and `also_read` which parameters it applies
    itself.
    """
    parameters = _read_parameters(config, layer_type, also_read)
    rotary_factor = parameters.get("partial_rotary_factor", 1.0)
    rotary_dim = int(head_dim * rotary_factor)
    if (rotary_factor != 1 and not partial) or rotary_dim % 2 or not 0 <= rotary_dim <= head_dim:
        raise ValueError(
            f"partial_rotary_factor={rotary_factor} of a {head_dim}-wide head is not supported for this family"
        )

    periods = _periods(parameters["rope_theta"], rotary_dim)
    frequencies = 1 / periods
    scale = 1.0
    max_positions = config.max_position_embeddings
    factor = parameters.get("factor", max_positions / parameters.get(_ORIGINAL_LENGTH, max_positions))
    match parameters["rope_type"]:
        case "linear":
            frequencies = frequencies / factor
        case "llama3":
            frequencies = _interpolate(frequencies, factor, _llama3_unscaled(parameters, frequencies))
        case "yarn":
            frequencies = _interpolate(frequencies, factor, _yarn_unscaled(parameters, rotary_dim))
            scale = _yarn_scale(parameters, factor)
            max_positions = max(max_positions, int(parameters[_ORIGINAL_LENGTH] * factor))
        case "longrope":
            # Only the original length is served. A longer text would use `long_factor` at every position, and so
            # change the logprobs of its own beginning.
            if len(parameters["short_factor"]) != len(periods):
                raise ValueError(f"the config's short_factor needs {len(periods)} values, one for each rotated pair")
            frequencies = 1 / (np.array(parameters["short_factor"], np.float32) * periods)
            max_positions = parameters[_ORIGINAL_LENGTH]
            scale = parameters.get("attention_factor", math.sqrt(1 + math.log(max(factor, 1), max_positions)))
    return {"rope_frequencies": tuple(frequencies.tolist()), "rope_scale": scale, "max_positions": max_positions}


def proportional_rope_fields(config: Config, layer_type: str) -> dict[str, Any]:
    """`rope_fields`, for a family that also has the type which keeps a whole head's pairs but turns only the first."""
    head_dim = config.head_dim
    given = config.rope_parameters[layer_type]
    if given["rope_type"] != "proportional":
        return rope_fields(config, head_dim, layer_type=layer_type)
    _refuse_unused(given, {"factor"})
    num_turning = int(given.get("partial_rotary_factor", 1.0) * head_dim // 2)
    if not 0 <= num_turning <= head_dim // 2 or head_dim % 2:
        raise ValueError(f"the config's partial_rotary_factor does not suit a {head_dim}-wide head")
    frequencies = 1 / _periods(given["rope_theta"], head_dim) / given.get("factor", 1.0)
    frequencies[num_turning:] = 0
    return {
        "rope_frequencies": tuple(frequencies.tolist()),
        "rope_scale": 1.0,
        "max_positions": config.max_position_embeddings,
    }


def attention_rope(fields: dict[str, Any]) -> dict[str, Any]:
    """The `AttentionShape` fields for these of a `ModelSpec`."""
    return {"frequencies": fields["rope_frequencies"], "rope_scale": fields["rope_scale"]}


def _periods(theta: float, rotary_dim: int) -> Array:
    """Rounded to fp32 exactly where transformers rounds: by position 8,000, the last bit shows in logprobs."""
    exponents = np.arange(0, rotary_dim, 2, dtype=np.float32) / np.float32(rotary_dim or 1)
    return (float(theta) ** exponents.astype(np.float64)).astype(np.float32)


def axial_frequencies(config: Config, head_dim: int) -> tuple[float, ...]:
    """For a vision tower that turns half of each head with a patch's row, and half with its column."""
    parameters = config.get("rope_parameters", {})  # older versions of transformers have no such setting
    for name, value in parameters.items():
        is_plain_type = name in ("rope_type", "type") and value in ("axial", "default")
        if name != "rope_theta" and value is not None and not is_plain_type:
            raise ValueError(f"the vision_config's RoPE setting {name}={value!r} is not supported")
    return tuple((1 / _periods(parameters.get("rope_theta", 10_000), head_dim // 2)).tolist())


def _read_parameters(config: Config, layer_type: str, also_read: tuple[str, ...]) -> dict[str, Any]:
    """The RoPE parameters that are set. One that we would not apply is refused."""
    if config.rope_parameters.get("rope_type", "default") != "default":
        # transformers does this again as it builds a scaled RoPE, so a top-level original length wins.
        config.standardize_rope_params()
    given = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    parameters = {name: value for name, value in given.items() if value is not None}
    rope_type = parameters["rope_type"]
    if rope_type not in _PARAMETERS_BY_TYPE:
        known = ", ".join(_PARAMETERS_BY_TYPE)
        raise ValueError(f"the config's rope_type={rope_type!r} is not supported; these are: {known}")
    _refuse_unused(parameters, _PARAMETERS_BY_TYPE[rope_type] | set(also_read))
    return parameters


def _refuse_unused(parameters: dict[str, Any], used: set[str]) -> None:
    rope_type = parameters["rope_type"]
    for name in sorted(parameters.keys() - _COMMON_PARAMETERS - _FORMULA_PARAMETERS - used):
        if parameters[name] not in (None, _NEUTRAL_VALUES.get(name)):
            raise ValueError(
                f"the config's RoPE setting {name}={parameters[name]!r} is not supported with rope_type={rope_type!r}"
            )


def _interpolate(frequencies: Array, factor: float, unscaled: Array) -> Array:
    """Divides a frequency by `factor` where `unscaled` is 0, keeps it where it is 1, and blends the two between."""
    return frequencies / factor * (1 - unscaled) + frequencies * unscaled


def _llama3_unscaled(parameters: dict[str, Any], frequencies: Array) -> Array:
    rotations = parameters[_ORIGINAL_LENGTH] * frequencies / (2 * math.pi)
    low = parameters["low_freq_factor"]
    high = parameters["high_freq_factor"]
    return np.clip((rotations - low) / (high - low), 0, 1)


def _yarn_unscaled(parameters: dict[str, Any], rotary_dim: int) -> Array:
    def pair_index(rotations: float) -> float:
        """Which pair of dimensions rotates this many times over the original length."""
        period = parameters[_ORIGINAL_LENGTH] / (2 * math.pi * rotations)
        return rotary_dim / 2 * math.log(period, parameters["rope_theta"])

    first = pair_index(parameters.get("beta_fast") or 32)
    last = pair_index(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, rotary_dim - 1)
    pairs = np.arange(rotary_dim // 2, dtype=np.float32)
    ramp = (pairs - first) / ((last - first) or 0.001)
    return 1 - np.clip(ramp, 0, 1)


def _yarn_scale(parameters: dict[str, Any], factor: float) -> float:
    if "attention_factor" in parameters:
        return float(parameters["attention_factor"])
    growth = 0.1 * math.log(max(factor, 1))
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        return float((1 + growth * parameters["mscale"]) / (1 + growth * parameters["mscale_all_dim"]))
    return 1 + growth


def alibi_fields(config: Config, num_heads: int) -> dict[str, Any]:
    """The `ModelSpec` fields for ALiBi.

    Slopes fall geometrically over the largest power of two of heads. Any further heads take the half steps between.
    """
    config.mark_read("rope_parameters")  # transformers fills it in even with ALiBi, and then ignores it
    power_of_two = 2 ** int(math.log2(num_heads))
    whole_steps = range(1, power_of_two + 1)
    half_steps = [step + 0.5 for step in range(num_heads - power_of_two)]
    slopes = tuple(2 ** (-8 * step / power_of_two) for step in [*whole_steps, *half_steps])
    return {"alibi_slopes": slopes, "max_positions": config.max_position_embeddings}
