"""Turns a Python function that writes code into a routine that every kernel shares."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

from framejit.compiler.cpu.builder import I64, LlvmValue, Type
from framejit.compiler.cpu.function import KernelFunction, Routine

P = ParamSpec("P")
Writer = Callable[Concatenate[KernelFunction, P], None]


def routine(write: Writer[P]) -> Writer[P]:
    """Calling the result writes a call instead of the body, which is compiled once for all shapes.

    Positional arguments are passed at run time, also from inside tuples. The tuples' classes, any `Type` or None among
    them, and keyword arguments are fixed while compiling: each combination is a routine of its own.
    """

    @functools.wraps(write)
    def call(f: KernelFunction, /, *arguments: P.args, **fixed: P.kwargs) -> None:
        leaves: list[Any] = []
        _map_leaves(leaves.append, arguments)
        passed = [leaf for leaf in leaves if not _is_fixed(leaf)]
        classes = [type(argument).__name__ for argument in arguments if isinstance(argument, tuple)]
        elements = [leaf and leaf.element for leaf in leaves if _is_fixed(leaf)]
        name = ".".join(map(str, [write.__name__, *classes, *elements, len(passed), *sorted(fixed.items())]))
        types = [leaf.type if isinstance(leaf, LlvmValue) else I64 for leaf in passed]

        def write_body(body: KernelFunction) -> None:
            given = iter(body.parameters)
            write(body, *_map_leaves(lambda leaf: leaf if _is_fixed(leaf) else next(given), arguments), **fixed)

        f.invoke(f.routine(Routine(name, types, write_body)), *passed)

    return call


def _is_fixed(leaf: Any) -> bool:
    return leaf is None or isinstance(leaf, Type)


def _map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """Unlike `support.nested`, it enters named tuples."""
    if isinstance(tree, Type) or not isinstance(tree, tuple):
        return change(tree)
    items = [_map_leaves(change, item) for item in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
