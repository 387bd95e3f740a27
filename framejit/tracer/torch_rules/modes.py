"""The thread state that traced code may change between operators: inference mode, grad mode and autocast."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from framejit.torch_internals import accelerators
from framejit.torch_internals.autograd_state import set_grad_enabled
from framejit.torch_internals.dispatch import function_mode_count, without_torch_function

AUTOCAST_DEVICES = ("cpu", accelerators.GPU)

Call = tuple[Callable[..., Any], tuple[Any, ...]]


class Modes(NamedTuple):
    inference: bool
    grad: bool
    autocast: tuple[tuple[bool, torch.dtype], ...]  # for each of AUTOCAST_DEVICES

    @staticmethod
    def current() -> Modes:
        autocast = tuple((torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in AUTOCAST_DEVICES)
        return Modes(torch.is_inference_mode_enabled(), torch.is_grad_enabled(), autocast)

    def calls_to_reach(self, target: Modes) -> list[Call]:
        """The calls that change these modes into `target`, but for inference mode, which only a context sets."""
        calls: list[Call] = []
        if self.grad != target.grad:
            calls.append((set_grad_enabled, (target.grad,)))
        for kind, before, after in zip(AUTOCAST_DEVICES, self.autocast, target.autocast, strict=True):
            if before[0] != after[0]:
                calls.append((torch.set_autocast_enabled, (kind, after[0])))
            if before[1] != after[1]:
                calls.append((torch.set_autocast_dtype, (kind, after[1])))
            if before[0] and not after[0]:
                calls.append((torch.clear_autocast_cache, ()))  # or it would keep stale copies of the weights
        return calls


def _make(calls: list[Call]) -> None:
    for function, args in calls:
        function(*args)


@contextlib.contextmanager
def applied(modes: Modes) -> Iterator[None]:
    """Run a block under `modes`, and undo whatever it changes of them."""
    before = Modes.current()
    try:
        with contextlib.ExitStack() as contexts:
            if modes.inference != before.inference:
                contexts.enter_context(torch.inference_mode(modes.inference))
            if function_mode_count():  # the default device, which the graph's nodes name themselves
                contexts.enter_context(without_torch_function())
            _make(Modes.current().calls_to_reach(modes))
            yield
    finally:
        _make(Modes.current().calls_to_reach(before))


def running_under(entry: Modes, modes: Modes, graph: Callable[..., Any], changes_modes: bool) -> Callable[..., Any]:
    """`graph`, made to run under `modes` when called under `entry`."""
    changes_modes |= function_mode_count() > 0
    if modes == entry and not changes_modes:
        return graph

    def without_grad(*inputs: Any) -> Any:
        set_grad_enabled(False)
        try:
            return graph(*inputs)
        finally:
            set_grad_enabled(True)

    def in_general(*inputs: Any) -> Any:
        with applied(modes):
            return graph(*inputs)

    return without_grad if modes == entry._replace(grad=False) and not changes_modes else in_general
