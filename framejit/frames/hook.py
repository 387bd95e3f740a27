"""The Python side of the frame hook.

For a frame that it intercepts, the hook asks `runner.entry(code)` for a cache (None leaves the frame to CPython) and
calls `cache(function, *parameters)`, with itself turned off. The answer is the frame's result, RUN_ORIGINAL, or a
Suspension, which `runner.finish` turns into the result.
"""

from __future__ import annotations

from framejit.frames import _hook
from framejit.frames._hook import Entry, call_intercepting, forget_caches
from framejit.support import marks
from framejit.support.marks import RUN_ORIGINAL
from framejit.torch_internals import dynamo

__all__ = ["RUN_ORIGINAL", "Entry", "Suspension", "call_intercepting", "forget_caches"]


class Suspension:
    """A frame that has stopped before its end."""

    __slots__ = ()


# Nothing is intercepted in or below a frame from these: disabled functions, torch.compile's machinery and imports.
_OPAQUE_FILES = (marks.disabled.__code__.co_filename, dynamo.DIRECTORY, "<frozen importlib")

_hook.configure(RUN_ORIGINAL, Suspension, _OPAQUE_FILES, dynamo.frame_callback)
