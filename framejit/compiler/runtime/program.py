"""Writes programs for the launcher, and keeps track of which register holds each buffer and number."""

from __future__ import annotations

import enum
import functools
import operator
from array import array
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from framejit.compiler import index as indexing
from framejit.compiler.index import Apply, Atom, Expr, Index, Size
from framejit.compiler.ops import ScalarArgument
from framejit.compiler.runtime import _launcher
from framejit.compiler.runtime.blueprint import Allocator, Blueprint, Code, Prediction
from framejit.compiler.schedule import Argument, Binding, Buffer, Enter, Kind, Leave, Pointer, Schedule, View
from framejit.support.nested import leaves
from framejit.torch_internals.bindings import tensor_method
from framejit.torch_internals.native import allocator_code

Named: TypeAlias = "Buffer | Argument"  # what a Python object can stand for; an address is an int
NativeCall: TypeAlias = tuple[str, Code, Sequence[Argument]]  # the name is for the profiler


class Op(enum.IntEnum):
    """In the order of `instructions.h`, with their operands. A value is an object, or `~n` for the nth constant."""

    RETURN = 0  # values
    RUN = enum.auto()  # first launch, count
    CALL = enum.auto()  # object, function constant, constant with the names of the last values or -1, values
    TUPLE = enum.auto()  # object, values
    LIST = enum.auto()
    EXPECT = enum.auto()  # object, prediction constant, rank, size slots, perhaps stride slots
    ALLOCATE = enum.auto()  # object, allocator constant, dtype code, size slots, stride slots
    RELEASE = enum.auto()  # objects
    ARENA = enum.auto()  # slot, slot with the bytes
    POINTER = enum.auto()  # slot, object, whether it will be written to
    SIZE = enum.auto()  # slot, object, dim
    STRIDE = enum.auto()
    INT = enum.auto()  # slot, object
    FLOAT = enum.auto()
    BOX = enum.auto()  # object, slot
    NATIVE = enum.auto()  # first launch, count, length: the code that follows needs no Python, and runs as one
    UNLESS = enum.auto()  # slot, slot, distance: jump unless the first is below the second
    AGAIN = enum.auto()  # slot of a counter, distance: count a trip and jump back
    FLAG = enum.auto()  # slot, slot with the address of a bool
    ADD = enum.auto()  # slot, slot, slot
    MUL = enum.auto()
    DIV = enum.auto()
    MOD = enum.auto()
    MINIMUM = enum.auto()
    MAXIMUM = enum.auto()


_APPLIED = {"//": Op.DIV, "%": Op.MOD, "min": Op.MINIMUM, "max": Op.MAXIMUM}
_READ_OBJECTS = (Op.POINTER, Op.SIZE, Op.STRIDE, Op.INT, Op.FLOAT)
_IN_REGISTERS = (Buffer, Expr, ScalarArgument, Pointer)
_NEEDS_PYTHON = frozenset(op for op in Op if op < Op.NATIVE and op is not Op.RUN)


@dataclass
class _Block:
    """The code of the whole program, of a loop's body, or of a branch's way. Distances count from a jump's end."""

    first_launch: int = 0
    code: list[int] = field(default_factory=list)
    is_native: bool = True  # it needs no Python, and its kernels need the same on every trip
    exits: list[int] = field(default_factory=list)  # where in the code a distance to its end goes
    slots: list[Hashable] = field(default_factory=list)  # what is known only inside it
    objects: list[Named] = field(default_factory=list)


@functools.cache
def _direct_allocator(dtype: torch.dtype) -> int:
    """`allocator_code`, once the private route has been seen to give the tensor that the public one gives."""
    code, dims = allocator_code(dtype), array("q", [2, 3, 1, 2])
    instructions = array("i", [Op.ALLOCATE, 7, 0, 0, code, 0, 1, 2, 3, Op.RETURN, 1, 0])
    (made,) = _launcher.Program(instructions.tobytes(), b"", b"", dims.tobytes(), (lambda *shape: None,), 0, 1, 0)()
    works = type(made) is torch.Tensor and made.is_cpu and (made.dtype, *made.shape, *made.stride()) == (dtype, *dims)
    return code if works else -1


class ProgramWriter:
    """Values are put into registers when they are first needed. Launches wait, to form one run, until a call comes.

    Inside a region, what depends only on values from outside it is computed before it.
    """

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._written = set(schedule.written)
        self._blocks = [_Block()]
        self._slot_depths: dict[int, int] = {}  # the block that computes each slot or object, unless the outermost
        self._object_depths: dict[int, int] = {}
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
        self._temporaries: list[int] = []  # the objects that only the current call needs
        self._views: dict[int, int] = {}  # those among them for each `View`, by its identity
        self._slots: dict[Hashable, int] = {}
        self._bindings: dict[Size, Binding] = {binding.symbol: binding for binding in schedule.bindings}

    def _emit(self, op: Op, *operands: int, depth: int = -1) -> None:
        block = self._blocks[depth]
        block.code += (op, len(operands), *operands)
        block.is_native &= op not in _NEEDS_PYTHON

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
            if op in _READ_OBJECTS:
                depth = self._object_depths.get(operands[0], 0)
            else:
                depth = max(self._slot_depths.get(operand, 0) for operand in operands)
            slot = self._new_slot()
            self._remember_slot((op, *operands), slot, depth)
            self._emit(op, slot, *operands, depth=depth)
        return slot

    def _remember_slot(self, key: Hashable, slot: int, depth: int) -> None:
        self._slots[key] = slot
        if depth:
            self._slot_depths[slot] = depth
            self._blocks[depth].slots.append(key)

    def _number(self, index: Index) -> int:
        slot = self._slots.get(index)
        if slot is None:
            if isinstance(index, int):
                slot = self._new_slot(index)
            else:
                slot = self._combine(Op.ADD, [self._term(*term) for term in index.terms])
            self._remember_slot(index, slot, self._slot_depths.get(slot, 0))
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
        if atom in self._slots:
            return self._slots[atom]
        if (binding := self._bindings.get(atom)) is None:
            return self._slot(Op.INT, self._objects[atom])
        return self._slot(Op.SIZE if binding.part == "size" else Op.STRIDE, self._objects[binding.buffer], binding.dim)

    def _argument(self, argument: Argument) -> int:
        if isinstance(argument, ScalarArgument):
            return self._slot(Op.FLOAT, self._objects[argument])
        if not isinstance(argument, Pointer):
            return self._number(argument)
        buffer, offset = argument.buffer, argument.offset * argument.buffer.dtype.itemsize
        if buffer.kind is Kind.ARENA:
            base, offset = self._slot(Op.ARENA, self._number(self._schedule.arena_bytes)), offset + buffer.arena_offset
        else:
            may_be_written = buffer.kind is not Kind.INPUT or buffer in self._written
            base = self._slot(Op.POINTER, self._object(buffer), may_be_written)
        return base if offset == 0 else self._slot(Op.ADD, base, self._number(offset))

    # Objects

    def _new_object(self) -> int:
        self._object_count += 1
        return self._object_count - 1

    def _object(self, name: Named) -> int:
        if name not in self._objects:
            register, depth = self._new_object(), len(self._blocks) - 1
            if isinstance(name, Buffer):
                self._allocate(name, register)
            else:
                depth = self._slot_depths.get(slot := self._argument(name), 0)
                self._emit(Op.BOX, register, slot, depth=depth)
            self._remember_object(name, register, depth)
        return self._objects[name]

    def _remember_object(self, name: Named, register: int, depth: int) -> None:
        self._objects[name], self._object_depths[register] = register, depth
        self._blocks[depth].objects.append(name)

    def _allocate(self, buffer: Buffer, register: int) -> None:
        assert buffer.kind is Kind.OWNED, f"{buffer} is used before it is made"
        allocator = self._keep(Allocator(buffer.dtype, buffer.device))
        code = _direct_allocator(buffer.dtype) if buffer.device.type == "cpu" else -1
        self._emit(Op.ALLOCATE, register, allocator, code, *map(self._number, buffer.sizes + buffer.strides))

    def _temporary(self, op: Op, *operands: int) -> int:
        self._emit(op, register := self._new_object(), *operands)
        self._temporaries.append(register)
        return register

    def _apply(self, function: object, *values: int, keywords: tuple[str, ...] = ()) -> int:
        return self._temporary(Op.CALL, self._keep(function), self._keep(keywords) if keywords else -1, *values)

    def _value(self, argument: Any) -> int:
        if isinstance(argument, View):
            return self._view(argument)
        if isinstance(argument, _IN_REGISTERS):
            return self._object(argument)
        if not any(isinstance(leaf, (View, *_IN_REGISTERS)) for leaf in leaves(argument)):
            return ~self._keep(argument)
        return self._temporary(Op.LIST if isinstance(argument, list) else Op.TUPLE, *map(self._value, argument))

    def _view(self, view: View) -> int:
        base = self._object(view.buffer)
        if view == view.buffer.whole:
            return base
        if id(view) not in self._views:
            layout = [self._value(view.sizes), self._value(view.strides)]
            if view.offset != 0:
                start = self._apply(tensor_method("storage_offset"), base)
                layout.append(self._apply(operator.add, start, self._value(view.offset)))
            self._views[id(view)] = self._apply(tensor_method("as_strided"), base, *layout)
        return self._views[id(view)]

    def _unpack(self, pattern: Any, register: int) -> None:
        if isinstance(pattern, _IN_REGISTERS):
            self._temporaries.remove(register)
            self._remember_object(pattern, register, len(self._blocks) - 1)
            return
        for position, item in enumerate(pattern or ()):
            if item is not None:
                self._unpack(item, self._apply(operator.getitem, register, self._value(position)))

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
        if dead := [self._objects.pop(buffer) for buffer in self._releases if buffer in self._objects]:
            self._emit(Op.RELEASE, *dead)
        self._releases.clear()

    def call(self, function: object, args: Sequence[Any], result: Any, kwargs: Mapping[str, Any] = {}) -> None:
        """The arguments and the result are as in a `Call`. A `Pointer` is passed as its address."""
        self._flush()
        values = [self._value(argument) for argument in (*args, *kwargs.values())]
        self._unpack(result, self._apply(function, *values, keywords=tuple(kwargs)))
        if self._temporaries:
            self._emit(Op.RELEASE, *self._temporaries)
        self._temporaries, self._views = [], {}

    def expect(self, buffer: Buffer, with_strides: bool) -> None:
        """Inferred metadata is only a prediction: check a call's result before a kernel reads it."""
        numbers = map(self._number, buffer.sizes + buffer.strides if with_strides else buffer.sizes)
        self._emit(Op.EXPECT, self._objects[buffer], self._keep(Prediction(buffer.dtype)), len(buffer.sizes), *numbers)

    # Regions

    @property
    def is_in_region(self) -> bool:
        return len(self._blocks) > 1

    def note_extents(self, extents: Iterable[Index]) -> None:
        """The launcher asks the kernels of a native loop for their needs only once."""
        for extent in extents:
            self._blocks[self._slot_depths.get(self._number(extent), 0)].is_native = False

    def enter(self, region: Enter) -> None:
        self._flush()
        for buffer in region.buffers:
            if buffer.kind is not Kind.ARENA:
                self._object(buffer)
        self._blocks.append(_Block(len(self._launches)))
        if region.counter is not None:
            counter = self._new_slot()
            self._remember_slot(region.counter, counter, len(self._blocks) - 1)
            if region.trips is not None:
                self._leave_unless(counter, self._number(region.trips))
        if region.condition is not None:
            self._leave_unless(self._number(0), self._truth(region.condition))

    def _truth(self, condition: Buffer | Index | ScalarArgument) -> int:
        if isinstance(condition, Buffer) and condition.device.type == "cpu":
            self._emit(Op.FLAG, slot := self._new_slot(), self._argument(Pointer(condition, 0)))
            return slot
        if isinstance(condition, Buffer):
            self.call(bool, [condition], condition := ScalarArgument(f"flag {self._object_count}"))
        if isinstance(condition, ScalarArgument):
            return self._slot(Op.INT, self._objects[condition])
        return self._number(condition)

    def _leave_unless(self, lesser: int, greater: int) -> None:
        self._emit(Op.UNLESS, lesser, greater, 0)
        self._blocks[-1].exits.append(len(self._blocks[-1].code) - 1)

    def leave(self, step: Leave) -> None:
        self._flush()
        block, zero, counter = self._blocks[-1], self._number(0), step.region.counter
        if counter is not None:
            self._emit(Op.AGAIN, self._slots[counter], -len(block.code) - 4)
            self._emit(Op.ADD, self._slots[counter], zero, zero, depth=-2)
        elif not step.is_last:
            self._emit(Op.UNLESS, zero, zero, 0)
        for place in block.exits:
            block.code[place] = len(block.code) - place - 1
        for key in block.slots:
            del self._slots[key]
        for name in block.objects:
            self._objects.pop(name, None)
        block.slots, block.objects, block.exits = [], [], [len(block.code) - 1]
        if step.is_last:
            self._blocks.pop()
            if counter is not None and block.is_native:
                self._emit(Op.NATIVE, block.first_launch, len(self._launches) - block.first_launch, len(block.code))
            self._blocks[-1].code += block.code
            self._blocks[-1].is_native &= block.is_native

    def finish(self, calls_torch: bool) -> Blueprint:
        self._flush()
        self._emit(Op.RETURN, *map(self._value, self._schedule.outputs))
        launches: list[int] = []
        for *fields, undo in self._launches + self._undo_launches:
            launches += (*fields, undo if undo < 0 else len(self._launches) + undo)
        tables = self._blocks[0].code, self._arguments, launches, self._initial_slots
        code = {slot: loaded for loaded, slot in self._code_slots.items()}
        return Blueprint(*tables, code, self._constants, len(self._schedule.inputs), self._object_count, calls_torch)
