"""All that framejit asks of the operating system."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import platform
import stat
import sys
import threading
from pathlib import Path

_this_thread = threading.local()


def name() -> str:
    return f"{sys.platform} {platform.machine()}"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def give_way() -> None:
    """From now on, this thread leaves the other cores to calls."""
    _this_thread.gives_way = True


def is_giving_way() -> bool:
    return hasattr(_this_thread, "gives_way")


def l2_cache_bytes() -> int | None:
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            if int((folder / "level").read_text()) == 2:
                return int((folder / "size").read_text().rstrip("K\n")) << 10
    return None


def fresh_pages(size: int) -> mmap.mmap:
    """They read as zeros, and take no memory until they are written."""
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)


def allows_executable_memory() -> bool:
    with fresh_pages(mmap.PAGESIZE) as page:
        address, size = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page))), ctypes.c_size_t(len(page))
        return not ctypes.pythonapi.mprotect(address, size, mmap.PROT_READ | mmap.PROT_EXEC)


def is_root() -> bool:
    return os.geteuid() == 0


def others_can_write(status: os.stat_result) -> bool:
    """Whether anyone but this user and root can."""
    return status.st_uid not in (os.geteuid(), 0) or bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))
