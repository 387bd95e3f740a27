"""The state of one trace, and the one way in which outside values enter it: reading a source guards it."""

from __future__ import annotations

import gc
import itertools
import types
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch

from framejit.guards.instructions import Weak
from framejit.guards.kinds import Equals, Guard, Is, IsPresent, SameObject, TypeIs, Unaliased
from framejit.guards.sources import MISSING, Computed, InstanceDict, Item, Member, Pinned, Source
from framejit.support import handled_exception
from framejit.support.type_facts import (
    C_CALLABLES,
    SCALARS,
    find_in_mro,
    is_constant,
    is_immutable_class,
    is_value_constant,
)
from framejit.torch_internals import overrides
from framejit.torch_internals.tensor_layout import is_plain_tensor
from framejit.tracer import breaks
from framejit.tracer.frame import Frame, GeneratorValue
from framejit.tracer.journal import Journal, Layers, reading_step, step
from framejit.tracer.origins import CodeOwner, is_optimizers, origin_of
from framejit.tracer.policy import History, Policy
from framejit.tracer.torch_rules.graph import GraphBuilder
from framejit.variables import (
    ABSENT,
    CONTENTS,
    NONE,
    Access,
    Address,
    ClassValue,
    Constant,
    DictValue,
    IteratorValue,
    ListValue,
    Object,
    ObjectKey,
    OpenKey,
    ScalarValue,
    SetValue,
    SubclassValue,
    TensorValue,
    TupleValue,
    Unread,
    Value,
)

ObjectT = TypeVar("ObjectT", bound=Object)

_MOST_FIXED_VALUES = 4
_BOUND_C_METHODS = (types.BuiltinMethodType, types.MethodWrapperType)
_MOST_DROPPED = 100  # objects that are looked at, of those that one holds
_LONG_LIVED = (type, torch.nn.Module, torch.nn.Parameter, types.FunctionType, types.ModuleType)


def _is_watched(real: Any) -> bool:
    """Whether a finalizer or a weak reference could notice the end of this object, or of one that it holds."""
    pending = [real]
    for item in itertools.islice(pending, _MOST_DROPPED):
        if (kind := type(item)) in SCALARS or issubclass(kind, _LONG_LIVED):
            continue
        is_tensor = issubclass(kind, torch.Tensor)
        if not is_tensor and find_in_mro(kind.__mro__, "__del__", None) is not None:
            return True
        if any(type(reference) is not Weak for reference in weakref.getweakrefs(item)):
            return True
        pending += [] if is_tensor or len(pending) > _MOST_DROPPED else gc.get_referents(item)[:_MOST_DROPPED]
    return False


class Tracer:
    copies: dict[int, Any] | None = None  # in the background: containers as the call found them, by the original's id
    journal: Journal | None = None  # of the layer that is being interpreted

    def __init__(self, policy: Policy, history: History, headroom: int) -> None:
        self.policy = policy
        self.history = history
        self.headroom = headroom  # how many more frames CPython would allow
        handled = Computed(handled_exception.own, template="sys.exception()")
        self.outer_exception = Unread(handled, handled_exception.own())
        self.entered: list[AbstractContextManager[None]] = []  # real contexts to leave when the trace ends
        self.frames: list[Frame] = []
        self.resumable_depth = 0  # frames past this many run inside a protocol, where CPython cannot take over
        self.nesting = 0
        self.step = 0  # how many instructions the resumable frames have completed
        self.stop = -1  # the step at which to pause
        self.jumps: list[int] = []  # the steps at which they jumped
        self.work = 0  # instructions run, nested ones included
        self.work_before_step = 0
        self.writes = 0  # to objects of any age
        self.created = 0  # objects made so far
        self.entered_users_code_at = -1  # the latest step that called a function of the user's
        self.loops_ended: Counter[Hashable] = Counter()  # by head
        self.asked_if_compiling: dict[Frame, None] = {}
        self.compile_time_writes: dict[DictValue, Frame] = {}  # made by code that knew it was being traced

        self.guards: dict[Any, Guard] = {}
        history.awaited[:] = [source for source in history.awaited if not source.function()]
        history.signs_of_sharing[:] = [sign for sign in history.signs_of_sharing if not sign()]
        for source in history.awaited:
            self.guard(Is(source, False))
        self.graph = GraphBuilder(self)
        self.changed: dict[Object, None] = {}  # outside objects that the trace wrote to
        self.updates: list[Access] = []  # to outside objects: a read and a write with no operator between them
        self.last_use_before_pop: int | None = None  # the step, if untraceable code takes from an outside container
        self.compared: dict[Object, None] = {}  # outside objects whose identity it relied on
        self.effects: list[tuple[Callable[..., Any], tuple[Value, ...]]] = []  # calls to make after the graph
        self.used_by_effects: set[int] = set()  # ids of real objects that those read, or for lists also change
        self.draws: dict[Object, tuple[Source, list[Any]]] = {}  # the latest from each of `random`'s generators
        self.lent_arrays: list[Any] = []  # NumPy's, whose memory a tensor would share
        self.generators: list[GeneratorValue] = []
        self.handled: Value | None = None  # the exception being handled, once the trace has set it

        # `__torch_function__`. Each mode and block has an object that was made when it began.
        self.switched_off = overrides.switched_off()
        self.function_modes: list[tuple[Value, Object]] = []
        self.function_blocks: list[tuple[Object, int, torch.device | None]] = []  # with the state to go back to

        self.layers = Layers()
        self.class_attributes: dict[tuple[type, str], Value] = {}
        self.models: list[type] = []  # the real classes that stand for those which the trace has made
        self.written_class_names: set[str] = set()
        self.object_keys: dict[Value, ObjectKey] = {}
        self.tuple_keys: dict[int, tuple[Hashable, Value]] = {}  # so that a tuple comes out as the one that went in
        self.weak_references: dict[Object, list[Object]] = {}  # that the trace has made, to each object
        self.addresses: dict[Hashable, Address] = {}
        self.identified: dict[int, Source] = {}  # outside objects whose `id` is a key, by that id
        self.code_constants: dict[int, Value] = {}
        self._by_source: dict[Source, Value] = {}
        self._by_identity: dict[int, Object] = {}
        self._interned: dict[Source, Source] = {}

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    @property
    def is_nested(self) -> bool:
        return len(self.frames) > self.resumable_depth

    @property
    def has_effects(self) -> bool:
        """Whether anything outside is to change once the graph has run."""
        return bool(self.changed or self.effects)

    @property
    def sees_modes(self) -> bool:
        return bool(self.function_modes) and self.switched_off != overrides.EVERYTHING

    @property
    def is_ordinary(self) -> bool:
        """Whether no mode, wrapper subclass, transform, subgraph or region has a say in what code does."""
        if self.function_modes or self.function_blocks or self.switched_off or self.graph.derivatives.levels.kinds:
            return False
        return len(self.graph.scopes) == 1 and not (self.graph.regions.is_in_use or self.graph.has_wrappers)

    def new(self, value: ObjectT) -> ObjectT:
        """Register an object that the traced program creates."""
        self.created += 1
        value.born, value.serial = self.step, self.created
        if self.frames:
            maker = self.frames[self.resumable_depth - 1] if self.is_nested else self.frame
            value.birthplace = (maker.listing, maker.offset)
        return value

    def new_object(self, kind: type, **fields: Value) -> Object:
        created = self.new(Object(kind))
        created.fields = fields
        return created

    def new_tuple(self, items: list[Value], kind: type = tuple) -> TupleValue:
        return self.new(TupleValue(kind, items))

    def new_list(self, items: list[Value], kind: type = list) -> ListValue:
        return self.new(ListValue(kind, items))

    def new_dict(self, entries: dict[Any, Value], kind: type = dict) -> DictValue:
        created = self.new(DictValue(kind))
        created.entries = entries
        created.has_open_keys = OpenKey in map(type, entries)
        return created

    def new_method(self, function: Value, receiver: Value) -> Object:
        return self.new_object(types.MethodType, __func__=function, __self__=receiver)

    def write_to(self, target: Object) -> None:
        self.writes += 1
        if self.journal is not None:
            self.journal.note_write(target)
        if id(target.real) in self.used_by_effects:
            raise breaks.Cut(self.step, runs_instruction=False)
        if target.source is not None:
            if target not in self.changed or target.reached_through is not None:
                target.reached_through = self._link_to(target.source)
            self.changed[target] = None
        self.graph.check_write(target)

    def run_once(self, is_done: Callable[[], bool], what: str) -> breaks.Cut:
        """Have CPython run this instruction, after the effects so far. After that the segment is traced anew."""
        self.history.awaited.append(Computed(is_done, template=what))
        return breaks.Cut(self.step, runs_instruction=True)

    def drop(self, real: Any) -> None:
        """An outside object has lost a reference. If its end could be noticed, no later code may run ahead of it."""
        if self.stop != self.step + 1 and _is_watched(real):
            raise breaks.Cut(self.step + 1, runs_instruction=False)

    def note_read(self, target: Object, key: Any = CONTENTS) -> Access | None:
        if self.journal is not None:
            self.journal.note_use(target)
        if target.source is None:
            return None
        if key is CONTENTS and id(target.real) in self.used_by_effects:
            raise breaks.Cut(self.step, runs_instruction=False)
        access = self._access(target, key)
        if not access.reads:
            access.reads = True
            if access.writes:
                self._note_update(access)
        return access

    def note_write(
        self, target: Object, key: Any = CONTENTS, replaced: Value | None = None, takes: bool = False
    ) -> None:
        """A write to an outside object, which `races` must know of. Any write also needs `write_to`."""
        if target.source is None:
            return
        access = self._access(target, key)
        access.takes |= takes
        if not access.writes:
            access.writes, access.replaced = True, replaced
            if access.reads:
                self._note_update(access)

    def _access(self, target: Object, key: Any) -> Access:
        access, operators = target.accesses.get(key), self.graph.operator_count
        if access is None or access.operators != operators:
            access = target.accesses[key] = Access(target, key, operators, self.step, access)
        access.last_step = self.step
        return access

    def _link_to(self, source: Source) -> Access | None:
        if isinstance(source, InstanceDict):
            holder = self._by_source.get(source.base)
            getter = holder and find_in_mro(holder.type.__mro__, "__getattribute__", None)
            return self._link_to(source.base) if type(getter) in C_CALLABLES else None  # `vars` would run Python's
        owner = self._by_source.get(source.base) if isinstance(source, (Item, Member)) else None
        key = source.index if isinstance(source, Item) else getattr(source, "descriptor", None)
        link = owner.accesses.get(key) if isinstance(owner, Object) else None
        return link if link is not None and link.operators == self.graph.operator_count else None

    def _note_update(self, access: Access) -> None:
        self.updates.append(access)
        outer, nested = self.frames[: self.resumable_depth], self.frames[self.resumable_depth :]
        author = next((f for f in reversed(outer) if origin_of(f.location.filename) is not CodeOwner.RUNTIME), outer[0])
        access.place = author.location[:2]
        access.is_users = any(origin_of(frame.location.filename) is CodeOwner.USER for frame in (author, *nested))
        access.is_in_optimizer = any(is_optimizers(frame.location.filename) for frame in self.frames)
        access.is_in_loop = any(isinstance(v, (IteratorValue, GeneratorValue)) for frame in outer for v in frame.stack)

    def guard(self, guard: Any) -> None:
        """Add a guard on one source. Is and Equals imply the type, so they take the place of its guard."""
        if self.journal is not None:
            self.journal.note_guard(guard.source)
        if isinstance(guard, (Is, Equals)):
            self.guards[guard.source, TypeIs] = guard
        else:
            self.guards.setdefault((guard.source, type(guard)), guard)

    def guard_same(self, source: Source, other: Source, expected: bool) -> None:
        if self.journal is not None:
            self.journal.note_guard(source, other)
        self.guards.setdefault((source, other), SameObject(source, other, expected))

    def guard_presence(self, source: Source, real: Any) -> Value:
        """A lazy value for something that may be MISSING, guarded only on whether it is."""
        if real is MISSING:
            return self.read(source, real)
        if self.journal is not None:
            self.journal.note_guard(source)
        if source not in self._by_source:
            self.guard(IsPresent(source))
        return Unread(source, real)

    def all_guards(self) -> list[Guard]:
        """The guards so far, and those that keep objects which were distinct while tracing distinct."""
        by_type: dict[type, tuple[list[Source], list[Source]]] = {}
        sensitive = {**self.changed, **self.compared}
        for value in self._by_identity.values():
            if value.source is not None and not isinstance(value.source, Pinned):
                by_type.setdefault(value.type, ([], []))[value not in sensitive].append(value.source)
        aliasing = [Unaliased(tuple(a), tuple(b)) for a, b in by_type.values() if a and len(a) + len(b) > 1]
        aliasing += [Unaliased(tuple(self.identified.values()), ())] * (len(self.identified) > 1)
        return [*self.guards.values(), *aliasing]

    def dissolve(self) -> None:
        """Once a trace is of no more use. Without its cycles, it is freed much sooner than by the collector."""
        for part in (*self._by_identity.values(), self.graph, self):
            vars(part).clear()

    def intern(self, source: Source) -> Source:
        """One object for equal sources, so that comparing long chains of them stops at the first link."""
        return self._interned.setdefault(source, source)

    def realize(self, value: Value) -> Value:
        return self._read_now(value) if type(value) is Unread else value

    @reading_step
    def _read_now(self, value: Unread) -> Value:
        if value.read_as is None:
            value.read_as = self.read(value.source, value.real)
        return value.read_as

    @step
    def settle(self, scalar: ScalarValue) -> Any:
        """This call's value of a scalar, which a guard now fixes."""
        if not scalar.settled:
            if scalar.depends_on_data:
                raise breaks.TENSOR_DATA("using this number in Python")
            if scalar.source is None:
                self.graph.shapes.decide(scalar.example)
            else:
                self.guard((Is if scalar.type is bool else Equals)(scalar.source, scalar.hint))
            scalar.settled = True
        return scalar.hint

    def require_steady(self, place: Hashable, value: object, subject: str) -> None:
        """The trace is about to fix a value. After a few, one break costs less than a compile for each."""
        may_break = not self.policy.fullgraph and self.policy.dynamic is not False
        if may_break and self.history.variety(place, "fixed", value) > _MOST_FIXED_VALUES:
            raise breaks.KEEPS_CHANGING(subject)

    def query(self, function: Callable[..., Any], *arguments: Object | Constant, template: str | None = None) -> Value:
        """Call a harmless function on outside objects, now and whenever the guards are checked."""
        reals = [a.value if isinstance(a, Constant) else a.real for a in arguments]
        sources = [a.value if isinstance(a, Constant) else a.source for a in arguments]
        return self.read(Computed(function, *sources, template=template), function(*reals))

    def read(self, source: Source, real: Any) -> Value:
        if self.journal is not None:
            self.journal.note_guard(source)
        value = self._by_source.get(source)
        if value is None:
            value = self._by_source[source] = self._track(source, real)
        return value

    def already_read(self, source: Source) -> Value | None:
        return self._by_source.get(source)

    def class_value(self, kind: type) -> ClassValue:
        value = self._by_identity.get(id(kind))
        if value is None:
            if not kind.__mro__:
                raise breaks.BYTECODE("code that uses a class which is still being made")
            value = self._by_identity[id(kind)] = ClassValue(kind, Pinned(kind, kind.__qualname__))
        assert isinstance(value, ClassValue)
        return value

    def new_class(self, model: type) -> ClassValue:
        value = self._by_identity[id(model)] = self.new(ClassValue(model, None))
        return value

    def pin(self, real: Any) -> Value:
        """Track an object that is the same on every call, such as a module or an entry of a built-in class."""
        if real is MISSING:
            return ABSENT
        if real is None:
            return NONE
        if issubclass(type(real), type):  # `isinstance` would ask the object for its `__class__`
            return self.class_value(real)
        if is_constant(real):
            return Constant(real)
        name = getattr(real, "__name__", None) if type(real) in (types.ModuleType, types.FunctionType) else None
        return self._object(Pinned(real, name or type(real).__name__), real)

    def _track(self, source: Source, real: Any) -> Value:
        kind = type(real)
        if kind in SCALARS:
            self.guard(TypeIs(source, kind))
            return ScalarValue(kind, real, source)
        if is_value_constant(real) and real is not None:
            self.guard(Equals(source, real))
            return Constant(real)
        if issubclass(kind, _BOUND_C_METHODS) and (method := self._bound_c_method(source, real)):
            return method
        if issubclass(kind, (type, types.ModuleType)) or is_constant(real) or real is MISSING:
            self.guard(Is(source, real))
            return self.pin(real)
        if kind is types.MethodType:
            self.guard(TypeIs(source, kind))
            return Object(kind, source, real)
        if issubclass(kind, tuple):
            self.guard(TypeIs(source, kind))
            return TupleValue(kind, None, source, real)
        return self._object(source, real)

    def _bound_c_method(self, source: Source, real: Any) -> Value | None:
        """`items.append` is a new object each time it is looked up, so it is known by its name and receiver."""
        receiver = real.__self__
        is_class = issubclass(type(receiver), type)  # as in `Function.apply`, from torch 2.14
        descriptor = find_in_mro((receiver if is_class else type(receiver)).__mro__, real.__name__, None)
        kinds = {types.ClassMethodDescriptorType} if is_class else C_CALLABLES
        if issubclass(type(receiver), types.ModuleType | None) or type(descriptor) not in kinds:
            return None
        members = vars(next(kind for kind in _BOUND_C_METHODS if isinstance(real, kind)))
        self.guard(TypeIs(source, type(real)))
        self.guard(Equals(Member(source, members["__name__"]), real.__name__))
        method = self.new_method(Constant(descriptor), self.read(Member(source, members["__self__"]), receiver))
        method.source, method.real = source, real
        return method

    def _object(self, source: Source, real: Any) -> Value:
        known = self._by_identity.get(id(real))
        if known is not None:
            assert known.source is not None
            if known.source != source:
                self.guard_same(source, known.source, True)
            return known
        kind, identity = type(real), id(real)
        real = self.copies.get(identity, real) if self.copies else real
        if not (isinstance(source, Pinned) and is_immutable_class(kind)):
            self.guard(TypeIs(source, kind))
        value: Object
        if issubclass(kind, dict):
            value = DictValue(kind, source, real)
        elif issubclass(kind, (list, deque)):
            value = ListValue(kind, None, source, real)
        elif issubclass(kind, (set, frozenset)):
            value = SetValue(kind, None, source, real)
        elif issubclass(kind, tuple):
            value = TupleValue(kind, None, source, real)
        elif kind is torch.Tensor or kind is torch.nn.Parameter:
            plain = is_plain_tensor(real)
            if not plain:
                self.guard(Is(Computed(is_plain_tensor, source), False))
            value = TensorValue(kind, source, real) if plain else Object(kind, source, real)
        else:
            value = (SubclassValue if issubclass(kind, torch.Tensor) else Object)(kind, source, real)
        self._by_identity[identity] = value
        return value
