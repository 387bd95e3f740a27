"""Functions of `builtins`, `operator`, `math` and `functools` that call back into their arguments."""

from __future__ import annotations

import bisect
import functools
import math
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from framejit.polyfills.registry import UNSET, fail_as, give_up, polyfill, same_or_equal
from framejit.torch_internals import functions

_COMPENSATED_SUM = sys.version_info >= (3, 12)


@polyfill(all)
def all_(items: Iterable[Any], /) -> bool:
    for item in items:  # noqa: SIM110
        if not item:
            return False
    return True


@polyfill(any)
def any_(items: Iterable[Any], /) -> bool:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


@polyfill(sum)
def sum_(items: Iterable[Any], /, start: Any = 0) -> Any:
    iterator = iter(items)
    if isinstance(start, (str, bytes, bytearray)):
        fail_as(sum, (), start)
    total, lost = start, 0.0
    for item in iterator:
        if _COMPENSATED_SUM and type(total) is float and type(item) is float:
            lost += _rounding_error(total, item)
        elif type(item) is not int and type(total) is float:
            total, lost = _restore(total, lost), 0.0
        total = total + item
    return _restore(total, lost) if type(total) is float else total


def _rounding_error(left: float, right: float) -> float:
    """What `left + right` loses, exactly (Knuth's two-sum). It has no branch, so it adds no guard."""
    total = left + right
    share = total - left
    return (left - (total - share)) + (right - share)


def _restore(total: float, lost: float) -> float:
    return total + lost if _COMPENSATED_SUM and math.isfinite(lost) and (total or lost) else total


def better(beats: Any, item: Any, best: Any) -> Any:
    """Between tensors, this branch stays in the graph."""
    return item if beats(item, best) else best


def _extremum(original: Any, beats: Any, args: tuple[Any, ...], key: Any, default: Any) -> Any:
    if not args or (len(args) > 1 and default is not UNSET):
        fail_as(original, *args, default=None)
    best = best_rank = UNSET
    for item in args if len(args) > 1 else args[0]:
        rank = item if key is None else key(item)
        if key is None and best is not UNSET:
            best = better(beats, item, best)
        elif best is UNSET or beats(rank, best_rank):
            best, best_rank = item, rank
    if best is UNSET and default is UNSET:
        fail_as(original, ())
    return default if best is UNSET else best


@polyfill(min)
def min_(*args: Any, key: Any = None, default: Any = UNSET) -> Any:
    return _extremum(min, operator.lt, args, key, default)


@polyfill(max)
def max_(*args: Any, key: Any = None, default: Any = UNSET) -> Any:
    return _extremum(max, operator.gt, args, key, default)


@polyfill(sorted)
def sorted_(items: Iterable[Any], /, *, key: Any = None, reverse: bool = False) -> list[Any]:
    result = list(items)
    result.sort(key=key, reverse=reverse)
    return result


@polyfill(math.prod)
def prod(items: Iterable[Any], /, *, start: Any = 1) -> Any:
    for item in items:
        start = start * item
    return start


@polyfill(torch.Size.numel)
def size_numel(size: torch.Size, /) -> Any:
    return prod(size)


@polyfill(torch.Size.__repr__)
def size_repr(size: torch.Size, /) -> str:
    return f"torch.Size({list(size)!r})"


@polyfill(functools.reduce)
def reduce(function: Callable[[Any, Any], Any], items: Iterable[Any], result: Any = UNSET, /) -> Any:
    if not hasattr(type(items), "__iter__") and not hasattr(type(items), "__getitem__"):
        fail_as(functools.reduce, None, items)
    for item in items:
        result = item if result is UNSET else function(result, item)
    if result is UNSET:
        fail_as(functools.reduce, None, ())
    return result


@polyfill(operator.not_)
def not_(value: Any, /) -> bool:
    return not value


@polyfill(operator.is_)
def is_(left: Any, right: Any, /) -> bool:
    return left is right


@polyfill(operator.is_not)
def is_not(left: Any, right: Any, /) -> bool:
    return left is not right


@polyfill(operator.contains)
def contains(container: Any, item: Any, /) -> bool:
    return item in container


@polyfill(operator.setitem)
def setitem(container: Any, key: Any, value: Any, /) -> None:
    container[key] = value


@polyfill(operator.delitem)
def delitem(container: Any, key: Any, /) -> None:
    del container[key]


@polyfill(operator.concat)
def concat(left: Any, right: Any, /) -> Any:
    if not isinstance(left, (list, tuple, str, bytes)):
        give_up("`operator.concat` on this type")
    return left + right


@polyfill(operator.countOf)
def count_of(items: Iterable[Any], wanted: Any, /) -> int:
    return sum(1 for item in items if same_or_equal(item, wanted))


@polyfill(operator.indexOf)
def index_of(items: Iterable[Any], wanted: Any, /) -> int:
    for position, item in enumerate(items):
        if same_or_equal(item, wanted):
            return position
    fail_as(operator.indexOf, (), None)


@polyfill(functions.group_tensors)
def group_tensors(lists: list[list[Any]], with_indices: bool = False, /) -> dict[Any, Any]:
    groups: dict[Any, Any] = {}
    if not lists or not lists[0] or any(len(tensors) not in (0, len(lists[0])) for tensors in lists):
        give_up("grouping empty or uneven lists of tensors")
    for position, first in enumerate(lists[0]):
        grouped, indices = groups.setdefault((first.device, first.dtype), ([[] for _ in lists], []))
        for tensors, group in zip(lists, grouped, strict=True):
            if tensors and tensors[position] is not None and tensors[position].device != first.device:
                give_up("grouping tensors on several devices")
            group.extend(tensors[position : position + 1])
        if with_indices:
            indices.append(position)
    if len(groups) > 1:
        give_up("the order of several groups of tensors")
    return groups


def _bisection(is_right: bool, original: Callable[..., int]) -> Callable[..., int]:
    def search(a: Any, x: Any, lo: int = 0, hi: int | None = None, *, key: Any = None) -> int:
        if type(lo) is not int or lo < 0 or not (hi is None or (type(hi) is int and hi >= 0)) or isinstance(a, dict):
            give_up(f"these arguments of `{original.__name__}`")
        hi = len(a) if hi is None else hi
        while lo < hi:
            middle = (lo + hi) // 2
            item = a[middle] if key is None else key(a[middle])
            if (not x < item) if is_right else item < x:
                lo = middle + 1
            else:
                hi = middle
        return lo

    return search


polyfill(bisect.bisect_left)(_bisection(False, bisect.bisect_left))
polyfill(bisect.bisect_right)(_bisection(True, bisect.bisect_right))


def print_(*values: Any, sep: Any = None, end: Any = None, file: Any = None, flush: Any = False) -> None:
    """Only a file that traced code has made gets this far."""
    if not all(part is None or isinstance(part, str) for part in (sep, end)):
        give_up("these arguments of `print`")
    for position, value in enumerate(values):
        if position:
            file.write(" " if sep is None else sep)
        file.write(str(value))
    file.write("\n" if end is None else end)
    if flush:
        file.flush()
