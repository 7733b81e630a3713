"""The place of `vllm.lora`."""
