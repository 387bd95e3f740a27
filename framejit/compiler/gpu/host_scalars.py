"""Operands that live on the host: Python numbers, and CPU tensors with no dims beside tensors on a GPU.

Eager passes both to its kernels by value. It does not round them to half precision first, and it divides by one by
multiplying with the reciprocal.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from framejit.compiler import ops
from framejit.compiler.gpu.rewriting import insert_call
from framejit.compiler.layout import Layout
from framejit.compiler.lowering import registry
from framejit.compiler.lowering.context import Context, Number
from framejit.compiler.lowering.elements import arithmetic_dtype, widen
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.lowering.pointwise import element
from framejit.operators import traits
from framejit.support.dtypes import HALVES, NUMBERS

_ITEM = torch.ops.aten._local_scalar_dense.default


def on_device(number: float, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.full((), number, dtype=dtype, device=device)


def pass_as_numbers(graph: fx.Graph) -> None:
    """Read each CPU scalar on the host, and give the operator a tensor on its own device, which is only a formula."""
    moved: dict[tuple[fx.Node, torch.device], fx.Node] = {}
    for node in list(graph.nodes):
        if (scalar := _host_operand(node)) is not None:
            result, dtype = node.meta["val"], scalar.meta["val"].dtype
            if (key := (scalar, result.device)) not in moved:
                number = insert_call(node, _ITEM, (scalar,), 0.0 if dtype.is_floating_point else 0)
                example = result.new_empty((), dtype=dtype)
                moved[key] = insert_call(node, on_device, (number, dtype, result.device), example)
            node.replace_input_with(scalar, moved[key])


def _host_operand(node: fx.Node) -> fx.Node | None:
    operator: Any = node.target
    if operator not in registry.LOWERINGS or node.meta.get("should_fallback"):
        return None
    if not traits(operator).facts.takes_cpu_scalar or node.meta["val"].device.type != "cuda":
        return None
    examples = {x: x.meta["val"] for x in node.all_input_nodes if isinstance(x.meta["val"], torch.Tensor)}
    on_host = [x for x, example in examples.items() if example.device.type == "cpu"]
    if len(on_host) != 1 or examples[on_host[0]].dim():
        return None
    return on_host[0] if all(example.dtype in NUMBERS | HALVES for example in examples.values()) else None


def _lower_on_device(cx: Context, number: Number, dtype: torch.dtype, device: torch.device) -> Operand:
    return cx.pointwise(lambda _: cx.number(number, dtype))


def _is_on_host(x: Operand | Number) -> bool:
    return not isinstance(x, Operand) or x.storage.operators == (on_device.__name__,)


def _arithmetic(operator: Any, cx: Context, a: Operand | Number, b: Operand | Number, *args: Any, **kwargs: Any) -> Any:
    dtype = cx.result.dtype
    if dtype not in HALVES:
        return registry.LOWERINGS[operator](cx, a, b, *args, **kwargs)

    def rounded(x: Any) -> Any:
        return x if _is_on_host(x) or x.dtype == dtype else cx.pointwise(x.load, Layout.dense(x.sizes, dtype))

    wide = cx.inline(operator, cx.result._replace(dtype=torch.float32), rounded(a), rounded(b), *args, **kwargs)
    return cx.pointwise(wide.load)


def _divide(operator: Any, cx: Context, a: Operand | Number, b: Operand | Number) -> Any:
    if not _is_on_host(b) or _is_on_host(a):
        return _arithmetic(operator, cx, a, b)
    dividend = widen(element(cx, a, cx.result.dtype))
    divisor = element(cx, b, torch.float64)
    is_known = divisor.op == "constant" and divisor.detail != 0
    reciprocal = ops.constant(1 / divisor.detail, torch.float64) if is_known else 1 / divisor
    return cx.pointwise(lambda _: dividend * ops.cast(reciprocal, arithmetic_dtype(cx.result.dtype)))


_BY_NAME: dict[str, Callable[..., Any]] = {
    "add.Tensor add.Scalar sub.Tensor sub.Scalar rsub.Tensor rsub.Scalar mul.Tensor mul.Scalar": _arithmetic,
    "div.Tensor div.Scalar": _divide,
}
LOWERINGS: dict[Any, Callable[..., Any]] = {
    on_device: _lower_on_device,
    **{op: functools.partial(lower, op) for names, lower in _BY_NAME.items() for op in registry.overloads(names)},
}
