"""A custom `autograd.Function` inside a transform: its methods become subgraphs of one node.

All but `vmap` are traced for one sample, with no level open. torch applies the levels to the node, as it would to the
original.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from framejit.polyfills.autograd import FunctionContext, call_vmap_method, context_with
from framejit.support import higher_order
from framejit.torch_internals import transforms
from framejit.tracer import breaks, constants
from framejit.tracer.protocols import attributes, calls, iteration, operators
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules import subgraphs
from framejit.tracer.torch_rules.graph import GraphScope
from framejit.tracer.torch_rules.operators import infer_on_examples
from framejit.variables import NONE, Constant, Object, TensorValue, Value

_PURPOSE = "`autograd.Function.apply`"


def apply(tx: Tracer, kind: Value, args: Sequence[Value]) -> Value:
    graph, kinds = tx.graph, tx.graph.derivatives.levels.kinds
    _require_rules(tx, kind, len(args), is_batched="vmap" in kinds)
    tensors = [arg for arg in args if isinstance(arg, TensorValue)]
    arguments = [*map(graph.argument, tensors)]
    with _for_one_sample(tx) as forward:
        inputs = [_sample(tx, arg) if isinstance(arg, TensorValue) else arg for arg in args]
        result = subgraphs.call_inside(tx, attributes.get_attribute(tx, kind, "forward"), inputs)
        outputs = subgraphs.tensors_of(tx, result)
        if outputs != subgraphs.as_list(tx, result):
            raise breaks.SUBGRAPH(f"{_PURPOSE} returns something other than tensors")
        output_nodes = [*map(graph.argument, outputs)]
    known = [*(value for value in inputs if isinstance(value, TensorValue)), *outputs]
    context = _set_up(tx, kind, inputs, result)
    saved, saved_for_forward, excluded = (
        _positions(tx, attributes.get_attribute(tx, context, name), known)
        for name in ("saved_tensors", "saved_for_forward", "non_differentiable")
    )
    backward = _trace_rule(tx, kind, "backward", context, outputs, inputs, [known[at] for at in saved])
    jvp = None
    if "dual" in kinds:
        jvp = _trace_rule(tx, kind, "jvp", context, inputs, outputs, [known[at] for at in saved_for_forward])
    vmap, dims = _trace_vmap(tx, kind, args) if "vmap" in kinds and _defines(tx, kind, "vmap") else (None, ())
    parts = [(forward, output_nodes), backward, jvp, vmap]
    captured = list(dict.fromkeys(node for part in parts if part for node in part[0].captured))
    if any(isinstance(node.meta["example_value"], torch.Tensor) for node in captured):
        raise breaks.SUBGRAPH(f"{_PURPOSE} inside a transform uses a tensor that is not among its arguments")
    *graphs, for_batch = [part and subgraphs.close(tx, *part, captured) for part in parts]
    node_args = (*graphs, arguments, captured, saved, saved_for_forward, excluded, for_batch and (for_batch, *dims))
    results = subgraphs.run_call(tx, higher_order.transformable_function, node_args)
    if [_kind_of(tx, tensor) for tensor in results] != [_kind_of(tx, tensor) for tensor in outputs]:
        raise breaks.SUBGRAPH(f"{_PURPOSE} has a vmap whose results do not match")
    return subgraphs.with_tensors(tx, result, results)


def _kind_of(tx: Tracer, tensor: TensorValue) -> tuple[torch.dtype, str]:
    return tx.graph.example(tensor).dtype, str(tx.graph.example(tensor).shape)


def _require_rules(tx: Tracer, kind: Value, argument_count: int, is_batched: bool) -> None:
    if not _defines(tx, kind, "setup_context"):
        raise breaks.DERIVATIVE("it calls an `autograd.Function` that has no `setup_context`")
    generates = operators.truth(tx, attributes.get_attribute(tx, kind, "generate_vmap_rule"))
    if is_batched and _defines(tx, kind, "vmap") == generates:
        raise breaks.DERIVATIVE("it maps an `autograd.Function` that needs either `vmap` or `generate_vmap_rule`")
    code = attributes.field(tx, attributes.get_attribute(tx, kind, "forward"), "__code__")
    if constants.unwrap(tx, code).co_argcount != argument_count:
        raise breaks.SUBGRAPH(f"{_PURPOSE} relies on default arguments")


def _defines(tx: Tracer, kind: Value, name: str) -> bool:
    method = attributes.get_attribute(tx, kind, name)
    return not (isinstance(method, Object) and method.real is getattr(torch.autograd.Function, name))


@contextlib.contextmanager
def _for_one_sample(tx: Tracer) -> Iterator[GraphScope]:
    state = tx.graph.derivatives
    levels, state.levels, state.is_in_rule = state.levels, transforms.DormantLevels(), True
    try:
        with subgraphs.under(tx, tx.graph.modes._replace(grad=False)), tx.graph.subgraph(_PURPOSE) as scope:
            yield scope
    finally:
        state.levels, state.is_in_rule = levels, False


def _sample(tx: Tracer, tensor: TensorValue, is_contiguous: bool = False) -> TensorValue:
    example, shapes = tx.graph.example(tensor), tx.graph.shapes
    if is_contiguous:
        example = shapes.run(torch.empty, (example.shape,), {"dtype": example.dtype, "device": example.device}).value
    return subgraphs.new_input(tx, shapes.fresh_like(example))


def _set_up(tx: Tracer, kind: Value, inputs: list[Value], result: Value) -> Value:
    """Each level has its own idea of which inputs need gradients, so the backward is asked for all that can."""
    needs = [isinstance(value, TensorValue) and tx.graph.example(value).is_floating_point() for value in inputs]
    context = calls.call(tx, tx.class_value(FunctionContext), [tx.new_tuple([*map(constants.boolean, needs)])])
    calls.call_method(tx, kind, "setup_context", context, tx.new_tuple(inputs), result)
    return context


def _positions(tx: Tracer, tensors: Value, known: list[TensorValue]) -> list[int]:
    found = [*map(tx.realize, iteration.unpack(tx, tensors))]
    if not all(tensor in known for tensor in found):
        raise breaks.SUBGRAPH(f"{_PURPOSE} inside a transform saves what is neither an input nor an output")
    return [known.index(tensor) for tensor in found if isinstance(tensor, TensorValue)]


def _trace_rule(
    tx: Tracer,
    kind: Value,
    name: str,
    context: Value,
    takes: Sequence[Value],
    gives: Sequence[Value],
    saved: Sequence[TensorValue],
) -> tuple[GraphScope, list[Any]] | None:
    """`backward` or `jvp`, as a subgraph from a derivative for each tensor in `takes`, and the saved tensors."""
    if not _defines(tx, kind, name):
        return None
    assert isinstance(context, Object)
    with _for_one_sample(tx) as scope:
        scope.private_from = context.serial
        incoming = [_sample(tx, value, True) if isinstance(value, TensorValue) else NONE for value in takes]
        own = calls.call_polyfill(tx, context_with, context, tx.new_tuple([_sample(tx, tensor) for tensor in saved]))
        result = subgraphs.call_inside(tx, attributes.get_attribute(tx, kind, name), [own, *incoming])
        found = subgraphs.as_list(tx, result)
        pairs = list(zip(found, gives, strict=False))
        if len(found) != len(gives) or not all(a is NONE or type(a) is type(b) is TensorValue for a, b in pairs):
            raise breaks.SUBGRAPH(f"{_PURPOSE} has a {name} whose results do not match")
        return scope, [tx.graph.argument(a) for a, b in pairs if isinstance(b, TensorValue)]


def _trace_vmap(
    tx: Tracer, kind: Value, args: Sequence[Value]
) -> tuple[tuple[GraphScope, list[Any]] | None, tuple[Any, ...]]:
    """The `vmap` method as a subgraph, unless no argument is batched, and the dims of its inputs and outputs."""
    graph = tx.graph
    examples = [graph.example(arg) for arg in args if isinstance(arg, TensorValue)]
    if not examples or (lowered := graph.derivatives.levels.lower_to_batch(examples)) is None:
        return None, ()
    if len(subgraphs.tensors_of(tx, tx.new_tuple(list(args)))) != len(examples):
        raise breaks.SUBGRAPH(f"{_PURPOSE} inside a transform takes tensors in a container")
    with _for_the_batch(tx, lowered) as scope:
        twins = [infer_on_examples(tx, torch.ops.aten.alias.default, [tensor], {}).value for tensor in lowered.tensors]
        tensors = [subgraphs.new_input(tx, twin) for twin in twins]
        inputs = subgraphs.with_tensors(tx, tx.new_tuple(list(args)), tensors)
        batched, dim = next(pair for pair in zip(tensors, lowered.dims, strict=True) if pair[1] is not None)
        size = calls.call_method(tx, batched, "size", Constant(dim))
        info = calls.call(tx, tx.class_value(transforms.VMAP_INFO), [size, Constant(lowered.randomness)])
        method, dims = attributes.get_attribute(tx, kind, "vmap"), tx.new_tuple([*map(Constant, lowered.dims)])
        pair = subgraphs.call_inside(tx, tx.pin(call_vmap_method), [method, info, dims, inputs])
        result, out_dims = iteration.unpack(tx, pair)
        outputs = subgraphs.as_list(tx, result)
        if not all(isinstance(output, TensorValue) for output in outputs):
            raise breaks.SUBGRAPH(f"{_PURPOSE} returns something other than tensors")
        return (scope, [*map(graph.argument, outputs)]), (lowered.dims, tuple(constants.unwrap(tx, out_dims)))


@contextlib.contextmanager
def _for_the_batch(tx: Tracer, lowered: transforms.Lowered) -> Iterator[GraphScope]:
    state, modes = tx.graph.derivatives, tx.graph.modes
    modes = modes if lowered.grad_enabled is None else modes._replace(grad=lowered.grad_enabled)
    levels, state.levels = state.levels, transforms.DormantLevels()  # a subgraph starts and ends with none open
    outer_count, transform_count = len(lowered.levels.kinds), len(state.transforms)
    try:
        with subgraphs.under(tx, modes), tx.graph.subgraph(_PURPOSE) as scope:
            state.levels = lowered.levels
            yield scope
            if len(state.levels.kinds) == outer_count:
                state.levels = transforms.DormantLevels()
    finally:
        state.close(outer_count)
        state.levels = levels
        del state.transforms[transform_count:]  # those that it began are not outermost
