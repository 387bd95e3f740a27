"""Compiles the steps of a schedule, and writes the program that runs them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import torch

from framejit.compiler.cpu import kernels
from framejit.compiler.cpu.invocation import Invocation
from framejit.compiler.cpu.library import load_kernel
from framejit.compiler.cpu.target import current_target
from framejit.compiler.cpu.template_kernels import invocations_by_step
from framejit.compiler.runtime.blueprint import Blueprint
from framejit.compiler.runtime.calls import call_step, output_step
from framejit.compiler.runtime.program import NativeCall, ProgramWriter
from framejit.compiler.schedule import Buffer, Call, Launch, Schedule, TemplateLaunch, View
from framejit.support.records import GraphRecord


def write_blueprint(
    schedule: Schedule,
    record: GraphRecord,
    launchers: Mapping[torch.device, Callable[[ProgramWriter, Launch], None]] | None = None,
) -> Blueprint:
    """`launchers` write the launches on their devices. The others run as the CPU's machine code."""
    with record.owner.phase("generate code"):
        writer = ProgramWriter(schedule)
        addressed = {buffer for part in (*schedule.steps, schedule.outputs) for buffer in _addressed(part)}
        template_kernels = invocations_by_step(schedule.steps)
        for position, step in enumerate(schedule.steps):
            if isinstance(step, Call):
                writer.call(*call_step(step, addressed))
            elif isinstance(step, Launch):
                (launchers or {}).get(step.device, _launch_on_cpu)(writer, step)
            elif step in template_kernels:
                writer.launch(_native(template_kernels[step]))
            writer.release(schedule.releases.get(position, ()))
        last, outputs = output_step(schedule.outputs)
        if last is not None:
            writer.call(*last)
        calls_torch = any(_addressed(schedule.outputs)) or any(isinstance(step, Call) for step in schedule.steps)
        return writer.finish(outputs, calls_torch)


def _native(invocation: Invocation) -> NativeCall:
    return NativeCall(invocation.name, load_kernel(invocation, current_target()), invocation.arguments)


def _launch_on_cpu(writer: ProgramWriter, step: Launch) -> None:
    writer.launch(_native(kernels.invocation(step)), _native(kernels.invocation(step.undo)) if step.undo else None)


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
