"""Replays a schedule as one CUDA graph, which saves the host the work of launching its steps.

A CUDA graph has its addresses built in. Inputs that stay where they are, such as weights, are used in place; the others
are copied in. Outputs are copied out, so those of earlier calls stay valid.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from framejit.compiler.program import viewed
from framejit.compiler.schedule import Buffer, Call, Launch, Schedule
from framejit.operators import is_capturable
from framejit.support.log import log
from framejit.support.nested import leaves
from framejit.torch_internals.autograd_state import below_autograd

Program = Callable[..., tuple[Any, ...]]

_MOST_CAPTURES = 8
_capture_lock = threading.Lock()  # torch allows one capture at a time


def replayed(program: Program, schedule: Schedule) -> Program:
    """The program as a CUDA graph, or as it is if it cannot be one."""
    if obstacle := _obstacle(schedule):
        log("graphs", lambda: f"not replayed as a CUDA graph, because {obstacle}")
        return program
    written = [position for position, buffer in enumerate(schedule.inputs) if buffer in schedule.written]
    return below_autograd(_Replay(program, next(iter(_devices(schedule))), written))


def _devices(schedule: Schedule) -> set[torch.device]:
    parts: list[Any] = [*schedule.inputs, *viewed(schedule.outputs)]
    for step in schedule.steps:
        parts += leaves(step.result) if isinstance(step, Call) else [step]
    return {part.device for part in parts if hasattr(part, "device")}


def _obstacle(schedule: Schedule) -> str | None:
    if schedule.bindings or not all(isinstance(buffer, Buffer) for buffer in schedule.inputs):
        return "it has symbolic sizes or takes numbers"
    if [device.type for device in _devices(schedule)] != ["cuda"]:
        return "its tensors are not all on one GPU"
    for step in schedule.steps:
        if not isinstance(step, Launch) and not (isinstance(step, Call) and _is_capturable(step)):
            return f"{getattr(step, 'function', step)} may need the host"
    return None


def _is_capturable(call: Call) -> bool:
    return isinstance(call.function, OpOverload) and is_capturable(call.function, call.args, call.kwargs)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, device: torch.device) -> Iterator[None]:
    """The garbage collector waits, since freeing another CUDA graph would break the capture."""
    with _capture_lock, contextlib.ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        with torch.cuda.graph(graph, stream=_capture_stream(device), capture_error_mode="thread_local"):
            yield


class _Replay:
    def __init__(self, program: Program, device: torch.device, written: Sequence[int]) -> None:
        self._program, self._device, self._written = program, device, written
        self._lock = threading.Lock()
        self._warm_threads: set[int] = set()
        self._addresses: dict[int, int] | None = None  # by position, of the inputs that have never moved
        self._capture: _Capture | None = None
        self._captures = 0

    def __call__(self, *inputs: torch.Tensor) -> tuple[Any, ...]:
        with self._lock, torch.cuda.device(self._device):
            capture = None if torch.cuda.is_current_stream_capturing() else self._capture_for(inputs)
            return self._program(*inputs) if capture is None else capture.replay(inputs)

    def _capture_for(self, inputs: Sequence[torch.Tensor]) -> _Capture | None:
        if self._addresses is None:
            self._addresses = {position: x.data_ptr() for position, x in enumerate(inputs)}
        for position in [at for at, address in self._addresses.items() if inputs[at].data_ptr() != address]:
            del self._addresses[position]
            self._capture = None
        if self._capture is None and self._captures < _MOST_CAPTURES:
            # Libraries set themselves up on a thread's first call, which must not be captured.
            if threading.get_ident() in self._warm_threads:
                self._captures += 1
                moving = [position for position in range(len(inputs)) if position not in self._addresses]
                self._capture = _Capture(self._program, self._device, inputs, moving, self._written)
            self._warm_threads.add(threading.get_ident())
        return self._capture


class _Capture:
    def __init__(
        self,
        program: Program,
        device: torch.device,
        inputs: Sequence[torch.Tensor],
        moving: Sequence[int],
        written: Sequence[int],
    ) -> None:
        self._copies = {position: _empty_like(inputs[position]) for position in moving}
        self._written = [position for position in written if position in self._copies]
        self._graph, self._stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        with _capturing(self._graph, device):
            self._outputs = program(*(self._copies.get(position, x) for position, x in enumerate(inputs)))

    def replay(self, inputs: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        stream = torch.cuda.current_stream()
        if stream != self._stream:  # every replay uses the same memory
            stream.wait_stream(self._stream)
            self._stream = stream
            for copy in self._copies.values():
                copy.record_stream(stream)
        _copy_all([(copy, inputs[position]) for position, copy in self._copies.items()])
        self._graph.replay()
        outputs = tuple([_empty_like(x) if isinstance(x, torch.Tensor) else x for x in self._outputs])
        pairs = [(new, old) for new, old in zip(outputs, self._outputs, strict=True) if new is not old]
        _copy_all(pairs + [(inputs[position], self._copies[position]) for position in self._written])
        return outputs


def _empty_like(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty_strided(x.shape, x.stride())


def _copy_all(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Targets and sources with the same strides. Those of one dtype take one launch."""
    by_dtype: dict[torch.dtype, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
    for target, source in pairs:
        if 0 in (strides := target.stride()):  # `copy_` refuses to write an element twice
            sizes = [size if step else min(size, 1) for size, step in zip(target.shape, strides, strict=True)]
            target, source = target.as_strided(sizes, strides), source.as_strided(sizes, strides)
        targets, sources = by_dtype.setdefault(target.dtype, ([], []))
        targets.append(target)
        sources.append(source)
    for targets, sources in by_dtype.values():
        torch._foreach_copy_(targets, sources)
