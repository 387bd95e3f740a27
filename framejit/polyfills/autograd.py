"""What stands in for the `ctx` of a custom autograd.Function while it is traced."""

from __future__ import annotations

from typing import Any

from framejit.polyfills.registry import give_up


class FunctionContext:
    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self.non_differentiable: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        """Nothing is traced under forward-mode differentiation."""

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.non_differentiable = tensors

    def mark_dirty(self, *tensors: Any) -> None:
        give_up("an autograd.Function that writes to its inputs")

    def set_materialize_grads(self, value: bool) -> None:
        if not value:
            give_up("an autograd.Function that takes None for a gradient")
