"""The iterator protocol, and generators."""

from __future__ import annotations

import types
import weakref
from collections.abc import Iterator

from framejit.guards.sources import Slot
from framejit.polyfills import protocols as polyfills
from framejit.support.type_facts import C_METHODS, name_in_errors
from framejit.tracer import breaks, constants, interpreter
from framejit.tracer.breaks import Raised
from framejit.tracer.builtin import storage, twins
from framejit.tracer.frame import Frame, GeneratorValue, is_pending
from framejit.tracer.handlers import handles
from framejit.tracer.origins import CodeOwner, origin_of
from framejit.tracer.protocols import attributes, calls, exceptions
from framejit.tracer.state import Tracer
from framejit.variables import ABSENT, NONE, TRUE, IteratorValue, ListValue, Object, TupleValue, Value


def get_iterator(tx: Tracer, value: Value) -> Value:
    """PyObject_GetIter."""
    if isinstance(value, (IteratorValue, GeneratorValue)):
        return value
    method = attributes.lookup(tx, value.type, "__iter__")
    is_own_iterator = method.type in C_METHODS and attributes.lookup(tx, value.type, "__next__").type in C_METHODS
    if is_own_iterator and value.type not in weakref.ProxyTypes and not twins.is_twin(value):
        return value
    if method is ABSENT and attributes.defines(tx, value, "__getitem__"):
        return calls.call_polyfill(tx, polyfills.iterate_by_index, value)
    if method is ABSENT or method is NONE:
        raise constants.raised(tx, TypeError, f"'{name_in_errors(value.type)}' object is not iterable")
    iterator = calls.call(tx, attributes.bind(tx, method, value, value.type), [])
    if not attributes.defines(tx, iterator, "__next__"):
        raise constants.raised(tx, TypeError, f"iter() returned non-iterator of type '{name_in_errors(iterator.type)}'")
    return iterator


def is_iterable(tx: Tracer, value: Value) -> bool:
    return any(attributes.defines(tx, value, name) for name in ("__iter__", "__getitem__"))


def call_next(tx: Tracer, iterator: Value) -> Value:
    """`next(iterator)`, which raises StopIteration at the end."""
    if isinstance(iterator, GeneratorValue):
        return _send(tx, iterator, NONE)
    if isinstance(iterator, IteratorValue):
        item = advance(tx, iterator)
        if item is None:
            raise constants.raised(tx, StopIteration)
        return tx.realize(item)
    method = attributes.lookup(tx, iterator.type, "__next__")
    if method is ABSENT:
        raise constants.raised(tx, TypeError, f"'{name_in_errors(iterator.type)}' object is not an iterator")
    if method.type in C_METHODS and not twins.is_twin(iterator):
        if isinstance(iterator.source, Slot) and is_pending(iterator):
            # An earlier segment had to leave it to CPython, for a reason that has been reported.
            is_over_data = iterator.type.__name__.endswith("iterator")
            raise breaks.Cut(tx.step, runs_instruction=True, enters=not is_over_data)
        raise breaks.LIVE_ITERATOR(iterator.type.__name__)
    return calls.call(tx, attributes.bind(tx, method, iterator, iterator.type), [])


def advance(tx: Tracer, iterator: Value) -> Value | None:
    """PyIter_Next: the next item, perhaps unread, or None at the end."""
    if isinstance(iterator, IteratorValue):
        tx.graph.check_write(iterator)
        return iterator.advance()
    if isinstance(iterator, GeneratorValue):
        yielded, value = resume(tx, iterator, NONE)
        return value if yielded else None
    try:
        return call_next(tx, iterator)
    except Raised as raised:
        if exceptions.is_a(raised, StopIteration):
            return None
        raise


def iterate(tx: Tracer, iterable: Value) -> Iterator[Value]:
    iterator = get_iterator(tx, iterable)
    while (item := advance(tx, iterator)) is not None:
        interpreter.count_work(tx)
        yield item


def unpack(tx: Tracer, iterable: Value) -> list[Value]:
    """A new list of the items, some perhaps unread."""
    if isinstance(iterable, (TupleValue, ListValue)) and iterable.type in storage.PLAIN_CONTAINERS:
        return list(storage.items(tx, iterable))
    return list(iterate(tx, iterable))


def resume(tx: Tracer, generator: GeneratorValue, sent: Value | Raised) -> tuple[bool, Value]:
    """gen_send_ex2: run until the generator yields (True and the item) or returns (False and the result)."""
    tx.graph.check_write(generator)
    frame = generator.frame
    if generator.running:
        raise constants.raised(tx, ValueError, "generator already executing")
    if frame is None or (isinstance(sent, Raised) and not generator.started):
        if "interrupted" in generator.fields:
            raise breaks.OPAQUE_OBJECT(f"a `{generator.type.__name__}` that goes on after an exception")
        generator.frame = None
        if isinstance(sent, Raised):
            raise sent
        return False, NONE
    if not generator.started and sent is not NONE:
        raise constants.raised(tx, TypeError, "can't send non-None value to a just-started generator")
    generator.running = True
    try:
        if isinstance(sent, Raised):
            outcome = _throw_into(tx, frame, sent)
            if outcome is not None and not isinstance(outcome, Raised):
                return True, outcome
            value = interpreter.run_nested(tx, frame, outcome)
        else:
            if generator.started:
                frame.stack.append(sent)
            generator.started = True
            value = interpreter.run_nested(tx, frame)
    except Raised as raised:
        generator.frame = None
        return _ended_by(tx, generator, frame, raised)
    finally:
        generator.running = False
    if frame.listing.instructions[frame.offset].op == "YIELD_VALUE":
        return True, value
    generator.frame = None
    return False, value


def _ended_by(tx: Tracer, generator: GeneratorValue, frame: Frame, raised: Raised) -> tuple[bool, Value]:
    if origin_of(frame.listing.code.co_filename) is CodeOwner.POLYFILL:
        if exceptions.is_a(raised, StopIteration):
            return False, NONE
        generator.fields["interrupted"] = TRUE  # the iterator that it stands for could go on
    elif exceptions.is_a(raised, StopIteration):
        error = constants.raised(tx, RuntimeError, "generator raised StopIteration")
        error.exception.fields.update(__cause__=raised.exception, __context__=raised.exception)
        error.exception.fields["__suppress_context__"] = TRUE
        raise error from None
    raise raised


def _throw_into(tx: Tracer, frame: Frame, raised: Raised) -> Value | Raised | None:
    """Pass an exception down a `yield from`. Gives what to yield, what to raise in `frame`, or None to go on."""
    send = frame.listing.instructions[frame.offset - 1]
    if send.op != "SEND":
        return raised
    closing = exceptions.is_a(raised, GeneratorExit)
    method = attributes.find_attribute(tx, tx.realize(frame.stack[-1]), "close" if closing else "throw")
    if method is ABSENT:
        return raised
    try:
        yielded = calls.call(tx, method, [] if closing else [raised.exception])
    except Raised as inner:
        if closing or not exceptions.is_a(inner, StopIteration):
            return inner
        frame.stack[-1] = attributes.field(tx, inner.exception, "value")
        frame.next_offset = send.target
        return None
    return raised if closing else yielded


def delegate(tx: Tracer, receiver: Value, sent: Value) -> tuple[bool, Value]:
    """One round of `yield from`."""
    if isinstance(receiver, GeneratorValue) and receiver.type is types.GeneratorType:
        return resume(tx, receiver, sent)
    try:
        return True, call_next(tx, receiver) if sent is NONE else calls.call_method(tx, receiver, "send", sent)
    except Raised as raised:
        if exceptions.is_a(raised, StopIteration):
            return False, attributes.field(tx, raised.exception, "value")
        raise


def _send(tx: Tracer, generator: GeneratorValue, sent: Value | Raised) -> Value:
    yielded, value = resume(tx, generator, sent)
    if not yielded:
        raise constants.raised(tx, StopIteration, *([] if value is NONE else [value]))
    return tx.realize(value)


def _traced(generator: Value) -> GeneratorValue:
    if not isinstance(generator, GeneratorValue):
        raise breaks.LIVE_ITERATOR("generator")
    return generator


@handles(types.GeneratorType.send)
def _generator_send(tx: Tracer, generator: Value, value: Value, /) -> Value:
    return _send(tx, _traced(generator), value)


@handles(types.GeneratorType.throw)
def _generator_throw(tx: Tracer, generator: Value, error: Value, instance: Value = NONE, _: Value = NONE, /) -> Value:
    error = error if instance is NONE else instance
    if not issubclass(error.type, (type, BaseException)):
        raise breaks.NATIVE_CALL("generator.throw")
    exception = exceptions.instantiate(tx, error)
    exceptions.require_traced(tx, exception)
    return _send(tx, _traced(generator), Raised(exception))


@handles(types.GeneratorType.close)
def _generator_close(tx: Tracer, generator: Value, /) -> Value:
    try:
        yielded, value = resume(tx, _traced(generator), constants.raised(tx, GeneratorExit))
    except Raised as raised:
        if exceptions.is_a(raised, GeneratorExit):
            return NONE
        raise
    if yielded:
        raise constants.raised(tx, RuntimeError, "generator ignored GeneratorExit")
    if value is not NONE:
        raise breaks.NATIVE_CALL("generator.close")  # only some versions pass the value on
    return NONE


def unfinished(tx: Tracer) -> Object | None:
    """A suspended generator whose closing can be observed. CPython closes one at the moment that it frees it."""

    def effects() -> tuple[object, ...]:
        return tx.writes, tx.graph.operator_count, tx.graph.modes, len(tx.effects)

    for generator in list(tx.generators):
        if generator.started and (frame := generator.frame) and frame.listing.instructions[frame.offset].handler:
            before = effects()
            try:
                _generator_close(tx, generator)
            except (Raised, breaks.GraphBreak, breaks.Cut):
                return generator
            if effects() != before:
                return generator
    return None
