"""Traces the rest of a loop as one region, after one or a few trips have been unrolled.

The body is traced until it is known what it changes. A tensor or a number that changes is carried, an int that grows by
a constant follows from the counter, and a list that gains a tensor becomes a stack.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
from torch.fx import Node

from framejit.shapes import storage_key
from framejit.support import higher_order
from framejit.support.nested import tensors_in
from framejit.tracer import scalars
from framejit.tracer.frame import Frame
from framejit.tracer.regions import places, rows, scopes
from framejit.tracer.regions.counted import Counted
from framejit.tracer.regions.flow import flow_of
from framejit.tracer.regions.ledger import Site, Unfit, Ways
from framejit.tracer.regions.places import Contents, Holder, Leaf, Path, SavedContents
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules.graph import GraphScope
from framejit.tracer.torch_rules.operators import operate
from framejit.tracer.torch_rules.subgraphs import close, fresh_example, new_input
from framejit.variables import ABSENT, FALSE, TRUE, Constant, ListValue, Object, ScalarValue, TensorValue, Value

_MOST_PASSES = 6
_GUESSED_TRIPS = 16  # where their number depends on data
_FUSES_ACROSS_TRIPS = 256  # up to this many trips


class Unsettled(Unfit):
    """What the loop carries may still settle down, if another trip is unrolled."""


def exhausted(head: int) -> int:
    """Among ways, the end of a `for` loop's iterator."""
    return ~head


class Roller:
    def __init__(self, tx: Tracer, frame: Frame, site: Site, head: int, first: Ways, iterator: Counted | None) -> None:
        """`first` says whether the latest trip came back to the head, or by which way it left."""
        self._tx, self._frame, self._site, self._head, self._iterator = tx, frame, site, head, iterator
        self._flow, self._first_ways = flow_of(frame.listing), first
        self._before = SavedContents(tx, frame)
        self._trips = None
        if iterator is not None:
            self._trips = scalars.compute(tx, operator.sub, iterator.items.length, Constant(iterator.position))
        # What has been learnt of the body:
        self._firsts: dict[Path, Value] = {}  # the value before the loop of all that changes
        self._steps: dict[Path, int] = {}  # of the ints among those that are not carried
        self._lists: dict[ListValue, int] = {}  # the end at which each grows
        self._exits = [offset for offset in first if offset != head]

    def roll(self) -> Ways:
        """Gives the ways by which the loop may be left."""
        graph = self._tx.graph
        for _ in range(_MOST_PASSES):
            operators, count = graph.operators.copy(), len(graph.regions.kept)
            unsettled = None
            with scopes.inside(self._tx, self._before) as scope:
                try:
                    is_known = self._trace_trip(scope)
                except Unsettled as error:
                    is_known, unsettled = False, error
            if is_known:
                return self._add_loop(scope)
            graph.operators, graph.regions.kept[count:] = operators, []
            if unsettled is not None:
                raise unsettled
        raise Unfit("what it changes is different on each trip")

    @property
    def _carried(self) -> list[Path]:
        return [path for path in self._firsts if path not in self._steps]

    @property
    def _flags(self) -> list[int]:
        """The ways that have a carried condition. The last exit is taken if no other is."""
        return [self._head, *self._exits[:-1]] if self._exits else []

    # One pass over the body

    def _trace_trip(self, scope: GraphScope) -> bool:
        """Gives False if the trip has shown something new."""
        tx, graph, frame = self._tx, self._tx.graph, self._frame
        example = graph.shapes.counter(None if self._trips is None else graph.number_example(self._trips))
        graph.integers.note_size(example)
        self._counter_node = scope.placeholder("trip", example)
        self._counter = graph.number(example, node=self._counter_node)
        self._inputs = [new_input(tx, self._example_for(self._firsts[path])) for path in self._carried]
        for _ in self._flags:
            new_input(tx, self._example_for(TRUE))
        graph.regions.stand_ins.update(dict.fromkeys((storage_key(graph.example(x)) for x in self._inputs), self._site))
        carried = zip(self._carried, self._inputs, strict=True)
        given = {path: scopes.like(tx, self._firsts[path], x) for path, x in carried}
        given |= {path: self._after_trips(path, self._counter) for path in self._steps}
        starts = self._fill(given)
        scope.changed.update(dict.fromkeys(holder for holder in starts if holder is not frame))
        scope.first_serial = tx.created + 1  # the containers that stand for carried ones may not be changed
        growing = {holder: self._start_growing(holder, given) for holder in self._lists}
        scope.changed.update(dict.fromkeys(growing))
        if self._iterator is not None:
            trip = scalars.compute(tx, operator.add, self._counter, Constant(self._iterator.position))
            frame.stack.append(self._iterator.items.at(trip))
        start = self._head + (self._iterator is not None)
        self._ways = scopes.explore(tx, frame, start, self._flow.ends(self._head), leaves_start=start == self._head)
        if self._head not in self._ways:
            raise Unsettled("it ends after a few trips")
        known = len(self._firsts), len(self._steps), len(self._lists), len(self._exits)
        self._exits += [offset for offset in self._ways if offset != self._head and offset not in self._exits]
        self._live = self._flow.live_at([self._head, *self._exits])
        self._changed: list[Holder] = [frame, *(holder for holder in scope.changed if holder not in growing)]
        following = dict(given)
        for leaf in (leaf for holder in self._changed for leaf in self._changes(holder, starts, scope)):
            following[leaf.path] = leaf.second
            self._learn(leaf)
        self._rows = {holder: self._new_row(holder, items, following) for holder, items in growing.items()}
        self._dead = [name for name, x in starts[frame].items() if frame.variables.get(name, x) is not x]
        self._dead += [name for name in frame.variables if name not in starts[frame]]
        if known != (len(self._firsts), len(self._steps), len(self._lists), len(self._exits)):
            return False
        if any(following[path] is given[path] for path in self._steps):
            raise Unfit("an int in it changes only on some trips")
        self._following = [following[path] for path in self._carried]
        flags = [self._ways.get(offset, FALSE) for offset in self._flags]
        outputs = [scopes.as_tensor(tx, value) for value in (*self._following, *flags, *self._rows.values())]
        self._outputs = [*map(graph.argument, outputs)]
        return True

    def _example_for(self, value: Value) -> torch.Tensor:
        if isinstance(value, TensorValue):
            return scopes.stand_in(self._tx, self._tx.graph.example(value))
        return self._tx.graph.shapes.empty_strided((), (), scopes.DTYPES[value.type], torch.device("cpu"))

    def _after_trips(self, path: Path, trips: Value) -> Value:
        growth = scalars.compute(self._tx, operator.mul, trips, Constant(self._steps[path]))
        return scalars.compute(self._tx, operator.add, self._firsts[path], growth)

    def _fill(self, leaves: dict[Path, Value]) -> dict[Holder, Contents]:
        """Put these in their places, and give what each holder of such a place then holds."""
        holders: Any = dict.fromkeys([self._frame, *(path[0] for path in leaves if path[0] not in self._lists)])
        filled = {}
        for holder in holders:
            old = self._before.contents[holder]
            filled[holder] = {key: places.rebuilt(self._tx, (holder, key), x, leaves) for key, x in old.items()}
            places.fill(holder, filled[holder])
        return filled

    def _changes(self, holder: Holder, starts: dict[Holder, Contents], scope: GraphScope) -> Iterator[Leaf]:
        start, end = starts.get(holder, self._before.contents[holder]), places.contents_of(holder)
        if isinstance(holder, Frame):
            stack = [key for key in end if isinstance(key, int)]
            start, end = ({key: x.get(key, ABSENT) for key in (*sorted(self._live), *stack)} for x in (start, end))
        elif isinstance(holder, ListValue) and len(end) == len(start) + 1 and start and holder not in starts:
            old, new = list(start.values()), list(end.values())
            if old in (new[:-1], new[1:]):
                self._lists[holder] = -1 if old == new[:-1] else 0
                return
        if list(start) != list(end):
            raise Unsettled("it changes the length or the keys of a container")
        seen: set[Value] = set()

        def is_new(old: Object, new: Object) -> bool:
            is_alone = new not in seen
            seen.add(new)
            return is_alone and new.serial >= scope.first_serial and old not in scope.changed and not self._exits

        for key in start:
            yield from places.differences(self._tx, (holder, key), start[key], end[key], is_new)

    def _learn(self, leaf: Leaf) -> None:
        path, start, end = leaf
        if (reason := scopes.mismatch(self._tx, start, end)) is not None:
            raise Unsettled(f"{places.name_of(path)} {reason}")
        if path not in self._firsts:
            self._firsts[path] = start
            if start.type is int and (step := self._step(start, end, on_first_trip=True)) is not None:
                self._steps[path] = step
        elif path in self._steps and self._step(start, end) != self._steps[path]:
            del self._steps[path]

    def _step(self, start: Value, end: Value, on_first_trip: bool = False) -> int | None:
        graph = self._tx.graph
        step = graph.number_example(end) - graph.number_example(start)
        if isinstance(step, torch.SymInt):
            assert isinstance(self._counter, ScalarValue)
            step = step.node.expr.subs(self._counter.example.node.expr, 0) if on_first_trip else step.node.expr
        return int(step) if isinstance(step, int) or step.is_Integer else None

    def _start_growing(self, holder: ListValue, given: dict[Path, Value]) -> rows.Growing:
        end = self._lists[holder]
        latest = given.get((holder, end), list(self._before.contents[holder].values())[end])
        if isinstance(latest, rows.StackedItems):
            latest = latest.end()
        items: Any = rows.Growing(self._tx, self._site, end, latest)
        holder.items = items
        return items  # type: ignore[no-any-return]

    def _new_row(self, holder: ListValue, items: rows.Growing, following: dict[Path, Value]) -> TensorValue:
        end, graph = self._lists[holder], self._tx.graph
        row, like = self._tx.realize(items.parts[end]), list(self._before.contents[holder].values())[end]
        if len(items.parts) != 2 or not isinstance(row, TensorValue) or not isinstance(like, TensorValue):
            raise Unfit("it adds other things to a list than one tensor on each trip")
        example, model = graph.example(row), graph.example(like)
        if (str(example.shape), example.dtype) != (str(model.shape), model.dtype):
            raise Unsettled("the tensors that it adds to a list differ in size")
        if example.dim() > 2 and str(example.stride()) != str(_contiguous_strides(example.shape)):
            raise Unfit("the tensors that it adds to a list are not contiguous")
        if items.reads_latest:
            following[holder, end] = row
            self._learn(Leaf((holder, end), like, row))
        return row

    # The node

    def _add_loop(self, scope: GraphScope) -> Ways:
        tx, graph = self._tx, self._tx.graph
        captured = list(scope.captured)
        written = scopes.written_positions([scope], captured)
        sources = self._sources(scope, [captured[at] for at in written])
        self._require_gain()
        scopes.require_cheap_copies(tx, [captured[at] for at in written], self._usual_trips(), scope.written)
        firsts = [self._firsts[path] for path in self._carried] + [self._first_ways.get(x, FALSE) for x in self._flags]
        carried = [graph.argument(scopes.as_tensor(tx, value)) for value in firsts]
        must_count = bool(self._exits and self._steps)
        if must_count:
            carried.append(graph.argument(scopes.as_tensor(tx, Constant(0))))
            self._count_trips(scope, len(firsts))
        made = graph.shapes.counter(None) if self._exits and self._rows else None
        count = graph.number_example(self._trips) if made is None and self._trips else made
        examples = [scopes.stand_in(tx, _example(node)) for node in carried]
        examples += [self._stack_example(count, graph.example(row)) for row in self._rows.values()]
        likes = [graph.argument(list(self._before.contents[x].values())[end]) for x, end in self._lists.items()]
        trips, flag = self._trips and graph.argument(self._trips), len(self._carried) if self._exits else None
        args = (close(tx, scope, self._outputs, captured), trips, carried, captured, written, likes, flag)
        results = scopes.add_region(tx, self._site, higher_order.loop, args, examples, [captured[at] for at in written])
        trips_made = scopes.like(tx, Constant(0), results[len(firsts)]) if must_count else self._trips
        self._leave_results(results[: len(self._carried)], results[len(carried) :], trips_made, sources)
        ways = dict(zip(self._flags, results[len(self._carried) :], strict=False))
        goes_on = ways.pop(self._head, TRUE)
        at_the_end = {exhausted(self._head): goes_on} if self._iterator else {}
        return at_the_end | ways | dict.fromkeys(self._exits[-1:], TRUE)

    def _count_trips(self, scope: GraphScope, position: int) -> None:
        """Carry one more tensor, at this position."""
        tx = self._tx
        with tx.graph.again(scope):
            count = new_input(tx, self._example_for(Constant(0)))
            self._outputs.insert(position, tx.graph.argument(operate(tx, torch.add, count, 1)))

    def _stack_example(self, count: Any, row: torch.Tensor) -> torch.Tensor:
        sizes = (count, *row.shape)
        stack = self._tx.graph.shapes.empty_strided(sizes, _contiguous_strides(sizes), row.dtype, row.device)
        return scopes.stand_in(self._tx, fresh_example(self._tx, stack, row.requires_grad))

    def _require_gain(self) -> None:
        """Trips that only repeat arithmetic on the same tensors fuse with each other when they are unrolled."""
        is_short = isinstance(self._trips, Constant) and self._trips.value < _FUSES_ACROSS_TRIPS
        is_needed = self._exits or self._site in self._tx.policy.wanted_loops
        if is_short and not (is_needed or self._rows or self._counter_node.users):
            raise Unfit("it is short, and its trips fuse with each other")

    def _usual_trips(self) -> int:
        trips = getattr(self._trips, "value", None) or getattr(self._trips, "hint", None)
        return trips if isinstance(trips, int) else _GUESSED_TRIPS

    def _sources(self, scope: GraphScope, written: Iterable[Node]) -> list[set[Hashable]]:
        """For each carried value and each row: the storages that it may show in eager."""
        graph = self._tx.graph

        def storages(examples: Iterable[Any]) -> set[Hashable]:
            return {storage for tensor in tensors_in([*examples]) for storage in graph.regions.storages(tensor)}

        def of_values(*values: Value) -> set[Hashable]:
            return storages(graph.example(value) for value in values if isinstance(value, TensorValue))

        firsts = [of_values(self._firsts[path]) for path in self._carried]
        found = [*map(of_values, (*self._following, *self._rows.values()))]
        stand_ins, changed = of_values(*self._inputs), storages(scope.written)
        if stand_ins & changed or storages(map(_example, written)) & set().union(*firsts, *found):
            raise Unfit("it writes to a tensor that it also passes from trip to trip")
        is_row_written = self._iterator is not None and changed & of_values(*self._iterator.items.tensors)
        if is_row_written and graph.modes.grad and any(tensor.requires_grad for tensor in scope.written):
            raise Unfit("it writes to rows that need gradients")  # eager refuses that of `unbind`'s
        passed_on = set().union(*firsts, set().union(*found) & storages(map(_example, scope.captured)))
        found = [own | passed_on if own & stand_ins else own for own in found]
        for own, first in zip(found, firsts if self._may_be_empty else (), strict=False):
            own |= first
        return found

    @property
    def _may_be_empty(self) -> bool:
        return bool(self._exits) or getattr(self._trips, "depends_on_data", False)

    def _leave_results(
        self, carried: list[TensorValue], stacks: list[TensorValue], trips: Value | None, sources: list[set[Hashable]]
    ) -> None:
        tx, frame = self._tx, self._frame
        last = {path: scopes.like(tx, self._firsts[path], x) for path, x in zip(self._carried, carried, strict=True)}
        self._fill(last | {path: self._after_trips(path, trips) for path in self._steps if trips})
        for name in self._dead:
            if name not in self._live:
                frame.variables.pop(name, None)
        for (holder, end), stack in zip(self._lists.items(), stacks, strict=True):
            parts = list(self._before.contents[holder].values())
            added = rows.StackedItems(tx, self._site, stack, end == 0, last.get((holder, end)))
            rows.set_parts(holder, [added, *parts] if end == 0 else [*parts, added])
        for changed in (*self._changed, *self._lists):
            if isinstance(changed, Object):
                tx.write_to(changed)
        scopes.note_twins(tx, self._site, dict(zip([*carried, *stacks], sources, strict=True)))


def _example(node: Node) -> Any:
    return node.meta["example_value"]


def _contiguous_strides(sizes: Any) -> tuple[Any, ...]:
    strides: list[Any] = [1]
    for size in reversed(sizes[1:]):
        strides.insert(0, strides[0] * torch.sym_max(size, 1))
    return tuple(strides[: len(sizes)])
