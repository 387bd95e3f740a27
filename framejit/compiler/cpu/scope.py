"""Evaluates the loop IR at one point of a loop nest, or at a vector of consecutive points."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from framejit.compiler import index as indexing
from framejit.compiler import ir, ops
from framejit.compiler.cpu import operations, vector_math
from framejit.compiler.cpu.builder import F64, I1, I32, I64, Int, LlvmValue, Type
from framejit.compiler.cpu.elements import convert, held_type, narrow, narrow_exact, stored_type, widen
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.index import Apply, Atom, Index, Indirect, Var, atoms
from framejit.support.dtypes import HALVES

CHECK_FAILED = 1
DENSE_STEPS = (-1, 1, 2, 3, 4)  # from lane to lane: whole vectors and shuffles beat a gather
_SUPPLIED = ("reduce", "scan", "parameter")
_SMALL = 1 << 30


class Lanes(NamedTuple):
    """The loop variable that differs from lane to lane."""

    variable: Var
    width: int
    mask: LlvmValue | None


def _is_small(index: Index) -> bool:
    """Whether it and all its parts fit 32 bits, which halves the size of a vector of them."""
    parts = [side for atom in atoms(index) if isinstance(atom, Apply) for side in (atom.left, atom.right)]
    return all(isinstance(end, int) and abs(end) < _SMALL for part in (index, *parts) for end in indexing.bounds(part))


def _is_from_a_byte(value: ops.Scalar) -> bool:
    """Half precision holds such a number exactly, so it needs no rounding."""
    return value.op == "cast" and value.args[0].dtype.itemsize == 1


class Scope:
    """The values known at one place in the code. A value is a scalar unless it differs from lane to lane.

    The kernel's pointers, sizes and scalars are the function's arguments, in that order, from `first_argument` on.
    """

    def __init__(self, k: KernelFunction, kernel: ir.Kernel, first_argument: int = 0) -> None:
        self.k, self.kernel = k, kernel
        self.lanes: Lanes | None = None
        self.values: dict[ops.Scalar, LlvmValue] = {}
        self._first_argument = first_argument
        first_size = first_argument + len(kernel.arguments)
        self._first_scalar = first_size + len(kernel.sizes)
        self._atoms: dict[Atom, LlvmValue] = {
            size: k.argument(first_size + n, I64) for n, size in enumerate(kernel.sizes)
        }

    # Moving inwards

    def at(self, variables: Mapping[Var, Int]) -> Scope:
        """An inner scope in which these variables have one value each."""
        inner = copy.copy(self)
        inner.values = dict(self.values)
        inner._atoms = self._atoms | {variable: self.k.value(value) for variable, value in variables.items()}
        return inner

    def along(self, variable: Var, start: Int, width: int, mask: LlvmValue | None = None) -> Scope:
        """An inner scope in which the variable runs over the lanes. Masked-off lanes touch no memory."""
        inner = self.at({variable: start})
        inner.lanes = Lanes(variable, width, mask)
        return inner

    def hoist(self) -> Scope:
        """Compute everything that can be known here, so that the loops further in do not repeat it."""
        for value in self.kernel.values:
            ready = value not in self.values and all(source in self.values for source in value.inputs)
            if ready and value.op not in _SUPPLIED and all(v in self._atoms for v in self.kernel.variables[value]):
                self.values[value] = self._compute(value)
        return self

    def supply(self, *parameters: LlvmValue) -> Scope:
        """Give the kernel's parameters their values."""
        self.values |= {value: parameters[value.detail] for value in self.kernel.values if value.op == "parameter"}
        return self

    # Values

    def value(self, wanted: ops.Scalar) -> LlvmValue:
        for value in ops.in_order([wanted], self.values):
            self.values[value] = self._compute(value)
        return self.values[wanted]

    def vector(self, wanted: ops.Scalar) -> LlvmValue:
        """The value in every lane, even if it is the same in all."""
        return self.k.splat(self.value(wanted), self.lanes.width if self.lanes else 1)

    def _compute(self, value: ops.Scalar) -> LlvmValue:
        k, args = self.k, [self.values[arg] for arg in value.args]
        match value.op, value.index:
            case "constant", _:
                return k.constant(value.detail, held_type(value.dtype))
            case "scalar", _:
                return k.argument(self._first_scalar + self.kernel.scalars.index(value.detail), F64)
            case "where", _:
                return k.select(*args)
            case "cast", _ if value.dtype in HALVES and _is_from_a_byte(value.args[0]):
                return args[0]
            case "cast", _:
                return convert(args[0], value.args[0].dtype, value.dtype)
            case "bitcast", _:
                stored = narrow(args[0], value.args[0].dtype)
                return widen(k.cast("bitcast", stored, stored_type(value.dtype)), value.dtype)
            case "exp", _ if operations.is_nonpositive(value.args[0]):
                return vector_math.exp_of_nonpositive(args[0])
            case op, None:
                return operations.apply(op, value.args[0].dtype, *args)
            case "index", index:
                return k.resize(self._in_each_lane(index), I64)
            case "nonnegative", index:
                return self._nonnegative(index)
        return widen(self.stored(value), value.dtype)

    # Indices

    def index(self, index: Index) -> LlvmValue:
        """As a scalar: its value in the first lane."""
        return self._polynomial(index, I64, None)

    def _in_each_lane(self, index: Index) -> LlvmValue:
        if self.lanes is None or self.lanes.variable not in self.kernel.variables_of(index):
            return self.index(index)
        return self._polynomial(index, I32 if _is_small(index) else I64, self.lanes)

    def _polynomial(self, index: Index, type: Type, lanes: Lanes | None) -> LlvmValue:
        sums = {False: self.k.constant(0, type), True: self.k.constant(0, type)}  # scalar terms, and vector terms
        for monomial, coefficient in indexing.terms(index):
            product = self.k.constant(coefficient, type)
            for atom in monomial:
                product *= self._atom(atom, type, lanes)
            sums[product.type.lanes > 1] += product
        return sums[True] + sums[False]

    def _atom(self, atom: Atom, type: Type, lanes: Lanes | None) -> LlvmValue:
        k = self.k
        if isinstance(atom, Indirect):
            return k.resize(self.value(atom.value), type)
        if not isinstance(atom, Apply):
            first = k.resize(self._atoms[atom], type)
            return first + k.vector(range(lanes.width), type) if lanes and atom is lanes.variable else first
        left, right = (self._polynomial(side, type, lanes) for side in (atom.left, atom.right))
        if atom.op in ("min", "max"):
            return (k.minimum if atom.op == "min" else k.maximum)(left, right)
        right = k.maximum(right, 1)  # a size may be zero where the result goes unused
        if indexing.at_most(0, atom.left):
            return left // right if atom.op == "//" else left % right
        sign = left >> (type.bits - 1)
        quotient = ((left ^ sign) // right) ^ sign
        return quotient if atom.op == "//" else left - quotient * right

    def _progression(self, index: Index) -> tuple[LlvmValue, Index] | None:
        """The first lane's index and the step from lane to lane, if that is constant."""
        if self._is_gathered(index):
            return None
        step = 0 if self.lanes is None else indexing.stride(index, self.lanes.variable)
        return None if step is None else (self.index(index), step)

    def _is_gathered(self, index: Index) -> bool:
        return any(self.value(value).type.lanes > 1 for value in ops.indirect_values(index))

    def _nonnegative(self, index: Index) -> LlvmValue:
        k = self.k
        first, step = self._progression(index) or (None, 0)
        if first is None or self.lanes is None or not isinstance(step, int) or not 0 < abs(step) < 1 << 20:
            return self._in_each_lane(index) >= 0
        if not _is_small(index):
            first = k.maximum(k.minimum(first, _SMALL), -_SMALL)
        return k.resize(first, I32) > k.vector([-1 - step * lane for lane in range(self.lanes.width)])

    # Memory

    def pointer(self, argument: ir.Argument) -> LlvmValue:
        return self.k.argument(self._first_argument + argument.position)

    def stored(self, load: ops.Scalar) -> LlvmValue:
        """What a load reads, in its form in memory."""
        assert load.index is not None
        k, index, pointer, element = self.k, load.index, self.pointer(load.detail), stored_type(load.dtype)
        condition = self.value(load.args[0]) if load.args else None
        first, step = self._progression(index) or (None, None)
        if first is not None and step == 0 and (condition is None or condition.type.lanes == 1):
            return k.load(pointer, element, first, condition)
        assert self.lanes is not None
        type, mask = element.of(self.lanes.width), self.lanes.mask
        if condition is not None:
            mask = k.splat(condition, type.lanes) if mask is None else mask & condition

        def read(mask: LlvmValue | None) -> list[LlvmValue]:
            if first is not None and isinstance(step, int) and step in DENSE_STEPS:
                return [self._load_dense(k.offset(pointer, first, element), type, step, mask)]
            return [self._gather(pointer, type, index, mask)]

        if mask is None or condition is None or (step in DENSE_STEPS and k.target.has_masked_loads(element.bytes)):
            return read(mask)[0]
        # A masked load is done lane by lane here, and most masks are all set or all clear.
        masked = mask
        with k.when(k.any(masked), [k.constant(0, type)]) as loaded:
            loaded.values = k.branch(k.any(~masked), lambda: read(masked), lambda: read(None))
        return loaded.values[0]

    def _gather(self, pointer: LlvmValue, type: Type, index: Index, mask: LlvmValue | None) -> LlvmValue:
        """Where a division has long periods, as after a reshape or a roll, most vectors lie within one of them."""
        assert self.lanes is not None
        k = self.k

        def lane_by_lane() -> list[LlvmValue]:
            return [k.load(pointer, type, k.splat(self._in_each_lane(index), type.lanes), mask)]

        def whole() -> list[LlvmValue]:
            if step == 0:
                return [k.splat(k.load(pointer, type.of(1), self.index(index)), type.lanes)]
            return [k.load(pointer, type, self.index(index), mask)]

        piecewise = None if self._is_gathered(index) else stride_between_jumps(index, self.lanes.variable)
        step, divisions = piecewise or (None, [])
        periods = [self.index(division.right) for division in divisions]
        if step not in ((0, 1) if mask is None else (1,)) or any((period < type.lanes).constant for period in periods):
            return lane_by_lane()[0]
        within = k.constant(True, I1)
        for division, period in zip(divisions, periods, strict=True):
            within &= self.index(division.left % division.right) + type.lanes <= period
        return k.branch(within, whole, lane_by_lane)[0]

    def _load_dense(self, address: LlvmValue, type: Type, step: int, mask: LlvmValue | None) -> LlvmValue:
        """Load by whole vectors, none of which reaches past the first or the last element wanted."""
        k, width = self.k, type.lanes
        if step == 1 or width == 1:
            return k.load(address, type, 0, mask)

        def window(start: int) -> LlvmValue:
            if mask is None:
                return k.load(address, type, start)
            lanes = [(start + n) // step if (start + n) % step == 0 else width for n in range(width)]
            return k.load(address, type, start, k.shuffle(mask, k.constant(0, mask.type), lanes))

        if step == -1:
            backwards = window(1 - width)
            return k.shuffle(backwards, backwards, range(width)[::-1])
        last = (width - 1) * (step - 1)
        result = k.constant(0, type)
        for start in (*range(0, last, width), last):
            wanted = (lane * step - start for lane in range(width))
            lanes = [width + position if 0 <= position < width else lane for lane, position in enumerate(wanted)]
            result = k.shuffle(result, window(start), lanes)
        return result

    def finish(self, stores: Sequence[ir.Store], checks: Sequence[ops.Scalar] = ()) -> None:
        """Do the stores and checks, after all loads, since a kernel may overwrite the element that it reads."""
        for value in ir.roots(stores, checks):
            self.value(value)
        mask = self.lanes.mask if self.lanes else None
        for check in checks:
            failed = ~self.values[check]
            self.k.fail_if(failed if mask is None else failed & mask, CHECK_FAILED)
        for store in self._store_interleaved(stores):
            self.store(store, self.vector(store.value))

    def _store_interleaved(self, stores: Sequence[ir.Store]) -> list[ir.Store]:
        """Do those strided stores that together fill a stretch of memory, by whole vectors. Gives the others."""
        k, lanes = self.k, self.lanes
        if lanes is None or lanes.width == 1 or any(store.mode is not ir.Mode.SET for store in stores):
            return list(stores)
        left = {(store.target, store.address): store for store in stores}
        for store in stores:
            first, step = self._progression(store.address) or (None, None)
            if first is None or not isinstance(step, int) or step < 2 or step not in DENSE_STEPS:
                continue
            places = [(store.target, store.address + offset) for offset in range(step)]
            if all(place in left for place in places):
                parts = [narrow_exact(self.vector(left.pop(place).value), store.target.dtype) for place in places]
                mask = None if lanes.mask is None else k.interleave([lanes.mask] * step)
                k.store(k.interleave(parts), self.pointer(store.target), first, mask)
        return list(left.values())

    def store(self, store: ir.Store, value: LlvmValue) -> None:
        k, mask = self.k, self.lanes.mask if self.lanes else None
        first, step = self._progression(store.address) or (None, None)
        dense = first is not None and step == 1
        index = first if first is not None and dense else k.splat(self._in_each_lane(store.address), value.type.lanes)
        may_collide = not dense and self.lanes is not None and self.lanes.variable in self.kernel.reduced
        if store.mode.combiner and may_collide:
            for lane in range(value.type.lanes):
                active = None if mask is None else k.extract(mask, lane)
                self._write(store, k.extract(value, lane), k.extract(index, lane), active)
        else:
            self._write(store, value, index, mask)

    def _write(self, store: ir.Store, value: LlvmValue, index: LlvmValue, mask: LlvmValue | None) -> None:
        pointer, dtype = self.pointer(store.target), store.target.dtype
        if store.mode.combiner:
            old = widen(self.k.load(pointer, stored_type(dtype).of(value.type.lanes), index, mask), dtype)
            stored = narrow(operations.apply(store.mode.combiner, dtype, old, value), dtype)
        else:
            stored = narrow_exact(value, dtype)
        self.k.store(stored, pointer, index, mask)


def stride_between_jumps(index: Index, variable: Var) -> tuple[int, list[Apply]] | None:
    """For an index with `//` or `%`: its stride while none of the listed divisions moves on to its next quotient."""
    total, divisions = 0, []
    for monomial, coefficient in indexing.terms(index):
        for atom in (atom for atom in monomial if variable in atom.atoms):
            step = 1
            if isinstance(atom, Apply):
                inner = stride_between_jumps(atom.left, variable)
                is_by_fixed_divisor = atom.op in ("//", "%") and variable not in atoms(atom.right)
                if inner is None or inner[0] not in (0, 1) or not is_by_fixed_divisor:
                    return None
                divisions += inner[1] + [atom] * inner[0]
                step = inner[0] if atom.op == "%" else 0
            if step and len(monomial) > 1:
                return None
            total += step * coefficient
    return total, divisions
