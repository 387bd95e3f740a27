"""Tracing a function into a subgraph, for the operators that take functions."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from framejit.shapes import Inferred, storage_key
from framejit.support.nested import tensors_in
from framejit.torch_internals import gradients, transforms
from framejit.tracer import breaks
from framejit.tracer.builtin import storage
from framejit.tracer.protocols import calls, iteration
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules import modes
from framejit.tracer.torch_rules.graph import GraphScope
from framejit.tracer.torch_rules.operators import infer_on_examples
from framejit.variables import DictValue, ListValue, Object, ScalarValue, TensorValue, TupleValue, Value


@contextlib.contextmanager
def under(tx: Tracer, wanted: modes.Modes) -> Iterator[None]:
    before, tx.graph.modes = tx.graph.modes, wanted
    try:
        with modes.applied(wanted):
            yield
    finally:
        tx.graph.modes = before


def as_list(tx: Tracer, result: Value) -> list[Value]:
    return [*map(tx.realize, iteration.unpack(tx, result))] if isinstance(result, TupleValue) else [result]


def map_tensors(tx: Tracer, tree: Value, function: Callable[[TensorValue], Value]) -> Value:
    """A copy of nested tuples, lists and dicts, with `function` of each tensor."""
    tree = tx.realize(tree)
    if isinstance(tree, TensorValue):
        return function(tree)
    if isinstance(tree, (TupleValue, ListValue)) and (tree.type is list or isinstance(tree, TupleValue)):
        items = [map_tensors(tx, item, function) for item in storage.items(tx, tree)]
        return tx.new_tuple(items, tree.type) if isinstance(tree, TupleValue) else tx.new_list(items)
    if isinstance(tree, DictValue) and tree.type is dict:
        return tx.new_dict({key: map_tensors(tx, item, function) for key, item in storage.entries(tx, tree).items()})
    if isinstance(tree, Object) and tree.source is None:
        raise breaks.SUBGRAPH(f"{tx.graph.scope.purpose or 'an operator'} returns a `{tree.type.__name__}`")
    return tree


def tensors_of(tx: Tracer, tree: Value) -> list[TensorValue]:
    found: list[TensorValue] = []

    def collect(tensor: TensorValue) -> Value:
        found.append(tensor)
        return tensor

    map_tensors(tx, tree, collect)
    return found


def with_tensors(tx: Tracer, tree: Value, tensors: Sequence[Value]) -> Value:
    remaining: Iterator[Value] = iter(tensors)
    return map_tensors(tx, tree, lambda _: next(remaining))


def fresh_example(tx: Tracer, like: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """An example on its own storage, with a history if it `requires_grad`."""
    example = tx.graph.shapes.fresh_like(like)
    if not requires_grad:
        return example
    tx.graph.derivatives.stand_ins[id(example)] = example
    with torch.enable_grad():
        derived: torch.Tensor = tx.graph.shapes.run(torch.clone, (example.requires_grad_(),), {}).value
    if layout(derived) != layout(like):
        raise breaks.SUBGRAPH("an operator returns a tensor with gaps or overlaps in its memory")
    return derived


def require_real_history(tx: Tracer, leaves: Sequence[torch.Tensor]) -> None:
    """The history from `fresh_example` leads nowhere, so no derivative can be taken through it."""
    tx.graph.regions.require_certain_history()
    if tx.graph.derivatives.stand_ins.keys().isdisjoint(map(id, leaves)):
        return
    if not tx.history.runs_subgraphs:
        tx.history.runs_subgraphs = True
        raise breaks.Retrace
    if tx.graph.regions.kept and not tx.history.unrolls_more:
        tx.history.unrolls_more = True
        raise breaks.Retrace
    raise breaks.DERIVATIVE("it goes through a long loop, a branch on data or `flex_attention`")


def layout(example: torch.Tensor) -> tuple[Any, ...]:
    return example.dtype, example.device, str(example.shape), str(example.stride())


def new_input(tx: Tracer, example: torch.Tensor) -> TensorValue:
    """An input of the subgraph being traced."""
    return tx.graph.tensor(example, tx.graph.scope.placeholder("operand", example))


def call_inside(tx: Tracer, function: Value, args: Sequence[Value], **kwargs: Value) -> Value:
    """Call the function that the current subgraph is for."""
    scope, effects = tx.graph.scope, list(tx.effects)
    try:
        result = calls.call(tx, function, args, kwargs)
    except breaks.Raised as raised:
        raise breaks.SUBGRAPH(f"{scope.purpose} raises {raised.exception.type.__name__}") from None
    outside = [node.meta["example_value"] for node in scope.graph.find_nodes(op="placeholder")]
    storages = {storage_key(transforms.unwrapped(example)) for example in outside if isinstance(example, torch.Tensor)}
    changes_state = tx.graph.modes != scope.first_modes or tx.effects != effects
    if changes_state or any(storage_key(transforms.unwrapped(written)) in storages for written in scope.written):
        raise breaks.SUBGRAPH(f"{scope.purpose} writes to a tensor that it did not make, or changes a mode")
    _refuse_leaks(tx, result)
    return result


def _refuse_leaks(tx: Tracer, result: Value, is_output: bool = True) -> None:
    """Only the tensors among a subgraph's results leave it: not its numbers, nor tensors that hang on those."""
    scope = tx.graph.scope
    is_attached = isinstance(result, TensorValue) and result.serial >= scope.first_serial and not is_output
    if is_attached or (isinstance(result, ScalarValue) and result.depends_on_data):
        raise breaks.SUBGRAPH(f"{scope.purpose} passes on a number or a tensor that is not one of its results")
    if isinstance(result, Object) and result.serial >= scope.first_serial:
        if isinstance(result, (TupleValue, ListValue, DictValue)):
            for part in result.entries.values() if isinstance(result, DictValue) else result.items or ():
                _refuse_leaks(tx, part, is_output)
        if result.attributes is not None and is_output:
            _refuse_leaks(tx, result.attributes, is_output=False)


def close(tx: Tracer, scope: GraphScope, outputs: Sequence[Any], captured: Sequence[torch.fx.Node]) -> torch.fx.Node:
    """Finish a subgraph that takes `captured` last, and give the node that names it."""
    _require_ordinary_histories(tx, scope, [node for node in outputs if isinstance(node, torch.fx.Node)])
    scope.order_captured(captured)
    return tx.graph.attach(scope.finish(outputs))


def _require_ordinary_histories(tx: Tracer, scope: GraphScope, outputs: Sequence[torch.fx.Node]) -> None:
    """Each result gets its history from the node for the whole subgraph."""
    if any(node.target is gradients.require_gradient for node in outputs):
        raise breaks.SUBGRAPH(f"{scope.purpose} passes on a new leaf that requires gradients")
    if spent := tx.graph.derivatives.spent:
        results = tensors_in([node.meta["example_value"] for node in outputs])
        if not spent.isdisjoint(gradients.ancestry(results, gradients.ancestry(results).leaves).running):
            raise breaks.SUBGRAPH(f"{scope.purpose} passes on a tensor whose graph `autograd.grad` has freed")


def add_call(tx: Tracer, target: Any, args: Sequence[Any], examples: Sequence[torch.Tensor]) -> list[TensorValue]:
    """A node that gives a tuple of new tensors."""
    return items_of(tx, tx.graph.add_operator(target, args, {}, Inferred(tuple(examples))), examples)


def items_of(tx: Tracer, node: torch.fx.Node, examples: Sequence[torch.Tensor]) -> list[TensorValue]:
    return [tx.graph.tensor(x, tx.graph.add_node(operator.getitem, (node, at), {}, x)) for at, x in enumerate(examples)]


def run_call(tx: Tracer, target: Any, args: Sequence[Any]) -> list[TensorValue]:
    """Like `add_call`, but the node is run on examples, subgraphs and all, so its results have their real history."""

    def example(node: torch.fx.Node) -> Any:
        is_subgraph = node.op == "get_attr"
        return tx.graph.scope.subgraphs[str(node.target)].forward if is_subgraph else node.meta["example_value"]

    inferred = infer_on_examples(tx, transforms.unwinding_after(target), torch.fx.map_arg(tuple(args), example), {})
    if any(map(tx.graph.known_tensor, inferred.value)) or len({*map(id, inferred.value)}) < len(inferred.value):
        raise breaks.SUBGRAPH("a derivative returns one of its arguments, or one tensor twice")
    return add_call(tx, target, args, inferred.value)
