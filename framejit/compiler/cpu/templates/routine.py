"""Turns a Python function that writes code into a routine that every kernel shares."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, ParamSpec

from framejit.compiler.cpu.builder import I64, LlvmValue, Type
from framejit.compiler.cpu.function import KernelFunction, Routine

P = ParamSpec("P")
Writer = Callable[Concatenate[KernelFunction, P], None]


def routine(write: Writer[P]) -> Writer[P]:
    """Calling the result writes a call instead of the body, which is compiled once for all shapes.

    Positional arguments are passed at run time, also from inside tuples. Types among them and keyword arguments are
    fixed while compiling: each combination is a routine of its own.
    """

    @functools.wraps(write)
    def call(f: KernelFunction, /, *arguments: P.args, **fixed: P.kwargs) -> None:
        leaves = list(_leaves(arguments))
        passed = [leaf for leaf in leaves if not isinstance(leaf, Type)]
        elements = [leaf.element for leaf in leaves if isinstance(leaf, Type)]
        name = ".".join(map(str, [write.__name__, *elements, len(passed), *sorted(fixed.items())]))
        types = [leaf.type if isinstance(leaf, LlvmValue) else I64 for leaf in passed]

        def write_body(body: KernelFunction) -> None:
            write(body, *_replace_leaves(arguments, iter(body.parameters)), **fixed)

        f.invoke(f.routine(Routine(name, types, write_body)), *passed)

    return call


def _leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple) and not isinstance(tree, Type):
        for item in tree:
            yield from _leaves(item)
    else:
        yield tree


def _replace_leaves(tree: Any, parameters: Iterator[LlvmValue]) -> Any:
    if isinstance(tree, Type):
        return tree
    if not isinstance(tree, tuple):
        return next(parameters)
    items = [_replace_leaves(item, parameters) for item in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
