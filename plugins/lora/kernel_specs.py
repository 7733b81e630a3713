"""The signatures of this folder's kernels, and the constants and structs that they share with Python."""

from logitrt.plugins.cuda.kernel import SCALAR, Input, KernelSpec, Output, Parameter
from logitrt.plugins.cuda.source import KernelSource
from logitrt.utils.structs import int32_struct

THREADS = 256
TILE_ROWS = 16  # a tile is this many rows of a step, which all have one adapter
GROUP_RANKS = 16  # a part's rank is padded with zeros to whole groups
CHUNK = 32  # how many inputs or outputs a warp takes at once. The rows of A are padded with zeros to whole chunks
MAX_PARTS = 3
NO_ROW = -1  # fills a tile that has too few rows
MATRIX_UNIT = 16  # elements. Offsets count these, so int32 is enough for any adapter

# A `LoraPart` in a slot. Its A is [groups, GROUP_RANKS, padded inputs], and its B is [groups, outputs, GROUP_RANKS].
# The groups of a linear's parts are numbered end to end. A part that is not used is all zeros.
SLOT_PART = int32_struct("first_output", "end_output", "first_group", "end_group", "a_at", "b_at")

_SHARED_PARAMETERS: dict[str, Parameter] = {
    "plan": Input("int32", c_type="TilePlan"),  # from `plan_tiles`
    "parts": Input(SLOT_PART),  # the linear's, in the first slot
    "parts_per_slot": int,
    "matrices": Input(SCALAR),
    "elements_per_slot": int,
    "max_groups": int,  # that the linear can have
}

LORA_CU = KernelSource(
    "lora/lora.cu",
    structs={"SlotPart": SLOT_PART},
    constants={
        "THREADS": THREADS,
        "TILE_ROWS": TILE_ROWS,
        "GROUP_RANKS": GROUP_RANKS,
        "CHUNK": CHUNK,
        "MAX_PARTS": MAX_PARTS,
        "NO_ROW": NO_ROW,
        "MATRIX_UNIT": MATRIX_UNIT,
    },
)
SHRINK = KernelSpec(
    LORA_CU, "lora_shrink", _SHARED_PARAMETERS | {"x": Input(SCALAR), "inputs": int, "shrunk": Output(SCALAR)}
)
EXPAND = KernelSpec(
    LORA_CU, "lora_expand", _SHARED_PARAMETERS | {"shrunk": Input(SCALAR), "outputs": int, "out": Output(SCALAR)}
)
