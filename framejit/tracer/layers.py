"""Traces a model's repeated layers without interpreting each one's bytecode.

The second time that a module's `forward` is called in the same way, a journal is kept. Later layers take its steps,
which read their own attributes and add their own guards and operators. If a result looks different before anything
has changed, the layer is interpreted as usual. If that happens later, the trace starts again without the journal.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch

from framejit.support import interrupts
from framejit.torch_internals.modules import MEMBER_TABLES
from framejit.tracer import breaks
from framejit.tracer.builtin.storage import real_instance_dict
from framejit.tracer.frame import Frame
from framejit.tracer.inferences import OtherOperands
from framejit.tracer.journal import Journal, Layer, Moment, Registers, Unsuitable
from framejit.tracer.state import Tracer
from framejit.variables import DictValue, ListValue, Object, SetValue, TensorValue, Value

_MOST_UNLIKE = 3  # kinds of module that have made a site's trace start again
_MOST_ATTEMPTS = 3  # to keep a journal of one kind of call
_MOST_WORK = 1_900_000  # near its budget, the interpreter must count for itself


def enter(tx: Tracer, frame: Frame, module: Object) -> Value | None:
    """The result of a `forward` that is about to start, if it need not be interpreted."""
    if tx.journal is not None or not _may_repeat(tx, module):
        return None
    inputs = [value.example for value in frame.variables.values() if isinstance(value, TensorValue)]
    shapes = [getattr(example, "_metadata", None) for example in inputs]
    place = len(tx.frames), tx.resumable_depth, tx.nesting, tx.handled
    kind = frame.listing, _build_of(tx.layers.builds, module.real), *shapes, *place
    if (layer := tx.layers.known.get(kind)) is not None and (result := _repeat(tx, layer, frame, module)) is not None:
        return result
    tx.layers.calls[kind] += 1
    if 1 < tx.layers.calls[kind] <= 1 + _MOST_ATTEMPTS:
        with contextlib.suppress(Unsuitable):
            tx.journal = Journal(tx, frame, _finisher(tx, kind))
    return None


def leave(tx: Tracer, journal: Journal, result: Value) -> None:
    """The journal's frame returns."""
    tx.journal = None
    with contextlib.suppress(Unsuitable):
        journal.finish(journal, result)


def _may_repeat(tx: Tracer, module: Object) -> bool:
    unlike = tx.history.unlike_layers
    if len(unlike) >= _MOST_UNLIKE or id(module.type) in unlike or module.source is None:
        return False
    # What was written to a class or a field is read back without a step.
    if any(type(value) not in (DictValue, ListValue, SetValue) or value.written_fields for value in tx.changed):
        return False
    return tx.graph.operator_count > 0 and tx.is_ordinary and not any(frame.generator for frame in tx.frames)


def _finisher(tx: Tracer, kind: Hashable) -> Callable[[Journal, Value], None]:
    operators, effects, generators = tx.graph.operator_count, list(tx.effects), len(tx.generators)
    blocks, jumps = set(tx.graph.exits.last_in_block), len(tx.jumps)

    def finish(journal: Journal, result: Value) -> None:
        own_blocks = (block.frame not in tx.frames[:-1] for block in tx.graph.exits.last_in_block.keys() - blocks)
        may_clean_up = (_may_clean_up(generator.frame) for generator in tx.generators[generators:])
        if tx.graph.operator_count == operators or tx.effects != effects or any((*own_blocks, *may_clean_up)):
            raise Unsuitable
        made, (entered, *jumped) = journal.operand(result), [tx.entered_users_code_at, *tx.jumps[jumps:]]
        ending = journal.moment(), entered - journal.first_step, [step - journal.first_step for step in jumped]
        journal.fixed.update(filter(_has_cached_fields, journal.registers))
        journal.fixed.update(journal.registers.keys() & {*tx.object_keys, *tx.addresses})
        others = journal.fixed - journal.registers.keys()
        for number, inference in journal.inferences.finish(result).items() if tx.history.repeats_inferences else ():
            journal.steps[number] = journal.steps[number]._replace(inference=inference)
        tx.layers.known[kind] = Layer(journal.takes_the_same, journal.steps, made, *ending, journal.common, others)

    return finish


def _repeat(tx: Tracer, layer: Layer, frame: Frame, module: Object) -> Value | None:
    registers = Registers(tx, layer)
    if tx.step < tx.stop <= tx.step + layer.end.step or tx.work + layer.end.work > _MOST_WORK:
        return None
    operands = [frame.function, frame.variables]
    if not layer.common.isdisjoint(tx.changed) or not layer.takes_the_same(registers, operands):
        return None
    interrupts.safe_point()
    start, before = Moment([], tx.resumable_depth, tx.nesting, tx.step, tx.work), _changes(tx)
    base = len(tx.frames)
    try:
        is_alike = _take_steps(tx, layer, registers)
    except (breaks.GraphBreak, breaks.Raised):  # the real frames are needed to go on from these
        is_alike, before = False, None
    except OtherOperands:
        tx.history.repeats_inferences = False
        raise breaks.Retrace from None
    finally:
        tx.layers.inference = None
    tx.frames[base:], tx.resumable_depth, tx.nesting, tx.step, tx.work = start
    if is_alike:
        tx.jumps += [tx.step + step for step in layer.jumps]
        if layer.entered_users_code_at >= 0:
            tx.entered_users_code_at = tx.step + layer.entered_users_code_at
        tx.step, tx.work = tx.step + layer.end.step, tx.work + layer.end.work
        return layer.result(registers)  # type: ignore[no-any-return]
    if _changes(tx) != before:
        tx.history.unlike_layers.add(id(module.type))
        raise breaks.Retrace
    return None


def _take_steps(tx: Tracer, layer: Layer, registers: Registers) -> bool:
    base, first_step, first_work = len(tx.frames), tx.step, tx.work
    for moment, function, operands, looks_the_same, tx.layers.inference in layer.steps:
        tx.frames[base:], tx.resumable_depth, tx.nesting, step, work = moment
        tx.step, tx.work = first_step + step, first_work + work
        if not looks_the_same(registers, function(tx, *[operand(registers) for operand in operands])):
            return False
    return True


def _changes(tx: Tracer) -> object:
    graph = tx.graph
    return tx.writes, len(graph.scope.graph.nodes), graph.modes, list(tx.effects), len(tx.entered), tx.is_ordinary


def _build_of(builds: dict[int, int], module: Any) -> int:
    """A guess at which modules are alike. A wrong one costs only time."""

    def outline(name: str, value: Any) -> Hashable:
        if name not in MEMBER_TABLES or type(value) not in (dict, OrderedDict):
            return _outline(value)
        members = list(value.values())
        return tuple([_build_of(builds, m) if issubclass(type(m), torch.nn.Module) else _outline(m) for m in members])

    if id(module) not in builds:
        builds[id(module)] = 0  # it may hold itself
        attributes = list(real_instance_dict(module).items())
        builds[id(module)] = hash((id(type(module)), *itertools.starmap(outline, attributes)))
    return builds[id(module)]


def _has_cached_fields(value: Value) -> bool:
    """Reading those again takes no step and adds no guard, but for a partial function's."""
    is_outside = isinstance(value, Object) and value.source is not None
    return is_outside and value.type is not functools.partial and bool(vars(value)["fields"])


def _may_clean_up(frame: Frame | None) -> bool:
    return frame is not None and frame.listing.instructions[frame.offset].handler is not None


def _outline(value: Any) -> Hashable:
    kind = type(value)
    if kind is bool or kind is str:
        return value  # type: ignore[no-any-return]
    if kind is dict or kind is OrderedDict:
        return len(value)
    if kind is tuple:
        return tuple([item for item in value[:4] if type(item) is int])
    if kind is torch.Tensor or kind is torch.nn.Parameter:
        return value.dtype, value.is_nested or value.shape
    return id(kind)
