"""How glibc gives memory to CPU tensors. With any other C library, all of this does nothing."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h


@contextmanager
def tensors_off_the_heap(enabled: bool) -> Iterator[None]:
    """While inside, have glibc map each CPU tensor of 512 KB or more on its own, so that freeing it really frees it.

    In the heap, small things that live long, such as a checkpointed forward's graph, land between freed tensors and
    keep them from being reused. Mapping costs page faults, so use it only where memory piles up.
    """
    libc = ctypes.CDLL(None)
    mallopt = libc.mallopt if enabled and hasattr(libc, "malloc_trim") else None
    if mallopt:
        libc.malloc_trim(0)  # what the last backward pass left free would lie idle meanwhile
        mallopt(M_MMAP_THRESHOLD, 2**19)
    try:
        yield
    finally:
        if mallopt:
            mallopt(M_MMAP_THRESHOLD, 2**25)  # where glibc's own adaptive threshold ends up
            mallopt(M_TRIM_THRESHOLD, 2**30)  # or each block of the backward pass would fault its memory in again
