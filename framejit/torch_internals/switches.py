"""torch's settings that decide what an operator computes, saved so that they can be put back."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

_C: Any = torch._C
Setting = tuple[Callable[[], Any], Callable[[Any], None]]  # its getter and its setter

ATTENTION_BACKENDS: list[Setting] = [
    (getattr(_C, f"_get_{name}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{name}"))
    for name in ("flash", "math", "mem_efficient", "cudnn", "overrideable")
]
_DEVICES = ("cpu", "cuda", "mps", "xpu")
AUTOCAST: list[Setting] = [
    *((partial(torch.is_autocast_enabled, kind), partial(torch.set_autocast_enabled, kind)) for kind in _DEVICES),
    *((partial(torch.get_autocast_dtype, kind), partial(torch.set_autocast_dtype, kind)) for kind in _DEVICES),
]
ALL: list[Setting] = [
    *AUTOCAST,
    *ATTENTION_BACKENDS,
    (torch.get_default_dtype, torch.set_default_dtype),
    (_C._get_mkldnn_enabled, _C._set_mkldnn_enabled),
    (_C._get_cudnn_enabled, _C._set_cudnn_enabled),
]


def read(settings: Sequence[Setting]) -> list[Any]:
    return [getter() for getter, _ in settings]


@contextlib.contextmanager
def applied(settings: Sequence[Setting], values: Sequence[Any]) -> Iterator[None]:
    """Most are shared by all threads, so only those that differ are touched."""
    with contextlib.ExitStack() as undo:
        for (getter, setter), value in zip(settings, values, strict=True):
            if (before := getter()) != value:
                undo.callback(setter, before)
                setter(value)
        yield


@contextlib.contextmanager
def keeping_autocast() -> Iterator[None]:
    """For a graph that may stop halfway, before it has set autocast back."""
    with contextlib.ExitStack() as undo:
        for getter, setter in AUTOCAST:
            undo.callback(setter, getter())
        yield
