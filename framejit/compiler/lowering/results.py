"""What a graph leaves behind: its outputs, and new contents for some of its inputs."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from typing import Any

import torch

from framejit.compiler.index import hint
from framejit.compiler.layout import Layout, extent, is_nested, same_strides
from framejit.compiler.lowering.calls import Calls
from framejit.compiler.lowering.context import Context, fills
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.schedule import Buffer, Call, Kind, View
from framejit.support.dtypes import DTYPES

aten = torch.ops.aten


class Results:
    def __init__(self, context: Context, calls: Calls, device_types: Container[str]) -> None:
        self._context, self._program, self._calls = context, context.program, calls
        self._device_types = device_types
        self._returned: set[Buffer] = set()

    def output(self, x: Any) -> Any:
        """Each tensor gets memory of its own, with eager's strides."""
        if not self._kernels_can_copy(x):
            return self._calls.in_memory(x)
        if x.as_view() is None and hint(x.numel) == hint(x.storage.whole.numel):
            self._context.realize(x.storage)
        view = x.as_view()
        if view and self._can_return(x, view):
            view = view._replace(strides=x.strides)
        else:
            layout = x.layout if is_nested(x.sizes, x.strides) else Layout.dense(x.sizes, x.dtype)
            view = self._copy(x, layout).whole
        self._returned.add(view.buffer)
        return view

    def _can_return(self, x: Operand, view: View) -> bool:
        buffer = view.buffer
        may_alias = buffer in self._program.pinned and buffer is not x.storage.buffer
        return (
            not (buffer.kind is Kind.INPUT or buffer in self._returned or may_alias)
            and view.offset == 0
            and same_strides(x.sizes, view.strides, x.strides)
            and extent(buffer.sizes, buffer.strides) == extent(x.sizes, x.strides)
        )

    def write_back(self, destination: Any, x: Any) -> None:
        """Compute an input's new value into a buffer of its own. `inplace` then saves the copy where that is safe."""
        copyable = self._kernels_can_copy(destination) and self._kernels_can_copy(x)
        if not copyable or x.storage.device != destination.storage.device:
            call = Call(aten.copy_.default, (self._calls.in_memory(destination), self._clone(x)), {}, None)
            self._program.write_backs.append(call)
        elif 0 not in destination.sizes:
            source = self._new_value(destination, x)
            whole = replace(self._context.stored(source), sizes=destination.sizes, strides=destination.strides)
            loop = self._context.copy_loop(whole, destination.storage.buffer)
            loop.copies = source
            self._program.write_backs.append(loop)

    def state(self, x: Operand, layout: Layout, is_set: bool) -> Buffer:
        """A buffer that a region may overwrite, which starts as `x` if it `is_set`. It may take over `x`'s memory."""
        buffer = self._context.buffer(layout, x.storage.device)
        if is_set and not self._kernels_can_copy(x):
            self._calls.add(Call(aten.copy_.default, (buffer.whole, self._calls.in_memory(x)), {}, None), False)
            self._program.pinned.add(buffer)
        elif is_set:
            self._context.add(self._context.handover_loop(x, buffer))
        return buffer

    def _new_value(self, destination: Operand, x: Operand) -> Buffer:
        """A buffer that holds `x` with the destination's layout, and that no write to an input can change."""
        assert destination.storage.buffer
        view = x.as_view()
        if view is None and x.storage.layout == x.layout == destination.layout:
            view = self._context.realize(x.storage).whole
        is_private = view and view.buffer.kind is not Kind.INPUT and view.buffer not in self._program.pinned
        if view and is_private and fills(view, destination.storage.buffer):
            return view.buffer
        return self._copy(x, destination.layout)

    def _kernels_can_copy(self, x: Any) -> bool:
        return isinstance(x, Operand) and x.dtype in DTYPES and x.storage.device.type in self._device_types

    def _copy(self, x: Operand, layout: Layout) -> Buffer:
        buffer = self._context.buffer(layout, x.storage.device)
        self._context.add(self._context.copy_loop(x, buffer))
        return buffer

    def _clone(self, x: Any) -> Any:
        """A copy that ATen makes, of what no kernel can load."""
        if not isinstance(x, Operand):
            return x
        buffer = self._context.buffer(x.layout, x.storage.device, Kind.RESULT)
        self._calls.add(Call(aten.clone.default, (self._calls.in_memory(x),), {}, buffer), fallible=False)
        return buffer.whole
