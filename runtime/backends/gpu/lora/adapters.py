"""The adapters' slots, and the stages that a step runs if any of its sequences has an adapter."""

from weakref import WeakKeyDictionary

import numpy as np

from logitrt.build.model.spec import ModelSpec
from logitrt.plugins.batch import Batch
from logitrt.plugins.cuda.device import Device
from logitrt.plugins.lora.adapter import Adapter
from logitrt.plugins.lora.cuda import LoraKernels
from logitrt.plugins.lora.layout import SlotLayout, plan_tiles
from logitrt.runtime.backends.base import Limits
from logitrt.runtime.backends.gpu.lora.linears import PARTS, adaptable_linears
from logitrt.runtime.backends.gpu.stages import DenseStages
from logitrt.runtime.backends.gpu.staging import StagingBuffer
from logitrt.utils.arrays import Array


class GpuAdapters:
    def __init__(self, device: Device, spec: ModelSpec, dtype: str, limits: Limits, back_end: DenseStages) -> None:
        layout = SlotLayout(adaptable_linears(spec), limits.max_lora_rank, dtype)
        self.kernels = LoraKernels(device, layout, num_slots=limits.max_loras, max_rows=limits.max_num_tokens)
        self.stages = back_end.open_adapted_body(self.kernels)
        # The stages look these up as they do weights.
        self.tensors = {f"{linear}.{PARTS}": self.kernels.parts_of(linear) for linear in layout.linears}
        # Packing takes as long as dozens of decode steps, and adapters that outnumber the slots are loaded many times.
        self._packed: WeakKeyDictionary[Adapter, tuple[Array, Array]] = WeakKeyDictionary()

    def upload(self, batch: Batch, staging: StagingBuffer) -> bool:
        """Fills slots, and sorts the step's rows. Returns whether any row has an adapter.

        The copies are on the steps' own stream, so a step in flight still sees a slot's old contents.
        """
        assert batch.adapters
        kernels = self.kernels
        for slot, adapter in batch.adapters.loads:
            if adapter not in self._packed:
                self._packed[adapter] = kernels.layout.pack(adapter)
            table, matrices = self._packed[adapter]
            staging.upload_rows(kernels.tables[slot], table)
            staging.upload_rows(kernels.matrices[slot], matrices)
        plan = plan_tiles(np.repeat(batch.adapters.slots, batch.counts))
        staging.upload_rows(kernels.plan, plan)
        num_tiles = plan[0]
        return bool(num_tiles)
