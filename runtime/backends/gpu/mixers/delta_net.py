"""A model's delta-net layers on a GPU, with their recurrent states."""

from collections.abc import Mapping

import numpy as np

from logitrt.build.model.spec import ModelSpec
from logitrt.plugins.batch import Batch
from logitrt.plugins.cuda.array import DeviceArray, size_in_bytes
from logitrt.plugins.cuda.device import Device
from logitrt.plugins.delta_net.cuda import DeltaNetKernels, max_state_words, pack_states
from logitrt.plugins.delta_net.weights import layer_weights
from logitrt.runtime.backends.base import Limits
from logitrt.runtime.backends.gpu.staging import StagingBuffer


def state_bytes(spec: ModelSpec) -> int:
    """Of one state slot, in all the layers."""
    return size_in_bytes(sum(layer.delta_net.state_size for layer in spec.layers if layer.delta_net), np.float32)


class DeltaNetLayers:
    def __init__(
        self, device: Device, spec: ModelSpec, dtype: str, limits: Limits, weights: Mapping[str, DeviceArray]
    ) -> None:
        self._device = device
        self._shapes = {index: layer.delta_net for index, layer in enumerate(spec.layers) if layer.delta_net}
        self._weights = {index: layer_weights(index, weights.__getitem__) for index in self._shapes}
        self._kernels = {
            shape: DeltaNetKernels(device, shape, dtype, limits.max_num_tokens) for shape in spec.delta_net_shapes
        }
        self.max_upload_words = max_state_words(limits.max_num_tokens)
        self.states: dict[int, DeviceArray] = {}

    def allocate(self, num_slots: int) -> None:
        for index, shape in self._shapes.items():
            self.states[index] = self._device.allocate((num_slots, shape.state_size), np.float32)

    def allocate_placeholders(self) -> None:
        """One slot that all layers of a shape share. That is enough to capture graphs, but not to run them."""
        slots = {shape: self._device.allocate((1, shape.state_size), np.float32) for shape in self._kernels}
        self.states = {index: slots[shape] for index, shape in self._shapes.items()}

    def upload(self, batch: Batch, staging: StagingBuffer) -> None:
        words = pack_states(batch)
        for kernels in self._kernels.values():
            staging.upload(kernels.plan, words)

    def enqueue(self, num_tokens: int, index: int, buffers: Mapping[str, DeviceArray], out: DeviceArray) -> None:
        """`buffers` has the outputs of the stage that started layer `index`."""
        self._kernels[self._shapes[index]](
            num_tokens=num_tokens,
            qkv=buffers["qkv"],
            decay=buffers["decay"],
            states=self.states[index],
            weights=self._weights[index],
            out=out,
        )
