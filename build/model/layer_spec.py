"""One layer of a decoder. These classes are stored in `manifest.json`, so their fields keep their names."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from logitrt.plugins.attention.shape import AttentionShape
from logitrt.plugins.delta_net.shape import DeltaNetShape
from logitrt.plugins.gemm.formats import FLOAT, LinearFormat


@dataclass(frozen=True, kw_only=True)
class RouterSpec:
    """How a token's experts are chosen from the router's logits, and weighted."""

    experts_per_token: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    logit_scale: float = 1.0
    logit_bias: bool = False  # "router.bias"
    selection_bias: bool = False  # "selection_bias.weight" is added to the scores to choose, but not to weight
    num_groups: int = 1  # adjacent experts form a group, whose score is the sum of its best two
    groups_per_token: int = 1  # only the experts of the best groups may be chosen
    normalise: bool = False  # the routing weights of a token's experts are scaled to sum to 1
    scale: float = 1.0  # then multiplies them
    expert_scales: bool = False  # so does each expert's entry of "expert_scales.weight"


@dataclass(frozen=True)
class MlpSpec:
    """A plain MLP, or routed experts that are each an MLP of `size`."""

    up: str  # the names of its two linears
    down: str
    size: int
    num_experts: int = 0
    router: RouterSpec | None = None
    bias: bool = False


@dataclass(frozen=True, kw_only=True)
class LatentSpec:
    """The projections around latent attention.

    The checkpoint's matrix that expands a latent into keys and values is applied to the queries and to attention's
    output instead ("q_absorb" and "v_absorb"). That is the same product, and lets attention run on the latent itself.
    """

    query_rank: int  # 0 if the queries are projected in one step
    query_dim: int  # of a head before "q_absorb", RoPE's dimensions included
    value_dim: int  # of a head after "v_absorb"


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """All that may differ from one layer to the next. A layer has `attention` or `delta_net`."""

    attention: AttentionShape | None = None
    attention_scale: float = 1.0  # what the attention scores are multiplied by
    kv_layer: int | None = None  # with `attention.reads_only`, the layer whose K/V it reads
    latent: LatentSpec | None = None  # with `attention.latent_dim`
    delta_net: DeltaNetShape | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    output_gate: Literal["sigmoid", "silu"] | None = None  # a linear of the layer's input gates attention's output
    mlp: MlpSpec
    shared_mlp: MlpSpec | None = None  # every token goes through it, beside its routed experts
    shared_gate: bool = False  # the sigmoid of a linear with one output multiplies the shared MLP's result
    separate_norms: bool = False  # the router, the experts and the shared MLP each have norms of their own
    embedding_size: int = 0  # the width of the token embedding that this layer has to itself
    scales_residual: bool = False  # a learned number multiplies the layer's result
    formats: tuple[tuple[str, LinearFormat], ...] = ()  # of the linears that are not in floats, by name

    def __post_init__(self) -> None:
        if (self.attention is None) == (self.delta_net is None):
            raise ValueError("a layer must have attention or a delta net, and not both")

    @property
    def mixer(self) -> AttentionShape | DeltaNetShape:
        """What lies between the layer's two dense stages."""
        mixer = self.attention or self.delta_net
        assert mixer
        return mixer

    @property
    def has_kv_cache(self) -> bool:
        return self.attention is not None and not self.attention.reads_only

    @property
    def mlps(self) -> list[MlpSpec]:
        return [self.mlp, self.shared_mlp] if self.shared_mlp else [self.mlp]

    def with_attention(self, **changes: Any) -> "LayerSpec":
        assert self.attention
        return replace(self, attention=replace(self.attention, **changes))

    def linear_format(self, module: str) -> LinearFormat:
        return dict(self.formats).get(module, FLOAT)
