"""Reads a checkpoint's quantised matrices into the layouts of `plugins/gemm/formats.py`."""
