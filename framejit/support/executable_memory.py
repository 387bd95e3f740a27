"""Whether this process may run code that it has generated. LLVM aborts the process if it tries in vain."""

from __future__ import annotations

import functools
import warnings

from framejit.support import system
from framejit.support.errors import FramejitWarning


def is_allowed() -> bool:
    """Asked for each graph, since a process can give up the right at any time."""
    if not (allowed := system.allows_executable_memory()):
        _warn_once()
    return allowed


@functools.cache
def _warn_once() -> None:
    message = (
        "this process may not make memory executable, as under systemd's MemoryDenyWriteExecute, "
        "so framejit generates no kernels and runs each graph's operators through ATen"
    )
    warnings.warn(message, FramejitWarning, 2)
