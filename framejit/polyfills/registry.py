"""The table of polyfills, and the few primitives that the tracer gives them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

POLYFILLS: dict[int, tuple[Any, Callable[..., Any]]] = {}  # by the id of the original
UNSET: Any = object()  # the default of an optional argument


def polyfill(*originals: Any) -> Callable[[FunctionT], FunctionT]:
    """For an iterator class, write a function that checks its arguments and returns a generator."""

    def register(function: FunctionT) -> FunctionT:
        POLYFILLS.update({id(original): (original, function) for original in originals})
        return function

    return register


def polyfill_for(original: Any) -> Callable[..., Any] | None:
    entry = POLYFILLS.get(id(original))
    return None if entry is None else entry[1]


def fail_as(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> NoReturn:
    """Raise the original's own error for arguments that it is known to reject."""
    original(*args, **kwargs)
    raise AssertionError(f"{original} accepted {args}")


def give_up(what: str, /) -> NoReturn:
    """Break the graph, so that CPython runs the original."""
    raise NotImplementedError(what)


def is_reentered() -> bool:
    """Py_ReprEnter: whether the calling polyfill is already running, further up, on the same first argument."""
    raise NotImplementedError


def seal(contents: Any, /) -> Any:
    """A `bytes` that stands for `contents`. Any use of it but `unseal` is a graph break."""
    raise NotImplementedError


def unseal(data: Any, /) -> Any:
    raise NotImplementedError


def same_or_equal(left: object, right: object, /) -> bool:
    """PyObject_RichCompareBool: identity comes first, which is how a NaN is found."""
    return left is right or bool(left == right)
