"""Assembles the code with which CPython takes over a traced frame.

Each piece is a function of the frame's locals and then some stack values. It has the user's file, name, lines and
variables, so tracebacks, `locals()`, warnings and debuggers see the user's frame. An unbound local is passed as
MISSING, and a cell variable as its cell.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from types import CodeType
from typing import Any

from bytecode import Bytecode, CompilerFlags
from bytecode.instr import CellVar, Instr, InstrLocation, Label, TryBegin, TryEnd

from framejit.guards.sources import MISSING
from framejit.support import original_builtins
from framejit.tracer.decoder import VERSION, Instruction, Listing, loop_entry, loop_exit, prepare_call

_SPARE_STACK = 8  # the decoder's rewrites and our prologues need a little more than the original
_JUMP_IF_FALSE = "POP_JUMP_FORWARD_IF_FALSE" if VERSION == (3, 11) else "POP_JUMP_IF_FALSE"
_VALUES = ".values"
_PROLOGUE_OPS = ("COPY_FREE_VARS", "RESUME")


@original_builtins.restored()
def step_code(listing: Listing, index: int, nulls: Sequence[bool]) -> CodeType:
    """Run one instruction on the top slots of the stack. Returns what it leaves of them, then whether it jumped."""
    instruction = listing.instructions[index]
    *leading, last = (instr.copy() for instr in listing.real[index])
    last.name = last.name.replace("BACKWARD", "FORWARD")
    depth = len(nulls) + sum(instr.stack_effect() for instr in leading)
    body: list[Any] = [*leading, last]
    if not last.is_final():
        after = _following(instruction)
        left = depth + last.stack_effect(jump=False) + sum(instr.stack_effect() for instr in after)
        body += [*after, *_return_stack(left, jumped=False)]
    if last.has_jump():
        last.arg = Label()
        landing = _landing(instruction)
        depth += last.stack_effect(jump=True) + sum(instr.stack_effect() for instr in landing)
        body += [last.arg, *landing, *_return_stack(depth, jumped=True)]
    return _assemble(listing, index, nulls, body)


@original_builtins.restored()
def caller_code(listing: Listing, index: int) -> CodeType:
    """Stand for a frame that is in the middle of a call. Takes a callable and a tuple of its arguments."""
    keywords = [Instr("PUSH_NULL")] if VERSION >= (3, 14) else []
    call = Instr("CALL_FUNCTION_EX") if VERSION >= (3, 14) else Instr("CALL_FUNCTION_EX", 0)
    # The arguments come first, so that the callable is on top when it gets its NULL.
    body = [*prepare_call(), Instr("COPY", 3), *keywords, call, Instr("RETURN_VALUE")]
    return _assemble(listing, index, (False, False), body)


@original_builtins.restored()
def remainder_code(listing: Listing, index: int, nulls: Sequence[bool]) -> CodeType:
    """Run the rest of the frame, from one instruction on, given its whole stack.

    The real values come in one more argument, a list that it empties, so that the frame alone keeps them alive.
    """
    labels = [Label() for _ in listing.instructions]
    body: list[Any] = [Instr("JUMP_FORWARD", labels[index])]
    for label, instruction, originals in zip(labels, listing.instructions, listing.real, strict=True):
        real = [instr.copy() for instr in originals if instr.name not in _PROLOGUE_OPS] or [Instr("NOP")]
        if real[-1].has_jump():
            real[-1].arg = labels[instruction.target - len(_landing(instruction))]
            real += _following(instruction)
        if handler := instruction.handler:
            block = TryBegin(labels[handler.target], handler.push_lasti, handler.depth)
            body += [label, block, *real, TryEnd(block)]
        else:
            body += [label, *real]
    return _assemble(listing, index, nulls, body, takes_over=True)


def is_remainder(code: CodeType) -> bool:
    return _VALUES in code.co_varnames


def _landing(instruction: Instruction) -> list[Instr]:
    return loop_exit() if instruction.op == "FOR_ITER" else []


def _following(instruction: Instruction) -> list[Instr]:
    return loop_entry() if instruction.op == "FOR_ITER" else []


def _return_stack(depth: int, jumped: bool) -> list[Instr]:
    return [Instr("LOAD_CONST", jumped), Instr("BUILD_TUPLE", depth + 1), Instr("RETURN_VALUE")]


def _take_over(names: Sequence[str]) -> list[Instr]:
    unpack = [Instr("LOAD_FAST", _VALUES), Instr("UNPACK_SEQUENCE", len(names))]
    clear = [Instr("LOAD_FAST", _VALUES), Instr("LOAD_CONST", slice(None)), Instr("DELETE_SUBSCR")]
    return [*unpack, *(Instr("STORE_FAST", name) for name in names), *clear, Instr("DELETE_FAST", _VALUES)]


def _prologue(listing: Listing, stack_names: Iterable[str | None], loading: list[Instr]) -> list[Any]:
    code = listing.code
    prologue: list[Any] = [Instr("COPY_FREE_VARS", len(code.co_freevars))] if code.co_freevars else []
    for name in code.co_cellvars:
        # Python 3.11 shows a cell's contents in `locals()` only once MAKE_CELL has run for it.
        prologue += [Instr("LOAD_FAST", name), Instr("MAKE_CELL", CellVar(name)), Instr("STORE_FAST", name)]
    prologue += [Instr("RESUME", 0), *loading]
    for name in listing.local_names:
        bound = Label()
        prologue += [Instr("LOAD_FAST", name), Instr("LOAD_CONST", MISSING), Instr("IS_OP", 0)]
        prologue += [Instr(_JUMP_IF_FALSE, bound), Instr("DELETE_FAST", name), bound]
    for slot in stack_names:
        prologue += [Instr("PUSH_NULL")] if slot is None else [Instr("LOAD_FAST", slot), Instr("DELETE_FAST", slot)]
    return prologue


def _assemble(listing: Listing, at: int, nulls: Sequence[bool], body: list[Any], takes_over: bool = False) -> CodeType:
    code = listing.code
    stack_names = [None if null else f".stack{position}" for position, null in enumerate(nulls)]
    names = [*listing.local_names, *filter(None, stack_names)]
    assembly = Bytecode([*_prologue(listing, stack_names, _take_over(names) if takes_over else []), *body])
    location = listing.real[at][-1].location
    if location is None or location.lineno is None:  # as at a closure's start. A replay expects the prologue's line.
        location = InstrLocation(listing.instructions[at].line, None, None, None)
    for item in assembly:
        if isinstance(item, Instr) and item.location is None:
            item.location = location
    assembly.argnames = [*names, _VALUES] if takes_over else names
    assembly.argcount = len(assembly.argnames)
    assembly.cellvars, assembly.freevars = list(code.co_cellvars), list(code.co_freevars)
    assembly.name, assembly.qualname = code.co_name, code.co_qualname
    assembly.filename, assembly.first_lineno = code.co_filename, code.co_firstlineno
    # Each break makes a function of it. Without the GIL, only the cycle collector would free one that is not nested.
    assembly.flags = CompilerFlags(inspect.CO_OPTIMIZED | inspect.CO_NEWLOCALS | inspect.CO_NESTED)
    # Computing handler depths from a jump into a `try` gives nonsense, so they are carried over.
    return assembly.to_code(
        stacksize=max(code.co_stacksize, len(names) * takes_over) + _SPARE_STACK, compute_exception_stack_depths=False
    )
