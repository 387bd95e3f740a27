"""Loops and branches as nodes of a functional ATen graph.

Each is called with `(control, *state, *captured)` and gives the last state, in new tensors. Its graphs take
`(*state, *captured)` and give the next state, with the same sizes and strides. A graph that leaves a state as it is
returns that input itself.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from framejit.support import interrupts
from framejit.support.backend_contract import CompiledGraph

if TYPE_CHECKING:
    from torch import fx


@dataclass(eq=False)
class Region:
    """A loop or a branch.

    A loop has one graph, which takes the number of the trip first. Its control is the number of trips, or None for no
    limit. With a `flag`, a trip starts only while the state at that position is true. A loop that `is_reversed`
    counts down to zero.
    A branch has a graph for a true control and one for a false control.
    """

    graphs: Sequence[fx.Graph]
    state_count: int
    flag: int | None = None
    is_reversed: bool = False

    def __post_init__(self) -> None:
        self.is_loop = len(self.graphs) == 1
        self.__name__ = "loop" if self.is_loop else "branch"

    def _trips(self, control: Any) -> Iterable[int]:
        if not self.is_loop:
            return ()
        return itertools.count() if control is None else range(control)[:: -1 if self.is_reversed else 1]

    def __call__(self, compiled: Sequence[CompiledGraph], control: Any, *operands: Any) -> tuple[Any, ...]:
        """Run it in Python, given a callable for each graph."""
        state, captured = operands[: self.state_count], operands[self.state_count :]
        if not self.is_loop:
            state = tuple(compiled[0 if control else 1](*state, *captured))
        for trip in self._trips(control):
            if self.flag is not None and not state[self.flag]:
                break
            interrupts.deliver()  # as in generated loops: the graph's writes to its inputs all come later
            state = tuple(compiled[0](trip, *state, *captured))
        return tuple(last.clone() if last is first else last for last, first in zip(state, operands, strict=False))


def graphs_in(graph: fx.Graph) -> Iterator[fx.Graph]:
    """The graph, and those of its regions at any depth."""
    yield graph
    for node in graph.nodes:
        if isinstance(node.target, Region):
            for inner in node.target.graphs:
                yield from graphs_in(inner)
