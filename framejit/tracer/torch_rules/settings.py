"""Functions that ask about or change torch's state, and whether code is being compiled."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch

from framejit.support.type_facts import NATIVE_ENUMS
from framejit.torch_internals import accelerators, dynamo, functions, profiler
from framejit.torch_internals.autograd_state import set_grad_enabled
from framejit.tracer import breaks, constants
from framejit.tracer.handlers import handles, handles_each, handles_named
from framejit.tracer.journal import step
from framejit.tracer.origins import is_users
from framejit.tracer.protocols import assignment, attributes, operators
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules.modes import AUTOCAST_DEVICES, Modes
from framejit.variables import (
    FALSE,
    NONE,
    TRUE,
    Constant,
    Object,
    Value,
)

# Their answers follow from the state that every segment guards, and from what the trace has done to it.
_GUARDED = (
    *(torch.is_inference_mode_enabled, torch.get_default_dtype, torch.is_autocast_enabled, torch.get_autocast_dtype),
    *(torch.is_autocast_cpu_enabled, torch.are_deterministic_algorithms_enabled, *functions.STATE_QUESTIONS),
)
# Their answers hold for the life of the process.
_FIXED = (
    *accelerators.FIXED_QUESTIONS,
    *(torch.promote_types, torch.can_cast, torch.compiler.is_exporting),
    *functions.FIXED_QUESTIONS,
)
_ABOUT_MODES = re.compile("grad|autocast|inference|dispatch|multithreading")
_GETTER = re.compile(r"_?(get|is|has)_\w+|(?!\w*_set_)_\w+_(enabled|available)")


@handles_each(*_GUARDED, *_FIXED)
def _fold(function: Any, tx: Tracer, /, *args: Value, **kwargs: Value) -> Value:
    return constants.fold(tx, function, args, kwargs)


@handles(torch.is_grad_enabled)
def _is_grad_enabled(tx: Tracer, /) -> Value:
    if tx.graph.scope.private_from is not None:
        raise breaks.SUBGRAPH(f"{tx.graph.scope.purpose} has a backward that uses grad mode, which `create_graph` sets")
    return constants.boolean(torch.is_grad_enabled())


@handles(torch.get_default_device)
def _default_device(tx: Tracer, /) -> Value:
    return Constant(torch.empty(0, device=tx.graph.default_device).device)


def ask(tx: Tracer, real: Any, args: list[Value]) -> Value | None:
    """Any other of torch's getters is asked again by the guards."""
    module = getattr(real, "__module__", None) or ""
    if not functions.is_native_module(module) or not _GETTER.fullmatch(real.__name__):
        return None
    return _ask(tx, real, args)


@step
def _ask(tx: Tracer, real: Any, args: list[Value]) -> Value | None:
    if not all(constants.is_plain(tx, arg, mutable=False) for arg in args):
        return None
    if _ABOUT_MODES.search(real.__name__) and tx.graph.modes != tx.graph.entry_modes:
        return None  # the guards would ask before the change
    arguments = [constants.unwrap(tx, arg) for arg in args]
    if not isinstance(constants.attempt(tx, real, *arguments), bool | int | str | torch.dtype | None):
        return None
    return tx.query(real, *map(Constant, arguments))


@handles(torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling)
def _is_compiling(tx: Tracer, /) -> Value:
    """True for the user and for libraries, which ask in order to take traceable paths. torch's own change results."""
    askers = tx.frames[-2:]  # libraries wrap the question in a function of their own
    filename = tx.frame.listing.code.co_filename
    is_told = is_users(filename) or filename.endswith(functions.COLLECTIVES_FILE)
    if not is_told or tx.policy.is_for_helper or any(frame.listing in tx.policy.eager_frames for frame in askers):
        return FALSE
    tx.asked_if_compiling.update(dict.fromkeys(askers))
    return TRUE


@handles_named(*dynamo.GRAPH_BREAK)
def _dynamo_graph_break(tx: Tracer, /, msg: Value = NONE) -> Value:
    if is_users(tx.frame.listing.code.co_filename):
        raise breaks.EXPLICIT()
    return NONE  # torch's own are about torch.compile's weak points


@handles_each(set_grad_enabled, torch.set_autocast_enabled, torch.set_autocast_dtype)
def _set_mode(function: Any, tx: Tracer, /, *args: Value) -> Value | None:
    """Really change the mode, so that inference sees it. The trace restores it, and the segment repeats the change."""
    if function is not set_grad_enabled and not (len(args) == 2 and constants.unwrap(tx, args[0]) in AUTOCAST_DEVICES):
        return None
    constants.fold(tx, function, args)
    tx.graph.modes = Modes.current()
    return NONE


def _leave_autocast() -> None:
    if torch.autocast_decrement_nesting() == 0:
        torch.clear_autocast_cache()


def _undoes_last(tx: Tracer, function: Callable[..., Any]) -> bool:
    """Drop the latest pending call of `function`, if there is one."""
    for position in reversed(range(len(tx.effects))):
        if tx.effects[position][0] is function:
            del tx.effects[position]
            return True
    return False


@handles(torch.autocast_increment_nesting)
def _enter_autocast(tx: Tracer, /) -> Value:
    tx.effects.append((torch.autocast_increment_nesting, ()))
    return Constant(1)


@handles(torch.autocast_decrement_nesting)
def _exit_autocast(tx: Tracer, /) -> Value:
    """The count only says when to clear the cache of cast weights, which the segment sees to."""
    if not _undoes_last(tx, torch.autocast_increment_nesting):
        tx.effects.append((_leave_autocast, ()))
    is_nested = any(function is torch.autocast_increment_nesting for function, _ in tx.effects)
    tx.graph.has_left_autocast |= not is_nested and not any(is_on for is_on, _ in tx.graph.entry_modes.autocast)
    return Constant(1)


@handles(torch.is_autocast_cache_enabled)
def _is_cache_enabled(tx: Tracer, /) -> Value:
    pending = [args[0] for function, args in tx.effects if function is torch.set_autocast_cache_enabled]
    return pending[-1] if pending else constants.boolean(torch.is_autocast_cache_enabled())


@handles(torch.set_autocast_cache_enabled)
def _set_cache_enabled(tx: Tracer, flag: Value, /) -> Value:
    _undoes_last(tx, torch.set_autocast_cache_enabled)
    tx.graph.caches_casts = constants.unwrap(tx, flag)
    if tx.graph.caches_casts != torch.is_autocast_cache_enabled():
        tx.effects.append((torch.set_autocast_cache_enabled, (flag,)))
    return NONE


@handles(torch.inference_mode.__enter__)
def _enter_inference(tx: Tracer, manager: Object, /) -> Value | None:
    if manager.source is not None:
        raise breaks.Cut(tx.step, runs_instruction=True)
    context = torch.inference_mode(constants.unwrap(tx, attributes.get_attribute(tx, manager, "mode")))
    context.__enter__()
    tx.entered.append(context)
    manager.fields["entered"] = tx.new_object(type(context))
    tx.graph.modes = Modes.current()
    return NONE


@handles(torch.inference_mode.__exit__)
def _exit_inference(tx: Tracer, manager: Object, /, *exception: Value) -> Value:
    if manager.fields.pop("entered", None) is None:
        raise breaks.Cut(tx.step, runs_instruction=True)
    tx.entered.pop().__exit__(None, None, None)
    tx.graph.modes = Modes.current()
    return NONE


@handles(torch.autograd.profiler.record_function.__enter__)
def _enter_range(tx: Tracer, manager: Object, /) -> Value:
    """A labelled range matters only to a running profiler. CPython may be the one to end it, so it needs a record."""
    if constants.unwrap(tx, attributes.get_attribute(tx, tx.pin(torch.autograd.profiler), profiler.ENABLED_FLAG)):
        raise breaks.SIDE_EFFECT("record_function, under the profiler,")
    assignment.set_attribute(tx, manager, "record", tx.pin(profiler.ended_range()))
    return manager


@handles(torch.autograd.profiler.record_function.__exit__)
def _exit_range(tx: Tracer, manager: Object, /, *exception: Value) -> Value:
    if not operators.identical(tx, attributes.get_attribute(tx, manager, "record"), tx.pin(profiler.ended_range())):
        raise breaks.SIDE_EFFECT("record_function, under the profiler,")
    return NONE


@handles(*(vars(kind)["value"].fget for kind in NATIVE_ENUMS))
def _enum_value(tx: Tracer, member: Value, /) -> Value:
    return Constant(constants.unwrap(tx, member).value)
