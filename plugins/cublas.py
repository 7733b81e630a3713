"""Matrix products through cuBLASLt, accumulated in fp32."""

import numpy as np

from logitrt.plugins.cuda import CudaDevice

_WORKSPACE_BYTES = 2**22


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
        scratch = (self._workspace, _WORKSPACE_BYTES)
        self._lt.matmul(self._handle, self._operation, alpha, *a, *b, beta, *c, *c, 0, *scratch, self._device.stream)
