"""The dense stages: all that lies between two attention calls, in a handful of operations that a back end lowers.

Stage s of a model with L layers finishes layer s - 1 ("this") and starts layer s ("next"), for s from 0 to L.
The residual stream, the norms and the logits are fp32 whatever the dtype.
"""

from enum import StrEnum
from typing import Protocol, TypeVar

from logitrt.build.spec import ModelSpec

Value = TypeVar("Value")


class Stage(StrEnum):
    FIRST = "first"
    MIDDLE = "middle"
    LAST = "last"
    HEAD = "head"


class Operations(Protocol[Value]):
    def input(self, name: str) -> Value: ...

    def norm(self, residual: Value, module: str) -> Value: ...

    def linear(self, x: Value, module: str) -> Value: ...

    def activate(self, x: Value) -> Value:
        """In a gated MLP, the first half of `x` is the gate of the second."""

    def add(self, residual: Value, x: Value) -> Value: ...

    def logits(self, hidden: Value) -> Value: ...


def define(stage: Stage, spec: ModelSpec, op: Operations[Value]) -> dict[str, Value]:
    """The stage's outputs, by name."""
    if stage == Stage.HEAD:
        return {"logits": op.logits(op.input("hidden"))}
    residual = layer_input = op.input("residual")
    outputs = {}
    if stage != Stage.FIRST:
        residual = op.add(residual, op.linear(op.input("attended"), "this.out"))
        mlp_input = op.norm(layer_input if spec.parallel_residual else residual, "this.mlp_norm")
        residual = op.add(residual, op.linear(op.activate(op.linear(mlp_input, "this.up")), "this.down"))
        if stage == Stage.LAST:
            return {"hidden": op.norm(residual, "final_norm")}
        outputs["next_residual"] = residual
    return {"qkv": op.linear(op.norm(residual, "next.attention_norm"), "next.qkv"), **outputs}


def body_stages(spec: ModelSpec) -> list[Stage]:
    return [Stage.FIRST, *[Stage.MIDDLE] * (spec.num_layers - 1), Stage.LAST]


def stored_name(weight: str, index: int, spec: ModelSpec) -> str:
    """The engine's name for a weight of stage `index`."""
    if weight == "head.weight":
        return spec.head_weight
    return weight.replace("this.", f"layers.{index - 1}.").replace("next.", f"layers.{index}.")


def weight_shape(weight: str, spec: ModelSpec) -> tuple[int, ...]:
    """The shape of a stage's weight, which is the same in every layer; empty if the model has no such weight."""
    return spec.weight_shapes().get(stored_name(weight, int(weight.startswith("this.")), spec), ())


def weight_dtype(name: str, dtype: str) -> str:
    """What a weight is held as while the model runs in `dtype`."""
    return "float32" if "norm." in name or name == "positions.weight" else dtype
