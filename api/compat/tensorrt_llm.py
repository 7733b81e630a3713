"""What becomes of the arguments that TensorRT-LLM takes and we have no use for. docs/migrating.md lists them."""

from logitrt.api.compat.rules import Rules, ignored, refused

ONE_DEVICE = "a model runs on one device; for more throughput, run a copy on each"

LLM_RULES: Rules = {
    **ignored("trust_remote_code", "guided_decoding_backend", "cuda_graph_config", "gather_generation_logits"),
    **refused(ONE_DEVICE, tensor_parallel_size=1, pipeline_parallel_size=1),
}
