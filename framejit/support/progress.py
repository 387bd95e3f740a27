"""Shows on a terminal that a long compile is under way, and stays silent elsewhere."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from framejit.support.records import Record

QUIET_SECONDS = 2.0
_REFRESH_SECONDS = 0.2

_terminal = threading.Lock()


@contextlib.contextmanager
def compiling(record: Record) -> Iterator[None]:
    """Put this around one compile. The line that it shows is erased at the end."""
    is_terminal = getattr(sys.stderr, "isatty", bool)
    if not is_terminal() or not _terminal.acquire(blocking=False):
        yield
        return
    done = threading.Event()
    painter = threading.Thread(target=_paint, args=(record, done), name="framejit progress", daemon=True)
    try:
        painter.start()
        yield
    finally:
        done.set()
        _terminal.release()
        if painter.is_alive():
            painter.join()


def _paint(record: Record, done: threading.Event) -> None:
    start, kernels_before = time.perf_counter(), record.counters.kernels
    if done.wait(QUIET_SECONDS):
        return
    width = 0
    while not done.is_set():
        kernels = record.counters.kernels - kernels_before
        detail = f"{record.current_phase}, {kernels} kernels" if kernels else record.current_phase
        line = f"framejit: compiling {record.name[:32]} ({detail}) {time.perf_counter() - start:.0f} s"
        width = max(width, len(line))
        print("\r" + line.ljust(width), end="", file=sys.stderr, flush=True)
        done.wait(_REFRESH_SECONDS)
    print("\r" + " " * width + "\r", end="", file=sys.stderr, flush=True)
