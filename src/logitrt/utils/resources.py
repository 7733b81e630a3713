"""The processors and memory that this process may really use. A container's limits are not the machine's."""

import ctypes
import os
import platform
from pathlib import Path

import psutil

_CGROUP_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")  # psutil reports only the machine's memory


def free_memory() -> int:
    """In bytes."""
    available = psutil.virtual_memory().available
    try:
        limit = int(_CGROUP_MEMORY_LIMIT.read_text())
    except (OSError, ValueError):  # there is no such file, or it says "max"
        return available
    # The cgroup's own count, memory.current, includes the page cache, which the system frees on demand.
    used = psutil.Process().memory_info().rss
    return min(available, limit - used)


def most_memory() -> int:
    """The bytes that this process could still take without being killed, even if it would then be slow."""
    if platform.system() == "Darwin":  # it compresses other programs' memory, and grows its swap on demand
        return psutil.virtual_memory().total
    return free_memory() + psutil.swap_memory().free


def size_text(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:,.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:,.1f} MiB"


def release_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MB for reuse, and most weights are that small. This gives them back."""
    if platform.system() == "Linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)


def thread_count(limit: int = 1024) -> int:
    """`OMP_NUM_THREADS` if it is set. Otherwise, the physical cores that this process may use, up to `limit`."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdecimal() and int(requested) > 0:
        return int(requested)
    import joblib  # imported late, since a GPU back end never needs it

    allowed = joblib.cpu_count()  # follows the affinity mask and a container's quota, but counts hyperthreads
    physical = psutil.cpu_count(logical=False) or allowed
    return min(allowed, physical, limit)
