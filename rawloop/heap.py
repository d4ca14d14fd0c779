"""How glibc gives memory to CPU tensors. With any other C library, all of this does nothing."""

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
MADV_PAGEOUT = 21  # from mman.h


@contextmanager
def tensors_off_the_heap(enabled: bool) -> Iterator[None]:
    """While inside, have glibc map each CPU tensor of 512 KB or more on its own, so that freeing it really frees it.

    In the heap, small things that live long, such as a checkpointed forward's graph, land between freed tensors and
    keep them from being reused. Mapping costs page faults, so use it only where memory piles up. A LOMO step of
    2,048 tokens on SmolLM2-135M is as fast with it, in three quarters of the memory.
    """
    if enabled:
        keep_tensors_off_the_heap()
    try:
        yield
    finally:
        if enabled and (libc := _glibc()):
            libc.mallopt(M_MMAP_THRESHOLD, 2**25)  # where glibc's own adaptive threshold ends up
            libc.mallopt(M_TRIM_THRESHOLD, 2**30)  # or each block of the backward pass would fault its memory in again


def keep_tensors_off_the_heap() -> None:
    """As `tensors_off_the_heap`, from now on."""
    if libc := _glibc():
        libc.malloc_trim(0)  # what the last backward pass left free would lie idle meanwhile
        libc.mallopt(M_MMAP_THRESHOLD, 2**19)


def page_out(tensor: Tensor) -> None:
    """Let go of the memory that reading a mapped tensor took. No value is lost: its next use reads it in again."""
    if tensor.is_cpu and (libc := _glibc()):
        before = tensor.data_ptr() % mmap.PAGESIZE
        libc.madvise(ctypes.c_void_p(tensor.data_ptr() - before), ctypes.c_size_t(before + tensor.nbytes), MADV_PAGEOUT)


def _glibc() -> Any:
    libc = ctypes.CDLL(None)
    return libc if hasattr(libc, "malloc_trim") else None
