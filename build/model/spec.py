"""What a decoder does, whatever its family."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Literal, get_args

from logitrt.build.model.kinds import Activation, Norm, Shapes
from logitrt.build.model.layer_spec import LayerSpec, MlpSpec, RouterSpec
from logitrt.build.model.layer_weights import LayerWeights, Linear, NormPlace, norm_shapes
from logitrt.build.model.stored import from_json
from logitrt.build.model.vision_spec import VisionSpec
from logitrt.plugins.attention.shape import AttentionShape
from logitrt.plugins.delta_net.shape import DeltaNetShape
from logitrt.plugins.gemm.formats import FLOAT, LinearFormat

_SIZES = (
    "vocab_size",
    "hidden_size",
    "mlp_size",
    "num_layers",
    "num_heads",
    "num_kv_heads",
    "head_dim",
    "max_positions",
)

# These are stored only when they are set, so a folder that needs none of them still opens in release 53eb903.
_LATER_FIELDS = (
    "dense_layers",
    "dense_mlp_size",
    "scaled_activation",
    "rope_axes",
    "bidirectional_images",
    "num_deepstack_layers",
    "vision",
    "swiglu_limit",
    "layer_specs",
)


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A stored format: the fields are keys of `manifest.json`, and feed the fingerprint that a resumed run checks.

    So no field may be renamed or moved, and a new one needs a default that leaves older engines as they were.

    Read what a layer does from `layers`. If `layer_specs` is set, it is `layers`, and the fields that `_plain_layer`
    reads are only the config's usual values. A setting that is new, or differs by layer, belongs in `LayerSpec`.
    """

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
    norm_places: tuple[NormPlace, ...] = ("input",)
    final_norm: bool = True
    qk_norm: Literal["head", "whole"] | None = None  # an RMS norm of Q and K before RoPE, by head or over all heads
    window: int = 0  # how many keys a query sees in `window_layers`, its own included
    window_layers: tuple[int, ...] = ()
    window_frequencies: tuple[float, ...] = ()  # RoPE in `window_layers`, if it differs from the other layers'
    alibi_slopes: tuple[float, ...] = ()
    attention_cap: float = 0.0  # a soft cap: x becomes cap * tanh(x / cap)
    logit_cap: float = 0.0
    logit_scale: float = 1.0
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies what attention and the MLP add to the residual stream
    projected_size: int = 0  # the embedding's width, if it is projected to and from hidden_size
    num_experts: int = 0  # each is an MLP of mlp_size
    experts_per_token: int = 0
    normalise_shares: bool = False  # the routing weights of a token's experts are scaled to sum to 1
    four_bit_group: int = 0  # in 4-bit layers, how many inputs share a scale and a zero point; 0 if not 4-bit
    four_bit_reordered: bool = False  # GPTQ's desc_act: each matrix takes its inputs in an order of its own
    dense_layers: tuple[int, ...] = ()  # in a mixture of experts, the layers that have one plain MLP instead
    dense_mlp_size: int = 0
    scaled_activation: bool = False  # AWQ: each channel of the MLP's activation is divided by a stored value
    rope_axes: tuple[int, ...] = ()  # for each RoPE frequency, whether it turns with time (0), row (1) or column (2)
    bidirectional_images: bool = False  # the tokens of one image all see each other
    # An image's feature is 1 + this many vectors of hidden_size, end to end. The first is the token's embedding, and
    # vector i + 1 is added to the residual stream after layer i.
    num_deepstack_layers: int = 0
    vision: VisionSpec | None = None
    swiglu_limit: float = 0.0  # see `Operations.activate`
    layer_specs: tuple[LayerSpec, ...] = ()

    def __post_init__(self) -> None:
        for name in _SIZES:
            size = getattr(self, name)
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"the model's {name} must be a positive integer, not {size!r}")
        if self.num_heads % self.num_kv_heads:
            raise ValueError(f"{self.num_heads} attention heads cannot share {self.num_kv_heads} key/value heads")
        if self.activation not in get_args(Activation) or self.norm not in get_args(Norm):
            raise ValueError(f"unknown activation or norm: {self.activation!r}, {self.norm!r}")
        if self.num_experts and not 1 <= self.experts_per_token <= self.num_experts:
            raise ValueError(f"a token cannot go to {self.experts_per_token} of {self.num_experts} experts")
        if self.window_layers and (not isinstance(self.window, int) or self.window < 1):
            raise ValueError(f"the model's sliding_window must be a positive integer, not {self.window!r}")
        if self.dense_layers and (not isinstance(self.dense_mlp_size, int) or self.dense_mlp_size < 1):
            raise ValueError(f"the model's dense_mlp_size must be a positive integer, not {self.dense_mlp_size!r}")
        if self.scaled_activation and self.num_experts:
            raise ValueError("a mixture of experts cannot have a scaled activation")
        if self.layer_specs and len(self.layer_specs) != self.num_layers:
            raise ValueError(f"the model has {self.num_layers} layers, but {len(self.layer_specs)} are described")

    def layer(self, index: int) -> LayerSpec:
        return self.layers[index]

    @cached_property
    def layers(self) -> list[LayerSpec]:
        return list(self.layer_specs or map(self._plain_layer, range(self.num_layers)))

    def with_layers(self, change: Callable[[int, LayerSpec], LayerSpec]) -> "ModelSpec":
        """A copy in which each layer is what `change` makes of its index and its spec."""
        return replace(self, layer_specs=tuple(change(index, layer) for index, layer in enumerate(self.layers)))

    def _plain_layer(self, index: int) -> LayerSpec:
        if index in self.dense_layers:
            mlp = MlpSpec("dense_up", "dense_down", self.dense_mlp_size, bias=self.mlp_bias)
        elif self.num_experts:
            router = RouterSpec(experts_per_token=self.experts_per_token, normalise=self.normalise_shares)
            mlp = MlpSpec("up", "down", self.mlp_size, self.num_experts, router, self.mlp_bias)
        else:
            mlp = MlpSpec("up", "down", self.mlp_size, bias=self.mlp_bias)
        four_bit = LinearFormat("int4", self.four_bit_group, self.four_bit_reordered)
        packed_modules = ("qkv", "out", mlp.up, mlp.down) if self.four_bit_group else ()
        return LayerSpec(
            attention=self._attention_in(index),
            attention_scale=self.attention_scale / (index + 1 if self.scale_by_depth else 1),
            qkv_bias=self.qkv_bias,
            out_bias=self.out_bias,
            mlp=mlp,
            formats=tuple((module, four_bit) for module in packed_modules),
        )

    @property
    def mlps(self) -> list[MlpSpec]:
        """The kinds of MLP that the layers have."""
        return list(dict.fromkeys(mlp for layer in self.layers for mlp in layer.mlps))

    def _attention_in(self, layer: int) -> AttentionShape:
        windowed = layer in self.window_layers
        has_own_rope = windowed and self.window_frequencies
        return AttentionShape(
            heads=self.num_heads,
            kv_heads=self.num_kv_heads,
            head_dim=self.head_dim,
            frequencies=self.window_frequencies if has_own_rope else self.rope_frequencies,
            rope_scale=self.rope_scale,
            window=self.window if windowed else 0,
            cap=self.attention_cap,
            slopes=self.alibi_slopes,
            qk_norm=self.qk_norm,
            norm_eps=self.norm_eps,
            rope_axes=self.rope_axes,
        )

    @property
    def attention_shapes(self) -> list[AttentionShape]:
        """The distinct shapes, in the order of the layers that first have them."""
        return list(dict.fromkeys(layer.attention for layer in self.layers if layer.attention))

    @property
    def delta_net_shapes(self) -> list[DeltaNetShape]:
        return list(dict.fromkeys(layer.delta_net for layer in self.layers if layer.delta_net))

    @property
    def embedding_size(self) -> int:
        return self.projected_size or self.hidden_size

    @property
    def up_parts(self) -> int:
        """How many times wider the activation's input is than its output."""
        return 2 if self.gated_mlp else 1

    @property
    def attended_size(self) -> int:
        """The width of attention's output."""
        return self.num_heads * self.head_dim

    @property
    def qkv_size(self) -> int:
        return (self.num_heads + 2 * self.num_kv_heads) * self.head_dim

    @property
    def lm_head_weight(self) -> str:
        """Its name in the weight file, where the lm_head's module is called "head"."""
        return "embedding.weight" if self.tied_head else "head.weight"

    @property
    def layer_embedding_size(self) -> int:
        """The width of "layer_embedding.weight", in which the layers' own embeddings lie side by side."""
        return sum(layer.embedding_size for layer in self.layers)

    @cached_property
    def layer_weights(self) -> list[LayerWeights]:
        return [LayerWeights(self, layer) for layer in self.layers]

    @cached_property
    def linears(self) -> dict[str, Linear]:
        """Every linear but the lm_head, by a name such as "layers.3.qkv"."""
        linears = {}
        if self.projected_size:
            linears["project_in"] = Linear(self.hidden_size, self.embedding_size)
            linears["project_out"] = Linear(self.embedding_size, self.hidden_size)
        for index, weights in enumerate(self.layer_weights):
            linears |= {f"layers.{index}.{module}": linear for module, linear in weights.linears.items()}
        return linears

    @cached_property
    def adaptable_linears(self) -> dict[str, int]:
        """Those that a request's adapter may change, each with how many of a checkpoint's linears it may join."""
        linears: dict[str, int] = {}
        for index, layer in enumerate(self.layers):
            max_parts = {"qkv": 3, "gate": 1, "decay": 2, "q_down": 1, "q_up": 1, "latent": 1, "out": 1}
            for mlp in layer.mlps:
                if not mlp.num_experts:
                    max_parts |= {mlp.up: self.up_parts, mlp.down: 1}
            present = self.layer_weights[index].linears
            linears |= {f"layers.{index}.{name}": count for name, count in max_parts.items() if name in present}
        return linears

    def linear_format(self, linear: str) -> LinearFormat:
        """`linear` is a name such as "layers.3.qkv". Those outside the layers are in floats."""
        if not linear.startswith("layers."):
            return FLOAT
        _, index, module = linear.split(".")
        return self.layer(int(index)).linear_format(module)

    @cached_property
    def weight_shapes(self) -> Shapes:
        """Every stored tensor, in the order of the weight file."""
        shapes: Shapes = {"embedding.weight": (self.vocab_size, self.embedding_size)}
        if self.learned_positions:
            shapes["positions.weight"] = (self.max_positions, self.hidden_size)
        if self.projected_size:
            shapes["project_in.weight"] = (self.hidden_size, self.embedding_size)
            shapes["project_out.weight"] = (self.embedding_size, self.hidden_size)
        if self.layer_embedding_size:
            shapes["layer_embedding.weight"] = (self.vocab_size, self.layer_embedding_size)
            shapes |= norm_shapes("embedding_output_norm", self.norm, self.layer(0).embedding_size)
        for index, weights in enumerate(self.layer_weights):
            shapes |= {f"layers.{index}.{name}": shape for name, shape in weights.shapes.items()}
        if self.final_norm:
            shapes |= norm_shapes("final_norm", self.norm, self.hidden_size)
        shapes[self.lm_head_weight] = shapes["embedding.weight"]
        if self.vision:
            shapes |= self.vision.weight_shapes
        return shapes

    @cached_property
    def layer_multiplications(self) -> int:
        """About how many one token takes in the GEMMs of an average layer."""
        total = 0
        for layer, weights in zip(self.layers, self.layer_weights, strict=True):
            for module, (outputs, inputs, copies) in weights.linears.items():
                router = layer.mlp.router if module in (layer.mlp.up, layer.mlp.down) else None
                total += outputs * inputs * (router.experts_per_token if router else copies)
        return total // self.num_layers

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value or name not in _LATER_FIELDS}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "ModelSpec":
        return from_json(cls, fields)
