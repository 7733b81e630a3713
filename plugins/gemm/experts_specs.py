"""The signatures of the kernels in experts.cu, and the constants that they share with Python."""

from logitrt.plugins.batch import STEP_STRUCTS
from logitrt.plugins.cuda.kernel import SCALAR, STEP_PARAMETER, Input, KernelSpec, Output
from logitrt.plugins.cuda.source import KernelSource
from logitrt.plugins.gemm.kernel_specs import EXPERT_RUN

SORT_THREADS = 512

EXPERTS_CU = KernelSource(
    "gemm/experts.cu", structs=STEP_STRUCTS | {"ExpertRun": EXPERT_RUN}, constants={"SORT_THREADS": SORT_THREADS}
)
CHOOSE_EXPERTS = KernelSpec(
    EXPERTS_CU,
    "choose_experts",
    {
        "router_logits": Input("float32"),
        "selection_bias": Input(SCALAR, "float32", optional=True),
        "fp32_bias": bool,
        "expert_scales": Input(SCALAR, "float32", optional=True),
        "fp32_scales": bool,
        "expert_ids": Output("int32"),
        "routing_weights": Output("float32"),
    },
)
SORT_BY_EXPERT = KernelSpec(
    EXPERTS_CU,
    "sort_by_expert",
    {
        "step": STEP_PARAMETER,
        "expert_ids": Input("int32"),
        "max_run_size": int,
        "max_runs": int,
        "sorted_pairs": Output("int32"),
        "runs": Output(EXPERT_RUN),
    },
)
COMBINE_EXPERTS = KernelSpec(
    EXPERTS_CU,
    "combine_experts",
    {
        "step": STEP_PARAMETER,
        "pair_outputs": Input(SCALAR),
        "routing_weights": Input("float32"),
        "width": int,
        "out": Output(SCALAR),
    },
)
