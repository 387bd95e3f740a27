"""Sums of gradients in which a term is zero but for a slice, as that of `xs[t]` is. Only the slice is then touched."""

from __future__ import annotations

import functools
from typing import Any

import torch

from framejit.aten.record import layouts
from framejit.aten.record.tape import Tape
from framejit.aten.record.values import TapeValue

aten = torch.ops.aten

_SCATTERED = {
    aten.select_backward.default: (aten.select.int, aten.select_scatter.default),
    aten.slice_backward.default: (aten.slice.Tensor, aten.slice_scatter.default),
}
_MOST_FUSED_SLICES = 4  # up to this many, one pass over the whole is as fast
_LEAST_BYTES = 32 << 10


def scatter(tape: Tape, op: Any, base: TapeValue, part: TapeValue, *place: Any) -> TapeValue:
    return tape.add(op, (base, part, *place), {}, layouts.dense_like(tape.shapes, base.example))


def terms_of(value: TapeValue) -> list[TapeValue]:
    """What was added up to give a gradient."""
    found, pending = [], [value]
    while pending:
        term = pending.pop()
        is_sum = term.target is aten.add.Tensor and not term.kwargs and len(term.operands) == 2
        if is_sum and all(_is_like(part.example, term.example) for part in term.operands):
            pending += term.operands[::-1]
        else:
            found.append(term)
    return found


def _is_like(part: Any, whole: torch.Tensor) -> bool:
    return isinstance(part, torch.Tensor) and part.dtype is whole.dtype and layouts.same(part.shape, whole.shape)


def added(tape: Tape, total: TapeValue, value: TapeValue) -> TapeValue:
    """`total + value`. The gradient of `xs[t]` touches only that row, or a trip would take time for all of `xs`."""
    for term in terms_of(value) if is_scattered(value) else [value]:
        if term.target in _SCATTERED:
            (view, write), place = _SCATTERED[term.target], term.args[2:]
            total = scatter(tape, write, total, added(tape, tape.call(view, total, *place), term.args[0]), *place)
        elif term.target in (aten.t.default, aten.transpose.int) and is_scattered(term):
            turned = added(tape, tape.call(term.target, total, *term.args[1:]), term.args[0])
            total = tape.call(term.target, turned, *term.args[1:])
        else:
            total = tape.call(aten.add.Tensor, total, term)
    return total


def is_scattered(value: TapeValue) -> bool:
    return any(
        term.target in _SCATTERED
        or (term.target in (aten.t.default, aten.transpose.int) and is_scattered(term.args[0]))
        for term in terms_of(value)
    )


def with_rows_added_in_place(tape: Tape, value: TapeValue) -> TapeValue:
    first, *rest = sorted(terms_of(value), key=is_scattered)
    return functools.reduce(functools.partial(added, tape), rest, first) if is_scattered(value) else value


def gains_in_place(total: TapeValue, term: TapeValue) -> bool:
    """Whether the term is one of many small slices, as in the backward of an unrolled loop."""
    if term.target not in _SCATTERED or not _is_like(total.example, term.example):
        return False
    whole, part = (layouts.estimate_bytes(x.example.shape, x.example.dtype) for x in (term, term.args[0]))
    if whole < max(_LEAST_BYTES, 8 * part):
        return False
    has_begun = any(total.target is op for _, op in _SCATTERED.values())
    return has_begun or sum(earlier.target in _SCATTERED for earlier in terms_of(total)) >= _MOST_FUSED_SLICES
