"""Puts an engine's weights on the device."""

import math

import numpy as np

from logitrt.build.engine_folder import EngineFolder
from logitrt.build.stages import weight_dtype
from logitrt.build.tensor_file import in_pieces
from logitrt.plugins.arrays import STORED_DTYPES, round_up
from logitrt.plugins.device import Device, write
from logitrt.plugins.logprobs import padded_vocab

_ALIGNMENT = 256  # what TensorRT asks of a tensor's address


def upload_weights(device: Device, engine: EngineFolder, dtype: str) -> dict[str, int]:
    """Each weight's address. They share one allocation, since the driver rounds every large one up to 2 MiB."""
    spec = engine.spec
    shapes = spec.weight_shapes | {spec.head_weight: (padded_vocab(spec.vocab_size), spec.embedding_size)}
    offsets, size = {}, 0
    for name, shape in shapes.items():
        offsets[name] = size
        size += round_up(math.prod(shape) * STORED_DTYPES[weight_dtype(name, dtype)].itemsize, _ALIGNMENT)
    base = device.allocate(size)
    for name, offset in offsets.items():
        for piece in in_pieces(engine.weights[name].map()):
            with np.errstate(over="ignore"):  # an overflow shows as an infinite logit, and is reported there
                converted = piece.astype(STORED_DTYPES[weight_dtype(name, dtype)], copy=False)
            write(device, base + offset, converted)
            offset += converted.nbytes
    return {name: base + offset for name, offset in offsets.items()}
