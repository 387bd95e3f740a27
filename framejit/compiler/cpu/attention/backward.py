"""The gradients of attention, from scores that are computed again a block at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from framejit.compiler.cpu.attention.forward import Heads, head_matrix, packed, packed_length, store_rows, weight
from framejit.compiler.cpu.attention.pairs import as_right, as_words, pack_rows, round_rows, word_count
from framejit.compiler.cpu.attention.scores import KEY_BLOCK, Scoring
from framejit.compiler.cpu.builder import F64, Carried, Int, LlvmValue, Type
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.matmul.microkernels import FLOAT, Microkernel
from framejit.compiler.cpu.matmul.multiply import clear, multiply_block
from framejit.compiler.cpu.matmul.product import Span
from framejit.compiler.cpu.nest import round_up
from framejit.compiler.cpu.templates.blocks import (
    Matrix,
    Panels,
    Tile,
    carve,
    copy_block,
    copy_matrix,
    load,
    scratch_bytes,
)
from framejit.compiler.cpu.templates.call import TemplateCall, Tensor
from framejit.compiler.cpu.templates.routine import routine
from framejit.compiler.cpu.templates.work_sharing import Work, claims, counter_bytes

_QUERY_BLOCK = 48


class _Tensors(NamedTuple):
    upstream: Tensor
    query: Tensor
    key: Tensor
    value: Tensor
    result: Tensor
    logsumexp: Tensor
    query_gradient: Tensor
    key_gradient: Tensor
    value_gradient: Tensor


class _Scratch(NamedTuple):
    """Names that end in `_t` are transposed."""

    keys_t: Panels
    values_t: Panels
    keys: Panels
    key_gradient_t: Matrix
    value_gradient_t: Matrix
    weights: Matrix
    score_gradient: Matrix
    queries_t: Matrix
    upstream_t: Matrix
    rows: Matrix  # a block of any gradient, on its way out


def _arrays(f: KernelFunction, element: Type, heads: Heads) -> list[Int]:
    tile, keys, width = Tile.of(f, element), heads.keys, heads.key_width
    wide, block = packed_length(tile, width, keys), _QUERY_BLOCK * round_up(width, tile.lanes)
    return [wide, wide, packed_length(tile, keys, width), wide, wide, *[_QUERY_BLOCK * KEY_BLOCK] * 2, *[block] * 3]


def _scratch(f: KernelFunction, private: LlvmValue, element: Type, heads: Heads) -> _Scratch:
    tile, starts = Tile.of(f, element), carve(f, private, element, *_arrays(f, element, heads))
    keys, width = round_up(heads.keys, tile.lanes), round_up(heads.key_width, tile.lanes)
    keys_t, values_t = (packed(tile, start, heads.key_width) for start in starts[:2])
    strides = keys, keys, KEY_BLOCK, KEY_BLOCK, _QUERY_BLOCK, _QUERY_BLOCK, width
    matrices = (Matrix(element, start, stride) for start, stride in zip(starts[3:], strides, strict=True))
    return _Scratch(keys_t, values_t, packed(tile, starts[2], heads.keys), *matrices)


@dataclass(frozen=True)
class AttentionBackward:
    """For `Attention` whose function multiplies by `scale` and adds a mask, and whose values are as wide as keys."""

    causal: bool
    scale: float | None  # by default, one over the square root of the width
    kernel: Microkernel = FLOAT
    name: str = "attention_backward"

    def write(self, f: KernelFunction, call: TemplateCall) -> None:
        tensors = _Tensors(*call.inputs(f), *call.outputs(f))
        element, heads = tensors.logsumexp.element, Heads.of(f, tensors.query, tensors.value)
        private_bytes = scratch_bytes(element, *_arrays(f, element, heads))
        private, shared = f.reserve(2 * heads.work, private_bytes, counter_bytes(f))
        scoring = Scoring.of(f, element, call, self.causal)
        if self.scale is None:
            scale = f.resize(1 / f.intrinsic("sqrt", f.cast("sitofp", f.value(heads.key_width), F64)), element)
        else:
            scale = f.constant(self.scale, element)
        _attend_backward(f, tensors, heads, scoring, scale, private, shared, kernel=self.kernel)


@routine
def _attend_backward(
    f: KernelFunction,
    tensors: _Tensors,
    heads: Heads,
    scoring: Scoring,
    scale: LlvmValue,
    private: LlvmValue,
    shared: LlvmValue,
    *,
    kernel: Microkernel,
) -> None:
    """One thread takes all the queries of a key head, so that its sums have one order."""
    scratch, width = _scratch(f, private, tensors.logsumexp.element, heads), heads.key_width
    with claims(f, shared, Work(heads.batches * heads.key_heads, 1)) as claim:
        batch, key_head = claim.block // heads.key_heads, claim.block % heads.key_heads
        keys, values = (head_matrix(tensor, batch, key_head) for tensor in (tensors.key, tensors.value))
        for source, panels in ((keys, scratch.keys_t), (values, scratch.values_t)):
            copy_block(f, as_words(kernel, source).transposed(), panels, word_count(kernel, width), heads.keys)
        pack_rows(f, kernel, keys, scratch.keys, heads.keys, width)
        clear(f, scratch.key_gradient_t, width)
        clear(f, scratch.value_gradient_t, width)
        scoring, first_head = scoring.given(f, heads.keys, width, keys, values), key_head * heads.group
        with f.loop(first_head, first_head + heads.group) as head, f.loop(0, heads.queries, _QUERY_BLOCK) as block:
            queries = Span(block.index, f.minimum(heads.queries - block.index, _QUERY_BLOCK))
            _add_queries(f, tensors, heads, scoring, scale, scratch, batch, head.index, queries, kernel)
        for sums, gradient, factor in (
            (scratch.key_gradient_t, tensors.key_gradient, scale),
            (scratch.value_gradient_t, tensors.value_gradient, f.constant(1, scale.type)),
        ):
            with f.loop(0, heads.keys, _QUERY_BLOCK) as block:
                count = f.minimum(heads.keys - block.index, _QUERY_BLOCK)
                copy_matrix(f, sums.transposed().at(block.index), scratch.rows, count, width)
                with f.loop(0, count) as row:
                    target = head_matrix(gradient, batch, key_head, block.index)
                    store_rows(f, scratch.rows, target, row.index, width, factor)


def _add_queries(
    f: KernelFunction,
    tensors: _Tensors,
    heads: Heads,
    scoring: Scoring,
    scale: LlvmValue,
    scratch: _Scratch,
    batch: Int,
    head: Int,
    queries: Span,
    kernel: Microkernel,
) -> None:
    """Finish the gradient of a block of queries, and add their part to those of the keys and values."""
    by_query = tensors.upstream, tensors.query, tensors.result, tensors.logsumexp, tensors.query_gradient
    upstream, rows, result, logsumexp, gradient = (head_matrix(x, batch, head, queries.start) for x in by_query)
    count, width = queries.size, heads.key_width
    for source, target in ((rows, scratch.queries_t), (upstream, scratch.upstream_t)):
        copy_matrix(f, source.transposed(), target, width, count)
        round_rows(f, kernel, target, width, count)
    clear(f, scratch.rows, count)
    with scoring.given(f, count, width, rows, upstream, result).key_blocks(f, batch, head, queries, heads.keys) as keys:
        for left, right, out in (
            (rows, scratch.keys_t, scratch.weights),
            (upstream, scratch.values_t, scratch.score_gradient),
        ):
            part = right._replace(pointer=right.from_column(f, keys.start).pointer)
            sizes = count, keys.size, word_count(kernel, width)
            multiply_block(f, as_words(kernel, left), part, out, *sizes, 0, kernel=kernel)
        scoring.apply(f, scratch.weights, batch, head, queries, keys)
        with f.loop(0, count) as query:
            expected = _dot(f, upstream.at(query.index), result.at(query.index), width)
            reference = f.load(logsumexp.address(query.index), logsumexp.element)
            _through_softmax(f, scratch, query.index, keys.size, reference, expected)
        for left, factors, out in (
            (scratch.upstream_t, scratch.weights, scratch.value_gradient_t),  # after which the weights' memory is spare
            (scratch.queries_t, scratch.score_gradient, scratch.key_gradient_t),
        ):
            part = as_right(f, kernel, factors, scratch.weights, count, keys.size)
            sizes = width, keys.size, word_count(kernel, count)
            multiply_block(f, left, part, out.at(0, keys.start), *sizes, 1, kernel=kernel)
        round_rows(f, kernel, scratch.score_gradient, count, keys.size)
        part, depth = scratch.keys.from_row(f, word_count(kernel, keys.start)), word_count(kernel, keys.size)
        multiply_block(f, scratch.score_gradient, part, scratch.rows, count, width, depth, 1, kernel=kernel)
    with f.loop(0, count) as query:
        store_rows(f, scratch.rows, gradient, query.index, width, scale)


def _dot(f: KernelFunction, one: Matrix, other: Matrix, width: Int) -> LlvmValue:
    vector = Tile.of(f, one.element).vector

    total = Carried([f.constant(0, vector)])
    for column, mask in f.vector_steps(0, width, vector.lanes, total):
        first, second = (load(row.pointer, row.element, vector.lanes, column, mask) for row in (one, other))
        total.values = [f.fma(first, second, total.values[0])]
    return f.reduce(total.values[0])


def _through_softmax(
    f: KernelFunction, scratch: _Scratch, query: Int, keys: Int, logsumexp: LlvmValue, expected: LlvmValue
) -> None:
    """Turn a row of scores into weights, and the weights' gradient into that of the scores."""
    vector = Tile.of(f, logsumexp.type).vector
    weights, gradient = scratch.weights.address(query), scratch.score_gradient.address(query)
    with f.loop(0, keys, vector.lanes) as key:
        share = weight(f.load(weights, vector, key.index) - logsumexp)
        f.store(share, weights, key.index)
        f.store(share * (f.load(gradient, vector, key.index) - expected), gradient, key.index)
