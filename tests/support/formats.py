"""Writes FP8, MXFP4 and compressed-tensors checkpoints, beside a plain twin for transformers to run.

A packer takes a matrix, and gives the tensors that stand for it, by the ends of their names, and the matrix they mean.
"""

import re
import shutil
from functools import partial

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from support.checkpoints import CONFIGS, edit_json, save_checkpoint
from support.four_bit import TWIN, words
from support.new_families import NEW_CONFIGS

E4M3 = ml_dtypes.float8_e4m3fn
BF16 = ml_dtypes.bfloat16
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def pack_fp8(weight, block, scale_name=".weight_scale_inv", scale_dtype=np.float32, scale_shape=None, extra=None):
    """A size of None in `block` is the whole matrix's. The scales differ widely, so that a misplaced one shows."""
    *experts, outputs, inputs = weight.shape
    block_of_output = np.arange(outputs) // (block[0] or outputs)
    block_of_input = np.arange(inputs) // (block[1] or inputs)
    grid = (*experts, block_of_output[-1] + 1, block_of_input[-1] + 1)
    rng = np.random.default_rng(weight.view(np.uint32).flat[0])
    scales = (np.abs(weight).max() / 448 * rng.uniform(1.01, 4, grid)).astype(np.float32)
    if scale_dtype == ml_dtypes.float8_e8m0fnu:
        scales = 2 ** np.ceil(np.log2(scales))
    scales = scales.astype(scale_dtype)
    by_weight = scales.astype(np.float32)[..., block_of_output, :][..., block_of_input]
    values = (weight / by_weight).astype(E4M3)
    if scale_shape is not None:
        scales = scales.reshape(scale_shape)
    tensors = {"": values, "_scale_inv": scales} if experts else {".weight": values, scale_name: scales}
    return tensors | (extra or {}), values.astype(np.float32) * by_weight


def pack_int4(weight, group_size=None, symmetric=True, reordered=False):
    outputs, inputs = weight.shape
    group_of = np.arange(inputs) // (group_size or inputs)
    if reordered:
        group_of = np.random.default_rng(inputs).permutation(group_of)
    rng = np.random.default_rng(weight.view(np.uint32).flat[0])
    scales = rng.uniform(0.05, 0.1, (outputs, group_of.max() + 1)).astype(BF16)
    zeros = np.zeros(scales.shape, int) if symmetric else rng.integers(-3, 4, scales.shape)
    by_weight = scales.astype(np.float32)[:, group_of]
    levels = np.clip(np.round(weight / by_weight) + zeros[:, group_of], -8, 7)
    tensors = {".weight_packed": words(levels + 8), ".weight_scale": scales, ".weight_shape": np.array(weight.shape)}
    if not symmetric:
        tensors[".weight_zero_point"] = words(np.pad(zeros.T + 8, [(0, 0), (0, -outputs % 8)])).T
    if reordered:
        tensors[".weight_g_idx"] = group_of.astype(np.int32)
    return tensors, ((levels - zeros[:, group_of]) * by_weight).astype(np.float32)


def pack_mxfp4(stack):
    """gpt-oss's float stacks are [experts, inputs, outputs], and its packed ones have a row for each output."""
    experts, inputs, outputs = stack.shape
    groups = stack.swapaxes(1, 2).reshape(experts, outputs, -1, 32)
    powers = np.ceil(np.log2(np.abs(groups).max(axis=-1, keepdims=True) / 6))
    codes = np.abs((groups / 2**powers)[..., None] - E2M1).argmin(axis=-1)
    tensors = {
        "_blocks": (codes[..., ::2] + 16 * codes[..., 1::2]).astype(np.uint8),
        "_scales": (powers[..., 0] + 127).astype(np.uint8),
    }
    return tensors, (E2M1[codes] * 2**powers).reshape(experts, outputs, inputs).swapaxes(1, 2)


def save_tensors(tensors, folder):
    contiguous = {name: np.array(tensor, order="C") for name, tensor in tensors.items()}
    save_file(contiguous, folder / "model.safetensors", {"format": "pt"})


def load_tensors(folder):
    """As torch's tensors, since safetensors gives NumPy no FP8."""
    from safetensors.torch import load_file

    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def save_quantised(folder, config, settings, packers, seed=0, **saving):
    """A matrix goes to the first of `packers` whose pattern is in its name. With none, or None, it stays in floats."""
    save_checkpoint(folder, config, tokenizer=None, seed=seed, **saving)
    plain = load_file(folder / "model.safetensors")
    packed = {}
    for name, weight in plain.items():
        module = name.removesuffix(".weight")
        pack = next((pack for pattern, pack in packers.items() if re.search(pattern, module)), None)
        if pack is None or weight.ndim < 2 or name.endswith("bias"):
            packed[name] = weight
            continue
        tensors, plain[name] = pack(weight)
        packed |= {module + ending: tensor for ending, tensor in tensors.items()}
    (folder / TWIN).mkdir()
    shutil.copy(folder / "config.json", folder / TWIN)
    edit_json(folder / "config.json", quantization_config=settings)
    save_tensors(packed, folder)
    save_tensors(plain, folder / TWIN)
    return folder


def weights(**settings):
    """With the settings that llm-compressor writes though they are off."""
    off = {"actorder": None, "block_structure": None, "group_size": None, "dynamic": False, "observer_kwargs": {}}
    return off | {"observer": "minmax", "symmetric": True} | settings


def fp8_group(**settings):
    activations = weights(type="float", num_bits=8, strategy="token", dynamic=True)
    group = {"weights": weights(type="float", num_bits=8, **settings), "input_activations": activations}
    return group | {"targets": ["Linear"], "output_activations": None, "format": "float-quantized"}


def int4_group(**settings):
    group = {"weights": weights(type="int", num_bits=4, **settings), "input_activations": None}
    return group | {"targets": ["Linear"], "output_activations": None, "format": "pack-quantized"}


def compressed(*groups, **settings):
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "format": groups[0]["format"] if len(groups) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "kv_cache_scheme": None,
        "global_compression_ratio": None,
        "sparsity_config": {},
        "transform_config": {},
        "version": "0.12.2",
    } | settings


def fp8(**settings):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"} | settings


LINEARS = r"_proj(_[a-z]+)*$|\.w\d$"
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
_SIZES = {"hidden_size": 64, "intermediate_size": 160}  # which is a block of 128 and a short one
_LLAMA = CONFIGS["llama"] | _SIZES | {"num_hidden_layers": 2}
_EXPERTS = _SIZES | {"moe_intermediate_size": 64}
_QWEN_MOE = CONFIGS["qwen3-moe-dense-layers"] | _EXPERTS
_HYBRID = _EXPERTS | {"shared_expert_intermediate_size": 96}
_ONE = np.ones((), BF16)
_small_blocks = partial(pack_fp8, block=(32, 32))
_compressed_fp8 = partial(pack_fp8, scale_name=".weight_scale", scale_dtype=BF16)

# A model's config, its quantization_config and its packers, and perhaps how transformers is to save it.
QUANTISED = {
    "fp8-blocks": (_LLAMA, fp8(weight_block_size=[128, 128]), {LINEARS: partial(pack_fp8, block=(128, 128))}),
    "fp8-tensor": (  # as Ministral 3 is published
        NEW_CONFIGS["ministral3"] | _SIZES,
        fp8(weight_block_size=None, activation_scheme="static", dequantize=False),
        {LINEARS: partial(pack_fp8, block=(None, None), scale_shape=(), extra={".activation_scale": _ONE})},
    ),
    "fp8-autofp8": (
        CONFIGS["neox"] | _SIZES,  # whose Q, K and V are interleaved
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": [], "kv_cache_scheme": "static"},
        {"dense|query|embed_out": partial(_compressed_fp8, block=(None, None), extra={".input_scale": _ONE})},
    ),
    "fp8-experts": (_QWEN_MOE, fp8(weight_block_size=[32, 32]), {rf"{LINEARS}|\.gate$": _small_blocks}),
    "fp8-stacked-experts": (
        _QWEN_MOE,
        fp8(weight_block_size=[32, 32], scale_fmt="ue8m0"),
        {LINEARS: partial(_small_blocks, scale_dtype=ml_dtypes.float8_e8m0fnu)},
        {"save_original_format": False},
    ),
    "fp8-hybrid": (
        NEW_CONFIGS["qwen3.5-moe"] | _HYBRID,
        fp8(weight_block_size=[32, 32], weight_per_tensor=False, act_per_tensor=False),
        {"in_proj_[ab]$": None, LINEARS: _small_blocks},
    ),
    "fp8-latent": (
        NEW_CONFIGS["deepseek-v3"] | _EXPERTS | {"q_lora_rank": 64},
        fp8(weight_block_size=[32, 32]),
        {LINEARS: _small_blocks},
    ),
    "compressed-fp8-channel": (
        NEW_CONFIGS["gemma4-shared-kv"] | _SIZES | {"hidden_size_per_layer_input": 32},
        compressed(fp8_group(strategy="channel"), kv_cache_scheme=weights(type="float", strategy="tensor")),
        {f"{LINEARS}|per_layer_(input_gate|projection|model_projection)$": partial(_compressed_fp8, block=(1, None))},
    ),
    "compressed-int4": (
        _LLAMA | {"intermediate_size": 192},
        compressed(int4_group(strategy="group", group_size=64, actorder="weight")),
        {LINEARS: partial(pack_int4, group_size=64)},
    ),
    "compressed-int4-reordered": (
        _QWEN_MOE,
        compressed(int4_group(strategy="group", group_size=32, symmetric=False, actorder="group")),
        {LINEARS: partial(pack_int4, group_size=32, symmetric=False, reordered=True)},
    ),
    "compressed-int4-hybrid": (
        NEW_CONFIGS["qwen3-next"] | _HYBRID,
        compressed(int4_group(strategy="channel", symmetric=False)),
        {LINEARS: partial(pack_int4, symmetric=False)},
    ),
    "compressed-mixed": (
        _QWEN_MOE | {"decoder_sparse_step": 1},
        compressed(
            fp8_group(strategy="block", block_structure=[32, 32]),
            fp8_group(strategy="tensor"),
            int4_group(strategy="group", group_size=32),
        ),
        {
            r"layers\.0\.self_attn|layers\.1.*v_proj|layers\.2.*down_proj": None,
            "o_proj": partial(_compressed_fp8, block=(None, None), scale_shape=(1,)),
            "self_attn|down_proj": partial(_compressed_fp8, block=(32, 32)),
            LINEARS: partial(pack_int4, group_size=32),
        },
    ),
    "mxfp4": (NEW_CONFIGS["gpt-oss"], MXFP4, {r"experts\.": pack_mxfp4}),
}


def save_named(folder, name, seed=0):
    config, settings, packers, *saving = QUANTISED[name]
    return save_quantised(folder, config, settings, packers, seed, **(saving[0] if saving else {}))
