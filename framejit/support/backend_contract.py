"""Where the front end and the back end meet. docs/backends.md describes the graphs that pass here.

When a compiled graph raises, the front end works out the cause from the exception and from the captured graph. For
that, a backend keeps to these rules:

- An operator that is not ATen's, such as a custom operator or a collective, is called once, through its `OpOverload`
  object, and only after the operators before it that can fail on their data. Its exception is passed on unchanged.
- Random draws keep their order among the operators that can fail.
- Short memory is a `MemoryError` or torch's own error. Allocate before the first write to an input where possible.
- A long loop calls `PyErr_CheckSignals` between trips, and passes on what that raises. The front end holds signals
  back while a graph that writes to its inputs runs, so a backend need not undo anything for them. The native
  backend, which can, lets them in between trips all the same.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from framejit.support.records import GraphRecord, Location, Record

if TYPE_CHECKING:
    from torch.fx import GraphModule

CompiledGraph = Callable[..., Sequence[Any]]
CompileFn = Callable[["GraphModule", list[Any]], CompiledGraph]


class CannotUndo(Exception):
    """A transactional backend cannot keep its promise for this graph. The front end traces again, asking less."""


class NotUndone(Exception):
    """A transactional backend's graph failed after a write to an input that it could not take back.

    It is raised from the failure itself. Any other exception tells the front end that no input has changed.
    """


class UnusualData(RuntimeError):
    """A size or number that depends on data is one that the graph was not compiled for, such as 1 under `squeeze`.

    Eager may accept it, so that is no fault. The graph still serves the calls with other data.
    """


@dataclass(frozen=True)
class Backend:
    name: str
    compile_fn: CompileFn
    # It accepts symbolic sizes, numbers as inputs, and sizes that depend on data.
    symbolic_sizes: bool = False
    # When an operator fails on its data, it raises with every input as it was before the call.
    # After any other failure it does the same, or raises NotUndone.
    transactional: bool = False
    # It takes `higher_order.loop` and `higher_order.branch`, or raises CannotUndo. It must have both promises above.
    regions: bool = False


def record_of(module: GraphModule) -> GraphRecord:
    """A graph that another tracer captured has no record yet."""
    if "record" not in module.meta:
        module.meta["record"] = GraphRecord(Record("graph"), Location("<graph>", 0, "forward"))
    return module.meta["record"]  # type: ignore[no-any-return]
