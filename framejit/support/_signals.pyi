from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])

def held(function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    """Call `function` with signal handlers held back, and then run those that are pending."""

def unheld(function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    """Call `function` with the hold lifted. Once it has returned, its result cannot be lost."""

def interruptible(function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    """Like `unheld`, but pending handlers also run before and after it."""

def deliver() -> None:
    """Run the handlers that are being held back."""

def finalizer(function: _Function, /) -> _Function:
    """Wrap a `__del__` or a weak reference's callback, so that signal handlers wait until other code runs."""
