"""LoRA adapters that are chosen for each request."""
