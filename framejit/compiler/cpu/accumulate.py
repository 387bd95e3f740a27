"""The running values of reductions and scans.

A float32 sum is a cascade: short runs are added up in float32, and their results in float64.
"""

from __future__ import annotations

import torch

from framejit.compiler import ir, ops
from framejit.compiler.cpu import operations
from framejit.compiler.cpu.analysis import Pass
from framejit.compiler.cpu.builder import LlvmBuilder, LlvmValue
from framejit.compiler.cpu.elements import held_type
from framejit.compiler.cpu.nest import State
from framejit.compiler.cpu.scope import Scope


def total_dtype(running: ops.Scalar) -> torch.dtype:
    is_widened = running.detail == "add" or (running.op, running.detail) == ("scan", "mul")
    return torch.float64 if running.dtype == torch.float32 and is_widened else running.dtype


def identity(k: LlvmBuilder, running: ops.Scalar, lanes: int = 1, *, total: bool = False) -> LlvmValue:
    dtype = total_dtype(running) if total else running.dtype
    return k.constant(ops.identity(running.detail, dtype).detail, held_type(dtype).of(lanes))


def combine(running: ops.Scalar, so_far: LlvmValue, new: LlvmValue) -> LlvmValue:
    """In the type of `so_far`, which may be a total."""
    return operations.apply(running.detail, running.dtype, so_far.builder.resize(new, so_far.type), so_far)


def fold(running: ops.Scalar, vector: LlvmValue, lanes: int = 1) -> LlvmValue:
    """Combine the vector's halves until that many lanes are left."""
    while vector.type.lanes > lanes:
        vector = combine(running, *vector.builder.halves(vector))
    return vector


def settle(running: ops.Scalar, total: LlvmValue) -> LlvmValue:
    """A total, in the reduction's own dtype."""
    return total.builder.resize(total, held_type(running.dtype))


def run_pass(step: Pass, scope: Scope, state: State) -> State:
    """One iteration. The state has a value for each of the pass's reductions, and then a total for each scan."""
    k, lanes = scope.k, scope.lanes
    assert lanes is not None
    within_row = lanes.variable in scope.kernel.reduced
    mask = lanes.mask if within_row else None

    def term(running: ops.Scalar) -> LlvmValue:
        value = scope.vector(running.args[0])
        return value if mask is None else k.select(mask, value, identity(k, running))

    carries = []
    for scan, carry in zip(step.scans, state[len(step.reductions) :], strict=True):
        new = k.resize(term(scan), carry.type)
        totals = combine(scan, carry, _prefixes(scan, new) if within_row else new)
        scope.values[scan] = settle(scan, totals)
        carries.append(k.extract(totals, lanes.width - 1) if within_row else totals)
    partials = []
    for reduction, partial in zip(step.reductions, state, strict=False):
        source = reduction.args[0]
        if (reduction.detail, source.op, mask) == ("add", "mul", None) and source.dtype.is_floating_point:
            partials.append(k.fma(scope.value(source.args[0]), scope.value(source.args[1]), partial))
        else:
            partials.append(combine(reduction, partial, term(reduction)))
    scope.finish([store for store in step.stores if store.mode is not ir.Mode.COLUMN_SUM], step.checks)
    return partials + carries


def _prefixes(scan: ops.Scalar, vector: LlvmValue) -> LlvmValue:
    """Each lane combined with all lanes before it."""
    k, width = vector.builder, vector.type.lanes
    padding = identity(k, scan, width, total=True)
    for shift in (1 << power for power in range(width.bit_length() - 1)):
        vector = combine(scan, k.shuffle(padding, vector, range(width - shift, 2 * width - shift)), vector)
    return vector
