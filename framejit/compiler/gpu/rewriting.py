"""What the GPU's passes over the ATen graph share."""

from __future__ import annotations

from typing import Any

from torch import fx


def insert_call(before: fx.Node, target: Any, args: tuple[Any, ...], example: Any) -> fx.Node:
    """A new node, which cannot fail."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args)
    node.meta.update(val=example, fallible=False)
    return node
