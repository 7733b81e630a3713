"""What a decoder does, whatever its family."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

from logitrt.plugins.attention import AttentionShape

Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu"]
Norm = Literal["rms", "layer"]


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Stored in every manifest: a new field needs a default that leaves older engines as they were."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    norm: Norm
    norm_eps: float
    activation: Activation
    attention_scale: float
    gated_mlp: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    parallel_residual: bool = False  # the MLP reads the layer's input, not the attention's output
    learned_positions: bool = False
    rope_frequencies: tuple[float, ...] = ()  # after any scaling
    rope_scale: float = 1.0
    scale_by_depth: bool = False  # layer i divides its attention scores by i + 1
    tied_head: bool = False

    def __post_init__(self) -> None:
        sizes = "vocab_size hidden_size mlp_size num_layers num_heads num_kv_heads head_dim max_positions"
        for name in sizes.split():
            if not isinstance(size := getattr(self, name), int) or size < 1:
                raise ValueError(f"the model's {name} must be a positive integer, not {size!r}")
        if self.num_heads % self.num_kv_heads:
            raise ValueError(f"{self.num_heads} attention heads cannot share {self.num_kv_heads} key/value heads")
        if self.activation not in get_args(Activation) or self.norm not in get_args(Norm):
            raise ValueError(f"unknown activation or norm: {self.activation!r}, {self.norm!r}")

    @property
    def attention(self) -> AttentionShape:
        return AttentionShape(self.num_heads, self.num_kv_heads, self.head_dim, self.rope_frequencies, self.rope_scale)

    @property
    def attended_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def qkv_size(self) -> int:
        return (self.num_heads + 2 * self.num_kv_heads) * self.head_dim

    @property
    def head_weight(self) -> str:
        return "embedding.weight" if self.tied_head else "head.weight"

    def scale_in(self, layer: int) -> float:
        return self.attention_scale / (layer + 1 if self.scale_by_depth else 1)

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every stored tensor. Matrices are [outputs, inputs]; `qkv` joins Q, K and V, and `up` joins gate and up."""
        hidden = self.hidden_size
        modules: dict[str, tuple[tuple[int, ...], bool]] = {"embedding": ((self.vocab_size, hidden), False)}
        norm = ((hidden,), self.norm == "layer")
        if self.learned_positions:
            modules["positions"] = ((self.max_positions, hidden), False)
        for layer in range(self.num_layers):
            modules |= {
                f"layers.{layer}.attention_norm": norm,
                f"layers.{layer}.qkv": ((self.qkv_size, hidden), self.qkv_bias),
                f"layers.{layer}.out": ((hidden, self.attended_size), self.out_bias),
                f"layers.{layer}.mlp_norm": norm,
                f"layers.{layer}.up": ((self.mlp_size * (2 if self.gated_mlp else 1), hidden), self.mlp_bias),
                f"layers.{layer}.down": ((hidden, self.mlp_size), self.mlp_bias),
            }
        modules["final_norm"] = norm
        if not self.tied_head:
            modules["head"] = ((self.vocab_size, hidden), False)
        shapes = {}
        for module, (shape, biased) in modules.items():
            shapes[f"{module}.weight"] = shape
            if biased:
                shapes[f"{module}.bias"] = shape[:1]
        return shapes

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "ModelSpec":
        values: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}
        return cls(**values)
