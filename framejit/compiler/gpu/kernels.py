"""The loops of a Triton kernel. Programs never wait for each other: what they share is passed on to a later launch.

A split reduction runs one function for each stage. Each leaves a result for every part of a row in `<value>_parts`,
and the next begins by combining those. A column sum leaves a row for every group of rows in `sums<number>`.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from framejit.compiler import ops
from framejit.compiler.gpu import spelling
from framejit.compiler.gpu.contract import Parameter, TritonSource
from framejit.compiler.gpu.function import Effect, TileFunction, masked, needs_of
from framejit.compiler.gpu.space import Space
from framejit.compiler.gpu.tiling import Tiling
from framejit.compiler.index import symbol, var
from framejit.compiler.ir import Argument, Kernel, Mode, Store
from framejit.compiler.ops import Scalar


class Phase(NamedTuple):
    """It takes the kernel's own arguments, the number of parts, `split_values` and the partial column sums."""

    source: TritonSource
    is_split: bool  # if not, there is one program for each group


def write_phases(space: Space, tiling: Tiling, multiples: Sequence[bool]) -> list[Phase]:
    """`multiples` says which of the kernel's addresses, then sizes, are multiples of 16."""
    stages = range(space.last_stage + 1)
    runs = [stages[stage : stage + 1] for stage in stages] if split_values(space, tiling) else [stages]
    return [_PhaseWriter(space, tiling).write(run, multiples) for run in runs]


def split_values(space: Space, tiling: Tiling) -> list[Scalar]:
    return [value for value in space.kernel.values if value.op == "reduce"] if tiling.is_split else []


def finishing_kernel(space: Space) -> Kernel:
    """Adds up the partial column sums. It takes those, their targets, the kernel's sizes and the number of groups."""
    assert space.column
    column, sums = space.column, space.column_sums
    group = var("group", groups := symbol("groups", 0, 256))
    arguments = [Argument(position, store.value.dtype) for position, store in enumerate(sums * 2)]
    stores = tuple(
        Store(target, store.address, ops.reduce("add", ops.load(partial, group * column.size + column)))
        for store, partial, target in zip(sums, arguments, arguments[len(sums) :], strict=False)
    )
    return Kernel(tuple(arguments), (*space.kernel.sizes, groups), (), (column,), (group,), stores, name="column_sums")


class _PhaseWriter(TileFunction):
    def __init__(self, space: Space, tiling: Tiling) -> None:
        super().__init__(space, tiling)
        stores = [store for store in self.kernel.stores if store.mode is not Mode.COLUMN_SUM]
        self._effects: list[Effect] = [*stores, *self.kernel.checks]
        self._reductions = [value for value in self.kernel.values if value.op == "reduce"]
        # These are added up in the pass that finds their peak, which saves reading a long row once more.
        self._online = {} if tiling.is_split else space.softmax_sums

    def write(self, stages: range, multiples: Sequence[bool]) -> Phase:
        is_split = self.tiling.is_split and not (self.tiling.loops and not any(self._work(stages[0])))
        for name in (*(size.name for size in self.kernel.sizes), "parts"):
            self.line(f"{name} = {name}.to({self.index_type})")
        self.line(f"group = tl.program_id(0).to({self.index_type}){' // parts' * is_split}")
        if is_split:
            self.line(f"part = tl.program_id(0).to({self.index_type}) % parts")
        if self.tiling.loops:
            self._write_passes(stages)
        else:
            self._write_one_step()
        return Phase(self._finish(multiples), is_split)

    def _finish(self, multiples: Sequence[bool]) -> TritonSource:
        kernel = self.kernel
        given = zip(spelling.parameters(kernel), (*multiples, *[False] * len(kernel.scalars)), strict=True)
        scratch = [(f"{self.names[value]}_parts", value) for value in split_values(self.space, self.tiling)]
        scratch += [(f"sums{number}", store.value) for number, store in enumerate(self.space.column_sums)]
        parameters = (
            *(parameter._replace(is_multiple=is_multiple) for parameter, is_multiple in given),
            Parameter("parts", "i64"),
            *(Parameter(name, spelling.pointer_type(value.dtype), True) for name, value in scratch),
        )
        name = "framejit_" + re.sub(r"\W", "_", kernel.name, flags=re.ASCII)
        body = "\n".join([f"def {name}({', '.join(parameter.name for parameter in parameters)}):", *self.lines])
        return TritonSource(name, "\n\n".join([*self.combiners.values(), body]) + "\n", parameters, self.tiling.warps)

    def _write_one_step(self) -> None:
        """The tile covers the program's share of a row. With column sums, it moves down the table."""
        row, column, sums, height = self.space.row, self.space.column, self.space.column_sums, self.tiling.rows
        if column:
            self.position(column, f"part * {self.tiling.columns}" if self.tiling.is_split else "0")
        if not sums:
            self.position(row, f"group * {height}")
            self.perform(self._effects)
            return
        for number, store in enumerate(sums):
            self.line(f"total{number} = {self._identities('add', store.value.dtype)}")
        with self.loop(row, f"group * {height}", f"tl.num_programs(0).to({self.index_type}) // parts * {height}"):
            self.compute(store.value for store in sums)
            self.perform(self._effects)
            for number, store in enumerate(sums):
                self.line(f"total{number} += {self._column_terms(store)}")
        for number, store in enumerate(sums):
            self._store_column_sum(store, f"total{number}")

    def _identities(self, combiner: str, dtype: torch.dtype, shape: str | None = None) -> str:
        return spelling.constant(ops.identity(combiner, dtype), shape or self.tile)

    def _column_terms(self, store: Store) -> str:
        source = self.names[store.value]
        if self.masks([self.space.row]):
            source = f"tl.where(in_row, {source}, {self._identities('add', store.value.dtype, '()')})"
        return f"tl.broadcast_to({source}, {self.tile})"

    def _store_column_sum(self, store: Store, tile: str) -> None:
        (column,), number = self.kernel.reduced, self.space.column_sums.index(store)
        total = self.reduced(tile, "add", store.value.dtype, axis=0)
        address = f"sums{number} + (group * ({self.index(column.size)}) + column)"
        self.line(f"tl.store({address}, {total}{masked(self.masks([column]))})")

    def _work(self, stage: int) -> tuple[list[Scalar], list[Effect], list[Store]]:
        """The reductions, effects and column sums of the pass that follows this many others."""

        def is_due(effect: Effect) -> bool:
            return max(self.kernel.stages[value] for value in needs_of(effect)) == stage

        return (
            [value for value in self._reductions if self.kernel.stages[self._online.get(value, value)] == stage + 1],
            [effect for effect in self._effects if is_due(effect) and not self.is_per_row(effect)],
            [store for store in self.space.column_sums if is_due(store)],
        )

    def _write_passes(self, stages: range) -> None:
        self.position(self.space.row, f"group * {self.tiling.rows}")
        if stages[0]:
            self._combine_parts([value for value in self._reductions if self.kernel.stages[value] <= stages[0]])
        for stage in stages:
            if any(work := self._work(stage)):
                self._write_pass(*work)
        if stages[-1] == self.space.last_stage:
            self.perform(filter(self.is_per_row, self._effects))

    def _write_pass(self, reductions: list[Scalar], effects: list[Effect], sums: list[Store]) -> None:
        (column,), width = self.kernel.reduced, self.tiling.columns
        online = {value: self._online[value] for value in reductions if value in self._online}
        wanted = [value.args[0] for value in reductions if value not in online]
        wanted += [value for effect in (*effects, *sums) for value in needs_of(effect)]
        self.compute(value for value in self.missing(wanted) if column not in self.kernel.variables[value])
        for scan in (value for value in self.missing(wanted) if value.op == "scan"):
            carry = self._identities(scan.detail, scan.dtype, f"({self.tiling.rows}, 1)")
            self.line(f"{self.names[scan]}_carry = {carry}")
        totals = {value: f"{self.names[value]}_lanes" for value in reductions}
        for value, total in totals.items():
            self.line(f"{total} = {self._identities(value.detail, value.dtype)}")
        start, step = (f"part * {width}", f"parts * {width}") if self.tiling.is_split else ("0", str(width))
        with self.loop(column, start, step):
            self.compute(wanted)
            for value, peak in online.items():
                self._add_exponential(totals[value], totals[peak], self.terms(peak))
            for value, total in totals.items():
                if value not in online:
                    self.line(f"{total} = {spelling.operation(value.detail, value.dtype, total, self.terms(value))}")
            self.perform(effects)
            for store in sums:
                self._store_column_sum(store, self._column_terms(store))
        for value, total in totals.items():
            if value in online:
                self.line(f"{total} *= libdevice.exp({totals[online[value]]} - {self.names[online[value]]})")
            self.define(value, self.reduced(total, value.detail, value.dtype))
            if self.tiling.is_split:
                masks = masked(self.masks([self.space.row]))
                self.line(f"tl.store({self._part_address(value, 'part')}, {self.names[value]}{masks})")

    def _add_exponential(self, total: str, peak: str, x: str) -> None:
        """Each lane keeps its sum relative to its own peak so far. One exponential serves whichever is the smaller."""
        self.line(f"rise = tl.where({x} == {peak}, 0.0, {x} - {peak})")  # both may be infinite
        self.line("smaller = libdevice.exp(tl.abs(rise) * -1.0)")
        self.line(f"{total} = tl.where(rise > 0, {total} * smaller + 1, {total} + smaller)")

    def _part_address(self, value: Scalar, part: str) -> str:
        return f"{self.names[value]}_parts + ({part} * ({self.index(self.space.row.size)}) + row)"

    def _combine_parts(self, reductions: list[Scalar]) -> None:
        self.line(f"each_part = tl.arange(0, {self.tiling.most_parts})[None, :]")
        self.line("in_parts = each_part < parts")
        masks = masked([*self.masks([self.space.row]), "in_parts"])
        for value in reductions:
            identity = self._identities(value.detail, value.dtype, "()")
            parts = f"tl.load({self._part_address(value, 'each_part')}{masks}, other={identity})"
            self.define(value, self.reduced(parts, value.detail, value.dtype))
