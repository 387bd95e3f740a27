"""Groups loops into kernels, and into the epilogues of templates.

All the loops of a group count the same iterations in the same order. One may read another's result only at the address
that the other writes in that iteration, so the value can be passed on directly. Each loop looks only at its producers
and at the last few readers of its inputs, so the time is linear in the length of the program.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from framejit.compiler.index import Index, atoms, product
from framejit.compiler.ir import Mode
from framejit.compiler.loops import (
    Dim,
    Pattern,
    as_column_sum,
    common_cuts,
    following,
    merged,
    ordered,
    pattern_of,
    split_dims,
)
from framejit.compiler.program import Loop, Node, Program, RegionNode, TemplateNode, reads, viewed, writes
from framejit.compiler.schedule import Buffer, Call

# Past these, registers spill and code generation slows down faster than memory traffic falls.
_MAX_VALUES = 256
_MAX_INPUTS = 32
# Loops that only share an input fuse if they are near; distant ones would keep their results alive for too long.
_SIBLING_DISTANCE = 48
_SIBLINGS_TRIED = 4


class FusedLoop(NamedTuple):
    loop: Loop
    dims: tuple[Dim, ...]  # they cover all the group's iterations


@dataclass(eq=False)
class Body:
    """The loops of one kernel, and how they touch memory. A pattern of None matches nothing."""

    members: list[FusedLoop]
    cuts: tuple[Index, ...]  # the sizes of the kernel's dims
    width: Index | None  # iterations per row; None for a pointwise kernel
    loads: dict[Buffer, set[Pattern | None]]
    stores: dict[Buffer, Pattern | None]
    size: int  # in values

    @staticmethod
    def of(loop: Loop, dims: tuple[Dim, ...], width: Index | None) -> Body:
        loads: dict[Buffer, set[Pattern | None]] = {}
        for value in loop.values:
            if value.op == "load":
                loads.setdefault(value.detail, set()).add(pattern_of(value.index, dims))
        stores = {}
        if store := loop.store:
            can_be_passed_on = store.mode is Mode.SET and not loop.is_piece
            stores[store.target] = pattern_of(store.address, dims) if can_be_passed_on else None
        cuts = tuple(dim.size for dim in dims if dim.size != 1)
        return Body([FusedLoop(loop, dims)], cuts, width, loads, stores, len(loop.values))

    @property
    def has_scan(self) -> bool:
        return any(value.op == "scan" for member in self.members if member.loop.reduced for value in member.loop.values)


@dataclass(eq=False)
class Group:
    """One step of the schedule."""

    position: float
    body: Body | None = None
    anchor: TemplateNode | Call | RegionNode | None = None  # with a template, the body is its epilogue
    needs: dict[Group, None] = field(default_factory=dict)  # ordered sets
    needed_by: dict[Group, None] = field(default_factory=dict)
    absorbed_by: Group | None = None
    undo: Group | None = None  # puts back what this step has saved of an input

    @property
    def current(self) -> Group:
        group = self
        while group.absorbed_by:
            group = group.absorbed_by
        return group

    @property
    def loops(self) -> list[Loop]:
        return [member.loop for member in self.body.members] if self.body else []

    @property
    def reads(self) -> list[Buffer]:
        """The buffers that it loads from memory."""
        loaded = [buffer for buffer in self.body.loads if buffer not in self.body.stores] if self.body else []
        return loaded + (reads(self.anchor) if self.anchor else [])

    @property
    def writes(self) -> list[Buffer]:
        stored = list(self.body.stores) if self.body else []
        return list(dict.fromkeys(stored + (writes(self.anchor) if self.anchor else [])))


def single(node: Node, position: float = 0) -> Group:
    """A group of one node."""
    if isinstance(node, (Call, RegionNode)):
        return Group(position, anchor=node)
    if isinstance(node, TemplateNode):
        if node.epilogue is None:
            return Group(position, anchor=node)
        dims = tuple(Dim(variable, variable.size) for variable in node.epilogue.parallel)
        return Group(position, Body.of(node.epilogue, dims, None), node)
    loop = as_column_sum(split_dims(node))
    rows, columns = (merged(variables, loop.indices) for variables in ordered(loop))
    return Group(position, Body.of(loop, rows + columns, product(dim.size for dim in columns) if columns else None))


def fuse(program: Program) -> list[Group]:
    """The program's nodes as steps, in an order in which they can run."""
    return _Fusion(program).run()


def _live_nodes(program: Program) -> list[Node]:
    needed = {*viewed(program.outputs), *(buffer for node in program.write_backs for buffer in reads(node))}
    live = []
    for node in reversed(program.nodes):
        written = writes(node)
        if isinstance(node, (Call, RegionNode)) or not written or not needed.isdisjoint(written):
            needed.update(reads(node))
            live.append(node)
    return live[::-1]


class _Fusion:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.nodes = _live_nodes(program)
        self.writer: dict[Buffer, Group] = {}  # the latest; it needs the earlier ones
        self.readers: defaultdict[Buffer, list[Group]] = defaultdict(list)
        self.written_in_parts: set[Buffer] = set()

    def run(self) -> list[Group]:
        groups = []
        last_call = None
        checks: list[Group] = []  # since the last call that can fail, draw or have another effect
        for position, node in enumerate(self.nodes):
            group = single(node, position)
            groups.append(group)
            sources, results = group.reads, group.writes
            self.written_in_parts.update(buffer for buffer in results if buffer in self.writer)
            needs = [self.writer[buffer].current for buffer in sources + results if buffer in self.writer]
            # The calls so far have both computed and checked the numbers that it uses.
            if last_call and self.program.late and self._uses_late_numbers(node):
                needs.append(last_call)
            if isinstance(node, Call) and node.fallible:
                needs += [checks.pop().current for _ in range(len(checks))]
            elif isinstance(node, Loop) and node.store is None:
                checks.append(group)
            elif isinstance(node, Loop) and node.copies and node.is_costly_copy:
                needs += [reader.current for reader in self.readers[node.copies]]  # which must not move past it
            for earlier in needs:
                group.needs[earlier] = earlier.needed_by[group] = None
            self.writer.update(dict.fromkeys(results, group))
            if isinstance(node, Call):
                last_call = group
            elif isinstance(node, Loop) and _is_fusible(group):
                for other in self._candidates(group, sources):
                    self._try_merge(other.current, group.current)
                for buffer in sources:
                    self.readers[buffer].append(group)
        return sorted((group for group in groups if not group.absorbed_by), key=lambda group: group.position)

    def _uses_late_numbers(self, node: Node) -> bool:
        if not isinstance(node, Loop):
            return True
        indices = [*node.indices, *(variable.size for variable in node.parallel + node.reduced)]
        indices += [size for buffer in reads(node) + writes(node) for size in buffer.sizes]
        numbers = [atom for index in indices for atom in atoms(index)]
        numbers += [value.detail for value in node.values if value.op == "scalar"]
        return not self.program.late.isdisjoint(numbers)

    def _candidates(self, group: Group, sources: Iterable[Buffer]) -> list[Group]:
        producers = sorted(group.needs, key=lambda other: -other.position)
        recent = (other for buffer in sources for other in reversed(self.readers[buffer][-_SIBLINGS_TRIED:]))
        siblings = [other for other in recent if group.position - other.current.position <= _SIBLING_DISTANCE]
        return list(dict.fromkeys(producers + siblings))

    def _try_merge(self, one: Group, other: Group) -> None:
        first, second = (one, other) if one.position < other.position else (other, one)
        if first is second or not (first.body and second.body and _is_fusible(first) and _is_fusible(second)):
            return
        if second.anchor or first.loops[0].device != second.loops[0].device:
            return
        if first.anchor and (second.body.width is not None or first not in second.needs):
            return
        if first.body.size + second.body.size > _MAX_VALUES:
            return
        for head, tail in _alignments(first.body, second.body, bool(first.anchor)):
            if self._can_join(head, tail) and (body := _joined(head, tail)) and _suits(first, body, tail):
                if (position := _meeting_point(first, second)) is not None:
                    first.body, first.position = body, position
                    _absorb(first, second)
                return

    def _can_join(self, head: Body, tail: Body) -> bool:
        """Whether the tail reads the head's results just where they are written, and the two have data in common."""
        shared = head.stores.keys() & tail.stores.keys()
        if any(loop.store and loop.store.target in shared and not loop.is_piece for loop, _ in tail.members):
            return False
        if any(loop.replaces in other.loads for one, other in ((head, tail), (tail, head)) for loop, _ in one.members):
            return False
        passed = [buffer for buffer in tail.loads if buffer in head.stores]
        if passed:
            return self.written_in_parts.isdisjoint(passed) and all(
                head.stores[buffer] is not None and tail.loads[buffer] == {head.stores[buffer]} for buffer in passed
            )
        return bool(shared) or any(
            pattern and pattern in head.loads.get(buffer, ()) and all(step != 0 for _, step in pattern.steps)
            for buffer, patterns in tail.loads.items()
            for pattern in patterns
        )


def _is_fusible(group: Group) -> bool:
    if group.body is None:
        return False
    loop = group.body.members[0].loop
    return loop.copies is None and not (loop.store and loop.store.mode.scatters)


def _alignments(head: Body, tail: Body, head_is_fixed: bool) -> Iterator[tuple[Body, Body]]:
    """Ways to make two bodies count the same iterations."""
    head_count, tail_count = product(head.cuts), product(tail.cuts)
    if head_count == tail_count:
        if head.width is None or tail.width is None or head.width == tail.width:
            yield head, tail
        if reordered := _reordered(tail, head):
            yield head, reordered
        if not head_is_fixed and (reordered := _reordered(head, tail)):
            yield reordered, tail
    elif len(tail.members) == 1 and tail.width is None and head.width and tail_count * head.width == head_count:
        yield head, _once_per_row(tail, head.width)


def _once_per_row(body: Body, width: Index) -> Body:
    loop, dims = body.members[0]
    return Body.of(loop, (*dims, Dim(None, width)), width)


def _reordered(body: Body, other: Body) -> Body | None:
    """A lone pointwise loop with its outer dims in the order in which the other body walks a buffer that they share."""
    if len(body.members) != 1 or body.width is not None or len(body.members[0].loop.parallel) <= 2:
        return None
    loop, dims = body.members[0]
    accesses = [(value.detail, value.index or 0) for value in loop.values if value.op == "load"]
    for buffer, address in accesses + ([(loop.store.target, loop.store.address)] if loop.store else []):
        wanted = other.stores.get(buffer) or next(iter(other.loads.get(buffer, ())), None)
        if wanted and len(other.loads.get(buffer, ())) <= 1:
            order = following(ordered(loop)[0], address, wanted)
            if order[-1] is dims[-1].variable:
                return Body.of(loop, merged(order, loop.indices), None)
    return None


def _joined(head: Body, tail: Body) -> Body | None:
    cuts = common_cuts(head.cuts, tail.cuts)
    if (
        cuts is None
        or len((head.loads.keys() | tail.loads.keys()) - head.stores.keys() - tail.stores.keys()) > _MAX_INPUTS
    ):
        return None
    width = tail.width if head.width is None else head.width
    if width and (head.has_scan or tail.has_scan) and ((head.width and tail.width) or cuts[-1] != width):
        return None  # a scan is one pass along one dim
    loads = dict(head.loads)
    for buffer, patterns in tail.loads.items():
        loads[buffer] = loads.get(buffer, set()) | patterns
    return Body(head.members + tail.members, cuts, width, loads, head.stores | tail.stores, head.size + tail.size)


def _suits(first: Group, body: Body, tail: Body) -> bool:
    """An epilogue cannot fail, reads the first output, and keeps the template's innermost dim whole."""
    if not isinstance(first.anchor, TemplateNode):
        return True
    assert first.body
    outputs = writes(first.anchor)
    innermost = first.anchor.launch.outputs[0].sizes[-1:]
    return (
        all(member.loop.store for member in tail.members)
        and (innermost in ((), (1,)) or body.cuts[-1:] == innermost)
        and not first.body.stores.keys().isdisjoint(tail.loads)
        and tail.loads.keys().isdisjoint(outputs[1:])
    )


def _meeting_point(first: Group, second: Group) -> float | None:
    """A position after all that the two need and before all that needs them, as early as possible."""
    after = max((group.position for group in second.needs if group is not first), default=-1.0)
    if after < first.position:
        return first.position
    before = second.position
    for group in first.needed_by:
        if group is not second:
            if group.position <= after:
                return None
            before = min(before, group.position)
    middle = (after + before) / 2
    return middle if after < middle < before else None


def _absorb(first: Group, second: Group) -> None:
    second.absorbed_by = first
    for group in second.needs:
        del group.needed_by[second]
        if group is not first:
            first.needs[group] = group.needed_by[first] = None
    for group in second.needed_by:
        del group.needs[second]
        first.needed_by[group] = group.needs[first] = None
