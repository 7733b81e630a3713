"""What the layers keep between steps: K/V, recurrent states, and the slot tables."""

import mmap
from collections.abc import Iterable

import numpy as np

from logitrt.build.model.layer_spec import LayerSpec
from logitrt.build.model.spec import ModelSpec
from logitrt.plugins.attention.cpu_plan import new_pool, slot_bytes
from logitrt.plugins.attention.shape import AttentionShape
from logitrt.plugins.batch import Batch
from logitrt.runtime.backends.base import Limits
from logitrt.runtime.kv_cache.sizing import PoolSizes
from logitrt.utils.arrays import Array

_FLOAT_BYTES = np.float32().itemsize


def pool_sizes(spec: ModelSpec) -> PoolSizes:
    shapes = [layer.attention for layer in spec.layers if layer.attention and layer.has_kv_cache]
    return PoolSizes(
        token_bytes=sum(slot_bytes(shape) for shape in shapes if not shape.window),
        window_token_bytes=sum(slot_bytes(shape) for shape in shapes if shape.window),
        state_bytes=sum(layer.delta_net.state_size * _FLOAT_BYTES for layer in spec.layers if layer.delta_net),
    )


class Pools:
    """They start empty, and take memory only where they are written."""

    def __init__(self, layers: Iterable[LayerSpec], limits: Limits) -> None:
        self._limits = limits
        self.by_layer: list[Array] = []  # a layer that reads another's K/V has that layer's array
        try:
            for layer in layers:
                self.by_layer.append(self._pool_for(layer))
        except OSError as error:
            raise MemoryError(f"no memory is left for the K/V pool of {limits.kv_tokens:,} tokens: {error}") from None
        self._table = np.zeros(limits.table_size, np.int32)
        self._window_table = np.zeros(limits.table_size, np.int32) if limits.window_tokens else self._table

    def _pool_for(self, layer: LayerSpec) -> Array:
        limits = self._limits
        if layer.kv_layer is not None:
            return self.by_layer[layer.kv_layer]
        if isinstance(shape := layer.mixer, AttentionShape):
            return new_pool(shape, limits.window_tokens if shape.window and limits.window_tokens else limits.kv_tokens)
        zeros = mmap.mmap(-1, limits.state_slots * shape.state_size * _FLOAT_BYTES, access=mmap.ACCESS_COPY)
        return np.frombuffer(zeros, np.float32).reshape(limits.state_slots, shape.state_size)

    def table(self, shape: AttentionShape) -> Array:
        return self._window_table if shape.window else self._table

    def edit_tables(self, batch: Batch) -> None:
        self._table[batch.table_edits[:, 0]] = batch.table_edits[:, 1]
        if batch.window:
            self._window_table[batch.window.table_edits[:, 0]] = batch.window.table_edits[:, 1]
