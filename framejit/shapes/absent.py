"""Autograd's zeros for a derivative that does not exist. An example cannot be one, so its storage is marked instead.

Unlike other zeros they cancel infinities and NaN, and arithmetic on them has layouts of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from framejit.operators import traits
from framejit.shapes.examples import Example, storage_key
from framejit.shapes.scope import SymbolScope
from framejit.torch_internals import autograd_state, transforms

aten = torch.ops.aten

ARITHMETIC = ("add", "sub", "mul", "div", "linalg_cross", "dot", "vdot")


def is_absent(shapes: SymbolScope, item: Any) -> bool:
    if type(item) is not Example:
        return item is transforms.ZERO_TANGENT
    return storage_key(item) in shapes.absent and not autograd_state.version(item)


def mark_absent(shapes: SymbolScope, example: torch.Tensor) -> None:
    shapes.absent.add(storage_key(example))
    transforms.mark_zero_tangent(example)


def terms_left(shapes: SymbolScope, op: OpOverload, args: Sequence[Any]) -> list[Any] | None:
    """What arithmetic with such zeros leaves: nothing, or the one term of a sum that exists. Otherwise None."""
    known = traits(op)
    if known.name not in ARITHMETIC or len(args) != 2 or not str(op).endswith((".Tensor", ".default")):
        return None
    first, second = (is_absent(shapes, item) for item in args)
    if not (first or (second and known.name != "div")):
        return None
    if known.name not in ("add", "sub") or (first and second):
        return []
    return [term] if isinstance(term := args[1 if first else 0], torch.Tensor) else None


def laid_out(shapes: SymbolScope, terms: Sequence[torch.Tensor], usual: torch.Tensor) -> Any:
    """The result of such arithmetic, given the one that other zeros would lead to."""
    options = {"dtype": usual.dtype, "device": usual.device}
    if not terms:
        return shapes.run_operator(aten._efficientzerotensor.default, (list(usual.shape),), options)
    expanded = shapes.run_operator(aten.expand.default, (terms[0], list(usual.shape)), {})
    return shapes.run_operator(aten._to_copy.default, (expanded,), options)
