"""The frame through which a callable that is not a plain function is entered. Reports leave it out."""

from collections.abc import Callable
from typing import Any


def call(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return target(*args, **kwargs)
