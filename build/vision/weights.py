"""Maps a checkpoint's tensors onto the weights of the tower and its projectors."""

import math
from collections.abc import Callable, Container
from functools import partial

from logitrt.build.families.registry import TowerNames
from logitrt.build.model.vision_spec import VISION_PREFIX
from logitrt.build.weights.tensors import ConvertedTensor, Piece, Tensor, check_float, check_shape
from logitrt.utils.arrays import Array


def tower_pieces(
    names: TowerNames,
    name: str,
    shape: tuple[int, ...],
    hf_names: Container[str],
    take: Callable[[str], Tensor | None],
) -> list[Piece]:
    """The pieces of our weight `name`. `take` looks up one of `hf_names`, and gives None for one that may be absent."""
    name = name.removeprefix(VISION_PREFIX)
    parts = tower_names(names, name)
    part_shape = (shape[0] // len(parts), *shape[1:])
    transposed = name in names.transposed
    pieces = []
    for index, hf_name in enumerate(parts):
        hf_module, _, _ = hf_name.rpartition(".")
        if f"{hf_module}.qweight" in hf_names:
            raise ValueError(
                f"the checkpoint has {hf_module} in 4 bits; a quantised vision tower or projector is not supported, "
                "so quantise only the language model"
            )
        source = take(hf_name)
        if source is None:
            continue
        check_float(source)
        if name == "patch.weight":
            source = _kernel_as_matrix(source, part_shape)
        check_shape(source, part_shape[::-1] if transposed else part_shape)
        num_rows = part_shape[0]
        pieces.append(Piece(index * num_rows, source, range(num_rows), transposed, plus_one=name in names.plus_one))
    return pieces


def tower_names(names: TowerNames, name: str) -> list[str]:
    """The checkpoint's tensors that lie one below another in ours."""
    if name in names.tensors:
        return [names.tensors[name]]
    module, _, kind = name.rpartition(".")
    if not module.startswith("layers."):
        return [f"{names.modules[module]}.{kind}"]
    _, layer, module_in_layer = module.split(".")
    parts = names.layer_modules[module_in_layer]
    return [f"{names.layer.format(layer)}{part}.{kind}" for part in ([parts] if isinstance(parts, str) else parts)]


def _kernel_as_matrix(kernel: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A convolution whose stride is its size is a GEMM on flattened patches."""
    has_the_values = len(kernel.shape) >= 4 and (kernel.shape[0], math.prod(kernel.shape[1:])) == shape
    # Some converters move the channels to the end. The values would then be in another order.
    if not has_the_values or kernel.shape[-1] != kernel.shape[-2]:
        raise ValueError(
            f"the checkpoint has {kernel.name} {list(kernel.shape)}, but its config calls for {shape[0]} kernels of "
            f"{shape[1]} values, with the channels first"
        )
    return ConvertedTensor(kernel.name, shape, kernel.dtype, partial(_reshaped, kernel, shape))


def _reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Array:
    return tensor.map().reshape(shape)
