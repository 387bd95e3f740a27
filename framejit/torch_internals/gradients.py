"""`torch.autograd.grad` as a node of a graph, and the part of autograd's graph that it runs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.node import has_side_effect

from framejit.support.nested import reachable

_AUTOGRAD: Any = torch.autograd

# What `torch.autograd.grad` calls once it has made tuples of its arguments.
RUN_ENGINE, MAKE_TANGENTS = _AUTOGRAD.graph._engine_run_backward, _AUTOGRAD._make_grads


@has_side_effect
def gradients(
    outputs: Sequence[torch.Tensor],
    tangents: Sequence[torch.Tensor | None],
    inputs: Sequence[torch.Tensor],
    retain_graph: bool,
    create_graph: bool,
    allow_unused: bool,
) -> tuple[torch.Tensor | None, ...]:
    """`torch.autograd.grad`, without its checks of the tangents."""
    run = torch.autograd.Variable._execution_engine.run_backward
    with torch.autograd.set_multithreading_enabled(False):
        return run(tuple(outputs), tuple(tangents), retain_graph, create_graph, tuple(inputs), allow_unused, False)


with torch.inference_mode(False):
    ANCHOR = torch.zeros((), device="cpu", requires_grad=True)


@has_side_effect
def require_gradient(tensor: torch.Tensor, flag: bool, anchor: torch.Tensor) -> torch.Tensor:
    """`requires_grad_`, for a tensor that never leaves the graph, so that nothing can read its `.grad`.

    `anchor` is an input that requires gradients and never gets any. A compiled result's history can end in it instead.
    """
    return tensor.requires_grad_(flag)


def is_watched(tensor: torch.Tensor) -> bool:
    """Whether asking for its gradient also runs a hook, or fills in its `.grad`."""
    return bool(tensor._backward_hooks) or tensor.retains_grad


class Ancestry(NamedTuple):
    leaves: list[torch.Tensor]  # all that the outputs' history ends in
    running: list[Any]  # the nodes that run for the inputs' gradients


def ancestry(outputs: Iterable[torch.Tensor], inputs: Iterable[torch.Tensor] = ()) -> Ancestry:
    """What `torch.autograd.grad(outputs, inputs)` walks through."""
    wanted = {tensor.grad_fn or id(tensor) for tensor in inputs}
    leaves = [tensor for tensor in outputs if tensor.requires_grad and tensor.grad_fn is None]
    users: dict[Any, list[Any]] = {tensor.grad_fn: [] for tensor in outputs if tensor.grad_fn is not None}
    reached, pending = [], list(users)
    while pending:
        node = pending.pop()
        if (leaf := getattr(node, "variable", None)) is not None:
            leaves.append(leaf)
        if (node if leaf is None else id(leaf)) in wanted:
            reached.append(node)
        for source, _ in node.next_functions:
            if source is not None:
                if source not in users:
                    pending.append(source)
                users.setdefault(source, []).append(node)
    return Ancestry(leaves, list(reachable((user for node in reached for user in users[node]), users.__getitem__)))
