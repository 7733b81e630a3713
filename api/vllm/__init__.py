"""vLLM's names and habits, as a thin layer over `logitrt.LLM`. Users import it as `logitrt.vllm`."""
