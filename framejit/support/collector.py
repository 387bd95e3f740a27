"""Keeps Python's cycle collector out of the way while compiling."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """A compile allocates enough to set off full collections, each of which walks all of torch.

    It also leaves cycles that hold the user's tensors. With the collector off they are all still in the youngest
    generation at the end, where they are quick to free.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
        gc.collect(0)
