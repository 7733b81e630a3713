"""A model's attention layers on a GPU, with their K/V caches."""

from collections.abc import Hashable, Mapping

import numpy as np

from logitrt.build.model.spec import ModelSpec
from logitrt.plugins.attention.cuda import AttentionKernels, AttentionScratch, kv_slot_shape
from logitrt.plugins.attention.plan import AttentionPlanner
from logitrt.plugins.attention.shape import AttentionShape
from logitrt.plugins.batch import SLOT, Batch, token_extras
from logitrt.plugins.cuda.array import DeviceArray, size_in_bytes
from logitrt.plugins.cuda.device import Device
from logitrt.runtime.backends.base import Limits
from logitrt.runtime.backends.gpu.mixers.slot_table import SlotTable, step_sizes
from logitrt.runtime.backends.gpu.staging import StagingBuffer
from logitrt.utils.arrays import DTYPES, Array


def _cached_shapes(spec: ModelSpec) -> dict[int, AttentionShape]:
    """Of the layers that have a K/V cache of their own, by index."""
    return {index: layer.attention for index, layer in enumerate(spec.layers) if layer.attention and layer.has_kv_cache}


def kv_token_bytes(spec: ModelSpec, dtype: str, *, windowed: bool) -> int:
    """A token's K/V in all the sliding-window layers, or in all the others."""
    shapes = [shape for shape in _cached_shapes(spec).values() if bool(shape.window) == windowed]
    return sum(size_in_bytes(kv_slot_shape(shape), DTYPES[dtype]) for shape in shapes)


class AttentionLayers:
    """Layers with the same geometry share a plan of each step. It serves them in either K/V pool."""

    def __init__(
        self, device: Device, spec: ModelSpec, dtype: str, limits: Limits, weights: Mapping[str, DeviceArray]
    ) -> None:
        self._device = device
        self._spec = spec
        self._dtype = DTYPES[dtype]
        self._weights = weights
        self._max_tokens = limits.max_num_tokens
        has_rope_axes = any(shape.rope_axes for shape in spec.attention_shapes)
        self._has_extras = bool(spec.vision or has_rope_axes or spec.bidirectional_images)

        by_geometry = {shape.geometry: shape for shape in spec.attention_shapes}
        scratch = {
            geometry: AttentionScratch.allocate(device, shape, dtype, self._max_tokens)
            for geometry, shape in by_geometry.items()
        }
        self._planners: dict[Hashable, AttentionPlanner] = {
            geometry: AttentionPlanner(shape, device.multiprocessors, limits.table_size)
            for geometry, shape in by_geometry.items()
        }
        bidirectional = spec.bidirectional_images
        self._kernels = {
            shape: AttentionKernels(device, shape, dtype, scratch[shape.geometry], bidirectional=bidirectional)
            for shape in spec.attention_shapes
        }

        step_words = self._step_words(spec.attention_shapes)
        self._table = SlotTable(device, limits.table_size, step_words)
        self.step = self._table.first_step  # kernels that need only the tokens can read any of the steps
        self._window_table: SlotTable | None = None
        self._window_step_words = self._step_words([shape for shape in spec.attention_shapes if shape.window])
        self.max_upload_words = max([*step_words.values(), *self._window_step_words.values()])
        # What `allocate` takes beside the caches, if the sliding-window layers have a pool of their own.
        self.window_table_bytes = size_in_bytes(limits.table_size + sum(self._window_step_words.values()), np.int32)
        self.kv_caches: dict[int, DeviceArray] = {}

    def _step_words(self, shapes: list[AttentionShape]) -> dict[Hashable, int]:
        geometries: list[Hashable] = [shape.geometry for shape in shapes]
        plan_words = {geometry: self._planners[geometry].max_words(self._max_tokens) for geometry in geometries}
        return step_sizes(self._max_tokens, plan_words, with_extras=self._has_extras)

    def allocate(self, limits: Limits) -> None:
        if limits.window_tokens:
            self._window_table = SlotTable(self._device, limits.table_size, self._window_step_words)
        for index, shape in _cached_shapes(self._spec).items():
            num_slots = limits.window_tokens if shape.window and limits.window_tokens else limits.kv_tokens
            self.kv_caches[index] = self._device.allocate((num_slots, *kv_slot_shape(shape)), self._dtype)

    def allocate_placeholders(self) -> None:
        """One slot that all layers of a geometry share. That is enough to capture graphs, but not to run them."""
        slot_shapes = {index: kv_slot_shape(shape) for index, shape in _cached_shapes(self._spec).items()}
        slots = {shape: self._device.allocate((1, *shape), self._dtype) for shape in set(slot_shapes.values())}
        self.kv_caches = {index: slots[shape] for index, shape in slot_shapes.items()}

    def upload(self, batch: Batch, tokens: Array, staging: StagingBuffer) -> None:
        """`tokens` takes the place of the batch's own."""
        plans = {geometry: planner(batch) for geometry, planner in self._planners.items()}
        extras = token_extras(batch) if self._has_extras else None
        self._table.upload(staging, tokens=tokens, edits=batch.table_edits, plans=plans, extras=extras)
        if self._window_table:
            assert batch.window, "the scheduler gives slots in each pool that the limits have"
            tokens = tokens.copy()
            tokens[:, SLOT] = batch.window.slots
            self._window_table.upload(
                staging, tokens=tokens, edits=batch.window.table_edits, plans=plans, extras=extras
            )

    def enqueue_table_edits(self) -> None:
        self._table.enqueue_edits()
        if self._window_table:
            self._window_table.enqueue_edits()

    def enqueue(self, num_tokens: int, index: int, buffers: Mapping[str, DeviceArray], out: DeviceArray) -> None:
        """`buffers` has the outputs of the stage that started layer `index`."""
        layer = self._spec.layer(index)
        shape = layer.attention
        assert shape
        cached_layer = index if layer.kv_layer is None else layer.kv_layer
        cached_shape = self._spec.layer(cached_layer).attention
        assert cached_shape
        table = self._window_table if cached_shape.window and self._window_table else self._table
        self._kernels[shape](
            num_tokens=num_tokens,
            step=table.steps[shape.geometry],
            qkv=buffers["qkv"],
            latent=buffers["latent"] if shape.latent_dim else None,
            kv_cache=self.kv_caches[cached_layer],
            slot_table=table.cells,
            scale=layer.attention_scale,
            norm_weight=self._weights.get(f"layers.{index}.qk_norm.weight"),
            sinks=self._weights.get(f"layers.{index}.sinks.weight"),
            out=out,
        )
