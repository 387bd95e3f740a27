"""Writes the body of one LLVM function as text.

No LLVM pass runs on the result, so the builder itself folds integer constants and reuses equal pure instructions.
Python numbers take the type of the other operand, and a scalar beside a vector is broadcast.
"""

from __future__ import annotations

import contextlib
import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from framejit.compiler.cpu.target import Target

_NAMED_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64, "ptr": 64}  # an integer's name says how many it has


class Type(NamedTuple):
    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    def of(self, lanes: int) -> Type:
        return Type(self.element, lanes)

    @property
    def bits(self) -> int:
        return _NAMED_BITS.get(self.element) or int(self.element[1:])

    @property
    def bytes(self) -> int:
        """The size of one element."""
        return self.bits // 8

    @property
    def is_float(self) -> bool:
        return self.element in ("half", "float", "double")

    @property
    def as_integer(self) -> Type:
        return Type(f"i{self.bits}", self.lanes)

    @property
    def suffix(self) -> str:
        """How the type is spelled in the name of an intrinsic."""
        element = "p0" if self.element == "ptr" else f"f{self.bits}" if self.is_float else self.element
        return element if self.lanes == 1 else f"v{self.lanes}{element}"


I1, I8, I16, I32, I64 = Type("i1"), Type("i8"), Type("i16"), Type("i32"), Type("i64")
F16, F32, F64, PTR = Type("half"), Type("float"), Type("double"), Type("ptr")

Operand: TypeAlias = "LlvmValue | int | float"
Int: TypeAlias = "LlvmValue | int"  # a size or an index: a scalar i64, or a number known while compiling
_Side: TypeAlias = "Callable[[], Sequence[LlvmValue] | None]"  # writes one side of a branch, and may give values


def _arithmetic(integer: str, floating: str, *, swapped: bool = False) -> Callable[[LlvmValue, Operand], LlvmValue]:
    def method(self: LlvmValue, other: Operand) -> LlvmValue:
        name = floating if self.type.is_float else integer
        return self.builder.binary(name, other, self) if swapped else self.builder.binary(name, self, other)

    return method


def _comparison(integer: str, floating: str) -> Callable[[LlvmValue, Operand], LlvmValue]:
    return lambda self, other: self.builder.compare(floating if self.type.is_float else integer, self, other)


class LlvmValue:
    """An SSA value. Integers are signed; `//` and `%` are for indices, which are never negative."""

    __slots__ = ("builder", "constant", "name", "type")

    def __init__(self, builder: LlvmBuilder, type: Type, name: str, constant: float | None = None) -> None:
        self.builder = builder
        self.type = type
        self.name = name
        self.constant = constant  # the number in every lane, if it is known

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth while compiling; use the builder's when or select")

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("sdiv", "fdiv"), _arithmetic("sdiv", "fdiv", swapped=True)
    __floordiv__, __rfloordiv__ = _arithmetic("udiv", ""), _arithmetic("udiv", "", swapped=True)
    __mod__, __rmod__ = _arithmetic("urem", ""), _arithmetic("urem", "", swapped=True)
    __and__, __or__, __xor__ = _arithmetic("and", ""), _arithmetic("or", ""), _arithmetic("xor", "")
    __lshift__, __rshift__ = _arithmetic("shl", ""), _arithmetic("ashr", "")
    __lt__, __le__ = _comparison("slt", "olt"), _comparison("sle", "ole")
    __gt__, __ge__ = _comparison("sgt", "ogt"), _comparison("sge", "oge")
    eq, ne = _comparison("eq", "oeq"), _comparison("ne", "une")

    def __neg__(self) -> LlvmValue:
        return self.builder.pure(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> LlvmValue:
        return self ^ -1


@dataclass
class Carried:
    """Values that pass through a loop or a branch: read `values` inside, assign it, and read it again afterwards."""

    values: list[LlvmValue]


@dataclass
class LlvmLoop(Carried):
    index: LlvmValue


_FOLDS: dict[str, Callable[[int, int], int]] = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "udiv": operator.floordiv, "urem": operator.mod},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor, "smin": min, "smax": max},
    **{"slt": operator.lt, "sle": operator.le, "sgt": operator.gt, "sge": operator.ge},
    **{"eq": operator.eq, "ne": operator.ne},
}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "udiv": 1, "and": -1, "or": 0, "xor": 0, "shl": 0}


def _fold(name: str, left: LlvmValue, right: LlvmValue) -> int | None:
    if left.constant is None or right.constant is None or name not in _FOLDS:
        return None
    if name in ("udiv", "urem") and (left.constant < 0 or right.constant <= 0):
        return None
    return _FOLDS[name](int(left.constant), int(right.constant))


def _float_literal(number: float, element: str) -> str:
    code = {"half": "e", "float": "f", "double": "d"}[element]
    try:
        (number,) = struct.unpack(code, struct.pack(code, number))
    except OverflowError:
        number *= float("inf")
    return "0x" + struct.pack(">d", number).hex()


class LlvmBuilder:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.lines: list[str] = []
        self.prologue: list[str] = []  # the start of the entry block
        self.declarations: dict[str, str] = {}
        self._block = "entry"
        self._count = 0
        self._known: dict[str, LlvmValue] = {}  # pure instructions that dominate the current position
        self._lane_counts: dict[str, int] = {}  # of the constant masks that `first_lanes` has made

    # Instructions

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def emit(self, type: Type, instruction: str) -> LlvmValue:
        name = self._fresh("%v")
        self.lines.append(f"  {name} = {instruction}")
        return LlvmValue(self, type, name)

    def pure(self, type: Type, instruction: str) -> LlvmValue:
        known = self._known.get(instruction)
        if known is None:
            known = self._known[instruction] = self.emit(type, instruction)
        return known

    def _call(self, name: str, result: Type | str, arguments: Sequence[LlvmValue]) -> str:
        if name not in self.declarations:
            self.declarations[name] = f"declare {result} @{name}({', '.join(str(a.type) for a in arguments)})"
        return f"call {result} @{name}({', '.join(map(str, arguments))})"

    def call(self, name: str, result: Type, *arguments: LlvmValue) -> LlvmValue:
        """Call a pure function: an intrinsic by its full name, or one of the C library's."""
        return self.pure(result, self._call(name, result, arguments))

    def intrinsic(self, name: str, *operands: Operand) -> LlvmValue:
        """An intrinsic whose operands and result share one type, such as `sqrt`, `fabs` or `floor`."""
        values = self.unify(*operands)
        return self.call(f"llvm.{name}.{values[0].type.suffix}", values[0].type, *values)

    # Constants and conversions

    def constant(self, number: float, type: Type = I64) -> LlvmValue:
        if type.is_float:
            literal = _float_literal(float(number), type.element)
        else:
            half = 1 << (type.bits - 1)
            number = (int(number) + half) % (2 * half) - half
            literal = ("true" if number else "false") if type.bits == 1 else str(number)
        return LlvmValue(self, type, literal if type.lanes == 1 else f"splat ({type.element} {literal})", number)

    def vector(self, numbers: Sequence[float], element: Type = I32) -> LlvmValue:
        if len(numbers) == 1:
            return self.constant(numbers[0], element.of(1))
        items = ", ".join(str(self.constant(number, element.of(1))) for number in numbers)
        return LlvmValue(self, element.of(len(numbers)), f"<{items}>")

    def value(self, operand: Operand, type: Type = I64) -> LlvmValue:
        return operand if isinstance(operand, LlvmValue) else self.constant(operand, type)

    def unify(self, *operands: Operand) -> list[LlvmValue]:
        """The operands as values of one type."""
        type = None
        for operand in operands:
            if isinstance(operand, LlvmValue):
                if type is not None and operand.type.element != type.element:
                    raise TypeError(f"operands of types {type} and {operand.type}")
                if type is None or operand.type.lanes > type.lanes:
                    type = operand.type
        type = type or I64
        return [self.splat(self.value(operand, type), type.lanes) for operand in operands]

    def splat(self, value: LlvmValue, lanes: int) -> LlvmValue:
        if value.type.lanes == lanes:
            return value
        if value.type.lanes != 1:
            raise TypeError(f"{value.type} where {lanes} lanes are needed")
        type = value.type.of(lanes)
        if value.constant is not None:
            return self.constant(value.constant, type)
        first = self.pure(type, f"insertelement {type} poison, {value}, i64 0")
        return self.pure(type, f"shufflevector {first}, {type} poison, <{lanes} x i32> zeroinitializer")

    def cast(self, instruction: str, value: LlvmValue, element: Type) -> LlvmValue:
        """Convert each lane with an LLVM cast such as `bitcast`, `sext`, `fpext` or `sitofp`."""
        type = element.of(value.type.lanes)
        return value if type == value.type else self.pure(type, f"{instruction} {value} to {type}")

    def reinterpret(self, vector: LlvmValue, element: Type) -> LlvmValue:
        """The same bits, as lanes of another width."""
        type = element.of(vector.type.lanes * vector.type.bits // element.bits)
        return vector if type == vector.type else self.pure(type, f"bitcast {vector} to {type}")

    def resize(self, value: LlvmValue, element: Type, *, signed: bool = True) -> LlvmValue:
        """Widen or narrow an integer, or a float."""
        narrows = element.bits < value.type.bits
        if value.type.is_float:
            return self.cast("fptrunc" if narrows else "fpext", value, element)
        if value.constant is not None and signed:
            return self.constant(value.constant, element.of(value.type.lanes))
        return self.cast("trunc" if narrows else "sext" if signed else "zext", value, element)

    # Arithmetic

    def binary(self, name: str, left: Operand, right: Operand) -> LlvmValue:
        left, right = self.unify(left, right)
        if not name:
            raise TypeError(f"the operator is not defined on {left.type}")
        if (folded := _fold(name, left, right)) is not None:
            return self.constant(folded, left.type)
        if left.constant is not None and name in ("add", "mul", "and", "or"):
            left, right = right, left
        if right.constant is not None and right.constant == _NEUTRAL.get(name):
            return left
        if (name, right.constant) in (("mul", 0), ("and", 0), ("urem", 1)):
            return self.constant(0, left.type)
        return self.pure(left.type, f"{name} {left}, {right.name}")

    def compare(self, predicate: str, left: Operand, right: Operand) -> LlvmValue:
        left, right = self.unify(left, right)
        type = I1.of(left.type.lanes)
        if (folded := _fold(predicate, left, right)) is not None:
            return self.constant(folded, type)
        return self.pure(type, f"{'fcmp' if left.type.is_float else 'icmp'} {predicate} {left}, {right.name}")

    def select(self, condition: LlvmValue, chosen: Operand, otherwise: Operand) -> LlvmValue:
        chosen, otherwise = self.unify(chosen, otherwise)
        lanes = max(condition.type.lanes, chosen.type.lanes)
        chosen, otherwise = self.splat(chosen, lanes), self.splat(otherwise, lanes)
        if condition.constant is not None:
            return chosen if condition.constant else otherwise
        return self.pure(chosen.type, f"select {condition}, {chosen}, {otherwise}")

    def fma(self, left: Operand, right: Operand, addend: Operand) -> LlvmValue:
        """`left * right + addend`, rounded once wherever the processor can."""
        return self.intrinsic("fmuladd", left, right, addend)

    def minimum(self, left: Operand, right: Operand) -> LlvmValue:
        """For floats, `right` where either is NaN: one instruction on x86."""
        return self._extreme("smin", "olt", left, right)

    def maximum(self, left: Operand, right: Operand) -> LlvmValue:
        """For floats, `right` where either is NaN: one instruction on x86."""
        return self._extreme("smax", "ogt", left, right)

    def _extreme(self, name: str, predicate: str, left: Operand, right: Operand) -> LlvmValue:
        left, right = self.unify(left, right)
        if left.type.is_float:
            return self.select(self.compare(predicate, left, right), left, right)
        folded = _fold(name, left, right)
        return self.intrinsic(name, left, right) if folded is None else self.constant(folded, left.type)

    # Lanes

    def shuffle(self, first: LlvmValue, second: LlvmValue, lanes: Sequence[int]) -> LlvmValue:
        """Pick lanes from the concatenation of two vectors."""
        if len(lanes) == 1:
            source, lane = divmod(lanes[0], first.type.lanes)
            return self.extract((first, second)[source], lane)
        return self.pure(first.type.of(len(lanes)), f"shufflevector {first}, {second}, {self.vector(lanes)}")

    def extract(self, vector: LlvmValue, lane: Int) -> LlvmValue:
        if vector.type.lanes == 1:
            return vector
        return self.pure(vector.type.of(1), f"extractelement {vector}, {self.value(lane)}")

    def pack(self, scalars: Sequence[LlvmValue]) -> LlvmValue:
        if len(scalars) == 1:
            return scalars[0]
        type = scalars[0].type.of(len(scalars))
        vector = LlvmValue(self, type, "poison")
        for lane, scalar in enumerate(scalars):
            vector = self.pure(type, f"insertelement {vector}, {scalar}, i64 {lane}")
        return vector

    def interleave(self, vectors: Sequence[LlvmValue]) -> LlvmValue:
        """The first lanes of two to four vectors, then their second lanes, and so on."""
        width = vectors[0].type.lanes
        pairs = vectors[:2], vectors[2:] or vectors
        low, high = (self.shuffle(pair[0], pair[-1], range(2 * width)) for pair in pairs)
        return self.shuffle(low, high, [part * width + lane for lane in range(width) for part in range(len(vectors))])

    def halves(self, vector: LlvmValue) -> tuple[LlvmValue, LlvmValue]:
        lanes = range(vector.type.lanes)
        middle = len(lanes) // 2
        return self.shuffle(vector, vector, lanes[:middle]), self.shuffle(vector, vector, lanes[middle:])

    def reduce(
        self, vector: LlvmValue, combine: Callable[[LlvmValue, LlvmValue], LlvmValue] = operator.add
    ) -> LlvmValue:
        """Combine all lanes, pairwise, into a scalar."""
        while vector.type.lanes > 1:
            vector = combine(*self.halves(vector))
        return vector

    def any(self, mask: LlvmValue) -> LlvmValue:
        return mask if mask.type.lanes == 1 else self.call(f"llvm.vector.reduce.or.{mask.type.suffix}", I1, mask)

    def first_lanes(self, count: Int, lanes: int) -> LlvmValue:
        """A mask of the first `count` lanes. A count may be negative, or more than there are lanes."""
        count = self.value(count)
        if count.constant is None:
            return self.vector(range(lanes)) < self.resize(self.maximum(self.minimum(count, lanes), 0), I32)
        if 0 < count.constant < lanes:
            mask = self.vector([lane < count.constant for lane in range(lanes)], I1)
            self._lane_counts[mask.name] = int(count.constant)
            return mask
        return self.constant(count.constant > 0, I1.of(lanes))

    def transpose(self, rows: Sequence[LlvmValue]) -> list[LlvmValue]:
        """Transpose a square block of vectors, by shuffles that are single instructions on x86 and Arm."""
        rows, lanes = list(rows), len(rows)
        group = min(lanes, 128 // rows[0].type.bits)
        zipped = [lane // group * group + lane % group // 2 + lanes * (lane & 1) for lane in range(lanes)]
        for _ in range(group.bit_length() - 1):  # transposes each block of 128 bits
            pairs = [(rows[row], rows[row + group // 2]) for row in range(lanes) if row % group < group // 2]
            rows = [self.shuffle(*pair, [lane + half for lane in zipped]) for pair in pairs for half in (0, group // 2)]
        for width in (group << shift for shift in range((lanes // group).bit_length() - 1)):  # moves the blocks
            low = [lane + (lanes - width if lane & width else 0) for lane in range(lanes)]
            for upper in (row for row in range(lanes) if not row & width):
                pair = rows[upper], rows[upper + width]
                rows[upper] = self.shuffle(*pair, low)
                rows[upper + width] = self.shuffle(*pair, [lane + width for lane in low])
        return rows

    # Memory. Addresses need only the alignment of one element.

    def offset(self, pointer: LlvmValue, index: Int, element: Type = I8) -> LlvmValue:
        """The address `index` elements further on; a vector of indices gives a vector of addresses."""
        index = self.value(index)
        if index.constant == 0 and index.type.lanes == 1:
            return pointer
        return self.pure(PTR.of(index.type.lanes), f"getelementptr {element.element}, {pointer}, {index}")

    def load(self, pointer: LlvmValue, type: Type, index: Int = 0, mask: LlvmValue | None = None) -> LlvmValue:
        """Load at `index` elements past `pointer`, gathering if it is a vector. Masked-off lanes are zero."""
        address = self.offset(pointer, index, type)
        if address.type.lanes == 1 and (mask is None or mask.constant):
            return self.emit(type, f"load {type}, {address}, align {type.bytes}")
        if type.lanes == 1:
            assert mask is not None
            with self.when(mask, [self.constant(0, type)]) as loaded:
                loaded.values = [self.load(address, type)]
            return loaded.values[0]
        if address.type.lanes == 1 and mask is not None and type.bytes >= 4 and self.target.machine.masks_are_vectors:
            return self._load_by_avx(address, type, self._mask(mask, type))
        name = "load" if address.type.lanes == 1 else "gather"
        arguments = [address, self.constant(type.bytes, I32), self._mask(mask, type), self.constant(0, type)]
        return self.emit(type, self._call(f"llvm.masked.{name}.{type.suffix}.{address.type.suffix}", type, arguments))

    def _load_by_avx(self, address: LlvmValue, type: Type, mask: LlvmValue) -> LlvmValue:
        """LLVM 22 loads lanes that are masked off, if it splits a mask itself and one part turns out constant."""
        size, lanes = type.lanes * type.bytes, type.lanes
        if size < 16:
            wide = self._load_by_avx(address, type.of(4), self.shuffle(mask, self.constant(0, mask.type), range(4)))
            return self.shuffle(wide, wide, range(lanes))
        if size > 32:
            starts, half = (address, self.offset(address, size // 2)), type.of(lanes // 2)
            low, high = map(self._load_by_avx, starts, (half, half), self.halves(mask))
            return self.shuffle(low, high, range(lanes))
        floats = (F32 if type.bytes == 4 else F64).of(lanes)
        name = f"llvm.x86.avx.maskload.{'ps' if type.bytes == 4 else 'pd'}{'.256' if size == 32 else ''}"
        loaded = self.emit(floats, self._call(name, floats, [address, self.resize(mask, type.as_integer)]))
        return self.cast("bitcast", loaded, type)

    def store(self, value: LlvmValue, pointer: LlvmValue, index: Int = 0, mask: LlvmValue | None = None) -> None:
        """Store at `index` elements past `pointer`; if it is a vector, scatter from the first lane to the last."""
        type = value.type
        address = self.offset(pointer, index, type)
        if address.type.lanes == 1 and (mask is None or mask.constant):
            self.lines.append(f"  store {value}, {address}, align {type.bytes}")
        elif address.type.lanes == 1 and mask is not None and (count := self._lane_counts.get(mask.name)):
            # Plain stores of the pieces are much faster than a masked one on some processors.
            for width in (1 << bit for bit in range(count.bit_length()) if count >> bit & 1):
                first = count & -2 * width
                self.store(self.shuffle(value, value, range(first, first + width)), address, first)
        elif type.lanes == 1:
            assert mask is not None
            with self.when(mask):
                self.store(value, address)
        else:
            kind = "store" if address.type.lanes == 1 else "scatter"
            name = f"llvm.masked.{kind}.{type.suffix}.{address.type.suffix}"
            arguments = [value, address, self.constant(type.bytes, I32), self._mask(mask, type)]
            self.lines.append("  " + self._call(name, "void", arguments))

    def _mask(self, mask: LlvmValue | None, type: Type) -> LlvmValue:
        return self.constant(True, I1.of(type.lanes)) if mask is None else self.splat(mask, type.lanes)

    def prefetch(self, address: LlvmValue, *, level: int = 1) -> None:
        """Ask for a line to be brought into the cache of that level. Any address is safe."""
        options = [self.constant(number, I32) for number in (0, 4 - level, 1)]  # for reading, and of data
        self.lines.append("  " + self._call("llvm.prefetch.p0", "void", [address, *options]))

    def stack(self, size: int) -> LlvmValue:
        """`size` bytes on the stack, aligned to a cache line."""
        name = self._fresh("%stack")
        self.prologue.append(f"  {name} = alloca [{size} x i8], align 64")
        return LlvmValue(self, PTR, name)

    # Control flow

    def _enter(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self._block = block

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        outer = len(self._known)
        yield
        while len(self._known) > outer:
            self._known.popitem()

    def _merge(self, *incoming: tuple[str, Sequence[LlvmValue]]) -> list[LlvmValue]:
        merged = []
        for values in zip(*(values for _, values in incoming), strict=True):
            sources = ", ".join(f"[{v.name}, %{block}]" for v, (block, _) in zip(values, incoming, strict=True))
            merged.append(self.emit(values[0].type, f"phi {values[0].type} {sources}"))
        return merged

    @contextlib.contextmanager
    def loop(self, start: Int, stop: Int, step: Int = 1, carried: Sequence[LlvmValue] = ()) -> Iterator[LlvmLoop]:
        """`for index in range(start, stop, step)`, with a positive step."""
        start, stop, step = self.unify(start, stop, step)
        runs = start < stop
        if runs.constant and (start + step >= stop).constant:
            yield LlvmLoop(list(carried), start)
            return
        before, body, after = self._block, self._fresh("loop"), self._fresh("after")
        self.lines.append(f"  br label %{body}" if runs.constant else f"  br {runs}, label %{body}, label %{after}")
        self._enter(body)
        head = len(self.lines)
        initial = [start, *carried]
        current = [self.emit(value.type, "") for value in initial]
        loop = LlvmLoop(current[1:], current[0])
        with self._scope():
            yield loop
            following = [self.emit(I64, f"add nsw {loop.index}, {step.name}"), *loop.values]
            self.lines.append(f"  br {following[0] < stop}, label %{body}, label %{after}")
        last = self._block
        for line, (first, later) in enumerate(zip(initial, following, strict=True), head):
            self.lines[line] += f"phi {first.type} [{first.name}, %{before}], [{later.name}, %{last}]"
        self._enter(after)
        if not runs.constant:
            loop.values = self._merge((before, carried), (last, loop.values))

    @contextlib.contextmanager
    def when(self, condition: LlvmValue, carried: Sequence[LlvmValue] = (), *, rare: bool = False) -> Iterator[Carried]:
        """`if condition:`. The carried values stay as they were if it is false."""
        branch = Carried(list(carried))
        if condition.constant:
            yield branch
            return
        before, body, after = self._block, self._fresh("then"), self._fresh("after")
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rare else ""
        self.lines.append(f"  br {condition}, label %{body}, label %{after}{weights}")
        self._enter(body)
        with self._scope():
            yield branch
        last = self._block
        self.lines.append(f"  br label %{after}")
        self._enter(after)
        branch.values = self._merge((before, carried), (last, branch.values))

    def branch(self, condition: LlvmValue, then: _Side, otherwise: _Side) -> list[LlvmValue]:
        """`then() if condition else otherwise()`; only the side taken is written if the condition is constant."""
        if condition.constant is not None:
            return list((then() if condition.constant else otherwise()) or ())
        blocks, after = (self._fresh("then"), self._fresh("else")), self._fresh("after")
        self.lines.append(f"  br {condition}, label %{blocks[0]}, label %{blocks[1]}")
        incoming = []
        for block, side in zip(blocks, (then, otherwise), strict=True):
            self._enter(block)
            with self._scope():
                values = side() or ()
            incoming.append((self._block, values))
            self.lines.append(f"  br label %{after}")
        self._enter(after)
        return self._merge(*incoming)

    def return_if(self, condition: LlvmValue) -> None:
        if condition.constant == 0:
            return
        leave, stay = self._fresh("leave"), self._fresh("stay")
        self.lines += [f"  br {condition}, label %{leave}, label %{stay}", f"{leave}:", "  ret void"]
        self._enter(stay)

    def vector_steps(
        self, start: Int, stop: Int, lanes: int, carried: Carried | None = None
    ) -> Iterator[tuple[LlvmValue, LlvmValue | None]]:
        """A loop by vectors, for Python's `for`. Each step gives an index and a mask.

        The body of the `for` is written once for the whole vectors, with no mask, and once more for a masked tail.
        """
        start, stop = self.unify(start, stop)
        left_over = (stop - start) % lanes
        whole, carried = stop - left_over, carried or Carried([])
        if (start < whole).constant != 0:
            with self.loop(start, whole, lanes, carried.values) as loop:
                carried.values = loop.values
                yield loop.index, None
                loop.values = carried.values
            carried.values = loop.values
        if left_over.constant != 0:
            with self.when(left_over > 0, carried.values) as tail:
                yield whole, self.first_lanes(left_over, lanes)
                tail.values = carried.values
            carried.values = tail.values
