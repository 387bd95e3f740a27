"""`eval`, `exec` and `compile` on constant text, and `locals`. Dataclasses and named tuples are made with them."""

from __future__ import annotations

import inspect
import sys
import types
import warnings
from typing import Any

from framejit.tracer import breaks, constants, interpreter
from framejit.tracer.builtin import storage
from framejit.tracer.decoder import decode
from framejit.tracer.frame import Frame
from framejit.tracer.handlers import handles
from framejit.tracer.origins import CodeOwner, origin_of
from framejit.tracer.protocols import attributes
from framejit.tracer.state import Tracer
from framejit.variables import ABSENT, NONE, Constant, DictValue, Value

_INHERITED_FLAGS = 0x1000000  # `from __future__ import annotations`


def _compile(tx: Tracer, source: Any, filename: Any, mode: Any) -> types.CodeType:
    flags = tx.frame.listing.code.co_flags & _INHERITED_FLAGS
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            code: types.CodeType = constants.attempt(tx, compile, source, filename, mode, flags, dont_inherit=True)
        finally:
            if warned:
                raise breaks.SIDE_EFFECT("compile, which warns,")
    return code


@handles(compile)
def _compile_text(tx: Tracer, source: Value, filename: Value, mode: Value, /) -> Value:
    return Constant(_compile(tx, *(constants.unwrap(tx, arg) for arg in (source, filename, mode))))


@handles(locals)
def _locals(tx: Tracer, /) -> Value:
    return _variables(tx, tx.frame)


def _variables(tx: Tracer, frame: Frame) -> Value:
    tx.journal = None  # its steps are taken without the frames' variables
    if frame.namespace is not None:
        return frame.namespace
    code, values = frame.listing.code, {}
    for name in (*frame.listing.local_names, *code.co_freevars):
        value = attributes.free_cell(tx, frame, name) if name in code.co_freevars else frame.variables.get(name, ABSENT)
        if name in (*code.co_cellvars, *code.co_freevars) and tx.realize(value).type is types.CellType:
            value = attributes.field(tx, value, "cell_contents")
        values[name] = tx.realize(value)
    if frame.snapshot is None or sys.version_info >= (3, 13):  # earlier, each call refreshes one dict
        frame.snapshot = tx.new_dict({})
    for name, value in values.items():
        storage.set_entry(tx, frame.snapshot, name, value)
    return frame.snapshot


def _run(tx: Tracer, mode: str, source: Value, scope: Value, namespace: Value) -> Value | None:
    if scope is NONE:
        scope = attributes.field(tx, tx.frame.function, "__globals__")
        namespace = _locals(tx) if namespace is NONE else namespace
    namespace = scope if namespace is NONE else namespace
    code = constants.unwrap(tx, source)
    if type(code) is str:
        code = _compile(tx, code.lstrip(" \t") if mode == "eval" else code, "<string>", mode)
    is_module = type(code) is types.CodeType and code.co_name == "<module>" and not code.co_flags & inspect.CO_COROUTINE
    if not (is_module and isinstance(scope, DictValue) and scope.type is dict and isinstance(namespace, DictValue)):
        return None
    if storage.get_entry(tx, scope, "__builtins__") is ABSENT:
        storage.set_entry(tx, scope, "__builtins__", attributes.field(tx, tx.frame.function, "__builtins__"))
    builtins = storage.get_entry(tx, scope, "__builtins__", read=True)
    builtins = attributes.instance_dict(tx, builtins) if builtins.type is types.ModuleType else builtins  # type: ignore[assignment]
    frame = Frame(tx.new_object(types.FunctionType, __globals__=scope, __builtins__=builtins), decode(code), {})
    frame.namespace = namespace
    return interpreter.run_nested(tx, frame)


@handles(eval)
def _eval(tx: Tracer, source: Value, scope: Value = NONE, namespace: Value = NONE, /) -> Value | None:
    return _run(tx, "eval", source, scope, namespace)


@handles(exec)
def _exec(tx: Tracer, source: Value, scope: Value = NONE, namespace: Value = NONE, /) -> Value | None:
    return _run(tx, "exec", source, scope, namespace) and NONE


def _caller(tx: Tracer, depth: Value) -> Frame:
    """Libraries ask for a frame to learn about their caller. The user's own code gets the real one."""
    frames = [frame for frame in tx.frames if origin_of(frame.listing.code.co_filename) is not CodeOwner.POLYFILL]
    count = constants.unwrap(tx, depth)
    if origin_of(tx.frame.listing.code.co_filename) is CodeOwner.USER or count not in range(len(frames)):
        raise breaks.DEBUGGER("_getframe")
    return frames[-1 - int(count)]


@handles(sys._getframe)
def _get_frame(tx: Tracer, depth: Value = Constant(0), /) -> Value:  # noqa: B008
    frame = _caller(tx, depth)
    scope = attributes.field(tx, frame.function, "__globals__")
    return tx.new_object(types.FrameType, f_globals=scope, f_locals=_variables(tx, frame))


@handles(*filter(None, [getattr(sys, "_getframemodulename", None)]))
def _get_module_name(tx: Tracer, depth: Value, /) -> Value:
    return attributes.module_name(tx, _caller(tx, depth))
