"""The routes that RL and distillation trainers use, under vLLM's names."""
