"""What the kernel compiler hands to the runtime: buffers, and the steps that fill them, in order."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import torch

from framejit.compiler.index import Index, Size
from framejit.compiler.ir import Kernel
from framejit.compiler.ops import ScalarArgument

ALIGNMENT = 64  # of the arena and of each buffer in it, in bytes


class Kind(enum.Enum):
    INPUT = enum.auto()  # a tensor that the caller passes
    RESULT = enum.auto()  # a tensor that a `Call` returns
    OWNED = enum.auto()  # `torch.empty_strided`, before the first step that writes it: outputs, and what calls read
    ARENA = enum.auto()  # bytes at `arena_offset`, which only kernels and templates see


@dataclass(eq=False)
class Buffer:
    """Memory with the shape of a tensor. Addresses count elements from that tensor's `data_ptr()`."""

    name: str
    kind: Kind
    dtype: torch.dtype
    device: torch.device
    sizes: tuple[Index, ...]
    strides: tuple[Index, ...]
    arena_offset: Index = 0  # in bytes

    def __repr__(self) -> str:
        return self.name

    @property
    def whole(self) -> View:
        return View(self, self.sizes, self.strides, 0)


class View(NamedTuple):
    """The buffer's own tensor if it equals `buffer.whole`; otherwise `as_strided` from that tensor's offset."""

    buffer: Buffer
    sizes: tuple[Index, ...]
    strides: tuple[Index, ...]
    offset: Index = 0


class Pointer(NamedTuple):
    buffer: Buffer
    offset: Index  # in elements


Argument: TypeAlias = "Pointer | Index | ScalarArgument"  # a kernel gets an address, an int64 or a float64


class Binding(NamedTuple):
    """Gives a size symbol its value, from a tensor as it arrives."""

    symbol: Size
    buffer: Buffer
    part: Literal["size", "stride"]
    dim: int


@dataclass(eq=False)
class Launch:
    """Run a kernel. If one of its checks fails, no later step runs and the graph raises."""

    kernel: Kernel  # the same object wherever the structure is the same
    device: torch.device
    pointers: tuple[Pointer, ...]  # one for each of the kernel's arguments, and so on
    sizes: tuple[Index, ...]
    scalars: tuple[ScalarArgument, ...]
    # If this step is complete and a later one fails, these run before the graph raises, the latest step's first.
    undo: Launch | None = None
    label: str = ""  # for a profile: its operators, with their lines

    @property
    def arguments(self) -> list[Argument]:
        return [*self.pointers, *self.sizes, *self.scalars]


class Template(Hashable, Protocol):
    """The attributes of a matrix product, convolution or attention. Only the target that made it looks inside."""

    @property
    def name(self) -> str: ...


@dataclass(eq=False)
class TemplateLaunch:
    """Run a template.

    With an epilogue, the template does not write `outputs[0]`, which only gives its sizes and dtype. It evaluates the
    epilogue once for each element instead: `parallel` has a variable for every dim of `outputs[0]`, in order, and
    parameter 0 is the element. An epilogue has plain stores, no checks, and never loads what it stores.
    """

    template: Template
    device: torch.device
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    functions: tuple[Launch, ...] = ()  # kernels with a `result`, such as attention's score and mask functions
    epilogue: Launch | None = None
    label: str = ""


@dataclass(eq=False)
class Call:
    """Call an ATen operator, or a Python function on numbers.

    Arguments hold `View`s, `index.Expr`s, `ScalarArgument`s and constants, perhaps in lists and tuples. `result`
    mirrors what it returns, with a `Buffer`, `Size` or `ScalarArgument` to bind, or None to ignore. After `bindings`
    are read, a tensor with other strides than its buffer's is copied into them; another dtype or size is an error.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    bindings: tuple[Binding, ...] = ()
    fallible: bool = False
    label: str = ""


@dataclass(eq=False)
class Enter:
    """Starts a region, whose steps follow: a loop if it has a `counter`, else a branch.

    A trip of a loop starts while the counter is below `trips` and `condition` holds; either may be None. The first way
    of a branch runs if `condition` holds. A buffer holds one bool, and a number must be above zero.
    """

    buffers: tuple[Buffer, ...]  # all that the region uses from outside it
    condition: Buffer | Index | ScalarArgument | None
    counter: Size | None = None
    trips: Index | None = None


@dataclass(eq=False)
class Leave:
    """Ends the body of a loop, or one of the two ways of a branch."""

    region: Enter
    is_last: bool


Step: TypeAlias = Launch | TemplateLaunch | Call | Enter | Leave


@dataclass
class Schedule:
    inputs: list[Buffer | Size | ScalarArgument | None] = field(default_factory=list)  # None is ignored
    bindings: list[Binding] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    # As a call's arguments. The same `View` object twice is the same tensor twice.
    outputs: list[Any] = field(default_factory=list)
    arena_bytes: Index = 0  # it depends only on symbols that the inputs bind
    # The owned and result buffers to let go of once the step at each position is done.
    releases: dict[int, list[Buffer]] = field(default_factory=dict)
    # The inputs whose data it overwrites. The runtime leaves their version counters alone.
    written: dict[Buffer, None] = field(default_factory=dict)
