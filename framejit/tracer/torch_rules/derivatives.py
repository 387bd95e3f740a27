"""`torch.autograd.grad` and `requires_grad_()` as nodes of the graph. Autograd's own engine runs on the examples."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.autograd import forward_ad

from framejit.polyfills import autograd as polyfills
from framejit.torch_internals import autograd_state, gradients, transforms
from framejit.torch_internals.tensors import TensorBase
from framejit.tracer import breaks, constants
from framejit.tracer.handlers import handles
from framejit.tracer.protocols import attributes, calls, iteration, operators
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules import subgraphs
from framejit.tracer.torch_rules.operators import add_call, infer, set_leaf_flag
from framejit.variables import FALSE, TRUE, Constant, TensorValue, Value


@handles(TensorBase.requires_grad_)
def set_requires_grad(tx: Tracer, tensor: Value, /, requires_grad: Value = TRUE) -> Value | None:
    if not isinstance(tensor, TensorValue) or requires_grad.type is not bool:
        return None
    graph, flag = tx.graph, constants.unwrap(tx, requires_grad)
    example = graph.example(tensor)
    if graph.derivatives.levels.depth:
        return None  # eager refuses
    require_certain_history(tx, tensor)
    if example.requires_grad == flag:
        return tensor
    is_dual = "dual" in graph.derivatives.levels.kinds and _has_tangent(tx, example)
    if tensor.source is not None or graph.modes.inference or is_dual or graph.has_views(example):
        raise breaks.Cut(tx.step, runs_instruction=True)
    set_leaf_flag(tx, tensor, flag)
    return tensor


def require_certain_history(tx: Tracer, tensor: TensorValue) -> None:
    is_computed = tensor.source is None or tensor in tx.graph.written_inputs
    if tx.graph.regions.may_lack_history and is_computed and tx.graph.example(tensor).requires_grad:
        tx.graph.regions.require_certain_history()


def _has_tangent(tx: Tracer, example: torch.Tensor) -> bool:
    return tx.graph.shapes.run(forward_ad.unpack_dual, (example,), {"level": 0}).value.tangent is not None


@handles(gradients.MAKE_TANGENTS)
def _make_tangents(tx: Tracer, /, *args: Value, **kwargs: Value) -> Value:
    return calls.call(tx, tx.pin(polyfills.make_tangents), args, kwargs)


@handles(gradients.RUN_ENGINE)
def _run_engine(
    tx: Tracer,
    outputs: Value,
    tangents: Value,
    retain_graph: Value,
    create_graph: Value,
    inputs: Value,
    allow_unused: Value = TRUE,
    /,
    accumulate_grad: Value = TRUE,
    **options: Value,
) -> Value:
    if accumulate_grad is not FALSE and constants.unwrap(tx, accumulate_grad):
        raise breaks.AUTOGRAD("backward()")
    graph, sources, targets = tx.graph, _tensors(tx, outputs), _tensors(tx, inputs)
    if any(operators.truth(tx, option) for option in options.values()):
        raise breaks.DERIVATIVE(f"it is given `{'`, `'.join(options)}`")
    require_plain_autograd(tx)
    if any(target.serial < graph.scope.first_serial for target in targets):
        raise breaks.SUBGRAPH(f"{graph.scope.purpose} differentiates by a tensor that it did not make")
    history = gradients.ancestry([*map(graph.example, sources)], map(graph.example, targets))
    _require_paths_inside(tx, history.leaves, targets)
    if not graph.derivatives.spent.isdisjoint(history.running):
        raise breaks.TENSOR_OPERATOR("`autograd.grad` (its graph has been freed)")
    flags = retain_graph, create_graph, allow_unused
    retains, creates, allows = (Constant(constants.unwrap(tx, flag)) for flag in flags)
    # Inference may have to run twice, so the examples keep their saved tensors.
    inferred = infer(tx, gradients.gradients, [outputs, tangents, inputs, TRUE, creates, allows], {})
    if not retains.value:
        graph.derivatives.spent.update(filter(autograd_state.saves_tensors, history.running))
    return add_call(tx, gradients.gradients, [outputs, tangents, inputs, retains, creates, allows], {}, inferred)


def _tensors(tx: Tracer, values: Value) -> list[TensorValue]:
    tensors = [*map(tx.realize, iteration.unpack(tx, values))]
    if other := next((value for value in tensors if not isinstance(value, TensorValue)), None):
        raise breaks.DERIVATIVE(f"it is given a `{other.type.__name__}` that is not a plain tensor")
    return [value for value in tensors if isinstance(value, TensorValue)]


def require_plain_autograd(tx: Tracer) -> None:
    """What watches autograd at work has to see it run."""
    if tx.graph.modes.inference:
        raise breaks.DERIVATIVE("inference mode is on")
    if operators.truth(tx, tx.query(torch.is_anomaly_enabled)):
        raise breaks.DERIVATIVE("anomaly detection is on")
    if operators.truth(tx, tx.query(autograd_state.has_saved_tensor_hooks_installed)):
        raise breaks.DERIVATIVE("hooks for saved tensors are active, as inside a checkpoint")


def _require_paths_inside(tx: Tracer, leaves: Sequence[torch.Tensor], targets: Sequence[TensorValue]) -> None:
    """An input that has a history may have been computed from another input, by operators outside the graph."""
    graph = tx.graph
    subgraphs.require_real_history(tx, leaves)
    outside = list(dict.fromkeys(target for target in targets if target.source is not None))
    tx.compared.update(dict.fromkeys(outside))  # were it another input too, there would be more paths to it
    for target in outside:
        if operators.truth(tx, tx.query(gradients.is_watched, target)):
            raise breaks.DERIVATIVE(f"`{target.source}` has a hook, or retains its gradient")
    if not outside:
        return
    # What lies behind the only input that is asked about does not lead to it.
    harmless = {*map(id, gradients.ancestry([graph.example(outside[0])]).leaves)} if len(outside) == 1 else set()
    for leaf in leaves:
        if id(leaf) in harmless or transforms.is_wrapper(leaf):
            continue
        # The example of an input with a history is made from a leaf on the same storage.
        tensor = graph.known_tensor(leaf) or graph.input_holding(leaf)
        if tensor is not None and tensor.source is not None and not is_leaf(tx, tensor):
            raise breaks.DERIVATIVE(f"its path may go through `{tensor.source}`, whose history is outside the graph")


def is_leaf(tx: Tracer, tensor: TensorValue) -> bool:
    """Whether it has no history, on every call."""
    example = tx.graph.example(tensor)
    if tensor.source is None or not example.requires_grad or tensor in tx.graph.written_inputs:
        return example.is_leaf
    return operators.truth(tx, attributes.read_field(tx, tensor, TensorBase.is_leaf))
