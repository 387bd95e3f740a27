"""Lowers the nodes of `fused_attention` to the template, with their score and mask functions as formulas."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from framejit.compiler import ops
from framejit.compiler.index import Index, Var, atoms, dot, var
from framejit.compiler.layout import Layout, Sizes, dense_strides, dim_order, positions
from framejit.compiler.lowering.calls import Flag, Opaque
from framejit.compiler.lowering.context import Context, Position, Unsupported, require
from framejit.compiler.lowering.operand import Operand, Storage
from framejit.compiler.lowering.registry import LOWERINGS
from framejit.compiler.lowering.views import VIEWS
from framejit.compiler.ops import Scalar, in_order
from framejit.compiler.program import Function, Loop, Program
from framejit.support.dtypes import DTYPES
from framejit.support.fused_attention import ElementFunction

POSITION = ("batch", "head", "query", "key")


class FlexTemplate(NamedTuple):
    """Its functions are the mask, whether blocks may be skipped, and the modified score.

    The backward goes on with the score's gradient, and then a term and its address for each captured tensor's sum.
    Parameter 0 is the scaled product, and parameter 1 the gradient of the modified score.
    """

    name: str
    scale: float
    precision: str  # of products in float32, as Triton calls it


class _Inliner(Context):
    """Lowers the operators of an `ElementFunction` to formulas of the position, and stores nothing."""

    def __init__(self, outer: Context, query: Operand, key: Operand, captured: Sequence[Any]) -> None:
        super().__init__(Program())
        self._outer, self.device, self.target = outer, outer.device, outer.target
        self._variables = tuple(map(var, POSITION, (*query.sizes[:3], key.sizes[2])))
        own = [ops.parameter(number, torch.float32) for number in range(2)]
        own += [ops.index(0 if variable.size == 1 else variable) for variable in self._variables]
        self._inputs = [self.pointwise(lambda _, v=v: v, Layout((), (), v.dtype)) for v in own]  # type: ignore[misc]
        self._inputs += [outer.reused(x) if isinstance(x, Operand) else x for x in captured]

    def results_of(self, function: ElementFunction) -> list[Scalar]:
        values: dict[fx.Node, Any] = dict(zip(function.graph.find_nodes(op="placeholder"), self._inputs, strict=True))
        for node in function.graph.nodes:
            if node.op == "call_function":
                values[node] = self._evaluate(node, *fx.node.map_arg((node.args, node.kwargs), values.__getitem__))
        results: Any = function.graph.output_node().args[0]
        return [values[node].load(()) for node in results]

    def _evaluate(self, node: fx.Node, args: Any, kwargs: Any) -> Operand:
        example = node.meta["val"]
        require(example.dtype in DTYPES and all(isinstance(size, int) for size in example.shape))
        require(not any(isinstance(x, (Opaque, Flag, complex)) for x in args))
        layout = Layout.dense(example.shape, example.dtype)
        if node.target in VIEWS:
            require(args[0].numel == example.numel() == 1)
            return self.reshape(args[0], layout.sizes)
        require(any(isinstance(x, Operand) for x in args))
        self.results = [layout]
        result: Operand = self.target.lowerings.get(node.target, LOWERINGS[node.target])(self, *args, **kwargs)
        require(not self.program.nodes)
        return result if result.dtype == layout.dtype else self.pointwise(result.load)

    def functions(self, values: Sequence[Scalar]) -> list[Function]:
        return [Function(self._variables, value) for value in values]

    def pointwise(self, element: Callable[[Position], Scalar], layout: Layout | None = None) -> Operand:
        layout = layout or self.result
        return Storage(layout, self.device, formula=ops.cast(element(positions(layout.sizes)), layout.dtype)).whole

    def reused(self, x: Operand) -> Operand:
        return x

    def add(self, loop: Loop) -> None:
        raise Unsupported

    def check(self, sizes: Sizes, condition: Callable[[Position], Scalar]) -> None:
        """In a loop of its own, over every position that it depends on, since eager skips none."""
        require(not sizes)
        if (holds := condition(())) is not ops.TRUE and holds not in self._checked:
            values = in_order([holds])
            require(all(value.op != "parameter" for value in values))
            used = {atom for value in values for atom in atoms(value.index or 0) if isinstance(atom, Var)}
            dims = tuple(variable for variable in self._variables if variable in used)
            self._outer.add(Loop(dims, (), holds, self.device, ("check", "attention")))
            self._checked.add(holds)


def _masking(inliner: _Inliner, mask: ElementFunction, witness: Operand) -> list[Scalar]:
    (visible,) = inliner.results_of(mask)
    return [visible, ops.TRUE if visible is ops.TRUE else ops.apply("abs", witness.load(())) < math.inf]


def _run(cx: Context, name: str, scale: float, inputs: Sequence[Operand], functions: list[Function]) -> list[Operand]:
    require(isinstance(scale, (int, float)) and math.isfinite(scale))
    views = [cx.view(x, unit=(-1,)) for x in inputs]
    outputs = [(sizes, dtype, _last_innermost(strides)) for sizes, strides, dtype in cx.results]
    # Three products in TensorFloat-32 are about as exact as one in float32, and still much faster.
    precision = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"
    return cx.template(FlexTemplate(name, scale, precision), views, outputs, functions=functions, epilogue=False)


def _last_innermost(strides: Sizes) -> list[int]:
    return sorted(dim_order(strides), key=lambda dim: dim == len(strides) - 1)


def forward(cx: Context, query: Operand, key: Operand, value: Operand, witness: Operand, *rest: Any) -> list[Operand]:
    scale, mask, modify, captured = rest
    inliner = _Inliner(cx, query, key, captured)
    functions = inliner.functions(_masking(inliner, mask, witness) + inliner.results_of(modify))
    return _run(cx, "attention", scale, (query, key, value), functions)


def backward(cx: Context, query: Operand, key: Operand, *rest: Any) -> list[Operand]:
    *tensors, witness, scale, mask, differentiate, captured, _ = rest
    inliner = _Inliner(cx, query, key, captured)
    results = iter(inliner.results_of(differentiate))
    values = [*_masking(inliner, mask, witness), next(results), next(results)]
    for sizes, _, _ in cx.results[3:]:
        term, position = next(results), [_wrapped(next(results), size) for size in sizes]
        values += [ops.cast(term, torch.float32), ops.index(dot(position, dense_strides(sizes)))]
    return _run(cx, "attention_backward", scale, (query, key, *tensors), inliner.functions(values))


def _wrapped(position: Scalar, size: Index) -> Index:
    position = ops.cast(position, torch.int64)
    return ops.indirect(ops.where(position < 0, position + ops.index(size), position), size)
