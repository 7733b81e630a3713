"""The signatures of this folder's kernels, and the constants and structs that they share with Python."""

from logitrt.plugins.batch import NO_STATE
from logitrt.plugins.cuda.kernel import SCALAR, Input, KernelSpec, Output, Parameter
from logitrt.plugins.cuda.source import KernelSource
from logitrt.utils.structs import int32_struct

THREADS = 128
ONE_TOKEN_THREADS = 512
KEY_LANES = 8  # the lanes that share a column of a matrix
OWN_COLUMNS = 2  # how many columns those lanes hold
BLOCK_COLUMNS = THREADS // KEY_LANES * OWN_COLUMNS
GATE_SIZE = 4  # a head's decay and rate, padded to one 16-byte copy

# A plan is a header, and then an array of each of the other three structs.
PLAN_HEADER = int32_struct("num_tokens", "num_sequences")
ORIGIN = int32_struct("first_token", "source")  # of a token's sequence
SEQUENCE = int32_struct("first_token", "source", "end_token", "first_keep", "end_keep")
KEEP = int32_struct("token", "slot")  # a snapshot or a target: the state after the token goes to the slot

DELTA_NET_CU = KernelSource(
    "delta_net/delta_net.cu",
    structs={"PlanHeader": PLAN_HEADER, "Origin": ORIGIN, "Sequence": SEQUENCE, "Keep": KEEP},
    constants={
        "THREADS": THREADS,
        "ONE_TOKEN_THREADS": ONE_TOKEN_THREADS,
        "KEY_LANES": KEY_LANES,
        "OWN_COLUMNS": OWN_COLUMNS,
        "BLOCK_COLUMNS": BLOCK_COLUMNS,
        "GATE_SIZE": GATE_SIZE,
        "NO_STATE": NO_STATE,
    },
)

_PLAN = Input("int32", c_type="StatePlan")  # from `pack_states`
_INPUTS: dict[str, Parameter] = {
    "plan": _PLAN,
    "qkv": Input(SCALAR),
    "decay": Input(SCALAR),
    "conv": Input("float32"),
    "log_rate": Input("float32"),
    "time_bias": Input("float32"),
    "unit_eps": float,
}
_RESULT: dict[str, Parameter] = {"state_norm": Input("float32"), "norm_eps": float, "out": Output(SCALAR)}

CONVOLVE = KernelSpec(
    DELTA_NET_CU,
    "delta_convolve",
    _INPUTS
    | {"states": Input("float32"), "keys": Output("float32"), "values": Output("float32"), "gates": Output("float32")},
)
RECUR = KernelSpec(
    DELTA_NET_CU,
    "delta_recur",
    {
        "plan": _PLAN,
        "qkv": Input(SCALAR),
        "keys": Input("float32"),
        "gates": Input("float32"),
        "values": Output("float32"),
        "states": Output("float32"),
    },
)
NORM = KernelSpec(DELTA_NET_CU, "delta_norm", {"plan": _PLAN, "read": Input("float32")} | _RESULT)
ONE_TOKEN = KernelSpec(
    DELTA_NET_CU, "delta_one_token", _INPUTS | {"states": Output("float32"), "arrivals": Output("uint32")} | _RESULT
)
