"""The signatures of this folder's kernels, and the constants that they share with Python."""

from logitrt.plugins.batch import STEP_STRUCTS
from logitrt.plugins.cuda.kernel import SCALAR, STEP_PARAMETER, Input, KernelSpec, Output
from logitrt.plugins.cuda.source import KernelSource

THREADS = 256
ACTIVATION_CODES = {"silu": 0, "gelu": 1, "gelu_tanh": 2, "quick_gelu": 3, "relu": 4, "sigmoid": 5}

EMBED_CU = KernelSource("elementwise/embed.cu", structs=STEP_STRUCTS)
EMBED = KernelSpec(
    EMBED_CU,
    "embed",
    {
        "step": STEP_PARAMETER,
        "last_tokens": Input("int32"),
        "embedding": Input(SCALAR, optional=True),
        "table_width": int,
        "first_column": int,
        "scale": float,
        "position_embedding": Input("float32", optional=True),
        "width": int,
        "out": Output("float32"),
    },
)
APPLY_FEATURES = KernelSpec(
    EMBED_CU,
    "apply_features",
    {
        "step": STEP_PARAMETER,
        "features": Input("float32"),
        "feature_width": int,
        "first_column": int,
        "adds": bool,
        "width": int,
        "residual": Output("float32"),
    },
)

NORM_CU = KernelSource("elementwise/norm.cu", constants={"THREADS": THREADS})
ADD_NORM = KernelSpec(
    NORM_CU,
    "add_norm",
    {
        "residual": Input("float32", optional=True),
        "a": Input(SCALAR, optional=True),
        "a_bias": Input(SCALAR, optional=True),
        "b": Input(SCALAR, optional=True),
        "b_bias": Input(SCALAR, optional=True),
        "residual_scale": float,
        "factor": Input("float32", optional=True),
        "sum": Output("float32", optional=True),
        "norm_weight": Input("float32", optional=True),
        "norm_bias": Input("float32", optional=True),
        "eps": float,
        "width": int,
        "out": Output(SCALAR),
        "out_fp32": Output("float32", optional=True),
    },
)

ACTIVATION_CU = KernelSource(
    "elementwise/activation.cu",
    constants={"THREADS": THREADS} | {name.upper(): code for name, code in ACTIVATION_CODES.items()},
)
ACTIVATE = KernelSpec(
    ACTIVATION_CU,
    "activate",
    {
        "x": Input(SCALAR),
        "bias": Input(SCALAR, optional=True),
        "divisor": Input("float32", optional=True),
        "limit": float,
        "num_rows": int,
        "width": int,
        "out": Output(SCALAR),
    },
)
APPLY_GATE = KernelSpec(
    ACTIVATION_CU,
    "apply_gate",
    {
        "x": Input(SCALAR),
        "gate": Input(SCALAR),
        "gate_width": int,
        "kind": int,
        "num_rows": int,
        "width": int,
        "out": Output(SCALAR),
    },
)
SCALED_SUM = KernelSpec(
    ACTIVATION_CU,
    "scaled_sum",
    {"x": Input(SCALAR), "y": Input(SCALAR), "scale": float, "num_rows": int, "width": int, "out": Output(SCALAR)},
)
ADD_BIAS = KernelSpec(
    ACTIVATION_CU, "add_bias", {"x": Output(SCALAR), "bias": Input(SCALAR), "num_rows": int, "width": int}
)

CONVERT_CU = KernelSource("elementwise/convert.cu")
CONVERT = KernelSpec(
    CONVERT_CU,
    "convert",
    {
        "source": Input("float32", "float16", "bfloat16"),
        "row_stride": int,
        "column_stride": int,
        "num_rows": int,
        "width": int,
        "plus_one": bool,
        "out": Output(SCALAR),
    },
)
