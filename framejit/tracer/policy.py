"""What a trace is told by its caller, and what one trace remembers for the next."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from framejit.guards.sources import Source
from framejit.tracer.decoder import Listing


@dataclass(frozen=True)
class Policy:
    """Shared by all the segments of one jitted callable."""

    fullgraph: bool
    dynamic: bool | None
    symbolic_sizes: bool
    transactional: bool
    long_loops: set[tuple[Listing, int]] = field(default_factory=set)  # loop heads not to unroll again
    eager_frames: set[Listing] = field(default_factory=set)  # code that is told `is_compiling()` is False


class History:
    """The sizes and numbers that traces from one position have seen. What has changed becomes symbolic."""

    def __init__(self) -> None:
        self._seen: defaultdict[tuple[int, Hashable], set[str]] = defaultdict(set)

    def variety(self, source: Source, part: Hashable, value: float) -> int:
        """Note `value`, and say how many different ones there have been."""
        seen = self._seen[hash(source), part]  # the hash, since a source may hold a user's object
        seen.add(repr(value))
        return len(seen)
