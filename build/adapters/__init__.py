"""PEFT LoRA adapters: reading them, to merge into a model or to apply per request."""
