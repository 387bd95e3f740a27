"""Tells the user's code from library code, by its file."""

from __future__ import annotations

import enum
import functools
import os
import sysconfig
from pathlib import Path

import torch


class CodeOwner(enum.Enum):
    USER = enum.auto()
    PACKAGE = enum.auto()  # an installed package: treated as the user's code, but for its caches and lazy imports
    FRAMEWORK = enum.auto()  # code around the user's own, such as `nn.Module`: tracing resumes inside it
    RUNTIME = enum.auto()  # the rest of torch, NumPy, tqdm and the standard library: a call is traced whole or not
    POLYFILL = enum.auto()


_TORCH = Path(torch.__file__).parent
_OURS = Path(__file__).parent.parent
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_TORCH_FRAMEWORK = ("nn/modules", "nn/parallel", "optim", "utils/_contextlib.py", "amp/autocast_mode.py")

# The first match wins.
_RULES = [
    (_OURS / "polyfills/statements.py", CodeOwner.FRAMEWORK),
    (_OURS / "polyfills", CodeOwner.POLYFILL),
    (_OURS, CodeOwner.FRAMEWORK),
    *((_TORCH / part, CodeOwner.FRAMEWORK) for part in _TORCH_FRAMEWORK),
    (_TORCH, CodeOwner.RUNTIME),
    *((_TORCH.parent / package, CodeOwner.RUNTIME) for package in ("numpy", "tqdm")),
    (_TORCH.parent, CodeOwner.PACKAGE),
    (Path(sysconfig.get_path("purelib")), CodeOwner.PACKAGE),
    (_STANDARD_LIBRARY / "site-packages", CodeOwner.PACKAGE),
    (_STANDARD_LIBRARY / "test", CodeOwner.USER),
    (_STANDARD_LIBRARY / "contextlib.py", CodeOwner.FRAMEWORK),
    (_STANDARD_LIBRARY, CodeOwner.RUNTIME),
]


@functools.lru_cache(maxsize=4096)
def origin_of(filename: str) -> CodeOwner:
    if filename.startswith("<frozen "):
        return CodeOwner.RUNTIME
    for path, origin in _RULES:
        if filename == str(path) or filename.startswith(str(path) + os.sep):
            return origin
    return CodeOwner.USER


def is_ours(filename: str) -> bool:
    """Whether a frame of this file exists only under the JIT."""
    return filename.startswith((str(_OURS) + os.sep, "<framejit"))


def is_optimizers(filename: str) -> bool:
    """torch wraps the `step` of every optimiser, also of the user's own."""
    return filename.startswith(str(_TORCH / "optim") + os.sep)


@functools.lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    """Whether a report should point at this file, and not at its caller."""
    return origin_of(filename) in (CodeOwner.USER, CodeOwner.PACKAGE)
