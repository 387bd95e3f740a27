"""Records a loop. Its backward is one loop too, which runs the trips in reverse over what the forward saved."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

import framejit.aten.regions.absence as absence
import framejit.aten.regions.ways as ways
from framejit.aten.record import layouts
from framejit.aten.record.graphs import RecordedRegion
from framejit.aten.record.recorder import Recorder
from framejit.aten.record.sums import with_rows_added_in_place
from framejit.aten.record.values import TapeValue, Unrecordable, dependents
from framejit.aten.regions.stacks import States, Sums
from framejit.aten.regions.ways import Run, TapePart
from framejit.aten.regions.written import Written, as_flag
from framejit.support.higher_order import Subgraph

aten = torch.ops.aten

_MOST_RESERVED_BYTES = 16 << 20


def record_loop(
    recorder: Recorder,
    body: Subgraph,
    trips: Any,
    carried: Sequence[torch.Tensor],
    captured: Sequence[Any],
    written: Sequence[int] = (),
    collected: Sequence[torch.Tensor] = (),
    flag: int | None = None,
    *,
    is_reversed: bool = False,
    promotes: bool = False,
) -> tuple[torch.Tensor, ...]:
    """See `higher_order.loop`."""
    own_count, writes = len(carried), Written(recorder, [*carried, *captured], [len(carried) + at for at in written])
    count = own_count + writes.flag_count

    def with_flags(trip: Any, *given: Any) -> list[Any]:
        results, flags = writes.run(functools.partial(body, trip), [*given[:own_count], *given[count:]])
        return [*results[:own_count], *map(operator.or_, given[own_count:count], flags), *results[own_count:]]

    operands = [*carried, *(as_flag(False) for _ in range(writes.flag_count)), *captured]
    places = [count + at for at in written]
    loop = _Loop(recorder, with_flags, trips, operands, count, places, _Kind(flag, is_reversed, promotes))
    results = loop.results()
    writes.copy_back(results[count : count + len(written)], results[own_count:count])
    stacks = results[count + len(written) :]
    return *results[:own_count], *(stack if loop.is_full else stack[: loop.made] for stack in stacks)


def record_while_loop(
    recorder: Recorder, condition: Subgraph, body: Subgraph, carried: Sequence[Any], extra: Sequence[Any]
) -> tuple[Any, ...]:
    if not all(isinstance(item, torch.Tensor) for item in carried):
        raise Unrecordable("a loop carries a Python number")

    def goes_on(*operands: Any) -> torch.Tensor:
        return torch.ne(condition(*operands)[0], 0).reshape(())

    def trip(_: Any, flag: torch.Tensor, *operands: Any) -> tuple[Any, ...]:
        following = body(*operands)
        return goes_on(*following, *operands[len(carried) :]), *following

    return record_loop(recorder, trip, None, [goes_on(*carried, *extra), *carried], extra, flag=0, promotes=True)[1:]


class _Kind(NamedTuple):
    flag: int | None
    is_reversed: bool  # it counts down
    promotes: bool  # what it carries may gain a history on the way


@dataclass
class _Backward:
    """The backward of one trip."""

    stretch: TapePart
    tangents: dict[int, TapeValue]  # inputs, by the position of a result
    gradients: dict[int, TapeValue]  # by the position of an operand
    flags: dict[int, TapeValue]  # inputs that tell whether each tangent is there in eager, if that matters

    @property
    def roots(self) -> list[TapeValue]:
        return [*self.gradients.values(), *self.stretch.effects]


class _Loop:
    """Its results are the carried tensors, the written ones and the collected ones. The first two are its state."""

    def __init__(
        self,
        recorder: Recorder,
        body: Subgraph,
        trips: Any,
        operands: Sequence[Any],
        carried_count: int,
        written: Sequence[int],
        kind: _Kind,
    ) -> None:
        self._recorder, self._tape, self._operands = recorder, recorder.tape, operands
        self._flag, self._is_reversed = kind.flag, kind.is_reversed
        self._places = [*range(carried_count), *written]  # of the state, among the operands
        with recorder.own_code():
            self._first = [recorder.value_of(operands[at]) for at in self._places]
            self._origin = TapePart(len(self._tape.values))
            self._counter = self._tape.input(recorder.shapes.counter(trips))
        trip = functools.partial(body, self._counter.example)
        run = self._run = Run(recorder, trip, operands, self._places, kind.promotes)
        self._results = [*run.results[:carried_count], *(run.given[at] for at in written), *run.results[carried_count:]]
        self._values = [*map(recorder.value_of, self._results)]
        self._written = written
        self._varying = dependents([self._counter, *run.inputs, *run.stretch.effects], run.stretch.values)
        self._trips = self.made = trips
        self.is_full = True  # it makes all the trips that its stacks have rows for

    def results(self) -> list[torch.Tensor]:
        recorder, places = self._recorder, self._places
        live = [at for at, result in enumerate(self._results) if ways.needs_gradient(result)]
        if any(at not in live and place in self._run.edges for at, place in enumerate(places)):
            raise Unrecordable("a tensor that a loop carries loses its history")
        if any(at in live and place not in self._run.edges for at, place in enumerate(places)):
            raise Unrecordable("a tensor that a loop carries gains a history")
        self._whole = self._record_backward(live) if live else None
        with recorder.own_code():
            tensors = [ways.as_tensor(recorder, value) for value in self._add_forward()]
        if self._whole is None:
            return tensors
        read = [at for at in range(len(self._operands)) if self._run.reads(at, self._whole.stretch)]
        if not set(read).isdisjoint(self._written):
            raise Unrecordable("the backward of a loop reads a tensor that a later trip overwrites")
        sources = [self._operands[at] for at in self._run.edges]
        return ways.attach(recorder, tensors, live, sources, [self._operands[at] for at in read], self._backward)

    # The forward

    def _states(self) -> States:
        states = States(self._tape, self._counter, self._trips)
        for state in zip(self._first, self._run.inputs, self._values, strict=False):
            states.add(*state)
        return states

    def _add_forward(self) -> list[TapeValue]:
        collected, whole = self._values[len(self._places) :], self._whole
        saved = ways.saved_for(self._recorder, self._origin, self._varying, whole.stretch, whole.roots) if whole else []
        must_count = self._flag is not None and bool(collected or self._whole)
        if must_count and (self._trips is None or self._would_waste_memory([*collected, *saved])):
            self._count_first()
        states = self._states()
        positions = [*range(len(self._places)), *map(states.stack, collected)]
        kept = {value: states.stack(value, is_contiguous=False) for value in saved}
        if must_count and self._flag is not None:
            self.made, self.is_full = self._add_counting(states), False
        else:
            self._add(states, self._run.stretch.effects, self._trips, self._flag)
        self._stacks = {value: states.last[position] for value, position in kept.items()}
        return [states.last[position] for position in positions]

    def _would_waste_memory(self, rows: Sequence[TapeValue]) -> bool:
        """Whether stacks for as many trips as it may make are too large to have in reserve."""
        size = sum(layouts.estimate_bytes((self._trips, *row.example.shape), row.example.dtype) for row in rows)
        return size > _MOST_RESERVED_BYTES and not ways.draws_or_calls_out(self._run.stretch.effects)

    def _count_first(self) -> None:
        """The loop runs once just to tell how many rows its stacks need."""
        if ways.draws_or_calls_out(self._run.stretch.effects):
            raise Unrecordable("a loop of unknown length draws random numbers and keeps something of each trip")
        self._trips = self.made = self._add_counting(self._states())
        self._recorder.shapes.solver.counters.trips[self._counter.example.node.expr] = self._trips.node.expr
        self._flag = None

    def _add_counting(self, states: States) -> Any:
        """Add the loop, and give the number of trips that it made."""
        tape = self._tape
        count = tape.input(self._scalar(torch.int64))
        zero = tape.full(tape.shapes.fresh_like(count.example), 0)
        position = states.add(zero, count, tape.call(aten.add.Tensor, count, 1))
        self._add(states, self._run.stretch.effects, self._trips, self._flag)
        made = tape.call(aten._local_scalar_dense.default, states.last[position]).example
        torch._check(made >= 0)
        if self._trips is not None:
            torch._check(made <= self._trips)
        return made

    def _add(
        self,
        states: States,
        effects: Sequence[TapeValue],
        trips: Any,
        flag: int | None,
        substitutes: dict[TapeValue, TapeValue] | None = None,
    ) -> None:
        """Only a backward loop has `substitutes`."""
        inputs = [self._counter, *states.inputs]
        own = () if substitutes is None else self._varying
        way = ways.cut_way(self._tape, self._origin, inputs, states.outputs, effects, own, substitutes)
        region = RecordedRegion([way], flag, is_reversed=self._is_reversed != (substitutes is not None))
        states.last = ways.add_region(self._tape, region, trips, states.first, states.inputs)

    # The backward

    def _record_backward(self, live: Iterable[int], masked: Mapping[Any, Collection[int]] | None = None) -> _Backward:
        """Each of autograd's nodes in `masked` gives zeros on the trips where none of some results has a gradient."""
        recorder, masked = self._recorder, masked or {}
        with ways.apart(recorder) as stretch, contextlib.ExitStack() as hooks:
            with recorder.own_code():
                tangents = {at: recorder.input(self._tangent_like(at)) for at in live}
                inputs = {at: recorder.value_of(tangent) for at, tangent in tangents.items()}
                flags = {at: recorder.input(self._scalar(torch.bool)) for at in tangents if masked}
            for node, results in masked.items():
                hooks.enter_context(node.register_hook(functools.partial(absence.mask, [flags[at] for at in results])))
            gradients = self._run.backward((self._results[at], tangent) for at, tangent in tangents.items())
        return _Backward(stretch, inputs, gradients, {at: recorder.value_of(flag) for at, flag in flags.items()})

    def _scalar(self, dtype: torch.dtype) -> torch.Tensor:
        return self._recorder.shapes.empty_strided((), (), dtype, torch.device("cpu"))

    def _tangent_like(self, at: int) -> torch.Tensor:
        shapes, result = self._recorder.shapes, self._results[at]
        if at < len(self._places):
            return shapes.fresh_like(self._run.inputs[at].example)
        return layouts.dense(shapes, result, range(result.dim()))

    def _presence(self, whole: _Backward, given: Collection[int]) -> absence.Presence:
        feeds = {}
        for result, tangent in whole.tangents.items():
            values = dependents([tangent], whole.stretch.values)
            feeds[result] = {at for at, place in enumerate(self._places) if whole.gradients.get(place) in values}
            feeds[result] |= {result} if result >= len(self._places) else set()  # every row of a stack has one
        return absence.Presence(feeds, given)

    def _backward(self, given: dict[int, torch.Tensor]) -> list[TapeValue | None]:
        recorder, whole = self._recorder, self._whole
        assert whole is not None
        incoming, presence = {at: recorder.value_of(x) for at, x in given.items()}, self._presence(whole, given)
        masked = presence.endangered({at: self._run.nodes_behind([self._results[at]]) for at in presence.ever})
        is_whole = presence.ever == list(whole.tangents) and not masked
        trip = whole if is_whole else self._record_backward(presence.ever, masked)
        with recorder.own_code():
            gradients = self._add_backward(trip, incoming, presence)
            reached = presence.after(self.made)
        missed = {place for at, place in enumerate(self._places) if at not in reached}
        return [None if at in missed else gradients.get(at) for at in self._run.edges]

    def _add_backward(
        self, trip: _Backward, incoming: dict[int, TapeValue], presence: absence.Presence
    ) -> dict[int, TapeValue]:
        states = States(self._tape, self._counter, self._trips)
        with ways.apart(self._recorder) as stretch:
            substitutes = {value: states.row(stack, value) for value, stack in self._stacks.items()}
            rows = {at: tangent for at, tangent in trip.tangents.items() if at >= len(self._places)}
            substitutes |= {tangent: states.row(incoming[at], tangent) for at, tangent in rows.items()}
            carried = {
                self._places[at]: self._carry_gradient(
                    states, tangent, incoming.get(at), trip.gradients.get(self._places[at])
                )
                for at, tangent in trip.tangents.items()
                if at not in rows
            }
            presence.carry(states, trip.flags)
            seeds = {*self._varying, *trip.tangents.values(), *trip.flags.values()}
            varying = dependents(seeds, trip.stretch.values)
            sums = Sums(states, varying, self._stacks if self.is_full else None)
            totals = {at: sums.total(value) for at, value in trip.gradients.items() if at not in self._places}
        self._add(states, [*trip.stretch.effects, *stretch.effects], self.made, None, substitutes)
        # A state that the body never reads has a gradient too, if the loop makes no trip.
        lasts = {at: states.last[position] for at, position in carried.items()}
        return lasts | {at: total() for at, total in totals.items()}

    def _carry_gradient(
        self, states: States, state: TapeValue, first: TapeValue | None, passed_on: TapeValue | None
    ) -> int:
        tape = self._tape
        zeros = tape.full(tape.shapes.fresh_like(state.example), 0)
        return states.add(first or zeros, state, with_rows_added_in_place(tape, passed_on) if passed_on else zeros)
