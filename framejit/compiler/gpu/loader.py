"""Loads a schedule whose launches on some devices are Triton kernels. Each becomes a Python step of the program."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from framejit.compiler.cpu.loader import compile_schedule
from framejit.compiler.gpu.attention.launcher import AttentionLauncher, FlexSignature, describe
from framejit.compiler.gpu.contract import MULTIPLE, Gpu, TritonSource
from framejit.compiler.gpu.launcher import Launcher
from framejit.compiler.gpu.replay import Program, replayed
from framejit.compiler.gpu.target import TARGET
from framejit.compiler.index import Index, hint
from framejit.compiler.ir import Kernel
from framejit.compiler.ops import ScalarArgument
from framejit.compiler.pipeline import schedule_graph
from framejit.compiler.runtime.program import ProgramWriter
from framejit.compiler.schedule import Launch, Pointer, Schedule, TemplateLaunch
from framejit.compiler.target import DeviceTarget
from framejit.support.records import GraphRecord

_UNDO_LOG = ScalarArgument("undo log")  # an extra input: a list, for each call, of what takes its writes to inputs back


def compile_with_gpus(
    graph: fx.Graph,
    record: GraphRecord,
    other_targets: Mapping[str, DeviceTarget],
    gpus: Mapping[torch.device, Gpu],
    cuda_graphs: bool = False,
) -> Program:
    schedule = schedule_graph(graph, record, {**other_targets, **{device.type: TARGET for device in gpus}})
    program = load(schedule, record, gpus)
    return replayed(program, schedule, record.owner, gpus) if cuda_graphs else program


class _Step(NamedTuple):
    launcher: Launcher | AttentionLauncher
    pointers: Sequence[Pointer]
    sizes: Sequence[Index]
    scalars: Sequence[ScalarArgument]

    @property
    def arguments(self) -> list[Any]:
        return [*self.pointers, *self.sizes, *self.scalars]

    def expected_sources(self) -> list[TritonSource]:
        """For the sizes that the graph was traced with, and tensors that start where the allocator put them."""
        aligned = [hint(offset) * buffer.dtype.itemsize % MULTIPLE == 0 for buffer, offset in self.pointers]
        return self.launcher.sources(aligned, [hint(size) for size in self.sizes])


def load(schedule: Schedule, record: GraphRecord, gpus: Mapping[torch.device, Gpu]) -> Program:
    @functools.cache
    def launcher(code: Kernel | FlexSignature, device: torch.device) -> Launcher | AttentionLauncher:
        return Launcher(code, gpus[device]) if isinstance(code, Kernel) else AttentionLauncher(code, gpus[device])

    @functools.cache
    def prepared(launch: Launch | TemplateLaunch) -> _Step:
        if isinstance(launch, Launch):
            return _Step(launcher(launch.kernel, launch.device), launch.pointers, launch.sizes, launch.scalars)
        signature, pointers, sizes, scalars = describe(launch)
        return _Step(launcher(signature, launch.device), pointers, sizes, scalars)

    def write(writer: ProgramWriter, steps: Sequence[Any]) -> int:
        step = prepared(steps[0])
        writer.call(step.launcher, step.arguments, ())
        if isinstance(steps[0], Launch) and steps[0].undo:
            undo = prepared(steps[0].undo)
            buffers = [pointer.buffer for pointer in undo.pointers]
            note = functools.partial(_note_undo, undo.launcher, len(buffers))
            writer.call(note, [_UNDO_LOG, *buffers, *undo.arguments], ())
        return 1

    devices = {device.type: write for device in gpus}
    launches = [step for step in schedule.steps if isinstance(step, (Launch, TemplateLaunch)) and step.device in gpus]
    with record.owner.phase("generate code"):
        for device, gpu in gpus.items():
            own = [prepared(launch) for launch in launches if launch.device == device]
            gpu.load([source for step in own for source in step.expected_sources()])
    if not any(isinstance(launch, Launch) and launch.undo for launch in launches):
        return compile_schedule(schedule, record, devices).link()
    logged = dataclasses.replace(schedule, inputs=[*schedule.inputs, _UNDO_LOG])
    return functools.partial(_run_or_undo, compile_schedule(logged, record, devices).link())


def _note_undo(launcher: Callable[..., object], tensor_count: int, log: list[Any], *arguments: Any) -> tuple[()]:
    """The tensors keep the memory at the launch's addresses alive."""
    log.append((functools.partial(launcher, *arguments[tensor_count:]), arguments[:tensor_count]))
    return ()


def _run_or_undo(program: Program, *inputs: Any) -> tuple[Any, ...]:
    log: list[Any] = []
    try:
        return program(*inputs, log)
    except BaseException:
        for undo, _ in reversed(log):
            undo()
        raise
