"""Values that arrive at run time, as inputs or from calls, and the calls that are left to ATen or Python."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from framejit.compiler.index import Expr, Size
from framejit.compiler.layout import Layout, same_strides
from framejit.compiler.lowering.context import Context
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.lowering.symbols import Symbols
from framejit.compiler.ops import ScalarArgument
from framejit.compiler.program import viewed
from framejit.compiler.schedule import Binding, Buffer, Call, Kind, View
from framejit.support.nested import leaves, map_leaves

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


class Opaque(ScalarArgument):
    """A run-time object that only calls can use, such as a sparse tensor."""


class Flag(ScalarArgument):
    """A run-time bool. Lowerings take every `ScalarArgument` for a float, so they never get one of these."""


def fits_buffer(example: Any) -> bool:
    """Whether the example stands for a tensor whose elements are just the bytes that its strides point to."""
    if not isinstance(example, torch.Tensor) or example.layout != torch.strided:
        return False
    return not (example.is_conj() or example.is_neg() or example.is_quantized or example.is_nested)


def is_sequence(results: Any) -> bool:
    return isinstance(results, (list, tuple)) and not isinstance(results, ScalarArgument)


class Calls:
    def __init__(self, context: Context, on_fallback: Callable[[str], None], outer: Calls | None = None) -> None:
        self._context, self._program, self._on_fallback = context, context.program, on_fallback
        self._scalar_names: Iterator[str] = outer._scalar_names if outer else (f"x{n}" for n in itertools.count())
        self.symbols: Symbols = Symbols(self._add_arithmetic, outer.symbols if outer else None)
        context.new_name = self.symbols.new_name

    def inputs(self, examples: list[Any]) -> Any:
        """Declare the program's inputs. Returns what lowerings see of them."""
        self._program.inputs, self._program.bindings = self._slots(examples, Kind.INPUT)
        self.symbols.use_guards()
        contents = zip(
            self._contents(self._program.inputs, examples), map(self.symbols.as_polynomial, examples), strict=True
        )
        return [given if known is None else known for given, known in contents]

    def call(self, function: Any, args: Any, kwargs: Any, example: Any, fallible: bool) -> Any:
        """Returns what lowerings see of the result."""
        schema = getattr(function, "_schema", None)
        may_share = schema is None or not schema.name.startswith("aten::") or any(r.alias_info for r in schema.returns)
        sees_memory = may_share or "as_strided" in str(function)
        args, kwargs = map_leaves(self._in_own_memory if sees_memory else self.in_memory, (tuple(args), dict(kwargs)))
        result, bindings = self._slots(example, Kind.RESULT)
        call = Call(function, args, kwargs, result, tuple(bindings), label=self._context.name)
        inputs = leaves((args, kwargs))
        kinds = int, float, Expr, ScalarArgument
        on_numbers = inputs and all(isinstance(x, kinds) and type(x) is not Opaque for x in inputs)
        if schema is None and on_numbers and (example is None or isinstance(example, _NUMBERS)):
            self._add_arithmetic(call)
            return result
        # Whether an operator accepts a number is known only once the number is.
        self.add(call, fallible or any(isinstance(x, (Expr, ScalarArgument)) for x in inputs))
        if may_share:
            self._program.pinned.update(viewed(inputs), (x for x in leaves(result) if isinstance(x, Buffer)))
        if any(isinstance(x, torch.Tensor) for x in leaves(example)):
            self._on_fallback(str(function) if schema else getattr(function, "__name__", "call"))
        return self._contents(result, example)

    def add(self, call: Call, fallible: bool) -> None:
        call.fallible = fallible
        self._program.nodes.append(call)
        self._program.late.update(x for x in leaves(call.result) if isinstance(x, (Size, ScalarArgument)))
        self._program.late.update(binding.symbol for binding in call.bindings)

    def in_memory(self, x: Any) -> Any:
        """An operand as a view with eager's own strides. Anything else is left alone."""
        if not isinstance(x, Operand):
            return x
        view = x.as_view()
        if view is None or not same_strides(x.sizes, view.strides, x.strides):
            return self._in_own_memory(x)
        return view._replace(strides=x.strides)

    def _in_own_memory(self, x: Any) -> Any:
        """As `in_memory`, but a copy is really made: its offset in its storage, and what it shares, can be seen."""
        return View(self._context.realize(x.storage), x.sizes, x.strides, x.offset) if isinstance(x, Operand) else x

    def _add_arithmetic(self, call: Call) -> None:
        """Arithmetic that needs no tensor's data goes first, where it does not interrupt a run of kernels."""
        arguments = leaves((call.args, call.kwargs))
        needed = (x for arg in arguments for x in (arg.atoms if isinstance(arg, Expr) else [arg]))
        if any(isinstance(x, (Size, ScalarArgument)) and x in self._program.late for x in needed):
            self.add(call, fallible=True)
        else:
            self._program.steps.append(call)

    def _slots(self, examples: Any, kind: Kind) -> tuple[Any, list[Binding]]:
        """Where run-time values like these examples go, and the size symbols that they bind."""
        tensors: dict[Buffer, torch.Tensor] = {}
        numbers: list[tuple[Any, Size]] = []

        def slot(example: Any) -> Buffer | Size | ScalarArgument | None:
            if fits_buffer(example):
                buffer = self._context.buffer(Layout((), (), example.dtype), example.device, kind)
                tensors[buffer] = example
                return buffer
            if example is None:
                return None
            if isinstance(example, torch.SymInt) or type(example) is int:
                numbers.append((example, self.symbols.fresh(example)))
                return numbers[-1][1]
            if isinstance(example, (bool, torch.SymBool)):
                return Flag(next(self._scalar_names))
            return (ScalarArgument if isinstance(example, _NUMBERS) else Opaque)(next(self._scalar_names))

        return map_leaves(slot, examples), self._bindings(tensors, numbers, kind)

    def _bindings(
        self, tensors: dict[Buffer, torch.Tensor], numbers: list[tuple[Any, Size]], kind: Kind
    ) -> list[Binding]:
        places: list[tuple[Any, tuple[Buffer, Any, int]]] = [
            (size, (buffer, part, dim))
            for buffer, example in tensors.items()
            for part, sizes in (("size", example.shape), ("stride", example.stride()))
            for dim, size in enumerate(sizes)
            if not isinstance(size, int)
        ]
        # Bare symbols come first, since other sizes may be expressions in them.
        symbols = self.symbols
        bindings = [Binding(symbols.fresh(size), *place) for size, place in places if symbols.is_new(size)]
        for example, given in numbers:
            if kind is not Kind.INPUT or symbols.as_polynomial(example) is None:  # else strides would not match it
                symbols.define(example, given, replaces=False)
        for size, place in places:
            if not symbols.can_convert(size):
                bindings.append(Binding(symbols.fresh(size), *place))
                symbols.define(size, bindings[-1].symbol)
        return bindings

    def _contents(self, slots: Any, examples: Any) -> Any:
        if isinstance(slots, Buffer):
            slots.sizes, slots.strides, _ = self.symbols.layout(examples)
            return self._context.stored(slots)
        if is_sequence(slots):
            return [self._contents(slot, example) for slot, example in zip(slots, examples, strict=True)]
        return slots
