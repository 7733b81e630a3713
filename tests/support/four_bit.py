"""Writes AWQ and GPTQ checkpoints as the formats describe them, beside a plain twin for transformers to run."""

import json
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

TWIN = "dequantised"


def _words(values, places=range(8)):
    """Eight neighbours of the last axis to an int32, whose nibble i holds neighbour places[i]."""
    return sum(values[..., place::8].astype(np.uint32) << 4 * i for i, place in enumerate(places)).view(np.int32)


def pack(weight, settings):
    """The tensors that stand for `weight` [outputs, inputs], and the matrix that they mean."""
    matrix, size = weight.T, settings["group_size"] if settings["group_size"] > 0 else weight.shape[1]
    group_of = np.arange(len(matrix)) // size
    if settings.get("desc_act"):
        group_of = np.random.default_rng(len(matrix)).permutation(group_of)
    members = np.stack([matrix[group_of == group] for group in range(len(matrix) // size)])
    scales = (np.ptp(members, axis=1) / 15).astype(np.float16)
    zeros = np.clip(np.round(-members.min(axis=1) / scales), 1, 15)
    levels = np.clip(np.round(matrix / scales[group_of]) + zeros[group_of], 0, 15)
    meant = (levels - zeros[group_of]) * scales[group_of].astype(np.float32)
    zeros = np.pad(zeros, [(0, 0), (0, -len(weight) % 8)], constant_values=1)
    if settings["quant_method"] == "awq":
        interleaved = (0, 2, 4, 6, 1, 3, 5, 7)
        tensors = {"qweight": _words(levels, interleaved), "qzeros": _words(zeros, interleaved)}
    else:
        stored_zeros = zeros if settings.get("checkpoint_format") == "gptq_v2" else zeros - 1
        tensors = {"qweight": _words(levels.T).T, "qzeros": _words(stored_zeros), "g_idx": group_of.astype(np.int32)}
    return tensors | {"scales": scales}, meant.T


def quantise(folder, settings):
    plain, packed = load_file(folder / "model.safetensors"), {}
    for name, weight in plain.items():
        is_head = name.startswith(("lm_head", "embed_out"))
        if weight.ndim == 2 and (settings.get("lm_head") if is_head else ".layers." in name):
            tensors, plain[name] = pack(weight.astype(np.float32), settings)
            packed |= {name.removesuffix("weight") + kind: tensor for kind, tensor in tensors.items()}
        else:
            packed[name] = weight
    (folder / TWIN).mkdir()
    shutil.copy(config := folder / "config.json", folder / TWIN)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))
    for place, tensors in ((folder, packed), (folder / TWIN, plain)):
        contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        save_file(contiguous, place / "model.safetensors", {"format": "pt"})
