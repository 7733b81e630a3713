"""Answers in harmony, gpt-oss's chat format."""
