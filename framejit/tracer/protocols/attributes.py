"""Attribute lookup, assignment and deletion."""

from __future__ import annotations

import collections
import functools
import gc
import threading
import types
from typing import Any

import torch

from framejit.guards.sources import MISSING, ClassAttribute, InstanceDict, Member
from framejit.polyfills import protocols as polyfills
from framejit.support.type_facts import (
    C_FIELDS,
    C_METHODS,
    find_in_mro,
    has_generic_attributes,
    is_immutable_class,
    is_python_class,
)
from framejit.tracer import breaks, constants
from framejit.tracer.breaks import Raised
from framejit.tracer.builtin import storage
from framejit.tracer.frame import GeneratorValue
from framejit.tracer.handlers import handles, methods
from framejit.tracer.protocols import calls, exceptions
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules import tensors
from framejit.variables import (
    ABSENT,
    FALSE,
    NONE,
    TRUE,
    ClassValue,
    Constant,
    DictValue,
    Object,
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
_KEPT_IN_CLASS_DICT = ("__doc__", "__module__", "__annotations__", "__abstractmethods__", "__type_params__")
_BOUND_TYPES: dict[type, type] = {
    types.MethodDescriptorType: types.BuiltinMethodType,
    types.ClassMethodDescriptorType: types.BuiltinMethodType,
    types.WrapperDescriptorType: types.MethodWrapperType,
}
_COMPUTED = ("__isabstractmethod__",)  # but these run code
_WRITABLE = (types.FunctionType, types.CellType, BaseException, collections.defaultdict, StopIteration)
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
        return attribute if instance is None else _get_field(tx, instance, attribute.value)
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
        return _get_field(tx, owner, descriptor) if label is None else read_field(tx, owner, descriptor, label)
    return tx.realize(value)


def true_type(value: Value) -> type:
    """All bound methods are tracked as one type, but those of functions written in C have types of their own."""
    function = value.fields.get("__func__") if isinstance(value, Object) and value.type is types.MethodType else None
    return value.type if function is None else _BOUND_TYPES.get(function.type, value.type)


def _get_field(tx: Tracer, owner: Value, descriptor: Any) -> Value:
    name, defined_in = descriptor.__name__, descriptor.__objclass__
    if name == "__class__" and defined_in is object:
        return tx.class_value(true_type(owner))
    if not isinstance(owner, Object):
        return constants.fold(tx, descriptor.__get__, [owner])
    if defined_in not in owner.type.__mro__:
        raise breaks.OPAQUE_OBJECT(f"the descriptor `{name}` on an object of another class")
    if name == "__dict__":
        return _class_namespace(tx, owner) if isinstance(owner, ClassValue) else instance_dict(tx, owner) or ABSENT
    if name in owner.fields:
        return tx.realize(owner.fields[name])
    if isinstance(owner, TensorValue):
        return tensors.get_attribute(tx, owner, descriptor)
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
            return NONE
        if is_python_class(defined_in):
            return ABSENT  # a slot that has not been assigned
        if name == "__isabstractmethod__":
            parts = [owner.fields[part] for part in ("__func__", "fget", "fset", "fdel") if part in owner.fields]
            return calls.call_polyfill(tx, polyfills.any_is_abstract, *parts)
        if defined_in is BaseException and name in _EXCEPTION_DEFAULTS:
            return _EXCEPTION_DEFAULTS[name]
    elif type(descriptor) is types.MemberDescriptorType or (defined_in in _READABLE and name not in _COMPUTED):
        return read_field(tx, owner, descriptor)
    raise unknown_object(owner, f"`{defined_in.__name__}.{name}`")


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
    if name in _KEPT_IN_CLASS_DICT and name in owner.members:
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


def _mapping_behind(proxy: Any) -> Any:
    return gc.get_referents(proxy)[0]


def _real_class_dict(kind: type) -> Any:
    return _mapping_behind(vars(kind))


def _class_namespace(tx: Tracer, owner: ClassValue) -> Value:
    if owner.source is None:
        members: dict[Any, Value] = owner.members
        return tx.new_object(types.MappingProxyType, mapping=tx.new_dict(members))
    if owner.members:
        raise breaks.OPAQUE_OBJECT("the `__dict__` of a class that the traced code has changed")
    return tx.new_object(types.MappingProxyType, mapping=tx.query(_real_class_dict, owner, template="{}.__dict__"))


def proxied_mapping(tx: Tracer, proxy: Object) -> Value:
    if "mapping" not in proxy.fields:
        proxy.fields["mapping"] = tx.query(_mapping_behind, proxy, template="{}")
    return proxy.fields["mapping"]


def unknown_object(value: Value, what: str) -> breaks.GraphBreak:
    if issubclass(value.type, torch.Tensor) and not isinstance(value, TensorValue):
        return breaks.UNUSUAL_TENSOR(f"`{value.source}`")
    return breaks.OPAQUE_OBJECT(what)


def instance_dict(tx: Tracer, owner: Value) -> DictValue | None:
    if not isinstance(owner, Object):
        return None
    if owner.attributes is None:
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


def _is_data_descriptor(tx: Tracer, attribute: Value) -> bool:
    kind = attribute.type
    if attribute is ABSENT or kind is types.FunctionType:
        return False
    return lookup(tx, kind, "__set__") is not ABSENT or lookup(tx, kind, "__delete__") is not ABSENT


def _overrides_instance(tx: Tracer, attribute: Value) -> bool:
    return _is_data_descriptor(tx, attribute) and lookup(tx, attribute.type, "__get__") is not ABSENT


def _generic_get(tx: Tracer, owner: Value, name: str) -> Value:
    """_PyObject_GenericGetAttrWithDict."""
    attribute = lookup(tx, owner.type, name)
    if not _overrides_instance(tx, attribute) and (attributes := instance_dict(tx, owner)):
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


def _module_get(tx: Tracer, module: Value, name: str) -> Value:
    found = _generic_get(tx, module, name)
    if found is ABSENT and (fallback := _generic_get(tx, module, "__getattr__")) is not ABSENT:
        return calls.call(tx, fallback, [Constant(name)])
    return found


def _method_get(tx: Tracer, method: Value, name: str) -> Value:
    if name != "__doc__" and lookup(tx, method.type, name) is not ABSENT:
        return _generic_get(tx, method, name)
    return _find(tx, field(tx, method, "__func__"), name)


def _super_get(tx: Tracer, proxy: Value, name: str) -> Value:
    """super_getattro."""
    after, receiver, start = (field(tx, proxy, part) for part in ("__thisclass__", "__self__", "__self_class__"))
    if name != "__class__" and isinstance(after, ClassValue) and isinstance(start, ClassValue):
        classes = start.real.__mro__
        attribute = lookup_along(tx, classes[classes.index(after.real) + 1 :], name)
        if attribute is not ABSENT:
            return bind(tx, attribute, None if receiver is start else receiver, start.real)
    return _generic_get(tx, proxy, name)


_NATIVE_GETTERS = {
    object: _generic_get,
    threading.local: _generic_get,
    type: _class_get,
    types.ModuleType: _module_get,
    types.MethodType: _method_get,
    super: _super_get,
}


def _native_get(tx: Tracer, native: type, owner: Value, name: str) -> Value:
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
    getter = lookup(tx, owner.type, "__getattribute__")
    try:
        if isinstance(getter, Constant) and getter.type is types.WrapperDescriptorType:
            found = _native_get(tx, getter.value.__objclass__, owner, name)
        else:
            found = calls.call(tx, bind(tx, getter, owner, owner.type), [Constant(name)])
    except Raised as raised:
        if not exceptions.is_a(raised, AttributeError) or lookup(tx, owner.type, "__getattr__") is ABSENT:
            raise
        found = ABSENT
    if found is ABSENT and (fallback := special(tx, owner, "__getattr__")) is not ABSENT:
        return calls.call(tx, fallback, [Constant(name)])
    return found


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
        raise _no_attribute(tx, owner, name)
    return found


def _no_attribute(tx: Tracer, owner: Value, name: str) -> Exception:
    if isinstance(owner, ClassValue):
        subject = f"type object '{owner.real.__name__}'"
    elif isinstance(owner, Object) and owner.type is types.ModuleType:
        subject = f"module '{owner.real.__name__}'"
    elif lookup(tx, owner.type, name) is ABSENT and (
        is_python_class(owner.type) or owner.type.__module__ == "builtins"
    ):
        subject = f"'{owner.type.__name__}' object"
    else:
        return _unworded_error(tx, name=Constant(name), obj=owner)
    error = constants.raised(tx, AttributeError, f"{subject} has no attribute '{name}'")
    error.exception.fields.update(name=Constant(name), obj=owner)
    return error


def _unworded_error(tx: Tracer, **fields: Value) -> Raised:
    """An AttributeError whose message varies between versions. It has no `args`, so reading them is a break."""
    return Raised(tx.new_object(AttributeError, **fields))


def set_attribute(tx: Tracer, owner: Value, name: str, value: Value) -> None:
    """PyObject_SetAttr. ABSENT deletes."""
    if value is ABSENT:
        calls.call(tx, special(tx, owner, "__delattr__"), [Constant(name)])
    else:
        calls.call(tx, special(tx, owner, "__setattr__"), [Constant(name), value])


def _set_through_descriptor(tx: Tracer, owner: Value, name: str, value: Value) -> bool:
    attribute = lookup(tx, owner.type, name)
    if not _is_data_descriptor(tx, attribute):
        return False
    setter = special(tx, attribute, "__delete__" if value is ABSENT else "__set__")
    if setter is ABSENT:
        raise constants.raised(tx, AttributeError, "__delete__" if value is ABSENT else "__set__")
    calls.call(tx, setter, [owner] if value is ABSENT else [owner, value])
    return True


def _generic_set(tx: Tracer, owner: Value, name: str, value: Value) -> None:
    """_PyObject_GenericSetAttrWithDict."""
    if _set_through_descriptor(tx, owner, name, value):
        return
    attributes = instance_dict(tx, owner)
    if attributes is None or (value is ABSENT and storage.get_entry(tx, attributes, name) is ABSENT):
        raise _unworded_error(tx)
    if attributes.source is not None and tx.frame in tx.asked_if_compiling:
        tx.compile_time_writes[attributes] = tx.frame
        if len(tx.graph.scopes) > 1:  # a subgraph cannot have this write, but may have what eager does in its place
            tx.policy.eager_frames.add(tx.frame.listing)
            raise breaks.Retrace
    storage.set_entry(tx, attributes, name, value)


def _class_set(tx: Tracer, owner: Value, name: str, value: Value) -> None:
    """type_setattro."""
    assert isinstance(owner, ClassValue)
    is_local, descriptor = owner.source is None, lookup(tx, owner.type, name)
    is_field = descriptor.type in C_FIELDS
    if not is_field and _set_through_descriptor(tx, owner, name, value):
        return
    can_delete = is_local and not is_field and name in owner.members
    can_set = not is_field or (is_local and name in (*_KEPT_IN_CLASS_DICT, "__name__", "__qualname__"))
    if is_immutable_class(owner.real) or not (can_delete if value is ABSENT else can_set):
        raise breaks.OPAQUE_OBJECT(f"this change to the class `{owner.real.__name__}`")
    tx.write_to(owner)
    if is_field and name in ("__name__", "__qualname__", "__module__", "__abstractmethods__"):
        constants.attempt(tx, vars(type)[name].__set__, owner.real, constants.unwrap(tx, value))
    if value is ABSENT:
        del owner.members[name]
    elif not is_field or name in _KEPT_IN_CLASS_DICT:
        owner.members[name] = value
    tx.written_class_names.add(name)
    for key in [key for key in tx.class_attributes if key[1] == name]:
        del tx.class_attributes[key]


def call_native_slot(tx: Tracer, slot: Any, args: list[Value]) -> Value | None:
    """A call of `__getattribute__`, `__setattr__` or `__delattr__` of any class written in C."""
    native, count = slot.__objclass__, {"__getattribute__": 2, "__delattr__": 2, "__setattr__": 3}.get(slot.__name__)
    if len(args) != count or args[1].type is not str or not issubclass(args[0].type, native):
        return None
    owner, name = args[0], constants.unwrap(tx, args[1])
    if slot.__name__ == "__getattribute__":
        found = _native_get(tx, native, owner, name)
        if found is ABSENT:
            raise _no_attribute(tx, owner, name)
        return found
    value = args[2] if count == 3 else ABSENT
    if isinstance(owner, ClassValue):
        if native is not type:
            return None
        _class_set(tx, owner, name, value)
    elif native is threading.local or has_generic_attributes(native, for_writing=True):
        _generic_set(tx, owner, name, value)
    else:
        return None
    return NONE


def set_field(tx: Tracer, owner: Object, descriptor: Any, value: Value) -> None:
    tx.write_to(owner)
    owner.fields[descriptor.__name__] = value
    owner.written_fields[descriptor.__name__] = descriptor


def _accepts(descriptor: Any, value: Value) -> bool:
    """Whether the assignment is sure to succeed and to store just this value."""
    if is_python_class(descriptor.__objclass__):
        return type(descriptor) is types.MemberDescriptorType
    if descriptor.__objclass__ not in _WRITABLE or value is ABSENT:
        return False
    expected: dict[str, Any] = {
        **dict.fromkeys(("__name__", "__qualname__"), str),
        **dict.fromkeys(("__doc__", "__module__", "__annotate__", "cell_contents", "default_factory", "value"), object),
        **dict.fromkeys(("__type_params__", "args"), tuple),
        "__annotations__": dict,
        "__kwdefaults__": dict | None,
        "__defaults__": tuple | None,
        **dict.fromkeys(("__cause__", "__context__"), BaseException | None),
        "__traceback__": types.TracebackType | None,
        "__suppress_context__": bool,
    }
    return issubclass(value.type, expected.get(descriptor.__name__, ()))


@handles(*methods("__set__", *C_FIELDS), *methods("__delete__", *C_FIELDS))
def _write_field(tx: Tracer, descriptor: Constant, owner: Value, value: Value = ABSENT, /) -> Value:
    real = descriptor.value
    if isinstance(owner, TensorValue):
        tensors.set_attribute(tx, owner, real, value)
    elif isinstance(owner, Object) and real.__objclass__ in owner.type.__mro__ and _accepts(real, value):
        if value is ABSENT and _get_field(tx, owner, real) is ABSENT:
            raise constants.raised(tx, AttributeError, real.__name__)
        set_field(tx, owner, real, value)
        if real is vars(BaseException)["__cause__"]:
            set_field(tx, owner, vars(BaseException)["__suppress_context__"], TRUE)
    else:
        raise unknown_object(owner, f"this assignment to `{real.__objclass__.__name__}.{real.__name__}`")
    return NONE


@handles(*methods("__get__", types.FunctionType, *C_METHODS, *C_FIELDS))
def _bind_explicitly(tx: Tracer, attribute: Value, instance: Value, owner: Value = NONE, /) -> Value | None:
    bound = bind(tx, attribute, None if instance is NONE else instance, instance.type)
    if bound is ABSENT:
        raise _unworded_error(tx)
    return bound


@handles(vars(property)["__get__"])
def _property_get(tx: Tracer, descriptor: Value, instance: Value, owner: Value = NONE, /) -> Value | None:
    if instance is NONE:
        return descriptor
    getter = field(tx, descriptor, "fget")
    return None if getter is NONE else calls.call(tx, getter, [instance])


@handles(property.__set__, property.__delete__)
def _property_set(tx: Tracer, descriptor: Value, instance: Value, value: Value = ABSENT, /) -> Value:
    setter = field(tx, descriptor, "fdel" if value is ABSENT else "fset")
    if setter is NONE:
        raise _unworded_error(tx)
    calls.call(tx, setter, [instance] if value is ABSENT else [instance, value])
    return NONE


@handles(vars(staticmethod)["__get__"])
def _static_get(tx: Tracer, descriptor: Value, instance: Value, owner: Value = NONE, /) -> Value:
    return field(tx, descriptor, "__func__")


@handles(vars(classmethod)["__get__"])
def _class_method_get(tx: Tracer, descriptor: Value, instance: Value, owner: Value = NONE, /) -> Value | None:
    function = field(tx, descriptor, "__func__")
    is_plain = lookup(tx, function.type, "__get__") is ABSENT and lookup(tx, function.type, "__call__") is not ABSENT
    if function.type is not types.FunctionType and not is_plain:
        return None  # chained descriptors differ between versions
    return tx.new_method(function, tx.class_value(instance.type) if owner is NONE else owner)


_TupleGetter: Any = type(collections.namedtuple("Sample", "first").first)  # type: ignore[attr-defined]


def _tuple_getter_index(getter: Any) -> int:
    return int(getter.__reduce__()[1][0])


@handles(vars(_TupleGetter)["__get__"])
def _named_item(tx: Tracer, getter: Object, instance: Value, owner: Value = NONE, /) -> Value | None:
    if not isinstance(instance, TupleValue):
        return getter if instance is NONE else None
    index = getter.fields["index"] if getter.source is None else tx.query(_tuple_getter_index, getter)
    return calls.call(tx, Constant(tuple.__getitem__), [instance, index])


@handles(_TupleGetter)
def _new_tuple_getter(tx: Tracer, index: Value, doc: Value, /) -> Value:
    return tx.new_object(_TupleGetter, index=index, __doc__=doc)
