"""Keeps FakeTensor's results for symbolic sizes in the disk cache, with the decisions that it took on the way."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import sympy

from framejit.shapes.numbers import Number
from framejit.shapes.signatures import Signature, disk_key, dump_result, load_result, map_numbers
from framejit.shapes.solver import Solver
from framejit.support import cache
from framejit.torch_internals.shape_env import expression_class


class _NotStorable(Exception):
    pass


def recalled(solver: Solver, signature: Signature, find: Callable[[], Any]) -> Any:
    """What `find` gives, and has added to the guards. An entry serves only if its decisions hold in this call."""
    spelled = map_numbers(signature, lambda number: solver.spell(number.expr))
    key, before = f"{disk_key(spelled)} {solver.knowledge()}", solver.progress()
    if (entry := cache.get("shape", key)) is not None:
        decisions, result = json.loads(entry)
        if all(_number(solver, tree, bool).hint for tree in decisions):
            for tree in decisions:
                _number(solver, tree, bool).evaluate()
            return load_result(result, lambda tree: _number(solver, tree, int))
    decided, result = len(solver.environment.decisions()), find()
    if solver.progress() == before:
        try:
            decisions = [_tree(solver, decision) for decision in solver.environment.decisions()[decided:]]
            dumped = dump_result(result, lambda number: _tree(solver, getattr(number, "expr", None)))
        except _NotStorable:
            return result
        cache.put("shape", key, json.dumps([decisions, dumped]).encode())
    return result


def _tree(solver: Solver, expr: Any) -> Any:
    """An int, the name of an input's symbol, or a list of the name of a class and the operands."""
    if isinstance(expr, sympy.Integer):
        return int(expr)
    if isinstance(expr, sympy.Symbol) and expr.name in solver.inputs:
        return expr.name
    if expression_class(type(expr).__name__) is not type(expr) or not expr.args:
        raise _NotStorable
    return [type(expr).__name__, *(_tree(solver, operand) for operand in expr.args)]


def _number(solver: Solver, tree: Any, kind: type) -> Number:
    return solver.at_hints(_expression(solver, tree), kind)


def _expression(solver: Solver, tree: Any) -> Any:
    if type(tree) is not list:
        return sympy.Integer(tree) if type(tree) is int else solver.inputs[tree].written
    operands = [_expression(solver, operand) for operand in tree[1:]]
    kind = expression_class(tree[0])
    return kind(*operands, evaluate=False) if issubclass(kind, sympy.Rel) else kind(*operands)
