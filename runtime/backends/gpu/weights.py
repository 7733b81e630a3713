"""An engine's weights on the device."""

import math
from typing import Any

import numpy as np

from logitrt.build.model.spec import ModelSpec
from logitrt.build.model.stages import weight_dtype
from logitrt.build.model.vision_spec import VISION_PREFIX
from logitrt.build.weights.dlpack import BorrowedTensor
from logitrt.build.weights.tensors import Piece, in_batches, read_pieces
from logitrt.build.weights.update import Update
from logitrt.plugins.cuda.array import DeviceArray, size_in_bytes
from logitrt.plugins.cuda.device import Device, write
from logitrt.plugins.elementwise.cuda import convert
from logitrt.plugins.logprobs.cuda import padded_vocab
from logitrt.utils.arrays import STORED_DTYPES, Array, round_up

_ALIGNMENT = 256  # what TensorRT asks of a tensor's address


def _device_layout(spec: ModelSpec, dtype: str) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
    """The shape and the dtype of each weight."""
    shapes = spec.weight_shapes | {spec.lm_head_weight: (padded_vocab(spec.vocab_size), spec.embedding_size)}
    dtypes = {name: STORED_DTYPES[weight_dtype(name, dtype)] for name in shapes}
    if spec.vision:  # the host reads these back, and adds them to the residual stream
        dtypes |= {VISION_PREFIX + name: STORED_DTYPES["float32"] for name in spec.vision.table_shapes}
    return {name: (shape, dtypes[name]) for name, shape in shapes.items()}


def device_weight_bytes(spec: ModelSpec, dtype: str) -> int:
    return sum(round_up(size_in_bytes(*layout), _ALIGNMENT) for layout in _device_layout(spec, dtype).values())


class DeviceWeights:
    """They are zeros until `write`. They share one allocation, because the driver rounds each large one up to 2 MiB."""

    def __init__(self, device: Device, spec: ModelSpec, dtype: str) -> None:
        self._device = device
        self.memory = device.allocate(device_weight_bytes(spec, dtype), np.uint8)
        self.arrays: dict[str, DeviceArray] = {}
        offset = 0
        for name, layout in _device_layout(spec, dtype).items():
            self.arrays[name] = self.memory[offset:].view(*layout)
            offset += round_up(self.arrays[name].nbytes, _ALIGNMENT)

    def write(self, update: Update) -> None:
        for name, pieces in update.items():
            weight = self.arrays[name]
            host_pieces = []
            for piece in pieces:
                if isinstance(piece.source, BorrowedTensor) and piece.source.is_packed_on_our_gpu:
                    self._copy_on_device(weight[piece.at :], piece, piece.source)
                else:
                    host_pieces.append(piece)
            for piece, rows in read_pieces(host_pieces):
                self._upload(weight[piece.at :], rows)
        self._device.synchronize()

    def _upload(self, target: DeviceArray, rows: Array) -> None:
        start = 0
        for batch in in_batches(rows):
            with np.errstate(over="ignore"):  # an overflow shows as an infinite logit, and is reported there
                converted = batch.astype(target.dtype, copy=False)
            write(self._device, target[start:], converted)
            start += len(batch)

    def _copy_on_device(self, target: DeviceArray, piece: Piece, source: BorrowedTensor) -> None:
        width = math.prod(target.shape[1:])
        if piece.transposed:
            row_stride = 1
            column_stride = source.shape[-1]
        else:
            row_stride = width
            column_stride = 1
        elements = DeviceArray(source.address, (math.prod(source.shape),), source.dtype)
        convert(
            self._device,
            source=elements[piece.rows.start * row_stride :],
            row_stride=row_stride * piece.rows.step,
            column_stride=column_stride,
            plus_one=piece.plus_one,
            out=target.view((len(piece.rows), width)),
        )
