"""How an engine is to run, and the limits that follow for a model."""

from dataclasses import dataclass

from logitrt.build.engine.manifest import Manifest
from logitrt.build.model.spec import ModelSpec
from logitrt.runtime.backends.base import Limits
from logitrt.runtime.kv_cache.sizing import PoolSizes, divide_budget
from logitrt.runtime.kv_cache.states import MIN_STATE_SLOTS

DEFAULT_MAX_BATCH_SIZE = 256
DEFAULT_MEMORY_FRACTION = 0.9
DEFAULT_MAX_LORAS = 8
DEFAULT_MAX_LORA_RANK = 64
_MAX_TABLE_SIZE = 2**31  # cells of the slot table are numbered in int32


def _patch_cost(spec: ModelSpec) -> float:
    """By the multiplications in each one's GEMMs."""
    tower = spec.vision
    if tower is None:
        return 0.0
    tower_mlp_width = (3 if tower.gated_mlp else 2) * tower.mlp_size
    patch_products = tower.num_layers * tower.hidden_size * (4 * tower.hidden_size + tower_mlp_width)
    return patch_products / (spec.num_layers * spec.layer_multiplications)


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """None leaves a choice to the engine folder and the back end."""

    backend: str = "auto"
    dtype: str | None = None
    max_batch_size: int | None = None
    max_num_tokens: int | None = None
    max_seq_len: int | None = None
    kv_tokens: int | None = None
    memory_fraction: float = DEFAULT_MEMORY_FRACTION  # of the free memory, the most that the K/V pool may take
    reuse: bool = True  # whether sequences share cached prefixes
    use_cuda_graph: bool = True
    deterministic: bool = False
    max_loras: int = 0  # 0 unless `enable_lora`
    max_lora_rank: int = 0
    seed: int | None = None  # for the requests that have none
    is_served: bool = False  # a stranger's request may come at any moment

    def requested_limits(self, manifest: Manifest, default_num_tokens: int, default_kv_tokens: int) -> Limits:
        """The limits that the options ask for. `fit_pools` then fits them to the memory."""
        positions = manifest.spec.max_positions
        if self.max_seq_len is not None and self.max_seq_len > positions:
            raise ValueError(f"max_seq_len is {self.max_seq_len:,}, but this model holds {positions:,} positions")
        max_seq_len = self.max_seq_len or positions
        max_num_tokens = self.max_num_tokens or manifest.max_num_tokens or default_num_tokens
        limits = Limits(
            max_batch_size=min(self.max_batch_size or DEFAULT_MAX_BATCH_SIZE, max_num_tokens),
            max_num_tokens=max_num_tokens,
            max_seq_len=max_seq_len,
            kv_tokens=self.kv_tokens or max(default_kv_tokens, max_seq_len),
            bidirectional_images=manifest.spec.bidirectional_images,
            patch_cost=_patch_cost(manifest.spec),
            max_loras=self.max_loras,
            max_lora_rank=self.max_lora_rank,
            window=max((shape.window for shape in manifest.spec.attention_shapes), default=0),
        )
        if limits.table_size >= _MAX_TABLE_SIZE:
            room = _MAX_TABLE_SIZE - limits.step_cells
            raise ValueError(f"max_batch_size times max_seq_len must be under {room:,}; lower one of them")
        return limits

    def fit_pools(self, requested: Limits, free_bytes: int, sizes: PoolSizes, headroom: int = 0) -> Limits:
        """The limits with the `kv_tokens`, `window_tokens` and `state_slots` that the memory affords.

        Unless the user raised `memory_fraction`, `headroom` bytes stay free, or half of `free_bytes` if that is less.
        """
        budget = int(free_bytes * self.memory_fraction)
        if self.memory_fraction <= DEFAULT_MEMORY_FRACTION:
            kept_free = min(headroom, free_bytes // 2)
            budget = min(budget, free_bytes - kept_free)
        if budget < sizes.whole_token_bytes + MIN_STATE_SLOTS * sizes.state_bytes:
            amounts = f"{free_bytes / 2**20:,.0f} MiB are free after loading the weights"
            if sizes.state_bytes:
                amounts += f", and recurrent states need {MIN_STATE_SLOTS * sizes.state_bytes / 2**20:,.1f} MiB"
            raise MemoryError(
                f"no memory is left for the K/V pool ({amounts}); free some, or raise free_gpu_memory_fraction"
            )
        return divide_budget(requested, budget, sizes)
