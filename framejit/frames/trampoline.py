"""The frames through which a callable that is not a plain function is entered. Reports leave them out."""

from collections.abc import Callable
from typing import Any

from framejit.torch_internals.dispatch import function_mode_count
from framejit.torch_internals.overrides import pop_mode, push_mode


def call(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return target(*args, **kwargs)


def call_under(modes: list[Any], target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Enter the torch function modes that the caller has taken off their stack, and tell it which to put back."""
    for mode in modes:
        push_mode(mode)
    try:
        return target(*args, **kwargs)
    finally:
        left = [pop_mode() for _ in range(function_mode_count())][::-1]
        if len(left) != len(modes) or any(now is not before for now, before in zip(left, modes, strict=True)):
            modes[:] = left
