"""The few operations that make up every dense stage. Each back end implements them."""

from typing import Literal, Protocol, TypeVar

from logitrt.build.model.kinds import Activation, Norm
from logitrt.build.model.layer_spec import MlpSpec
from logitrt.plugins.gemm.formats import LinearFormat

Value = TypeVar("Value")  # a back end's handle on a tensor that has a row for each token


class StageSpec(Protocol):
    """What a back end needs to know to implement `Operations` for one stage, of a decoder or of a vision tower."""

    @property
    def norm(self) -> Norm: ...

    @property
    def activation(self) -> Activation: ...

    @property
    def gated_mlp(self) -> bool: ...

    @property
    def swiglu_limit(self) -> float: ...

    @property
    def up_parts(self) -> int: ...

    @property
    def residual_scale(self) -> float: ...

    @property
    def routed_mlp(self) -> MlpSpec:
        """Only for a stage that calls `experts`."""

    def eps_of(self, norm_module: str | None) -> float: ...

    def stored_name(self, name: str) -> str:
        """The model's name for one of the stage's weights or modules."""

    def linear_format(self, module: str) -> LinearFormat: ...

    def matrix_shape(self, module: str) -> tuple[int, int]:
        """The outputs and inputs of a linear, or of one expert or head of it."""

    def stage_weight_shape(self, weight: str) -> tuple[int, ...]:
        """Empty if the stage has no such weight."""

    def stage_tensors(self, dtype: str) -> dict[str, tuple[str, int]]:
        """The dtype and width of each tensor that may enter or leave the stage."""


class Operations(Protocol[Value]):
    """A `module` is the prefix of its weights' names, such as "this.up"."""

    def input(self, name: str) -> Value:
        """One of `stage_tensors`."""

    def norm(self, x: Value, module: str | None) -> Value:
        """Normalises `x` and casts it to the model's dtype. With no module, it only casts.

        `x` is in the model's dtype if the module's name ends in "output_norm", and otherwise in fp32.
        """

    def norm_residual(self, residual: Value, module: str) -> Value:
        """Normalises the residual stream, which stays fp32."""

    def linear(self, x: Value, module: str) -> Value:
        """A GEMM, plus the module's bias if it has one."""

    def linear_by_head(self, x: Value, module: str) -> Value:
        """`x` is several heads side by side, and each goes through its own matrix, in floats and with no bias."""

    def activate(self, x: Value, divisor: str | None) -> Value:
        """The MLP's activation, divided by the weight `divisor` if one is named.

        In a gated MLP, the first half of `x` is the gate of the second. With a `swiglu_limit`, the gate is first held
        below the limit and the second half within it, and 1 is added to the second half.
        """

    def gate(self, x: Value, gate: Value, activation: Activation | Literal["sigmoid"]) -> Value:
        """`x * activation(gate)`. A gate of one column serves all the columns of `x`."""

    def sum(self, x: Value, y: Value, scale: float) -> Value:
        """`(x + y) * scale`, in the model's dtype."""

    def experts(self, x: Value, router_input: Value, layer: str) -> Value:
        """Runs each row through the experts that the router picks, and sums them by their routing weights."""

    def add(self, residual: Value, x: Value) -> Value:
        """`residual + x * residual_scale`, in fp32."""

    def scale(self, residual: Value, weight: str) -> Value:
        """The residual stream times a weight of one element, in fp32."""

    def logits(self, hidden: Value) -> Value:
        """The lm_head's GEMM, with an fp32 result."""
