"""Runs steps on a GPU. The decoder and the LM head each replay a CUDA graph that was captured at load."""

from collections.abc import Callable

import numpy as np

from logitrt.build.engine.folder import EngineFolder
from logitrt.build.graphs.tensorrt import DEFAULT_MAX_NUM_TOKENS, LM_HEAD_TILE_ROWS
from logitrt.build.weights.update import Update, full_update
from logitrt.plugins.batch import Batch
from logitrt.plugins.cuda.device import Device
from logitrt.plugins.cuda.offload import Offloader
from logitrt.plugins.sampling.cuda import SamplerState
from logitrt.runtime.backends.base import Limits, LmHeadBatch
from logitrt.runtime.backends.gpu.checks.adapters import AdaptedStageCheck
from logitrt.runtime.backends.gpu.checks.fit import check_fit, pool_sizes
from logitrt.runtime.backends.gpu.checks.lm_head import choose_lm_head
from logitrt.runtime.backends.gpu.checks.stages import StageCheck
from logitrt.runtime.backends.gpu.cuda_graphs import Buckets, CudaGraphRunner
from logitrt.runtime.backends.gpu.decoder import GpuDecoder
from logitrt.runtime.backends.gpu.lm_head import GpuLmHead
from logitrt.runtime.backends.gpu.lora.adapters import GpuAdapters
from logitrt.runtime.backends.gpu.stages import DenseStages
from logitrt.runtime.backends.gpu.staging import StagingBuffer
from logitrt.runtime.backends.gpu.vision.sizes import max_tile_rows
from logitrt.runtime.backends.gpu.vision.tower import GpuVisionTower
from logitrt.runtime.backends.gpu.weights import DeviceWeights
from logitrt.runtime.backends.image_features import ImageFeatures
from logitrt.runtime.config import EngineOptions
from logitrt.runtime.kv_cache.sizing import PoolSizes
from logitrt.utils.arrays import Array

DEFAULT_KV_TOKENS = 2**22  # the host keeps a few words for every slot, so a tiny model must not fill a large GPU
GPU_HEADROOM = 3 * 2**29  # for the user's own tensors, and for what CUDA's libraries allocate as they run


class GpuExecutor:
    depth = 2
    image_features: ImageFeatures | None = None

    def __init__(
        self,
        device: Device,
        engine: EngineFolder,
        options: EngineOptions,
        open_stages: Callable[[str, int], DenseStages],
    ) -> None:
        """`open_stages` takes the dtype and the most tokens in a step. The executor owns `device`."""
        self.device = device
        self._offloader = Offloader(device)
        spec = engine.spec
        dtype = options.dtype or engine.manifest.dtype
        requested = options.requested_limits(engine.manifest, DEFAULT_MAX_NUM_TOKENS, DEFAULT_KV_TOKENS)
        max_tokens = requested.max_num_tokens
        self._buckets = Buckets(max_tokens)
        self.step_sizes = sorted({*self._buckets.sizes, min(LM_HEAD_TILE_ROWS, max_tokens)})

        check_fit(device, spec, dtype, requested)  # before the stages, which can take minutes to compile
        stages = open_stages(dtype, max_tokens)
        self._weights = DeviceWeights(device, spec, dtype)
        weights = self._weights.arrays
        history_width = requested.max_seq_len + 1  # the sampler appends its token even to a sequence that is full
        sampler_state = SamplerState(
            last_tokens=device.allocate(requested.max_batch_size, np.int32),
            histories=device.allocate((requested.max_batch_size, history_width), np.int32),
        )
        self._tower: GpuVisionTower | None = None
        if spec.vision:
            processor_config = engine.image_processor_config() or {}
            self._tower = GpuVisionTower(
                device,
                spec.vision,
                dtype,
                max_rows=max_tile_rows(spec.vision, processor_config, requested.max_seq_len),
                back_end=stages,
                weights=weights,
                use_cuda_graph=options.use_cuda_graph,
            )
            self.image_features = ImageFeatures(self._tower)
        adapters = GpuAdapters(device, spec, dtype, requested, stages) if requested.max_loras else None
        self.decoder = GpuDecoder(
            device,
            spec,
            dtype,
            requested,
            stages=stages.body,
            weights=weights,
            last_tokens=sampler_state.last_tokens,
            image_features=self.image_features,
            adapters=adapters,
        )

        # These checks and the tower's overwrite some weights, so the real ones are loaded after them.
        StageCheck(device, spec, dtype, self.decoder.buffers, weights).run(stages.body, self._buckets.sizes)
        if adapters:
            check = AdaptedStageCheck(device, spec, self.decoder.buffers, weights, adapters.kernels)
            check.run(adapters.stages, self._buckets.sizes)
        self._write_weights(full_update(engine.weights))
        engine.check_weights_unchanged()

        self.lm_head = GpuLmHead(
            device,
            spec,
            dtype,
            weight=weights[spec.lm_head_weight],
            hidden=self.decoder.buffers["hidden"],
            sampler_state=sampler_state,
            use_cuda_graph=options.use_cuda_graph,
        )
        choose_lm_head(device, spec, self.lm_head, stages.lm_head_options)
        self.lm_head.warm_up(max_tokens)

        # Each step in flight has its own staging buffer, which must hold the largest single copy.
        staging_words = max(self.decoder.max_upload_words, history_width) + self.lm_head.capacity
        self._staging_buffers = [StagingBuffer(device, staging_words) for _ in range(self.depth)]

        enqueue_adapted = self.decoder.enqueue_adapted if adapters else None
        self._decoder_graphs = CudaGraphRunner(device, self.decoder.enqueue, options.use_cuda_graph, enqueue_adapted)
        self.limits = self._allocate_pools(options, requested, pool_sizes(spec, dtype))
        self._decoder_graphs.capture(self._buckets.sizes)

    def _allocate_pools(self, options: EngineOptions, requested: Limits, sizes: PoolSizes) -> Limits:
        """Sizes the cache from the memory that everything else leaves. Returns the limits that follow.

        The decoder's graphs take memory too, but they hold the cache's addresses, so they can only come after it.
        They are therefore captured once around a placeholder, just to measure them.
        """
        self.decoder.allocate_placeholder_pools()
        free_bytes = self._decoder_graphs.free_memory_after_capture(self._buckets.sizes)
        limits = options.fit_pools(requested, free_bytes, sizes, GPU_HEADROOM)
        if limits.window_tokens:
            free_bytes -= self.decoder.attention.window_table_bytes
            limits = options.fit_pools(requested, free_bytes, sizes, GPU_HEADROOM)
        self.decoder.allocate_pools(limits)
        return limits

    def forward(self, batch: Batch) -> None:
        self.device.activate()
        self._staging_buffers.reverse()  # the two take turns, and the current step's is first
        staging = self._staging_buffers[0]
        staging.begin_step()
        adapted = self.decoder.upload(batch, staging)
        self._decoder_graphs(self._buckets.fit(len(batch.tokens)), adapted)

    def sample(self, rows: LmHeadBatch) -> Callable[[], Array]:
        staging = self._staging_buffers[0]
        self.lm_head.enqueue(rows, staging)
        return staging.end_step()

    def update_weights(self, update: Update) -> None:
        """Writes them in place, so every plan and captured graph stays valid.

        Asleep, it first brings the weights back to the device, and leaves them there. The cache stays free.
        """
        self.device.activate()
        try:
            self._offloader.restore([self._weights.memory])
        except MemoryError as error:
            raise ValueError(str(error)) from None
        self.device.synchronize_all_streams()  # another library may still be computing an array that it lends us
        try:
            self._write_weights(update)
        except (ValueError, OSError) as error:
            raise RuntimeError(f"new weights could not be read to their end, and the old are gone: {error}") from error

    def _write_weights(self, update: Update) -> None:
        self._weights.write(update)
        if self._tower and self.image_features:
            self._tower.read_tables()
            self.image_features.clear()

    def sleep(self, level: int) -> None:
        self.device.activate()
        dropped_weights = [self._weights.memory] if level == 2 else []
        self._offloader.offload(discard=[*self.decoder.pools, *dropped_weights])

    def wake_up(self) -> None:
        self.device.activate()
        self._offloader.restore()

    def close(self) -> None:
        self._offloader.close()
        self.device.close()
