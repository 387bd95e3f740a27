"""The Triton source of attention.

The matrix of scores is cut into blocks. One kernel finds which blocks the mask hides, partly hides or leaves whole, and
a second lists them for each row or column of blocks. A program of the other kernels holds a tile of queries, or of
keys, and steps through the blocks on its two lists. A block that hangs over the edge counts as partly hidden, so only
those blocks need masks.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from framejit.compiler.gpu import spelling
from framejit.compiler.gpu.attention.lowering import POSITION, FlexTemplate
from framejit.compiler.gpu.contract import Parameter, TritonSource
from framejit.compiler.gpu.function import Formulas, masked
from framejit.compiler.gpu.tiling import power_of_two
from framejit.compiler.ir import Kernel

MASK, MAY_SKIP, SCORE, GRADIENT, FIRST_TERM = range(5)  # the template's functions
FILLED_BY_A_PROGRAM = 2048
_PARTIAL, _WHOLE = 1, 2
_LISTED_AT_ONCE = 128
_LOG2_E = math.log2(math.e)
_HIDDEN = 'float("-inf")'
_COMBINERS = "def add(a, b):\n    return a + b\n\ndef larger(a, b):\n    return tl.maximum(a, b)"
_OTHER = {"query": "key", "key": "query"}


class FlexTiling(NamedTuple):
    held: int  # how many queries, or keys, a program keeps in registers
    step: int  # how many of the others it takes at a time
    warps: int
    stages: int


class FlexProblem(NamedTuple):
    """All that the source depends on, besides the tiling. Every kernel takes all the parameters."""

    template: FlexTemplate
    dtype: torch.dtype
    functions: tuple[Kernel, ...]
    is_wide: bool  # their indices take 64 bits
    parameters: tuple[Parameter, ...]
    constants: tuple[tuple[str, int], ...]  # the sizes and strides that are written into the source
    blocks: tuple[int, int]  # how many queries and keys a block has


def function_parameters(number: int, function: Kernel) -> list[Parameter]:
    """The pointers, sizes and scalars of an inlined function, as the kernels name them."""
    return [parameter._replace(name=f"f{number}_{parameter.name}") for parameter in spelling.parameters(function)]


def depends_on(function: Kernel, dim: str) -> bool:
    assert function.result
    return function.parallel[POSITION.index(dim)] in function.variables[function.result]


def _definition(number: int, function: Kernel, is_wide: bool) -> str:
    assert function.result
    body = Formulas(function, is_wide)
    for name in (*POSITION, *(size.name for size in function.sizes)):
        body.line(f"{name} = {name}.to({body.index_type})")
    body.compute([function.result])
    body.line(f"return {body.names[function.result]}")
    names = ("p0", "p1", *POSITION, *(parameter.name for parameter in spelling.parameters(function)))
    return "\n".join([f"def f{number}({', '.join(names)}):", *body.lines])


class Writer:
    """Writes one kernel. In its text, `{name}` stands for a size or a stride."""

    def __init__(self, problem: FlexProblem, tiling: FlexTiling) -> None:
        self._problem, self._tiling = problem, tiling
        self._constants = dict(problem.constants)
        self._block = dict(zip(_OTHER, problem.blocks, strict=True))
        self._numbers: Mapping[str, object] = {p.name: p.name for p in problem.parameters} | self._constants
        self._lines: list[str] = []
        self._called: set[int] = set()
        self._depth = 1
        counts = [f"{dim}_count" for dim in POSITION if f"{dim}_count" not in self._constants]
        self._write(*(f"{name} = {name}.to(tl.int32)" for name in counts), "program = tl.program_id(0)")
        for dim, size in self._block.items():
            self._write(f"{dim}_blocks = ({{{dim}_count}} + {size - 1}) // {size}")

    def _write(self, *lines: str) -> None:
        self._lines += ["    " * self._depth + line.format_map(self._numbers) for line in lines]

    @contextlib.contextmanager
    def _loop(self, header: str) -> Iterator[None]:
        self._write(header)
        self._depth += 1
        yield
        self._depth -= 1

    def _finish(self, name: str) -> TritonSource:
        problem, name = self._problem, f"framejit_attention_{name}"
        functions = [_definition(number, problem.functions[number], problem.is_wide) for number in sorted(self._called)]
        header = f"def {name}({', '.join(parameter.name for parameter in problem.parameters)}):"
        text = "\n\n".join([_COMBINERS, *functions, "\n".join([header, *self._lines])]) + "\n"
        return TritonSource(name, text, problem.parameters, self._tiling.warps, self._tiling.stages)

    def _call(self, number: int, score: str = "program", gradient: str = "program") -> str:
        self._called.add(number)
        own = [parameter.name for parameter in function_parameters(number, self._problem.functions[number])]
        return f"f{number}({', '.join([score, gradient, *POSITION, *own])})"

    def _mask_count(self, dim: str) -> str:
        """How many batches or heads have blocks of their own."""
        return f"{{{dim}_count}}" if depends_on(self._problem.functions[MASK], dim) else "1"

    def _position(self, dim: str, start: str, count: int, axis: int, is_clamped: bool) -> None:
        """The inlined functions get a position inside the matrix, so that their loads need no masks."""
        self._write(f"{dim} = {start} + tl.arange(0, {count}){'[None, :]' if axis else '[:, None]'}")
        if is_clamped:
            self._write(f"in_{dim} = {dim} < {{{dim}_count}}", f"{dim} = tl.minimum({dim}, {{{dim}_count}} - 1)")

    # The blocks

    def classify(self) -> TritonSource:
        """There is a program for each block."""
        self._write(
            "matrix = program // key_blocks // query_blocks",
            f"batch, head = matrix // {self._mask_count('head')}, matrix % {self._mask_count('head')}",
        )
        rows, columns = self._problem.blocks
        self._position("query", f"program // key_blocks % query_blocks * {rows}", rows, 0, is_clamped=True)
        self._position("key", f"program % key_blocks * {columns}", columns, 1, is_clamped=True)
        self._write(
            f"visible = ({self._call(MASK)} & in_query & in_key).to(tl.int32)",
            "count = tl.reduce(tl.reduce(visible, 1, add), 0, add)",
            f"kind = tl.where((count == 0) & {self._call(MAY_SKIP)}, 0, {_PARTIAL})",
            f"tl.store(kinds + program, tl.where(count == {rows * columns}, {_WHOLE}, kind))",
        )
        return self._finish("classify")

    def list_blocks(self, held: str) -> TritonSource:
        """There is a program for each block of the held dim. Each of its two lists begins with its length."""
        other = _OTHER[held]
        strides = {"query": "key_blocks", "key": "1"}
        self._write(
            f"first = program // {held}_blocks * query_blocks * key_blocks + program % {held}_blocks * {strides[held]}",
            f"listed = {held}_lists + program.to(tl.int64) * 2 * (1 + {other}_blocks)",
        )
        for kind in (_PARTIAL, _WHOLE):
            self._write("count = tl.full((), 0, tl.int32)")
            with self._loop(f"for start in range(0, {other}_blocks, {_LISTED_AT_ONCE}):"):
                self._write(
                    f"block = start + tl.arange(0, {_LISTED_AT_ONCE})",
                    f"found = tl.load(kinds + first + block * {strides[other]}, block < {other}_blocks, 0) == {kind}",
                    "tl.store(listed + count + tl.associative_scan(found.to(tl.int32), 0, add), block, found)",
                    "count += tl.reduce(found.to(tl.int32), 0, add)",
                )
            self._write("tl.store(listed, count)", f"listed += 1 + {other}_blocks")
        return self._finish(f"list_by_{held}")

    def clear(self, name: str) -> TritonSource:
        self._write(
            f"at = program.to(tl.int64) * {FILLED_BY_A_PROGRAM} + tl.arange(0, {FILLED_BY_A_PROGRAM})",
            f"tl.store({name} + at, 0.0, at < {{{name}_count}})",
        )
        return self._finish("clear")

    # Tiles

    def _begin(self, held: str, heads: str) -> None:
        """Under a causal mask the last queries and the first keys take longest, so they start first."""
        size = self._tiling.held
        self._write(
            f"tiles = ({{{held}_count}} + {size - 1}) // {size}",
            f"first = ({'tiles - 1 - ' * (held == 'query')}program % tiles) * {size}",
            f"batch, own_head = (program // tiles // {heads}).to(tl.int64), (program // tiles % {heads}).to(tl.int64)",
        )
        if held == "query":
            self._write("head, key_head = own_head, own_head // {group}")
        self._position(held, "first", size, 0, is_clamped=True)

    def _steps(self, held: str) -> Iterator[bool]:
        """Yields inside the loop over partly hidden blocks, with True, and then inside that over whole ones."""
        other, step = _OTHER[held], self._tiling.step
        batches, heads = self._mask_count("batch"), self._mask_count("head")
        row = f"(batch % {batches} * {heads} + head % {heads}) * {held}_blocks + first // {self._block[held]}"
        self._write(f"listed = {held}_lists + ({row}) * 2 * (1 + {other}_blocks)")
        steps = self._block[other] // step
        for is_partial in (True, False):
            with self._loop(f"for step in range(0, tl.load(listed) * {steps}):"):
                self._write(f"start = (tl.load(listed + 1 + step // {steps}) * {steps} + step % {steps}) * {step}")
                self._position(other, "start", step, 1, is_clamped=is_partial)
                if is_partial:
                    self._write(f"visible = {self._call(MASK)} & in_query & in_key")
                yield is_partial
            self._write(f"listed += 1 + {other}_blocks")

    def _padded(self, name: str) -> int:
        return max(power_of_two(self._constants[f"{name}_width"]), 16)

    def _access(self, name: str, dim: str, is_held: bool, is_ragged: bool) -> tuple[str, list[str]]:
        """The addresses of some rows of a tensor, and their masks. A tensor of three dims has one number for a row."""
        start, count = ("first", self._tiling.held) if is_held else ("start", self._tiling.step)
        head = "head" if dim == "query" else "key_head"
        base = f"batch * {{{name}_0}} + {head} * {{{name}_1}} + {start}.to(tl.int64) * {{{name}_2}}"
        rows, inside = f"tl.arange(0, {count}).to(tl.int64) * {{{name}_2}}", f"{start} + tl.arange(0, {count})"
        if f"{name}_width" not in self._constants:
            return f"{name} + ({base}) + {rows}", [f"({inside} < {{{dim}_count}})"] * is_ragged
        columns = f"tl.arange(0, {self._padded(name)})[None, :]"
        masks = [f"(({inside})[:, None] < {{{dim}_count}})"] * is_ragged
        masks += [f"({columns} < {{{name}_width}})"] * (self._padded(name) != self._constants[f"{name}_width"])
        return f"{name} + ({base}) + (({rows})[:, None] + {columns})", masks

    def _load(self, names: Sequence[str], dim: str, is_held: bool, is_ragged: bool = True) -> None:
        for name in names:
            address, masks = self._access(name, dim, is_held, is_ragged)
            self._write(f"{name}_tile = tl.load({address}{masked(masks)}{', other=0.0' * bool(masks)})")

    def _store(self, name: str, dim: str, value: str) -> None:
        address, masks = self._access(name, dim, is_held=True, is_ragged=True)
        self._write(f"tl.store({address}, {value}{masked(masks)})")

    def _zeros(self, name: str) -> str:
        return f"tl.full(({self._tiling.held}, {self._padded(name)}), 0.0, tl.float32)"

    def _product(self, left: str, right: str, total: str = "None") -> str:
        dtype = self._problem.dtype
        precision = f', input_precision="{self._problem.template.precision}"' * (dtype == torch.float32)
        return f"tl.dot({left}.to({spelling.dtype(dtype)}), {right}, {total}{precision})"

    def _whole(self, value: str) -> str:
        return f"tl.broadcast_to({value}, ({self._tiling.held}, {self._tiling.step}))"

    def _score(self, held: str, other: str, is_partial: bool) -> None:
        self._write(
            f"plain = {self._product(held, f'tl.trans({other})')} * {float(self._problem.template.scale)!r}",
            f"scores = {self._whole(self._call(SCORE, 'plain'))}",
        )
        if is_partial:
            self._write(f"scores = tl.where(visible, scores, {_HIDDEN})")

    # The forward and the backward

    def forward(self) -> TritonSource:
        """A softmax in one pass: the sums so far are scaled down whenever a row's peak rises."""
        self._begin("query", "{head_count}")
        self._load(["q"], "query", is_held=True)
        self._write(
            f"peak = tl.full(({self._tiling.held},), {_HIDDEN}, tl.float32)",
            f"total = tl.full(({self._tiling.held},), 0.0, tl.float32)",
            f"result = {self._zeros('v')}",
        )
        for is_partial in self._steps("query"):
            self._load(["k", "v"], "key", is_held=False, is_ragged=is_partial)
            self._score("q_tile", "k_tile", is_partial)
            self._write(
                "new_peak = tl.maximum(peak, tl.reduce(scores, 1, larger))",
                f"shift = tl.where(new_peak == {_HIDDEN}, 0.0, new_peak)",
                f"decay = tl.exp2((peak - shift) * {_LOG2_E})",
                f"weights = tl.exp2((scores - shift[:, None]) * {_LOG2_E})",
                "total = total * decay + tl.reduce(weights, 1, add)",
                f"result = {self._product('weights', 'v_tile', 'result * decay[:, None]')}",
                "peak = new_peak",
            )
        self._store("output", "query", "result * tl.where(total == 0.0, 1.0, 1.0 / total)[:, None]")
        self._store("log_sums", "query", "peak + libdevice.log(total)")
        return self._finish("forward")

    def _differentiate(self, held: str, is_partial: bool) -> None:
        """From a tile of scores to their `weights`, and the `gradients` of the plain ones."""
        by_query = held == "query"
        axis, pair = ("[:, None]", ("upstream", "v")) if by_query else ("[None, :]", ("v", "upstream"))
        self._write(
            f"shift = tl.where(log_sums_tile == {_HIDDEN}, 0.0, log_sums_tile)",
            f"weights = tl.exp2((scores - shift{axis}) * {_LOG2_E})",
            f"outer = weights * ({self._product(f'{pair[0]}_tile', f'tl.trans({pair[1]}_tile)')} - offsets_tile{axis})",
            f"gradients = {self._whole(self._call(GRADIENT, 'plain', 'outer'))}",
        )
        if is_partial:
            self._write("gradients = tl.where(visible, gradients, 0.0)")

    def query_gradient(self) -> TritonSource:
        """It also adds up the gradients of the captured tensors."""
        self._begin("query", "{head_count}")
        self._load(["q", "upstream", "log_sums", "offsets"], "query", is_held=True)
        self._write(f"result = {self._zeros('q')}")
        for is_partial in self._steps("query"):
            self._load(["k", "v"], "key", is_held=False, is_ragged=is_partial)
            self._score("q_tile", "k_tile", is_partial)
            self._differentiate("query", is_partial)
            self._write(f"result = {self._product('gradients', 'k_tile', 'result')}")
            for number, function in enumerate(range(FIRST_TERM, len(self._problem.functions), 2)):
                self._add_terms(f"sum{number}", function, is_partial)
        self._store("q_gradient", "query", f"result * {float(self._problem.template.scale)!r}")
        return self._finish("query_gradient")

    def _add_terms(self, name: str, function: int, is_partial: bool) -> None:
        """Terms with one address are added up first, since atomic additions to it would take turns."""
        self._write(f"terms = {self._whole(self._call(function, 'plain', 'outer'))}")
        if is_partial:
            self._write("terms = tl.where(visible, terms, 0.0)")
        shape = [self._tiling.held, self._tiling.step]
        for axis, dim in enumerate(_OTHER):
            if not depends_on(self._problem.functions[function + 1], dim):
                self._write(f"terms = tl.reduce(terms, {axis}, add, keep_dims=True)")
                shape[axis] = 1
        address = f"tl.broadcast_to({name} + {self._call(function + 1)}, {tuple(shape)})"
        self._write(f'tl.atomic_add({address}, terms, terms != 0.0, sem="relaxed")')

    def key_gradients(self) -> TritonSource:
        """Here the keys run down the rows, and a program takes all the heads that share its keys."""
        self._begin("key", "({head_count} // {group})")
        self._write("key_head = own_head", f"of_key, of_value = {self._zeros('k')}, {self._zeros('v')}")
        self._load(["k", "v"], "key", is_held=True)
        with self._loop("for member in range(0, {group}):"):
            self._write("head = key_head * {group} + member")
            for is_partial in self._steps("key"):
                self._load(["q", "upstream", "log_sums", "offsets"], "query", is_held=False, is_ragged=is_partial)
                self._score("k_tile", "q_tile", is_partial)
                self._differentiate("key", is_partial)
                self._write(
                    f"of_value = {self._product('weights', 'upstream_tile', 'of_value')}",
                    f"of_key = {self._product('gradients', 'q_tile', 'of_key')}",
                )
        self._store("k_gradient", "key", f"of_key * {float(self._problem.template.scale)!r}")
        self._store("v_gradient", "key", "of_value")
        return self._finish("key_gradients")
