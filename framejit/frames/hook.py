"""The Python side of the frame hook.

For a frame that it intercepts, the hook asks `runner.entry(code)` for a cache (None leaves the frame to CPython) and
calls `cache(function, *parameters)`, with itself turned off. The answer is the frame's result, RUN_ORIGINAL, or a
Suspension, which `runner.finish` turns into the result or another Suspension. All that runs with signals held back.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch

from framejit.frames import _hook
from framejit.frames._hook import Entry, call_intercepting, call_reaching_modules, call_users, forget_caches, hurrying
from framejit.support import marks
from framejit.torch_internals import dynamo

__all__ = [
    "MODULE_ENTRIES",
    "RUN_ORIGINAL",
    "Entry",
    "Failure",
    "Suspension",
    "call_intercepting",
    "call_reaching_modules",
    "call_users",
    "forget_caches",
    "hurrying",
]

RUN_ORIGINAL: Any = object()


class Suspension:
    """A frame that has stopped before its end."""

    __slots__ = ()


class Failure(Suspension):
    """A segment that has done nothing, because of `error`. `resolve(error, values)` gives what follows."""

    __slots__ = ("error", "resolve", "values")

    def __init__(self, resolve: Callable[[BaseException, list[Any]], Any], error: BaseException) -> None:
        self.resolve, self.error = resolve, error

    def at(self, *values: Any) -> Self:
        """A segment does not have the values of the frames at its start, so its caller adds them."""
        self.values = list(values)
        return self

    def take_error(self) -> BaseException:
        error = self.error
        del self.error  # or its traceback would hold this
        return error


# Nothing is intercepted in or below a frame from these: disabled functions, torch.compile's machinery and imports.
_OPAQUE_FILES = (marks.disabled.__code__.co_filename, dynamo.DIRECTORY, "<frozen importlib")
MODULE_ENTRIES = (torch.nn.Module.__call__.__code__.co_name, "forward")

_hook.configure(RUN_ORIGINAL, Suspension, Failure, _OPAQUE_FILES, dynamo.frame_callback, MODULE_ENTRIES, torch.Tensor)
