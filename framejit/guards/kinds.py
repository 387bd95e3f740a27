"""Guards: the conditions under which a traced segment may run again. They are checked in order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from framejit.guards.sources import Source


class Guard:
    __slots__ = ()


@dataclass(slots=True, eq=False)
class TypeIs(Guard):
    """The value's exact type."""

    source: Source
    expected: type


@dataclass(slots=True, eq=False)
class Is(Guard):
    """The value's identity. `expected` may be MISSING."""

    source: Source
    expected: Any


@dataclass(slots=True, eq=False)
class IsPresent(Guard):
    """The value is anything but MISSING."""

    source: Source


@dataclass(slots=True, eq=False)
class Equals(Guard):
    """The same exact type and value as an immutable constant. Floats compare by bits, tuples item by item."""

    source: Source
    expected: Any


@dataclass(slots=True, eq=False)
class LengthIs(Guard):
    """The stored length of a list, tuple, dict or set (or a subclass, whose overrides are ignored)."""

    source: Source
    expected: int


@dataclass(slots=True, eq=False)
class KeysAre(Guard):
    """A dict's keys, all constants compared as by Equals, in the order of iteration (an OrderedDict's own)."""

    source: Source
    expected: tuple[Any, ...]


@dataclass(slots=True, eq=False)
class SameObject(Guard):
    """Whether two sources give one object."""

    source: Source
    other: Source
    expected: bool


@dataclass(slots=True, eq=False)
class Unaliased(Guard):
    """No value in `written` is the same object as another of `written`, or as one of `others`."""

    written: tuple[Source, ...]
    others: tuple[Source, ...]


@dataclass(slots=True, eq=False)
class TensorMatches(Guard):
    """A tensor's exact Python type and its metadata. None stands for a size or stride that is symbolic.

    It also checks that the tensor is plain (strided, not nested, quantised or wrapped by functorch, without
    negative or conjugate bit). The storage offset is free.
    """

    source: Source
    python_type: type
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_inference: bool
    sizes: tuple[int | None, ...]
    strides: tuple[int | None, ...]


class WrapperMatches(TensorMatches):
    """The same for a subclass with `__torch_dispatch__`, of which `is_readable_wrapper` is true."""

    __slots__ = ()


@dataclass(slots=True, eq=False)
class MemoryOverlapIs(Guard):
    """Whether the address range of a tensor in `written` meets that of another of `written` or of `others`."""

    written: tuple[Source, ...]
    others: tuple[Source, ...]
    expected: bool


@dataclass(slots=True, eq=False)
class TorchStateIs(Guard):
    """torch's thread and process state is what `guards.torch_state.snapshot()` gave."""

    expected: Any
