"""Rewrites the loops of Python 3.15 so that they hold a real iterator on top of the stack, as in earlier versions.

3.15 gives a loop two slots: a list or tuple and a raw index, or else an iterator and NULL. Neither an index nor a NULL
can be passed between frames, so the slots become None and an iterator. The depth of the stack stays as it was.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

from bytecode.instr import Instr


def takes_iterable(code: CodeType) -> bool:
    """A generator expression gets its iterator when it is called, before its generator exists."""
    return code.co_name == "<genexpr>"


def drop_index() -> list[Instr]:
    return [Instr("SWAP", 2), Instr("POP_TOP")]


def rewritten(items: Sequence[Any]) -> Iterator[Any]:
    """A list among the results is a run of instructions that counts as one."""
    names = ["", *(item.name for item in items if isinstance(item, Instr)), ""]
    neighbours = zip(names, names[2:], strict=False)
    for item in items:
        if not isinstance(item, Instr) or (parts := _replacement(item, *next(neighbours))) is None:
            yield item
            continue
        for part in parts:
            for instr in part if isinstance(part, list) else [part]:
                instr.location = item.location
            yield part


def _replacement(instr: Instr, previous: str, following: str) -> list[Any] | None:
    match instr.name, following:
        case ("GET_ITER", "RETURN_GENERATOR") | ("PUSH_NULL", "FOR_ITER"):  # it is an iterator already
            return _none_below()
        case "GET_ITER", _:
            return [[Instr("LOAD_CONST", iter), Instr("SWAP", 2), Instr("CALL", 0)], *_none_below()]
        case "FOR_ITER", _:
            return [[Instr("PUSH_NULL"), instr]]
        case "POP_ITER", _:  # it also leaves the loop of an inlined `any` or `all` early, where no index was pushed
            return [instr if previous == "END_FOR" else Instr("POP_TOP"), Instr("POP_TOP")]
        case "END_SEND", _:  # the tracer has dropped the iterator, and CPython never takes over a generator
            return drop_index()
    return None


def _none_below() -> list[Instr]:
    return [Instr("LOAD_CONST", None), Instr("SWAP", 2)]
