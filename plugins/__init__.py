"""CUDA kernels, each with its launcher and a NumPy version that is both its reference and the CPU path."""
