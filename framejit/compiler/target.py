"""What a device's code generator tells the kernel compiler."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.fx import Graph


@dataclass(frozen=True)
class DeviceTarget:
    # Lowerings that only this device has, by operator. They are tried before the common ones.
    lowerings: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
    # Each edits the ATen graph in place, before lowering.
    passes: Sequence[Callable[[Graph], None]] = ()
    # Whether temporaries go in the arena, rather than in tensors from torch's allocator.
    arena: bool = True
    # For an operator with a size that depends on data: takes what its lowering does, and gives that size beforehand.
    sizes: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
