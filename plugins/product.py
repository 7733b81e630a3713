"""Launches `kernels/product.cu` and `kernels/experts.cu`. On a CPU the same work is in the stages' ONNX graphs."""

from typing import NamedTuple

from logitrt.plugins.device import SCALAR_CODES, Device

_THREADS, _GROUPING_THREADS = 256, 512
_FEW, _MANY = (1, 2), (4, 8)  # a block's tiles of 16 outputs and of 8 rows


class Matrix(NamedTuple):
    """Addresses; 0 for what it lacks."""

    weights: int
    scales: int = 0
    zeros: int = 0
    order: int = 0
    bias: int = 0


class Routes(NamedTuple):
    """Which rows go to which expert. A row of the product is then a pair: a token and one of its experts."""

    expert_of: int
    pairs: int
    runs: int
    most_runs: int
    tiles: tuple[int, int]


def _tiles_for(rows: int) -> tuple[int, int]:
    return _FEW if rows <= 32 else _MANY


def product_defines(dtype: str, shape: tuple[int, int], group: int, tiles: tuple[int, int]) -> dict[str, int]:
    if shape[1] % 8:
        raise ValueError(f"on a GPU an expert's widths must be multiples of 8, not {shape[1]}")
    sizes = {"OUTPUTS": shape[0], "INPUTS": shape[1], "GROUP": group, "OUTPUT_TILES": tiles[0], "ROW_TILES": tiles[1]}
    return {"SCALAR": SCALAR_CODES[dtype], **sizes}


class ProductKernel:
    """For matrices of one shape, [outputs, inputs]. `group` is 0 unless they are 4-bit."""

    def __init__(self, device: Device, dtype: str, shape: tuple[int, int], group: int, scratch: int = 0) -> None:
        """`scratch` holds the inputs of a reordered matrix."""
        self._outputs, self._scratch = shape[0], scratch
        defines = {tiles: product_defines(dtype, shape, group, tiles) for tiles in (_FEW, _MANY)}
        self._kernels = {tiles: device.kernel("product.cu", "product", each) for tiles, each in defines.items()}
        self._reorder = device.kernel("product.cu", "reorder", defines[_FEW])

    def __call__(
        self,
        rows: int,
        x: int,
        matrix: Matrix,
        out: int,
        routes: Routes | None = None,
        fan_out: int = 1,
        wide: bool = False,
    ) -> None:
        """`fan_out` rows in a row read one row of `x`. A `wide` result is fp32."""
        routes = routes or Routes(0, 0, 0, -(-rows // (8 * _tiles_for(rows)[1])), _tiles_for(rows))
        if matrix.order:
            self._reorder(rows, _THREADS, x, matrix.order, routes.expert_of, fan_out, self._scratch)
            x, fan_out = self._scratch, 1
        blocks = routes.most_runs * -(-self._outputs // (16 * routes.tiles[0]))
        weights, outs = (matrix.weights, matrix.scales, matrix.zeros, matrix.bias), (0, out) if wide else (out, 0)
        self._kernels[routes.tiles](blocks, _THREADS, x, *weights, rows, routes.runs, routes.pairs, fan_out, *outs)


def router_defines(dtype: str, experts: int, chosen: int, normalise: bool) -> dict[str, int]:
    return {"SCALAR": SCALAR_CODES[dtype], "EXPERTS": experts, "CHOSEN": chosen, "NORMALISE": int(normalise)}


class RouterKernels:
    def __init__(self, device: Device, defines: dict[str, int], max_tokens: int) -> None:
        self._experts, self._chosen = defines["EXPERTS"], defines["CHOSEN"]
        self._route, self._group, self._combine = (
            device.kernel("experts.cu", name, defines) for name in ("route", "group", "combine")
        )
        pairs = max_tokens * self._chosen
        self._expert_of, self._shares, self._pairs = (device.allocate(4 * pairs) for _ in range(3))
        self._runs = device.allocate(12 * pairs)

    def route(self, tokens: int, step: int, logits: int) -> Routes:
        pairs = tokens * self._chosen
        tiles = _tiles_for(pairs // self._experts)
        run_size = 8 * tiles[1]
        most_runs = min(pairs, pairs // run_size + self._experts)
        self._route(tokens, 32, logits, self._expert_of, self._shares)
        self._group(1, _GROUPING_THREADS, step, self._expert_of, run_size, most_runs, self._pairs, self._runs)
        return Routes(self._expert_of, self._pairs, self._runs, most_runs, tiles)

    def combine(self, shape: tuple[int, int], step: int, by_pair: int, out: int) -> None:
        self._combine(shape[0], _THREADS, step, by_pair, self._shares, shape[1], out)
