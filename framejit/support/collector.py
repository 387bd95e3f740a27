"""Keeps Python's cycle collector out of the way while compiling."""

from __future__ import annotations

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

_NEVER = 1 << 30
_thresholds: list[tuple[int, int, int]] = []  # the usual ones, while full collections are off
_paused_by: set[int] = set()  # threads


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """A compile allocates enough to set off full collections, each of which walks all of torch.

    It also leaves cycles that hold the user's tensors. With the collector off they are all still in the youngest
    generation at the end, where they are quick to free.
    """
    was_enabled = gc.isenabled()
    try:
        if was_enabled:
            _paused_by.add(threading.get_ident())
            gc.disable()
        yield
    finally:
        gc.collect(0)  # first, or another thread might begin that collection, and end it only after the call
        if was_enabled:
            gc.enable()
            _paused_by.discard(threading.get_ident())


@contextlib.contextmanager
def young_only() -> Iterator[None]:
    """For a compile beside running calls, whose garbage must go on being freed. A full collection would stall them."""
    _thresholds.append(usual := gc.get_threshold())
    gc.set_threshold(*usual[:2], _NEVER)
    try:
        yield
    finally:
        _restore_thresholds()


def _restore_thresholds() -> None:
    if _thresholds and (usual := _thresholds.pop()) and gc.get_threshold()[2] == _NEVER:
        gc.set_threshold(*gc.get_threshold()[:2], usual[2])


def _resume_in_child() -> None:
    _restore_thresholds()
    if _paused_by - {threading.get_ident()}:
        _paused_by.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume_in_child)
