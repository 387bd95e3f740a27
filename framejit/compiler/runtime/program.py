"""Writes programs for the launcher, and keeps track of which register holds each buffer and number."""

from __future__ import annotations

import enum
import functools
from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import torch

from framejit.compiler import index as indexing
from framejit.compiler.index import Apply, Atom, Index, Size
from framejit.compiler.ops import ScalarArgument
from framejit.compiler.runtime import _launcher
from framejit.compiler.runtime.blueprint import Allocator, Blueprint, Code, Snippet
from framejit.compiler.schedule import Binding, Buffer, Kind, Pointer, Schedule
from framejit.torch_internals.native import allocator_code

Named: TypeAlias = (
    "Buffer | Index | ScalarArgument | Pointer"  # what a Python object can stand for; an address is an int
)
NativeCall: TypeAlias = "tuple[str, Code, Sequence[Pointer | Index | ScalarArgument]]"  # with a name and arguments


class Op(enum.IntEnum):
    """In the order of `_launcher.c`, with their operands."""

    RETURN = 0  # objects
    RUN = enum.auto()  # first launch, count
    CALL = enum.auto()  # function constant, first result object, argument objects
    ALLOCATE = enum.auto()  # object, allocator constant, dtype code, size slots, stride slots
    RELEASE = enum.auto()  # object
    ARENA = enum.auto()  # slot, slot with the bytes
    POINTER = enum.auto()  # slot, object, whether it will be written to
    SIZE = enum.auto()  # slot, object, dim
    STRIDE = enum.auto()
    INT = enum.auto()  # slot, object
    FLOAT = enum.auto()
    BOX = enum.auto()  # object, slot
    ADD = enum.auto()  # slot, slot, slot
    MUL = enum.auto()
    DIV = enum.auto()
    MOD = enum.auto()
    MINIMUM = enum.auto()
    MAXIMUM = enum.auto()


_APPLIED = {"//": Op.DIV, "%": Op.MOD, "min": Op.MINIMUM, "max": Op.MAXIMUM}


@functools.cache
def _direct_allocator(dtype: torch.dtype) -> int:
    """`allocator_code`, once the private route has been seen to give the tensor that the public one gives."""
    code, dims = allocator_code(dtype), array("q", [2, 3, 1, 2])
    instructions = array("i", [Op.ALLOCATE, 7, 0, 0, code, 0, 1, 2, 3, Op.RETURN, 1, 0])
    (made,) = _launcher.Program(instructions.tobytes(), b"", b"", dims.tobytes(), (lambda *shape: None,), 0, 1)()
    works = type(made) is torch.Tensor and made.is_cpu and (made.dtype, *made.shape, *made.stride()) == (dtype, *dims)
    return code if works else -1


class ProgramWriter:
    """Values are put into registers when they are first needed. Launches wait, to form one run, until a call comes."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._written = set(schedule.written)
        self._instructions: list[int] = []
        self._arguments: list[int] = []
        self._initial_slots: list[int] = []
        self._code_slots: dict[Code, int] = {}
        self._launches: list[list[int]] = []
        self._undo_launches: list[list[int]] = []
        self._launched = 0
        self._releases: list[Buffer] = []
        self._constants: list[object] = []
        self._objects: dict[Named, int] = {name: n for n, name in enumerate(schedule.inputs) if name is not None}
        self._object_count = len(schedule.inputs)
        self._slots: dict[Hashable, int] = {}
        self._bindings: dict[Size, Binding] = {binding.symbol: binding for binding in schedule.bindings}

    def _emit(self, op: Op, *operands: int) -> None:
        self._instructions += (op, len(operands), *operands)

    def _keep(self, constant: object) -> int:
        self._constants.append(constant)
        return len(self._constants) - 1

    # Slots

    def _new_slot(self, first_value: int = 0) -> int:
        self._initial_slots.append(first_value)
        return len(self._initial_slots) - 1

    def _slot(self, op: Op, *operands: int) -> int:
        """The slot with this instruction's result."""
        slot = self._slots.get((op, *operands))
        if slot is None:
            slot = self._slots[op, *operands] = self._new_slot()
            self._emit(op, slot, *operands)
        return slot

    def _number(self, index: Index) -> int:
        slot = self._slots.get(index)
        if slot is None:
            if isinstance(index, int):
                slot = self._new_slot(index)
            else:
                slot = self._combine(Op.ADD, [self._term(*term) for term in index.terms])
            self._slots[index] = slot
        return slot

    def _combine(self, op: Op, slots: Sequence[int]) -> int:
        return functools.reduce(functools.partial(self._slot, op), slots)

    def _term(self, monomial: indexing.Monomial, coefficient: int) -> int:
        factors = [self._atom(atom) for atom in monomial]
        return self._combine(Op.MUL, factors if factors and coefficient == 1 else [*factors, self._number(coefficient)])

    def _atom(self, atom: Atom) -> int:
        if isinstance(atom, Apply):
            return self._slot(_APPLIED[atom.op], self._number(atom.left), self._number(atom.right))
        assert isinstance(atom, Size)
        if (binding := self._bindings.get(atom)) is None:
            return self._slot(Op.INT, self._objects[atom])
        return self._slot(Op.SIZE if binding.part == "size" else Op.STRIDE, self._objects[binding.buffer], binding.dim)

    def _argument(self, argument: Pointer | Index | ScalarArgument) -> int:
        if isinstance(argument, ScalarArgument):
            return self._slot(Op.FLOAT, self._objects[argument])
        if not isinstance(argument, Pointer):
            return self._number(argument)
        buffer, offset = argument.buffer, argument.offset * argument.buffer.dtype.itemsize
        if buffer.kind is Kind.ARENA:
            base, offset = self._slot(Op.ARENA, self._number(self._schedule.arena_bytes)), offset + buffer.arena_offset
        else:
            base = self._slot(
                Op.POINTER, self._object(buffer), buffer.kind is not Kind.INPUT or buffer in self._written
            )
        return base if offset == 0 else self._slot(Op.ADD, base, self._number(offset))

    # Objects

    def _new_objects(self, count: int) -> int:
        self._object_count += count
        return self._object_count - count

    def _object(self, name: Named) -> int:
        if name not in self._objects:
            register = self._new_objects(1)
            if isinstance(name, Buffer):
                self._allocate(name, register)
            else:
                self._emit(Op.BOX, register, self._argument(name))
            self._objects[name] = register
        return self._objects[name]

    def _allocate(self, buffer: Buffer, register: int) -> None:
        assert buffer.kind is Kind.OWNED, f"{buffer} is used before it is made"
        allocator = self._keep(Allocator(buffer.dtype, buffer.device))
        code = _direct_allocator(buffer.dtype) if buffer.device.type == "cpu" else -1
        self._emit(Op.ALLOCATE, register, allocator, code, *map(self._number, buffer.sizes + buffer.strides))

    # Steps

    def _record(self, call: NativeCall, undo: int) -> list[int]:
        name, code, arguments = call
        slots, start = [self._argument(argument) for argument in arguments], len(self._arguments)
        self._arguments.extend(slots)
        if code not in self._code_slots:
            self._code_slots[code] = self._new_slot()
        return [self._code_slots[code], start, self._keep(name), undo]

    def launch(self, call: NativeCall, undo: NativeCall | None = None) -> None:
        if undo is not None:
            self._undo_launches.append(self._record(undo, -1))
        self._launches.append(self._record(call, -1 if undo is None else len(self._undo_launches) - 1))

    def release(self, buffers: Sequence[Buffer]) -> None:
        self._releases += buffers

    def _flush(self) -> None:
        if self._launched < len(self._launches):
            self._emit(Op.RUN, self._launched, len(self._launches) - self._launched)
            self._launched = len(self._launches)
        for buffer in self._releases:
            if buffer in self._objects:
                self._emit(Op.RELEASE, self._objects.pop(buffer))
        self._releases.clear()

    def call(
        self, function: Snippet | Callable[..., tuple[Any, ...]], arguments: Sequence[Named], results: Sequence[Named]
    ) -> None:
        """Call a Python function, which returns a tuple with an item for each result."""
        self._flush()
        registers, first = [self._object(name) for name in arguments], self._new_objects(len(results))
        self._emit(Op.CALL, self._keep(function), first, *registers)
        self._objects.update((name, first + position) for position, name in enumerate(results))

    def finish(self, outputs: Sequence[Named], calls_torch: bool) -> Blueprint:
        self._flush()
        self._emit(Op.RETURN, *map(self._object, outputs))
        launches: list[int] = []
        for *fields, undo in self._launches + self._undo_launches:
            launches += (*fields, undo if undo < 0 else len(self._launches) + undo)
        tables = self._instructions, self._arguments, launches, self._initial_slots
        code = {slot: loaded for loaded, slot in self._code_slots.items()}
        return Blueprint(*tables, code, self._constants, len(self._schedule.inputs), self._object_count, calls_torch)
