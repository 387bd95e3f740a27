"""Decides how a kernel runs: its passes over a row, and which dim fills the lanes.

Nothing here looks at size hints, so a kernel's text alone fixes its code, and with it the order of its sums.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from framejit.compiler import index as indexing
from framejit.compiler import ir, ops
from framejit.compiler.cpu.operations import cost
from framejit.compiler.cpu.scope import DENSE_STEPS, stride_between_jumps
from framejit.compiler.cpu.target import Target
from framejit.compiler.index import Index, Var

_TYPICAL_SIZE = 250  # stands in for a symbolic size
_LARGEST_UNROLLED = 64  # values
_WORTH_KEEPING = 5  # instructions; anything cheaper is computed again in a later pass


@dataclass
class Pass:
    """What happens in each iteration of one loop over the row, or once for the row after all of them."""

    reductions: list[ops.Scalar] = field(default_factory=list)
    stores: list[ir.Store] = field(default_factory=list)
    checks: list[ops.Scalar] = field(default_factory=list)
    saves: list[ops.Scalar] = field(default_factory=list)  # kept in a row buffer for a later pass
    restores: list[ops.Scalar] = field(default_factory=list)
    values: list[ops.Scalar] = field(default_factory=list)  # all that it computes for each element

    @property
    def roots(self) -> list[ops.Scalar]:
        return [reduction.args[0] for reduction in self.reductions] + ir.roots(self.stores, self.checks)

    @property
    def scans(self) -> list[ops.Scalar]:
        return [value for value in self.values if value.op == "scan"]

    @property
    def cost(self) -> int:
        return sum(map(cost, self.values)) + len(self.reductions) + len(self.stores)


def split_into_passes(kernel: ir.Kernel, *, row_buffers: bool = False) -> tuple[list[Pass], Pass]:
    """The loops over a row, and what is left to do once per row."""
    reduced = frozenset(kernel.reduced)
    per_row = {value for value in kernel.values if kernel.variables[value].isdisjoint(reduced)}
    passes = [Pass() for _ in range(1 + max(kernel.stages.values(), default=0))]
    last = Pass()

    def earliest(values: list[ops.Scalar], in_loop: bool) -> Pass:
        if in_loop or not per_row.issuperset(values):
            return passes[max(kernel.stages[value] for value in values)]
        return last

    for value in kernel.values:
        if value.op == "reduce":
            passes[kernel.stages[value] - 1].reductions.append(value)
    for store in kernel.stores:
        in_loop = store.mode is not ir.Mode.SET or not reduced.isdisjoint(indexing.atoms(store.address))
        earliest(ir.roots([store]), in_loop).stores.append(store)
    for check in kernel.checks:
        earliest([check], in_loop=False).checks.append(check)
    passes = [step for step in passes if step.roots]
    for number, step in enumerate(passes):
        if row_buffers:
            _restore_costly_values(step, passes[:number], per_row)
        step.values = ops.in_order(reversed(step.roots), per_row.union(step.restores))
    last.values = ops.in_order(reversed(last.roots))
    return passes, last


def _restore_costly_values(step: Pass, earlier: list[Pass], per_row: set[ops.Scalar]) -> None:
    makers = {value: maker for maker in reversed(earlier) for value in maker.values}
    seen, stack = set(per_row), step.roots
    while stack:
        value = stack.pop()
        if value in seen:
            continue
        seen.add(value)
        if value in makers and sum(map(cost, ops.in_order([value], per_row))) >= _WORTH_KEEPING:
            step.restores.append(value)
            if value not in makers[value].saves:
                makers[value].saves.append(value)
        else:
            stack += value.inputs


def has_fixed_order(kernel: ir.Kernel) -> bool:
    """Whether one thread must go through a row from start to end."""
    return any(value.op == "scan" for value in kernel.values) or any(s.mode is not ir.Mode.SET for s in kernel.stores)


def typical(size: Index) -> int:
    return size if isinstance(size, int) else _TYPICAL_SIZE


def stride_of(kernel: ir.Kernel, index: Index, variable: Var) -> int | None:
    """The usual step from lane to lane if the variable filled the lanes; None for a gather."""
    if any(variable in kernel.variables[value] for value in ops.indirect_values(index)):
        return None
    step, divisions = stride_between_jumps(index, variable) or (None, [])
    return None if divisions and (step not in (0, 1) or any(typical(d.right) < 32 for d in divisions)) else step


def loads(values: Iterable[ops.Scalar]) -> list[tuple[ops.Scalar, Index]]:
    return [(value, value.index) for value in values if value.op == "load" and value.index is not None]


def vector_dim(kernel: ir.Kernel, target: Target) -> Var:
    """The dim that fills the lanes best."""
    if any(store.mode is ir.Mode.COLUMN_SUM for store in kernel.stores):
        return kernel.reduced[-1]
    # Only the last reduced dim keeps the iterations of a scatter in order.
    inner = kernel.reduced[-1:] if has_fixed_order(kernel) else kernel.reduced
    candidates = [*reversed(inner), *reversed(kernel.parallel)]
    return min(candidates, key=lambda variable: _instructions_per_element(kernel, variable, target.lanes()))


def _instructions_per_element(kernel: ir.Kernel, along: Var, width: int) -> float:
    def access(index: Index, dense_steps: Container[int] = ()) -> int:
        step = stride_of(kernel, index, along)
        return 1 if step in (0, 1) else 2 * abs(step) if step and step in dense_steps else 2 * width

    def frequency(used: frozenset[Var]) -> float:
        return (vectors if along in used else 1 / size) / (row if used.isdisjoint(kernel.reduced) else 1)

    size, row = max(1, typical(along.size)), math.prod(max(1, typical(variable.size)) for variable in kernel.reduced)
    vectors = math.ceil(size / width) / size
    work = [(kernel.variables[value], cost(value)) for value in kernel.values]
    work += [(kernel.variables[value], access(index, DENSE_STEPS)) for value, index in loads(kernel.values)]
    for store in kernel.stores:  # several can be interleaved, as the parts of complex numbers are
        count = sum(other.target == store.target for other in kernel.stores)
        work.append((kernel.variables_of(store.address), 2 * access(store.address, {count}.intersection(DENSE_STEPS))))
    total = sum(count * frequency(used) for used, count in work)
    if along not in kernel.reduced:
        return total + 8 / size / row  # the loop's own cost
    across_lanes = {"reduce": 8 / row, "scan": 16 * vectors}
    return total + 8 / size + sum(across_lanes.get(value.op, 0) for value in kernel.values)


def unroll_short_dim(kernel: ir.Kernel) -> ir.Kernel | None:
    """Write out a last dim too short to fill a vector, such as x, y and z, if the dim before it can take over."""
    if len(kernel.parallel) < 2 or len(kernel.values) > _LARGEST_UNROLLED:
        return None
    *outer, short = kernel.parallel
    size, before = short.size, outer[-1]
    if not isinstance(size, int) or size not in DENSE_STEPS or typical(before.size) < 8:
        return None
    strides = {(stride_of(kernel, s.address, before), stride_of(kernel, s.address, short)) for s in kernel.stores}
    read = {stride_of(kernel, index, before) for _, index in loads(kernel.values)}
    if strides != {(size, 1)} or not read <= {0, *DENSE_STEPS}:
        return None
    copies = [ops.Rewriter({short: position}) for position in range(size)]
    stores = [store.rewritten(copy) for store in kernel.stores for copy in copies]
    checks = [copy.value(check) for check in kernel.checks for copy in copies]
    return dataclasses.replace(kernel, parallel=tuple(outer), stores=tuple(stores), checks=tuple(checks))


def transposed_loads(kernel: ir.Kernel, along: Var) -> tuple[Var, list[ops.Scalar]] | None:
    """Another dim, and the loads that are contiguous in it but strided in the vector dim."""
    direct = [(value, index) for value, index in loads(kernel.values) if not value.inputs]
    strided = [(load, index) for load, index in direct if indexing.stride(index, along) not in (None, 0, *DENSE_STEPS)]
    for across in reversed(kernel.parallel):
        found = [value for value, index in strided if indexing.stride(index, across) == 1]
        if found and min(typical(across.size), typical(along.size)) >= 8:
            return across, found
    return None


def others(variables: Iterable[Var], excluded: Container[Var]) -> list[Var]:
    return [variable for variable in variables if variable not in excluded]
