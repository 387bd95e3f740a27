"""Decodes a code object into instructions that mean the same on every supported Python.

Decoding first rewrites the bytecode into simpler bytecode that is just as valid. So each `Instruction` stands for
real instructions, and CPython can take over at any of them with the tracer's stack.
"""

from __future__ import annotations

import enum
import functools
import inspect
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

from bytecode import Bytecode
from bytecode.instr import CellVar, Compare, FreeVar, Instr, Label, TryBegin, TryEnd

from framejit.polyfills.statements import exit_with_exception, special_method
from framejit.tracer import plain_iterators, while_loops
from framejit.tracer.origins import origin_of
from framejit.tracer.stored_listings import StoredListing

VERSION = sys.version_info[:2]
_WORTH_STORING = 160  # bytes of code


class Handler(NamedTuple):
    target: int
    depth: int
    push_lasti: bool


@dataclass(slots=True)
class Instruction:
    arg: Any
    op: str
    line: int
    operands: int | None  # for a call, how many stack slots it takes, NULL included
    target: int = -1  # where it continues if it jumps
    handler: Handler | None = None


class Listing:
    """A decoded code object."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.owner = origin_of(code.co_filename)
        self.local_names = tuple(dict.fromkeys(code.co_varnames + code.co_cellvars))
        self.parameter_count = code.co_argcount + code.co_kwonlyargcount
        self.parameter_count += bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
        self.takes_iterable = VERSION >= (3, 15) and plain_iterators.takes_iterable(code)
        self._real: list[list[Instr]] = []
        self.instructions = self._recall() if len(code.co_code) >= _WORTH_STORING else self._decode()

    @property
    def real(self) -> list[list[Instr]]:
        """The bytecode that each instruction stands for."""
        if not self._real:
            self._decode()
        return self._real

    def _decode(self) -> list[Instruction]:
        instructions, self._real = _decode(self.code)
        return instructions

    def _recall(self) -> list[Instruction]:
        stored = StoredListing(self.code, _HELPERS)
        if (rows := stored.read()) is not None:
            return [
                Instruction(arg, op, line, operands, target, handler and Handler(*handler))
                for arg, op, line, operands, target, handler in rows
            ]
        instructions = self._decode()
        stored.write([(i.arg, i.op, i.line, i.operands, i.target, i.handler and (*i.handler,)) for i in instructions])
        return instructions

    def __eq__(self, other: object) -> bool:
        """Two threads may each decode the same code."""
        return isinstance(other, Listing) and other.code is self.code

    def __hash__(self) -> int:
        return id(self.code)


def decode(code: CodeType) -> Listing:
    return _listing(id(code), code)  # code objects from different files can compare equal


@functools.lru_cache(maxsize=4096)
def _listing(identity: int, code: CodeType) -> Listing:
    return Listing(code)


def _decode(code: CodeType) -> tuple[list[Instruction], list[list[Instr]]]:
    groups: list[tuple[list[Instr], TryBegin | None]] = []
    indices: dict[Any, int] = {}
    block: TryBegin | None = None
    previous = ""
    items: Sequence[Any] = Bytecode.from_code(code, conserve_exception_block_stackdepth=True)
    items = while_loops.rotated(items) if VERSION >= (3, 14) else items
    for item in plain_iterators.rewritten(items) if VERSION >= (3, 15) else items:
        if isinstance(item, list):
            groups.append((item, block))
        elif isinstance(item, Instr):
            for instr in _simplify(item):
                if instr is not item:
                    instr.location = item.location
                name = instr.name
                # CPython must run these together, or they are best treated as one.
                if previous in ("KW_NAMES", "PRECALL") or (previous == "TO_BOOL" and name.startswith("POP_JUMP_IF")):
                    groups[-1][0].append(instr)
                else:
                    groups.append(([instr], block))
                previous = name
        elif isinstance(item, Label):
            indices[item], previous = len(groups), ""
        elif isinstance(item, (TryBegin, TryEnd)):
            block = item if isinstance(item, TryBegin) else None

    instructions = []
    line = code.co_firstlineno
    for real, block in groups:
        line = number if isinstance(number := real[-1].lineno, int) else line
        instruction = _normalise(real, line)
        if isinstance(label := real[-1].arg, Label):
            instruction.target = indices[label]
            if instruction.op == "FOR_ITER":
                instruction.target += len(loop_exit())
        if block is not None and not _is_generator_epilogue(groups[indices[block.target]][0][0]):
            instruction.handler = Handler(indices[block.target], block.stack_depth, block.push_lasti)
        instructions.append(instruction)
    return instructions, [real for real, _ in groups]


def _is_generator_epilogue(instr: Instr) -> bool:
    return instr.name == "CALL_INTRINSIC_1" and "STOPITERATION" in _arg(instr).name


def _arg(instr: Instr) -> Any:
    return instr.arg


def loop_exit() -> list[Instr]:
    """The instructions at the target of a FOR_ITER, which discard the exhausted iterator."""
    names = {(3, 11): (), (3, 12): ("END_FOR",), (3, 13): ("END_FOR", "POP_TOP")}.get(VERSION, ("END_FOR", "POP_ITER"))
    return [Instr(name) for name in names]


def loop_entry() -> list[Instr]:
    """The instructions after a FOR_ITER that has given an item."""
    return plain_iterators.drop_index() if VERSION >= (3, 15) else []


def prepare_call() -> list[Instr]:
    """Turn the callable on top of the stack into the two slots that a call takes."""
    return [Instr("PUSH_NULL")] if VERSION >= (3, 13) else [Instr("PUSH_NULL"), Instr("SWAP", 2)]


def _call(count: int) -> list[Instr]:
    return [Instr("PRECALL", count), Instr("CALL", count)] if VERSION == (3, 11) else [Instr("CALL", count)]


def _constant(value: Any) -> Instr:
    return Instr("LOAD_CONST", value)


def _load_special(name: str) -> list[Instr]:
    return [_constant(special_method), Instr("SWAP", 2), _constant(name), *_call(1)]


def _simplify(instr: Instr) -> list[Instr]:
    """Split fused instructions, and make sure that PUSH_NULL is the only one that pushes a NULL."""
    name, arg = instr.name, _arg(instr)
    match name:
        case "LOAD_FAST_LOAD_FAST" | "LOAD_FAST_BORROW_LOAD_FAST_BORROW":
            return [Instr("LOAD_FAST", arg[0]), Instr("LOAD_FAST", arg[1])]
        case "STORE_FAST_LOAD_FAST":
            return [Instr("STORE_FAST", arg[0]), Instr("LOAD_FAST", arg[1])]
        case "STORE_FAST_STORE_FAST":
            return [Instr("STORE_FAST", arg[0]), Instr("STORE_FAST", arg[1])]
        case "LOAD_FAST_BORROW":
            return [Instr("LOAD_FAST", arg)]
        case "RETURN_CONST":
            return [_constant(arg), Instr("RETURN_VALUE")]
        case "LOAD_METHOD":
            return [Instr("LOAD_ATTR", arg), *prepare_call()]
        case "LOAD_GLOBAL" | "LOAD_ATTR" | "LOAD_SUPER_ATTR" if isinstance(arg, tuple) and arg[0]:
            return [Instr(name, (False, *arg[1:])), *prepare_call()]
        case "COMPARE_OP" if arg.name.endswith("_CAST"):
            return [Instr(name, Compare[arg.name.removesuffix("_CAST")]), Instr("TO_BOOL")]
        case "RERAISE":
            return [Instr(name, 0)]  # a saved offset means nothing in reassembled code
        case "LOAD_SPECIAL":
            return [*_load_special(f"__{arg.name.lower()}__"), *prepare_call()]
        case "BEFORE_WITH":
            lookups = [Instr("COPY", 1), *_load_special("__enter__"), Instr("SWAP", 2), *_load_special("__exit__")]
            return [*lookups, Instr("SWAP", 2), *prepare_call(), *_call(0)]
        case "WITH_EXCEPT_START":
            exit_depth = 6 if VERSION >= (3, 14) else 5
            return [_constant(exit_with_exception), Instr("COPY", exit_depth), Instr("COPY", 3), *_call(1)]
    return [instr]


_SYNONYMS = {
    **dict.fromkeys(("RESUME", "COPY_FREE_VARS", "NOT_TAKEN", "END_FOR", "END_SEND"), "NOP"),
    **dict.fromkeys(("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"), "JUMP"),
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_CLOSURE": "LOAD_FAST",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "POP_ITER": "POP_TOP",
    "CLEANUP_THROW": "RERAISE",  # the tracer has already dealt with a StopIteration
    "INTRINSIC_UNARY_POSITIVE": "UNARY_POSITIVE",
    "INTRINSIC_LIST_TO_TUPLE": "LIST_TO_TUPLE",
}
_COMMON_CONSTANTS = (AssertionError, NotImplementedError, tuple, all, any, list, set, None, "", True, False, -1)
_CONVERSIONS = (None, str, repr, ascii)
# The last are arguments of other instructions too, so they must not pass for a constant of the code.
_HELPERS = (special_method, exit_with_exception, *_COMMON_CONSTANTS, *_CONVERSIONS, True, False, ())
_FUNCTION_FIELDS = {1: "__defaults__", 2: "__kwdefaults__", 4: "__annotations__", 8: "__closure__", 16: "__annotate__"}


def _normalise(real: list[Instr], line: int) -> Instruction:
    op, arg = real[-1].name, _arg(real[-1])
    operands = None
    if op.startswith("CALL_INTRINSIC"):
        op, arg = arg.name, None
    elif real[-1].has_jump() or not real[-1].require_arg():
        arg = None
    if isinstance(arg, CellVar):
        arg = arg.name
    match op:
        case "CALL" if real[0].name == "LOAD_CONST":
            op, arg = "GET_ITER", None
        case "CALL":
            operands, arg = arg + 2, real[0].arg if real[0].name == "KW_NAMES" else ()
        case "CALL_KW":
            operands = arg + 3
        case "CALL_FUNCTION_EX":
            operands = 4 if VERSION >= (3, 14) else 3 + (arg & 1)
        case "LOAD_GLOBAL" | "LOAD_ATTR" if isinstance(arg, tuple):
            arg = arg[1]
        case "IMPORT_NAME" if isinstance(arg, tuple):  # with flags for laziness, which only a module's body may have
            arg = arg[-1]
        case "LOAD_SUPER_ATTR":
            arg = arg[1:]
        case "LOAD_FAST" | "LOAD_CLOSURE" if isinstance(arg, FreeVar):
            op = "LOAD_FREE_CELL"
        case "LOAD_ASSERTION_ERROR":
            op, arg = "LOAD_CONST", AssertionError
        case "LOAD_COMMON_CONSTANT":
            op, arg = "LOAD_CONST", _COMMON_CONSTANTS[arg]
        case "BINARY_OP" if arg.name == "SUBSCR":
            op = "BINARY_SUBSCR"
        case "BINARY_OP" | "COMPARE_OP":
            arg = arg.name
        case "FORMAT_VALUE":
            arg = (_CONVERSIONS[arg & 3], bool(arg & 4))
        case "FORMAT_SIMPLE" | "FORMAT_WITH_SPEC":
            op, arg = "FORMAT_VALUE", (None, op == "FORMAT_WITH_SPEC")
        case "CONVERT_VALUE":
            arg = _CONVERSIONS[arg]
        case "MAKE_FUNCTION" | "SET_FUNCTION_ATTRIBUTE":
            arg = tuple(name for bit, name in _FUNCTION_FIELDS.items() if (arg or 0) & bit)
        case _ if op.startswith("POP_JUMP"):
            op = op.replace("_FORWARD", "").replace("_BACKWARD", "")
    if isinstance(arg, enum.IntEnum) and op != "LOAD_CONST":
        arg = arg.value
    return Instruction(arg, _SYNONYMS.get(op, op), line, operands)
