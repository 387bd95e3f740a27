"""The call protocol: inline Python functions, and find a handler, a polyfill or a fold for the rest."""

from __future__ import annotations

import inspect
import re
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from framejit import polyfills
from framejit.guards.kinds import Is
from framejit.support import marks
from framejit.support.type_facts import C_CALLABLES, C_METHODS, name_in_errors
from framejit.torch_internals import dynamo
from framejit.tracer import breaks, constants, interpreter, scalars
from framejit.tracer.builtin import numpy_arrays, numpy_scalars, storage, twins
from framejit.tracer.decoder import Listing, decode
from framejit.tracer.frame import Frame, GeneratorValue
from framejit.tracer.handlers import TORCH_RULES, handler_for
from framejit.tracer.origins import CodeOwner, is_users, origin_of
from framejit.tracer.protocols import assignment, attributes, exceptions, folding, iteration, late_reads
from framejit.tracer.state import Tracer
from framejit.variables import (
    ABSENT,
    CONTENTS,
    NONE,
    ClassValue,
    Constant,
    DictValue,
    IteratorValue,
    Object,
    ScalarValue,
    TupleValue,
    Value,
)

Keywords = Mapping[str, Value]

_ANONYMOUS = re.compile(r"target|(kw)?args\[[^]]*\]")
_ARITY_ERROR = re.compile(r"(expected|takes|have|missing) [\w ]*arguments?\b|keyword argument")
# The modules whose handlers only use the protocols. A call of any other handler is one step of a layer's journal.
_TAKE_THEIR_OWN_STEPS = re.compile(r"\.protocols\.|\.(functions|mappings|sequences|sets|text|objects|counted|modules)$")
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE


def call(tx: Tracer, function: Value, args: Sequence[Value], kwargs: Mapping[str, Value] = {}) -> Value:
    """Call to completion. A break inside it rolls back to the instruction that led here."""
    return finish(tx, begin_call(tx, function, args, kwargs))


def finish(tx: Tracer, begun: Value | Frame) -> Value:
    return interpreter.run_nested(tx, begun) if isinstance(begun, Frame) else begun


def call_method(tx: Tracer, owner: Value, name: str, *args: Value) -> Value:
    return call(tx, attributes.get_attribute(tx, owner, name), args)


def call_polyfill(tx: Tracer, function: Callable[..., Any], *args: Value) -> Value:
    return call(tx, tx.pin(function), args)


def begin_call(tx: Tracer, function: Value, args: Sequence[Value], kwargs: Keywords) -> Value | Frame:
    """The result, or a frame whose return value will be the result."""
    function = tx.realize(function)
    while function.type is types.MethodType:
        assert isinstance(function, Object)
        args = [function.fields.get("__self__") or attributes.field(tx, function, "__self__"), *args]
        function = attributes.field(tx, function, "__func__")
    if isinstance(function, Constant) and function.type in C_CALLABLES:
        return _call_native(tx, function.value, [*map(tx.realize, args)], _realized(tx, kwargs))
    if isinstance(function, Object) and function.source is not None:
        begun = _call_known(tx, function, args, kwargs)
        if begun is not None:
            return begun
    if function.type is types.FunctionType:
        assert isinstance(function, Object)
        return inline(tx, function, args, kwargs)
    method = attributes.special(tx, function, "__call__")
    if method is ABSENT:
        raise constants.raised(tx, TypeError, f"'{name_in_errors(function.type)}' object is not callable")
    return begin_call(tx, method, args, kwargs)


def _realized(tx: Tracer, kwargs: Keywords) -> Keywords:
    return {name: tx.realize(value) for name, value in kwargs.items()}


def _call_known(tx: Tracer, function: Object, args: Sequence[Value], kwargs: Keywords) -> Value | Frame | None:
    """Calls of outside objects that have a rule of their own."""
    real = function.real
    assert function.source is not None
    if issubclass(function.type, marks.Jitted) and (own := attributes.instance_dict(tx, function)):
        return begin_call(tx, storage.get_entry(tx, own, "__wrapped__"), args, kwargs)
    if isinstance(function, ClassValue) and not numpy_arrays.is_pure(real):
        if handler_for(real) is None and polyfills.polyfill_for(real) is None and not folding.is_pure(real):
            return None
        return _try_native(tx, real, [*map(tx.realize, args)], _realized(tx, kwargs))
    rule = handler_for(real) or next(filter(None, (find(real) for find in TORCH_RULES.finders)), None)
    rule = rule or numpy_scalars.rule_for(real) or _rule_from_marks(function)
    if rule is None:
        return None
    tx.guard(Is(function.source, real))
    args, kwargs = [*map(tx.realize, args)], _realized(tx, kwargs)
    return TORCH_RULES.intercept(tx, real, args, kwargs) or _apply(tx, rule, args, kwargs)


def _rule_from_marks(function: Object) -> Callable[..., Any] | None:
    real = function.real
    if function.type is not types.FunctionType:
        return None
    if dynamo.is_disabled(real) or real.__code__ is dynamo.LAZILY_DISABLED_CODE:
        inner = vars(real).get("__wrapped__", real)
        if real.__code__ is marks.DISABLED_CODE or not getattr(inner, "__module__", "").startswith("torch.optim."):
            raise breaks.DISABLED(constants.name_of(inner))
        # The optimizers' marks are about torch.compile's limits.
        return lambda tx, /, *args, **kwargs: begin_call(tx, tx.pin(inner), args, kwargs)
    if dynamo.has_constant_result(real):
        return lambda tx, /, *args, **kwargs: TORCH_RULES.call_for_constant(tx, real, args, kwargs)
    return None


def _apply(tx: Tracer, handler: Callable[..., Any], args: Sequence[Value], kwargs: Keywords) -> Value | Frame | None:
    if tx.journal is not None and not tx.journal.is_in_step and not _TAKE_THEIR_OWN_STEPS.search(handler.__module__):
        return tx.journal.take(_apply, (handler, args, kwargs))  # type: ignore[no-any-return]
    try:
        result: Value | Frame | None = handler(tx, *args, **kwargs)
    except TypeError as error:
        assert error.__traceback__ is not None
        if error.__traceback__.tb_next is not None:
            raise
        return None  # the arguments do not fit the handler's signature
    return result


def _call_native(tx: Tracer, real: Any, args: list[Value], kwargs: Keywords) -> Value | Frame:
    result = _try_native(tx, real, args, kwargs)
    if result is None:
        for arg in args[:1] if type(real) in C_METHODS else ():
            if isinstance(arg, Object) and (refusal := attributes.unknown_object(arg, "")).kind.abandons_frame:
                raise refusal
        use = args[0].accesses.get(CONTENTS) if args and isinstance(args[0], Object) else None
        if use is not None and use.operators == tx.graph.operator_count and "pop" in constants.name_of(real):
            tx.last_use_before_pop = use.last_step
        kind = breaks.SIDE_EFFECT if folding.has_side_effects(real) else breaks.NATIVE_CALL
        raise kind(_name_of_call(real, args))
    return result


def _name_of_call(real: Any, args: list[Value]) -> str:
    """A method goes by its receiver's type, and a callable object such as `numpy.sin` by its own name."""
    if type(real) not in C_METHODS or not args:
        return constants.name_of(real)
    receiver = args[0]
    if real.__name__ == "__call__" and isinstance(receiver, Object) and receiver.type is real.__objclass__:
        return constants.name_of(receiver.real if receiver.source else receiver.type)
    return f"{receiver.type.__name__}.{real.__name__}"


def _try_native(tx: Tracer, real: Any, args: list[Value], kwargs: Keywords) -> Value | Frame | None:
    """Carry out a call of something written in C: a handler, else a fold, else a polyfill."""
    if type(real) in C_METHODS and not (args and real.__objclass__ in args[0].type.__mro__):
        if not args or args[0].type in storage.PLAIN_CONTAINERS or isinstance(args[0], (Constant, ScalarValue)):
            constants.fail_as(tx, real, *args[:1])
        return None
    if (result := TORCH_RULES.intercept(tx, real, args, kwargs)) is not None:
        return result
    if type(real) in C_METHODS and folding.bypasses_order(real, args[0].type):
        return None
    if type(real) in C_METHODS and real.__name__ in ("__iter__", "__next__") and _is_traced_iterator(args):
        return iteration.call_next(tx, args[0]) if real.__name__ == "__next__" else args[0]
    if getattr(real, "__name__", "") == "__length_hint__" and _is_traced_iterator(args):
        remaining = getattr(args[0], "remaining", None)
        return remaining and constants.wrap(tx, constants.attempt(tx, remaining))
    if type(real) in C_METHODS and not kwargs and (result := numpy_scalars.convert(tx, real, args)) is not None:
        return result
    if numpy_arrays.is_pure(real) and (result := numpy_arrays.fold(tx, real, args, kwargs)) is not None:
        return result
    if twins.has_method(real, args) and (result := twins.call(tx, real, args, kwargs)) is not None:
        return result
    handler = handler_for(real)
    if handler is not None and (handled := _apply(tx, handler, args, kwargs)) is not None:
        return handled
    if TORCH_RULES.is_operator(real):
        return TORCH_RULES.call_operator(tx, real, args, kwargs)
    if type(real) is types.WrapperDescriptorType and (result := assignment.call_native_slot(tx, real, args)):
        return result
    if (result := exceptions.call_native_constructor(tx, real, args, kwargs)) is not None:
        return result
    if not kwargs and (result := TORCH_RULES.ask(tx, real, args)) is not None:
        return result
    if real in scalars.NUMERIC_FUNCTIONS and not kwargs and args and all(map(scalars.is_scalar, args)):
        return scalars.compute(tx, real, *args)
    polyfill = polyfills.polyfill_for(real)
    # A polyfill keeps the identity of a mutable argument's items, and leaves its numbers open.
    if (result := folding.try_fold(tx, real, args, kwargs, is_last_resort=polyfill is None)) is not None:
        return result
    if polyfill is not None:
        return _run_polyfill(tx, real, polyfill, args, kwargs)
    if handler is not None and not _fits(handler, args, kwargs) and folding.can_rehearse(real):
        _fail_if_miscounted(tx, real, args, kwargs)
    return None


def _is_traced_iterator(args: list[Value]) -> bool:
    return len(args) == 1 and isinstance(args[0], (IteratorValue, GeneratorValue))


def _fail_if_miscounted(tx: Tracer, real: Any, args: list[Value], kwargs: Keywords) -> NoReturn:
    """Our version does not take these arguments. The original may, in which case stand-ins prove nothing."""
    try:
        constants.fail_as(tx, real, *args, **kwargs)
    except breaks.Raised as raised:
        if not _ARITY_ERROR.search(str(constants.unwrap(tx, raised.exception.fields["args"]))):
            raise breaks.NATIVE_CALL(constants.name_of(real)) from None
        raise


def _fits(handler: Callable[..., Any], args: list[Value], kwargs: Keywords) -> bool:
    try:
        inspect.signature(handler).bind(None, *args, **kwargs)
    except TypeError:
        return False
    return True


def _run_polyfill(tx: Tracer, real: Any, polyfill: Callable[..., Any], args: list[Value], kwargs: Keywords) -> Value:
    function = tx.pin(polyfill)
    assert isinstance(function, Object)
    listing = decode(polyfill.__code__)
    variables = _bind_arguments(tx, function, listing, args, kwargs)
    if variables is None:
        _fail_if_miscounted(tx, real, args, kwargs)
    result = finish(tx, _enter(tx, function, listing, variables))
    if isinstance(result, GeneratorValue) and isinstance(real, type) and hasattr(real, "__next__"):
        result.type = real  # the generator stands for one of CPython's iterators
    elif isinstance(result, Object) and result.type is types.FunctionType and isinstance(real, type):
        result.fields["stands for"] = tx.class_value(real)
    return result


def inline(tx: Tracer, function: Object, args: Sequence[Value], kwargs: Keywords) -> Value | Frame:
    code = attributes.field(tx, function, "__code__")
    assert isinstance(code, Constant)
    if code.value.co_flags & _ASYNC:
        raise breaks.OPAQUE_OBJECT(f"the coroutine `{code.value.co_qualname}`")
    listing = decode(code.value)
    variables = _bind_arguments(tx, function, listing, args, kwargs)
    if variables is None:
        _fail_to_bind(tx, function, code.value, args, kwargs)
    assert variables is not None
    if is_users(code.value.co_filename):
        if not tx.graph.operator_count:
            _name_arguments(variables)
        tx.entered_users_code_at = tx.step
    return _enter(tx, function, listing, variables)


def _name_arguments(variables: dict[str, Value]) -> None:
    """Reports should use the user's names, not those of the wrappers through which the arguments came."""
    for name, value in variables.items():
        if value.source is not None and _ANONYMOUS.fullmatch(str(value.source)):
            value.source.label = name


def _enter(tx: Tracer, function: Object, listing: Listing, variables: dict[str, Value]) -> Value | Frame:
    if listing.takes_iterable:
        variables[".0"] = iteration.get_iterator(tx, tx.realize(variables[".0"]))
    frame = Frame(function, listing, variables)
    frame.called_at = tx.step
    if listing.code.co_flags & inspect.CO_GENERATOR:
        generator = tx.new(GeneratorValue(types.GeneratorType, frame))
        for name in ("__name__", "__qualname__"):
            generator.fields[name] = Constant(getattr(listing.code, "co_" + name.strip("_")))
        tx.generators.append(generator)
        return generator
    if origin_of(listing.code.co_filename) is CodeOwner.POLYFILL:
        return interpreter.run_nested(tx, frame)  # CPython must never resume inside one
    return frame


def _bind_arguments(
    tx: Tracer, function: Object, listing: Listing, args: Sequence[Value], kwargs: Keywords
) -> dict[str, Value] | None:
    """The frame's first locals, as initialize_locals makes them, or None if the arguments do not fit."""
    code = listing.code
    names, count = code.co_varnames, code.co_argcount
    named_end = rest = count + code.co_kwonlyargcount
    variables = dict(zip(names[:count], args, strict=False))
    if code.co_flags & inspect.CO_VARARGS:
        variables[names[rest]] = tx.new_tuple(list(args[count:]))
        rest += 1
    elif len(args) > count:
        return None
    extra: dict[Any, Value] = {}
    for name, value in kwargs.items():
        if name not in names[code.co_posonlyargcount : named_end]:
            extra[name] = value
        elif name in variables:
            return None
        else:
            variables[name] = value
    if code.co_flags & inspect.CO_VARKEYWORDS:
        variables[names[rest]] = tx.new_dict(extra)
    elif extra:
        return None
    for position in range(min(len(args), count), named_end):
        if names[position] not in variables:
            default = _default(tx, function, names[position], position - count)
            if default is ABSENT:
                return None
            late_reads.check_default(tx, code, names[position], default)
            variables[names[position]] = default
    return variables


def _default(tx: Tracer, function: Object, name: str, from_end: int) -> Value:
    defaults = attributes.field(tx, function, "__defaults__" if from_end < 0 else "__kwdefaults__")
    if isinstance(defaults, DictValue):
        return storage.get_entry(tx, defaults, name)
    items = storage.items(tx, defaults) if isinstance(defaults, TupleValue) else []
    return items[from_end] if 0 < -from_end <= len(items) else ABSENT


def _fail_to_bind(tx: Tracer, function: Object, code: types.CodeType, args: Sequence[Value], kwargs: Keywords) -> None:
    """Let CPython word the error, by calling a twin of the function with arguments that do not fit it either."""
    twin = types.FunctionType(code, {}, closure=tuple(types.CellType() for _ in code.co_freevars))
    twin.__qualname__ = constants.unwrap(tx, attributes.field(tx, function, "__qualname__"))
    if isinstance(defaults := attributes.field(tx, function, "__defaults__"), TupleValue):
        twin.__defaults__ = (None,) * len(storage.items(tx, defaults))
    if isinstance(keywords := attributes.field(tx, function, "__kwdefaults__"), DictValue):
        twin.__kwdefaults__ = dict.fromkeys(map(str, storage.entries(tx, keywords)))
    constants.fail_as(tx, twin, *[NONE] * len(args), **dict.fromkeys(kwargs, NONE))
