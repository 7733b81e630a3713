"""Reads other libraries' arrays through DLPack. NumPy's `from_dlpack` takes neither bfloat16 nor GPU memory."""

import ctypes
import math
from typing import Any

import numpy as np

from logitrt.build.weights.tensors import ArrayTensor, Tensor, largest_magnitude
from logitrt.utils.arrays import STORED_DTYPES, Array

_CPU, _CUDA, _PINNED = 1, 2, 3  # DLPack's device types
_DTYPES = {  # by type code and bits
    (2, 32): "float32",
    (2, 16): "float16",
    (4, 16): "bfloat16",
    (10, 8): "float8_e4m3fn",
    (14, 8): "uint8",  # E8M0, read as its exponent's bits
    (1, 8): "uint8",
    (0, 8): "int8",
    (0, 32): "int32",
    (0, 64): "int64",
}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class BorrowedTensor:
    """A `Tensor` in another library's memory.

    Its capsule is never marked as consumed, so dropping this object hands the memory back to its owner.
    """

    def __init__(self, name: str, array: Any, **dlpack_options: Any) -> None:
        self.name = name
        self._array = array
        self._capsule = array.__dlpack__(**dlpack_options)
        view = DLTensor.from_address(_capsule_pointer(self._capsule, b"dltensor"))
        if (view.code, view.bits) not in _DTYPES or view.lanes != 1:
            dtype = getattr(array, "dtype", "of another type")
            raise ValueError(f"it is {dtype}, and weights must be F32, F16 or BF16")
        self.dtype = STORED_DTYPES[_DTYPES[view.code, view.bits]]
        self.shape: tuple[int, ...] = tuple(view.shape[: view.ndim])
        contiguous_strides = tuple(math.prod(self.shape[axis + 1 :]) for axis in range(view.ndim))
        self._strides = tuple(view.strides[: view.ndim]) if view.strides else contiguous_strides
        self.address: int = (view.data or 0) + view.byte_offset
        self._on_host = view.device_type in (_CPU, _PINNED)
        on_our_gpu = view.device_type == _CUDA and view.device_id == 0
        self.is_packed_on_our_gpu = on_our_gpu and self._strides == contiguous_strides

    def is_same_memory(self, other: object) -> bool:
        return (
            isinstance(other, BorrowedTensor)
            and self.address == other.address
            and self.shape == other.shape
            and self.dtype == other.dtype
            and self._strides == other._strides
        )

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """Describes the elements as unsigned integers, since this interface has no name for bfloat16."""
        itemsize = self.dtype.itemsize
        return {
            "version": 3,
            "data": (self.address, True),  # read-only
            "shape": self.shape,
            "strides": tuple(stride * itemsize for stride in self._strides),
            "typestr": f"<u{itemsize}",
        }

    def map(self) -> Array:
        """A view of host memory, or a copy of GPU memory."""
        on_host = self if self._on_host else BorrowedTensor(self.name, self._array, dl_device=(_CPU, 0), copy=True)
        if not on_host._on_host:
            raise ValueError(f"{self.name} cannot be copied from its device; move it to the CPU")
        return np.asarray(on_host).view(self.dtype)

    def largest_magnitude(self) -> float:
        """The array's own library finds it if it can, so that nothing leaves a GPU. A NaN shows in its extremes."""
        if not (hasattr(self._array, "min") and hasattr(self._array, "max")):
            return largest_magnitude(self.map())
        return float(np.abs([float(self._array.min()), float(self._array.max())]).max())


def borrow(name: str, array: Any) -> Tensor:
    if isinstance(array, np.ndarray):
        return ArrayTensor(name, array)
    if not hasattr(array, "__dlpack__"):
        raise ValueError(f"{name} must be a NumPy or DLPack array, not {type(array).__name__}")
    try:
        return BorrowedTensor(name, array.detach() if hasattr(array, "detach") else array)
    except Exception as error:  # other libraries raise many kinds
        raise ValueError(f"{name} cannot be read: {error}") from None
