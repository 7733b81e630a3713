"""The signatures of this folder's kernels, and the constants that they share with Python."""

from typing import NamedTuple

from logitrt.plugins.cuda.kernel import SCALAR, Input, KernelSpec, Output, Parameter
from logitrt.plugins.cuda.source import KernelSource
from logitrt.utils.structs import int32_struct

FORMAT_CODES = {"float": 0, "int4": 1, "fp8": 2, "mxfp4": 3}  # by a `LinearFormat`'s kind
_FORMAT_CONSTANTS = {"UNPACKED" if kind == "float" else kind.upper(): code for kind, code in FORMAT_CODES.items()}

# The rows that one block multiplies by one expert's matrix: `count` of the sorted pairs, from `first` on.
EXPERT_RUN = int32_struct("expert", "first", "count")


class Tile(NamedTuple):
    """The part of a GEMM's output that one block computes, and what the block needs for that."""

    outputs: int
    rows: int
    threads: int
    shared_bytes: int


_GEMM_PARAMETERS: dict[str, Parameter] = {
    "x": Input(SCALAR),
    "weights": Input(SCALAR, "uint8"),
    "scales": Input(SCALAR, "float32", "uint8", optional=True),
    "zeros": Input("uint8", optional=True),
    "bias": Input(SCALAR, optional=True),
    "num_rows": int,
    "inputs": int,
    "outputs": int,
    "runs": Input(EXPERT_RUN, optional=True),
    "sorted_pairs": Input("int32", optional=True),
    "fan_out": int,
    "out": Output(SCALAR, "float32"),
    "fp32_out": bool,
}

GEMM_CU = KernelSource("gemm/gemm.cu", structs={"ExpertRun": EXPERT_RUN}, constants=_FORMAT_CONSTANTS)
GEMM_PACKED_CU = KernelSource("gemm/gemm_packed.cu", structs={"ExpertRun": EXPERT_RUN}, constants=_FORMAT_CONSTANTS)

# Each file has a kernel for each of its tiles, listed here from the largest down.
# None may need over 99 KiB of shared memory, which is all that a block can have on sm_86, sm_89 and sm_120.
TILES = {
    GEMM_CU: (
        Tile(outputs=128, rows=128, threads=256, shared_bytes=96 * 1024),
        Tile(outputs=64, rows=64, threads=128, shared_bytes=48 * 1024),
        Tile(outputs=32, rows=16, threads=128, shared_bytes=48 * 1024),
    ),
    GEMM_PACKED_CU: (
        Tile(outputs=128, rows=128, threads=256, shared_bytes=96 * 1024),
        Tile(outputs=32, rows=32, threads=256, shared_bytes=36 * 1024),
        Tile(outputs=16, rows=16, threads=256, shared_bytes=10 * 1024),
        Tile(outputs=16, rows=8, threads=256, shared_bytes=5 * 1024),
    ),
}
GEMMS = {
    (source, tile): KernelSpec(source, f"gemm_{tile.outputs}x{tile.rows}", _GEMM_PARAMETERS)
    for source, tiles in TILES.items()
    for tile in tiles
}

REORDER_CU = KernelSource("gemm/reorder.cu")
REORDER = KernelSpec(
    REORDER_CU,
    "reorder",
    {
        "x": Input(SCALAR),
        "width": int,
        "orders": Input("int32"),
        "expert_ids": Input("int32", optional=True),
        "fan_out": int,
        "out": Output(SCALAR),
    },
)
