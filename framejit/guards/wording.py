"""Puts a guard program's instructions, and their failures, into the user's words. It runs no user code."""

from __future__ import annotations

import enum
import types
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch

from framejit.guards import torch_state
from framejit.guards.instructions import ANY_SIZE, GuardOp, Instruction, Weak, unpack
from framejit.guards.sources import MISSING, spell_item
from framejit.torch_internals.dispatch import without_torch_function
from framejit.torch_internals.tensor_layout import is_plain_tensor, is_readable_wrapper

_LONGEST_NAME = 160
_LONGEST_VALUE = 60
_MOST_ITEMS = 6
_LITERALS = (type(None), bool, int, float, complex, str, bytes, range, type(...), torch.dtype, torch.device)
_NAMED = (type, types.FunctionType, types.WrapperDescriptorType, types.MethodDescriptorType)


def _shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[-limit // 2 :]}"


def _join(parts: Sequence[str]) -> str:
    return ", ".join([*parts[:_MOST_ITEMS], "…"] if len(parts) > _MOST_ITEMS else parts)


def show(value: Any, depth: int = 3) -> str:
    """A short spelling of a value."""
    kind = type(value)
    if kind is Weak:
        return "a freed object" if value() is None else show(value())
    if value is MISSING:
        return "missing"
    if kind is int and value.bit_length() > 128:
        return f"an int of {value.bit_length()} bits"
    if kind in _LITERALS:
        return _shorten(repr(value), _LONGEST_VALUE)
    if kind in (tuple, torch.Size, frozenset, slice) and depth:
        items = (value.start, value.stop, value.step) if kind is slice else tuple(value)[: _MOST_ITEMS + 1]
        return f"{'' if kind is tuple else kind.__name__}({_join([show(item, depth - 1) for item in items])})"
    if issubclass(kind, _NAMED):
        return str(value.__qualname__)
    if kind in (types.BuiltinFunctionType, types.ModuleType):
        return f"<{'module' if kind is types.ModuleType else 'built-in'} {value.__name__}>"
    if kind is types.CodeType:
        return f"<the code of {value.co_qualname}>"
    if issubclass(kind, enum.Enum):
        return f"{kind.__name__}.{value._name_}"
    return f"<{kind.__qualname__}>"


def _changed(name: str, expected: Any, actual: Any) -> str:
    before, after = show(expected), show(actual)
    return f"{name} changed from {before} to {after}" if before != after else f"{name} is another {after}"


def _tensor_facts(name: str, operand: tuple[Any, ...]) -> dict[str, Any]:
    numbers, kind, dtype, device = operand
    _, _, requires_grad, is_inference, ndim, _, *dims = unpack(numbers)
    return _facts(name, kind, dtype, device, bool(requires_grad), bool(is_inference), dims[:ndim], dims[ndim:])


def _facts(name: str, *values: Any) -> dict[str, Any]:
    *head, sizes, strides = values
    names = (f"type({name})", f"{name}.dtype", f"{name}.device", f"{name}.requires_grad", f"{name}.is_inference()")
    facts = dict(zip(names, head, strict=True)) | {f"{name}.ndim": len(sizes)}
    facts |= {f"{name}.shape[{dim}]": size for dim, size in enumerate(sizes) if size != ANY_SIZE}
    return facts | {f"{name}.stride({dim})": stride for dim, stride in enumerate(strides) if stride != ANY_SIZE}


def _tensor_condition(name: str, operand: tuple[Any, ...]) -> str:
    numbers, kind, dtype, device = operand
    _, _, requires_grad, is_inference, ndim, _, *dims = unpack(numbers)
    spelled = ["any" if dim == ANY_SIZE else str(dim) for dim in dims]
    layout = f"shape ({', '.join(spelled[:ndim])}), strides ({', '.join(spelled[ndim:])})"
    flags = ", requires grad" * requires_grad + ", made in inference mode" * is_inference
    return f"{name} is a {show(kind)} of {dtype} on {device}, {layout}{flags}"


def _tensor_failure(name: str, operand: tuple[Any, ...], tensor: Any) -> str:
    if type(tensor) is not operand[1]():
        return _changed(f"type({name})", operand[1], type(tensor))
    if is_plain_tensor(tensor) or (unpack(operand[0])[5] and is_readable_wrapper(tensor)):
        with without_torch_function():
            head = (operand[1], tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_inference())
            actual = _facts(name, *head, tensor.shape, tensor.stride())
        for fact, expected in _tensor_facts(name, operand).items():
            if actual[fact] != expected:
                return _changed(fact, expected, actual[fact])
    return f"{name} is no longer a plain strided tensor"


def _container_failure(name: str, op: int, expected: Any, value: Any) -> str:
    kinds = (OrderedDict, dict) if op == GuardOp.CHECK_KEYS else (dict, list, tuple, set, frozenset)
    kind: Any = next((kind for kind in kinds if issubclass(type(value), kind)), None)
    if kind is None:
        return f"{name} changed to {show(value)}"
    if op == GuardOp.CHECK_LENGTH:
        return _changed(f"len({name})", expected, kind.__len__(value))
    keys = tuple(kind.__iter__(value))
    if len(keys) > _MOST_ITEMS and len(keys) != len(expected):
        return _changed(f"len({name})", len(expected), len(keys))
    return f"the keys of {name} changed from {show(expected)} to {show(keys)}"


class Wording:
    def __init__(self, instructions: Sequence[Instruction], labels: Sequence[str | None]) -> None:
        self._instructions = instructions
        self._reads = [instruction for instruction in instructions if instruction[0] <= GuardOp.READ_CALL]
        self._names: list[str] = []
        for read, label in zip(self._reads, labels, strict=False):
            self._names.append(label if label is not None else _shorten(self._spell(read), _LONGEST_NAME))

    def conditions(self) -> list[str]:
        return [self._condition(check) for check in self._instructions if check[0] > GuardOp.READ_CALL]

    def failure(self, position: int, registers: Sequence[Any]) -> str:
        """Why the instruction at `position` failed."""
        op, subject, number, operand = self._instructions[position]
        if op <= GuardOp.READ_CALL:
            problem = "has been freed" if op == GuardOp.READ_WEAK else "can no longer be read"
            return f"{self._names[len(registers)]} {problem}"
        if op == GuardOp.CHECK_SETTINGS:
            return torch_state.snapshot().change_since(operand)
        if op in (GuardOp.CHECK_UNALIASED, GuardOp.CHECK_APART, GuardOp.CHECK_OVERLAPPING):
            return f"it is no longer true that {self._condition((op, subject, number, operand))}"
        name, value = self._names[subject], registers[subject]
        match op:
            case GuardOp.CHECK_TYPE:
                return _changed(f"type({name})", operand, type(value))
            case GuardOp.CHECK_IS | GuardOp.CHECK_EQUALS:
                return _changed(name, operand, value) + self._arguments(subject, registers)
            case GuardOp.CHECK_PRESENT:
                return f"{name} is missing"
            case GuardOp.CHECK_LENGTH | GuardOp.CHECK_KEYS:
                return _container_failure(name, op, number if op == GuardOp.CHECK_LENGTH else operand, value)
            case GuardOp.CHECK_TENSOR:
                return _tensor_failure(name, operand, value)
        change = "no longer" if op == GuardOp.CHECK_SAME else "now"
        return f"{name} is {change} the same object as {self._names[number]}"

    def _arguments(self, register: int, registers: Sequence[Any]) -> str:
        """The values that a computed condition was given, where they can be shown."""
        op, _, _, operand = self._reads[register]
        if op != GuardOp.READ_CALL:
            return ""
        shown = {self._names[argument]: show(registers[argument]) for argument in unpack(operand[1])}
        values = [f"{name} is {value}" for name, value in shown.items() if name != value and value[0] != "<"]
        return f" ({_join(values)})" if values else ""

    def _spell(self, read: Instruction) -> str:
        op, subject, number, operand = read
        if op in (GuardOp.READ_CONSTANT, GuardOp.READ_WEAK):
            return show(operand)
        if op == GuardOp.READ_CALL:
            function, arguments, template = operand
            names = [self._names[argument] for argument in unpack(arguments)]
            if template is None:
                return f"{getattr(function, '__name__', 'condition')}({', '.join(names)})"
            return str(template.format(*names))
        base = self._names[subject]
        match op:
            case GuardOp.READ_ITEM if self._reads[subject][0] == GuardOp.READ_DICT:
                return f"{self._names[self._reads[subject][1]]}.{operand}"
            case GuardOp.READ_ITEM:
                return spell_item(base, operand, show(operand))
            case GuardOp.READ_ITEM_AT:
                return f"{base}[{self._names[number]}]"
            case GuardOp.READ_DICT:
                return f"{base}.__dict__"
            case GuardOp.READ_MEMBER:
                return f"{base}.{getattr(operand, '__name__', '<field>')}"
        return f"{base}.{operand}"

    def _condition(self, check: Instruction) -> str:
        op, subject, number, operand = check
        if op == GuardOp.CHECK_SETTINGS:
            return str(operand)
        if op in (GuardOp.CHECK_UNALIASED, GuardOp.CHECK_APART, GuardOp.CHECK_OVERLAPPING):
            written = _join([self._names[register] for register in unpack(operand)[:number]])
            if op == GuardOp.CHECK_UNALIASED:
                return f"no other value is the same object as {written}"
            return f"{'no other' if op == GuardOp.CHECK_APART else 'another'} tensor shares memory with {written}"
        name = self._names[subject]
        match op:
            case GuardOp.CHECK_TYPE:
                return f"type({name}) is {show(operand)}"
            case GuardOp.CHECK_IS:
                return f"{name} is {show(operand)}"
            case GuardOp.CHECK_PRESENT:
                return f"{name} exists"
            case GuardOp.CHECK_EQUALS:
                return f"{name} == {show(operand)}"
            case GuardOp.CHECK_LENGTH:
                return f"len({name}) == {number}"
            case GuardOp.CHECK_KEYS:
                return f"the keys of {name} are {show(operand)}"
            case GuardOp.CHECK_TENSOR:
                return _tensor_condition(name, operand)
        return f"{name} is {'' if op == GuardOp.CHECK_SAME else 'not '}{self._names[number]}"
