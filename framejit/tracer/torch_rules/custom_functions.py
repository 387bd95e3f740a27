"""Custom `autograd.Function`s: the forward and the backward become subgraphs of one node."""

from __future__ import annotations

import types
from collections.abc import Sequence
from typing import Any

import torch

from framejit.polyfills.autograd import FunctionContext
from framejit.support import higher_order
from framejit.support.type_facts import find_in_mro
from framejit.torch_internals.wrappers import is_torchs_own, is_wrapper_class
from framejit.tracer import breaks, constants
from framejit.tracer.handlers import handles
from framejit.tracer.protocols import attributes, calls
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules import subgraphs, transformed_functions, wrappers
from framejit.tracer.torch_rules.operators import call_operator
from framejit.variables import NONE, Object, SubclassValue, TensorValue, TupleValue, Value

_PURPOSE = "`autograd.Function.apply`"
_ONCE = torch.autograd.function.once_differentiable(len).__code__


def _forward(tx: Tracer, kind: Value, args: Sequence[Value], needs: list[bool], call: Any) -> tuple[Value, Value]:
    """Run the forward in either of its two styles. Gives the result and the context."""
    context = calls.call(tx, tx.class_value(FunctionContext), [tx.new_tuple([*map(constants.boolean, needs)])])
    forward, set_up = (attributes.get_attribute(tx, kind, name) for name in ("forward", "setup_context"))
    if isinstance(set_up, Object) and set_up.real is torch.autograd.Function.setup_context:
        return call(tx, forward, [context, *args]), context
    if constants.unwrap(tx, attributes.field(tx, forward, "__code__")).co_argcount != len(args):
        raise breaks.SUBGRAPH(f"{_PURPOSE} relies on default arguments")
    result = call(tx, forward, args)
    call(tx, set_up, [context, tx.new_tuple(list(args)), result])
    return result, context


@handles(type(torch.autograd.Function).__init__)
def _define(tx: Tracer, kind: Value, /, *args: Value) -> Value | None:
    """This makes and numbers the class of its backward nodes. One that never leaves the trace has no use for that."""
    return NONE if kind.source is None else None


_APPLY = find_in_mro(torch.autograd.Function.__mro__, "apply", None)  # written in C from torch 2.14


@handles(getattr(_APPLY, "__func__", _APPLY))
def _apply(tx: Tracer, kind: Value, /, *args: Value) -> Value:
    graph = tx.graph
    if graph.derivatives.levels.kinds:
        return transformed_functions.apply(tx, kind, args)
    if graph.derivatives.is_in_rule or (graph.scope.private_from is not None and tx.history.runs_subgraphs):
        raise breaks.DERIVATIVE("it goes through an `autograd.Function` that applies another")
    if graph.modes.grad and (tx.sees_modes or not all(_is_frozen_or_plain(tx, arg) for arg in args)):
        raise breaks.SUBGRAPH(f"{_PURPOSE} meets a tensor subclass or a function mode")
    needs = [isinstance(arg, TensorValue) and graph.example(arg).requires_grad for arg in args]
    if graph.modes.grad and any(needs):
        return _apply_with_backward(tx, kind, args, needs)
    with subgraphs.under(tx, graph.modes._replace(grad=False)):
        result, _ = _forward(tx, kind, args, needs, calls.call)
        outputs = [_passed_on(tx, out) if out in args else out for out in subgraphs.as_list(tx, result)]
    return tx.new_tuple(outputs) if isinstance(result, TupleValue) else outputs[0]


def _is_frozen_or_plain(tx: Tracer, argument: Value) -> bool:
    """A quantised weight may be among the arguments. The backward is traced for gradients that are plain."""
    if not isinstance(argument, SubclassValue):
        return True
    is_weight = argument.source is not None and is_wrapper_class(argument.type) and not is_torchs_own(argument.type)
    return is_weight and not (tx.switched_off or tx.graph.example(wrappers.outline_of(tx, argument)).requires_grad)


def _passed_on(tx: Tracer, argument: Value) -> Value:
    """A tensor comes back as a view of itself, with no history."""
    if not isinstance(argument, TensorValue):
        return argument
    if tx.graph.example(argument).requires_grad:
        return call_operator(tx, torch.Tensor.detach, [argument], {})
    return call_operator(tx, torch.Tensor.view_as, [argument, argument], {})


def _apply_with_backward(tx: Tracer, kind: Value, args: Sequence[Value], needs: list[bool]) -> Value:
    graph = tx.graph
    tensors = [arg for arg in args if isinstance(arg, TensorValue)]
    arguments = [*map(graph.argument, tensors)]
    with subgraphs.under(tx, graph.modes._replace(grad=False)), graph.subgraph(_PURPOSE) as forward:
        for node in arguments:
            forward.captured.setdefault(node, forward.placeholder("operand", node.meta["example_value"]))
        result, context = _forward(tx, kind, args, needs, subgraphs.call_inside)
        outputs = subgraphs.tensors_of(tx, result)
        if outputs != subgraphs.as_list(tx, result):
            raise breaks.SUBGRAPH(f"{_PURPOSE} returns something other than tensors")
        excluded = subgraphs.as_list(tx, attributes.get_attribute(tx, context, "non_differentiable"))
        examples = {out: graph.example(out) for out in outputs}
        differentiable = [out not in excluded and examples[out].dtype.is_floating_point for out in outputs]
        saved = subgraphs.as_list(tx, attributes.get_attribute(tx, context, "saved_tensors"))
        saved = [wrappers.whole_of(tx, tensor) for tensor in saved if tensor is not NONE]
        saved_nodes = list(dict.fromkeys(map(graph.argument, saved)))
        function, is_once = _backward_of(tx, kind)
        backward, gradients = _trace_backward(tx, function, context, [examples[out] for out in outputs], args)
        passed_on = [*saved_nodes, *(node for node in backward.captured if node not in saved_nodes)]
        output_nodes = [*map(graph.argument, outputs), *passed_on]
    if any(example.is_complex() for example in examples.values()):
        raise breaks.SUBGRAPH(f"{_PURPOSE} returns complex numbers")
    captured = [node for node in forward.captured if node not in arguments]
    parts = subgraphs.close(tx, forward, output_nodes, captured), subgraphs.close(tx, backward, gradients, passed_on)
    node_args = (*parts, arguments, captured, differentiable, len(saved_nodes), is_once)
    if tx.history.runs_subgraphs:
        successors = subgraphs.run_call(tx, higher_order.autograd_function, node_args)
    else:
        flagged = zip(outputs, differentiable, strict=True)
        results = [subgraphs.fresh_example(tx, examples[out], flag) for out, flag in flagged]
        successors = subgraphs.add_call(tx, higher_order.autograd_function, node_args, results)
    for position, output in enumerate(outputs):
        if output.serial >= forward.first_serial and outputs.count(output) == 1:
            successors[position] = graph.replace(output, successors[position])
    return subgraphs.with_tensors(tx, result, successors)


def _backward_of(tx: Tracer, kind: Value) -> tuple[Value, bool]:
    """The backward function without any `once_differentiable`, and whether it had one."""
    function = attributes.get_attribute(tx, kind, "backward")
    is_python = function.type is types.FunctionType
    if is_python and constants.unwrap(tx, attributes.field(tx, function, "__code__")) is _ONCE:
        return attributes.get_attribute(tx, function, "__wrapped__"), True
    return function, False


def _trace_backward(
    tx: Tracer, function: Value, context: Value, outputs: list[torch.Tensor], args: Sequence[Value]
) -> tuple[Any, list[Any]]:
    """Traced inside the forward's subgraph, so that what it captures is what the forward must pass on."""
    graph, forward = tx.graph, tx.graph.scope
    no_autocast = tuple((False, dtype) for _, dtype in graph.modes.autocast)
    with subgraphs.under(tx, graph.modes._replace(autocast=no_autocast)), graph.subgraph(_PURPOSE) as scope:
        scope.private_from = forward.first_serial
        incoming = [subgraphs.new_input(tx, subgraphs.fresh_example(tx, output, False)) for output in outputs]
        result = subgraphs.call_inside(tx, function, [context, *incoming])
        gradients = subgraphs.as_list(tx, result)
        wanted = [isinstance(arg, TensorValue) for arg in args] + [False] * (len(gradients) - len(args))
        if len(wanted) != len(gradients) or not all(
            gradient is NONE or (is_wanted and isinstance(gradient, TensorValue))
            for gradient, is_wanted in zip(gradients, wanted, strict=True)
        ):
            raise breaks.SUBGRAPH(f"{_PURPOSE} has a backward whose results do not match its arguments")
        return scope, [graph.argument(g) for g, is_wanted in zip(gradients, wanted, strict=True) if is_wanted]
