"""The dense stages of a vision tower and its projectors, in the operations of `model/operations.py`.

As in the decoder, stage s of a tower with L layers finishes layer s - 1 ("this") and starts layer s ("next").
Attention lies between them. It is not causal, and `layout.py` gives its windows and its RoPE.

    stage      inputs               outputs
    first      residual, embedded   qkv, next_residual       `residual` holds positions, and `embedded` the patches
    middle     residual, attended   qkv, next_residual
    last       residual, attended   hidden, next_residual
    projector  embedded             features                 `embedded` holds merged rows of the tower
"""

from dataclasses import dataclass, field
from typing import Literal

from logitrt.build.model.kinds import Activation, Norm, Shapes
from logitrt.build.model.layer_spec import MlpSpec
from logitrt.build.model.operations import Operations, Value
from logitrt.build.model.vision_spec import VISION_PREFIX, VisionSpec, prefixed
from logitrt.plugins.gemm.formats import FLOAT, LinearFormat

Kind = Literal["first", "middle", "last", "projector"]
STAGE_NAMES = ("vision_first", "vision_middle", "vision_last", "vision_projector", "vision_deepstack")


@dataclass(frozen=True, kw_only=True)
class TowerStage:
    """One stage. It is also the `StageSpec` that its operations are lowered with."""

    name: str  # stages of one name differ only in their weights' values. It names plan files, so it must not change
    kind: Kind
    norm: Norm
    norm_eps: float
    activation: Activation
    gated_mlp: bool
    widths: dict[str, int]  # of the tensors that enter and leave
    weight_shapes: Shapes  # by the stage's own names for them, such as "this.up.weight"
    owners: dict[str, str] = field(default_factory=dict)  # what "this" and "next" stand for, such as "layers.2"
    residual_scale: float = 1.0
    swiglu_limit: float = 0.0

    @property
    def up_parts(self) -> int:
        return 2 if self.gated_mlp else 1

    @property
    def routed_mlp(self) -> MlpSpec:
        raise NotImplementedError("no vision tower has experts")

    def eps_of(self, norm_module: str | None) -> float:
        return self.norm_eps

    def linear_format(self, module: str) -> LinearFormat:
        return FLOAT

    def matrix_shape(self, module: str) -> tuple[int, int]:
        outputs, inputs = self.weight_shapes[f"{module}.weight"]
        return outputs, inputs

    def stage_weight_shape(self, weight: str) -> tuple[int, ...]:
        return self.weight_shapes.get(weight, ())

    def stage_tensors(self, dtype: str) -> dict[str, tuple[str, int]]:
        in_fp32 = ("embedded", "residual", "next_residual")
        return {name: ("float32" if name in in_fp32 else dtype, width) for name, width in self.widths.items()}

    def stored_name(self, name: str) -> str:
        role, _, rest = name.partition(".")
        return f"{VISION_PREFIX}{self.owners.get(role, role)}.{rest}"

    def define(self, op: Operations[Value]) -> dict[str, Value]:
        """Calls the operations that make up the stage. Returns its outputs, by name."""
        if self.kind == "projector":
            return {"features": self._project(op)}
        residual = self._embed(op) if self.kind == "first" else self._finish_layer(op)
        if self.kind == "last":
            return {"hidden": op.norm(residual, self._if_stored("final_norm")), "next_residual": residual}
        return {"qkv": op.linear(op.norm(residual, "next.attention_norm"), "next.qkv"), "next_residual": residual}

    def _if_stored(self, module: str) -> str | None:
        return module if f"{module}.weight" in self.weight_shapes else None

    def _embed(self, op: Operations[Value]) -> Value:
        positions = op.input("residual")
        patches = op.norm(op.input("embedded"), None)
        residual = op.add(positions, op.linear(patches, "patch"))
        return op.norm_residual(residual, "input_norm") if self._if_stored("input_norm") else residual

    def _finish_layer(self, op: Operations[Value]) -> Value:
        residual = op.add(op.input("residual"), op.linear(op.input("attended"), "this.out"))
        x = op.linear(op.norm(residual, "this.mlp_norm"), "this.up")
        return op.add(residual, op.linear(op.activate(x, None), "this.down"))

    def _project(self, op: Operations[Value]) -> Value:
        x = op.norm(op.input("embedded"), self._if_stored("this.norm"))
        if self._if_stored("this.up"):
            x = op.activate(op.linear(x, "this.up"), None)
        return op.linear(x, "this.down")


def encoder_stages(vision: VisionSpec) -> list[TowerStage]:
    """In order. Stage s gives the residual stream after s layers."""
    return [_encoder_stage(vision, index) for index in range(vision.num_layers + 1)]


def _encoder_stage(vision: VisionSpec, index: int) -> TowerStage:
    kind: Kind = "first" if index == 0 else "last" if index == vision.num_layers else "middle"
    widths = {"residual": vision.hidden_size, "next_residual": vision.hidden_size}
    if kind == "first":
        widths["embedded"] = vision.patch_values
        shapes = vision.input_shapes
    else:
        widths["attended"] = vision.hidden_size
        shapes = prefixed("this.", vision.after_attention_shapes)
    if kind == "last":
        widths["hidden"] = vision.hidden_size
        shapes |= vision.output_shapes
    else:
        widths["qkv"] = 3 * vision.hidden_size
        shapes |= prefixed("next.", vision.before_attention_shapes)
    return TowerStage(
        name=f"vision_{kind}",
        kind=kind,
        norm=vision.norm,
        norm_eps=vision.norm_eps,
        activation=vision.activation,
        gated_mlp=vision.gated_mlp,
        widths=widths,
        weight_shapes=shapes,
        owners={"this": f"layers.{index - 1}", "next": f"layers.{index}"},
    )


def projector_stages(vision: VisionSpec) -> list[TowerStage]:
    """One for each of `vision.projectors`."""
    return [
        TowerStage(
            name="vision_deepstack" if index else "vision_projector",
            kind="projector",
            norm=projector.norm or vision.norm,
            norm_eps=vision.norm_eps,
            activation=vision.projector_activation,
            gated_mlp=False,
            widths={"embedded": projector.input_size, "features": vision.output_size},
            weight_shapes=prefixed("this.", vision.projector_shapes(projector)),
            owners={"this": f"projectors.{index}"},
        )
        for index, projector in enumerate(vision.projectors)
    ]
