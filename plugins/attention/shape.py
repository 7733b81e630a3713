"""The settings of one attention layer, which the CPU and CUDA versions both follow."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class AttentionShape:
    heads: int  # query heads
    kv_heads: int
    head_dim: int
    frequencies: tuple[float, ...] = ()  # RoPE rotates dimensions i and i + len(frequencies) as a pair
    rope_scale: float = 1.0  # multiplies RoPE's sines and cosines
    window: int = 0  # sliding window: how many keys a query sees, its own included; 0 for all
    cap: float = 0.0  # soft cap: a score x becomes cap * tanh(x / cap); 0 for none
    slopes: tuple[float, ...] = ()  # ALiBi, by head; valid only with the usual softmax scale, 1 / sqrt(head_dim)
    qk_norm: Literal["head", "whole"] | None = None  # an RMS norm of Q and K before RoPE: by head, or over the row
    norm_eps: float = 0.0
    rope_axes: tuple[int, ...] = ()  # for each frequency, its column of `Batch.rope_positions`
    value_norm: bool = False  # an RMS norm of V by head, with no weight
    sinks: bool = False  # each head has a learned score that takes part in its softmax, and has no value
    query_growth: float = 0.0  # a query at position p is multiplied by 1 + this * log(1 + p // query_growth_period)
    query_growth_period: int = 0
    reads_only: bool = False  # `qkv` holds only queries, and the K/V cache is one that an earlier layer has written
    # Latent attention, with one K/V head. `qkv` holds only queries, and the key comes in a tensor of its own. It is
    # RoPE's dimensions and then this many more, which get an RMS norm and are the value too. Only the key is cached.
    latent_dim: int = 0

    def __post_init__(self) -> None:
        if self.query_growth and self.query_growth_period < 1:
            raise ValueError(f"query_growth needs a positive period, not {self.query_growth_period}")
        if not self.latent_dim:
            return
        if self.kv_heads != 1 or not self.frequencies or self.head_dim != 2 * len(self.frequencies) + self.latent_dim:
            raise ValueError("latent attention needs one K/V head, made of RoPE's dimensions and then the latent's")
        for name in ("qk_norm", "value_norm", "reads_only"):
            if getattr(self, name):
                raise ValueError(f"latent attention does not support {name}")

    @property
    def group(self) -> int:
        """How many query heads share one key/value head."""
        return self.heads // self.kv_heads

    @property
    def geometry(self) -> tuple[int, int, int, int]:
        """On a GPU, layers for which this is the same can share a planner, its plans and their scratch memory."""
        return self.heads, self.kv_heads, self.head_dim, self.latent_dim

    @property
    def cached_tensors(self) -> int:
        """K and V, or only K."""
        return 1 if self.latent_dim else 2

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def qkv_size(self) -> int:
        kv_heads = 0 if self.reads_only or self.latent_dim else self.kv_heads
        return (self.heads + 2 * kv_heads) * self.head_dim

    @property
    def attended_size(self) -> int:
        return self.heads * self.value_dim

    @property
    def norm_size(self) -> int:
        """The length of the layer's `qk_norm.weight`: Q's weight and then K's, or the latent's. 0 if it has none."""
        if self.latent_dim or not self.qk_norm:
            return self.latent_dim
        query_heads, key_heads = (1, 1) if self.qk_norm == "head" else (self.heads, self.kv_heads)
        return (query_heads if self.reads_only else query_heads + key_heads) * self.head_dim
