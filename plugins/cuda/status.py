"""The CUDA driver's statuses, as exceptions."""

from typing import Any


class CudaError(RuntimeError):
    pass


class CudaMemoryError(CudaError):
    pass


def call(function: Any, *arguments: object) -> Any:
    """Calls a cuda-python function, which returns a status and then its results. Raises if the status is an error."""
    status, *results = function(*arguments)
    if status.value != 0:
        error_type = CudaMemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else CudaError
        raise error_type(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results
