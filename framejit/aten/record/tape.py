"""The tape: a functional program that grows one value at a time."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from framejit.aten.record import layouts
from framejit.aten.record.numbers import Numbers
from framejit.aten.record.values import NodeContext, TapeValue
from framejit.operators import is_fallible, is_random, is_sized_by_data, traits
from framejit.shapes import ShapeContext
from framejit.shapes.contract import Symbolic
from framejit.support.nested import map_leaves

aten = torch.ops.aten


class Tape:
    def __init__(self, shapes: ShapeContext) -> None:
        self.shapes = shapes
        self.values: list[TapeValue] = []
        self.effects: list[TapeValue] = []  # where new values that must run are listed
        self.origin = NodeContext()
        self.numbers = Numbers(shapes, self.add)

    def add(
        self,
        target: Callable[..., Any] | None,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        example: Any,
        effect: bool = False,
    ) -> TapeValue:
        """A new value. Its arguments may hold values, symbolic numbers and constants."""
        operands: list[TapeValue] = []

        def resolve(item: Any) -> Any:
            if type(item) is not TapeValue and isinstance(item, Symbolic):
                item = self.numbers.operand(item)
            if type(item) is TapeValue:
                operands.append(item)
            return item

        args, kwargs = map_leaves(resolve, tuple(args)), map_leaves(resolve, kwargs) if kwargs else kwargs
        value = TapeValue(target, args, kwargs, example, len(self.values), self.origin, operands, effect, effect)
        self.values.append(value)
        if effect:
            self.effects.append(value)
        return value

    def input(self, example: Any) -> TapeValue:
        value = self.add(None, (), {}, example)
        self.numbers.define(value)
        return value

    def call(self, op: OpOverload, *args: Any, **kwargs: Any) -> TapeValue:
        """Apply a functional operator to values."""
        example_args, example_kwargs = map_leaves(_example_of, (args, kwargs))
        return self.record(op, args, kwargs, self.shapes.run_operator(op, example_args, example_kwargs))

    def record(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], example: Any) -> TapeValue:
        """Like `call`, when the result's example is already known."""
        known = traits(op)
        if known.is_view:
            self.numbers.define_view(op, args[0].example, args[1:], example)
        self.numbers.check_assumptions()
        if known.is_view:
            return self.add(op, args, kwargs, example)
        call = op, map_leaves(_example_of, args), map_leaves(_example_of, kwargs)
        effect = example is None or known.reads_number or is_sized_by_data(*call)
        effect = effect or is_random(*call) or not known.is_aten
        value = self.add(op, args, kwargs, example, effect)
        value.fallible = effect or is_fallible(*call)
        if value.fallible and not effect:
            self.effects.append(value)
        self.numbers.define(value)
        return value

    def item(self, several: TapeValue, index: int) -> TapeValue:
        value = self.add(operator.getitem, (several, index), {}, several.example[index])
        self.numbers.define(value)
        return value

    def empty(self, example: torch.Tensor) -> TapeValue:
        geometry = (list(example.shape), list(example.stride()))
        return self.add(aten.empty_strided.default, geometry, options_of(example), example)

    def full(self, example: torch.Tensor, fill: Any) -> TapeValue:
        return self.add(aten.full.default, (list(example.shape), fill), options_of(example), example)

    def copy(self, value: TapeValue, like: torch.Tensor | None = None) -> TapeValue:
        """The same data in memory of its own, laid out as `like`, or else densely."""
        example = layouts.dense_like(self.shapes, value.example) if like is None else like
        return self.add(aten.clone.default, (value,), {}, example)

    def conform(self, value: TapeValue, like: torch.Tensor) -> TapeValue:
        """The value broadcast and cast to suit `like`, which is dense, and with its strides."""
        if layouts.same_layout(value.example, like) and value.example.device == like.device:
            return value
        if not layouts.same(value.example.shape, like.shape):
            value = self.call(aten.expand.default, value, list(like.shape))
        if value.example.device != like.device:
            return self.add(aten._to_copy.default, (value,), {"dtype": like.dtype, "device": like.device}, like)
        if value.example.dtype is not like.dtype:
            return self.add(aten._to_copy.default, (value,), {"dtype": like.dtype}, like)
        return self.copy(value, like)

    def reshape(self, value: TapeValue, sizes: Sequence[Any]) -> TapeValue:
        example = value.example
        order = list(range(example.dim()))
        if layouts.dimension_order(example) != order or not layouts.is_dense(example):
            value = self.copy(value, layouts.dense(self.shapes, example, order))
        return self.call(aten.view.default, value, list(sizes))


def options_of(tensor: torch.Tensor) -> dict[str, Any]:
    return {"dtype": tensor.dtype, "device": tensor.device}


def _example_of(item: Any) -> Any:
    return item.example if type(item) is TapeValue else item
