"""Graph nodes of framejit's own. Each is plain Python that runs eagerly as it is, so any backend can call it.

A subgraph takes all that it uses as positional inputs, and returns a flat tuple.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from framejit.support.fused_attention import over_positions
from framejit.torch_internals import switches

Subgraph = Callable[..., Sequence[Any]]


def cond(predicate: Any, if_true: Subgraph, if_false: Subgraph, operands: Sequence[Any]) -> tuple[Any, ...]:
    """`torch.cond`. Neither branch writes to its operands."""
    return tuple((if_true if predicate else if_false)(*operands))


def while_loop(condition: Subgraph, body: Subgraph, carried: Sequence[Any], extra: Sequence[Any]) -> tuple[Any, ...]:
    """`torch.while_loop`. Both subgraphs take `(*carried, *extra)` and write to neither."""
    while condition(*carried, *extra)[0]:
        carried = body(*carried, *extra)
    return tuple(carried)


def branch(
    predicate: Any, if_true: Subgraph, if_false: Subgraph, operands: Sequence[Any], written: Sequence[int]
) -> tuple[Any, ...]:
    """Python's `if`. Its ways write only to the operands at the positions in `written`."""
    return cond(predicate, if_true, if_false, operands)


def loop(
    body: Subgraph,
    trips: int | None,
    carried: Sequence[torch.Tensor],
    captured: Sequence[Any],
    written: Sequence[int] = (),
    collected: Sequence[torch.Tensor] = (),
    flag: int | None = None,
) -> tuple[torch.Tensor, ...]:
    """Python's `for` and `while`. Gives the last carried tensors, then a stack for each of `collected`.

    `body(trip, *carried, *captured)` gives the next carried tensors, then a row like each of `collected`. It writes
    only to the captured tensors at the positions in `written`. A trip starts while fewer than `trips` have been made,
    and the carried tensor at position `flag` is true. Either may be None.
    """
    rows: list[Sequence[torch.Tensor]] = []
    for trip in itertools.count() if trips is None else range(trips):
        if flag is not None and not carried[flag]:
            break
        results = body(trip, *carried, *captured)
        carried = results[: len(carried)]
        rows += [results[len(carried) :]] if collected else []
    if not rows:
        return *carried, *(like[None][:0].contiguous() for like in collected)
    return *carried, *(torch.stack(column).contiguous() for column in zip(*rows, strict=True))


def call(body: Subgraph, operands: Sequence[Any]) -> tuple[Any, ...]:
    """A subgraph that was traced once and is used in several places. It does not write to its operands."""
    return tuple(body(*operands))


def checkpoint(body: Subgraph, operands: Sequence[Any]) -> tuple[Any, ...]:
    """Activation checkpointing, the kind that is not reentrant. The body does not write to its operands."""
    from torch.utils.checkpoint import checkpoint as torch_checkpoint

    return tuple(torch_checkpoint(body, *operands, use_reentrant=False))


def autograd_function(
    forward: Subgraph,
    backward: Subgraph,
    arguments: Sequence[Any],
    captured: Sequence[Any],
    differentiable: Sequence[bool],
    saved_count: int,
    is_once_differentiable: bool = False,
) -> tuple[Any, ...]:
    """A custom `autograd.Function` with one output for each entry of `differentiable`.

    `forward(*arguments, *captured)` returns the outputs, then `saved_count` tensors for `save_for_backward`, then
    whatever else the backward reads. `backward(*output_gradients, *saved, *else)` returns a gradient or None for
    each of `arguments`. Both run without gradients, and `captured` is hidden from autograd.
    """
    definition = (forward, backward, tuple(captured), differentiable, saved_count, is_once_differentiable)
    return tuple(TracedFunction.apply(definition, *arguments))  # type: ignore[no-untyped-call]


class TracedFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, definition: tuple[Any, ...], *arguments: Any) -> tuple[Any, ...]:
        forward, ctx.backward_graph, captured, differentiable, saved_count, ctx.is_once_differentiable = definition
        results = tuple(forward(*arguments, *captured))
        outputs, rest = results[: len(differentiable)], results[len(differentiable) :]
        ctx.save_for_backward(*rest[:saved_count])
        ctx.kept, ctx.strides = rest[saved_count:], [output.stride() for output in outputs]
        ctx.mark_non_differentiable(*(output for output, flag in zip(outputs, differentiable, strict=True) if not flag))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return (_backward_once if ctx.is_once_differentiable else _backward)(ctx, *gradients)


def _backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
    return (None, *ctx.backward_graph(*map(_laid_out, gradients, ctx.strides), *ctx.saved_tensors, *ctx.kept))


def _laid_out(gradient: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """The backward was traced for gradients that are laid out like the outputs."""
    gradient = gradient if gradient.layout is torch.strided else gradient.to_dense()
    if gradient.stride() == strides:
        return gradient
    return gradient.new_empty_strided(gradient.shape, strides).copy_(gradient)


_backward_once = torch.autograd.function.once_differentiable(_backward)


def transformable_function(
    forward: Subgraph,
    backward: Subgraph | None,
    jvp: Subgraph | None,
    arguments: Sequence[torch.Tensor],
    numbers: Sequence[Any],
    saved: Sequence[int],
    saved_for_forward: Sequence[int],
    non_differentiable: Sequence[int],
    vmap: tuple[Subgraph, Sequence[int | None], Sequence[int | None]] | None = None,
) -> tuple[Any, ...]:
    """A custom `autograd.Function` inside a transform. `saved` and the next two index the arguments and outputs.

    `forward(*arguments, *numbers)` returns the outputs. `backward(*output_gradients, *saved, *numbers)` returns a
    gradient or None for each argument, and `jvp(*tangents, *saved_for_forward, *numbers)` a tangent for each output.
    `vmap` holds a subgraph like `forward` for a whole batch, and the batch dims of its arguments and of its outputs.
    """

    def follow(rule: Subgraph | None, ctx: Any, *derivatives: torch.Tensor) -> tuple[Any, ...]:
        if rule is None:
            raise NotImplementedError("the custom autograd.Function has no rule for this derivative")
        return tuple(rule(*(derivative.contiguous() for derivative in derivatives), *ctx.saved_tensors, *numbers))

    def set_up(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
        tensors = (*inputs, *outputs)
        ctx.save_for_backward(*(tensors[at] for at in saved))
        ctx.save_for_forward(*(tensors[at] for at in saved_for_forward))
        ctx.mark_non_differentiable(*(tensors[at] for at in non_differentiable))

    methods: dict[str, Callable[..., Any]] = {
        "forward": lambda *inputs: tuple(forward(*inputs, *numbers)),
        "setup_context": set_up,
        "backward": functools.partial(follow, backward),
        "jvp": functools.partial(follow, jvp),
    }
    if vmap is not None:
        methods["vmap"] = functools.partial(_map_batch, *vmap, numbers)
    members = {name: staticmethod(method) for name, method in methods.items()} | {"generate_vmap_rule": vmap is None}
    function: Any = type("TracedFunction", (torch.autograd.Function,), members)
    return tuple(function.apply(*arguments))


def _map_batch(
    rule: Subgraph, traced: Sequence[Any], out_dims: Any, numbers: Sequence[Any], info: Any, dims: Any, *inputs: Any
) -> tuple[Any, Any]:
    if tuple(dims) != tuple(traced):
        raise RuntimeError(f"the vmap method of an autograd.Function was traced for the dims {traced}, not {dims}")
    return tuple(rule(*inputs, *numbers)), tuple(out_dims)


def attention_by(enabled: Sequence[bool], /, *args: Any, **kwargs: Any) -> torch.Tensor:
    """`scaled_dot_product_attention` under `sdpa_kernel`, with a flag for each of `ATTENTION_BACKENDS`."""
    with switches.applied(switches.ATTENTION_BACKENDS, enabled):
        return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)


def flex_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Subgraph,
    mask_mod: Subgraph,
    scale: float,
    score_captured: Sequence[Any],
    mask_captured: Sequence[Any],
) -> tuple[torch.Tensor, torch.Tensor]:
    """`flex_attention` outside autocast: its output, and the natural log-sum-exp of each row of scores.

    `score_mod(score, batch, head, row, column, *score_captured)` and `mask_mod(batch, head, row, column,
    *mask_captured)` take zero-dimensional tensors, and index with `aten.index`, which reads no data.
    """
    batch, heads = query.shape[:2]
    grouped = (shared.unsqueeze(2).expand(batch, -1, heads // shared.shape[1], -1, -1) for shared in (key, value))
    key, value = (shared.flatten(1, 2) for shared in grouped)
    precision = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(precision) @ key.to(precision).mT * scale
    positions = [torch.arange(size, device=query.device) for size in scores.shape]
    modified = over_positions(lambda *at: score_mod(*at, *score_captured)[0], (0,))(scores, *positions)
    visible = over_positions(lambda *at: mask_mod(*at, *mask_captured)[0], ())(*positions)
    scores = torch.where(visible, modified, scores.new_full((), -math.inf))
    output = torch.ops.aten._safe_softmax(scores, -1).to(query.dtype) @ value.to(query.dtype)
    order = sorted(range(3), key=query.stride, reverse=True)
    laid_out = torch.empty_permuted(output.shape, (*order, 3), dtype=output.dtype, device=output.device)
    return laid_out.copy_(output), scores.logsumexp(-1)
