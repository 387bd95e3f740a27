"""Writes down the steps that tracing one layer takes, so that `layers.py` can take them again for the next.

A step is a call of a function that is marked `@step`, such as reading an attribute's dict or adding an operator. The
journal keeps where its operands came from, and what the interpreter could see of its result. If the same steps give
results that look the same for another layer, interpreting its bytecode would have led to just those steps.

That holds only if older values are examined through steps alone. So a guard that is added outside a step fixes the
object that it is about, and any other use of an older value outside a step ends the journal.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections import Counter
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import torch

from framejit.guards.sources import Computed, Slot, Source
from framejit.support.nested import leaves
from framejit.tracer.frame import Frame
from framejit.tracer.inferences import Inference, Inferences
from framejit.variables import (
    ABSENT,
    FALSE,
    NONE,
    NULL,
    TRUE,
    ClassValue,
    Constant,
    DictValue,
    ListValue,
    Object,
    ObjectKey,
    OpenKey,
    ScalarValue,
    SetValue,
    TensorValue,
    TupleValue,
    Unread,
    Value,
)

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

_SINGLETONS = frozenset({NONE, TRUE, FALSE, ABSENT, NULL})
_CONTAINERS = (TupleValue, ListValue, DictValue)
_KNOWN_KINDS = frozenset({Unread, ScalarValue, Object, TensorValue, ClassValue, SetValue, *_CONTAINERS})
_PARTS = ("fields", "written_fields", "items", "entries")
_EQUAL_BY_VALUE = (int, str, bytes, range)


class JournalOwner(Protocol):
    """What is needed of the tracer."""

    journal: Journal | None
    frames: list[Frame]
    resumable_depth: int
    nesting: int
    step: int
    work: int
    writes: int
    created: int

    @property
    def changed(self) -> Container[Object]: ...

    @property
    def is_ordinary(self) -> bool: ...


class Registers(list[Value]):
    """The trackers that a layer has come by so far, in the order of its journal's."""

    def __init__(self, tx: JournalOwner, layer: Layer) -> None:
        self.tx, self.first_step = tx, tx.step
        self.held = set(layer.fixed)  # these too, which no new tracker may turn out to be


Operand = Callable[[Registers], Any]
Test = Callable[[Registers, Any], bool]  # it also puts new trackers into registers


class Moment(NamedTuple):
    """Where the interpreter stood, counted from the layer's call."""

    frames: list[Frame]  # copies, which serve only to tell the place
    resumable_depth: int
    nesting: int
    step: int
    work: int


class JournalStep(NamedTuple):
    moment: Moment
    function: Callable[..., Any]
    operands: list[Operand]
    looks_the_same: Test
    inference: Inference | None = None


class Layer(NamedTuple):
    """A finished journal."""

    takes_the_same: Test
    steps: list[JournalStep]
    result: Operand
    end: Moment
    entered_users_code_at: int
    jumps: list[int]
    common: set[Value]
    fixed: set[Value]  # but for those in registers


class Layers:
    """What one trace knows of its layers. Calls of one kind are likely to take the same steps."""

    def __init__(self) -> None:
        self.calls: Counter[Hashable] = Counter()  # by kind, of those that were interpreted
        self.known: dict[Hashable, Layer] = {}
        self.builds: dict[int, int] = {}  # by the id of each module
        self.inference: Inference | None = None  # of the step that is being taken again


class Unsuitable(Exception):
    """The layer does something that steps cannot describe."""


def step(function: FunctionT, subjects: int = 0, only_reads: bool = False) -> FunctionT:
    """Mark `function(tx, ...)`. It is no step if one of its first `subjects` operands is the layer's own work."""

    @functools.wraps(function)
    def noted(tx: JournalOwner, /, *args: Any, **kwargs: Any) -> Any:
        journal = tx.journal
        if journal is None or journal.is_in_step or any(map(journal.is_own, args[:subjects])):
            return function(tx, *args, **kwargs)
        take = journal.read if only_reads and journal.is_common(args) else journal.take
        return take(functools.partial(function, **kwargs) if kwargs else function, args)

    return cast(FunctionT, noted)


def step_unless_own(function: FunctionT) -> FunctionT:
    return step(function, subjects=1)


def reading_step(function: FunctionT) -> FunctionT:
    """For a function whose result stays the same as long as nothing writes to its first operand."""
    return step(function, subjects=1, only_reads=True)


class Journal:
    def __init__(self, tx: JournalOwner, frame: Frame, finish: Callable[[Journal, Value], None]) -> None:
        """`frame` is the layer's, and is about to start. `finish` takes its result."""
        self.tx, self.frame, self.base, self.finish = tx, frame, len(tx.frames), finish
        self.first_step, self.first_work, self._last_older = tx.step, tx.work, tx.created
        self.is_in_step = False
        self.steps: list[JournalStep] = []
        self.inferences = Inferences()
        self.arguments: Sequence[Any] = ()  # of the latest step
        self.registers: dict[Value, int] = {}
        self.fixed: set[Value] = set()  # what has to be the very same object for another layer
        self.common: set[Value] = set()  # what it has read without a step
        self._by_source: dict[Source, list[Value]] = {}
        self._copies: dict[tuple[Frame, int], Frame] = {}
        self.takes_the_same = self.test([frame.function, frame.variables])

    def abandon(self) -> None:
        if not self.is_in_step:
            self.tx.journal = None

    def is_own(self, value: Value) -> bool:
        """Whether another layer would have its like, without a step that says so."""
        if isinstance(value, Object):
            return value.serial > self._last_older and value not in self.registers
        return isinstance(value, Constant)

    def note_use(self, value: Value) -> None:
        if not self.is_own(value):
            self.abandon()

    def note_write(self, target: Object) -> None:
        self.note_use(target)
        if target in self.registers and type(target) not in _CONTAINERS:  # its fields are read without a step
            self.tx.journal = None

    def note_guard(self, *sources: Source) -> None:
        for source in () if self.is_in_step else sources:
            if source in self._by_source:
                self.fixed.update(self._by_source[source])
            else:
                parts = source.arguments if isinstance(source, Computed) else [getattr(source, "base", None)]
                self.note_guard(*(part for part in parts if isinstance(part, Source)))

    def is_common(self, args: Sequence[Any]) -> bool:
        """Whether a read is of something that all layers share and that has not changed, such as their globals."""
        subject, *keys = args
        is_outside = subject.source is not None and subject not in self.registers and subject not in self.tx.changed
        return is_outside and all(type(key) is str for key in keys)

    def read(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        """No step is needed for what `is_common`, while it stays unchanged."""
        self.common.add(args[0])
        result = self._call(function, args)
        for part in leaves(result):
            if isinstance(part, Object | ScalarValue | Unread):
                self.fixed.add(part)
        return result

    def take(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Call the function, as a step."""
        try:
            moment, operands = self.moment(), [*map(self.operand, args)]
        except Unsuitable:
            self.abandon()
            return function(self.tx, *args)
        writes, result = self.tx.writes, self._call(function, args)
        self.inferences.note_step(len(self.steps), args, result, self.tx.writes > writes)
        try:
            self.steps.append(JournalStep(moment, function, operands, self.test(result)))
        except Unsuitable:
            self.abandon()
        return result

    def _call(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        self.is_in_step, self.arguments = True, args
        try:
            return function(self.tx, *args)
        except BaseException:
            self.tx.journal = None
            raise
        finally:
            self.is_in_step = False

    def moment(self) -> Moment:
        tx, frames = self.tx, self.tx.frames[self.base :]
        if not (frames and frames[0] is self.frame and tx.is_ordinary):  # an exception may have left the layer
            raise Unsuitable
        copies = [*map(self._copy, frames)]
        return Moment(copies, tx.resumable_depth, tx.nesting, tx.step - self.first_step, tx.work - self.first_work)

    def _copy(self, frame: Frame) -> Frame:
        if (known := self._copies.get((frame, frame.offset))) is None:
            known = self._copies[frame, frame.offset] = Frame(frame.function, frame.listing, {})
            known.offset, known.stack, known.called_at = frame.offset, list(frame.stack), frame.called_at
        return known

    def _register(self, value: Value) -> None:
        self.registers[value] = len(self.registers)
        if value.source is not None:
            self._by_source.setdefault(value.source, []).append(value)

    def _plain(self, real: Any) -> Any:
        """A key or an option, which is the same for another layer. An object that is a key is fixed at the end."""
        if type(real) is ObjectKey and (real.equals or self.is_own(real.value)):
            raise Unsuitable
        if type(real) is OpenKey:
            self.fixed.add(real.scalar)
        elif type(real) in (tuple, set, frozenset):
            for part in real:
                self._plain(part)
        return real

    def operand(self, value: Any) -> Operand:
        """How another layer comes by its counterpart of `value`."""
        kind = type(value)
        if kind is list or kind is tuple:
            items = [*map(self.operand, value)]
            return lambda registers: kind([item(registers) for item in items])
        if kind is dict:
            entries = {self._plain(key): self.operand(item) for key, item in value.items()}
            return lambda registers: {key: item(registers) for key, item in entries.items()}
        if not isinstance(value, Value):
            self._plain(value)
        elif value in self.registers:
            return operator.itemgetter(self.registers[value])
        elif isinstance(value, Object) and self.is_own(value):
            return self._maker(value)
        elif isinstance(value, ScalarValue | TensorValue) and value.source is None:
            raise Unsuitable
        elif not isinstance(value, Constant):
            self.fixed.add(value)
        return lambda registers: value

    def _maker(self, model: Object) -> Operand:
        """A step may keep the layer's own tuple or list, so from now on only steps may use it."""
        if type(model) not in (Object, *_CONTAINERS) or model.attributes or getattr(model, "owner", None):
            raise Unsuitable
        self._register(model)
        blank, age = copy.copy(model), model.born - self.first_step
        parts = {name: self.operand(vars(model)[name]) for name in _PARTS if name in vars(model)}

        def make(registers: Registers) -> Object:
            made = object.__new__(type(blank))
            registers.append(made)
            registers.held.add(made)
            registers.tx.created += 1
            vars(made).update(vars(blank), born=registers.first_step + age, serial=registers.tx.created)
            for name, part in parts.items():
                setattr(made, name, part(registers))
            return made

        return make

    def test(self, model: Any) -> Test:
        """Tells whether the interpreter would do with a value what it does with `model`."""
        kind = type(model)
        if kind is list or kind is tuple:
            items = [*map(self.test, model)]
            return lambda registers, value: type(value) is kind and _all_pass(items, registers, value)
        if kind is dict:
            keys, values = self.test([*map(self._plain, model)]), self.test([*model.values()])
            return lambda registers, value: keys(registers, [*value]) and values(registers, [*value.values()])
        if isinstance(model, Frame):
            raise Unsuitable
        if not isinstance(model, Value):
            self._plain(model)
            return lambda registers, value: _is_same_constant(value, model)
        if model in _SINGLETONS:
            return lambda registers, value: value is model
        if isinstance(model, Constant):
            return functools.partial(_is_constant, model.value)
        if (place := self.registers.get(model)) is not None:
            return lambda registers, value: value is registers[place]
        return self._test_new(model)

    def _test_new(self, model: Value) -> Test:
        is_from_data = isinstance(model, ScalarValue) and model.depends_on_data
        if type(model) not in _KNOWN_KINDS or is_from_data or (type(model) is ClassValue and model.source is None):
            raise Unsuitable
        self._register(model)
        look, fixed = _look_of(model), self.fixed
        if isinstance(model, ClassValue) or type(model.source) is Slot:
            fixed.add(model)
        fields = self.test(model.fields) if isinstance(model, Object) and model.source is None else None

        def test(registers: Registers, value: Any) -> bool:
            if value is not model and (model in fixed or not isinstance(value, Value) or _look_of(value) != look):
                return False
            if value in registers.held:
                return False
            registers.append(value)
            registers.held.add(value)
            return fields is None or fields(registers, vars(value)["fields"])

        return test


def _all_pass(tests: list[Test], registers: Registers, values: Any) -> bool:
    if len(values) != len(tests):
        return False
    for test, value in zip(tests, values, strict=True):  # noqa: SIM110  (a generator takes twice as long)
        if not test(registers, value):
            return False
    return True


def _look_of(value: Value) -> tuple[object, ...]:
    """What the interpreter can tell of a tracker without a step."""
    is_open = isinstance(value, ScalarValue) and (not value.settled, value.depends_on_data)
    return type(value), value.type, value.source is None, type(value.source) is Slot, is_open


def _is_constant(model: Any, registers: Registers, value: Any) -> bool:
    is_constant = type(value) is Constant and value not in _SINGLETONS
    return is_constant and _is_same_constant(value.value, model)


def _is_same_constant(value: Any, model: Any) -> bool:
    kind = type(model)
    if value is model or type(value) is not kind:
        return value is model
    if kind is tuple or kind is torch.Size:
        return len(value) == len(model) and all(map(_is_same_constant, value, model))
    if kind is OpenKey:
        return value.scalar is model.scalar
    if kind in _EQUAL_BY_VALUE:
        return bool(value == model)
    return (kind is float or kind is torch.device) and bool(value == model) and repr(value) == repr(model)
