"""What was compiled of one callable, what was not, and why. It is plain data."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from framejit.frames import trampoline
from framejit.support.records import Break, Counters, GraphRecord, KernelRecord, Location, Recompile, Record
from framejit.torch_internals.modules import CALL_FRAMES


@dataclass(frozen=True)
class CountedBreak(Break):
    """A graph break, with its source line and the number of compiled segments that end in it."""

    source: str = ""
    count: int = 1


@dataclass(frozen=True)
class Graph:
    location: Location
    code: str
    operators: dict[Location, int]  # by source line
    guards: list[str]
    kernels: list[KernelRecord]
    fallbacks: dict[str, int]
    regions: list[tuple[str, Location]]  # each "loop" and "branch" that runs inside it
    unrolled: dict[Location, str]  # why other long loops do not


@dataclass(frozen=True, repr=False)
class Findings:
    name: str
    graphs: list[Graph]
    breaks: list[CountedBreak]
    recompiles: list[Recompile]
    internal_errors: list[str]
    seconds_by_phase: dict[str, float]
    cache_hits: int
    # In `explain`'s call, those that ran. Otherwise those in the graphs, and None: nothing was watching.
    compiled_operators: int
    eager_operators: int | None
    # Only from `explain`: each ATen operator's share of the time in operators and kernels, and what follows from that.
    aten_shares: dict[str, float] = dataclasses.field(default_factory=dict)
    expects_gain: bool | None = None
    loses_to_breaks: bool = False

    @classmethod
    def of(cls, record: Record, counters: Counters, compiled: int | None = None, eager: int | None = None) -> Self:
        in_graphs = sum(graph.operators.total() for graph in record.graphs)
        return cls(
            name=record.name,
            graphs=[_graph(graph) for graph in list(record.graphs)],
            breaks=[_cause(cause, count) for cause, count in list(record.breaks.items())],
            recompiles=list(record.recompiles),
            internal_errors=list(record.internal_errors),
            seconds_by_phase=dict(record.seconds_by_phase),
            cache_hits=counters.cache_hits,
            compiled_operators=in_graphs if compiled is None else compiled,
            eager_operators=eager,
        )

    @property
    def guards(self) -> list[str]:
        return [guard for graph in self.graphs for guard in graph.guards]

    @property
    def kernels(self) -> list[KernelRecord]:
        return [kernel for graph in self.graphs for kernel in graph.kernels]

    @property
    def fallbacks(self) -> Counter[str]:
        """The operators in graphs that are left to ATen."""
        return sum((Counter(graph.fallbacks) for graph in self.graphs), Counter())

    @property
    def compiled_share(self) -> float | None:
        """The share of tensor operators that ran in graphs, if it is known and there were any."""
        if self.eager_operators is None or not (total := self.compiled_operators + self.eager_operators):
            return None
        return self.compiled_operators / total

    @property
    def eager_lines(self) -> list[Location]:
        """Where CPython takes over."""
        return list(dict.fromkeys(Location(cause.filename, cause.lineno, cause.function) for cause in self.breaks))


def _graph(record: GraphRecord) -> Graph:
    copies = dict(record.operators), record.guards(), list(record.kernels), dict(record.fallbacks)
    return Graph(record.location, record.code.strip(), *copies, list(record.regions), dict(record.unrolled))


def _users_frames(stack: Sequence[Location]) -> tuple[Location, ...]:
    outside = (at for at in stack if at.filename != trampoline.__file__)
    return tuple(at for at in outside if at.function.split(".")[-1] not in CALL_FRAMES)


def _cause(cause: Break, count: int) -> CountedBreak:
    source = Location(cause.filename, cause.lineno, cause.function).text
    counted = CountedBreak(**vars(cause))
    return dataclasses.replace(counted, stack=_users_frames(cause.stack), source=source, count=count)
