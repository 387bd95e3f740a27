"""Whether this process may run code that it has generated. LLVM aborts the process if it tries in vain."""

from __future__ import annotations

import ctypes
import functools
import mmap
import warnings

from framejit.support.errors import FramejitWarning


def is_allowed() -> bool:
    """Asked for each graph, since a process can give up the right at any time."""
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) as page:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
        refused = ctypes.pythonapi.mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), mmap.PROT_READ | mmap.PROT_EXEC)
    if refused:
        _warn_once()
    return not refused


@functools.cache
def _warn_once() -> None:
    message = (
        "this process may not make memory executable, as under systemd's MemoryDenyWriteExecute, "
        "so framejit generates no kernels and runs each graph's operators through ATen"
    )
    warnings.warn(message, FramejitWarning, 2)
