"""Stand-ins for parts of autograd: the `ctx` of a custom Function, and helpers that import torch's own compiler."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from framejit.polyfills.registry import give_up
from framejit.torch_internals.pytrees import flatten, map_tree, unflatten
from framejit.torch_internals.transforms import make_differentiable


class FunctionContext:
    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self.saved_for_forward: tuple[Any, ...] = ()
        self.non_differentiable: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        self.saved_for_forward = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.non_differentiable = tensors

    def mark_dirty(self, *tensors: Any) -> None:
        give_up("an autograd.Function that writes to its inputs")

    def set_materialize_grads(self, value: bool) -> None:
        if not value:
            give_up("an autograd.Function that takes None for a gradient")


def context_with(context: FunctionContext, saved_tensors: tuple[Any, ...]) -> FunctionContext:
    twin = FunctionContext(())
    vars(twin).update(vars(context), saved_tensors=saved_tensors)
    return twin


def call_vmap_method(
    method: Callable[..., Any], info: Any, dims: tuple[Any, ...], arguments: tuple[Any, ...]
) -> tuple[Any, list[Any]]:
    """The result of a custom Function's `vmap`, and the batch dim of each output. `dims` are those of the tensors."""
    remaining = iter(dims)
    in_dims = map_tree(lambda leaf: next(remaining) if isinstance(leaf, torch.Tensor) else None, arguments)
    pair = method(info, in_dims, *arguments)
    if type(pair) is not tuple or len(pair) != 2:
        give_up("a `vmap` method that does not return outputs and their dims")
    result, out_dims = pair
    count = len(result) if type(result) is tuple else 1
    if out_dims is None or type(out_dims) is int:
        return result, [out_dims] * count
    if type(result) is not tuple or type(out_dims) is not tuple or len(out_dims) != count:
        give_up("a `vmap` method whose dims do not match its outputs")
    return result, list(out_dims)


def make_tangents(outputs: Sequence[Any], given: Sequence[Any], is_grads_batched: bool) -> tuple[Any, ...]:
    """The gradient of each output with which `torch.autograd.grad` starts."""
    if len(outputs) != len(given):
        give_up("`autograd.grad` with more or fewer gradients than outputs")
    return tuple([_tangent(outputs[at], given[at], is_grads_batched) for at in range(len(outputs))])


def _tangent(output: Any, given: Any, is_batched: bool) -> Any:
    if isinstance(output, torch.Tensor) and given is None:
        if output.numel() == 1 and output.is_floating_point():
            return torch.ones_like(output)
    elif isinstance(output, torch.Tensor) and isinstance(given, torch.Tensor):
        shape = given[0].shape if is_batched else given.shape
        if shape == output.shape and given.is_complex() == output.is_complex():
            return given
    give_up("`autograd.grad` of something other than a real scalar, without a gradient of its shape")


def gradients_or_zeros(
    outputs: Sequence[Any],
    inputs: Sequence[Any],
    grad_outputs: Sequence[Any] | None = None,
    retain_graph: bool = False,
    create_graph: bool = True,
) -> tuple[Any, ...]:
    """`autograd.grad` as `torch.func` wants it: what does not depend on an input has a gradient of zero."""
    kept = [at for at in range(len(outputs)) if outputs[at].requires_grad]
    found: Sequence[Any] = [None] * len(inputs)
    if kept:
        tangents = None if grad_outputs is None else [grad_outputs[at] for at in kept]
        roots = [outputs[at] for at in kept]
        found = torch.autograd.grad(roots, inputs, tangents, retain_graph, create_graph, allow_unused=True)
    return tuple([torch.zeros_like(inputs[at]) if found[at] is None else found[at] for at in range(len(inputs))])


def make_all_differentiable(tree: Any, level: int | None = None) -> Any:
    return map_tree(_differentiable, tree)


def _differentiable(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        give_up("a derivative with respect to something other than a tensor")
    return make_differentiable(leaf)


def linearize(function: Callable[..., Any], *primals: Any) -> tuple[Any, Callable[..., Any]]:
    output = function(*primals)
    output_structure = flatten(output)[1]
    points, structure = flatten(primals)
    if not all(isinstance(leaf, torch.Tensor) for leaf in (*points, *flatten(output)[0])):
        give_up("`linearize` of something other than tensors")

    def push_forward(*tangents: Any) -> list[Any]:
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(points[at], tangents[at]) for at in range(len(points))]
            pairs = [forward_ad.unpack_dual(leaf) for leaf in flatten(function(*unflatten(duals, structure)))[0]]
            return [torch.zeros_like(primal) if tangent is None else tangent for primal, tangent in pairs]

    traced = trace_linear_map(push_forward, points)

    def jvp_fn(*arguments: Any) -> Any:
        tangents, given = flatten(arguments)
        if given != structure or not all(map(_is_tangent_of, tangents, points)):
            give_up("tangents that do not match what was linearized")
        copies = [tangent.clone() for tangent in tangents]
        return unflatten(apply_linear_map(traced, copies), output_structure)

    return output, jvp_fn


def _is_tangent_of(tangent: Any, point: torch.Tensor) -> bool:
    if not isinstance(tangent, torch.Tensor) or tangent.requires_grad:
        return False
    return (tangent.shape, tangent.dtype, tangent.device) == (point.shape, point.dtype, point.device)


def trace_linear_map(function: Callable[..., Any], points: Sequence[torch.Tensor]) -> Any:
    """The tracer makes a subgraph of the function, for arguments like `points`."""
    return function


def apply_linear_map(traced: Any, tangents: Sequence[torch.Tensor]) -> Any:
    return traced(*tangents)
