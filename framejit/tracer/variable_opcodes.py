"""The instructions that read and write variables: locals, cells, globals and imported names."""

from __future__ import annotations

import builtins
import types
from typing import Any

from bytecode.instr import FreeVar

from framejit.guards.sources import Slot
from framejit.tracer import breaks, constants, interpreter
from framejit.tracer.breaks import Raised
from framejit.tracer.builtin import imports, storage
from framejit.tracer.decoder import Instruction
from framejit.tracer.frame import Frame, is_pending
from framejit.tracer.interpreter import opcode
from framejit.tracer.origins import CodeOwner, origin_of
from framejit.tracer.protocols import assignment, attributes, exceptions, late_reads, operators
from framejit.tracer.state import Tracer
from framejit.variables import ABSENT, NULL, Constant, DictValue, Object, Unread, Value

_CELL_CONTENTS = vars(types.CellType)["cell_contents"]


def _unbound(tx: Tracer, name: Any) -> Raised:
    if isinstance(name, FreeVar):
        ending = "where it is not associated with a value in enclosing scope"
        return constants.raised(tx, NameError, f"cannot access free variable '{name.name}' {ending}")
    message = f"cannot access local variable '{name}' where it is not associated with a value"
    return constants.raised(tx, UnboundLocalError, message)


def _undefined(tx: Tracer, name: str) -> Raised:
    error = constants.raised(tx, NameError, f"name '{name}' is not defined")
    error.exception.fields["name"] = Constant(name)
    return error


@opcode("LOAD_FAST")
def _load_fast(tx: Tracer, frame: Frame, instruction: Instruction) -> Value:
    value = tx.realize(frame.variables.get(instruction.arg, ABSENT))
    if value is ABSENT:
        raise _unbound(tx, instruction.arg)
    return value


@opcode("LOAD_FAST_AND_CLEAR")
def _load_fast_and_clear(tx: Tracer, frame: Frame, instruction: Instruction) -> Value:
    value = tx.realize(frame.variables.pop(instruction.arg, ABSENT))
    return NULL if value is ABSENT else value


def release(tx: Tracer, value: Value) -> None:
    interpreter.release(tx, value)
    if isinstance(value.source, Slot) and isinstance(value, (Object, Unread)) and not tx.nesting:
        tx.drop(value.real)


@opcode("STORE_FAST")
def _store_fast(tx: Tracer, frame: Frame, instruction: Instruction) -> None:
    value = frame.stack.pop()
    release(tx, frame.variables.get(instruction.arg, ABSENT))
    if value.source is not None and not tx.nesting and is_pending(value):
        value.source.label = instruction.arg
    frame.variables[instruction.arg] = ABSENT if value is NULL else value


@opcode("DELETE_FAST")
def _delete_fast(tx: Tracer, frame: Frame, instruction: Instruction) -> None:
    release(tx, _load_fast(tx, frame, instruction))
    del frame.variables[instruction.arg]


@opcode("MAKE_CELL")
def _make_cell(tx: Tracer, frame: Frame, instruction: Instruction) -> None:
    contents = frame.variables.get(instruction.arg, ABSENT)
    frame.variables[instruction.arg] = tx.new_object(types.CellType, cell_contents=contents)


@opcode("LOAD_FREE_CELL")
def _cell(tx: Tracer, frame: Frame, instruction: Instruction) -> Value:
    if isinstance(instruction.arg, FreeVar):
        return attributes.free_cell(tx, frame, instruction.arg.name)
    return tx.realize(frame.variables[instruction.arg])


@opcode("LOAD_DEREF")
def _load_deref(tx: Tracer, frame: Frame, instruction: Instruction) -> Value:
    cell = _cell(tx, frame, instruction)
    name = getattr(instruction.arg, "name", instruction.arg)
    value = attributes.field(tx, cell, "cell_contents", label=name)
    if value is ABSENT:
        raise _unbound(tx, instruction.arg)
    attributes.note_field_read(tx, cell, _CELL_CONTENTS)
    return late_reads.checked(tx, cell, name, value)


@opcode("STORE_DEREF", "DELETE_DEREF")
def _write_deref(tx: Tracer, frame: Frame, instruction: Instruction) -> None:
    cell = _cell(tx, frame, instruction)
    assert isinstance(cell, Object)
    if instruction.op == "DELETE_DEREF":
        _load_deref(tx, frame, instruction)
    value = frame.stack.pop() if instruction.op == "STORE_DEREF" else ABSENT
    assignment.set_field(tx, cell, _CELL_CONTENTS, value)


def namespace_of(tx: Tracer, frame: Frame, name: str) -> DictValue:
    scope = attributes.field(tx, frame.function, name)
    if not isinstance(scope, DictValue) or scope.type is not dict:
        raise breaks.BYTECODE("code whose globals are not a plain dict")
    return scope


@opcode("LOAD_GLOBAL")
def _load_global(tx: Tracer, frame: Frame, instruction: Instruction) -> Value:
    if origin_of(frame.listing.code.co_filename) is CodeOwner.POLYFILL:  # ours, so it needs no guard
        namespace = namespace_of(tx, frame, "__globals__").real
        return tx.pin(namespace.get(instruction.arg, vars(builtins).get(instruction.arg)))
    for scope in ("__globals__", "__builtins__"):
        names = namespace_of(tx, frame, scope)
        value = storage.get_entry(tx, names, instruction.arg, read=True, label=instruction.arg)
        if value is not ABSENT:
            attributes.require_imported(tx, names, instruction.arg, value)
            return late_reads.checked(tx, names, instruction.arg, value)
    raise _undefined(tx, instruction.arg)


@opcode("STORE_GLOBAL", "STORE_NAME", "DELETE_GLOBAL", "DELETE_NAME")
def _write_name(tx: Tracer, frame: Frame, instruction: Instruction) -> None:
    scope = namespace_of(tx, frame, "__globals__") if instruction.op.endswith("GLOBAL") else frame.namespace
    assert scope is not None
    deletes = instruction.op.startswith("DELETE")
    if deletes and storage.get_entry(tx, scope, instruction.arg) is ABSENT:
        raise _undefined(tx, instruction.arg)
    if deletes:
        operators.delete_item(tx, scope, Constant(instruction.arg))
    else:
        operators.set_item(tx, scope, Constant(instruction.arg), frame.stack.pop())


@opcode("LOAD_NAME", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF", "LOAD_FROM_DICT_OR_GLOBALS")
def _load_name(tx: Tracer, frame: Frame, instruction: Instruction) -> Value:
    namespace = tx.realize(frame.stack.pop()) if "FROM_DICT" in instruction.op else frame.namespace
    if not isinstance(namespace, DictValue):
        raise breaks.BYTECODE("code with a custom namespace")
    try:
        return operators.get_item(tx, namespace, Constant(getattr(instruction.arg, "name", instruction.arg)))
    except Raised as raised:
        if not exceptions.is_a(raised, KeyError):
            raise
    value: Value = (_load_deref if instruction.op.endswith("DEREF") else _load_global)(tx, frame, instruction)
    return value


@opcode("LOAD_LOCALS")
def _load_locals(tx: Tracer, frame: Frame, instruction: Instruction) -> Value | None:
    return frame.namespace


@opcode("SETUP_ANNOTATIONS")
def _setup_annotations(tx: Tracer, frame: Frame, instruction: Instruction) -> None:
    assert frame.namespace is not None
    if storage.get_entry(tx, frame.namespace, "__annotations__") is ABSENT:
        operators.set_item(tx, frame.namespace, Constant("__annotations__"), tx.new_dict({}))


@opcode("IMPORT_NAME", pops=2)
def _import_name(tx: Tracer, frame: Frame, instruction: Instruction, level: Value, names: Value) -> Value:
    return imports.import_name(tx, instruction.arg, constants.unwrap(tx, level), constants.unwrap(tx, names))


@opcode("IMPORT_FROM")
def _import_from(tx: Tracer, frame: Frame, instruction: Instruction) -> Value:
    value = attributes.find_attribute(tx, tx.realize(frame.stack[-1]), instruction.arg)
    if value is ABSENT:
        raise breaks.SIDE_EFFECT(f"import {instruction.arg}")
    return value
