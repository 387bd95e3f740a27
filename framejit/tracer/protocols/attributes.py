"""Attribute lookup."""

from __future__ import annotations

import collections
import functools
import gc
import threading
import types
import weakref
from typing import Any

import torch

from framejit.guards.kinds import Equals
from framejit.guards.sources import MISSING, ClassAttribute, Computed, InstanceDict, Member
from framejit.polyfills import protocols as polyfills
from framejit.support.type_facts import (
    C_FIELDS,
    C_METHODS,
    find_in_mro,
    has_generic_attributes,
    is_immutable_class,
    is_python_class,
)
from framejit.torch_internals.tensors import FunctionContext, TensorBase
from framejit.tracer import breaks, constants, lifetimes
from framejit.tracer.breaks import Raised
from framejit.tracer.builtin import numpy_arrays, storage, twins
from framejit.tracer.frame import Frame, GeneratorValue
from framejit.tracer.handlers import TORCH_RULES
from framejit.tracer.journal import reading_step, step_unless_own
from framejit.tracer.protocols import calls, exceptions, late_reads
from framejit.tracer.state import Tracer
from framejit.variables import (
    ABSENT,
    FALSE,
    NONE,
    ClassValue,
    Constant,
    DictValue,
    Object,
    SubclassValue,
    TensorValue,
    TupleValue,
    Value,
)

# Classes written in C whose computed attributes are plain reads. Member descriptors always are.
_READABLE = (
    type,
    types.FunctionType,
    types.MethodType,
    types.CellType,
    types.ModuleType,
    property,
    staticmethod,
    classmethod,
    BaseException,
    collections.deque,
    functools.partial,
)
KEPT_IN_CLASS_DICT = ("__doc__", "__module__", "__annotations__", "__abstractmethods__", "__type_params__")
_BOUND_TYPES: dict[type, type] = {
    types.MethodDescriptorType: types.BuiltinMethodType,
    types.ClassMethodDescriptorType: types.BuiltinMethodType,
    types.WrapperDescriptorType: types.MethodWrapperType,
}
# `torch.ops.library.name.overload`: each step is made when first asked for, and is a plain attribute from then on.
_FILLED_ON_DEMAND = {id(type(step)) for step in (torch.ops, torch.ops.aten, torch.ops.aten.add)}
_EXCEPTION_DEFAULTS = {"__cause__": NONE, "__context__": NONE, "__traceback__": NONE, "__suppress_context__": FALSE}


def lookup(tx: Tracer, kind: type, name: str) -> Value:
    """_PyType_Lookup: the unbound entry for `name` along the MRO, or ABSENT."""
    found = tx.class_attributes.get((kind, name))
    if found is None:
        found = tx.class_attributes[kind, name] = _lookup(tx, kind, name)
    return found


def _lookup(tx: Tracer, kind: type, name: str) -> Value:
    if is_immutable_class(kind):
        return tx.pin(find_in_mro(kind.__mro__, name, MISSING))
    source = tx.class_value(kind).source
    if source is None or name in tx.written_class_names:
        return lookup_along(tx, kind.__mro__, name)
    return tx.read(ClassAttribute(source, name), find_in_mro(kind.__mro__, name, MISSING))


def mro_of(tx: Tracer, kind: type) -> tuple[type, ...]:
    """Assigning to `__bases__` replaces it. The guard is on its address, so as not to keep the classes alive."""
    if not is_immutable_class(kind) and (source := tx.class_value(kind).source) is not None:
        tx.guard(Equals(Computed(id, Member(source, vars(type)["__mro__"])), id(kind.__mro__)))
    return kind.__mro__


def _own_entry(kind: type, name: str) -> Any:
    return find_in_mro((kind,), name, MISSING)


def lookup_along(tx: Tracer, classes: tuple[type, ...], name: str) -> Value:
    for base in classes:
        owner = tx.class_value(base)
        if name in owner.members:
            found = tx.realize(owner.members[name])
        elif owner.source is None:
            continue
        elif is_immutable_class(base):
            found = tx.pin(_own_entry(base, name))
        else:
            found = tx.query(_own_entry, owner, Constant(name), template="{}.__dict__[{}]")
        if found is not ABSENT:
            return found
    return ABSENT


def defines(tx: Tracer, value: Value, name: str) -> bool:
    """Whether the value's type has this attribute."""
    return lookup(tx, value.type, name) is not ABSENT


def special(tx: Tracer, value: Value, name: str) -> Value:
    """A special method bound to `value`, looked up on its type, or ABSENT."""
    method = lookup(tx, value.type, name)
    return ABSENT if method is ABSENT else bind(tx, method, value, value.type)


def bind(tx: Tracer, attribute: Value, instance: Value | None, owner: type) -> Value:
    """Apply a class attribute's `__get__`, if it has one."""
    kind = attribute.type
    if isinstance(attribute, Constant) and kind in C_METHODS and instance is not None:
        if attribute.value.__objclass__ not in instance.type.__mro__:
            raise breaks.OPAQUE_OBJECT("a method on an object of another class")
        return tx.new_method(attribute, instance)
    if kind is types.FunctionType or kind in C_METHODS:
        return attribute if instance is None else tx.new_method(attribute, instance)
    if kind in C_FIELDS:
        assert isinstance(attribute, Constant)
        return attribute if instance is None else get_field(tx, instance, attribute.value)
    if kind is types.ClassMethodDescriptorType:
        return tx.new_method(attribute, tx.class_value(owner))
    getter = lookup(tx, kind, "__get__")
    if getter is ABSENT:
        return attribute
    if instance is NONE:
        raise breaks.OPAQUE_OBJECT("a descriptor on None")
    return calls.call(tx, getter, [attribute, instance or NONE, tx.class_value(owner)])


def field(tx: Tracer, owner: Value, name: str, label: str | None = None) -> Value:
    """A field of one of CPython's own objects, such as a function's `__code__`. ABSENT if it is empty."""
    owner = tx.realize(owner)
    assert isinstance(owner, Object)
    value = owner.fields.get(name)
    if value is None:
        native = [base for base in owner.type.__mro__ if not is_python_class(base)]
        descriptor = find_in_mro(tuple(native), name, None)
        return get_field(tx, owner, descriptor) if label is None else read_field(tx, owner, descriptor, label)
    return tx.realize(value)


def true_type(value: Value) -> type:
    """All bound methods are tracked as one type, but those of functions written in C have types of their own.

    A polyfill's function may stand for a callable object, such as an `itemgetter`.
    """
    if isinstance(value, Object) and isinstance(kind := value.fields.get("stands for"), ClassValue):
        return kind.real  # type: ignore[no-any-return]
    function = value.fields.get("__func__") if isinstance(value, Object) and value.type is types.MethodType else None
    return value.type if function is None else _BOUND_TYPES.get(function.type, value.type)


@step_unless_own
def get_field(tx: Tracer, owner: Value, descriptor: Any) -> Value:
    name, defined_in = descriptor.__name__, descriptor.__objclass__
    if name == "__class__" and defined_in is object:
        return tx.class_value(true_type(owner))
    if not isinstance(owner, Object):
        return constants.fold(tx, descriptor.__get__, [owner])
    if defined_in not in owner.type.__mro__:
        raise breaks.OPAQUE_OBJECT(f"the descriptor `{name}` on an object of another class")
    if name == "__dict__":
        return _class_namespace(tx, owner) if isinstance(owner, ClassValue) else instance_dict(tx, owner) or ABSENT
    if type(descriptor) is types.MemberDescriptorType and owner.source is not None and is_python_class(defined_in):
        slot = tx.realize(owner.fields.get(name) or read_field(tx, owner, descriptor))
        if slot is not ABSENT:
            note_field_read(tx, owner, descriptor)
        return slot
    is_overridden = defined_in is TensorBase and (tx.sees_modes or not isinstance(owner, TensorValue))
    if is_overridden and (found := TORCH_RULES.intercept(tx, descriptor.__get__, [owner], {})):
        return found
    if name in owner.fields:
        return tx.realize(owner.fields[name])
    if isinstance(owner, TensorValue):
        return TORCH_RULES.get_attribute(tx, owner, descriptor)
    if numpy_arrays.is_array(owner):
        return numpy_arrays.get_field(tx, owner, descriptor)
    if name == "__isabstractmethod__" and defined_in in _READABLE:
        parts = ("fget", "fset", "fdel") if defined_in is property else ("__func__",)
        return calls.call_polyfill(tx, polyfills.any_is_abstract, *(field(tx, owner, part) for part in parts))
    if twins.is_known(owner) and not is_python_class(defined_in):
        return twins.get_field(tx, owner, descriptor)
    if isinstance(owner, TupleValue) and name in (names := getattr(owner.type, "__match_args__", ())):
        return tx.realize(storage.items(tx, owner)[names.index(name)])
    if isinstance(owner, ClassValue) and (owner.source is None or is_immutable_class(owner.real)):
        return _model_field(tx, owner, descriptor)
    if owner.source is None:
        if isinstance(owner, GeneratorValue) and name in ("gi_running", "gi_suspended"):
            is_suspended = owner.started and owner.frame is not None and not owner.running
            return constants.boolean(owner.running if name == "gi_running" else is_suspended)
        if name == "__annotations__" and (annotate := owner.fields.get("__annotate__")) is not None:
            owner.fields[name] = tx.new_dict({}) if annotate is NONE else calls.call(tx, annotate, [Constant(1)])
            return owner.fields[name]
        if name == "__weakref__":
            references = tx.weak_references.get(owner, [])
            if len(references) > 1 or not all(lifetimes.is_alive(tx, reference) for reference in references):
                raise breaks.OPAQUE_OBJECT("which weak references an object has")
            return references[0] if references else NONE
        if is_python_class(defined_in):
            return ABSENT  # a slot that has not been assigned
        if defined_in is BaseException and name in _EXCEPTION_DEFAULTS:
            return _EXCEPTION_DEFAULTS[name]
    elif (
        type(descriptor) is types.MemberDescriptorType
        or defined_in in _READABLE
        or (defined_in is FunctionContext and name == "needs_input_grad")
    ):
        return read_field(tx, owner, descriptor)
    raise unknown_object(owner, f"`{defined_in.__name__}.{name}`")


@step_unless_own
def note_field_read(tx: Tracer, owner: Value, descriptor: Any) -> None:
    """Note that the trace has read a slot or cell that has a value."""
    assert isinstance(owner, Object)
    if descriptor.__name__ not in owner.written_fields and (access := tx.note_read(owner, descriptor)):
        access.is_field = True


def read_field(tx: Tracer, owner: Object, descriptor: Any, label: str | None = None) -> Value:
    assert owner.source is not None
    try:
        real = descriptor.__get__(owner.real, owner.type)
    except (AttributeError, ValueError):
        real = MISSING
    value = owner.fields[descriptor.__name__] = tx.read(Member(owner.source, descriptor, label), real)
    return value


def _model_field(tx: Tracer, owner: ClassValue, descriptor: Any) -> Value:
    name = descriptor.__name__
    if name in KEPT_IN_CLASS_DICT and name in owner.members:
        return bind(tx, tx.realize(owner.members[name]), None, owner.real)
    if name.startswith("__annotat") and owner.source is None:
        annotate = owner.members.get("__annotate_func__", NONE)  # from Python 3.14 they are made on first use
        kept_as = "__annotations_cache__" if "__annotate__" in vars(type) else "__annotations__"
        if name == "__annotations__" and kept_as not in owner.members:
            owner.members[kept_as] = tx.new_dict({}) if annotate is NONE else calls.call(tx, annotate, [Constant(1)])
        return owner.members[kept_as] if name == "__annotations__" else annotate
    try:
        return constants.wrap(tx, descriptor.__get__(owner.real, owner.type))
    except AttributeError:
        return ABSENT


def mapping_behind(view: Any) -> Any:
    return gc.get_referents(view)[0]


def _real_class_dict(kind: type) -> Any:
    return mapping_behind(vars(kind))


def _class_namespace(tx: Tracer, owner: ClassValue) -> Value:
    if owner.source is None:
        members: dict[Any, Value] = owner.members
        return tx.new_object(types.MappingProxyType, mapping=tx.new_dict(members))
    return tx.new_object(types.MappingProxyType, mapping=tx.query(_real_class_dict, owner, template="{}.__dict__"))


def proxied_mapping(tx: Tracer, proxy: Object) -> Value:
    if "mapping" not in proxy.fields:
        proxy.fields["mapping"] = tx.query(mapping_behind, proxy, template="{}")
    mapping = proxy.fields["mapping"]
    if isinstance(mapping, DictValue) and mapping.source is not None:
        for owner in [changed for changed in tx.changed if isinstance(changed, ClassValue)]:
            tx.compared[mapping] = None
            if tx.query(_real_class_dict, owner, template="{}.__dict__") is mapping:  # it is a live view
                storage.entries(tx, mapping).update(owner.members)
    return mapping


def unknown_object(value: Value, what: str) -> breaks.GraphBreak:
    if issubclass(value.type, torch.Tensor) and not isinstance(value, TensorValue):
        return breaks.UNUSUAL_TENSOR(f"`{value.source}`")
    return breaks.OPAQUE_OBJECT(what)


@reading_step
def instance_dict(tx: Tracer, owner: Value) -> DictValue | None:
    if not isinstance(owner, Object):
        return None
    if owner.attributes is None:
        if isinstance(owner, SubclassValue) and owner.parts is not None:
            raise breaks.UNUSUAL_TENSOR(f"the `__dict__` of a `{owner.type.__name__}`")
        if owner.source is not None and issubclass(owner.type, threading.local):
            found = tx.query(threading.local.__getattribute__, owner, Constant("__dict__"), template="{}.__dict__")
        elif not owner.type.__dictoffset__:
            return None
        elif owner.source is None:
            found = tx.new_dict({})
            found.serial, found.owner = owner.serial, owner
        else:
            found = tx.read(InstanceDict(owner.source), storage.real_instance_dict(owner.real))
        assert isinstance(found, DictValue)
        owner.attributes = found
    return owner.attributes


def is_data_descriptor(tx: Tracer, attribute: Value) -> bool:
    if attribute is ABSENT or attribute.type is types.FunctionType:
        return False
    return defines(tx, attribute, "__set__") or defines(tx, attribute, "__delete__")


def _overrides_instance(tx: Tracer, attribute: Value) -> bool:
    return is_data_descriptor(tx, attribute) and defines(tx, attribute, "__get__")


def _generic_get(tx: Tracer, owner: Value, name: str) -> Value:
    """_PyObject_GenericGetAttrWithDict."""
    attribute = lookup(tx, owner.type, name)
    if isinstance(owner, SubclassValue) and owner.parts is not None:
        if (found := TORCH_RULES.own_attribute(tx, owner, name)) is not ABSENT:
            return found
    elif not _overrides_instance(tx, attribute) and (attributes := instance_dict(tx, owner)):
        found = storage.get_entry(tx, attributes, name, read=True)
        if found is not ABSENT:
            return found
    return ABSENT if attribute is ABSENT else bind(tx, attribute, owner, owner.type)


def _class_get(tx: Tracer, owner: Value, name: str) -> Value:
    """type_getattro."""
    assert isinstance(owner, ClassValue)
    meta_attribute = lookup(tx, owner.type, name)
    if not _overrides_instance(tx, meta_attribute):
        attribute = lookup(tx, owner.real, name)
        if attribute is not ABSENT:
            return bind(tx, attribute, None, owner.real)
    return ABSENT if meta_attribute is ABSENT else bind(tx, meta_attribute, owner, owner.type)


def _bound_class_get(tx: Tracer, owner: Value, name: str) -> Value:
    """pybind11's classes differ from others only in how they give out their methods."""
    assert isinstance(owner, ClassValue)
    if lookup(tx, owner.real, name).type.__name__ == "instancemethod":
        raise breaks.OPAQUE_OBJECT(f"the method `{owner.real.__name__}.{name}`")
    return _class_get(tx, owner, name)


def _module_get(tx: Tracer, module: Value, name: str) -> Value:
    found = _generic_get(tx, module, name)
    if found is ABSENT and (fallback := _generic_get(tx, module, "__getattr__")) is not ABSENT:
        return calls.call(tx, fallback, [Constant(name)])
    if found is not ABSENT:
        require_imported(tx, module, name, found)
    return found


def require_imported(tx: Tracer, scope: Value, name: str, value: Value) -> None:
    """From Python 3.15 a global variable may be a lazy import, which CPython carries out when it is first read."""
    if _LAZY_IMPORT is not None and tx.realize(value).type is _LAZY_IMPORT and isinstance(scope, Object):
        names = scope.real if isinstance(scope, DictValue) else vars(scope.real)
        raise tx.run_once(lambda: type(names.get(name)) is not _LAZY_IMPORT, f"`{name}` has been imported")


def _method_get(tx: Tracer, method: Value, name: str) -> Value:
    if name != "__doc__" and defines(tx, method, name):
        return _generic_get(tx, method, name)
    return _find(tx, field(tx, method, "__func__"), name)


def _super_get(tx: Tracer, proxy: Value, name: str) -> Value:
    """super_getattro."""
    after, receiver, start = (field(tx, proxy, part) for part in ("__thisclass__", "__self__", "__self_class__"))
    if name != "__class__" and isinstance(after, ClassValue) and isinstance(start, ClassValue):
        classes = mro_of(tx, start.real)
        attribute = lookup_along(tx, classes[classes.index(after.real) + 1 :], name)
        if attribute is not ABSENT:
            return bind(tx, attribute, None if receiver is start else receiver, start.real)
    return _generic_get(tx, proxy, name)


def _real_referent(proxy: Any) -> Any:
    """A proxy has no attributes of its own, but the methods that it passes on are bound to the object."""
    try:
        return proxy.__sizeof__.__self__
    except (ReferenceError, AttributeError):
        return None


def referent(tx: Tracer, proxy: Value) -> Value:
    assert isinstance(proxy, Object)
    found = tx.query(_real_referent, proxy, template="{}") if proxy.source else proxy.fields["referent"]
    if found is NONE or not (proxy.source or lifetimes.is_alive(tx, found)):
        raise breaks.OPAQUE_OBJECT("this weak proxy")
    return found


_LAZY_IMPORT = getattr(types, "LazyImportType", None)
_NATIVE_GETTERS = {
    **dict.fromkeys(weakref.ProxyTypes, lambda tx, proxy, name: get_attribute(tx, referent(tx, proxy), name)),
    object: _generic_get,
    threading.local: _generic_get,
    type: _class_get,
    type(torch.nn.attention.SDPBackend): _bound_class_get,
    types.ModuleType: _module_get,
    types.MethodType: _method_get,
    super: _super_get,
}


def native_get(tx: Tracer, native: type, owner: Value, name: str) -> Value:
    getter = _NATIVE_GETTERS.get(native)
    if getter is not None:
        return getter(tx, owner, name)
    if has_generic_attributes(native, for_writing=False):
        return _generic_get(tx, owner, name)
    if isinstance(owner, Constant) and lookup(tx, native, name).type not in C_METHODS:
        return constants.fold(tx, getattr, [owner, Constant(name)])
    raise unknown_object(owner, f"the attributes of `{native.__name__}`")


def _find(tx: Tracer, owner: Value, name: str) -> Value:
    """slot_tp_getattr_hook. A miss is ABSENT, unless the user's code raised it."""
    if id(owner.type) in _FILLED_ON_DEMAND and isinstance(owner, Object) and owner.source is not None:
        hasattr(owner.real, name)
    getter = lookup(tx, owner.type, "__getattribute__")
    try:
        if isinstance(getter, Constant) and getter.type is types.WrapperDescriptorType:
            found = native_get(tx, getter.value.__objclass__, owner, name)
        else:
            found = calls.call(tx, bind(tx, getter, owner, owner.type), [Constant(name)])
    except Raised as raised:
        if not exceptions.is_a(raised, AttributeError) or not defines(tx, owner, "__getattr__"):
            raise
        found = ABSENT
    if found is ABSENT and (fallback := special(tx, owner, "__getattr__")) is not ABSENT:
        found = calls.call(tx, fallback, [Constant(name)])
    return found if tx.graph.scope.private_from is None else late_reads.checked(tx, owner, name, found)


def find_attribute(tx: Tracer, owner: Value, name: str) -> Value:
    """The attribute, or ABSENT."""
    try:
        return _find(tx, owner, name)
    except Raised as raised:
        if exceptions.is_a(raised, AttributeError):
            return ABSENT
        raise


def get_attribute(tx: Tracer, owner: Value, name: str) -> Value:
    found = _find(tx, owner, name)
    if found is ABSENT:
        raise no_attribute(tx, owner, name)
    return found


def no_attribute(tx: Tracer, owner: Value, name: str) -> Exception:
    if isinstance(owner, ClassValue):
        subject = f"type object '{owner.real.__name__}'"
    elif isinstance(owner, Object) and owner.type is types.ModuleType:
        subject = f"module '{owner.real.__name__}'"
    elif not defines(tx, owner, name) and (is_python_class(owner.type) or owner.type.__module__ == "builtins"):
        subject = f"'{owner.type.__name__}' object"
    else:
        return unworded_error(tx, name=Constant(name), obj=owner)
    error = constants.raised(tx, AttributeError, f"{subject} has no attribute '{name}'")
    error.exception.fields.update(name=Constant(name), obj=owner)
    return error


def unworded_error(tx: Tracer, **fields: Value) -> Raised:
    """An AttributeError whose message varies between versions. It has no `args`, so reading them is a break."""
    return Raised(tx.new_object(AttributeError, **fields))


def free_cell(tx: Tracer, frame: Frame, name: str) -> Value:
    closure = field(tx, frame.function, "__closure__")
    assert isinstance(closure, TupleValue)
    return tx.realize(storage.items(tx, closure)[frame.listing.code.co_freevars.index(name)])


def module_name(tx: Tracer, frame: Frame) -> Value:
    scope = field(tx, frame.function, "__globals__")
    name = storage.get_entry(tx, scope, "__name__") if isinstance(scope, DictValue) else ABSENT
    return NONE if name is ABSENT else name
