"""The weights of one layer, by their names in it.

`qkv` joins Q, K and V; `up` joins gate and up; `qk_norm` joins Q's and K's. Matrices are [outputs, inputs].
"""

from typing import TYPE_CHECKING, Literal, NamedTuple

from logitrt.build.model.kinds import Norm, Shapes
from logitrt.build.model.layer_spec import LayerSpec, MlpSpec

if TYPE_CHECKING:
    from logitrt.build.model.spec import ModelSpec

# Where attention and the MLP each have a norm: on their input, on their output, or after the residual add.
NormPlace = Literal["input", "output", "sum"]


def norm_module(part: str, place: NormPlace) -> str:
    """The name of a norm's weights. `part` is "attention" or "mlp"."""
    return f"{part}_norm" if place == "input" else f"{part}_{place}_norm"


def norm_shapes(module: str, norm: Norm, width: int) -> Shapes:
    shapes: Shapes = {f"{module}.weight": (width,)}
    if norm == "layer":
        shapes[f"{module}.bias"] = (width,)
    return shapes


class Linear(NamedTuple):
    outputs: int
    inputs: int
    copies: int = 1  # experts, or heads that each have a matrix of their own


class LayerWeights:
    """`shapes` is in the order of the weight file. `starting` names those that only the layer's first stage reads."""

    def __init__(self, spec: "ModelSpec", layer: LayerSpec) -> None:
        self.shapes: Shapes = {}
        self.linears: dict[str, Linear] = {}
        self._spec = spec
        self._layer = layer
        for place in spec.norm_places:
            self._norm(norm_module("attention", place))
        norms = set(self.shapes)
        self._add_projections()
        self.starting = [name for name in self.shapes if name not in norms]
        self._add_mixer()
        self._add_output()
        for place in spec.norm_places:
            self._norm(norm_module("mlp", place))
        self._add_mlps()
        if layer.embedding_size:
            self._linear("embedding_project", layer.embedding_size, spec.hidden_size)
            self._linear("embedding_gate", layer.embedding_size, spec.hidden_size)
            self._linear("embedding_up", spec.hidden_size, layer.embedding_size)
            self._norm("embedding_up_output_norm")
        if layer.scales_residual:
            self.shapes["residual_scale.weight"] = (1,)

    def _norm(self, module: str, width: int = 0) -> None:
        self.shapes |= norm_shapes(module, self._spec.norm, width or self._spec.hidden_size)

    def _linear(self, module: str, outputs: int, inputs: int, *, bias: bool = False, copies: int = 1) -> None:
        self.linears[module] = Linear(outputs, inputs, copies)
        for kind, shape in self._layer.linear_format(module).shapes(outputs, inputs, copies).items():
            self.shapes[f"{module}.{kind}"] = shape
        if bias:
            self.shapes[f"{module}.bias"] = (copies * outputs,)

    def _add_projections(self) -> None:
        layer = self._layer
        hidden_size = self._spec.hidden_size
        if layer.latent and layer.attention:
            heads = layer.attention.heads
            if rank := layer.latent.query_rank:
                self._linear("q_down", rank, hidden_size, bias=layer.qkv_bias)
                self._norm("q_output_norm", rank)
            self._linear("q_up", heads * layer.latent.query_dim, rank or hidden_size)
            self._linear("q_absorb", layer.attention.head_dim, layer.latent.query_dim, copies=heads)
            self._linear("latent", layer.attention.head_dim, hidden_size, bias=layer.qkv_bias)
            return
        self._linear("qkv", layer.mixer.qkv_size, hidden_size, bias=layer.qkv_bias)
        if layer.delta_net:
            self._linear("decay", 2 * layer.delta_net.value_heads, hidden_size)

    def _add_mixer(self) -> None:
        if attention := self._layer.attention:
            if attention.norm_size:
                self.shapes["qk_norm.weight"] = (attention.norm_size,)
            if attention.sinks:
                self.shapes["sinks.weight"] = (attention.heads,)
        if delta_net := self._layer.delta_net:
            self.shapes["conv.weight"] = (delta_net.qkv_size, delta_net.conv_size)
            self.shapes["log_rate.weight"] = (delta_net.value_heads,)
            self.shapes["time_bias.weight"] = (delta_net.value_heads,)
            self.shapes["state_norm.weight"] = (delta_net.value_dim,)

    def _add_output(self) -> None:
        layer = self._layer
        width = layer.mixer.attended_size
        if layer.latent and layer.attention:
            heads = layer.attention.heads
            self._linear("v_absorb", layer.latent.value_dim, layer.attention.latent_dim, copies=heads)
            width = heads * layer.latent.value_dim
        if layer.output_gate:
            self._linear("gate", width, self._spec.hidden_size, bias=layer.qkv_bias)
        self._linear("out", self._spec.hidden_size, width, bias=layer.out_bias)

    def _add_mlps(self) -> None:
        layer = self._layer
        if router := layer.mlp.router:
            self._linear("router", layer.mlp.num_experts, self._spec.hidden_size, bias=router.logit_bias)
            if router.selection_bias:
                self.shapes["selection_bias.weight"] = (layer.mlp.num_experts,)
            if router.expert_scales:
                self.shapes["expert_scales.weight"] = (layer.mlp.num_experts,)
        for mlp in layer.mlps:
            self._add_mlp(mlp)
        if self._spec.scaled_activation:
            self.shapes["activation.divisor"] = (layer.mlp.size,)
        if layer.shared_gate:
            self._linear("shared_gate", 1, self._spec.hidden_size)
        if layer.separate_norms:
            for module in ("router_norm", "experts_norm", "experts_output_norm", "shared_output_norm"):
                self._norm(module)

    def _add_mlp(self, mlp: MlpSpec) -> None:
        hidden_size = self._spec.hidden_size
        copies = mlp.num_experts or 1
        self._linear(mlp.up, self._spec.up_parts * mlp.size, hidden_size, bias=mlp.bias, copies=copies)
        self._linear(mlp.down, hidden_size, mlp.size, bias=mlp.bias, copies=copies)
