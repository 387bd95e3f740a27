"""Compiles the steps of a schedule, and writes the program that runs them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from framejit.compiler.index import Expr, Index, substitute
from framejit.compiler.ops import ScalarArgument
from framejit.compiler.program import viewed
from framejit.compiler.runtime.blueprint import Blueprint
from framejit.compiler.runtime.program import ProgramWriter
from framejit.compiler.schedule import Buffer, Call, Enter, Launch, Leave, Schedule, Step, TemplateLaunch, View
from framejit.support.nested import leaves, map_leaves
from framejit.support.records import GraphRecord
from framejit.torch_internals import bindings, dispatch, profiler

# All that the runtime knows of a device. It writes the first of these steps, which is one of its kernels or templates,
# and says how many it took: it may run the next few as part of the same launch.
Device = Callable[[ProgramWriter, Sequence[Step]], int]
_MOST_JOINED = 4
_READ_NUMBER = torch.ops.aten._local_scalar_dense.default


def write_blueprint(schedule: Schedule, record: GraphRecord, devices: Mapping[str, Device]) -> Blueprint:
    """`devices` are by their type."""
    with record.owner.phase("generate code"):
        writer, steps, written = ProgramWriter(schedule), schedule.steps, 0
        addressed = {buffer for part in (*steps, schedule.outputs) for buffer in _addressed(part)}
        addressed.update(viewed(schedule.outputs))  # a backward graph may read one
        for position, step in enumerate(steps):
            if isinstance(step, Call):
                _write_call(writer, step, addressed)
            elif isinstance(step, Enter):
                writer.enter(step)
            elif isinstance(step, Leave):
                writer.leave(step)
            else:
                writer.note_extents(_extents(step) if writer.is_in_region else ())
                if position >= written:
                    written = position + devices[step.device.type](writer, steps[position : position + _MOST_JOINED])
            writer.release(schedule.releases.get(position, ()))
        calls_torch = any(_addressed(schedule.outputs)) or any(isinstance(step, Call) for step in steps)
        return writer.finish(calls_torch)


def _extents(step: Launch | TemplateLaunch) -> list[Index]:
    """The numbers on which the work and the scratch memory of a kernel depend."""
    if isinstance(step, TemplateLaunch):
        return [number for view in (*step.inputs, *step.outputs) for number in (*view.sizes, *view.strides)]
    given = dict(zip(step.kernel.sizes, step.sizes, strict=True))
    return [substitute(variable.size, given) for variable in (*step.kernel.parallel, *step.kernel.reduced)]


def _addressed(part: object) -> Iterator[Buffer]:
    """The buffers whose memory is reached through the strides that the schedule assumes."""
    match part:
        case View(buffer) if part != buffer.whole:
            yield buffer
        case Launch(pointers=pointers, undo=undo):
            yield from (pointer.buffer for pointer in pointers)
            yield from _addressed(undo)
        case TemplateLaunch(inputs=inputs, functions=functions, epilogue=epilogue):
            yield from (view.buffer for view in inputs)
            yield from _addressed([*functions, epilogue])
        case Call(args=args, kwargs=kwargs):
            yield from _addressed([*args, *kwargs.values()])
        case list() | tuple() if not isinstance(part, View):
            for item in part:
                yield from _addressed(item)


def _write_call(writer: ProgramWriter, call: Call, addressed: Container[Buffer]) -> None:
    """A step that calls ATen or Python. `addressed` holds the buffers whose strides something relies on."""
    writer.call(_callee(call), call.args, call.result, call.kwargs)
    for symbol, buffer, part, dim in call.bindings:
        writer.call(bindings.tensor_method(part), (buffer, dim), symbol)
    for buffer in leaves(call.result):
        if isinstance(buffer, Buffer):
            writer.expect(buffer, with_strides=buffer in addressed)


def _callee(call: Call) -> Any:
    function = call.function
    if "@" in call.label:  # for a profile, which needs to know its line
        return functools.partial(profiler.in_range, call.label, function)
    if not isinstance(function, OpOverload) or function.namespace != "aten":
        return function  # a custom operator's error is known by the frame of its call
    if function is _READ_NUMBER and set(call.args[0].sizes) <= {1}:
        return bindings.tensor_method("item")
    with dispatch.only_kernels():
        args, kwargs = map_leaves(_stand_in, (call.args, call.kwargs))
    return bindings.fastest(function, args, kwargs)


def _stand_in(argument: Any) -> Any:
    """Something that torch's parser takes for the same type."""
    if isinstance(argument, View):
        return torch.empty([1] * len(argument.sizes), dtype=argument.buffer.dtype, device="cpu")
    return 1 if isinstance(argument, Expr) else 1.0 if type(argument) is ScalarArgument else argument
