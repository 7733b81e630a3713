"""The dense stages: all that lies between two attention calls.

Stage s of a model with L layers finishes layer s - 1 ("this") and starts layer s ("next"), for s from 0 to L.
The residual stream, the norms and the logits are fp32 whatever the dtype.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from logitrt.build.model.definition import finish_layer, start_layer
from logitrt.build.model.kinds import Activation, Norm
from logitrt.build.model.layer_spec import LayerSpec, MlpSpec
from logitrt.build.model.operations import Operations, Value
from logitrt.build.model.spec import ModelSpec
from logitrt.build.model.vision_spec import VISION_PREFIX
from logitrt.plugins.gemm.formats import FLOAT, LinearFormat

FIRST = "first"
LM_HEAD = "head"
_INTEGER_WEIGHTS = {"nibbles": "uint8", "zeros": "uint8", "order": "int32", "bytes": "uint8", "exponents": "uint8"}
_FP32_KINDS = ("divisor", "block_scales")
_FP32_MODULES = (
    "positions",
    "sinks",
    "conv",
    "log_rate",
    "time_bias",
    "selection_bias",
    "expert_scales",
    "residual_scale",
)


@dataclass(frozen=True)
class Stage:
    """A `StageSpec`. A model's stages that differ only in their weights' values are equal, and share their plans."""

    name: str  # it names the plan files of an engine folder, so those of a released model must not change
    spec: ModelSpec = field(compare=False, repr=False)
    index: int = field(compare=False)  # s; the lm_head comes after the last

    @property
    def this(self) -> LayerSpec | None:
        return None if self.name in (FIRST, LM_HEAD) else self.spec.layer(self.index - 1)

    @property
    def next(self) -> LayerSpec | None:
        return self.spec.layer(self.index) if self.index < self.spec.num_layers else None

    @property
    def norm(self) -> Norm:
        return self.spec.norm

    @property
    def activation(self) -> Activation:
        return self.spec.activation

    @property
    def gated_mlp(self) -> bool:
        return self.spec.gated_mlp

    @property
    def swiglu_limit(self) -> float:
        return self.spec.swiglu_limit

    @property
    def up_parts(self) -> int:
        return self.spec.up_parts

    @property
    def residual_scale(self) -> float:
        return self.spec.residual_scale

    @property
    def routed_mlp(self) -> MlpSpec:
        assert self.this and self.this.mlp.num_experts
        return self.this.mlp

    def eps_of(self, norm_module: str | None) -> float:
        if norm_module == "next.q_output_norm" and self.next:  # it shares the latent's
            return self.next.mixer.norm_eps
        return self.spec.norm_eps

    def stored_name(self, name: str) -> str:
        """The model's name for one of the stage's weights or modules: "this.up.weight" of stage 3 is in layer 2."""
        return stored_name(name, self.index, self.spec)

    def linear_format(self, module: str) -> LinearFormat:
        role, _, name = module.partition(".")
        layer = {"this": self.this, "next": self.next}.get(role)
        return layer.linear_format(name) if layer else FLOAT

    def matrix_shape(self, module: str) -> tuple[int, int]:
        outputs, inputs, _ = self.spec.linears[self.stored_name(module)]
        return outputs, inputs

    def stage_weight_shape(self, weight: str) -> tuple[int, ...]:
        return self.spec.weight_shapes.get(self.stored_name(weight), ())

    def stage_tensors(self, dtype: str) -> dict[str, tuple[str, int]]:
        """A layer's "token_embedding" is the token's row of "embedding.weight", unscaled.

        Its "layer_embedding" is its own n columns of that row of "layer_embedding.weight", times sqrt(n).
        """
        spec = self.spec
        tensors = {"residual": ("float32", spec.hidden_size), "next_residual": ("float32", spec.hidden_size)}
        if spec.projected_size:
            tensors["embedded"] = ("float32", spec.projected_size)
        if finished := self.this:
            tensors["attended"] = (dtype, finished.mixer.attended_size)  # attention's output
            if finished.embedding_size:
                tensors["token_embedding"] = ("float32", spec.hidden_size)
                tensors["layer_embedding"] = ("float32", finished.embedding_size)
        if started := self.next:
            tensors["qkv"] = (dtype, started.mixer.qkv_size)
            if started.delta_net:
                tensors["decay"] = (dtype, 2 * started.delta_net.value_heads)
            if started.attention and started.latent:
                tensors["latent"] = (dtype, started.attention.head_dim)
        else:
            tensors["hidden"] = (dtype, spec.embedding_size)  # the lm_head's input
        return tensors

    def define(self, op: Operations[Value]) -> dict[str, Value]:
        """Calls the operations that make up the stage. Returns its outputs, by name."""
        spec = self.spec
        if self.name == LM_HEAD:
            return {"logits": op.logits(op.input("hidden"))}

        residual = stage_input = op.input("residual")
        if self.this:
            residual = finish_layer(spec, self.this, op, residual)
        elif spec.projected_size:  # so far the residual stream holds only the position embeddings
            embedded = op.norm(op.input("embedded"), None)
            residual = op.add(residual, op.linear(embedded, "project_in"))

        if not self.next:
            hidden = op.norm(residual, "final_norm" if spec.final_norm else None)
            if spec.projected_size:
                hidden = op.linear(hidden, "project_out")
            return {"hidden": hidden}

        outputs = start_layer(spec, self.next, op, residual)
        if residual is not stage_input:
            outputs["next_residual"] = residual
        return outputs


def body_stages(spec: ModelSpec) -> list[Stage]:
    """Every stage before the lm_head, in order."""
    names: dict[Hashable, str] = {}
    num_variants: Counter[str] = Counter()
    stages = []
    for index in range(spec.num_layers + 1):
        structure = (_finishing_structure(spec, index - 1), _starting_structure(spec, index))
        if structure not in names:
            name = FIRST if index == 0 else "last" if index == spec.num_layers else "middle"
            if index and spec.layer(index - 1).mlp.up == "dense_up":
                name = f"dense_{name}"
            num_variants[name] += 1
            names[structure] = name if num_variants[name] == 1 else f"{name}_v{num_variants[name]}"
        stages.append(Stage(names[structure], spec, index))
    return stages


def restarting_stage(spec: ModelSpec, layer: int) -> Stage:
    """Starts a layer again from the residual stream. The layer must start as the first does."""
    return Stage(FIRST, spec, layer)


def lm_head_stage(spec: ModelSpec) -> Stage:
    return Stage(LM_HEAD, spec, spec.num_layers + 1)


def _starting_structure(spec: ModelSpec, index: int) -> Hashable:
    if index == spec.num_layers:
        return None
    layer = spec.layer(index)
    weights = spec.layer_weights[index]
    shapes = tuple((name, weights.shapes[name]) for name in weights.starting)
    formats = tuple(layer.linear_format(name.partition(".")[0]) for name in weights.starting)
    return shapes, formats, layer.mixer.norm_eps


def _finishing_structure(spec: ModelSpec, index: int) -> Hashable:
    if index < 0:
        return None
    layer = spec.layer(index)
    # RoPE, the window and the like belong to attention alone.
    attention = layer.attention
    if attention and not attention.latent_dim:  # whose frequencies say how wide its heads are
        attention = replace(attention, frequencies=(), rope_scale=1.0, window=0)
    return replace(layer, attention=attention, attention_scale=1.0, kv_layer=None)


def stored_name(weight: str, index: int, spec: ModelSpec) -> str:
    """The name in the weight file for a weight of stage `index`."""
    if weight == "head.weight":
        return spec.lm_head_weight
    return weight.replace("this.", f"layers.{index - 1}.").replace("next.", f"layers.{index}.")


def weight_dtype(name: str, dtype: str) -> str:
    """The dtype that a weight is held in while the model runs in `dtype`."""
    *_, module, kind = name.split(".")
    if kind in _INTEGER_WEIGHTS:
        return _INTEGER_WEIGHTS[kind]
    is_fp32_module = module in _FP32_MODULES and not name.startswith(VISION_PREFIX)
    if "norm." in name or kind in _FP32_KINDS or is_fp32_module:
        return "float32"
    return dtype
