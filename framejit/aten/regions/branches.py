"""Records a branch. Its backward is a branch too, whose ways read what the forward's have saved."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

import framejit.aten.regions.ways as ways
from framejit.aten.autograd.gates import Gate
from framejit.aten.record import layouts
from framejit.aten.record.graphs import RecordedRegion
from framejit.aten.record.recorder import Recorder
from framejit.aten.record.values import TapeValue, Unrecordable
from framejit.aten.regions.ways import Run
from framejit.aten.regions.written import Written
from framejit.support.higher_order import Subgraph


def record_branch(
    recorder: Recorder,
    predicate: Any,
    if_true: Subgraph,
    if_false: Subgraph,
    operands: Sequence[Any],
    written: Sequence[int] = (),
) -> tuple[Any, ...]:
    """See `higher_order.branch`."""
    if isinstance(predicate, torch.Tensor):
        predicate = (predicate if predicate.dtype is torch.bool else predicate != 0).reshape(())
    elif not isinstance(predicate, (bool, torch.SymBool)):
        predicate = predicate != 0
    writes = Written(recorder, operands, written)

    def with_flags(way: Subgraph, *given: Any) -> list[Any]:
        results, flags = writes.run(way, given)
        return [*flags, *results]

    subgraphs = [functools.partial(with_flags, way) for way in (if_true, if_false)]
    results = _Branch(recorder, predicate, subgraphs, operands, written).results()
    first_own = len(written) + writes.flag_count
    writes.copy_back(results[: len(written)], results[len(written) : first_own])
    return tuple(results[first_own:])


class _Needs(NamedTuple):
    """What the backward of one way of a branch needs."""

    sources: set[int]  # the positions of the operands that it gives a gradient
    read: set[int]  # and of those that it reads in eager
    saved: list[TapeValue]


class _Branch:
    def __init__(
        self,
        recorder: Recorder,
        predicate: Any,
        subgraphs: Sequence[Subgraph],
        operands: Sequence[Any],
        written: Sequence[int],
    ) -> None:
        self._recorder, self._tape, self._operands = recorder, recorder.tape, operands
        self._written, self._is_nested = written, bool(recorder.memory.frozen_before)
        self._control = recorder.value_of(predicate)
        self._first = [recorder.value_of(operands[at]) for at in written]
        self._runs = [Run(recorder, subgraph, operands, written) for subgraph in subgraphs]
        self._results = [[*(run.given[at] for at in written), *run.results] for run in self._runs]

    def results(self) -> list[torch.Tensor]:
        recorder, operands = self._recorder, self._operands
        live = [at for at, pair in enumerate(zip(*self._results, strict=True)) if any(map(ways.needs_gradient, pair))]
        needs = [*map(self._needs, self._runs, self._results)] if live else []
        with recorder.own_code():
            last = self._add_forward([value for each in needs for value in each.saved])
            tensors = [ways.as_tensor(recorder, value) for value in last]
        if not live:
            return tensors
        first, second = needs
        self._sources = sorted(first.sources | second.sources)
        by_way = Gate(self._control, True), Gate(self._control, False)
        self._gates = {at: by_way[at in second.sources] for at in first.sources ^ second.sources}
        if self._gates and self._is_nested:
            raise Unrecordable("a tensor gets a gradient from only one way of a branch inside a loop or a branch")
        gates = {self._sources.index(at): gate for at, gate in self._gates.items()}
        sources, read = ([operands[at] for at in x] for x in (self._sources, sorted(first.read | second.read)))
        return ways.attach(recorder, tensors, live, sources, read, self._backward, gates)

    def _add_forward(self, saved: Sequence[TapeValue]) -> list[TapeValue]:
        """Each saved value is one more state, which the other way leaves as it is."""
        tape, count = self._tape, len(self._results[0])
        examples = [*map(self._common_example, *self._results)][len(self._first) :]
        examples += [tape.shapes.fresh_like(value.example) for value in saved]
        cut = []
        for run, results in zip(self._runs, self._results, strict=True):
            inputs, own = [*run.inputs, *(ways.new_state(tape, x) for x in examples)], set(run.stretch.values)
            kept = [value if value in own else state for value, state in zip(saved, inputs[count:], strict=True)]
            pairs = zip([*map(self._recorder.value_of, results), *kept], inputs, strict=True)
            outputs = [ways.as_state(tape, *pair) for pair in pairs]
            cut.append(ways.cut_way(tape, run.stretch, inputs, outputs, run.stretch.effects, own))
        first = [*self._first, *map(tape.empty, examples)]
        last = ways.add_region(tape, RecordedRegion(cut), self._control, first, inputs)
        self._saved = dict(zip(saved, last[count:], strict=True))
        return last[:count]

    def _common_example(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        examples = [layouts.dense_like(self._tape.shapes, tensor) for tensor in (first, second)]
        if not (self._can_be_state(first) and layouts.is_dense(second) and layouts.same_layout(*examples)):
            raise Unrecordable("the sizes or strides of a result of control flow depend on data")
        return examples[0]

    def _can_be_state(self, example: Any) -> bool:
        start, numbers = self._runs[0].stretch.start, self._tape.numbers
        is_known = isinstance(example, torch.Tensor) and all(numbers.is_older(size, start) for size in example.shape)
        return is_known and layouts.is_dense(example)

    def _needs(self, run: Run, results: Sequence[torch.Tensor]) -> _Needs:
        """This records the backward of one way, and throws the values away."""
        recorder = self._recorder
        with ways.apart(recorder) as stretch:
            found = run.backward((x, recorder.input(layouts.dense_like(self._tape.shapes, x))) for x in results)
        read = {at for at in range(len(self._operands)) if run.reads(at, stretch)}
        if not read.isdisjoint(self._written):
            raise Unrecordable("the backward of a branch reads a tensor that it overwrites")
        if self._is_nested and not ways.draws_or_calls_out(run.stretch.effects):
            return _Needs(set(found), read, [])  # a loop would keep what both ways save, for every trip
        with recorder.own_code():
            own = set(run.stretch.values).difference(run.inputs)
            saved = ways.saved_for(recorder, run.stretch, own, stretch, [*found.values(), *stretch.effects])
            saved = [x for x in saved if self._can_be_state(x.example) and not layouts.is_lazy(x.example)]
        return _Needs(set(found), read, saved)

    def _backward(self, given: dict[int, torch.Tensor]) -> list[TapeValue | None]:
        recorder, tape = self._recorder, self._tape
        stretches, gradients = [], []
        for run, results in zip(self._runs, self._results, strict=True):
            with ways.apart(recorder) as stretch:
                gradients.append(run.backward((results[at], gradient) for at, gradient in given.items()))
            stretches.append(stretch)
        with recorder.own_code():
            reached = [at for at in self._sources if any(at in found for found in gradients)]
            if any(at not in self._gates for at in gradients[0].keys() ^ gradients[1].keys()):
                raise Unrecordable("a tensor gets a gradient from only one way of a branch")
            cut, inputs = [], []
            for run, stretch, found in zip(self._runs, stretches, gradients, strict=True):
                inputs = [ways.new_state(tape, self._operands[at]) for at in reached]
                outputs = [
                    ways.as_state(tape, found.get(at) or tape.full(tape.shapes.fresh_like(state.example), 0), state)
                    for at, state in zip(reached, inputs, strict=True)
                ]
                own, firsts = [*run.stretch.values, *stretch.values], dict(zip(run.inputs, self._first, strict=True))
                cut.append(ways.cut_way(tape, run.stretch, inputs, outputs, stretch.effects, own, firsts | self._saved))
                again = [x for x in cut[-1].values if x.position < stretch.start and x not in self._saved]
                if ways.draws_or_calls_out(again):
                    raise Unrecordable("the backward of a branch needs its random numbers")
            first = [tape.empty(tape.shapes.fresh_like(value.example)) for value in inputs]
            last = ways.add_region(tape, RecordedRegion(cut), self._control, first, inputs)
        return [dict(zip(reached, last, strict=True)).get(at) for at in self._sources]
