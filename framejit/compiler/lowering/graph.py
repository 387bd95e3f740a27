"""Walks a functional ATen graph: lowers each operator that it can, and leaves the others to ATen."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from framejit.compiler import index as indexing
from framejit.compiler.index import Expr, Size, hint
from framejit.compiler.ir import DTYPES, Scalar
from framejit.compiler.layout import Layout, extent, is_nested, same_strides
from framejit.compiler.lowering.context import Context, Unsupported, fills, require
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.lowering.registry import LOWERINGS, overloads
from framejit.compiler.lowering.symbols import Symbols
from framejit.compiler.program import CallNode, Program, leaves, map_leaves, viewed
from framejit.compiler.schedule import Binding, Buffer, Call, Kind, View
from framejit.compiler.target import Target

aten = torch.ops.aten

RESHAPES = frozenset(overloads("view _unsafe_view _reshape_alias"))
# A view needs no lowering of its own: its example value says where its elements lie.
VIEWS = RESHAPES | frozenset(
    overloads(
        "alias detach permute t transpose.int expand slice.Tensor select.int squeeze squeeze.dim squeeze.dims "
        "unsqueeze diagonal unfold split.Tensor split_with_sizes unbind.int unsafe_split.Tensor lift_fresh"
    )
)
_REPEATING_VIEWS = frozenset(overloads("expand unfold"))
_PARTIAL_VIEWS = frozenset(overloads("slice.Tensor select.int"))
_METADATA = frozenset(overloads("sym_size.int sym_stride.int"))
_TAKE_EMPTY_TENSORS = frozenset(overloads("cat"))
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


class Opaque(Scalar):
    """A run-time object that only calls can use, such as a sparse tensor."""


class Flag(Scalar):
    """A run-time bool. Lowerings take every `Scalar` for a float, so they never get one of these."""


def lower_graph(graph: fx.Graph, targets: Mapping[str, Target], on_fallback: Callable[[str], None]) -> Program:
    """`targets` holds the device types to generate code for."""
    return _GraphLowering(graph, targets, on_fallback).run()


def _is_plain(example: Any) -> bool:
    """Whether it is a tensor whose elements are just the bytes that its strides point to."""
    return (
        isinstance(example, torch.Tensor)
        and example.layout == torch.strided
        and not (example.is_conj() or example.is_neg() or example.is_quantized or example.is_nested)
    )


@functools.cache
def _short_name(operator: Any) -> str:
    """For the names of kernels."""
    name: str = operator.__name__.partition(".")[0]
    return re.sub("native_|_legit_no_training|_with_indices|_forward|unsafe_", "", name).strip("_")


class _Readers(NamedTuple):
    """The operators that read a value, through any views."""

    number: float  # one that reads half of it counts half
    all_inline: bool  # none needs it in memory


def _share(view: fx.Node) -> float:
    """How much of its base a view shows."""
    if view.target not in _PARTIAL_VIEWS:
        return 1
    whole = view.all_input_nodes[0].meta["val"].shape[view.args[1] if len(view.args) > 1 else 0]
    part = view.meta["val"].shape[view.args[1] if len(view.args) > 1 else 0] if view.target is aten.slice.Tensor else 1
    return part / whole if type(part) is int and type(whole) is int and whole else 1


def _count_readers(graph: fx.Graph) -> dict[fx.Node, _Readers]:
    readers: dict[fx.Node, _Readers] = {}
    for node in reversed(graph.nodes):
        number, all_inline = 0.0, True
        for user in node.users:
            if user.target in VIEWS or user.target is operator.getitem:
                number += readers[user].number * (_share(user) if readers[user].all_inline else 1)
                all_inline &= readers[user].all_inline
            elif user.target not in _METADATA:
                number, all_inline = number + 1, all_inline and user.target in LOWERINGS
        readers[node] = _Readers(number, all_inline)
    return readers


class _GraphLowering:
    def __init__(self, graph: fx.Graph, targets: Mapping[str, Target], on_fallback: Callable[[str], None]) -> None:
        self.graph, self.targets, self.on_fallback = graph, targets, on_fallback
        self.program = Program()
        self.context = Context(self.program)
        self.symbols = Symbols(self._add_arithmetic)
        self.values: dict[fx.Node, Any] = {}
        self.scalar_count = 0
        self.readers = _count_readers(graph)

    def run(self) -> Program:
        self._bind_inputs([node for node in self.graph.nodes if node.op == "placeholder"])
        for node in self.graph.nodes:
            if node.op == "call_function":
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
                self.values[node] = self._evaluate(node, args, kwargs)
            elif node.op == "output":
                returned: set[Buffer] = set()
                outputs = fx.node.map_arg(node.args[0], self.values.__getitem__)
                self.program.outputs = map_leaves(list(outputs), lambda leaf: self._output(leaf, returned))  # noqa: B023
        return self.program

    def _bind_inputs(self, placeholders: Sequence[fx.Node]) -> None:
        examples = [node.meta.get("val") for node in placeholders]
        slots, self.program.bindings = self._slots(examples, Kind.INPUT)
        self.program.inputs = slots
        for node, slot, example in zip(placeholders, slots, examples, strict=True):
            self.values[node] = self._value_of(slot, example)
            is_written = any(user.target is aten.copy_.default and user.args[0] is node for user in node.users)
            if is_written and isinstance(slot, Buffer):
                self.program.written[slot] = None

    def _slots(self, examples: Any, kind: Kind) -> tuple[Any, list[Binding]]:
        """Where run-time values like these examples go, and the size symbols that they bind."""
        bindings: list[Binding] = []
        tensors: list[tuple[Buffer, torch.Tensor]] = []

        def slot(example: Any) -> Any:
            if _is_plain(example):
                tensors.append((self.context.buffer(Layout((), (), example.dtype), example.device, kind), example))
                return tensors[-1][0]
            if example is None:
                return None
            if isinstance(example, torch.SymInt) or type(example) is int:
                return self.symbols.fresh(example)
            self.scalar_count += 1
            is_flag, is_float = isinstance(example, (bool, torch.SymBool)), isinstance(example, _NUMBERS)
            return (Flag if is_flag else Scalar if is_float else Opaque)(f"x{self.scalar_count}")

        slots = map_leaves(examples, slot)
        # Bare symbols come first, since other sizes may be expressions in them.
        for needs_binding in (self.symbols.is_new, lambda size: not self.symbols.can_convert(size)):
            for buffer, example in tensors:
                for part, sizes in (("size", example.shape), ("stride", example.stride())):
                    for dim, size in enumerate(sizes):
                        if not isinstance(size, int) and needs_binding(size):
                            bindings.append(Binding(self.symbols.fresh(size), buffer, part, dim))
        return slots, bindings

    def _value_of(self, slots: Any, examples: Any) -> Any:
        """What lowerings see of filled slots."""
        if isinstance(slots, Buffer):
            slots.sizes, slots.strides, _ = self._layout(examples)
            return self.context.stored(slots)
        if isinstance(slots, (list, tuple)) and not isinstance(slots, Scalar):
            return [self._value_of(slot, example) for slot, example in zip(slots, examples, strict=True)]
        return slots

    def _layout(self, example: torch.Tensor) -> Layout:
        sizes, strides = map(self.symbols.convert, example.shape), map(self.symbols.stride, example.stride())
        return Layout(tuple(sizes), tuple(strides), example.dtype)

    def _evaluate(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target = node.target
        if target is operator.getitem and isinstance(args[0], (list, tuple)) and not isinstance(args[0], Scalar):
            return self._settle(node, args[0][args[1]])
        if target in _METADATA and isinstance(args[0], Operand):
            return (args[0].sizes if target is aten.sym_size.int else args[0].strides)[args[1]]
        if target is aten.copy_.default:
            return self._write_back(*args[:2])
        if not hasattr(target, "_schema") and all(isinstance(arg, (int, Expr)) for arg in args):
            size = self.symbols.as_polynomial(node.meta.get("val"))
            if size is not None:
                return size
        try:
            require(not node.meta.get("should_fallback"))
            if target in VIEWS and isinstance(args[0], Operand):
                return self._view(node, args[0])
            return self._settle(node, self._lower(node, args, kwargs))
        except Unsupported:
            return self._call(node, args, kwargs)

    def _settle(self, node: fx.Node, value: Any) -> Any:
        """Store a value with several readers. Fusion takes the store out again where it can."""
        readers = self.readers[node]
        if not isinstance(value, Operand) or readers.number <= 1:
            return value
        return self.context.read_again(value) if readers.all_inline else self.context.reused(value)

    def _view(self, node: fx.Node, x: Operand) -> Any:
        base, examples = node.all_input_nodes[0].meta["val"], node.meta["val"]

        def window(example: torch.Tensor) -> Operand:
            sizes, strides, _ = self._layout(example)
            return Operand(x.storage, sizes, strides, x.offset + self.symbols.convert(example.storage_offset() - start))

        start = base.storage_offset()
        if node.target in _REPEATING_VIEWS and hint(indexing.product(self._layout(examples).sizes)) > hint(x.numel):
            self.context.reused(x)
        if node.target not in RESHAPES:
            return map_leaves(examples, window)
        require(self._enter(node, [x]))
        return self._conform(self.context.reshape(x, self.context.result.sizes), self.context.result)

    def _enter(self, node: fx.Node, operands: Sequence[Operand]) -> Target | None:
        """Point the context at a node. Returns its device's target, if that can handle all its tensors."""
        examples = [example for example in leaves(node.meta.get("val")) if example is not None]
        if not examples or not all(map(_is_plain, examples)):
            return None
        device = examples[0].device
        target = self.targets.get(device.type)
        tensors = [(x.device, x.dtype) for x in examples] + [(x.storage.device, x.dtype) for x in operands]
        if target is None or any(place != device or dtype not in DTYPES for place, dtype in tensors):
            return None
        context = self.context
        context.results = [self._layout(example) for example in examples]
        context.device, context.target = device, target
        context.name, context.operands = _short_name(node.target), operands
        return target

    def _lower(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        require(node.target in LOWERINGS or any(node.target in target.lowerings for target in self.targets.values()))
        arguments = list(leaves((args, kwargs)))
        require(not any(isinstance(argument, (Opaque, Flag, complex)) for argument in arguments))
        operands = [argument for argument in arguments if isinstance(argument, Operand)]
        require(node.target in _TAKE_EMPTY_TENSORS or not any(0 in x.sizes for x in operands))
        target = self._enter(node, operands)
        function = target and (target.lowerings.get(node.target) or LOWERINGS.get(node.target))
        layouts = self.context.results
        if not function or not all(is_nested(layout.sizes, layout.strides) for layout in layouts):
            raise Unsupported
        self.context.is_inlined = self.readers[node].number <= 1 and self.readers[node].all_inline
        returned = function(self.context, *args, **kwargs)
        if isinstance(returned, Operand):
            return self._conform(returned, layouts[0])
        remaining = iter(layouts)
        given = iter(x for x in returned if x is not None)
        return [
            None if example is None else self._conform(next(given), next(remaining)) for example in node.meta["val"]
        ]

    def _conform(self, x: Operand, layout: Layout) -> Operand:
        """The same elements with eager's strides, which later views are given in."""
        if x.layout == layout:
            return x
        assert len(x.sizes) == len(layout.sizes), (x.sizes, layout)
        if x.dtype == layout.dtype and same_strides(layout.sizes, x.strides, layout.strides):
            return replace(x, sizes=layout.sizes, strides=layout.strides)
        require(is_nested(layout.sizes, layout.strides))
        return self.context.relaid(x, layout)

    def _in_memory(self, x: Any) -> Any:
        """An operand as a view with eager's own strides. Anything else is left alone."""
        if not isinstance(x, Operand):
            return x
        view = x.as_view()
        if view is None or not same_strides(x.sizes, view.strides, x.strides):
            return View(self.context.realize(x.storage), x.sizes, x.strides, x.offset)
        return view._replace(strides=x.strides)

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        function: Any = node.target
        args, kwargs = map_leaves(tuple(args), self._in_memory), map_leaves(dict(kwargs), self._in_memory)
        example = node.meta.get("val")
        result, bindings = self._slots(example, Kind.RESULT)
        call = Call(function, args, kwargs, result, tuple(bindings))
        schema = getattr(function, "_schema", None)
        inputs = list(leaves((args, kwargs)))
        on_numbers = inputs and all(isinstance(x, (int, float, Expr, Scalar)) and type(x) is not Opaque for x in inputs)
        if schema is None and on_numbers and (example is None or isinstance(example, _NUMBERS)):
            self._add_arithmetic(call)
            return result
        self._add_call(call, node.meta.get("fallible", True))
        if schema is None or not schema.name.startswith("aten::") or any(r.alias_info for r in schema.returns):
            self.program.pinned.update(viewed(inputs), (x for x in leaves(result) if isinstance(x, Buffer)))
        if any(isinstance(x, torch.Tensor) for x in leaves(example)):
            self.on_fallback(str(function) if schema else getattr(function, "__name__", "call"))
        return self._value_of(result, example)

    def _add_call(self, call: Call, fallible: bool) -> None:
        self.program.nodes.append(CallNode(call, fallible))
        self.program.late.update(x for x in leaves(call.result) if isinstance(x, (Size, Scalar)))
        self.program.late.update(binding.symbol for binding in call.bindings)

    def _add_arithmetic(self, call: Call) -> None:
        """Arithmetic that needs no tensor's data goes first, where it does not interrupt a run of kernels."""
        needed = [
            x for arg in leaves((call.args, call.kwargs)) for x in (arg.atoms if isinstance(arg, Expr) else [arg])
        ]
        if any(isinstance(x, (Size, Scalar)) and x in self.program.late for x in needed):
            self._add_call(call, fallible=True)
        else:
            self.program.prologue.append(call)

    def _can_copy(self, x: Any) -> bool:
        return isinstance(x, Operand) and x.dtype in DTYPES and x.storage.device.type in self.targets

    def _write_back(self, destination: Any, x: Any) -> Any:
        """Compute an input's new value into a buffer of its own. `inplace` then saves the copy where that is safe."""
        if not (self._can_copy(destination) and self._can_copy(x) and x.storage.device == destination.storage.device):
            snapshot = self._clone(x)
            self.program.write_backs.append(
                CallNode(Call(aten.copy_.default, (self._in_memory(destination), snapshot), {}, None), False)
            )
            return destination
        if 0 in destination.sizes:
            return destination
        buffer = destination.storage.buffer
        view = x.as_view()
        if view is None and x.storage.whole.layout == x.layout == destination.layout:
            view = self.context.realize(x.storage).whole
        if (
            view is None
            or view.buffer.kind is Kind.INPUT
            or view.buffer in self.program.pinned
            or not fills(view, buffer)
        ):
            view = self._fresh_copy(x, destination.layout).whole
        loop = self.context.copy_loop(
            replace(self.context.stored(view.buffer), sizes=view.sizes, strides=view.strides), buffer
        )
        loop.copies = view.buffer
        self.program.write_backs.append(loop)
        return destination

    def _fresh_copy(self, x: Operand, layout: Layout) -> Buffer:
        buffer = self.context.buffer(layout, x.storage.device)
        self.context.add(self.context.copy_loop(x, buffer))
        return buffer

    def _clone(self, x: Any) -> Any:
        """A copy that ATen makes, of what no kernel can load."""
        if isinstance(x, Operand):
            buffer = self.context.buffer(x.layout, x.storage.device, Kind.RESULT)
            self._add_call(Call(aten.clone.default, (self._in_memory(x),), {}, buffer), fallible=False)
            return buffer.whole
        return x

    def _output(self, x: Any, returned: set[Buffer]) -> Any:
        """Each output gets memory of its own, with eager's strides."""
        if not isinstance(x, Operand):
            return x
        if not self._can_copy(x):
            return self._in_memory(x)
        if x.as_view() is None and hint(x.numel) == hint(x.storage.whole.numel):
            self.context.realize(x.storage)
        view = x.as_view()
        if (
            view is None
            or view.buffer.kind is Kind.INPUT
            or view.buffer in returned
            or (view.buffer in self.program.pinned and view.buffer is not x.storage.buffer)
            or view.offset != 0
            or not same_strides(x.sizes, view.strides, x.strides)
            or extent(view.buffer.sizes, view.buffer.strides) != extent(x.sizes, x.strides)
        ):
            nested = is_nested(x.sizes, x.strides)
            view = self._fresh_copy(x, x.layout if nested else Layout.dense(x.sizes, x.dtype)).whole
        else:
            view = view._replace(strides=x.strides)
        returned.add(view.buffer)
        return view
