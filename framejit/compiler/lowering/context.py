"""What a lowering builds with. It describes elements; the context decides what is stored and what is inlined."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch

from framejit.compiler import ops
from framejit.compiler.index import Expr, Index, Size, Var, at_most, dot, hint, product, symbol, var
from framejit.compiler.ir import Mode, Store
from framejit.compiler.layout import (
    Layout,
    Sizes,
    affine_strides,
    dense_strides,
    dim_order,
    extent,
    positions,
    same_strides,
    unravel,
)
from framejit.compiler.lowering.operand import Operand, Storage
from framejit.compiler.lowering.registry import LOWERINGS
from framejit.compiler.ops import Scalar, ScalarArgument, in_order
from framejit.compiler.program import Function, Loop, Program, TemplateNode
from framejit.compiler.schedule import Buffer, Call, Kind, Template, TemplateLaunch, View
from framejit.compiler.target import DeviceTarget

Number: TypeAlias = bool | int | float | Expr | ScalarArgument  # a Python number, perhaps known only at run time
Position: TypeAlias = tuple[Index, ...]

# A longer formula is stored, which bounds both a kernel's size and the work of inlining.
MAX_FORMULA_VALUES = 96
_LEAST_WORTH_A_CALL = _LEAST_WORTH_FREEING = 1 << 16  # elements


class Unsupported(Exception):
    """This call of an operator is left to ATen. Eager may reject it, and then ATen raises eager's own error."""


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


def variables(position: Iterable[Index]) -> tuple[Var, ...]:
    return tuple(at for at in position if isinstance(at, Var))


class Context:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.new_name: Callable[[], str]  # for a size symbol
        self.waiting: Callable[[], Iterable[Storage]] = tuple  # gives the formulas that later operators will read
        self._buffer_count = 0
        self._sizes_read: dict[Buffer, Size] = {}
        self._computed: dict[Hashable, Buffer] = {}
        self._launched: dict[Hashable, list[Buffer]] = {}
        self._checked: set[Hashable] = set()
        self._template_results: set[Buffer] = set()
        self._originals: dict[Buffer, Buffer] = {}  # of writable copies
        # The operator that is being lowered:
        self.results: Sequence[Layout] = ()  # as eager lays them out
        self.device = torch.device("cpu")
        self.target = DeviceTarget()
        self.is_inlined = False  # its one reader takes a formula
        self.name = ""
        self.operands: Sequence[Operand] = ()

    @property
    def operators(self) -> tuple[str, ...]:
        """The operator's name, after those of the formulas that it inlines."""
        inlined = [name for x in self.operands if x.storage.buffer is None for name in x.storage.operators]
        return tuple(dict.fromkeys([*inlined, self.name]))

    @property
    def result(self) -> Layout:
        return self.results[0]

    @property
    def is_worth_a_call(self) -> bool:
        return self.device.type == "cpu" and hint(product(self.result.sizes)) >= _LEAST_WORTH_A_CALL

    def require_fusion(self) -> None:
        """For a lowering that is slower than ATen's kernel: it must save a pass over memory, or a call's overhead."""
        require(not self.is_worth_a_call or self.is_inlined or not all(x.as_view() for x in self.operands))

    def number(self, number: Number, dtype: torch.dtype, *, checked: bool = False) -> Scalar:
        """A Python number in a dtype. With `checked`, eager raises if it does not fit."""
        if isinstance(number, (ScalarArgument, Expr)):
            value = ops.scalar(number) if isinstance(number, ScalarArgument) else ops.index(number)
            if checked:
                self.check((), lambda _: _fits(value, dtype))
            return ops.cast(value, dtype)
        require(isinstance(number, float) or (isinstance(number, int) and -(1 << 63) <= number < 1 << 63))
        if dtype.is_floating_point:
            require(not checked or not math.isfinite(number) or abs(number) <= torch.finfo(dtype).max)
        elif dtype != torch.bool and (checked or isinstance(number, float)):
            require(torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max)
        return ops.constant(number, dtype)

    def pointwise(self, element: Callable[[Position], Scalar], layout: Layout | None = None) -> Operand:
        """A tensor given by a formula, which is cast to the layout's dtype. By default it is the operator's result."""
        layout = layout or self.result
        empty = 0 in layout.sizes
        formula = ops.constant(0, layout.dtype) if empty else ops.cast(element(positions(layout.sizes)), layout.dtype)
        storage = Storage(layout, self.device, formula=formula, operators=self.operators)
        if len(storage.values) > MAX_FORMULA_VALUES:
            self.realize(storage)
        return storage.whole

    def inline(self, operator: Any, layout: Layout, *args: Any, **kwargs: Any) -> Operand:
        """Apply a lowering, or the one of an operator, with this result, as a step of something larger."""
        outer, self.results = self.results, [layout]
        try:
            return LOWERINGS.get(operator, operator)(self, *args, **kwargs)  # type: ignore[no-any-return]
        finally:
            self.results = outer

    def reshape(self, x: Operand, sizes: Sequence[Index]) -> Operand:
        layout = Layout.dense(sizes, x.dtype)
        contiguous = dense_strides(x.sizes)
        if same_strides(x.sizes, x.strides, contiguous) or 0 in x.sizes:
            return replace(x, sizes=layout.sizes, strides=layout.strides)
        own = positions(layout.sizes)
        address = dot(unravel(dot(own, layout.strides), x.sizes, contiguous), x.strides)
        if (strides := affine_strides(address, own, layout.strides)) is not None:
            return replace(x, sizes=layout.sizes, strides=strides)
        return self.pointwise(lambda index: x.load(unravel(dot(index, layout.strides), x.sizes, contiguous)), layout)

    def reused(self, x: Operand) -> Operand:
        """Say that each element will be read several times, so that it is computed only once."""
        storage = x.storage
        for part in () if storage.buffer else storage.parts:
            self.reused(part.whole)
        if storage.is_free_to_repeat:
            return x
        sizes, strides, dtype = storage.layout
        contiguous = Layout.dense(sizes, dtype)
        if same_strides(sizes, strides, contiguous.strides) or not self._follows_template(storage, contiguous):
            self.realize(storage)
        else:
            # Convolutions work on contiguous images. Eager's channels-last is restored only where it can be seen.
            buffer = self.realize(self.relaid(storage.whole, contiguous).storage)
            storage.read_from(buffer)
            self._template_results.add(buffer)
        return x

    def read_again(self, x: Operand) -> Operand:
        """Say that a few loops will each read all of it."""
        return x if x.storage.is_cheap and not x.storage.parts else self.reused(x)

    def _follows_template(self, storage: Storage, layout: Layout) -> bool:
        """Whether it reads a template's result, or what followed from one, in the order of this layout's dims."""
        read = storage.whole.strides_read(layout.strides)
        return dim_order(layout.strides) in (dim_order(steps) for x, steps in read if x in self._template_results)

    def realize(self, storage: Storage) -> Buffer:
        """Put a storage in memory, where all later readers find it."""
        if storage.buffer is None and storage.parts:
            storage.buffer = self._interleaved(storage)
        if storage.buffer is None:
            assert storage.formula
            require(all(value.op != "parameter" for value in storage.values))
            sizes, strides, _ = storage.layout
            index = positions(sizes)
            address = dot(index, strides)
            storage.buffer = self.compute(storage.layout, variables(index), (), address, storage.formula, storage)
        return storage.buffer

    def _interleaved(self, storage: Storage) -> Buffer:
        buffer, index = self.buffer(storage.layout, storage.device), positions(storage.layout.sizes)
        for side, part in enumerate(storage.parts):
            store = Store(buffer, 2 * dot(index, buffer.strides) + side, part.whole.load(index))
            self.add(Loop(variables(index), (), store, storage.device, storage.operators, is_piece=True))
        return buffer

    def compute(
        self,
        layout: Layout,
        parallel: tuple[Var, ...],
        reduced: tuple[Var, ...],
        address: Index,
        value: Scalar,
        origin: Storage | None = None,
    ) -> Buffer:
        """A buffer that one loop fills. Asking again for the same contents gives the same buffer."""
        device, operators = (origin.device, origin.operators) if origin else (self.device, self.operators)
        key = (layout, device, reduced, address, value)
        if key not in self._computed:
            buffer = self.buffer(layout, device)
            self.add(Loop(parallel, reduced, Store(buffer, address, value), device, operators))
            self._computed[key] = buffer
        return self._computed[key]

    def buffer(self, layout: Layout, device: torch.device | None = None, kind: Kind = Kind.ARENA) -> Buffer:
        self._buffer_count += 1
        return Buffer(f"b{self._buffer_count}", kind, layout.dtype, device or self.device, layout.sizes, layout.strides)

    def stored(self, buffer: Buffer) -> Operand:
        return Storage(Layout(buffer.sizes, buffer.strides, buffer.dtype), buffer.device, buffer).whole

    def shown_by(self, view: View) -> Operand:
        return Operand(self.stored(view.buffer).storage, view.sizes, view.strides, view.offset)

    def add(self, loop: Loop) -> None:
        if all(variable.size != 0 for variable in loop.parallel + loop.reduced):
            self.program.nodes.append(loop)

    def write(
        self,
        buffer: Buffer,
        index: Iterable[Index],
        address: Index,
        value: Scalar,
        mode: Mode = Mode.SET,
        colliding: Sequence[Var] = (),
        is_piece: bool = False,
    ) -> None:
        """Write into a buffer that nothing has read yet, once for each point of the variables in `index`."""
        parallel = tuple(variable for variable in variables(index) if variable not in colliding)
        store = Store(buffer, address, ops.cast(value, buffer.dtype), mode)
        original = self._originals.get(buffer)
        dims = parallel, tuple(colliding)
        self.add(Loop(*dims, store, buffer.device, self.operators, replaces=original, is_piece=is_piece))

    def copy_loop(self, x: Operand, buffer: Buffer) -> Loop:
        """A loop that fills the whole buffer from `x`."""
        index = positions(buffer.sizes)
        value = ops.constant(0, x.dtype) if 0 in x.sizes else x.load(index)
        operators = (x.storage.buffer is None and x.storage.operators) or ("copy",)
        return Loop(variables(index), (), Store(buffer, dot(index, buffer.strides), value), buffer.device, operators)

    def handover_loop(self, x: Operand, buffer: Buffer) -> Loop:
        """The same, for a buffer that may take over `x`'s memory instead."""
        loop, view = self.copy_loop(x, buffer), x.as_view()
        if view and fills(view, buffer) and (view.buffer.kind is Kind.ARENA or view.buffer in self.program.written):
            loop.copies = view.buffer
        return loop

    def updatable(self, x: Operand, source: Operand, address: Index | None = None) -> tuple[Buffer, Operand]:
        """A buffer with the result's layout that starts as `x`, and the source of an update to it, ready to load.

        The buffer takes over `x`'s memory if nothing needs that later. So a source that reads `x` is computed first,
        unless each of its elements reads only the `address` that it goes to.
        """
        buffer = self.buffer(self.result)
        if x.storage.is_undefined and 0 not in source.sizes:
            return buffer, source
        loop = self.handover_loop(x, buffer)
        if loop.copies:
            self._originals[buffer] = loop.copies
            if loop.is_costly_copy:
                self._read_early(loop.copies)
            values = in_order([source.load(positions(source.sizes))])
            if any(value.detail is loop.copies and value.index != address for value in values):
                source = self.relaid(source, Layout.dense(source.sizes, source.dtype))
                self.realize(source.storage)
        self.add(loop)
        return buffer, source

    def _read_early(self, buffer: Buffer) -> None:
        """Compute the small formulas that read a buffer now, or they would keep it from being updated in place."""
        for storage in self.waiting():
            is_small = 4 * hint(product(storage.layout.sizes)) <= hint(product(buffer.sizes))
            if is_small and any(value.detail is buffer for value in storage.values):
                self.realize(storage)

    def free_operands_of_formulas(self, coming: Sequence[Layout]) -> None:
        """Before more large results come, store each formula that keeps several alive, as a running sum does."""
        if all(hint(product(layout.sizes)) < _LEAST_WORTH_FREEING for layout in coming):
            return
        for storage in self.waiting():
            size = max(hint(product(storage.layout.sizes)), _LEAST_WORTH_FREEING)
            read = {value.detail for value in storage.values if value.op == "load"}
            if sum(x.kind is not Kind.INPUT and hint(product(x.sizes)) >= size for x in read) >= 2:
                self.realize(storage)

    def check(self, sizes: Sizes, condition: Callable[[Position], Scalar]) -> None:
        """Fail at run time, as eager would, unless the condition holds at every position. Nothing removes a check."""
        index = positions(sizes)
        holds = condition(index)
        if holds is not ops.TRUE and (index, holds) not in self._checked:
            self.add(Loop(variables(index), (), holds, self.device, ("check", self.name)))
            self._checked.add((index, holds))

    def check_size(self, size: Index) -> None:
        """Eager raises if this is negative."""
        require(not at_most(size, -1))
        self.check((), lambda _: ops.nonnegative(size))

    def read_size(self, count: Buffer, typical: int) -> Size:
        """The one element of a buffer, which is never negative, as a size."""
        if count not in self._sizes_read:
            size = self._sizes_read[count] = symbol(self.new_name(), 0, typical)
            self.program.nodes.append(Call(torch.ops.aten._local_scalar_dense.default, (count.whole,), {}, size))
            self.program.late.add(size)
        return self._sizes_read[count]

    def view(self, x: Operand, order: Sequence[int] | None = None, unit: Sequence[int] = ()) -> View:
        """`x` in memory: dense with the dims in `order`; or with stride 1 in one of the `unit` dims; or anyhow."""

        def suits(strides: Sizes) -> bool:
            if order is not None:
                return same_strides(x.sizes, strides, dense_strides(x.sizes, tuple(order)))
            return not unit or any(strides[dim] == 1 for dim in unit) or all(x.sizes[dim] == 1 for dim in unit)

        view = x.as_view()
        if view is None and suits(x.strides) and hint(x.numel) >= hint(x.storage.whole.numel):
            self.realize(x.storage)
            view = x.as_view()
        if view is None or not suits(view.strides):
            dims = list(dim_order(x.strides) if order is None else order)
            if order is None and unit:
                innermost = next((dim for dim in unit if x.sizes[dim] != 1), unit[0]) % x.rank
                dims.sort(key=lambda dim: dim == innermost)
            view = self.realize(self.relaid(x, Layout.dense(x.sizes, x.dtype, dims)).storage).whole
        return view if order is None else view._replace(strides=dense_strides(x.sizes, tuple(order)))

    def relaid(self, x: Operand, layout: Layout) -> Operand:
        """The same elements with other strides."""
        operators = (x.storage.buffer is None and x.storage.operators) or ("copy",)
        formula = ops.constant(0, x.dtype) if 0 in x.sizes else x.load(positions(layout.sizes))
        return Storage(layout, x.storage.device, formula=ops.cast(formula, layout.dtype), operators=operators).whole

    def template(
        self,
        template: Template,
        inputs: Sequence[View],
        outputs: Sequence[tuple[Any, ...]],
        functions: Sequence[Function] = (),
        epilogue: bool = True,
    ) -> list[Operand]:
        """Run a template. Each of `outputs` holds the arguments of `Layout.dense`."""
        layouts = tuple(Layout.dense(*output) for output in outputs)
        key = (template, tuple(inputs), layouts)
        if not functions and key in self._launched:  # derivatives repeat parts of the function that they are of
            self.operands = ()
            return [self.stored(buffer) for buffer in self._launched[key]]
        self.free_operands_of_formulas(layouts)
        buffers = [self.buffer(layout) for layout in layouts]
        if not functions:
            self._launched[key] = buffers
        views = tuple(buffer.whole for buffer in buffers)
        launch = TemplateLaunch(template, self.device, tuple(inputs), views, label=self.name)
        first = buffers[0]
        index = tuple(var(f"t{dim}", size) for dim, size in enumerate(first.sizes))
        store = Store(first, dot(index, first.strides), ops.parameter(0, first.dtype))
        loop = Loop(index, (), store, self.device, (self.name,)) if epilogue else None
        self.program.nodes.append(TemplateNode(launch, tuple(functions), loop))
        self.operands = ()
        self._template_results.update(buffers)
        return [self.stored(buffer) for buffer in buffers]


def _fits(number: Scalar, dtype: torch.dtype) -> Scalar:
    """Whether eager converts a float64 or an int64 to a dtype without raising."""
    is_float = number.dtype.is_floating_point
    holds_any_int = dtype.is_floating_point and torch.finfo(dtype).max > 1 << 63
    if dtype in (torch.bool, torch.float64, number.dtype) or (holds_any_int and not is_float):
        return ops.TRUE
    wide = ops.cast(number, torch.float64)
    if dtype.is_floating_point:
        magnitude = ops.apply("abs", wide)
        return ~((magnitude > torch.finfo(dtype).max) & (magnitude < math.inf))
    limits = torch.iinfo(dtype)
    # A negative int wraps around in an unsigned dtype.
    return (wide >= (limits.min if is_float or dtype.is_signed else -limits.max)) & (wide <= limits.max)


def fills(view: View, buffer: Buffer) -> bool:
    """Whether the view is all of its own buffer, with the layout of the given one."""
    source = view.buffer
    return (
        view.offset == 0
        and view.sizes == buffer.sizes
        and source.dtype == buffer.dtype
        and same_strides(view.sizes, view.strides, buffer.strides)
        and extent(source.sizes, source.strides) == extent(buffer.sizes, buffer.strides)
        and product(source.sizes) == product(buffer.sizes)
    )
