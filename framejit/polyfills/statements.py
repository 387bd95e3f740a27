"""Parts of the `with` statement as plain functions. The decoder calls them, so CPython runs them too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def special_method(manager: Any, name: str) -> Any:
    """Bind `__enter__` or `__exit__`, as _PyObject_LookupSpecial does."""
    kind = type(manager)
    for base in kind.__mro__:
        if name in vars(base):
            method = vars(base)[name]
            bind = getattr(type(method), "__get__", None)
            return method if bind is None else bind(method, manager, kind)
    with manager:  # raises, in the words of this Python version
        raise AssertionError(name)


def exit_with_exception(exit_method: Callable[..., Any], error: BaseException) -> Any:
    return exit_method(type(error), error, error.__traceback__)
