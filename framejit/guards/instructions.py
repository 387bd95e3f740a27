"""Flattens guards and their sources into the instructions that `_evaluator.c` runs."""

from __future__ import annotations

import enum
import sys
import weakref
from array import array
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

from framejit.guards import _evaluator, kinds, sources
from framejit.guards.sources import MISSING, Source
from framejit.torch_internals.tensor_layout import WRAPPER_KEYS, device_code, dtype_code
from framejit.torch_internals.tensors import TensorBase

ANY_SIZE = -1
# By a function's id and its number of arguments.
_QUICKER = {(id(TensorBase.size), 2): _evaluator.size_at, (id(TensorBase.stride), 2): _evaluator.stride_at}

# (op, subject, number, operand): see Step in _evaluator.c.
Instruction = tuple[int, int, int, Any]


class GuardOp(enum.IntEnum):
    """Each read fills the next register. The order is that of `Op` in `_evaluator.c`."""

    READ_SLOT = 0
    READ_CONSTANT = enum.auto()
    READ_WEAK = enum.auto()
    READ_ITEM = enum.auto()
    READ_ITEM_AT = enum.auto()
    READ_DICT = enum.auto()
    READ_MEMBER = enum.auto()
    READ_CLASS_ATTRIBUTE = enum.auto()
    READ_CALL = enum.auto()
    CHECK_TYPE = enum.auto()
    CHECK_IS = enum.auto()
    CHECK_PRESENT = enum.auto()
    CHECK_EQUALS = enum.auto()
    CHECK_LENGTH = enum.auto()
    CHECK_KEYS = enum.auto()
    CHECK_SAME = enum.auto()
    CHECK_DIFFERENT = enum.auto()
    CHECK_TENSOR = enum.auto()
    CHECK_UNALIASED = enum.auto()
    CHECK_APART = enum.auto()
    CHECK_OVERLAPPING = enum.auto()
    CHECK_SETTINGS = enum.auto()


class Weak(weakref.ref[Any]):
    """Stands, in an instruction, for the object that it refers to."""

    __slots__ = ()


_evaluator.set_markers(MISSING, Weak)


def pack(numbers: Iterable[int]) -> bytes:
    return array("q", numbers).tobytes()


def unpack(numbers: bytes) -> list[int]:
    return array("q", numbers).tolist()


def _compares_by_identity(value: object) -> bool:
    kind: Any = type(value)
    return bool(kind.__weakrefoffset__) and (kind.__eq__ is object.__eq__ or issubclass(kind, torch.Tensor))


class Assembler:
    """Emits each source once, just before the first guard that needs it."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.labels: list[str | None] = []  # by register
        self.deaths: list[Weak] = []
        self._watched: dict[int, Weak] = {}
        self._register_by_id: dict[int, int] = {}
        # Keyed by registers rather than by sources, whose comparison recurses along their chains.
        self._register_by_key: dict[Hashable, int] = {}

    def register(self, source: Source) -> int:
        known = self._register_by_id
        pending = [source]
        while id(source) not in known:
            for part in _parts(pending[-1]):
                if id(part) not in known:
                    pending.append(part)
                    break
            else:
                top = pending.pop()
                known[id(top)] = self._read(top)
        return known[id(source)]

    def add(self, guard: kinds.Guard) -> None:
        self.instructions.append(_CHECKS[type(guard)](self, guard))

    def hold(self, value: object) -> object:
        """What keeps `value`'s address meaningful: a weak reference that reports its death, or else itself."""
        if not type(value).__weakrefoffset__:
            return value
        reference = self._watched.get(id(value))
        if reference is None:
            reference = self._watched[id(value)] = Weak(value, self.deaths.append)
        return reference

    def constant(self, value: object) -> object:
        if type(value) is tuple:
            return tuple(map(self.constant, value))
        return self.hold(value) if _compares_by_identity(value) else value

    def _emit(self, key: Hashable, instruction: Instruction, label: str | None) -> int:
        register = self._register_by_key.setdefault((instruction[0], instruction[1], key), len(self.labels))
        if register == len(self.labels):
            self.instructions.append(instruction)
            self.labels.append(label)
        return register

    def _pin(self, target: object, label: str | None) -> int:
        held = self.hold(target)
        op = GuardOp.READ_CONSTANT if held is target else GuardOp.READ_WEAK
        return self._emit(id(target), (op, 0, 0, held), label)

    def _argument(self, argument: object) -> int:
        if isinstance(argument, Source):
            return self._register_by_id[id(argument)]
        if _compares_by_identity(argument):
            return self._pin(argument, None)
        return self._emit((argument, repr(argument)), (GuardOp.READ_CONSTANT, 0, 0, argument), None)

    def _read(self, source: Any) -> int:
        """Emit the read of a source whose parts have been read."""
        kind, label = type(source), source.label
        if kind is sources.Slot:
            return self._emit(None, (GuardOp.READ_SLOT, source.index, 0, None), label)
        if kind is sources.Pinned:
            return self._pin(source.target, label)
        if kind is sources.Computed:
            arguments = pack(map(self._argument, source.arguments))
            function = _QUICKER.get((id(source.function), len(source.arguments)), source.function)
            call = (function, arguments, source.template)
            return self._emit((source.function, arguments), (GuardOp.READ_CALL, 0, 0, call), label)
        base = self._register_by_id[id(source.base)]
        if kind is sources.Item and _compares_by_identity(source.index):
            index = self._pin(source.index, None)
            return self._emit(index, (GuardOp.READ_ITEM_AT, base, index, None), label)
        if kind is sources.Item:
            return self._emit(source.index, (GuardOp.READ_ITEM, base, 0, source.index), label)
        if kind is sources.InstanceDict:
            return self._emit(None, (GuardOp.READ_DICT, base, 0, None), label)
        if kind is sources.Member:
            return self._emit(id(source.descriptor), (GuardOp.READ_MEMBER, base, 0, source.descriptor), label)
        return self._emit(source.name, (GuardOp.READ_CLASS_ATTRIBUTE, base, 0, sys.intern(source.name)), label)


def _parts(source: Source) -> list[Source]:
    if isinstance(source, sources.Computed):
        return [argument for argument in source.arguments if isinstance(argument, Source)]
    base = getattr(source, "base", None)
    return [] if base is None else [base]


def _by_address(op: GuardOp) -> Callable[[Assembler, kinds.TypeIs | kinds.Is], Instruction]:
    return lambda to, guard: (op, to.register(guard.source), id(guard.expected), to.hold(guard.expected))


def _same_object(to: Assembler, guard: kinds.SameObject) -> Instruction:
    op = GuardOp.CHECK_SAME if guard.expected else GuardOp.CHECK_DIFFERENT
    return op, to.register(guard.source), to.register(guard.other), None


def _tensor(to: Assembler, guard: kinds.TensorMatches) -> Instruction:
    head = (dtype_code(guard.dtype), device_code(guard.device), guard.requires_grad, guard.is_inference)
    dims = (ANY_SIZE if dim is None else dim for dim in (*guard.sizes, *guard.strides))
    keys = WRAPPER_KEYS if type(guard) is kinds.WrapperMatches else 0
    expected = (pack((*head, len(guard.sizes), keys, *dims)), to.hold(guard.python_type), guard.dtype, guard.device)
    return GuardOp.CHECK_TENSOR, to.register(guard.source), id(guard.python_type), expected


def _meeting(op: GuardOp, to: Assembler, guard: kinds.Unaliased | kinds.MemoryOverlapIs) -> Instruction:
    written = dict.fromkeys(map(to.register, guard.written))
    return op, 0, len(written), pack(written | dict.fromkeys(map(to.register, guard.others)))


_CHECKS: dict[type, Callable[[Assembler, Any], Instruction]] = {
    kinds.TypeIs: _by_address(GuardOp.CHECK_TYPE),
    kinds.Is: _by_address(GuardOp.CHECK_IS),
    kinds.IsPresent: lambda to, guard: (GuardOp.CHECK_PRESENT, to.register(guard.source), 0, None),
    kinds.Equals: lambda to, guard: (GuardOp.CHECK_EQUALS, to.register(guard.source), 0, to.constant(guard.expected)),
    kinds.LengthIs: lambda to, guard: (GuardOp.CHECK_LENGTH, to.register(guard.source), guard.expected, None),
    kinds.KeysAre: lambda to, guard: (
        GuardOp.CHECK_KEYS,
        to.register(guard.source),
        0,
        to.constant(tuple(guard.expected)),
    ),
    kinds.SameObject: _same_object,
    kinds.TensorMatches: _tensor,
    kinds.WrapperMatches: _tensor,
    kinds.Unaliased: lambda to, guard: _meeting(GuardOp.CHECK_UNALIASED, to, guard),
    kinds.MemoryOverlapIs: lambda to, g: _meeting(
        GuardOp.CHECK_OVERLAPPING if g.expected else GuardOp.CHECK_APART, to, g
    ),
    kinds.TorchStateIs: lambda to, guard: (GuardOp.CHECK_SETTINGS, 0, 0, guard.expected),
}
