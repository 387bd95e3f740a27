"""The symbols that the examples of one trace share, and the forms that their sizes take."""

from __future__ import annotations

import abc
import functools
from collections.abc import Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any

import torch
from torch._ops import OpOverload

from framejit.shapes.contract import Symbolic, SymbolSource
from framejit.shapes.examples import Extent, Metadata, make_example, require_strided
from framejit.shapes.torch_messages import refusing

if TYPE_CHECKING:
    from framejit.shapes.solver import Solver


class SymbolScope(abc.ABC):
    """sympy is imported only once it needs a symbol.

    `shape_env` is for graphs whose symbols another tracer has made; that tracer then collects the guards.
    """

    def __init__(self, shape_env: Any = None) -> None:
        self.symbols: dict[str, SymbolSource] = {}
        self.results: dict[Any, Any] = {}  # of calls with symbolic sizes, by signature
        self.absent: set[Any] = set()  # the storages of zeros that stand for no derivative: see `absent.py`
        self._shape_env = shape_env

    @abc.abstractmethod
    def run_operator(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...

    @functools.cached_property
    def solver(self) -> Solver:
        from framejit.shapes.solver import Solver

        return Solver(self.symbols, self._shape_env)

    @property
    def has_solver(self) -> bool:
        return "solver" in self.__dict__

    @property
    def owns_symbols(self) -> bool:
        return self._shape_env is None

    def fresh_like(self, tensor: torch.Tensor) -> torch.Tensor:
        """A new leaf with the sizes, strides, dtype and device of any tensor, on its own storage."""
        return make_example(self, self.metadata(tensor))

    def unknown(self, kind: type) -> Symbolic:
        """A new int, float or bool that depends on data."""
        return self.solver.unknown(kind)

    def decide(self, value: Symbolic) -> int | float | bool:
        """This call's value, which a guard then requires."""
        with refusing():
            return self.solver.intern(value.node).evaluate()

    def counter(self, trips: Any) -> torch.SymInt:
        """A new int in `range(trips)`, or with None any that is not negative."""
        return self.solver.counter(trips)

    def unknowns(self) -> set[Any]:
        """The symbols that depend on data."""
        return self.solver.environment.unknowns() if self.has_solver else set()

    def assumptions(self) -> list[Any]:
        return self.solver.checks() if self.has_solver else []

    def is_known_outside(self, tensor: torch.Tensor, older: Set[Any]) -> bool:
        """Whether its sizes depend on no data but through the `older` symbols."""
        sizes: Any = tensor.shape
        symbols = {symbol for size in sizes if isinstance(size, torch.SymInt) for symbol in size.node.expr.free_symbols}
        return not symbols or symbols.isdisjoint(self.unknowns() - older)

    def unknown_count(self) -> int:
        return self.solver.environment.unknown_count() if self.has_solver else 0

    def check_count(self) -> int:
        return self.solver.environment.assumption_count() if self.has_solver else 0

    def metadata(self, tensor: torch.Tensor) -> Metadata:
        require_strided(tensor)
        sizes, strides = self.extents(tensor.shape), self.extents(tensor.stride())
        return Metadata(tensor.dtype, tensor.device, sizes, strides, tensor.is_conj(), tensor.is_neg())

    def extent(self, size: int | torch.SymInt) -> Extent:
        return size if isinstance(size, int) else self.solver.extent(size.node)

    def extents(self, sizes: Sequence[Any]) -> tuple[Extent, ...]:
        return tuple([size if type(size) is int else self.extent(size) for size in sizes])
