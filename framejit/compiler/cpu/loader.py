"""The CPU as a device of the runtime: its kernels and templates become machine code that the launcher calls."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from framejit.compiler.cpu import kernels
from framejit.compiler.cpu.library import Batch
from framejit.compiler.cpu.matmul.narrow import NarrowMatmul
from framejit.compiler.cpu.matmul.template import Matmul
from framejit.compiler.cpu.target import current_target
from framejit.compiler.cpu.templates.call import TemplateCall
from framejit.compiler.runtime.blueprint import Blueprint
from framejit.compiler.runtime.loader import Device, write_blueprint
from framejit.compiler.runtime.program import NativeCall, ProgramWriter
from framejit.compiler.schedule import Argument, Launch, Schedule, Step, TemplateLaunch
from framejit.support.records import GraphRecord


def compile_schedule(schedule: Schedule, record: GraphRecord, other_devices: Mapping[str, Device]) -> Blueprint:
    batch = Batch(current_target())
    blueprint = write_blueprint(schedule, record, {"cpu": functools.partial(_write, batch), **other_devices})
    with record.owner.phase("generate code"):
        loaded = batch.load()
    return blueprint._replace(code={slot: loaded[code.key] for slot, code in blueprint.code.items()})


def _write(batch: Batch, writer: ProgramWriter, steps: Sequence[Step]) -> int:
    first = steps[0]
    if isinstance(first, Launch):
        writer.launch(*(_kernel(batch, launch) for launch in (first, first.undo) if launch))
        return 1
    group: list[Any] = [first, *itertools.takewhile(lambda step: _can_join(first, step), steps[1:])]
    writer.launch(_templates(batch, group))
    return len(group)


def _kernel(batch: Batch, launch: Launch) -> NativeCall:
    code = batch.kernel(launch.kernel.text, lambda f: kernels.write_kernel(launch.kernel, f))
    return launch.label or launch.kernel.name, code, launch.arguments


def _can_join(first: Any, step: Step) -> bool:
    """Whether both multiply one input by weights, as the projections of queries, keys and values do."""
    return all(
        isinstance(member, TemplateLaunch)
        and isinstance(member.template, Matmul | NarrowMatmul)
        and member.template == first.template
        and member.inputs[0] == first.inputs[0]
        and isinstance(member.outputs[0].sizes[2], int)
        for member in (first, step)
    )


def _templates(batch: Batch, group: Sequence[TemplateLaunch]) -> NativeCall:
    calls: list[TemplateCall] = []
    arguments: list[Argument] = []
    for step in group:
        calls.append(TemplateCall(step, len(arguments)))
        arguments += calls[-1].arguments()
    template: Any = group[0].template
    key = "\n".join(call.key() for call in calls)
    name = " ".join(step.label for step in group) if "@" in group[0].label else template.name
    return name, batch.kernel(key, lambda f: template.write(f, *calls)), arguments
