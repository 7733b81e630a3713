"""From a Hugging Face checkpoint to an engine folder."""
