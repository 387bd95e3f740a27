"""The functions of `heapq`. As in C, items change places by swaps, so a comparison that fails loses none."""

from __future__ import annotations

from typing import Any


def _rise(heap: list[Any], top: int, at: int) -> None:
    while at > top and heap[at] < heap[above := (at - 1) // 2]:
        heap[at], heap[above], at = heap[above], heap[at], above


def _sink(heap: list[Any], top: int) -> None:
    at = top
    while (below := 2 * at + 1) < len(heap):
        if below + 1 < len(heap) and not heap[below] < heap[below + 1]:
            below += 1
        heap[at], heap[below], at = heap[below], heap[at], below
    _rise(heap, top, at)


def heappush(heap: list[Any], item: Any) -> None:
    heap.append(item)
    _rise(heap, 0, len(heap) - 1)


def heapreplace(heap: list[Any], item: Any) -> Any:
    if not heap:
        raise IndexError("index out of range")
    least, heap[0] = heap[0], item
    _sink(heap, 0)
    return least


def heappop(heap: list[Any]) -> Any:
    last = heap.pop() if heap else heapreplace(heap, None)
    return heapreplace(heap, last) if heap else last


def heappushpop(heap: list[Any], item: Any) -> Any:
    return heapreplace(heap, item) if heap and heap[0] < item else item


def heapify(heap: list[Any]) -> None:
    for top in range(len(heap) // 2 - 1, -1, -1):
        _sink(heap, top)
