"""The exception being handled. A running generator has its own, and `sys.exception()` falls back on its consumer's."""

from __future__ import annotations

import ctypes
import sys

set_own = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyErr_SetHandledException", ctypes.pythonapi))


def own() -> BaseException | None:
    """What an `except` block saves, and puts back at its end."""
    shown = sys.exception()
    return None if shown is None or shown is consumers() else shown


def consumers() -> BaseException | None:
    """What shows while the innermost generator, or else the thread, is handling none."""
    if (shown := sys.exception()) is None:
        return None
    set_own(None)
    if (behind := sys.exception()) is not shown:
        set_own(shown)
    return behind
