"""What the rules for rewrites, mutations and decompositions record with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from framejit.aten.record.functionalization import Memory
from framejit.aten.record.graphs import Consumer
from framejit.aten.record.tape import Tape
from framejit.aten.record.uncertain_copies import UncertainCopy
from framejit.aten.record.values import TapeValue
from framejit.shapes import ShapeContext
from framejit.torch_internals.dispatch import active


class Builder:
    call: Callable[..., Any]  # records an operator on examples, by all the rules

    def __init__(self, shapes: ShapeContext, consumer: Consumer) -> None:
        self.shapes = shapes
        self.consumer = consumer
        self.tape = Tape(shapes)
        self.memory = Memory(self.tape)
        self.uncertain_copies: list[UncertainCopy] = []
        self.region_depth = 0
        self.has_wrappers = False  # whether any tensor is a wrapper subclass

    def input(self, example: torch.Tensor) -> torch.Tensor:
        """Make a new example an input of the program."""
        return self.memory.allocate(example, self.tape.input(example), is_input=True)

    def value_of(self, item: Any) -> Any:
        return self.memory.read(self.memory.alias(item)) if isinstance(item, torch.Tensor) else item

    def allocate_results(self, value: TapeValue) -> Any:
        """Give each tensor in a call's result a storage, and return the result."""
        example = value.example
        if isinstance(example, torch.Tensor):
            self.memory.allocate(example, value)
        elif isinstance(example, list | tuple):
            for index, part in enumerate(example):
                if part is not None:
                    self.allocate_results(self.tape.item(value, index))
        return example

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Record a Python function in the place of an operator."""
        with active(self):
            return function(*args, **kwargs)

    def assign(self, target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        self.memory.write(self.memory.alias(target), self.value_of(source))
        return target
