"""Python's built-ins as they were when framejit was imported. Programs may replace them, as `mock.patch` does."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Iterator
from typing import Any

# A module that must run on meanwhile sets its `__builtins__` to this, before it defines any function.
BUILTINS: dict[str, Any] = dict(vars(builtins))

# Debuggers, consoles and launchers replace these for good, and compiling does not depend on what they do.
_REPLACEABLE = {"print", "input", "open", "breakpoint", "help", "exit", "quit", "copyright", "credits", "license"}
_ESSENTIAL = {name: value for name, value in BUILTINS.items() if name not in _REPLACEABLE and name[0] != "_"}
_current = vars(builtins)


def replaced() -> list[str]:
    """The built-ins that the compiler needs and that are now something else, or gone."""
    return [name for name, value in _ESSENTIAL.items() if _current.get(name) is not value]


@contextlib.contextmanager
def restored() -> Iterator[None]:
    """Put the original built-ins back for a moment, to run library code that framejit cannot do without."""
    replacements = {name: _current.pop(name, _current) for name in replaced()}
    _current.update({name: _ESSENTIAL[name] for name in replacements})
    try:
        yield
    finally:
        for name, value in replacements.items():
            if value is _current:
                del _current[name]
            else:
                _current[name] = value
