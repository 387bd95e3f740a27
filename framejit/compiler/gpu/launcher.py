"""Runs one kernel of the loop IR: picks the code that suits a call's sizes and addresses, and launches it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from framejit.compiler.gpu import kernels
from framejit.compiler.gpu.contract import MULTIPLE, Gpu, TritonSource
from framejit.compiler.gpu.space import Space
from framejit.compiler.gpu.tiling import Grid, choose
from framejit.compiler.ir import Kernel

_REMEMBERED_SIZES = 256


class _LaunchPlan(NamedTuple):
    sources: list[TritonSource]
    programs: list[int]  # for each source
    grid: Grid
    scratch: list[tuple[int, torch.dtype]]


class Launcher:
    """Call it with the kernel's addresses, sizes and scalars."""

    def __init__(self, kernel: Kernel, gpu: Gpu) -> None:
        self._space, self._gpu = Space(kernel), gpu
        self._addresses = slice(len(kernel.arguments))
        self._sizes = slice(len(kernel.arguments), len(kernel.arguments) + len(kernel.sizes))
        self._targets = [store.target.position for store in self._space.column_sums]
        self._finisher = Launcher(kernels.finishing_kernel(self._space), gpu) if self._targets else None
        self._phases = functools.cache(functools.partial(kernels.write_phases, self._space))
        self._prepared = functools.lru_cache(_REMEMBERED_SIZES)(self._prepare)

    def sources(self, aligned: Sequence[bool], sizes: Sequence[int]) -> list[TritonSource]:
        """All that such a call runs, so that it can be compiled ahead."""
        plan = self._plan(aligned, sizes)
        if self._finisher is None:
            return plan.sources
        targets = [aligned[position] for position in self._targets]
        return plan.sources + self._finisher.sources([True] * len(targets) + targets, [*sizes, plan.grid.groups])

    def _plan(self, aligned: Sequence[bool], sizes: Sequence[int]) -> _LaunchPlan:
        space = self._space
        rows, columns, reach = space.measure(*sizes)
        tiling, grid = choose(space, rows, columns, reach, self._gpu.processors)
        phases = self._phases(tiling, (*aligned, *(size % MULTIPLE == 0 for size in sizes))) if grid.groups else []
        scratch = [(grid.parts * rows, value.dtype) for value in kernels.split_values(space, tiling)]
        scratch += [(grid.groups * columns, store.value.dtype) for store in space.column_sums]
        programs = [grid.groups * (grid.parts if phase.is_split else 1) for phase in phases]
        return _LaunchPlan([phase.source for phase in phases], programs, grid, scratch)

    def _prepare(
        self, aligned: tuple[bool, ...], sizes: tuple[int, ...]
    ) -> tuple[list[tuple[Callable[..., None], int]], _LaunchPlan]:
        plan = self._plan(aligned, sizes)
        return list(zip(self._gpu.load(plan.sources), plan.programs, strict=True)), plan

    def __call__(self, *arguments: Any) -> tuple[()]:
        aligned = tuple([not address % MULTIPLE for address in arguments[self._addresses]])
        launches, plan = self._prepared(aligned, arguments[self._sizes])
        if not plan.scratch:
            for function, programs in launches:
                function(programs, *arguments, plan.grid.parts)
            return ()
        # torch's allocator reuses memory only for later work on the same stream, so scratch may go once it is launched.
        scratch = [torch.empty(count, dtype=dtype, device=self._gpu.device) for count, dtype in plan.scratch]
        addresses = [tensor.data_ptr() for tensor in scratch]
        for function, programs in launches:
            function(programs, *arguments, plan.grid.parts, *addresses)
        if self._finisher is not None:
            targets = [arguments[position] for position in self._targets]
            self._finisher(*addresses[-len(targets) :], *targets, *arguments[self._sizes], plan.grid.groups)
        return ()
