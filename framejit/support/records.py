"""What the compiler writes down about its work. Records hold text and numbers, never user objects."""

from __future__ import annotations

import contextlib
import linecache
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from framejit.support import interrupts
from framejit.support.log import log


class Location(NamedTuple):
    filename: str
    lineno: int
    function: str

    @property
    def text(self) -> str:
        return linecache.getline(self.filename, self.lineno).strip()

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno} in {self.function}"


@dataclass(frozen=True)
class Break:
    """One cause of leaving the graph, at one line of the user's code."""

    kind: str
    reason: str
    fix: str
    filename: str
    lineno: int
    function: str
    stack: tuple[Location, ...] = field(default=(), compare=False)  # outermost call first

    def __str__(self) -> str:
        where = Location(self.filename, self.lineno, self.function)
        source = f"\n    {where.text}" if where.text else ""
        return f"{where}: graph break [{self.kind}]{source}\n  why: {self.reason}\n  fix: {self.fix}"


@dataclass(frozen=True)
class Recompile:
    location: Location
    reason: str  # the guard that failed, in the user's names


class KernelRecord(NamedTuple):
    name: str
    operators: tuple[str, ...]
    source: str


def lines_in_label(label: str) -> tuple[str, list[int]]:
    """The operators and the numbers of their lines, from labels that are joined by spaces."""
    names, numbers = zip(*(word.partition("@")[::2] for word in label.split()), strict=True)
    return " ".join(dict.fromkeys(names)), [int(number) for number in dict.fromkeys(numbers) if number]


@dataclass
class Counters:
    """Totals of one jitted callable, or of the process."""

    graphs: int = 0
    breaks: int = 0
    recompiles: int = 0
    cache_hits: int = 0
    compile_seconds: float = 0.0
    kernels: int = 0
    fallbacks: int = 0


process_counters = Counters()


@dataclass
class Record:
    """The history of one jitted callable."""

    name: str
    counters: Counters = field(default_factory=Counters)
    graphs: list[GraphRecord] = field(default_factory=list)
    breaks: Counter[Break] = field(default_factory=Counter)  # how many compiled segments end in each
    recompiles: list[Recompile] = field(default_factory=list)
    internal_errors: list[str] = field(default_factory=list)
    seconds_by_phase: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    current_phase: str = "starting"
    labelled_lines: list[Location] | None = None  # for a profile: the lines that `line_label` has numbered

    def line_label(self, location: Location | None) -> str:
        """What a profile adds to an operator's name, as in `mm@3`, so that the profiler's events name its line."""
        if self.labelled_lines is None or location is None:
            return ""
        if location not in self.labelled_lines:
            self.labelled_lines.append(location)
        return f"@{self.labelled_lines.index(location)}"

    def count(self, counter: str, amount: float = 1) -> None:
        for counters in (self.counters, process_counters):
            setattr(counters, counter, getattr(counters, counter) + amount)

    def add_graph(self, graph: GraphRecord) -> None:
        self.graphs.append(graph)
        self.count("graphs")
        log("graphs", lambda: f"{graph.location}\n{graph.code.strip()}")

    def add_break(self, cause: Break) -> None:
        self.breaks[cause] += 1
        self.count("breaks")
        log("breaks", lambda: cause)

    def add_recompile(self, recompile: Recompile) -> None:
        self.recompiles.append(recompile)
        self.count("recompiles")
        log("recompiles", lambda: f"{recompile.location}: {recompile.reason}")

    def clear(self) -> None:
        vars(self).update(vars(Record(self.name)))

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time one phase of compiling. Phases do not nest."""
        interrupts.safe_point()
        start, self.current_phase = time.perf_counter(), name
        try:
            yield
        finally:
            seconds = time.perf_counter() - start
            self.seconds_by_phase[name] += seconds
            self.count("compile_seconds", seconds)


@dataclass
class GraphRecord:
    """One captured graph. A backend finds it in `graph_module.meta["record"]`, and adds what it generates."""

    owner: Record = field(repr=False, compare=False)
    location: Location
    code: str = ""
    operators: Counter[Location] = field(default_factory=Counter)  # tensor operators by source line
    regions: list[tuple[str, Location]] = field(default_factory=list)  # each "loop" and "branch" that is inside it
    unrolled: dict[Location, str] = field(default_factory=dict)  # why each of the other long loops so far is not
    guards: Callable[[], list[str]] = list  # there can be thousands, so they are put into words on demand
    kernels: list[KernelRecord] = field(default_factory=list)
    fallbacks: Counter[str] = field(default_factory=Counter)

    def add_kernel(self, kernel: KernelRecord) -> None:
        interrupts.safe_point()
        self.kernels.append(kernel)
        self.owner.count("kernels")
        log("kernels", lambda: f"{kernel.name}\n{kernel.source}")

    def add_fallback(self, operator: str) -> None:
        self.fallbacks[operator] += 1
        self.owner.count("fallbacks")
