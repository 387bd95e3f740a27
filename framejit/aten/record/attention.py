"""Records `flex_attention` as one node, and its backward as another, where the consumer has a template for them.

The score and mask functions run on tensors with no dims. What depends on the score or its position becomes an
`ElementFunction`. The rest, such as arithmetic on a captured tensor, stays in the graph around the node.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from framejit.aten.record import layouts
from framejit.aten.record.graphs import Consumer, compile_values
from framejit.aten.record.recorder import Recorder
from framejit.aten.record.values import TapeValue, Unrecordable, dependents
from framejit.support import fused_attention, higher_order
from framejit.support.dtypes import HALVES
from framejit.support.higher_order import Subgraph
from framejit.support.nested import reachable
from framejit.torch_internals.autograd_state import is_transformed

aten = torch.ops.aten

_WIDEST_HEAD = 256

Term = tuple[TapeValue, ...]  # a number to add to a captured tensor's gradient, then its position there


class _Unfusable(Exception):
    """The attention is recorded as it is written out in `higher_order`."""


def record_flex_attention(recorder: Recorder, *args: Any) -> tuple[Tensor, Tensor]:
    query, key, value, score_mod, mask_mod, scale, score_captured, mask_captured = args
    if _suits_template(recorder, query, key, value):
        try:
            functions = _record_functions(recorder, query, score_mod, mask_mod, score_captured, mask_captured)
        except _Unfusable:
            pass
        else:
            tensors = [item for item in (*score_captured, *mask_captured) if isinstance(item, Tensor)]
            definition = _Definition(recorder, scale, functions, tensors)
            return _Attention.apply(definition, query, key, value, *functions.learned)  # type: ignore[no-any-return, no-untyped-call]
    return higher_order.flex_attention(*args)


def _suits_template(recorder: Recorder, query: Tensor, key: Tensor, value: Tensor) -> bool:
    return (
        query.device.type in recorder.consumer.fuses_attention_on
        and query.device == key.device == value.device
        and (query.dtype in HALVES or query.dtype is torch.float32)
        and not (recorder.tape.origin.should_fallback or is_transformed())
        and all(x.numel() > 0 and x.shape[3] <= _WIDEST_HEAD for x in (query, key, value))
    )


@dataclass
class _Functions:
    """Values on the tape."""

    inputs: list[TapeValue]  # the score, its gradient and its position
    checks: list[TapeValue]
    visible: TapeValue
    modified: TapeValue
    gradient: TapeValue
    learned: list[Tensor]  # the captured tensors that need gradients
    terms: list[tuple[int, Term]]  # each with its tensor's place among those


def _record_functions(
    recorder: Recorder,
    query: Tensor,
    score_mod: Subgraph,
    mask_mod: Subgraph,
    score_captured: Sequence[Any],
    mask_captured: Sequence[Any],
) -> _Functions:
    tape, needs_grad = recorder.tape, torch.is_grad_enabled()
    learned = [x for x in score_captured if needs_grad and isinstance(x, Tensor) and x.requires_grad]
    if learned and torch.are_deterministic_algorithms_enabled():  # the template adds their gradients atomically
        raise _Unfusable
    with recorder.own_code():
        dtypes = [torch.float32] * 2 + [torch.int64] * 4
        own = [recorder.input(recorder.shapes.empty_strided((), (), dtype, query.device)) for dtype in dtypes]
        inputs, first_effect = [*map(recorder.value_of, own)], len(tape.effects)
    score, upstream, *position = own
    twins = {id(x): x.detach().requires_grad_() for x in learned}
    try:
        with torch.autograd.graph.saved_tensors_hooks(_same, _same):  # the user's hooks are for real tensors
            (visible,) = mask_mod(*position, *mask_captured)
            captured = [twins.get(id(x), x) for x in score_captured]
            (modified,) = score_mod(score.requires_grad_(needs_grad), *position, *captured)
            effects = tape.effects[first_effect:]
            if visible.dtype is not torch.bool or modified.dtype is not torch.float32:
                raise _Unfusable
            gradient, *others = _gradients(modified, [score, *twins.values()], upstream)
        gradient = torch.zeros_like(upstream) if gradient is None else gradient
    finally:
        del tape.effects[first_effect:]
    with recorder.own_code():
        results = [*map(recorder.value_of, (visible, modified, gradient))]
        sums = [*map(recorder.value_of, others)]
    terms = [(number, term) for number, total in enumerate(sums) if total is not None for term in _terms(total)]
    inner = _depending_on(inputs, [*results, *effects, *(value for _, term in terms for value in term)])
    if not all(_can_inline(recorder.consumer, value) for value in inner - set(inputs)):
        raise _Unfusable
    tape.effects += [value for value in effects if value not in inner]
    return _Functions(inputs, [value for value in effects if value in inner], *results, learned, terms)  # type: ignore[call-arg]


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _gradients(result: Tensor, sources: Sequence[Tensor], upstream: Tensor) -> Sequence[Tensor | None]:
    if not result.requires_grad:
        return [None] * len(sources)
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(result, sources, upstream, allow_unused=True)


def _terms(gradient: TapeValue) -> list[Term]:
    """Autograd gives the gradient of `tensor[position]` as zeros, with one number added at that position."""
    if not gradient.example.dim():
        return [(gradient,)]
    if gradient.target is aten.add.Tensor and not gradient.kwargs:
        if all(layouts.same(part.example.shape, gradient.example.shape) for part in gradient.operands):
            return [term for part in gradient.args for term in _terms(part)]
    elif gradient.target is aten.index_put.default and _is_zeros(gradient.args[0]):
        position, source = gradient.args[1:3]
        if all(at is not None and not at.example.dim() and at.example.dtype is not torch.bool for at in position):
            return [(number, *position, *rest) for number, *rest in _terms(source)]
    raise _Unfusable


def _is_zeros(value: TapeValue) -> bool:
    return value.target is aten.full.default and value.args[1] == 0


def _depending_on(inputs: Sequence[TapeValue], results: Sequence[TapeValue]) -> set[TapeValue]:
    """The inputs, and the values between them and the results."""
    behind = reachable(results, lambda value: () if value.position < inputs[0].position else value.operands)
    return dependents(inputs, sorted(behind, key=lambda value: value.position))


def _can_inline(consumer: Consumer, value: TapeValue) -> bool:
    is_generated = consumer.generates_code is not None and consumer.generates_code(value.target)  # type: ignore[arg-type]
    return is_generated and not value.effect and isinstance(value.example, Tensor)


@dataclass
class _Definition:
    recorder: Recorder
    scale: float
    functions: _Functions
    tensors: list[Tensor]  # all the captured ones

    def add(self, node: Any, tensors: Sequence[Tensor], outputs: Sequence[TapeValue], *rest: Any, like: Any) -> Any:
        """Record a node of `fused_attention`, whose second function has these outputs."""
        recorder, functions, tape = self.recorder, self.functions, self.recorder.tape
        checks = functions.checks if node is fused_attention.attention else []
        wanted = [functions.visible, *outputs, *checks]
        inner = _depending_on(functions.inputs, wanted)
        used = {*wanted, *(operand for value in inner for operand in value.operands)}
        captured = sorted(used - inner, key=lambda value: value.position)
        mask, modify = (
            compile_values(tape, Consumer(fused_attention.ElementFunction), [*functions.inputs, *captured], *parts)
            for parts in (([functions.visible], []), (outputs, checks))
        )
        args = (*map(recorder.value_of, tensors), self.scale, mask, modify, captured, *rest)
        value = tape.add(node, args, {}, tuple(like))
        if checks:
            value.fallible = True
            tape.effects.append(value)
        return recorder.allocate_results(value)

    def rows_like(self, x: Tensor, width: Any) -> Tensor:
        """A new example whose outer dims are in the same order as `x`'s."""
        order = (*sorted(range(3), key=x.stride, reverse=True), 3)
        options = {"dtype": x.dtype, "device": x.device}
        return self.recorder.shapes.run(torch.empty_permuted, ((*x.shape[:3], width), order), options).value  # type: ignore[no-any-return]

    def floats(self, sizes: Sequence[Any], device: torch.device) -> Tensor:
        return self.recorder.shapes.run(torch.empty, (sizes,), {"dtype": torch.float32, "device": device}).value  # type: ignore[no-any-return]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, definition: _Definition, query: Tensor, key: Tensor, value: Tensor, *learned: Tensor) -> Any:
        tensors = query, key, value, value.sum(dtype=torch.float32)
        with definition.recorder.own_code(), definition.recorder.paused():
            like = definition.rows_like(query, value.shape[3]), definition.floats(query.shape[:3], query.device)
            results = definition.add(fused_attention.attention, tensors, [definition.functions.modified], like=like)
        ctx.definition = definition
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(query, key, value, *results, *definition.tensors)
        return results

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, log_sums_gradient: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise Unrecordable("the backward of flex_attention has no derivative")
        definition: _Definition = ctx.definition
        recorder, functions = definition.recorder, definition.functions
        query, key, value, output, log_sums, *captured = ctx.saved_tensors
        upstream = torch.zeros_like(output) if upstream is None else upstream
        offsets = (upstream.float() * output.float()).sum(3)
        offsets = offsets if log_sums_gradient is None else offsets - log_sums_gradient
        witness = query.sum(dtype=torch.float32) + key.sum(dtype=torch.float32) + offsets.sum()
        tensors = query, key, value, upstream, log_sums, offsets, witness
        sizes = [list(functions.learned[number].shape) for number, _ in functions.terms]
        outputs = [functions.modified, functions.gradient, *(value for _, term in functions.terms for value in term)]
        with recorder.own_code(), recorder.paused():
            for tensor in captured:  # so that a later write to one is noticed
                recorder.value_of(tensor)
            like = [definition.rows_like(x, x.shape[3]) for x in (query, key, value)]
            like += [definition.floats(shape, query.device) for shape in sizes]
            results = definition.add(fused_attention.attention_backward, tensors, outputs, sizes, like=like)
        totals: dict[int, Tensor] = {}
        for (number, _), part in zip(functions.terms, results[3:], strict=True):
            totals[number] = totals[number] + part if number in totals else part
        return None, *results[:3], *map(totals.get, range(len(functions.learned)))
