"""Turns the products of queries and keys into scores, and finds the keys that need none."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from framejit.compiler import ir, ops
from framejit.compiler.cpu.builder import I64, PTR, Int, Type, Value
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.scope import Scope
from framejit.compiler.cpu.templates.blocks import Matrix, Tile
from framejit.compiler.cpu.templates.call import TemplateCall
from framejit.compiler.cpu.templates.product import Span

KEY_BLOCK = 192  # whole panels, whatever the tile

# Memory; the batch and head; the first query and their number; the first key and their number.
_BLOCK_PARAMETERS = (PTR, *[I64] * 6)


class Scoring(NamedTuple):
    score: Value  # a helper that changes a block of products in place
    reach: Value  # a helper that raises a count to cover the last visible key of a block, if there is `masking`
    masking: Int
    causal: Int

    @staticmethod
    def of(f: KernelFunction, element: Type, call: TemplateCall, causal: bool) -> Scoring:
        vector, result = Tile.of(f, element).vector, call.inlined.result
        assert result is not None

        def score(scope: Scope, block: Value, query: Value, key: Value) -> None:
            address = Matrix(element, block, KEY_BLOCK).address(query, key)
            scope.supply(scope.k.load(address, vector)).finish((), scope.kernel.checks)
            scope.k.store(scope.vector(result), address)

        def reach(scope: Scope, count: Value, _: Value, key: Value) -> None:
            k = scope.k
            k.store(k.maximum(k.load(count, I64), k.select(k.any(scope.vector(visible)), key + vector.lanes, 0)), count)

        visible = _visibility(result)
        scorer, masking = _over_block(f, call, vector.lanes, score), visible is not ops.TRUE
        return Scoring(
            scorer, _over_block(f, call, vector.lanes, reach) if masking else scorer, int(masking), int(causal)
        )

    @contextlib.contextmanager
    def key_blocks(self, f: KernelFunction, batch: Int, head: Int, queries: Span, keys: Int) -> Iterator[Span]:
        """Loop over blocks of keys, less the ends that none of these queries can see."""
        seen, count = self._causal_reach(f, queries.stop, keys), f.stack(I64.bytes)
        with f.loop(0, seen, KEY_BLOCK) as block:
            size = f.minimum(seen - block.index, KEY_BLOCK)
            with f.when(f.value(self.masking) > 0, [size]) as trimmed:
                f.store(f.constant(0), count)
                f.invoke(self.reach, count, batch, head, *queries, block.index, size)
                trimmed.values = [f.minimum(f.load(count, I64), size)]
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

    def _causal_reach(self, f: KernelFunction, query_stop: Int, keys: Int) -> Value:
        return f.select(f.value(self.causal) > 0, f.minimum(query_stop, keys), keys)


def _visibility(score: ir.Value) -> ir.Value:
    """A condition, known before the product is, without which the score is minus infinity."""
    if score.op != "where" or any(value.op == "parameter" for value in ir.in_order(score.args[:1])):
        return ops.TRUE
    condition, chosen, otherwise = score.args
    hidden = ops.constant(-math.inf, score.dtype)
    return condition if otherwise is hidden else ops.apply("not", condition) if chosen is hidden else ops.TRUE


def _over_block(
    f: KernelFunction, call: TemplateCall, lanes: int, visit: Callable[[Scope, Value, Value, Value], None]
) -> Value:
    """A helper that visits each vector of a block, with the helper's memory and the vector's place in the block."""
    helper = f.helper(_BLOCK_PARAMETERS)
    memory, batch, head, first_query, queries, first_key, keys = helper.parameters
    batch_variable, head_variable, query_variable, key_variable = call.inlined.parallel
    outer = call.scope(helper).at({batch_variable: batch, head_variable: head}).hoist()
    with helper.loop(0, queries) as query:
        inner = outer.at({query_variable: first_query + query.index}).hoist()

        def visit_vector(key: Value, mask: Value | None, _: list[Value]) -> list[Value]:
            visit(inner.along(key_variable, first_key + key, lanes, mask), memory, query.index, key)
            return []

        helper.vector_loop(0, keys, lanes, visit_vector)
    return helper.address
