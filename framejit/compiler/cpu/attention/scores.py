"""Turns the products of queries and keys into scores, and finds the keys that need none."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from framejit.compiler import ops
from framejit.compiler.cpu import vector_math
from framejit.compiler.cpu.builder import I64, PTR, Int, LlvmValue, Type
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.matmul.product import Span
from framejit.compiler.cpu.nest import ceil_div
from framejit.compiler.cpu.scope import Scope
from framejit.compiler.cpu.templates.blocks import Matrix, Tile, load
from framejit.compiler.cpu.templates.call import TemplateCall
from framejit.compiler.cpu.templates.routine import routine

KEY_BLOCK = 192  # whole panels, whatever the tile
_MODERATE = 2.0**32

# Memory; the batch and head; the first query and their number; the first key and their number.
_BLOCK_PARAMETERS = (PTR, *[I64] * 6)


class Scoring(NamedTuple):
    score: LlvmValue  # a helper that changes a block of products in place
    reach: LlvmValue  # a helper that counts the keys of a block up to the last visible one, if `skips` is set
    skips: Int
    causal: Int

    @staticmethod
    def of(f: KernelFunction, element: Type, call: TemplateCall, causal: bool) -> Scoring:
        assert call.inlined.result is not None
        vector, visible = Tile.of(f, element).vector, _visibility(call.inlined.result)
        score, skips = _write_score(f, call, vector, call.inlined.result), visible is not ops.TRUE
        return Scoring(score, _write_reach(f, call, vector.lanes, visible) if skips else score, int(skips), int(causal))

    def given(self, f: KernelFunction, rows: Int, columns: Int, *matrices: Matrix) -> Scoring:
        """Stop skipping hidden keys if these hold NaN or huge numbers, which a weight of zero does not hide."""
        skips = f.variable(self.skips)
        with f.when(f.value(self.skips) > 0):
            for matrix in matrices:
                _clear_unless_moderate(f, matrix, rows, columns, skips)
        return self._replace(skips=f.load(skips, I64))

    @contextlib.contextmanager
    def key_blocks(self, f: KernelFunction, batch: Int, head: Int, queries: Span, keys: Int) -> Iterator[Span]:
        """Loop over blocks of keys, less the ends that none of these queries can see."""
        seen, count = self._causal_reach(f, queries.stop, keys), f.stack(I64.bytes)
        with f.loop(0, seen, KEY_BLOCK) as block:
            size = f.minimum(seen - block.index, KEY_BLOCK)
            with f.when(f.value(self.skips) > 0, [size]) as trimmed:
                f.invoke(self.reach, count, batch, head, *queries, block.index, size)
                trimmed.values = [f.load(count, I64)]
            with f.when(trimmed.values[0] > 0):
                yield Span(block.index, trimmed.values[0])

    def apply(self, f: KernelFunction, scores: Matrix, batch: Int, head: Int, queries: Span, keys: Span) -> None:
        """Keys that a query cannot see, and the padding, get minus infinity."""
        f.invoke(self.score, scores.pointer, batch, head, *queries, *keys)
        vector = Tile.of(f, scores.element).vector
        with f.loop(0, queries.size) as query:
            seen = f.maximum(self._causal_reach(f, queries.start + query.index + 1, keys.stop) - keys.start, 0)
            row = scores.address(query.index)
            with f.loop(seen - seen % vector.lanes, keys.size, vector.lanes) as key:
                visible = f.first_lanes(seen - key.index, vector.lanes)
                f.store(f.select(visible, f.load(row, vector, key.index), -math.inf), row, key.index)

    def _causal_reach(self, f: KernelFunction, query_stop: Int, keys: Int) -> LlvmValue:
        return f.select(f.value(self.causal) > 0, f.minimum(query_stop, keys), keys)


@routine
def _clear_unless_moderate(f: KernelFunction, matrix: Matrix, rows: Int, columns: Int, flag: LlvmValue) -> None:
    vector = Tile.of(f, matrix.element).vector
    with f.loop(0, rows, carried=[f.constant(0, vector.as_integer)]) as row:
        start = matrix.address(row.index)
        for column, mask in f.vector_steps(0, columns, vector.lanes, row):
            # As integers, magnitudes keep their order, and NaN is the greatest.
            sizes = vector_math.absolute(load(start, matrix.element, vector.lanes, column, mask))
            row.values = [f.maximum(row.values[0], vector_math.bits(sizes))]
    with f.when(f.any(row.values[0] > vector_math.bits(f.constant(_MODERATE, vector))), rare=True):
        f.store(f.constant(0), flag)


def _is_side_input(value: ops.Scalar) -> bool:
    return all(source.op != "parameter" for source in ops.in_order([value]))


def _visibility(score: ops.Scalar) -> ops.Scalar:
    """A condition, known before the product is, without which the score is minus infinity."""
    hidden = ops.constant(-math.inf, score.dtype)
    if score.op == "where" and _is_side_input(score.args[0]):
        condition, chosen, otherwise = score.args
        return condition if otherwise is hidden else ops.apply("not", condition) if chosen is hidden else ops.TRUE
    if score.op == "add" and _is_side_input(score.args[1]):
        scaled, mask = score.args
        is_scaled = scaled.op in ("mul", "div") and scaled.args[1].op == "constant" and scaled.args[1].detail != 0
        if (scaled.args[0] if is_scaled else scaled).op == "parameter":
            return ops.apply("ne", mask, hidden)
    return ops.TRUE


def _head_scope(helper: KernelFunction, call: TemplateCall) -> Scope:
    return call.scope(helper).at(dict(zip(call.inlined.parallel[:2], helper.parameters[1:3], strict=True))).hoist()


def _write_score(f: KernelFunction, call: TemplateCall, vector: Type, result: ops.Scalar) -> LlvmValue:
    helper = f.helper(_BLOCK_PARAMETERS)
    block, _, _, first_query, queries, first_key, keys = helper.parameters
    outer, (query_variable, key_variable) = _head_scope(helper, call), call.inlined.parallel[2:]
    with helper.loop(0, queries) as query:
        row = helper.offset(block, query.index * KEY_BLOCK, vector)
        inner = outer.at({query_variable: first_query + query.index}).hoist()
        for key, mask in helper.vector_steps(0, keys, vector.lanes):
            scope = inner.along(key_variable, first_key + key, vector.lanes, mask)
            helper.store(scope.supply(helper.load(row, vector, key)).vector(result), row, key)
    return helper.address


def _write_reach(f: KernelFunction, call: TemplateCall, lanes: int, visible: ops.Scalar) -> LlvmValue:
    """It searches from the last key and the last query, so it ends at once if little is hidden."""
    helper = f.helper(_BLOCK_PARAMETERS)
    count, _, _, first_query, queries, first_key, keys = helper.parameters
    outer, (query_variable, key_variable) = _head_scope(helper, call), call.inlined.parallel[2:]
    vectors = ceil_div(keys, lanes)
    with helper.loop(0, vectors) as back:
        key = (vectors - 1 - back.index) * lanes
        helper.store(helper.minimum(key + lanes, keys), count)
        mask = helper.first_lanes(keys - key, lanes)
        with helper.loop(0, queries) as up:
            scope = outer.at({query_variable: first_query + queries - 1 - up.index})
            seen = scope.along(key_variable, first_key + key, lanes, mask).vector(visible)
            helper.return_if(helper.any(seen & mask))
    helper.store(helper.constant(0), count)
    return helper.address
