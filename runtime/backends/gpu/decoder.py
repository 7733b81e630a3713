"""The model's layers on a GPU: the embedding, then dense stages with attention between them, and their K/V cache."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from logitrt.build.model.spec import ModelSpec
from logitrt.build.model.stages import Stage, body_stages, stored_name
from logitrt.plugins.attention.cuda import AttentionKernels, AttentionScratch, kv_slot_shape, prepare_slot_table_edits
from logitrt.plugins.attention.plan import AttentionPlanner
from logitrt.plugins.batch import ID, Batch, max_step_words, pack_step, token_extras
from logitrt.plugins.cuda.array import DeviceArray, size_in_bytes
from logitrt.plugins.cuda.device import Device
from logitrt.plugins.elementwise.cuda import EmbeddingKernel, FeatureKernel
from logitrt.runtime.backends.base import Limits
from logitrt.runtime.backends.gpu.lora.adapters import GpuAdapters
from logitrt.runtime.backends.gpu.stages import RunStage
from logitrt.runtime.backends.gpu.staging import StagingBuffer
from logitrt.runtime.backends.image_features import ImageFeatures
from logitrt.utils.arrays import DTYPES, Array

MAX_TABLE_EDITS = 2**18  # in one upload


def _without_placeholders(batch: Batch) -> Array:
    """A placeholder's embedding is looked up before its feature replaces it, and its id may have no embedding."""
    tokens = batch.tokens.copy()
    for rows in batch.images:
        tokens[rows.token_indices, ID] = 0
    return tokens


class GpuDecoder:
    """Takes a step from its tokens to `buffers["hidden"]`. Call `allocate_kv_cache` before `enqueue`.

    Every launch reads the step from the same device buffer, so a CUDA graph of `enqueue` serves any step of its size.
    """

    def __init__(
        self,
        device: Device,
        spec: ModelSpec,
        dtype: str,
        limits: Limits,
        *,
        stages: Mapping[Stage, RunStage],
        weights: Mapping[str, DeviceArray],
        last_tokens: DeviceArray,
        image_features: ImageFeatures | None,
        adapters: GpuAdapters | None = None,
    ) -> None:
        """`last_tokens` is where the sampler leaves each request's token for the next step."""
        self._device = device
        self._spec = spec
        self._dtype = DTYPES[dtype]
        self._stages = stages
        self._adapters = adapters
        self._weights = {**weights, **adapters.tensors} if adapters else weights
        self._last_tokens = last_tokens
        self._embed = EmbeddingKernel(device, dtype)
        self._image_features = image_features
        max_tokens = limits.max_num_tokens

        # Layers may differ in their window and RoPE, but all have the same heads. So any layer's shape sizes these.
        any_shape = spec.attention_shapes[0]
        scratch = AttentionScratch.allocate(device, any_shape, dtype, max_tokens)
        self._planner = AttentionPlanner(any_shape, device.multiprocessors, limits.table_size)
        self._slot_shape = kv_slot_shape(any_shape)
        self._attention = {
            shape: AttentionKernels(device, shape, dtype, scratch, bidirectional=spec.bidirectional_images)
            for shape in spec.attention_shapes
        }
        self.kv_caches: list[DeviceArray] = []
        self.kv_bytes_per_token = spec.num_layers * size_in_bytes(self._slot_shape, self._dtype)

        self._has_extras = bool(spec.vision or spec.rope_axes or spec.bidirectional_images)
        plan_words = self._planner.max_words(max_tokens)
        step_words = max_step_words(max_tokens, MAX_TABLE_EDITS, plan_words, with_extras=self._has_extras)
        self.step = device.allocate(step_words, np.int32)
        self._slot_table = device.allocate(limits.table_size, np.int32)
        self._edit_slot_table = prepare_slot_table_edits(device, self.step, self._slot_table)

        self.buffers = {"step": self.step}  # the expert kernels inside a stage read the step too
        self._body = body_stages(spec)
        tensors = {name: each for stage in self._body for name, each in stage.stage_tensors(dtype).items()}
        for name, (tensor_dtype, width) in tensors.items():
            self.buffers[name] = device.allocate((max_tokens, width), DTYPES[tensor_dtype])
        if spec.vision:
            self._features = device.allocate((max_tokens, spec.vision.feature_size), np.float32)
            self._apply_features = partial(FeatureKernel(device, dtype), step=self.step, features=self._features)

    def allocate_kv_cache(self, num_slots: int) -> None:
        shape = (num_slots, *self._slot_shape)
        self.kv_caches = [self._device.allocate(shape, self._dtype) for _ in range(self._spec.num_layers)]

    def allocate_placeholder_kv_cache(self) -> None:
        """One slot that all layers share. That is enough to capture graphs, but not to run them."""
        placeholder = self._device.allocate((1, *self._slot_shape), self._dtype)
        self.kv_caches = [placeholder] * self._spec.num_layers

    def upload(self, batch: Batch, staging: StagingBuffer) -> bool:
        """Plans a step's attention, and copies the step to the device. Returns whether it needs `enqueue_adapted`."""
        adapted = False
        if batch.adapters:
            assert self._adapters, "only an engine with slots is sent adapters"
            adapted = self._adapters.upload(batch, staging)
        tokens = batch.tokens
        if batch.images:
            self._upload_features(batch, staging)
            tokens = _without_placeholders(batch)
        edits = batch.table_edits
        while len(edits) > MAX_TABLE_EDITS:  # many long cache hits at once; the surplus goes first, with no tokens
            staging.upload(self.step, pack_step(tokens[:0], edits[:MAX_TABLE_EDITS]))
            self._edit_slot_table()
            edits = edits[MAX_TABLE_EDITS:]
        plan = self._planner(batch)
        extras = token_extras(batch) if self._has_extras else None
        staging.upload(self.step, pack_step(tokens, edits, plan, extras))
        return adapted

    def _upload_features(self, batch: Batch, staging: StagingBuffer) -> None:
        """They lie end to end, as `token_extras` numbers them. The tower runs here, for the tiles that it must."""
        assert self._image_features, "only a model with a vision tower is sent images"
        start = 0
        for image, _, feature_indices in batch.images:
            staging.upload_rows(self._features[start:], self._image_features.rows(image, feature_indices))
            start += len(feature_indices)

    def enqueue(self, num_tokens: int) -> None:
        """Every layer, on the step that was last uploaded. `num_tokens` is the step's padded size."""
        self._enqueue(self._stages, num_tokens)

    def enqueue_adapted(self, num_tokens: int) -> None:
        """The same, with each row's adapter."""
        assert self._adapters
        self._enqueue(self._adapters.stages, num_tokens)

    def _enqueue(self, stages: Mapping[Stage, RunStage], num_tokens: int) -> None:
        spec = self._spec
        self._edit_slot_table()
        self._enqueue_embedding(num_tokens)
        buffers = dict(self.buffers)
        for index, stage in enumerate(self._body):
            stages[stage](num_tokens, partial(self._stage_tensor, buffers, index))
            # A stage that changes the residual stream writes it to a second buffer, which the next stage reads.
            wrote_residual = index > 0 or spec.projected_size
            if wrote_residual:
                buffers["residual"], buffers["next_residual"] = buffers["next_residual"], buffers["residual"]
            if 1 <= index <= spec.num_deepstack_layers:
                self._apply_features(num_rows=num_tokens, vector=index, residual=buffers["residual"])
                # The stage has already started the next layer, from the stream as it was. So that is done again.
                stages[self._body[0]](num_tokens, partial(self._stage_tensor, buffers, index))
            if index < spec.num_layers:
                self.enqueue_attention(num_tokens, layer=index)

    def _stage_tensor(self, buffers: Mapping[str, DeviceArray], stage_index: int, name: str) -> DeviceArray:
        if name in buffers:
            return buffers[name]
        return self._weights[stored_name(name, stage_index, self._spec)]

    def _enqueue_embedding(self, num_tokens: int) -> None:
        embed = partial(
            self._embed,
            num_rows=num_tokens,
            step=self.step,
            last_tokens=self._last_tokens,
            scale=self._spec.embedding_scale,
        )
        embedding = self._weights["embedding.weight"]
        position_embedding = self._weights.get("positions.weight")
        if self._spec.projected_size:  # the first stage projects the token embeddings, and adds them to the residual
            embed(embedding=embedding, position_embedding=None, out=self.buffers["embedded"])
            embed(embedding=None, position_embedding=position_embedding, out=self.buffers["residual"])
        else:
            embed(embedding=embedding, position_embedding=position_embedding, out=self.buffers["residual"])
        if self._spec.vision:
            self._apply_features(num_rows=num_tokens, vector=0, residual=self.buffers["residual"])

    def enqueue_attention(self, num_tokens: int, layer: int) -> None:
        shape = self._spec.layer(layer).attention
        assert shape
        attend = self._attention[shape]
        attend(
            num_tokens=num_tokens,
            step=self.step,
            qkv=self.buffers["qkv"],
            kv_cache=self.kv_caches[layer],
            slot_table=self._slot_table,
            scale=self._spec.layer(layer).attention_scale,
            norm_weight=self._weights.get(f"layers.{layer}.qk_norm.weight"),
            out=self.buffers["attended"],
        )
