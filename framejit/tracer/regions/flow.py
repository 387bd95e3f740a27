"""The shape of a function's control flow: its loops, where branches join, and which variables are still needed."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable

from framejit.support.nested import reachable
from framejit.tracer.decoder import Instruction, Listing

_ENDS = ("RETURN_VALUE", "RAISE_VARARGS", "RERAISE")
_READS = ("LOAD_FAST", "DELETE_FAST", "LOAD_FAST_AND_CLEAR", "MAKE_CELL")
_SEE_ALL_VARIABLES = frozenset({"locals", "vars", "dir", "eval", "exec", "breakpoint", "f_locals"})
_MOST_BEFORE_FOR = 8  # instructions between GET_ITER and FOR_ITER, in a comprehension


def _successors(offset: int, instruction: Instruction) -> list[int]:
    onward = [] if instruction.op in _ENDS or instruction.op == "JUMP" else [offset + 1]
    return onward + ([instruction.target] if instruction.target >= 0 else [])


class Flow:
    """It leaves out exception handlers, and code that can only raise. A loop is known by the offset of its head."""

    def __init__(self, listing: Listing) -> None:
        self._listing, self._instructions = listing, listing.instructions
        self._all_next = [_successors(*numbered) for numbered in enumerate(self._instructions)]
        self._previous: defaultdict[int, list[int]] = defaultdict(list)
        ordinary = set(reachable([0], self._all_next.__getitem__))
        for offset in ordinary:
            for following in self._all_next[offset]:
                self._previous[following].append(offset)
        self.returns = frozenset(offset for offset in ordinary if self._instructions[offset].op == "RETURN_VALUE")
        self.offsets = set(reachable(self.returns, self._previous.__getitem__))
        back_edges = {head: [offset for offset in self._previous[head] if offset >= head] for head in self.offsets}
        self._bodies = {head: self._body(head, ends) for head, ends in back_edges.items() if ends}

    def _body(self, head: int, ends: list[int]) -> set[int]:
        return set(reachable([head, *ends], lambda offset: () if offset == head else self._previous[offset]))

    def _next(self, offset: int) -> list[int]:
        return [following for following in self._all_next[offset] if following in self.offsets]

    def is_loop(self, head: int) -> bool:
        return head in self._bodies

    def loop_around(self, offset: int, outside: int | None = None) -> int | None:
        """The innermost loop that holds an instruction, but for the loop `outside`."""
        heads = [head for head, body in self._bodies.items() if offset in body and head != outside]
        return min(heads, key=lambda head: len(self._bodies[head]), default=None)

    def ends(self, loop: int | None) -> frozenset[int]:
        """Where a trip ends: at the head, or at the first instruction outside the loop. With None, at a `return`."""
        if loop is None:
            return self.returns
        body = self._bodies[loop]
        return frozenset({loop, *(to for offset in body for to in self._next(offset) if to not in body)})

    def exits(self, loop: int) -> frozenset[int]:
        return self.ends(loop) - {loop}

    def join(self, starts: Collection[int], loop: int | None) -> int | None:
        """The first instruction that all ways from `starts` come to before the trip ends, if there is one."""
        ends = self.ends(loop)

        def reached(without: int | None) -> set[int]:
            return set(reachable(starts, lambda at: () if at in ends or at == without else self._next(at)))

        meetings = (offset for offset in reached(None) if len(self._previous[offset]) > 1 or offset in starts)
        in_order = sorted(meetings, key=lambda offset: (offset in ends, offset))
        return next((offset for offset in in_order if reached(offset) & ends <= {offset}), None)

    @functools.cached_property
    def _live(self) -> list[frozenset[str]]:
        """For each instruction, the variables that may be read from there on before they are set."""
        listing, count = self._listing, len(self._instructions)
        if not _SEE_ALL_VARIABLES.isdisjoint(listing.code.co_names):
            return [frozenset(listing.local_names)] * count
        live, has_changed = [frozenset(listing.code.co_cellvars)] * count, True
        while has_changed:
            has_changed = False
            for offset in reversed(range(count)):
                instruction = self._instructions[offset]
                names = live[offset].union(*(live[to] for to in self._all_next[offset] if to < count))
                if instruction.op == "STORE_FAST" and instruction.arg not in listing.code.co_cellvars:
                    names -= {instruction.arg}
                names |= {instruction.arg} if instruction.op in _READS else set()
                names |= live[instruction.handler.target] if instruction.handler else set()
                if names != live[offset]:
                    live[offset], has_changed = names, True
        return live

    def live_at(self, offsets: Iterable[int]) -> frozenset[str]:
        return frozenset().union(*(self._live[offset] for offset in offsets))


@functools.lru_cache(maxsize=256)
def flow_of(listing: Listing) -> Flow:
    return Flow(listing)


def loop_fed_by(listing: Listing, offset: int) -> int | None:
    """The `for` whose iterable an instruction helps to compute: the offset of its head, or else of its GET_ITER."""
    instructions = listing.instructions
    while instructions[offset].op != "GET_ITER":
        if instructions[offset].target >= 0 or instructions[offset].op.startswith(("STORE", "POP", *_ENDS)):
            return None
        offset += 1
    near = range(offset, min(offset + _MOST_BEFORE_FOR, len(instructions)))
    return next((at for at in near if instructions[at].op == "FOR_ITER"), offset)
