"""Per-request LoRA adapters on a GPU."""
