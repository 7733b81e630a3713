"""The signatures of the kernels in attention.cu and slot_table.cu, and the constants that they share with Python."""

from logitrt.plugins.attention.tiles import (
    MERGE,
    NARROW_ROWS,
    NARROW_TILE,
    NO_MERGE,
    PARTIAL_EXTRA_FLOATS,
    SPAN,
    TO_CARRY,
    WIDE_TILE,
)
from logitrt.plugins.batch import STEP_STRUCTS
from logitrt.plugins.cuda.kernel import SCALAR, STEP_PARAMETER, Input, KernelSpec, Output
from logitrt.plugins.cuda.source import KernelSource

THREADS = 128
MAX_WRITE_THREADS = 512
PART_BYTES = 16384  # shared memory has two buffers of this size for K and V
PANEL_ROW_BYTES = 128  # in shared memory, a query row is padded to a multiple of this
QK_NORM_CODES = {None: 0, "head": 1, "whole": 2}

ATTENTION_CU = KernelSource(
    "attention/attention.cu",
    structs=STEP_STRUCTS | {"Span": SPAN, "WideTile": WIDE_TILE, "NarrowTile": NARROW_TILE, "Merge": MERGE},
    constants={
        "THREADS": THREADS,
        "MAX_WRITE_THREADS": MAX_WRITE_THREADS,
        "PART_BYTES": PART_BYTES,
        "PANEL_ROW_BYTES": PANEL_ROW_BYTES,
        "PARTIAL_EXTRA_FLOATS": PARTIAL_EXTRA_FLOATS,
        "NARROW_ROWS": NARROW_ROWS,
        "TO_CARRY": TO_CARRY,
        "NO_MERGE": NO_MERGE,
        "QK_NORM_NONE": QK_NORM_CODES[None],
        "QK_NORM_HEAD": QK_NORM_CODES["head"],
        "QK_NORM_WHOLE": QK_NORM_CODES["whole"],
    },
    # At higher levels ptxas moves loads earlier until every register is taken, and then has to spill a few.
    nvrtc_flags=("--ptxas-options=-O1",),
)

WRITE_KV = KernelSpec(
    ATTENTION_CU,
    "write_kv",
    {
        "step": STEP_PARAMETER,
        "qkv": Input(SCALAR),
        "norm_weight": Input("float32", optional=True),
        "norm_eps": float,
        "frequencies": Input("float32"),
        "rope_scale": float,
        "queries": Output(SCALAR),
        "kv_cache": Output(SCALAR),
        "latent": Input(SCALAR, optional=True),
        "query_growth": float,
    },
)
ATTEND_WIDE = KernelSpec(
    ATTENTION_CU,
    "attend_wide",
    {
        "step": STEP_PARAMETER,
        "kv_cache": Input(SCALAR),
        "slot_table": Input("int32"),
        "scale": float,
        "cap": float,
        "slopes": Input("float32"),
        "queries": Input(SCALAR),
        "carries": Output("float32", c_type="Partial"),
        "out": Output(SCALAR),
        "sinks": Input("float32", optional=True),
    },
)
ATTEND_NARROW = KernelSpec(
    ATTENTION_CU,
    "attend_narrow",
    {
        "step": STEP_PARAMETER,
        "kv_cache": Input(SCALAR),
        "slot_table": Input("int32"),
        "scale": float,
        "cap": float,
        "slopes": Input("float32"),
        "queries": Input(SCALAR),
        "carries": Input("float32", c_type="Partial"),
        "partials": Output("float32", c_type="Partial"),
        "out": Output(SCALAR),
        "sinks": Input("float32", optional=True),
    },
)
MERGE_SPLITS = KernelSpec(
    ATTENTION_CU,
    "merge_splits",
    {
        "step": STEP_PARAMETER,
        "partials": Input("float32", c_type="Partial"),
        "out": Output(SCALAR),
        "sinks": Input("float32", optional=True),
    },
)
ATTEND_ONE_TOKEN = KernelSpec(
    ATTENTION_CU,
    "attend_one_token",
    {
        "step": STEP_PARAMETER,
        "kv_cache": Output(SCALAR),
        "slot_table": Input("int32"),
        "scale": float,
        "cap": float,
        "slopes": Input("float32"),
        "qkv": Input(SCALAR),
        "norm_weight": Input("float32", optional=True),
        "norm_eps": float,
        "frequencies": Input("float32"),
        "rope_scale": float,
        "partials": Output("float32", c_type="Partial"),
        "arrivals": Output("uint32"),
        "out": Output(SCALAR),
        "sinks": Input("float32", optional=True),
        "latent": Input(SCALAR, optional=True),
        "query_growth": float,
    },
)

SLOT_TABLE_CU = KernelSource("attention/slot_table.cu", structs=STEP_STRUCTS)
EDIT_SLOT_TABLE = KernelSpec(SLOT_TABLE_CU, "edit_slot_table", {"step": STEP_PARAMETER, "slot_table": Output("int32")})
