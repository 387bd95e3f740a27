"""Repeats the test of a `while` loop at the end of its body, as Python did up to 3.13.

Later versions jump back to the one test at the top. Each trip would then be a branch on whether to run the body, and
a branch inside a compiled loop is slower and cannot always give eager's gradients.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from bytecode.instr import Instr, Label, TryBegin, TryEnd

_STATEMENTS = ("STORE", "DELETE", "POP_TOP")


def rotated(items: Iterable[Any]) -> list[Any]:
    items = list(items)
    places = {item: at for at, item in enumerate(items) if isinstance(item, Label)}
    replacements: dict[int, list[Any]] = {}
    for head, jumps in _jumps_back(items).items():
        start, last = places[head] + 1, jumps[-1]
        if (end := _end_of_test(items, start, last, places)) is None:
            continue
        body, again = Label(), Label()
        replacements[end] = [items[end], body]
        for at in jumps[:-1]:
            replacements[at] = [Instr("JUMP_FORWARD", again, location=items[at].location)]
        test = [instr.copy() for instr in items[start : end + 1]]
        replacements[last] = [again, *test, Instr("JUMP_BACKWARD", body, location=items[end].location)]
    return [part for at, item in enumerate(items) for part in replacements.get(at, [item])]


def _jumps_back(items: Sequence[Any]) -> dict[Label, list[int]]:
    """The places of the jumps to each label that have the same exception handler as the code after it."""
    found, handlers, handler = defaultdict(list), {}, None
    for at, item in enumerate(items):
        if isinstance(item, (TryBegin, TryEnd)):
            handler = item.target if isinstance(item, TryBegin) else None
        elif isinstance(item, Label):
            handlers[item] = handler
        elif item.name == "JUMP_BACKWARD" and handlers[item.arg] is handler:
            found[item.arg].append(at)
    return found


def _end_of_test(items: Sequence[Any], start: int, last: int, places: Mapping[Label, int]) -> int | None:
    """The last of the jumps out of a loop that come before its first statement."""
    end, previous = None, ""
    for at in range(start, last):
        if not isinstance(instr := items[at], Instr):
            break
        if instr.name.startswith("POP_JUMP_IF") and places[instr.arg] > last:  # type: ignore[index]
            end = at
        elif instr.has_jump() or (instr.name.startswith(_STATEMENTS) and previous != "COPY"):  # as `:=` has
            break
        previous = instr.name
    return end
