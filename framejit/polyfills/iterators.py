"""The iterator classes of `builtins` and `itertools`, as generators.

Each takes its iterators and checks its arguments at once, as the class does. Inside these generators a StopIteration
ends the iteration, as it does in C.
"""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from framejit.polyfills.registry import UNSET, fail_as, give_up, polyfill, same_or_equal


def _is_sequence(value: Any) -> bool:
    return hasattr(type(value), "__getitem__") and hasattr(type(value), "__len__") and not isinstance(value, dict)


@polyfill(enumerate)
def enumerate_(iterable: Iterable[Any], start: Any = 0) -> Iterator[tuple[int, Any]]:
    def generate(position: int, iterator: Iterator[Any]) -> Iterator[tuple[int, Any]]:
        while (item := next(iterator, UNSET)) is not UNSET:
            yield position, item
            position += 1

    return generate(operator.index(start), iter(iterable))


def _rows(iterators: list[Iterator[Any]], strict: bool) -> Iterator[tuple[Any, ...]]:
    while iterators:
        row: list[Any] = []
        for iterator in iterators:
            if (item := next(iterator, UNSET)) is UNSET:
                if strict:
                    _require_equal_lengths(iterators, len(row))
                return
            row.append(item)
        yield tuple(row)


def _require_equal_lengths(iterators: list[Iterator[Any]], ended: int) -> None:
    if ended:
        _uneven(ended, "shorter")
    for position in range(1, len(iterators)):
        if next(iterators[position], UNSET) is not UNSET:
            _uneven(position, "longer")


def _uneven(position: int, how: str) -> None:
    others = "argument 1" if position == 1 else f"arguments 1-{position}"
    raise ValueError(f"zip() argument {position + 1} is {how} than {others}")


@polyfill(zip)
def zip_(*iterables: Iterable[Any], strict: bool = False) -> Iterator[tuple[Any, ...]]:
    return _rows([iter(iterable) for iterable in iterables], bool(strict))


@polyfill(map)
def map_(function: Any, first: Iterable[Any], /, *rest: Iterable[Any]) -> Iterator[Any]:
    return (function(*row) for row in zip_(first, *rest))


@polyfill(filter)
def filter_(keep: Any, items: Iterable[Any], /) -> Iterator[Any]:
    return (item for item in items if (item if keep is None else keep(item)))


@polyfill(itertools.filterfalse)
def filter_false(drop: Any, items: Iterable[Any], /) -> Iterator[Any]:
    return (item for item in items if not (item if drop is None else drop(item)))


@polyfill(reversed)
def reversed_(sequence: Any, /) -> Any:
    method = getattr(type(sequence), "__reversed__", UNSET)
    if method is None or (method is UNSET and not _is_sequence(sequence)):
        raise TypeError(f"'{type(sequence).__name__}' object is not reversible")
    if method is not UNSET:
        return method(sequence)
    return (sequence[position] for position in range(len(sequence) - 1, -1, -1))


@polyfill(itertools.chain)
def chain(*iterables: Iterable[Any]) -> Iterator[Any]:
    return (item for iterable in iterables for item in iterable)


@polyfill(vars(itertools.chain)["from_iterable"])
def chain_from_iterable(kind: type, iterables: Iterable[Iterable[Any]], /) -> Iterator[Any]:
    return (item for iterable in iterables for item in iterable)


@polyfill(itertools.count)
def count(start: Any = 0, step: Any = 1) -> Iterator[Any]:
    def generate(value: Any) -> Iterator[Any]:
        while True:
            yield value
            value = value + step

    if not isinstance(start, (int, float, complex)) or not isinstance(step, (int, float, complex)):
        give_up("`itertools.count` on these types")
    return generate(start)


@polyfill(itertools.repeat)
def repeat(object: Any, times: Any = UNSET) -> Iterator[Any]:
    return (object for _ in (count() if times is UNSET else range(times)))


@polyfill(itertools.cycle)
def cycle(items: Iterable[Any], /) -> Iterator[Any]:
    def generate(iterator: Iterator[Any]) -> Iterator[Any]:
        saved = []
        for item in iterator:
            saved.append(item)
            yield item
        while saved:
            yield from saved

    return generate(iter(items))


@polyfill(itertools.islice)
def islice(items: Iterable[Any], first: Any, /, *rest: Any) -> Iterator[Any]:
    def generate(iterator: Iterator[Any], wanted: int, stop: int, step: int) -> Iterator[Any]:
        position = 0
        while position < wanted or position < stop:
            item = next(iterator)
            position += 1
            if position > wanted:
                yield item
                wanted = min(wanted + step, stop)

    bounds = slice(first, *rest)
    for bound, least in ((bounds.start, 0), (bounds.stop, 0), (bounds.step, 1)):
        if bound is not None and not (isinstance(bound, int) and least <= bound <= sys.maxsize):
            fail_as(itertools.islice, (), first, *rest)
    end = sys.maxsize if bounds.stop is None else bounds.stop
    return generate(iter(items), bounds.start or 0, end, bounds.step or 1)


@polyfill(itertools.accumulate)
def accumulate(iterable: Iterable[Any], func: Any = None, *, initial: Any = None) -> Iterator[Any]:
    def generate(iterator: Iterator[Any]) -> Iterator[Any]:
        total = next(iterator) if initial is None else initial
        while True:
            yield total
            item = next(iterator)
            total = total + item if func is None else func(total, item)

    return generate(iter(iterable))


@polyfill(itertools.starmap)
def starmap(function: Callable[..., Any], rows: Iterable[Any], /) -> Iterator[Any]:
    return (function(*tuple(row)) for row in rows)


@polyfill(itertools.compress)
def compress(data: Iterable[Any], selectors: Iterable[Any]) -> Iterator[Any]:
    return (item for item, selected in zip_(data, selectors) if selected)


@polyfill(itertools.takewhile)
def take_while(keep: Callable[[Any], Any], items: Iterable[Any], /) -> Iterator[Any]:
    def generate(iterator: Iterator[Any]) -> Iterator[Any]:
        while keep(item := next(iterator)):
            yield item

    return generate(iter(items))


@polyfill(itertools.dropwhile)
def drop_while(drop: Callable[[Any], Any], items: Iterable[Any], /) -> Iterator[Any]:
    def generate(iterator: Iterator[Any]) -> Iterator[Any]:
        while drop(item := next(iterator)):
            pass
        while True:
            yield item
            item = next(iterator)

    return generate(iter(items))


@polyfill(itertools.pairwise)
def pairwise(items: Iterable[Any], /) -> Iterator[tuple[Any, Any]]:
    def generate(iterator: Iterator[Any]) -> Iterator[tuple[Any, Any]]:
        previous = next(iterator)
        while True:
            item = next(iterator)
            yield previous, item
            previous = item

    return generate(iter(items))


@polyfill(itertools.zip_longest)
def zip_longest(*iterables: Iterable[Any], fillvalue: Any = None) -> Iterator[tuple[Any, ...]]:
    def generate(iterators: list[Iterator[Any]]) -> Iterator[tuple[Any, ...]]:
        active = [True] * len(iterators)
        while iterators:
            row = []
            for position, iterator in enumerate(iterators):
                item = next(iterator, UNSET) if active[position] else UNSET
                active[position] = item is not UNSET
                if not any(active):
                    return
                row.append(fillvalue if item is UNSET else item)
            yield tuple(row)

    return generate([iter(iterable) for iterable in iterables])


def _choices(pools: list[tuple[Any, ...]], allowed: Any, chosen: tuple[int, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """One item of each pool, in lexical order of the positions that `allowed(chosen, position)` lets through."""
    if len(chosen) == len(pools):
        yield tuple([pools[place][position] for place, position in enumerate(chosen)])
        return
    for position in range(len(pools[len(chosen)])):
        if allowed(chosen, position):
            yield from _choices(pools, allowed, (*chosen, position))


_CHECKS_COUNT_FIRST = sys.version_info >= (3, 15)


def _repeated(original: Any, iterable: Iterable[Any], times: Any) -> list[tuple[Any, ...]]:
    if _CHECKS_COUNT_FIRST and original is not itertools.permutations and operator.index(times) < 0:
        fail_as(original, (), times)
    pool = tuple(iterable)
    if times is None and original is itertools.permutations:
        times = len(pool)
    if type(times) is not int or times < 0:
        fail_as(original, (), times)
    return [pool] * times


@polyfill(itertools.product)
def product(*iterables: Iterable[Any], repeat: int = 1) -> Iterator[tuple[Any, ...]]:
    if repeat < 0:
        fail_as(itertools.product, repeat=repeat)
    return _choices([tuple(iterable) for iterable in iterables] * repeat, lambda chosen, position: True)


@polyfill(itertools.permutations)
def permutations(iterable: Iterable[Any], r: int | None = None) -> Iterator[tuple[Any, ...]]:
    return _choices(_repeated(itertools.permutations, iterable, r), lambda chosen, position: position not in chosen)


@polyfill(itertools.combinations)
def combinations(iterable: Iterable[Any], r: int) -> Iterator[tuple[Any, ...]]:
    pools = _repeated(itertools.combinations, iterable, r)
    return _choices(pools, lambda chosen, position: not chosen or position > chosen[-1])


@polyfill(itertools.combinations_with_replacement)
def combinations_with_replacement(iterable: Iterable[Any], r: int) -> Iterator[tuple[Any, ...]]:
    pools = _repeated(itertools.combinations_with_replacement, iterable, r)
    return _choices(pools, lambda chosen, position: not chosen or position >= chosen[-1])


@polyfill(itertools.tee)
def tee(items: Iterable[Any], n: int = 2, /) -> tuple[Iterator[Any], ...]:
    def branch() -> Iterator[Any]:
        for position in count():
            if position == len(seen):
                seen.append(next(iterator))
            yield seen[position]

    if operator.index(n) < 0:
        fail_as(itertools.tee, (), n)
    iterator, seen = iter(items), []  # type: ignore[var-annotated]
    return tuple([branch() for _ in range(n)])


@polyfill(itertools.groupby)
def group_by(iterable: Iterable[Any], key: Any = None) -> Iterator[tuple[Any, Iterator[Any]]]:
    iterator = iter(iterable)
    item = item_key = group_key = UNSET  # `item` is one that has been fetched but not handed out
    latest_group = 0

    def fetch() -> None:
        nonlocal item, item_key
        fetched = next(iterator)
        item, item_key = fetched, fetched if key is None else key(fetched)

    def members(number: int) -> Iterator[Any]:
        nonlocal item
        while number == latest_group:
            if item is UNSET:
                fetch()
            if not same_or_equal(group_key, item_key):
                return
            member, item = item, UNSET
            yield member

    def groups() -> Iterator[tuple[Any, Iterator[Any]]]:
        nonlocal group_key, latest_group
        while True:
            latest_group += 1
            while item is UNSET or (group_key is not UNSET and same_or_equal(group_key, item_key)):
                fetch()
            group_key = item_key
            yield group_key, members(latest_group)

    return groups()
