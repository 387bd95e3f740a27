"""A recurrent cell of 300 and of 10,000 steps: compile time, time for each trip, and how soon Ctrl-C stops it."""

import multiprocessing
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch

import framejit

TRIPS = (300, 10_000)
INTERRUPTED_TRIPS = 100_000


def cell(xs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    h, outs = xs.new_zeros(xs.shape[1:]), []
    for x in xs:
        h = torch.tanh(x + h @ weight)
        outs.append(h)
    return torch.stack(outs).square().mean()


def _arguments(trips: int, batch: int = 8) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(trips, batch, 32), (torch.randn(32, 32) / 8).requires_grad_()


def _step_seconds(function: Callable[..., torch.Tensor], *args: torch.Tensor) -> tuple[float, float]:
    start = time.perf_counter()
    loss = function(*args)
    middle = time.perf_counter()
    loss.backward()
    return middle - start, time.perf_counter() - middle


def measure(trips: int) -> str:
    """In a new process with an empty cache. Another function is compiled first, so that imports are not counted."""
    with tempfile.TemporaryDirectory() as os.environ["FRAMEJIT_CACHE_DIR"]:
        _step_seconds(framejit.jit(lambda xs, weight: cell(xs.sin(), weight)), *_arguments(70, batch=3))
        jitted, args = framejit.jit(cell, fullgraph=True), _arguments(trips)
        first = sum(_step_seconds(jitted, *args))
        steps = [_step_seconds(jitted, *args) for _ in range(15)]
    forward, backward = (statistics.median(seconds) / trips * 1e6 for seconds in zip(*steps, strict=True))
    return f"{trips:>6} trips: first step {first:.2f} s, then {forward:.2f} µs a trip forward, {backward:.2f} backward"


def _seconds_to_stop(work: Callable[[], object], delay: float = 0.02) -> float:
    """From the arrival of a signal with Ctrl-C's handler until the KeyboardInterrupt is caught."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    due = time.perf_counter() + delay
    signal.setitimer(signal.ITIMER_REAL, delay)
    try:
        work()
    except KeyboardInterrupt:
        return time.perf_counter() - due
    raise RuntimeError("the loop ended before the signal")


def measure_interrupts() -> str:
    jitted, args = framejit.jit(cell, fullgraph=True), _arguments(INTERRUPTED_TRIPS)
    _step_seconds(jitted, *args)
    whole = _step_seconds(jitted, *args)
    forward = max(_seconds_to_stop(lambda: jitted(*args)) for _ in range(5))
    backward = max(_seconds_to_stop(jitted(*args).backward) for _ in range(5))
    return (
        f"Ctrl-C, worst of 5: {forward * 1e3:.0f} ms in a forward of {whole[0] * 1e3:.0f} ms, "
        f"{backward * 1e3:.0f} ms in a backward of {whole[1] * 1e3:.0f} ms"
    )


def main() -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for line in pool.map(measure, TRIPS):
            print(line, flush=True)
    print(measure_interrupts())


if __name__ == "__main__":
    main()
