"""Attention, a block of scores at a time, with a running softmax."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from framejit.compiler.cpu import vector_math
from framejit.compiler.cpu.attention.pairs import as_words, pack_rows, round_rows, word_count
from framejit.compiler.cpu.attention.scores import KEY_BLOCK, Scoring
from framejit.compiler.cpu.builder import I64, Int, LlvmValue, Type
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.matmul.microkernels import FLOAT, Microkernel
from framejit.compiler.cpu.matmul.multiply import clear, combine_block, dot_block, multiply_block
from framejit.compiler.cpu.matmul.product import Shape, Span
from framejit.compiler.cpu.nest import ceil_div, round_up
from framejit.compiler.cpu.templates.blocks import Matrix, Panels, Tile, carve, copy_block, scratch_bytes
from framejit.compiler.cpu.templates.call import TemplateCall, Tensor
from framejit.compiler.cpu.templates.routine import routine
from framejit.compiler.cpu.templates.work_sharing import Work, claims, counter_bytes

_QUERY_BLOCK = 24
_MOST_UNPACKED_QUERIES = 4
# Below e to this power a weight is 0. It could not change a sum of at least 1, and subnormal factors are slow.
_LEAST_EXPONENT = {"float": -80.0, "double": -700.0}


class Heads(NamedTuple):
    """The sizes of an attention."""

    batches: Int
    key_heads: Int
    group: Int  # query heads for each key head
    queries: Int
    keys: Int
    key_width: Int
    value_width: Int

    @staticmethod
    def of(f: KernelFunction, query: Tensor, value: Tensor) -> Heads:
        batches, heads, queries, key_width = query.sizes
        _, key_heads, keys, value_width = value.sizes
        return Heads(batches, key_heads, heads // f.maximum(key_heads, 1), queries, keys, key_width, value_width)

    @property
    def work(self) -> Int:
        heads = self.batches * self.key_heads * self.group
        return Shape(heads, self.queries, self.keys + 1, self.key_width + self.value_width).work


def head_matrix(tensor: Tensor, batch: Int, head: Int, first_row: Int = 0) -> Matrix:
    return Matrix(tensor.element, tensor.address(batch, head, first_row), tensor.strides[2])


def weight(exponent: LlvmValue) -> LlvmValue:
    f, least = exponent.builder, _LEAST_EXPONENT[exponent.type.element]
    return f.select(exponent < least, 0, vector_math.exp_of_nonpositive(f.maximum(least, exponent)))


def packed_length(tile: Tile, rows: Int, columns: Int) -> Int:
    return round_up(rows, tile.lanes) * round_up(columns, tile.columns)


def packed(tile: Tile, pointer: LlvmValue, rows: Int) -> Panels:
    return Panels(tile.vector.of(1), pointer, tile.columns, round_up(rows, tile.lanes) * tile.columns)


def store_rows(f: KernelFunction, source: Matrix, target: Matrix, row: Int, columns: Int, factor: LlvmValue) -> None:
    vector = Tile.of(f, source.element).vector
    for column, mask in f.vector_steps(0, columns, vector.lanes):
        f.store(f.load(source.address(row), vector, column) * factor, target.address(row), column, mask)


@dataclass(frozen=True)
class Attention:
    """Takes `[batch, head, position, width]` tensors with contiguous rows, and gives the result and each logsumexp.

    Its function turns the product of a query and a key into their score.
    """

    causal: bool
    # Whether a query that sees no key gives zeros, as fused attention does, or NaN, as a plain softmax does.
    safe: bool = True
    kernel: Microkernel = FLOAT
    name: str = "attention"

    def write(self, f: KernelFunction, call: TemplateCall) -> None:
        (query, key, value), (result, logsumexp) = call.inputs(f), call.outputs(f)
        heads, element = Heads.of(f, query, value), result.element
        scratch = f.reserve(heads.work, scratch_bytes(element, *_arrays(f, element, heads)), counter_bytes(f))
        scoring = Scoring.of(f, element, call, self.causal)
        _attend(f, query, key, value, result, logsumexp, heads, scoring, int(self.safe), *scratch, kernel=self.kernel)


def _packs(f: KernelFunction, heads: Heads) -> LlvmValue:
    """Whether enough queries share each key to pay for packing it."""
    queries = f.value(heads.queries)
    return (queries > 1) & (queries * heads.group > _MOST_UNPACKED_QUERIES)


def _arrays(f: KernelFunction, element: Type, heads: Heads) -> list[Int]:
    tile = Tile.of(f, element)
    keys = f.select(_packs(f, heads), heads.keys, 0)
    operands = [packed_length(tile, heads.key_width, keys), packed_length(tile, keys, heads.value_width)]
    per_query = round_up(_QUERY_BLOCK, tile.lanes)
    scores, weighted = _QUERY_BLOCK * KEY_BLOCK, _QUERY_BLOCK * round_up(heads.value_width, tile.lanes)
    return [*operands, scores, weighted, per_query, per_query]


class _Running(NamedTuple):
    """For each query of a block, over the keys so far."""

    weighted: Matrix  # the sum of the values, by weight
    peak: LlvmValue  # the greatest score plus any headroom, to which the weights are relative
    total: LlvmValue  # the sum of the weights


@routine
def _attend(
    f: KernelFunction,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    logsumexp: Tensor,
    heads: Heads,
    scoring: Scoring,
    safe: Int,
    private: LlvmValue,
    shared: LlvmValue,
    *,
    kernel: Microkernel,
) -> None:
    element, tile, packs = result.element, Tile.of(f, result.element), _packs(f, heads)
    key_start, value_start, score_start, *sums = carve(f, private, element, *_arrays(f, element, heads))
    packed_keys, packed_values = packed(tile, key_start, heads.key_width), packed(tile, value_start, heads.keys)
    scores = Matrix(element, score_start, KEY_BLOCK)
    running = _Running(Matrix(element, sums[0], round_up(heads.value_width, tile.lanes)), *sums[1:])
    query_blocks, depth = ceil_div(heads.queries, _QUERY_BLOCK), word_count(kernel, heads.key_width)
    may_skip = f.variable(0)
    with claims(f, shared, Work(heads.batches * heads.key_heads, heads.group * query_blocks)) as claim:
        batch, key_head = claim.block // heads.key_heads, claim.block % heads.key_heads
        head, first = key_head * heads.group + claim.start // query_blocks, claim.start % query_blocks * _QUERY_BLOCK
        queries = Span(first, f.minimum(heads.queries - first, _QUERY_BLOCK))
        rows = head_matrix(query, batch, head, first)
        all_keys, all_values = head_matrix(key, batch, key_head), head_matrix(value, batch, key_head)
        query_words, key_words = as_words(kernel, rows), as_words(kernel, all_keys)
        with f.when(packs & claim.is_new_block):
            copy_block(f, key_words.transposed(), packed_keys, depth, heads.keys)
            pack_rows(f, kernel, all_values, packed_values, heads.keys, heads.value_width)
            checked = scoring.given(f, heads.keys, heads.key_width, all_keys)
            f.store(f.value(checked.given(f, heads.keys, heads.value_width, all_values).skips), may_skip)
        skipping = scoring._replace(skips=f.load(may_skip, I64)).given(f, queries.size, heads.key_width, rows)

        def add_keys(keys: Span, headroom: LlvmValue) -> None:
            with f.when(packs):
                part = packed_keys._replace(pointer=packed_keys.from_column(f, keys.start).pointer)
                multiply_block(f, query_words, part, scores, queries.size, keys.size, depth, 0, kernel=kernel)
            with f.when(~packs):
                operands = key_words.at(keys.start), query_words.transposed(), scores.transposed()
                dot_block(f, *operands, keys.size, queries.size, depth, 0, kernel=kernel)
            scoring.apply(f, scores, batch, head, queries, keys)
            _to_weights(f, scores, running, queries.size, keys.size, headroom)
            sums = running.weighted, queries.size, heads.value_width
            with f.when(packs):
                round_rows(f, kernel, scores, queries.size, keys.size)
                part = packed_values.from_row(f, word_count(kernel, keys.start))
                multiply_block(f, scores, part, *sums, word_count(kernel, keys.size), 1, kernel=kernel)
            with f.when(~packs):
                combine_block(f, scores, all_values.at(keys.start), *sums, keys.size)

        with _attempts(f, running.weighted, queries.size, heads) as headroom:
            _start(f, running, queries.size)
            with skipping.key_blocks(f, batch, head, queries, heads.keys) as keys:
                add_keys(keys, headroom)
        target = head_matrix(result, batch, head, first)
        extents = queries.size, heads.value_width
        gives_zeros = f.select(f.value(heads.keys).eq(0), 1, safe)  # a sum over no keys
        _finish(f, running, target, head_matrix(logsumexp, batch, head, first), *extents, gives_zeros)


@contextlib.contextmanager
def _attempts(f: KernelFunction, weighted: Matrix, queries: Int, heads: Heads) -> Iterator[LlvmValue]:
    """A sum of values can overflow before it is divided by its weights. It is then done again with smaller weights.

    Gives the headroom: how far above the greatest score a weight would be 1.
    """
    vector, zero = Tile.of(f, weighted.element).vector, f.constant(0, weighted.element)
    with f.loop(0, 2, carried=[zero]) as attempt:
        with f.when(attempt.index.eq(0) | attempt.values[0].ne(0), attempt.values) as tried:
            yield attempt.values[0]
            with f.loop(0, queries * weighted.row_stride, vector.lanes, [f.constant(0, vector)]) as sums:
                sums.values = [sums.values[0] + f.load(weighted.pointer, vector, sums.index) * 0]
            with f.when(f.any(sums.values[0].ne(0)), [zero], rare=True) as again:
                again.values = [vector_math.log(f.cast("sitofp", f.value(heads.keys) + 1, weighted.element))]
            tried.values = again.values
        attempt.values = tried.values


def _start(f: KernelFunction, running: _Running, queries: Int) -> None:
    vector = Tile.of(f, running.weighted.element).vector
    clear(f, running.weighted, queries)
    with f.loop(0, queries, vector.lanes) as query:
        f.store(f.constant(-math.inf, vector), running.peak, query.index)
        f.store(f.constant(0, vector), running.total, query.index)


def _to_weights(
    f: KernelFunction, scores: Matrix, running: _Running, queries: Int, keys: Int, headroom: LlvmValue
) -> None:
    """Turn scores into weights, in place, and bring the running sums to the same scale."""
    element, vector = scores.element, Tile.of(f, scores.element).vector
    with f.loop(0, queries) as query:
        row, earlier = scores.address(query.index), f.load(running.peak, element, query.index)
        with f.loop(0, keys, vector.lanes, [f.constant(-math.inf, vector)]) as key:
            key.values = [f.maximum(f.load(row, vector, key.index), key.values[0])]
        peak = f.maximum(f.reduce(key.values[0], f.maximum) + headroom, earlier)
        f.store(peak, running.peak, query.index)
        with f.when((peak > earlier) & (earlier > -math.inf)):
            shrink = weight(earlier - peak)
            store_rows(f, running.weighted, running.weighted, query.index, running.weighted.row_stride, shrink)
            f.store(f.load(running.total, element, query.index) * shrink, running.total, query.index)
    # In a loop of their own, the exponentials of one row need not wait for its peak.
    with f.loop(0, queries) as query:
        row, peak = scores.address(query.index), f.load(running.peak, element, query.index)
        reference = f.splat(f.select(peak.eq(-math.inf), 0, peak), vector.lanes)
        with f.loop(0, keys, vector.lanes, [f.constant(0, vector)]) as key:
            weights = weight(f.load(row, vector, key.index) - reference)
            f.store(weights, row, key.index)
            key.values = [key.values[0] + weights]
        f.store(f.load(running.total, element, query.index) + f.reduce(key.values[0]), running.total, query.index)


def _finish(
    f: KernelFunction, running: _Running, result: Matrix, logsumexp: Matrix, queries: Int, width: Int, safe: Int
) -> None:
    vector = Tile.of(f, result.element).vector
    with f.loop(0, queries, vector.lanes) as query:  # each peak becomes a logsumexp, and each total its inverse
        peak, total = (f.load(sums, vector, query.index) for sums in (running.peak, running.total))
        is_blind = total.eq(0) & (f.value(safe) > 0)
        peak, total = f.select(is_blind, 0, peak), f.select(is_blind, 1, total)
        f.store(peak + vector_math.log(total), running.peak, query.index)
        f.store(1 / total, running.total, query.index)
    with f.loop(0, queries) as query:
        store_rows(f, running.weighted, result, query.index, width, f.load(running.total, result.element, query.index))
        f.store(f.load(running.peak, result.element, query.index), logsumexp.address(query.index))
