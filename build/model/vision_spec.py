"""What a vision tower and its projector do, whatever their family."""

from dataclasses import dataclass
from functools import cached_property
from typing import get_args

from logitrt.build.model.kinds import Activation, Norm, Shapes

VISION_PREFIX = "vision."  # of every weight of the tower and its projectors
_SIZES = (
    "hidden_size",
    "mlp_size",
    "num_layers",
    "num_heads",
    "patch_size",
    "patch_values",
    "merge_size",
    "output_size",
)
_OPTIONAL_SIZES = ("image_token_id", "image_size", "positions_per_side", "window", "projector_size")


@dataclass(frozen=True)
class ProjectorSpec:
    """Turns rows of the tower into vectors of the decoder: a norm, then one matrix or an MLP."""

    # For each part of its input, after how many layers the residual stream is read. With none, it reads the tower's
    # output, after the final norm.
    reads: tuple[int, ...]
    input_size: int
    norm: Norm | None


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    """A stored format, as `ModelSpec` is."""

    family: str  # the checkpoint's model_type
    image_token_id: int  # the placeholder that a feature replaces. It may lie outside the decoder's vocabulary
    hidden_size: int
    mlp_size: int
    num_layers: int  # those that a feature depends on; the checkpoint may have more
    num_heads: int
    patch_size: int  # in pixels
    patch_values: int  # channels, times frames, times pixels
    norm: Norm
    norm_eps: float
    activation: Activation
    output_size: int  # the decoder's hidden_size
    gated_mlp: bool = False
    patch_bias: bool = False
    image_size: int = 0  # the side of every tile in pixels, or 0 if tiles vary
    class_token: bool = False  # a learned row comes before the patches
    input_norm: bool = False
    final_norm: bool = True
    positions_per_side: int = 0  # of the square table of learned positions, if there is one
    interpolates_positions: bool = False  # bilinearly; otherwise each patch takes one row of the table
    rope_frequencies: tuple[float, ...] = ()  # each turns one pair with the patch's row, and one with its column
    window: int = 0  # in `window_layers`, attention stays inside squares with this many features a side
    window_layers: tuple[int, ...] = ()
    merge_size: int = 1  # a square with this many patches a side makes one feature
    pools: bool = False  # those patches are averaged; otherwise they are laid end to end
    feature_layers: tuple[int, ...] = ()  # the main projector's `reads`
    skips_first_row: bool = False  # the tower's first row is no feature
    projector_norm: Norm | None = None
    projector_size: int = 0  # the inner width of a projector that is an MLP; 0 for one matrix
    projector_activation: Activation = "gelu"
    projector_bias: bool = False
    deepstack_layers: tuple[int, ...] = ()  # after this many layers, a further projector reads the residual stream
    # The heights and widths in pixels of the canvases that an image may be tiled on, with a learned end to each row.
    canvas_heights: tuple[int, ...] = ()
    canvas_widths: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for name in (*_SIZES, *_OPTIONAL_SIZES):
            size = getattr(self, name)
            least = 1 if name in _SIZES else 0
            if not isinstance(size, int) or size < least:
                raise ValueError(f"the vision tower's {name} must be an integer of at least {least}, not {size!r}")
        if not {self.activation, self.projector_activation} <= set(get_args(Activation)):
            raise ValueError(f"unknown activation: {self.activation!r}, {self.projector_activation!r}")
        if not {self.norm, self.projector_norm or self.norm} <= set(get_args(Norm)):
            raise ValueError(f"unknown norm: {self.norm!r}, {self.projector_norm!r}")
        if self.hidden_size % self.num_heads:
            raise ValueError(f"the vision tower's {self.num_heads} heads do not divide its width, {self.hidden_size}")
        if self.rope_frequencies and 4 * len(self.rope_frequencies) != self.head_dim:
            raise ValueError(f"the vision tower's RoPE cannot turn a head of {self.head_dim} by row and by column")
        if self.window_layers and not self.window:
            raise ValueError("the vision tower's window_size is smaller than one feature")
        if not all(0 <= depth <= self.num_layers for depth in (*self.feature_layers, *self.deepstack_layers)):
            raise ValueError(f"a projector reads a layer that the vision tower, with {self.num_layers}, does not have")
        if self.image_size // self.patch_size % self.merge_size:
            raise ValueError(f"a tile's patches cannot be merged in squares of {self.merge_size} a side")
        self._check_canvases()

    def _check_canvases(self) -> None:
        sides = (*self.canvas_heights, *self.canvas_widths)
        are_whole_tiles = all(self.image_size and side > 0 and side % self.image_size == 0 for side in sides)
        if len(self.canvas_heights) != len(self.canvas_widths) or not are_whole_tiles:
            raise ValueError(f"image_grid_pinpoints must be pairs of multiples of the image_size, {self.image_size}")

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def feature_size(self) -> int:
        """The projectors' outputs lie end to end."""
        return self.output_size * len(self.projectors)

    @cached_property
    def projectors(self) -> list[ProjectorSpec]:
        """The main one, and then one for each of `deepstack_layers`."""
        merged_size = self.hidden_size if self.pools else self.hidden_size * self.merge_size**2
        main_size = merged_size * max(1, len(self.feature_layers))
        main = ProjectorSpec(self.feature_layers, main_size, self.projector_norm)
        return [main, *(ProjectorSpec((depth,), merged_size, self.norm) for depth in self.deepstack_layers)]

    @cached_property
    def weight_shapes(self) -> Shapes:
        """Every stored tensor. Matrices are [outputs, inputs]; `qkv` joins Q, K and V; `up` joins gate and up."""
        shapes = self.table_shapes | self.input_shapes
        for index in range(self.num_layers):
            shapes |= prefixed(f"layers.{index}.", self.before_attention_shapes | self.after_attention_shapes)
        shapes |= self.output_shapes
        for index, projector in enumerate(self.projectors):
            shapes |= prefixed(f"projectors.{index}.", self.projector_shapes(projector))
        return prefixed(VISION_PREFIX, shapes)

    @property
    def table_shapes(self) -> Shapes:
        """The weights that the host looks rows up in, and that no stage reads."""
        shapes: Shapes = {}
        if self.positions_per_side:
            shapes["positions.weight"] = (self.class_token + self.positions_per_side**2, self.hidden_size)
        if self.class_token:
            shapes["class_token.weight"] = (self.hidden_size,)
        if self.canvas_heights:
            shapes["newline.weight"] = (self.output_size,)
        return shapes

    @property
    def input_shapes(self) -> Shapes:
        patch = _linear("patch", self.hidden_size, self.patch_values, self.patch_bias)
        return patch | _norm("input_norm", self.hidden_size, self.norm if self.input_norm else None)

    @property
    def before_attention_shapes(self) -> Shapes:
        width = self.hidden_size
        return _norm("attention_norm", width, self.norm) | _linear("qkv", 3 * width, width)

    @property
    def after_attention_shapes(self) -> Shapes:
        width = self.hidden_size
        up_parts = 2 if self.gated_mlp else 1
        return {
            **_linear("out", width, width),
            **_norm("mlp_norm", width, self.norm),
            **_linear("up", up_parts * self.mlp_size, width),
            **_linear("down", width, self.mlp_size),
        }

    @property
    def output_shapes(self) -> Shapes:
        return _norm("final_norm", self.hidden_size, self.norm if self.final_norm else None)

    def projector_shapes(self, projector: ProjectorSpec) -> Shapes:
        shapes = _norm("norm", projector.input_size, projector.norm)
        if self.projector_size:
            shapes |= _linear("up", self.projector_size, projector.input_size, self.projector_bias)
        inputs = self.projector_size or projector.input_size
        return shapes | _linear("down", self.output_size, inputs, self.projector_bias)


def prefixed(prefix: str, shapes: Shapes) -> Shapes:
    return {prefix + name: shape for name, shape in shapes.items()}


def _linear(module: str, outputs: int, inputs: int, bias: bool = True) -> Shapes:
    shapes: Shapes = {f"{module}.weight": (outputs, inputs)}
    if bias:
        shapes[f"{module}.bias"] = (outputs,)
    return shapes


def _norm(module: str, width: int, norm: Norm | None) -> Shapes:
    shapes: Shapes = {}
    if norm:
        shapes[f"{module}.weight"] = (width,)
    if norm == "layer":
        shapes[f"{module}.bias"] = (width,)
    return shapes
