"""Which releases of torch have been tested, and what framejit has to do without on this one."""

from __future__ import annotations

import functools
import warnings

import torch

from framejit.support.errors import FramejitWarning
from framejit.torch_internals import native, switches, tensor_layout

NEWEST_TESTED = (2, 16)

_unreported: list[str] = []


def is_newer_than_tested() -> bool:
    major, minor = torch.__version__.split(".")[:2]
    return (int(major), int(minor)) > NEWEST_TESTED


def note_loss(consequence: str) -> None:
    """For a check that runs where warnings are dropped."""
    _unreported.append(consequence)


def losses() -> list[str]:
    """The shortcuts into torch's libraries that have failed their checks. Results are right without them."""
    checks = {
        "tensors are read through Python, which slows each call": tensor_layout.find_layout() is not None,
        "torch's switches are read through Python, which slows each call": switches.all_are_native(),
        "results are allocated through Python, which slows each call": native.allocator_code(torch.float32) >= 0,
        "torch's OpenMP pool was not found, so generated kernels run on one thread": all(native.threading_addresses()),
    }
    return [consequence for consequence, holds in checks.items() if not holds]


@functools.cache
def _note_losses_once() -> None:
    _unreported.extend(losses())


def warn_of_losses() -> None:
    """Each is mentioned once."""
    _note_losses_once()
    if _unreported:
        text, _unreported[:] = "; ".join(_unreported), []
        newest = ".".join(map(str, NEWEST_TESTED))
        advice = f" The newest torch that it has been tested with is {newest}." if is_newer_than_tested() else ""
        warnings.warn(f"framejit is slower with torch {torch.__version__}: {text}.{advice}", FramejitWarning, 2)
