"""The thread that compiles for `on_miss="background"`. It exists only while there is work."""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Container, Hashable, Iterator
from dataclasses import dataclass, field

import torch

from framejit.frames import _hook
from framejit.guards import torch_state
from framejit.support import collector, interrupts, system
from framejit.torch_internals import native, switches
from framejit.tracer.torch_rules import modes

_MOST_JOBS = 32  # waiting for one site
_MOST_ALIKE = 3  # of those, with arguments that look the same: the objects behind them may differ


@dataclass(eq=False)
class Job:
    owner: object
    site: object
    signature: Hashable
    compile: Callable[[], object]
    on_error: Callable[[Exception], None]
    state: torch_state.TorchState = field(default_factory=torch_state.snapshot)
    modes: modes.Modes = field(default_factory=modes.Modes.current)
    caches_casts: bool = field(default_factory=torch.is_autocast_cache_enabled)
    flushes: bool = field(default_factory=switches.flushes_subnormals)
    context: contextvars.Context = field(default_factory=contextvars.copy_context)

    def run(self) -> None:
        with self._callers_modes():
            if torch_state.snapshot().codes == self.state.codes:  # else a switch for the whole process has changed
                self.context.run(self.compile)

    @contextlib.contextmanager
    def _callers_modes(self) -> Iterator[None]:
        torch.set_flush_denormal(self.flushes)
        torch.set_autocast_cache_enabled(self.caches_casts)
        with modes.applied(self.modes), self.state.default_device or contextlib.nullcontext():
            yield


class _Worker:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._changed = threading.Condition()
        self._jobs: deque[Job] = deque()  # the first is under way
        self._thread: threading.Thread | None = None
        self._is_closed = False

    def has_room(self, site: object, signature: Hashable) -> bool:
        waiting = [job.signature for job in list(self._jobs) if job.site is site]
        return len(waiting) < _MOST_JOBS and waiting.count(signature) < _MOST_ALIKE

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._is_closed:
                return
            if self._thread is None:
                thread = threading.Thread(target=self._work, name="framejit compiler", daemon=True)
                try:
                    thread.start()
                except RuntimeError:  # the process is ending, or may have no more threads
                    return
                self._thread = thread
            self._jobs.append(job)

    def wait(self, owners: Container[object], timeout: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: all(job.owner not in owners for job in self._jobs), timeout)

    def cancel(self, owner: object = None) -> None:
        """Drop the jobs of one owner, or all. One that is under way ends at its next safe point."""
        with self._changed:
            dropped = [job for job in self._jobs if owner is None or job.owner is owner]
            if not dropped or self._thread is threading.current_thread():
                return
            first = self._jobs[0]
            self._jobs = deque(job for job in self._jobs if job is first or job not in dropped)
            if first in dropped:
                assert self._thread is not None
                interrupts.cancelled.add(self._thread.ident)
                _hook.hurrying(lambda: self._changed.wait_for(lambda: first not in self._jobs))

    def close(self) -> None:
        """A daemon thread that is inside LLVM or torch when the interpreter ends would abort the process."""
        with self._changed:
            self._is_closed, thread = True, self._thread
        self.cancel()
        if thread is not None:
            thread.join()

    def _work(self) -> None:
        system.give_way()
        _hook.give_way(native.pool_ender())
        with self._changed:
            job: Job | None = self._jobs[0]
        while job is not None:
            try:
                with collector.young_only():
                    job.run()
            except interrupts.Interrupted:
                pass
            except Exception as error:  # for a caller to raise
                job.on_error(error)
            finally:
                job = self._next()

    def _next(self) -> Job | None:
        with self._changed:
            self._jobs.popleft()
            interrupts.cancelled.discard(threading.get_ident())
            self._changed.notify_all()
            if self._jobs:
                return self._jobs[0]
            sys.setprofile(None)
            self._thread = None
            return None


worker = _Worker()
atexit.register(worker.close)
os.register_at_fork(after_in_child=worker.forget)
