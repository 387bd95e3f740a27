"""Peak memory of an action, above what was in use before it."""

from __future__ import annotations

import ctypes
import gc
import platform
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def return_freed_memory() -> None:
    """Otherwise malloc keeps pages that were freed, and a later peak reuses them unseen. This slows allocation."""
    if platform.libc_ver()[0] == "glibc":
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 1 << 16)


def peak_bytes(action: Callable[[], object], device: str = "cpu") -> int | None:
    """None where it cannot be measured.

    On the CPU this is the process's resident memory, so every allocator counts. The action runs in a new thread, so
    that buffers which a runtime keeps for each thread count too.
    """
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        action()
        return torch.cuda.max_memory_allocated() - before
    if platform.libc_ver()[0] != "glibc":
        action()
        return None
    with ThreadPoolExecutor(1) as thread:
        thread.submit(torch.set_grad_enabled, torch.is_grad_enabled()).result()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = _status_bytes("VmRSS")
        thread.submit(action).result()
        return _status_bytes("VmHWM") - before


def _status_bytes(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024
