"""The interpreter's frames, and the position of a whole stack of them."""

from __future__ import annotations

from typing import NamedTuple

from framejit.guards.sources import Item
from framejit.support import original_builtins
from framejit.support.records import Location
from framejit.tracer.decoder import Instruction, Listing
from framejit.variables import ABSENT, NONE, NULL, DictValue, Object, Value

globals()["__builtins__"] = original_builtins.BUILTINS  # positions are also used between segments

_PENDING = "the result on line "


def pending_name(line: int) -> str:
    """The name of a stack slot, until it is stored in a variable."""
    return f"{_PENDING}{line}"


def is_pending(value: Value) -> bool:
    """Whether it is named after a stack slot, or a part of one."""
    source = value.source
    while isinstance(source, Item) and source.label is None:
        source = source.base
    return source is not None and (source.label or "").startswith(_PENDING)


class FramePosition(NamedTuple):
    """Where a frame stands. Its values are listed as: function, locals, then the stack without its NULLs."""

    listing: Listing
    offset: int  # the next instruction; in an outer frame, the call in progress
    nulls: tuple[bool, ...]  # for each stack slot, whether it is NULL

    @property
    def instruction(self) -> Instruction:
        return self.listing.instructions[self.offset]

    @property
    def location(self) -> Location:
        code = self.listing.code
        return Location(code.co_filename, self.instruction.line, code.co_qualname)

    @property
    def stack_start(self) -> int:
        return 1 + len(self.listing.local_names)

    @property
    def size(self) -> int:
        return self.stack_start + self.nulls.count(False)

    @property
    def operands(self) -> tuple[bool, ...]:
        """The top of the stack that the instruction can reach. Only a call reaches a NULL."""
        count = self.instruction.operands
        if count is None:
            count = (*reversed(self.nulls), True).index(True)
        return self.nulls[len(self.nulls) - count :]


Position = tuple[FramePosition, ...]  # outermost first


class UnrolledLoop(NamedTuple):
    """A loop that is being unrolled, as it stood when it last jumped back."""

    trips: int
    first_step: int  # after its first jump back
    first_operators: int  # in the graph by then
    first_inputs: int  # of the graph by then
    inputs: int


class Frame:
    namespace: DictValue | None = None  # for a class body, or the code of an `exec`
    snapshot: DictValue | None = None  # what `locals()` last gave
    called_at = -1  # the step of the call, if it was traced in this segment
    generator: GeneratorValue | None = None
    module: Object | None = None  # if it is a `forward`, which was called without tracing `nn.Module.__call__`

    def __init__(self, function: Value, listing: Listing, variables: dict[str, Value]) -> None:
        self.function = function
        self.listing = listing
        self.variables = variables  # a cell variable's slot holds the cell
        self.stack: list[Value] = []
        self.offset = 0  # the instruction being run
        self.next_offset = 0
        self.loops: dict[int, UnrolledLoop] = {}  # by the offset of each one's head

    @property
    def location(self) -> Location:
        code = self.listing.code
        return Location(code.co_filename, self.listing.instructions[self.offset].line, code.co_qualname)

    def position(self) -> FramePosition:
        return FramePosition(self.listing, self.offset, tuple(value is NULL for value in self.stack))

    def values(self) -> list[Value]:
        variables = [self.variables.get(name, ABSENT) for name in self.listing.local_names]
        return [self.function, *variables, *(value for value in self.stack if value is not NULL)]

    def pop(self, count: int) -> list[Value]:
        start = len(self.stack) - count
        popped = self.stack[start:]
        del self.stack[start:]
        return popped


class GeneratorValue(Object):
    """A generator made while tracing. `frame` is None once it has finished."""

    started = False
    running = False
    handled: Value = NONE  # the exception that its own `except` block is handling

    def __init__(self, kind: type, frame: Frame) -> None:
        super().__init__(kind)
        self.frame: Frame | None = frame
        frame.generator = self
