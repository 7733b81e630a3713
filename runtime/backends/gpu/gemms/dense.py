"""Decides at load which dense GEMMs run in cuBLASLt, and which in our custom kernel. Timings play no part in it."""

import logging
from collections.abc import Mapping, Sequence

from logitrt.plugins.cuda.array import DeviceArray
from logitrt.plugins.cuda.driver import CudaDevice
from logitrt.plugins.gemm.cublas import Cublas, GemmShape
from logitrt.plugins.gemm.cuda import GemmKernel, Matrix
from logitrt.runtime.backends.gpu.gemms.probe import PROBE_ROWS, open_probe

logger = logging.getLogger("logitrt")
# With fewer outputs cuBLASLt may take a matrix-vector kernel, whose order of summation changes with the rows.
_MIN_CUBLAS_OUTPUTS = 8


class DenseGemms:
    """cuBLASLt is the default. The custom kernel serves the sizes at which it has no algorithm without split-K,
    and the shapes that have only a few outputs.

    With `deterministic`, a row must get the same bits at every size. If cuBLASLt fails that for some shape,
    it keeps only the sizes at which its bits equal the custom kernel's, and the custom kernel serves the rest.
    """

    def __init__(self, device: CudaDevice, cublas: Cublas, deterministic: bool = False) -> None:
        self._device = device
        self._cublas = cublas
        self._deterministic = deterministic
        self._custom_kernels: dict[GemmShape, GemmKernel] = {}  # only for the shapes that need one
        self._cublas_sizes: dict[GemmShape, list[int]] = {}

    def prepare(self, sizes_by_shape: Mapping[GemmShape, Sequence[int]]) -> None:
        """Takes the numbers of rows at which each shape will run, in rising order."""
        replaced = []
        for shape, sizes in sizes_by_shape.items():
            if shape.outputs < _MIN_CUBLAS_OUTPUTS:
                self._cublas_sizes[shape] = []
                self._load_custom_kernel(shape)
                continue
            cublas_sizes = [size for size in sizes if self._cublas.has_algorithm(shape, size)]
            if self._deterministic and cublas_sizes:
                cublas_sizes = self._sizes_with_equal_bits(shape, sizes, cublas_sizes)
            self._cublas_sizes[shape] = cublas_sizes
            custom_sizes = [size for size in sizes if size not in cublas_sizes]
            if custom_sizes:
                self._load_custom_kernel(shape)
                where = f"{', '.join(map(str, custom_sizes))} rows" if cublas_sizes else "every size"
                replaced.append(f"{shape.outputs} x {shape.inputs} at {where}")
        if replaced:
            need = "keep deterministic=True" if self._deterministic else "do without split-K"
            logger.info("cuBLASLt cannot %s here, so a custom GEMM serves %s", need, "; ".join(replaced))

    def _sizes_with_equal_bits(self, shape: GemmShape, sizes: Sequence[int], cublas_sizes: list[int]) -> list[int]:
        """Those of `cublas_sizes` that cuBLASLt can keep under `deterministic`."""
        largest = sizes[-1]
        with open_probe(self._device, shape, largest) as probe:
            bits = {size: probe.bits(self._cublas.gemm, size) for size in cublas_sizes}
            serves_every_size = len(cublas_sizes) == len(sizes)
            if serves_every_size and all(bits[largest].endswith(each) for each in bits.values()):
                return cublas_sizes
            self._load_custom_kernel(shape)
            custom_bits = probe.bits(self._run_custom, min(largest, PROBE_ROWS))
            return [size for size in cublas_sizes if custom_bits.endswith(bits[size])]

    def _load_custom_kernel(self, shape: GemmShape) -> None:
        if shape not in self._custom_kernels:
            self._custom_kernels[shape] = GemmKernel(
                self._device, shape.dtype, outputs=shape.outputs, inputs=shape.inputs
            )

    def _run_custom(
        self, shape: GemmShape, *, num_rows: int, x: DeviceArray, weight: DeviceArray, out: DeviceArray
    ) -> None:
        self._custom_kernels[shape](num_rows=num_rows, x=x, matrix=Matrix(weight), out=out)

    def __call__(
        self, shape: GemmShape, *, num_rows: int, x: DeviceArray, weight: DeviceArray, out: DeviceArray
    ) -> None:
        if shape in self._custom_kernels and num_rows not in self._cublas_sizes[shape]:
            self._run_custom(shape, num_rows=num_rows, x=x, weight=weight, out=out)
        else:
            self._cublas.gemm(shape, num_rows=num_rows, x=x, weight=weight, out=out)
