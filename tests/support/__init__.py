"""Fixtures' building blocks: tiny checkpoints, references, and stand-ins for a GPU."""
