"""What one trace knows of its regions, and what it must check before it relies on them.

A region gives its results in new tensors. In eager, a result may be a tensor from before the region, such as `x` after
`if c: x = f(x)`. Nobody can tell as long as neither is written to, and at most one of them is seen outside the graph.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

import torch

from framejit.shapes import storage_key
from framejit.support.records import Location
from framejit.tracer import breaks
from framejit.tracer.decoder import Listing
from framejit.tracer.frame import Frame, FramePosition
from framejit.tracer.policy import Policy
from framejit.variables import Value

Site = tuple[Listing, int]  # of a branch's instruction or a loop's head
# The offsets at which a frame may be, each with the condition for that. Exactly one holds.
Ways = dict[int, Value]


class Unfit(Exception):
    """This loop or branch cannot be a region, for the reason given."""


class _Twin(NamedTuple):
    site: Site
    storage: Hashable
    writes: Sequence[torch.Tensor]  # of its scope, of which those from `since` on came after it
    since: int


class RegionLedger:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.depth = 0
        self.kept: list[tuple[str, Location]] = []  # the kind and line of each region in the graph
        self.exploring: list[tuple[Frame, Collection[int]]] = []  # each frame that runs until one of some offsets
        self.pending: Ways | None = None  # the frame has stopped at several of those
        self.stand_ins: dict[Hashable, Site] = {}  # the storages of carried tensors, inside their loops
        self.may_lack_history: list[Site] = []  # branches whose result needs gradients after one way alone
        self._sources: dict[Hashable, set[Hashable]] = {}
        self._twins: list[_Twin] = []

    @property
    def is_in_use(self) -> bool:
        return bool(self.kept or self.depth)

    def refused_loops(self) -> dict[Location, str]:
        places = {FramePosition(*site, ()): reason for site, reason in self._policy.refused_regions.items()}
        return {place.location: reason for place, reason in places.items() if place.instruction.op.endswith("_ITER")}

    def refuse(self, site: Site, reason: str) -> breaks.Retrace:
        """From now on the site is traced as it is without regions."""
        self._policy.refused_regions[site] = reason
        return breaks.Retrace()

    def require_certain_history(self) -> None:
        """The trace is about to rely on whether a tensor that it has computed needs gradients."""
        if self.may_lack_history:
            raise self.refuse(self.may_lack_history[0], "whether its result needs gradients matters afterwards")

    def storages(self, example: torch.Tensor) -> set[Hashable]:
        """The storages that the tensor may show in eager."""
        return self._closure(storage_key(example))

    def _closure(self, storage: Hashable) -> set[Hashable]:
        return {storage, *self._sources.get(storage, ())}

    def add_twin(self, site: Site, example: torch.Tensor, sources: set[Hashable], writes: list[torch.Tensor]) -> None:
        if sources:
            self._sources[storage_key(example)] = sources
            self._twins.append(_Twin(site, storage_key(example), writes, len(writes)))

    def is_twin(self, example: torch.Tensor) -> bool:
        return storage_key(example) in self._sources

    def require_distinct(self, first: torch.Tensor, second: torch.Tensor) -> None:
        """The trace is about to take two tensors for different objects."""
        keys = storage_key(first), storage_key(second)
        sites = [self.stand_ins[key] for key in keys if key in self.stand_ins]
        if self.storages(first) & self.storages(second):
            sites += [twin.site for twin in self._twins if twin.storage in keys]
        if sites:
            raise self.refuse(sites[0], "`is` compares a tensor that it may or may not have replaced")

    def check_twins(self, visible: Iterable[Hashable]) -> None:
        seen = set(visible)
        for twin in self._twins:
            shared = self._closure(twin.storage)
            if any(shared & self.storages(tensor) for tensor in twin.writes[twin.since :]):
                raise self.refuse(twin.site, "a tensor that it may or may not have replaced is written to afterwards")
            if twin.storage in seen and any(shared & self._closure(other) for other in seen - {twin.storage}):
                raise self.refuse(twin.site, "its result may be the very tensor that it started from")
