"""Takes a trainer's named arrays. Those that it streams are copied to a file, since it may reuse their memory."""

import math
import mmap
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import BinaryIO

import numpy as np

from logitrt.build.weights.dlpack import borrow
from logitrt.build.weights.tensors import ArrayTensor, Tensor, in_batches
from logitrt.utils.arrays import round_up
from logitrt.utils.files import explain_full_disk

_ALIGNMENT = 64
_FORMS = "new weights must be a checkpoint folder, a mapping of at least one name to an array, or (name, array) pairs"


def take_arrays(source: object) -> dict[str, Tensor]:
    """Whatever a stream raises reaches the caller as it is."""
    pairs = source.items() if isinstance(source, Mapping) else source
    if not isinstance(pairs, Iterable):
        raise ValueError(_FORMS)
    if isinstance(pairs, Collection):  # its arrays all exist at once, so they are read in place
        return {tensor.name: tensor for tensor in _borrow_each(pairs)}
    return _spool(_borrow_each(pairs))


def _borrow_each(pairs: Iterable[object]) -> Iterator[Tensor]:
    names = set()
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
            raise ValueError(_FORMS)
        if pair[0] in names:
            raise ValueError(f"the new weights have {pair[0]} twice")
        names.add(pair[0])
        yield borrow(*pair)
        del pair  # or it would outlive the making of the next
    if not names:
        raise ValueError(_FORMS)


def _spool(tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    """The file has no name, so it goes when the last of the results does, or when the process dies."""
    layout = {}
    with TemporaryFile(prefix="logitrt-update-") as file:
        for tensor in tensors:
            if tensor.dtype.hasobject:
                raise ValueError(f"{tensor.name} is {tensor.dtype}; weights must be F32, F16 or BF16")
            layout[tensor.name] = (tensor.dtype, tensor.shape, _append(file, tensor))
            del tensor
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return {
        name: ArrayTensor(name, np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape))
        for name, (dtype, shape, offset) in layout.items()
    }


def _append(file: BinaryIO, tensor: Tensor) -> int:
    """Returns the tensor's offset."""
    end = file.tell()
    offset = round_up(end + 1, _ALIGNMENT)  # never 0, because an empty file cannot be mapped
    array = np.atleast_1d(tensor.map())
    with explain_full_disk(Path(gettempdir()), "the weights have not changed; free some space, or set TMPDIR"):
        file.write(bytes(offset - end))
        for batch in in_batches(array) if array.size else ():
            file.write(np.ascontiguousarray(batch).reshape(-1).view(np.uint8).data)
        file.flush()
    return offset
