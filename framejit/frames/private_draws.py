"""Lets a replay draw the random numbers that its failed graph drew, without making other threads repeat theirs."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._ops import OpOverload

from framejit.operators import argument, traits
from framejit.support.nested import tensors_in
from framejit.torch_internals import dispatch


@contextlib.contextmanager
def drawing_again(states: Mapping[torch.Generator, torch.Tensor]) -> Iterator[None]:
    """`states` are those of the global generators before the graph ran."""
    moved = {shared: state for shared, state in states.items() if not torch.equal(shared.get_state(), state)}
    if not moved or len(sys._current_frames()) == 1:
        for shared, state in moved.items():
            shared.set_state(state)
        yield
        return
    with dispatch.intercepting(_PrivateDraws(moved)):
        yield


class _PrivateDraws:
    """A dispatch mode that draws from copies of the generators, until they have caught up with the real ones."""

    supports_higher_order_operators = False

    def __init__(self, states: Mapping[torch.Generator, torch.Tensor]) -> None:
        self._copies = {shared.device: shared.clone_state().set_state(state) for shared, state in states.items()}
        self._goals = {shared.device: shared.get_state() for shared in states}

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, known = kwargs or {}, traits(op)
        if not known.is_seeded or argument(op, args, kwargs, "generator") is not None:
            return op(*args, **kwargs)
        if known.is_composite:  # under inference mode these arrive whole
            with dispatch.intercepting(self):
                return dispatch.decompose(op, *args, **kwargs)
        device = kwargs.get("device") or next((tensor.device for tensor in tensors_in(args)), torch.device("cpu"))
        if device not in self._copies or not _takes_generator(op):
            return op(*args, **kwargs)
        result = op.overloadpacket(*args, **{**kwargs, "generator": self._copies[device]})
        if torch.equal(self._copies[device].get_state(), self._goals[device]):
            del self._copies[device]
        return result


def _takes_generator(op: OpOverload) -> bool:
    packet = op.overloadpacket
    return any("generator" in traits(getattr(packet, name)).positions for name in packet.overloads())
