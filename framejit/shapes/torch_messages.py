"""Keeps what torch says and raises during inference away from the user, in this thread only."""

from __future__ import annotations

import contextlib
import logging
import threading
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

from framejit.shapes.contract import CannotInfer, NeedsData
from framejit.support import interrupts
from framejit.torch_internals.sym_nodes import LOGGERS, needs_data

_PROGRAMMING_ERRORS = (AssertionError, AttributeError, ImportError, KeyError, NameError, TypeError)
# Here only the functions named `call...` hand an operator's arguments to torch, which may refuse them in any way.
_OWN_LOGIC = {
    *(f"framejit.shapes.{name}" for name in ("examples", "inference", "numbers", "probes", "scope", "signatures")),
    *("framejit.shapes.solver", "framejit.shapes.spelling"),
    *("framejit.torch_internals.shape_env", "framejit.torch_internals.tensors"),
}


class _Silence(threading.local):
    """Acts as a logging filter, and as the message pattern of a warnings filter."""

    active = False

    def filter(self, record: logging.LogRecord) -> bool:
        return not self.active

    def match(self, message: str) -> bool:
        return self.active


_silence = _Silence()
_IGNORE: Any = ("ignore", _silence, Warning, None, 0)
for _name in LOGGERS:
    logging.getLogger(_name).addFilter(_silence)


def is_our_fault(error: Exception) -> bool:
    """Whether inference's own code is wrong, or assumes something of torch that this release has changed."""
    if not isinstance(error, _PROGRAMMING_ERRORS):
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames):
        if (module := frame.f_globals.get("__name__", "")).startswith("framejit."):
            return module in _OWN_LOGIC and not frame.f_code.co_name.startswith("call")
    return False


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Drop warnings, and turn torch's errors into CannotInfer or NeedsData.

    `warnings.catch_warnings` would affect other threads, and show again what has been shown once.
    """
    filters: Any = warnings._get_filters() if hasattr(warnings, "_get_filters") else warnings.filters
    was_active, _silence.active = _silence.active, True
    filters.insert(0, _IGNORE)
    try:
        yield
    except (CannotInfer, MemoryError):
        raise
    except Exception as error:
        if is_our_fault(error) or interrupts.is_from_another_thread(error):
            raise
        refusal = NeedsData if needs_data(error) else CannotInfer
        summary = str(error).strip().partition("\n")[0]
        raise refusal(f"{type(error).__name__}: {summary}") from error
    finally:
        _silence.active = was_active
        with contextlib.suppress(ValueError):  # someone reset the filters
            filters.remove(_IGNORE)
