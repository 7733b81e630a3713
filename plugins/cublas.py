"""Matrix products through cuBLASLt, accumulated in fp32.

Split-K is ruled out. That is what makes a row's bits the same at every number of rows, and it costs nothing measurable.
"""

import numpy as np

from logitrt.plugins.arrays import Array
from logitrt.plugins.cuda import CudaDevice

_WORKSPACE_BYTES = 1024  # too little for any algorithm that keeps partial sums
_HEURISTIC_BYTES = 96  # a cublasLtMatmulHeuristicResult_t, which starts with its algorithm


class Cublas:
    def __init__(self, device: CudaDevice) -> None:
        from nvmath import CudaDataType
        from nvmath.bindings import cublas, cublasLt

        self._device, self._lt = device, cublasLt
        self._types = {
            "float32": CudaDataType.CUDA_R_32F,
            "float16": CudaDataType.CUDA_R_16F,
            "bfloat16": CudaDataType.CUDA_R_16BF,
        }
        self._one, self._zero = np.ones(1, np.float32), np.zeros(1, np.float32)
        self._layouts: dict[tuple[str, int, int], int] = {}
        self._workspace = device.allocate(_WORKSPACE_BYTES)
        self._handle = handle = cublasLt.create()
        device.on_close(lambda: cublasLt.destroy(handle))
        self._operation = operation = cublasLt.matmul_desc_create(
            cublas.ComputeType.COMPUTE_32F, self._types["float32"]
        )
        device.on_close(lambda: cublasLt.matmul_desc_destroy(operation))
        transpose = np.array([cublas.Operation.T], np.int32)
        cublasLt.matmul_desc_set_attribute(operation, cublasLt.MatmulDescAttribute.TRANSA, transpose.ctypes.data, 4)

        self._algorithms: dict[tuple[int, ...], Array] = {}
        self._preference = preference = cublasLt.matmul_preference_create()
        device.on_close(lambda: cublasLt.matmul_preference_destroy(preference))
        for attribute, value in (
            (cublasLt.MatmulPreferenceAttribute.MAX_WORKSPACE_BYTES, np.array([_WORKSPACE_BYTES], np.uint64)),
            (
                cublasLt.MatmulPreferenceAttribute.REDUCTION_SCHEME_MASK,
                np.array([cublasLt.ReductionScheme.NONE], np.uint32),
            ),
        ):
            cublasLt.matmul_preference_set_attribute(preference, attribute, value.ctypes.data, value.nbytes)

    def _algorithm(self, *layouts: int) -> int:
        if layouts not in self._algorithms:
            result, found = np.zeros(_HEURISTIC_BYTES // 8, np.uint64), np.zeros(1, np.int32)
            asked = (self._handle, self._operation, *layouts, self._preference, 1)
            self._lt.matmul_algo_get_heuristic(*asked, result.ctypes.data, found.ctypes.data)
            if not found[0]:
                raise RuntimeError("cuBLASLt has no algorithm without split-K for one of this model's products")
            self._algorithms[layouts] = result
        return self._algorithms[layouts].ctypes.data

    def _layout(self, dtype: str, rows: int, columns: int) -> int:
        """cuBLAS is column-major, so it sees our [rows, columns] as their transpose."""
        key = (dtype, rows, columns)
        if key not in self._layouts:
            layout = self._layouts[key] = self._lt.matrix_layout_create(self._types[dtype], columns, rows, columns)
            self._device.on_close(lambda: self._lt.matrix_layout_destroy(layout))
        return self._layouts[key]

    def linear(self, x: int, weight: int, out: int, shape: tuple[int, int, int], dtype: str, out_dtype: str) -> None:
        """out [rows, outputs] = x [rows, inputs] times the transpose of weight [outputs, inputs]."""
        rows, inputs, outputs = shape
        a = (weight, self._layout(dtype, outputs, inputs))
        b = (x, self._layout(dtype, rows, inputs))
        c = (out, self._layout(out_dtype, rows, outputs))
        alpha, beta = self._one.ctypes.data, self._zero.ctypes.data
        algorithm = self._algorithm(a[1], b[1], c[1], c[1])
        scratch = (self._workspace, _WORKSPACE_BYTES)
        self._lt.matmul(
            self._handle, self._operation, alpha, *a, *b, beta, *c, *c, algorithm, *scratch, self._device.stream
        )
