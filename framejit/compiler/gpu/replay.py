"""Replays a schedule as one CUDA graph, which saves the host the work of launching its steps.

A CUDA graph has its addresses built in. Inputs that stay where they are, such as weights, are used in place; the others
are copied in. Outputs are copied out, so those of earlier calls stay valid.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from framejit.compiler.gpu.contract import Gpu
from framejit.compiler.program import viewed
from framejit.compiler.schedule import Buffer, Call, Launch, Schedule, TemplateLaunch
from framejit.operators import is_capturable
from framejit.support import interrupts, weak
from framejit.support.errors import FramejitWarning
from framejit.support.log import log
from framejit.support.nested import leaves
from framejit.torch_internals.autograd_state import below_autograd

Program = Callable[..., tuple[Any, ...]]

_MOST_CAPTURES = 8
_capture_lock = threading.Lock()  # torch allows one capture at a time


def replayed(program: Program, schedule: Schedule, owner: object, gpus: Mapping[torch.device, Gpu]) -> Program:
    """The program as a CUDA graph, or as it is if it cannot be one. Graphs with one owner share their memory."""
    if obstacle := _obstacle(schedule, gpus):
        log("graphs", lambda: f"not replayed as a CUDA graph, because {obstacle}")
        return program
    written = [position for position, buffer in enumerate(schedule.inputs) if buffer in schedule.written]
    (device,) = _devices(schedule)
    return below_autograd(_Replay(program, _pools.setdefault((id(owner), device), _Pool(owner, gpus[device])), written))


def _devices(schedule: Schedule) -> set[torch.device]:
    parts: list[Any] = [*schedule.inputs, *viewed(schedule.outputs)]
    for step in schedule.steps:
        parts += leaves(step.result) if isinstance(step, Call) else [step]
    return {part.device for part in parts if hasattr(part, "device")}


def _obstacle(schedule: Schedule, gpus: Mapping[torch.device, Gpu]) -> str | None:
    if schedule.bindings or not all(isinstance(buffer, Buffer) for buffer in schedule.inputs):
        return "it has symbolic sizes or takes numbers"
    if [device in gpus for device in _devices(schedule)] != [True]:
        return "its tensors are not all on one GPU that kernels are generated for"
    for step in schedule.steps:
        if not isinstance(step, (Launch, TemplateLaunch)) and not (isinstance(step, Call) and _is_capturable(step)):
            return f"{getattr(step, 'function', step)} may need the host"
    return None


def _is_capturable(call: Call) -> bool:
    return isinstance(call.function, OpOverload) and is_capturable(call.function, call.args, call.kwargs)


class _Pool:
    """The memory that the CUDA graphs of one callable share. They take turns, and copy their outputs out at once.

    cuBLAS has a workspace for each stream, which a capture takes from its pool, and which torch frees along with any
    graph of that stream. So a pool has a stream of its own, and keeps all its graphs for as long as one is in use.
    """

    def __init__(self, owner: object, gpu: Gpu) -> None:
        self.device, self.lock = gpu.device, threading.Lock()
        self._owner, self._gpu = owner, gpu  # the owner stays alive, so its `id` means it
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._last_stream: torch.cuda.Stream | None = None

    @functools.cached_property
    def _own_stream(self) -> torch.cuda.Stream:
        return self._gpu.new_stream()

    def take_turn(self) -> torch.cuda.Stream:
        """Make the current stream wait for the last one that used the memory."""
        stream = torch.cuda.current_stream()
        if self._last_stream is not None and stream != self._last_stream:
            stream.wait_stream(self._last_stream)
        self._last_stream = stream
        return stream

    @contextlib.contextmanager
    def capturing(self) -> Iterator[torch.cuda.CUDAGraph]:
        """The garbage collector waits, since freeing another CUDA graph would break the capture."""
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        pool = self._graphs[0].pool() if self._graphs else None
        with _capture_lock, contextlib.ExitStack() as stack:
            if gc.isenabled():
                gc.disable()
                stack.callback(gc.enable)
            stack.callback(torch.cuda.set_stream, stream)  # torch forgets to, if the capture cannot be ended
            with torch.cuda.graph(graph, pool, self._own_stream, capture_error_mode="thread_local"):
                yield graph
        self._graphs.append(graph)
        stream.wait_stream(self._own_stream)  # it has set up the random generator


_pools: weakref.WeakValueDictionary[tuple[int, torch.device], _Pool] = weak.table(weakref.WeakValueDictionary())


class _Replay:
    def __init__(self, program: Program, pool: _Pool, written: Sequence[int]) -> None:
        self._program, self._pool, self._written = program, pool, written
        self._warm_threads: set[int] = set()
        self._addresses: dict[int, int] | None = None  # by position, of the inputs that have never moved
        self._capture: _Capture | None = None
        self._captures = 0

    def __call__(self, *inputs: torch.Tensor) -> tuple[Any, ...]:
        with self._pool.lock, torch.cuda.device(self._pool.device):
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
                self._capture_now(inputs, [at for at in range(len(inputs)) if at not in self._addresses])
            self._warm_threads.add(threading.get_ident())
        return self._capture

    def _capture_now(self, inputs: Sequence[torch.Tensor], moving: Sequence[int]) -> None:
        """A capture runs nothing, so after a failure the program can still run, and raise whatever it has to."""
        self._captures += 1
        try:
            self._capture = _Capture(self._program, self._pool, inputs, moving, self._written)
        except RuntimeError as error:  # memory is short, or an operator needed the host after all
            if interrupts.is_from_signal(error):
                raise
            self._captures = _MOST_CAPTURES
            warnings.warn(f"framejit goes on without a CUDA graph, as capturing failed: {error}", FramejitWarning, 2)


class _Capture:
    def __init__(
        self,
        program: Program,
        pool: _Pool,
        inputs: Sequence[torch.Tensor],
        moving: Sequence[int],
        written: Sequence[int],
    ) -> None:
        self._copies = {position: _empty_like(inputs[position]) for position in moving}
        self._written = [position for position in written if position in self._copies]
        self._pool, self._stream = pool, torch.cuda.current_stream()
        with pool.capturing() as self._graph:
            self._outputs = program(*(self._copies.get(position, x) for position, x in enumerate(inputs)))

    def replay(self, inputs: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        if (stream := self._pool.take_turn()) != self._stream:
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
