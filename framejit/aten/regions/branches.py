"""Records a branch. Its backward is a branch too, whose ways compute again what they need of the forward's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import framejit.aten.regions.ways as ways
from framejit.aten.record import layouts
from framejit.aten.record.graphs import RecordedRegion
from framejit.aten.record.recorder import Recorder
from framejit.aten.record.values import TapeValue, Unrecordable
from framejit.aten.regions.ways import Run
from framejit.support.higher_order import Subgraph


def record_cond(
    recorder: Recorder, predicate: Any, if_true: Subgraph, if_false: Subgraph, operands: Sequence[Any]
) -> tuple[Any, ...]:
    return record_branch(recorder, predicate, if_true, if_false, operands, ())


def record_branch(
    recorder: Recorder,
    predicate: Any,
    if_true: Subgraph,
    if_false: Subgraph,
    operands: Sequence[Any],
    written: Sequence[int],
) -> tuple[Any, ...]:
    """See `higher_order.branch`. A tensor that it writes to is one more result, which is copied back at the end."""
    if isinstance(predicate, torch.Tensor):
        predicate = (predicate if predicate.dtype is torch.bool else predicate != 0).reshape(())
    elif not isinstance(predicate, (bool, torch.SymBool)):
        predicate = predicate != 0
    results = _Branch(recorder, predicate, (if_true, if_false), operands, written).results()
    for at, last in zip(written, results, strict=False):
        operands[at].copy_(last)
    return tuple(results[len(written) :])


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
        self._written = written
        self._control = recorder.value_of(predicate)
        self._first = [recorder.value_of(operands[at]) for at in written]
        self._runs = [Run(recorder, subgraph, operands, written) for subgraph in subgraphs]
        self._results = [[*(run.given[at] for at in written), *run.results] for run in self._runs]

    def results(self) -> list[torch.Tensor]:
        recorder, tape = self._recorder, self._tape
        with recorder.own_code():
            examples = [*map(self._common_example, *self._results)][len(self._first) :]
            cut = []
            for run, results in zip(self._runs, self._results, strict=True):
                inputs = [*run.inputs, *(ways.new_state(tape, example) for example in examples)]
                pairs = zip(map(recorder.value_of, results), inputs, strict=True)
                outputs = [ways.as_state(tape, *pair) for pair in pairs]
                cut.append(ways.cut_way(tape, run.stretch, inputs, outputs, run.stretch.effects, run.stretch.values))
            first = [*self._first, *map(tape.empty, examples)]
            last = ways.add_region(tape, RecordedRegion(cut), self._control, first, inputs)
            tensors = [ways.as_tensor(recorder, value) for value in last]
        live = [at for at, pair in enumerate(zip(*self._results, strict=True)) if any(map(ways.needs_gradient, pair))]
        if not live:
            return tensors
        sources = [self._operands[at] for at in self._runs[0].edges]
        read = {at for pair in zip(self._runs, self._results, strict=True) for at in self._read_by_backward(*pair)}
        return ways.attach(
            recorder, tensors, live, sources, [self._operands[at] for at in sorted(read)], self._backward
        )

    def _common_example(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        examples = [layouts.dense_like(self._tape.shapes, tensor) for tensor in (first, second)]
        is_known = all(self._tape.numbers.is_older(size, self._runs[0].stretch.start) for size in first.shape)
        if not (is_known and layouts.same_layout(*examples) and all(map(layouts.is_dense, (first, second)))):
            raise Unrecordable("the sizes or strides of a result of control flow depend on data")
        return examples[0]

    def _read_by_backward(self, run: Run, results: Sequence[torch.Tensor]) -> list[int]:
        """The operands that eager's backward of one way reads. This records it, and throws the values away."""
        with ways.apart(self._recorder) as stretch:
            run.backward((x, self._recorder.input(layouts.dense_like(self._tape.shapes, x))) for x in results)
        read = [at for at in range(len(self._operands)) if run.reads(at, stretch)]
        if not set(read).isdisjoint(self._written):
            raise Unrecordable("the backward of a branch reads a tensor that it overwrites")
        return read

    def _backward(self, given: dict[int, torch.Tensor]) -> list[TapeValue | None]:
        recorder, tape = self._recorder, self._tape
        stretches, gradients = [], []
        for run, results in zip(self._runs, self._results, strict=True):
            with ways.apart(recorder) as stretch:
                gradients.append(run.backward((results[at], gradient) for at, gradient in given.items()))
            stretches.append(stretch)
        with recorder.own_code():
            if gradients[0].keys() != gradients[1].keys():
                raise Unrecordable("a tensor gets a gradient from only one way of a branch")
            cut, inputs = [], []
            for run, stretch, found in zip(self._runs, stretches, gradients, strict=True):
                inputs = [ways.new_state(tape, self._operands[at]) for at in found]
                outputs = [ways.as_state(tape, *pair) for pair in zip(found.values(), inputs, strict=True)]
                own, firsts = [*run.stretch.values, *stretch.values], dict(zip(run.inputs, self._first, strict=True))
                cut.append(ways.cut_way(tape, run.stretch, inputs, outputs, stretch.effects, own, firsts))
                if ways.draws_or_calls_out(value for value in cut[-1].values if value.position < stretch.start):
                    raise Unrecordable("the backward of a branch needs its random numbers")
            first = [tape.empty(tape.shapes.fresh_like(value.example)) for value in inputs]
            last = ways.add_region(tape, RecordedRegion(cut), self._control, first, inputs)
        return [dict(zip(gradients[0], last, strict=True)).get(at) for at in self._runs[0].edges]
