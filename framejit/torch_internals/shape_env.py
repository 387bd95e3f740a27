"""The adapter to torch's ShapeEnv, which reasons about symbolic sizes, and to FakeTensor, which propagates them.

Importing it imports sympy.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._guards import SLoc, Source
from torch._ops import OpOverload
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy import functions

from framejit.torch_internals.dispatch import python_dispatcher
from framejit.torch_internals.sym_nodes import SymNode
from framejit.torch_internals.without_dynamo import defer_hiding, settle_trace_log, with_settings_off

settle_trace_log()


@dataclass(frozen=True)
class _Source(Source):
    index: int

    @property
    def name(self) -> str:
        return f"symbol {self.index}"


@with_settings_off
class _QuickFakeMode(FakeTensorMode):
    def __new__(cls, *args: Any, **kwargs: Any) -> _QuickFakeMode:
        """From torch 2.16, Dynamo's settings may choose another class."""
        return object.__new__(cls)


@with_settings_off
class _QuickEnv(ShapeEnv):
    def _simplify_floor_div(self, expr: sympy.Expr) -> sympy.Expr:  # type: ignore[override]
        """ShapeEnv would guard on whether each division is exact."""
        return expr

    def _get_stack_summary(self, *args: Any, **kwargs: Any) -> tuple[SLoc, str]:
        """ShapeEnv would take a stack trace for its log, which is slow."""
        return SLoc("framejit", None), ""


def expression_class(name: str) -> Any:
    """torch's class of that name, or else sympy's."""
    return getattr(functions, name, None) or getattr(sympy, name, None)


class Environment:
    """Symbols, what is known of them, and the decisions that have been taken on them."""

    def __init__(self, env: ShapeEnv | None) -> None:
        self.env = env or _QuickEnv(allow_scalar_outputs=True, allow_dynamic_output_shape_ops=True, duck_shape=False)
        self._symbol_count = 0

    def new_symbol(self, value: int | float, is_size: bool) -> sympy.Expr:
        self._symbol_count += 1
        return self.env.create_symbol(
            value if type(value) is int else 0.5,  # sympy never sees a float's value, which may be NaN
            _Source(self._symbol_count),
            DimDynamic.DYNAMIC,
            positive=True if is_size else None,
            do_not_specialize_zero_one=not is_size,
        )

    def new_unknown(self, kind: type) -> SymNode:
        """An int, float or bool that depends on data."""
        node: SymNode = getattr(self.env, f"create_unbacked_sym{kind.__name__}")().node
        return node

    def exclude_negative(self, unknown: sympy.Symbol) -> None:
        """It is so by construction, and needs no check."""
        self.env.constrain_symbol_range(unknown, 0, 2**62)

    def unknowns(self) -> set[sympy.Symbol]:
        return {symbol for symbol in self.env.var_to_range if symbol.name.startswith(("u", "zu"))}

    def unknown_count(self) -> int:
        return self.env.counter["create_unbacked_symbol"]

    def records_guards(self) -> bool:
        return not self.env._suppress_guards_tls()

    def proves(self, condition: sympy.Basic) -> bool:
        return self.env._maybe_evaluate_static(condition) is sympy.true

    def take_as_given(self, condition: sympy.Basic) -> bool:
        """Guard on it, and draw no conclusions. False if the guards are torch.compile's, or are not being recorded."""
        if is_ours := isinstance(self.env, _QuickEnv) and self.records_guards():
            self.env.guards.append(types.SimpleNamespace(expr=condition))  # type: ignore[arg-type]
        return is_ours

    def decisions(self) -> list[sympy.Basic]:
        return [guard.expr for guard in self.env.guards]

    def ranges(self) -> list[tuple[str, str, str]]:
        return sorted((symbol.name, str(span.lower), str(span.upper)) for symbol, span in self.env.var_to_range.items())

    def assumption_count(self) -> int:
        return self.env.num_deferred_runtime_asserts

    def assumptions(self) -> list[sympy.Basic]:
        """What has been assumed of numbers that depend on data."""
        return [check.expr for checks in self.env.deferred_runtime_asserts.values() for check in checks]

    @functools.cached_property
    def _fake_mode(self) -> FakeTensorMode:
        # Its fallback would run real kernels, which draw from the program's generator.
        mode = _QuickFakeMode(shape_env=self.env, allow_fallback_kernels=False)
        defer_hiding()
        return mode

    def fake_tensor(
        self, sizes: Sequence[Any], strides: Sequence[Any], offset: Any, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        with self.env.suppress_guards():
            tensor = torch.empty_strided(sizes, strides, dtype=dtype, device="meta")
            if type(offset) is not int or offset:
                tensor.set_(tensor.untyped_storage(), offset, sizes, strides)
        return FakeTensor(self._fake_mode, tensor, device)

    def call_on_fakes(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with self._fake_mode, python_dispatcher():
            return op(*args, **kwargs)
