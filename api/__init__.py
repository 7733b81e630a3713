"""What users touch: `LLM`, its parameters and results, and the commands."""
