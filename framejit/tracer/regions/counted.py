"""Iterators whose item on any trip is a formula: a range or a tensor's rows, also reversed, numbered and zipped."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import torch

from framejit.polyfills import scans
from framejit.polyfills.builtin_functions import better
from framejit.shapes import SMALL_INT
from framejit.tracer import constants, scalars
from framejit.tracer.builtin import storage
from framejit.tracer.frame import Frame
from framejit.tracer.handlers import handles
from framejit.tracer.origins import is_users
from framejit.tracer.regions.flow import loop_fed_by
from framejit.tracer.regions.ledger import Site
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules.operators import call_operator
from framejit.variables import FALSE, Constant, IteratorValue, ScalarValue, TensorValue, Value

_ZERO = Constant(0)
LONG_TRIPS = 64
_TRIPS_IF_CHANGING = 8  # fewer are unrolled for the first two counts
_WITH_REGIONS = (scans.__file__, torch.distributions.constraints.__file__)  # besides the user's files


class Items(NamedTuple):
    length: Value
    at: Callable[[Value], Value]
    tensors: Sequence[TensorValue] = ()  # whose rows they are


class Counted(IteratorValue):
    """Only a `for` statement advances it. Once `position` trips have been unrolled, the rest may be one region."""

    is_counted = True

    def __init__(self, tx: Tracer, kind: type, site: Site, items: Items) -> None:
        def refuse() -> NoReturn:
            raise tx.graph.regions.refuse(site, "its iterator is passed to something else")

        super().__init__(kind, refuse)
        self.site, self.items, self.position = site, items, 0
        self.may_be_empty = _may_be_empty(tx, items.length)
        self.is_guarded = False  # its first trip is about to start, in a branch on whether it has any
        self.first_operators = tx.graph.operator_count
        self.fields.update((str(at), tensor) for at, tensor in enumerate(items.tensors))


def may_hold_regions(tx: Tracer, frame: Frame) -> bool:
    code = frame.listing.code
    is_suitable = is_users(code.co_filename) or code.co_filename in _WITH_REGIONS or code is better.__code__
    return tx.policy.keeps_regions and is_suitable and not code.co_flags & inspect.CO_GENERATOR


def _arithmetic(tx: Tracer, function: Callable[..., int], left: Value, right: int | Value) -> Value:
    return scalars.compute(tx, function, left, Constant(right) if isinstance(right, int) else right)


def _of_range(tx: Tracer, value: Value, is_reversed: bool = False) -> Items | None:
    start, stop, stride = storage.bounds(tx, value)
    step = constants.unwrap(tx, stride)
    if start.type is not int or stop.type is not int:
        return None
    count = _arithmetic(tx, operator.sub, *((stop, start) if step > 0 else (start, stop)))
    if abs(step) != 1:
        count = _arithmetic(tx, operator.floordiv, _arithmetic(tx, operator.add, count, abs(step) - 1), abs(step))

    def at(trip: Value) -> Value:
        if is_reversed:
            trip = _arithmetic(tx, operator.sub, _arithmetic(tx, operator.sub, count, 1), trip)
        return _arithmetic(tx, operator.add, start, _arithmetic(tx, operator.mul, trip, step))

    return Items(count, at)


def _items_of(tx: Tracer, value: Value) -> Items | None:
    if isinstance(value, Counted):
        return value.items
    if value.type is range:
        return _of_range(tx, value)
    if not isinstance(value, TensorValue) or not tx.graph.example(value).dim() or not tx.graph.example(value).is_cpu:
        return None
    size = tx.graph.example(value).shape[0]
    count = tx.graph.number(size, recipe=(torch.Tensor.size, (value, _ZERO)))
    if not isinstance(size, int):
        tx.graph.integers.note_size(size)
    return Items(count, lambda trip: call_operator(tx, torch.select, [value, _ZERO, trip], {}), [value])


def _site(tx: Tracer, *iterables: Value) -> Site | None:
    """The loop that the current instruction works for, if these could make it a region."""
    frame = tx.frame
    if not all(x.type is range or isinstance(x, (TensorValue, Counted)) for x in iterables):
        return None
    head = loop_fed_by(frame.listing, frame.offset) if iterables and may_hold_regions(tx, frame) else None
    return None if head is None or (frame.listing, head) in tx.policy.refused_regions else (frame.listing, head)


def _may_be_empty(tx: Tracer, count: Value) -> bool:
    if not (isinstance(count, ScalarValue) and count.depends_on_data):
        return False
    is_started = _arithmetic(tx, operator.gt, count, 0)  # an outer loop's counter may tell
    return not (isinstance(is_started, Constant) and is_started.value)


def entry_of(site: Site) -> Site:
    """The site of the branch on whether a loop has trips. If that is refused, the loop can roll after a break."""
    return site[0], site[1] + 1


def _is_worth_rolling(tx: Tracer, site: Site, count: Value) -> bool:
    """A short loop is faster unrolled, but one whose count keeps changing must not compile for each."""
    if isinstance(count, ScalarValue) and count.depends_on_data:
        return not _may_be_empty(tx, count) or entry_of(site) not in tx.policy.refused_regions
    trips, variety = scalars.hint_of(count), 1
    if isinstance(count, ScalarValue) and not count.settled and tx.policy.dynamic is not False:
        variety = max(tx.history.variety(site, "count", trips), 2 * (count.varies or count.source is None))
    is_forced = variety > 2 or site in tx.policy.wanted_loops
    if tx.history.unrolls_more and not is_forced:
        return False  # past the tracer's own limit, the loop comes to be wanted
    return bool(trips >= (2 if is_forced else _TRIPS_IF_CHANGING if variety > 1 else LONG_TRIPS) and trips < SMALL_INT)


def _counted(tx: Tracer, kind: type, site: Site | None, items: Items | None) -> Counted | None:
    if site is None or items is None or not _is_worth_rolling(tx, site, items.length):
        return None
    return tx.new(Counted(tx, kind, site, items))


def for_loop_over(tx: Tracer, iterable: Value) -> Counted | None:
    site = None if isinstance(iterable, Counted) else _site(tx, iterable)
    return site and _counted(tx, type(iter(range(0))), site, _items_of(tx, iterable))


@handles(reversed)
def _reversed(tx: Tracer, iterable: Value, /) -> Value | None:
    site = _site(tx, iterable) if iterable.type is range else None
    return site and _counted(tx, type(iter(range(0))), site, _of_range(tx, iterable, is_reversed=True))


@handles(enumerate)
def _enumerate(tx: Tracer, /, iterable: Value, start: Value = _ZERO) -> Value | None:
    site = _site(tx, iterable) if start.type is int else None
    if site is None or (inner := _items_of(tx, iterable)) is None:
        return None
    numbered = inner._replace(
        at=lambda trip: tx.new_tuple([_arithmetic(tx, operator.add, start, trip), inner.at(trip)])
    )
    return _counted(tx, enumerate, site, numbered)


@handles(zip)
def _zip(tx: Tracer, /, *iterables: Value, strict: Value = FALSE) -> Value | None:
    site = _site(tx, *iterables) if isinstance(strict, Constant) else None
    parts = [part for iterable in iterables if site and (part := _items_of(tx, iterable))]
    if site is None or len(parts) < len(iterables) or not all(_is_worth_rolling(tx, site, x.length) for x in parts):
        return None
    if any(isinstance(part.length, ScalarValue) and part.length.depends_on_data for part in parts):
        return None

    def fewer(first: Value, second: Value) -> Value:
        return first if scalars.truth(tx, _arithmetic(tx, operator.le, first, second)) else second

    count = functools.reduce(fewer, (part.length for part in parts))
    differs = (scalars.truth(tx, _arithmetic(tx, operator.ne, x.length, count)) for x in parts)
    if constants.unwrap(tx, strict) and any(differs):
        return None
    tensors = [tensor for part in parts for tensor in part.tensors]
    return _counted(tx, zip, site, Items(count, lambda trip: tx.new_tuple([x.at(trip) for x in parts]), tensors))
