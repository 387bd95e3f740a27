"""`torch.func` and dual tensors. torch's own Python is traced, down to the primitives, which become nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from framejit.polyfills import autograd as polyfills
from framejit.shapes import CannotInfer, Inferred, storage_key
from framejit.shapes.torch_messages import refusing
from framejit.torch_internals import transforms
from framejit.tracer import breaks, constants
from framejit.tracer.frame import Frame
from framejit.tracer.handlers import handles, handles_each
from framejit.tracer.protocols import calls, operators
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules.derivatives import require_plain_autograd
from framejit.tracer.torch_rules.levels import call_into_torch
from framejit.tracer.torch_rules.operators import call_operator, infer
from framejit.variables import NONE, Constant, TensorValue, Value


def _enter(kind: transforms.Kind, tx: Tracer, /, *options: Value) -> Value:
    graph, state = tx.graph, tx.graph.derivatives
    if kind in ("jvp", "dual") and graph.modes.inference:
        raise breaks.DERIVATIVE("inference mode is on")
    if state.is_in_rule:
        raise breaks.DERIVATIVE("it calls an `autograd.Function` that uses a transform")
    if not state.levels.kinds:
        state.transforms.append((tx.created + 1, call_into_torch(tx.frames, tx.resumable_depth, tx.step)))
    examples = [graph.number_example(option) for option in options]
    graph.add_operator(transforms.enter, [kind, *map(graph.argument, options)], {}, Inferred(None))
    try:
        with state.levels, refusing():
            return Constant(state.levels.enter(kind, *examples))
    except CannotInfer as refusal:
        raise breaks.TENSOR_OPERATOR(f"this transform ({refusal})") from None


def _leave(kind: transforms.Kind, tx: Tracer, /, level: Value = NONE) -> Value:
    levels = tx.graph.derivatives.levels
    if levels.kinds[-1:] != [kind]:
        raise breaks.DERIVATIVE("a level is left that the graph did not enter last")
    tx.graph.add_operator(transforms.leave, [], {}, Inferred(None))
    with levels:
        levels.leave()
    return NONE


for _kind in transforms.ENTERING:
    handles(*transforms.ENTERING[_kind])(functools.partial(_enter, _kind))
    handles(*transforms.LEAVING[_kind])(functools.partial(_leave, _kind))


def _at_level(tx: Tracer, primitive: Any, level: Value, tensor: Value, *options: Value) -> Value:
    if constants.unwrap(tx, level) != tx.graph.derivatives.levels.depth:
        raise breaks.DERIVATIVE("it uses a level other than the innermost")
    return call_operator(tx, primitive, [tensor, *options], {})


@handles(*transforms.ADD_BATCH)
def _add_batch(tx: Tracer, tensor: Value, dim: Value, level: Value, /) -> Value:
    return _at_level(tx, transforms.add_batch, level, tensor, dim)


@handles(*transforms.REMOVE_BATCH)
def _remove_batch(tx: Tracer, tensor: Value, level: Value, size: Value, dim: Value, /) -> Value:
    return _at_level(tx, transforms.remove_batch, level, tensor, size, dim)


@handles(*transforms.WRAP)
def _wrap(tx: Tracer, tensor: Value, level: Value, /) -> Value:
    return _at_level(tx, transforms.wrap, level, tensor)


@handles(*transforms.UNWRAP)
def _unwrap(tx: Tracer, tensor: Value, level: Value, /) -> Value:
    return _at_level(tx, transforms.unwrap, level, tensor)


@handles(transforms.make_differentiable)
def _make_differentiable(tx: Tracer, tensor: TensorValue, /) -> Value:
    inferred = infer(tx, transforms.make_differentiable, [tensor], {})
    tensor.node = tx.graph.add_operator(transforms.make_differentiable, [tx.graph.argument(tensor)], {}, inferred)
    return tensor


@handles(transforms.MAKE_DUAL)
def _make_dual(tx: Tracer, primal: Value, tangent: Value, /, *args: Value, **kwargs: Value) -> Value:
    if isinstance(tangent, TensorValue) and not transforms.is_old_batch(example := tx.graph.example(tangent)):
        tx.graph.derivatives.tangents.add(storage_key(transforms.unwrapped(example)))
    return call_operator(tx, transforms.MAKE_DUAL, [primal, tangent, *args], kwargs)


_REPLACEMENTS = {
    transforms.MAKE_DIFFERENTIABLE: polyfills.make_all_differentiable,
    transforms.GRADIENTS_OR_ZEROS: polyfills.gradients_or_zeros,
    **transforms.OPERATORS,
}


@handles_each(*_REPLACEMENTS)
def _call_replacement(original: Any, tx: Tracer, /, *args: Value, **kwargs: Value) -> Value | Frame:
    return calls.begin_call(tx, tx.pin(_REPLACEMENTS[original]), args, kwargs)


@handles_each(*transforms.REFUSING_SAVED_TENSOR_HOOKS)
def _without_saved_tensor_hooks(function: Any, tx: Tracer, /, *args: Value, **kwargs: Value) -> Value | Frame:
    """The wrapper only makes torch refuse such hooks."""
    require_plain_autograd(tx)
    if any(scope.purpose == "`checkpoint`" for scope in tx.graph.scopes):
        raise breaks.DERIVATIVE("hooks for saved tensors are active, as inside a checkpoint")
    return calls.begin_call(tx, tx.pin(function.__wrapped__), args, kwargs)


@handles(*transforms.LOADING_RULES)
def _load_rules(tx: Tracer, /) -> Value:
    return NONE  # entering the level does


@handles_each(*transforms.TENSOR_QUESTIONS)
def _ask_example(question: Callable[[Any], bool], tx: Tracer, tensor: Value, /) -> Value | None:
    return constants.boolean(question(tx.graph.example(tensor))) if isinstance(tensor, TensorValue) else None


@handles(transforms.ARE_ACTIVE)
def _are_active(tx: Tracer, /) -> Value:
    return constants.boolean(tx.graph.derivatives.levels.depth)


@handles(transforms.is_forward_mode_enabled)
def _is_forward_mode_enabled(tx: Tracer, /) -> Value:
    return tx.query(transforms.is_forward_mode_enabled)


@handles(transforms.set_forward_mode_enabled)
def _set_forward_mode_enabled(tx: Tracer, flag: Value, /) -> Value | None:
    return NONE if operators.truth(tx, flag) == operators.truth(tx, _is_forward_mode_enabled(tx)) else None
