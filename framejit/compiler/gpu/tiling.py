"""Heuristics for the tile that one program holds, and for how many programs there are.

They see the sizes of each call, so that a symbolic size gets the code that suits its value. A tiling is compiled in,
and there are few of them; the grid is not.
"""

from __future__ import annotations

from typing import NamedTuple

from framejit.compiler.gpu.space import Space
from framejit.compiler.index import Index

_AREA = 2048  # elements in a tile, given enough work for every processor
_SMALL_AREA = 256
_LONGEST_HELD_ROW = 8192  # a row that is passed over several times stays in registers up to this length
_WARPS_PER_PROCESSOR = 32  # enough to hide the latency of memory
_FEWEST_STEPS_TO_SPLIT = 16  # fewer take less time than another launch
_MOST_STEPS = 64  # for one accumulator, which bounds the rounding error of a sum
NARROW_REACH = 1 << 30  # leaves 32-bit arithmetic room for the tiles that hang over the edge


class Tiling(NamedTuple):
    rows: int
    columns: int
    loops: bool  # a program takes several steps along its rows, once for each stage of reduction
    is_split: bool  # several programs share a row
    is_wide: bool  # indices take 64 bits
    warps: int

    @property
    def most_parts(self) -> int:
        """The most parts that a reduction can be split into, since their results must fit one tile."""
        return _clamp(2 * _AREA // self.rows, 2, 1024)


class Grid(NamedTuple):
    """There is a program for each part of each group of rows."""

    groups: int
    parts: int


def choose(space: Space, rows: int, columns: int, reach: int, processors: int) -> tuple[Tiling, Grid]:
    height, width = _tile(space, rows, columns, processors)
    groups, steps = divide(rows, height), divide(columns, width)
    loops = space.needs_whole_rows and steps > 1
    tiling = Tiling(height, width, loops, False, reach >= NARROW_REACH, _warps(height * width))
    wanted = processors * _WARPS_PER_PROCESSOR // tiling.warps
    parts = max(steps, 1)
    if tiling.loops:
        is_starved = groups < processors and steps >= _FEWEST_STEPS_TO_SPLIT
        parts = max(divide(steps, _MOST_STEPS), min(wanted // max(groups, 1), steps // 2) if is_starved else 1)
        parts = 1 if space.has_scan else min(parts, tiling.most_parts)
    elif space.column_sums:
        # Their accumulators take registers, so fewer programs fit, and each leaves a row of partial sums.
        groups = max(min(groups, wanted // (2 * parts)), divide(groups, _MOST_STEPS), 1)
    return tiling._replace(is_split=parts > 1), Grid(groups, parts)


def _tile(space: Space, rows: int, columns: int, processors: int) -> tuple[int, int]:
    fullness = rows * columns // (processors * _AREA)
    area = _AREA if fullness else _SMALL_AREA
    tallest = _block(space.row.size, rows)
    if space.column is None:
        return min(tallest, area, _AREA // 2), 1
    widest = _block(space.column.size, columns)
    if space.is_transposing:
        return min(tallest, 64 if fullness else 32), min(widest, 32)
    if space.runs_down_rows:
        height = min(tallest, 64 if fullness >= 16 else 16)
        width = min(widest, (_AREA if space.needs_whole_rows else area) // height)
        return _clamp(area // width, height, tallest), width
    if not space.needs_whole_rows:
        width = min(widest, 128 if space.column_sums else area)
    elif widest <= (_LONGEST_HELD_ROW if _rereads_rows(space) else _AREA):
        width = widest
    else:
        # Each group of rows leaves a row of partial column sums, so a group should not be one row.
        return (min(tallest, 8), _AREA // 4) if space.column_sums else (1, 2 * _AREA)
    return _clamp((_AREA if space.column_sums else area) // width, 1, tallest), width


def _warps(area: int) -> int:
    return _clamp(area // 64, 1, 4) if area <= _AREA else min(area // 512, 16)


def _rereads_rows(space: Space) -> bool:
    kernel = space.kernel
    return any(kernel.stages[value] and space.column in kernel.variables[value] for value in kernel.values)


def _block(size: Index, value: int) -> int:
    """The power of two that holds it. Small values of a symbolic size share one."""
    return power_of_two(max(value, 1 if isinstance(size, int) else 16))


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def divide(count: int, size: int) -> int:
    return -(-count // size)


def _clamp(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))
