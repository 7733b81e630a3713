"""The model's layers on a GPU: the embedding, then dense stages with attention or a delta net between them."""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np

from logitrt.build.model.spec import ModelSpec
from logitrt.build.model.stages import Stage, body_stages, stored_name
from logitrt.plugins.batch import ID, Batch
from logitrt.plugins.cuda.array import DeviceArray
from logitrt.plugins.cuda.device import Device
from logitrt.plugins.elementwise.cuda import EmbeddingKernel, FeatureKernel
from logitrt.runtime.backends.base import Limits
from logitrt.runtime.backends.gpu.lora.adapters import GpuAdapters
from logitrt.runtime.backends.gpu.mixers.attention import AttentionLayers
from logitrt.runtime.backends.gpu.mixers.delta_net import DeltaNetLayers
from logitrt.runtime.backends.gpu.stages import RunStage, stage_buffers
from logitrt.runtime.backends.gpu.staging import StagingBuffer
from logitrt.runtime.backends.image_features import ImageFeatures
from logitrt.utils.arrays import DTYPES, Array


def widest_tensors(spec: ModelSpec, dtype: str) -> dict[str, tuple[str, int]]:
    """The dtype and the largest width of each tensor that enters or leaves a stage."""
    widest: dict[str, tuple[str, int]] = {}
    for stage in dict.fromkeys(body_stages(spec)):
        for name, tensor in stage.stage_tensors(dtype).items():
            widest[name] = max(tensor, widest.get(name, tensor))
    return widest


def _without_placeholders(batch: Batch) -> Array:
    """A placeholder's embedding is looked up before its feature replaces it, and its id may have no embedding."""
    tokens = batch.tokens.copy()
    for rows in batch.images:
        tokens[rows.token_indices, ID] = 0
    return tokens


class GpuDecoder:
    """Takes a step from its tokens to `buffers["hidden"]`. Call `allocate_pools` before `enqueue`.

    Every launch reads the step from the same device buffers, so a CUDA graph of `enqueue` serves any step of its size.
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
        self._spec = spec
        self._stages = stages
        self._adapters = adapters
        self._weights = {**weights, **adapters.tensors} if adapters else weights
        self._image_features = image_features
        max_tokens = limits.max_num_tokens

        self.attention = AttentionLayers(device, spec, dtype, limits, weights)
        self._delta_nets = DeltaNetLayers(device, spec, dtype, limits, weights) if spec.delta_net_shapes else None
        self.step = self.attention.step
        self._embed = partial(EmbeddingKernel(device, dtype), step=self.step, last_tokens=last_tokens)

        self.buffers = {"step": self.step}  # the expert kernels inside a stage read the step too
        for name, (tensor_dtype, width) in widest_tensors(spec, dtype).items():
            self.buffers[name] = device.allocate((max_tokens, width), DTYPES[tensor_dtype])
        self._body = body_stages(spec)
        self._stage_buffers = self._buffers_by_stage(dtype)
        if spec.vision:
            self._features = device.allocate((max_tokens, spec.vision.feature_size), np.float32)
            self._apply_features = partial(FeatureKernel(device, dtype), step=self.step, features=self._features)

    def _buffers_by_stage(self, dtype: str) -> list[dict[str, DeviceArray]]:
        """A stage that changes the residual stream writes it to a second buffer, which the next stage reads."""
        buffers = dict(self.buffers)
        by_stage = []
        for index, stage in enumerate(self._body):
            by_stage.append(stage_buffers(stage, dtype, buffers))
            writes_residual = index > 0 or self._spec.projected_size
            if writes_residual:
                buffers["residual"], buffers["next_residual"] = buffers["next_residual"], buffers["residual"]
        return by_stage

    @property
    def pools(self) -> list[DeviceArray]:
        """Each layer's K/V cache or recurrent states."""
        states = self._delta_nets.states if self._delta_nets else {}
        return [*self.attention.kv_caches.values(), *states.values()]

    @property
    def max_upload_words(self) -> int:
        return max(self.attention.max_upload_words, self._delta_nets.max_upload_words if self._delta_nets else 0)

    def allocate_pools(self, limits: Limits) -> None:
        self.attention.allocate(limits)
        if self._delta_nets:
            self._delta_nets.allocate(limits.state_slots)

    def allocate_placeholder_pools(self) -> None:
        """They are enough to capture graphs, but not to run them."""
        self.attention.allocate_placeholders()
        if self._delta_nets:
            self._delta_nets.allocate_placeholders()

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
        self.attention.upload(batch, tokens, staging)
        if self._delta_nets:
            self._delta_nets.upload(batch, staging)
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
        self.attention.enqueue_table_edits()
        self._enqueue_embedding(num_tokens)
        for index, stage in enumerate(self._body):
            if stage.this and stage.this.embedding_size:
                self._enqueue_layer_embedding(num_tokens, layer=index - 1)
            buffers = self._stage_buffers[index]
            stages[stage](num_tokens, partial(self._stage_tensor, buffers, index))
            if 1 <= index <= spec.num_deepstack_layers:
                residual = buffers["next_residual"]
                self._apply_features(num_rows=num_tokens, vector=index, residual=residual)
                # The stage has already started the next layer, from the stream as it was. So that is done again.
                stages[self._body[0]](num_tokens, partial(self._stage_tensor, buffers | {"residual": residual}, index))
            if index < spec.num_layers:
                self.enqueue_attention(num_tokens, layer=index)

    def _stage_tensor(self, buffers: Mapping[str, DeviceArray], stage_index: int, name: str) -> DeviceArray:
        if name in buffers:
            return buffers[name]
        return self._weights[stored_name(name, stage_index, self._spec)]

    def _enqueue_embedding(self, num_tokens: int) -> None:
        embed = partial(self._embed, num_rows=num_tokens, scale=self._spec.embedding_scale)
        embedding = self._weights["embedding.weight"]
        position_embedding = self._weights.get("positions.weight")
        if self._spec.projected_size:  # the first stage projects the token embeddings, and adds them to the residual
            embed(embedding=embedding, position_embedding=None, out=self.buffers["embedded"])
            embed(embedding=None, position_embedding=position_embedding, out=self.buffers["residual"])
        else:
            embed(embedding=embedding, position_embedding=position_embedding, out=self.buffers["residual"])
        if self._spec.layer_embedding_size:
            embed(embedding=embedding, position_embedding=None, scale=1.0, out=self.buffers["token_embedding"])
        if self._spec.vision:
            self._apply_features(num_rows=num_tokens, vector=0, residual=self.buffers["residual"])

    def _enqueue_layer_embedding(self, num_tokens: int, layer: int) -> None:
        self._embed(
            num_rows=num_tokens,
            embedding=self._weights["layer_embedding.weight"],
            first_column=sum(earlier.embedding_size for earlier in self._spec.layers[:layer]),
            scale=math.sqrt(self._spec.layer(layer).embedding_size),
            position_embedding=None,
            out=self._stage_buffers[layer + 1]["layer_embedding"],
        )

    def enqueue_attention(self, num_tokens: int, layer: int) -> None:
        """Or the delta net that the layer has in its place."""
        layers = self._delta_nets if self._spec.layer(layer).delta_net else self.attention
        assert layers
        layers.enqueue(num_tokens, layer, self._stage_buffers[layer], out=self._stage_buffers[layer + 1]["attended"])
