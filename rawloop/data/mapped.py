"""Map a file into memory without keeping it open.

Before Python 3.13, `mmap` and so `numpy.memmap` hold a descriptor for each map. A run has a dozen maps for each
dataset, and macOS allows a process only 256 descriptors.
"""

import ctypes
import mmap
import os
import weakref
from pathlib import Path

import numpy as np

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_LIBC.mmap.restype = ctypes.c_void_p
_LIBC.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
MAP_FAILED = ctypes.c_void_p(-1).value


def mapped_array(path: Path, dtype: str) -> np.ndarray:
    """Return the file's values as a read-only array. The map lasts as long as the array or any view of it."""
    with path.open("rb") as file:
        if not (size := os.fstat(file.fileno()).st_size):
            return np.empty(0, dtype)
        address = _LIBC.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if address == MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    memory = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, _LIBC.munmap, address, size).atexit = False  # a thread may still be reading at exit
    return np.frombuffer(memoryview(memory).toreadonly(), dtype)
