"""Where the front end and the back end meet. docs/backends.md describes the graphs that pass here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.fx import GraphModule

CompiledGraph = Callable[..., Sequence[Any]]
CompileFn = Callable[["GraphModule", list[Any]], CompiledGraph]


class CannotUndo(Exception):
    """A transactional backend cannot keep its promise for this graph. The front end traces again, asking less."""


@dataclass(frozen=True)
class Backend:
    name: str
    compile_fn: CompileFn
    # It accepts symbolic sizes, numbers as inputs, and sizes that depend on data.
    symbolic_sizes: bool = False
    # When an operator fails on its data, it raises with every input as it was before the call.
    transactional: bool = False
