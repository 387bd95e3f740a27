"""Adds calls to FX graphs, at a third of the cost of `Graph.call_function`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import fx

from framejit.support.floats import is_negative_nan


def add_call(
    graph: fx.Graph, op: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str
) -> fx.Node:
    """Given arguments or no name, `create_node` spends most of its time on a walk through pytrees and on regexes."""
    node = graph.create_node(op, target, name=name)
    object.__setattr__(node, "args", args)  # a node's own `__setattr__` files it anew under its target
    if kwargs:
        object.__setattr__(node, "kwargs", kwargs)
    return node


@contextlib.contextmanager
def with_exact_numbers(graph: fx.Graph) -> Iterator[None]:
    """FX generates code with `repr`, which loses the sign of a NaN, and cannot spell every complex number."""
    changed = {node: (node.args, node.kwargs) for node in graph.nodes if any(map(_is_misspelled, _arguments(node)))}
    for node, arguments in changed.items():
        node.args, node.kwargs = fx.node.map_aggregate(arguments, _exact)
    try:
        yield
    finally:
        for node, arguments in changed.items():
            node.args, node.kwargs = arguments


def _arguments(node: fx.Node) -> list[Any]:
    found: list[Any] = []
    fx.node.map_aggregate((node.args, node.kwargs), found.append)
    return found


def _is_misspelled(item: Any) -> bool:
    return type(item) is complex or (type(item) is float and is_negative_nan(item))


def _exact(item: Any) -> Any:
    if not _is_misspelled(item):
        return item
    return _Code("(-nan)" if type(item) is float else f"complex({_exact(item.real)!r}, {_exact(item.imag)!r})")


class _Code(str):
    __slots__ = ()
    __repr__ = str.__str__
