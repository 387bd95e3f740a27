"""On which trips a loop's results have a gradient in eager. On the others zeros stand in, and `0 * inf` is NaN."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from framejit.aten.record.values import TapeValue
from framejit.aten.regions.stacks import States
from framejit.torch_internals import autograd_state


class Presence:
    """Results are known by their positions, and trips are counted from the last."""

    def __init__(self, feeds: Mapping[int, Collection[int]], given: Collection[int]) -> None:
        """A result's gradient on one trip `feeds` those of some results on the trip before. The last has `given`."""
        self._feeds, self._trips = feeds, [frozenset(given)]
        while (earlier := frozenset(at for later in self._trips[-1] for at in feeds[later])) not in self._trips:
            self._trips.append(earlier)
        self._cycle_start = self._trips.index(earlier)
        self.ever = sorted(frozenset.union(*self._trips))

    def after(self, trips: Any) -> Collection[int]:
        """The results whose first values may have a gradient, once the backward has run so many trips."""
        start, cycle = self._cycle_start, self._trips[self._cycle_start :]
        if isinstance(trips, int):
            return self._trips[trips] if trips < start else cycle[(trips - start) % len(cycle)]
        steady = frozenset.union(*cycle)
        if len(steady) < len(self.ever) and trips.node.hint is not None and trips >= start:
            return steady
        return self.ever

    def endangered(self, behind: Mapping[int, Collection[Any]]) -> dict[Any, list[int]]:
        """The autograd nodes that multiply by data but at times get no gradient, with the results that feed each."""
        results: dict[Any, list[int]] = {}
        for at, nodes in behind.items():
            for node in nodes:
                results.setdefault(node, []).append(at)
        return {
            node: found
            for node, found in results.items()
            if any(present.isdisjoint(found) for present in self._trips) and _reads_floats(node)
        }

    def carry(self, states: States, flags: Mapping[int, TapeValue]) -> None:
        """Make each flag a state of the backward loop."""
        tape, either = states.tape, functools.partial(states.tape.call, torch.ops.aten.logical_or.default)
        for at, flag in flags.items():
            first, false = (tape.full(tape.shapes.fresh_like(flag.example), x) for x in (at in self._trips[0], False))
            states.add(first, flag, functools.reduce(either, (flags[x] for x in flags if at in self._feeds[x]), false))


def _reads_floats(node: Any) -> bool:
    saved = autograd_state.saved_tensors(node)
    return saved is None or any(tensor.is_floating_point() or tensor.is_complex() for tensor in saved)


def mask(flags: Sequence[torch.Tensor], gradients: Sequence[Any], _: Any) -> tuple[Any, ...]:
    """A node's hook, which puts zeros in the place of what it gives unless one of the flags is true."""
    is_present = functools.reduce(torch.logical_or, flags)
    return tuple(None if gradient is None else torch.where(is_present, gradient, 0) for gradient in gradients)
