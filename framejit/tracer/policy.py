"""What a trace is told by its caller, and what one trace remembers for the next."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from framejit.guards.sources import Computed, Source
from framejit.tracer.decoder import Listing


@dataclass(frozen=True)
class Policy:
    """Shared by all the segments of one jitted callable."""

    fullgraph: bool
    dynamic: bool | None
    symbolic_sizes: bool
    transactional: bool
    regions: bool = False
    is_for_helper: bool = False  # nobody has asked for this code to be compiled: see `frames/reached.py`
    refused_regions: dict[tuple[Listing, int], str] = field(default_factory=dict)  # why, for each loop or branch
    wanted_loops: set[tuple[Listing, int]] = field(default_factory=set)  # to be regions, however few their trips
    latest_items: set[tuple[Listing, int]] = field(default_factory=set)  # loops whose lists' ends are read later
    long_loops: set[tuple[Listing, int]] = field(default_factory=set)  # loop heads not to unroll again
    eager_frames: set[Listing] = field(default_factory=set)  # code that is told `is_compiling()` is False
    escaped_types: set[type] = field(default_factory=set)  # of new objects that have had to be real ones
    contended: set[tuple[str, int]] = field(default_factory=set)  # lines that update what other threads do too

    @property
    def keeps_regions(self) -> bool:
        return self.regions and self.transactional and self.symbolic_sizes


class History:
    """The sizes and numbers that traces from one position have seen. What has changed becomes symbolic."""

    def __init__(self) -> None:
        self.needs_module_frames = False  # a warning's `stacklevel` counts those of `nn.Module.__call__`
        self.leaves_draws = False  # to CPython, because Python's path depends on its random numbers
        self.signs_of_sharing: list[Callable[[], Any]] = []  # each tells that other threads make a segment unsafe
        self.awaited: list[Computed] = []  # whether each first import or cache miss that ended a segment has happened
        self._seen: defaultdict[tuple[int, Hashable], set[str]] = defaultdict(set)
        # Whether an earlier trace has read tensors, and whether an object passed in has since gained some, as a KV
        # cache does. State that is carried from call to call is about to grow, so no size is then worth fixing.
        self.has_tensors = self.carries_state = False
        self.needs_fixed_sizes = False  # a derivative's formula, or a rule of `vmap`, has refused symbolic ones
        self.unrolls_more = False  # because a derivative cannot go through a loop that is a region
        self.unlike_layers: set[int] = set()  # ids of the modules' types, whose layers only seemed to repeat
        self.repeats_inferences = True  # until layers that do repeat have given an operator unlike tensors
        self.runs_subgraphs = False  # on examples, because a derivative goes through a custom Function

    def expects_miss(self) -> bool:
        """Whether a segment has gone out of use by design, and not because calls have changed."""
        return any(test() for test in (*(source.function for source in self.awaited), *self.signs_of_sharing))

    def knows(self, source: Source, part: Hashable) -> bool:
        return (hash(source), part) in self._seen

    def variety(self, source: Hashable, part: Hashable, value: object) -> int:
        """Note `value`, and say how many different ones there have been."""
        seen = self._seen[hash(source), part]  # the hash, since a source may hold a user's object
        seen.add(repr(value))
        return len(seen)
