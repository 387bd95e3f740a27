"""Turns fused groups into steps. Kernels come out in a canonical form, so that equal layers share one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from framejit.compiler import ops
from framejit.compiler.fusion import Body, Group
from framejit.compiler.index import (
    Apply,
    Atom,
    Index,
    Var,
    at_most,
    fixed_part,
    floor_of,
    hint,
    substitute,
    symbol,
    terms,
    var,
    varies,
)
from framejit.compiler.ir import Argument, Kernel, Store, roots
from framejit.compiler.layout import dense_strides, unravel
from framejit.compiler.loops import Dim
from framejit.compiler.ops import Scalar, ScalarArgument, in_order
from framejit.compiler.program import TemplateNode
from framejit.compiler.schedule import Buffer, Call, Launch, Pointer, Step, View
from framejit.support.nested import map_leaves
from framejit.support.records import lines_in_label

_OPERATORS_IN_NAME = 6
_TYPICAL_LENGTH = 1 << 16


class KernelBuilder:
    def __init__(
        self, home: Callable[[Buffer], Buffer], needed: set[Buffer], outer: KernelBuilder | None = None
    ) -> None:
        """The builder of a region shares its kernels with the `outer` one."""
        self.home = home
        self._needed = needed  # stores to other buffers only pass values on within their kernel
        self._kernels: dict[Kernel, Kernel] = outer._kernels if outer else {}
        self.operators: dict[Kernel, tuple[str, ...]] = outer.operators if outer else {}  # of each distinct kernel

    def step(self, group: Group) -> Step:
        anchor = group.anchor
        if isinstance(anchor, Call):
            return replace(anchor, args=self.rehomed(anchor.args), kwargs=self.rehomed(anchor.kwargs))
        if isinstance(anchor, TemplateNode):
            return self._template(anchor, group.body)
        assert group.body
        return self.launch(group.body)

    def share_lengths(self, steps: Iterable[Step]) -> None:
        """Let flat kernels that differ only in length, such as an optimiser's, be one that takes the length."""
        families: defaultdict[Kernel, list[Kernel]] = defaultdict(list)
        launches = [step for step in steps if isinstance(step, Launch)]
        for kernel in dict.fromkeys(launch.kernel for launch in launches):
            if len(kernel.parallel) == 1 and not kernel.reduced and not kernel.sizes:
                families[_with_any_length(kernel)].append(kernel)
        general = {kernel: shared for shared, kernels in families.items() if len(kernels) > 1 for kernel in kernels}
        for kernel, shared in general.items():
            self.operators.setdefault(shared, self.operators.pop(kernel))
        for launch in launches:
            if launch.kernel in general:
                launch.kernel, launch.sizes = general[launch.kernel], (launch.kernel.parallel[0].size,)

    def rehomed(self, tree: Any) -> Any:
        return map_leaves(lambda x: x._replace(buffer=self.home(x.buffer)) if isinstance(x, View) else x, tree)

    def launch(self, body: Body) -> Launch:
        split = len(body.cuts)
        inner: Index = 1
        while body.width is not None and inner != body.width:
            split -= 1
            inner = inner * body.cuts[split]
        parallel = tuple(var(f"p{dim}", size) for dim, size in enumerate(body.cuts[:split]))
        reduced = tuple(var(f"r{dim}", size) for dim, size in enumerate(body.cuts[split:]))
        return self._fused(body, parallel, reduced, parallel + reduced)

    def _template(self, node: TemplateNode, body: Body | None) -> Step:
        launch = node.launch
        functions = tuple(
            self._canonical(launch.device, ("function",), variables, (), (), (), value)
            for variables, value in node.functions
        )
        epilogue = None
        if body:
            parallel = tuple(var(f"p{dim}", size) for dim, size in enumerate(launch.outputs[0].sizes))
            pairs = zip(parallel, _cuts_within([v.size for v in parallel], body.cuts), strict=True)
            counters = [counter for variable, cuts in pairs for counter in unravel(variable, cuts, dense_strides(cuts))]
            epilogue = self._fused(body, parallel, (), counters)
        inputs, outputs = self.rehomed((launch.inputs, launch.outputs))
        return replace(launch, inputs=inputs, outputs=outputs, functions=functions, epilogue=epilogue)

    def _fused(
        self, body: Body, parallel: tuple[Var, ...], reduced: tuple[Var, ...], counters: Sequence[Index]
    ) -> Launch:
        """Put the loops in one. `counters` holds the position along each of the body's cuts."""
        passed: dict[Buffer, Scalar] = {}

        def on_load(buffer: Buffer, address: Index, mask: Scalar) -> Scalar:
            return ops.where(mask, passed[buffer], 0) if buffer in passed else ops.load(buffer, address, mask)

        stores, checks = [], []
        for loop, dims in body.members:
            replacements = dict.fromkeys(loop.parallel + loop.reduced, 0) | _counted(dims, body.cuts, counters)
            rewriter = ops.Rewriter(replacements, on_load)
            rewriter.values(loop.values)
            if isinstance(loop.effect, Scalar):
                checks.append(rewriter.value(loop.effect))
                continue
            target, address, value, mode = loop.effect
            passed[target] = rewriter.value(value)
            if target in self._needed:
                stores.append(Store(target, rewriter.index(address), passed[target], mode))
        operators = tuple(dict.fromkeys(name for member in body.members for name in member.loop.operators or ["copy"]))
        return self._canonical(body.members[0].loop.device, operators, parallel, reduced, stores, checks)

    def _canonical(
        self,
        device: torch.device,
        operators: tuple[str, ...],
        parallel: Sequence[Var],
        reduced: Sequence[Var],
        stores: Sequence[Store],
        checks: Sequence[Scalar],
        result: Scalar | None = None,
    ) -> Launch:
        """Name buffers and numbers by position, and move constant offsets out into the pointers."""
        values = in_order(roots(stores, checks, result))
        accesses = [(value.detail, value.index) for value in values if value.op == "load"]
        offsets: dict[Buffer, Index] = {}
        for buffer, address in accesses + [(store.target, store.address) for store in stores]:
            offset = fixed_part(address)
            offset = offset if at_most(0, offset) and not buffer.dtype.is_complex else 0
            known = offsets.setdefault(self.home(buffer), offset)
            if at_most(offset, known):
                offsets[self.home(buffer)] = offset
        arguments = {buffer: Argument(position, buffer.dtype.to_real()) for position, buffer in enumerate(offsets)}

        indices = [variable.size for variable in (*parallel, *reduced)] + [store.address for store in stores]
        sizes = _size_symbols(indices + [value.index for value in values if value.index is not None])
        renamed: dict[Any, Any] = {old: symbol(f"n{n}", floor_of(old), hint(old)) for n, old in enumerate(sizes)}
        renamed |= {v: var(v.name, substitute(v.size, renamed)) for v in (*parallel, *reduced)}
        given = dict.fromkeys(value.detail for value in values if value.op == "scalar")
        scalars = {old: ScalarArgument(f"x{n}") for n, old in enumerate(given)}

        def element(buffer: Buffer, address: Index) -> tuple[Argument, Index]:
            return arguments[self.home(buffer)], address - substitute(offsets[self.home(buffer)], renamed)

        rewriter = ops.Rewriter(
            renamed,
            lambda buffer, address, mask: ops.load(*element(buffer, address), mask),
            lambda scalar: ops.scalar(scalars[scalar]),
        )
        rewriter.values(values)
        names = tuple(lines_in_label(label := " ".join(operators))[0].split())
        kernel = Kernel(
            tuple(arguments.values()),
            tuple(renamed[size] for size in sizes),
            tuple(scalars.values()),
            tuple(renamed[variable] for variable in parallel),
            tuple(renamed[variable] for variable in reduced),
            tuple(
                Store(*element(s.target, rewriter.index(s.address)), rewriter.value(s.value), s.mode) for s in stores
            ),
            tuple(map(rewriter.value, checks)),
            result and rewriter.value(result),
            "_".join(names[-_OPERATORS_IN_NAME:]),
        )
        kernel = self._kernels.setdefault(kernel, kernel)
        self.operators.setdefault(kernel, names)
        pointers = tuple(map(Pointer, offsets, offsets.values()))
        return Launch(kernel, device, pointers, tuple(sizes), tuple(scalars), label=label if "@" in label else "")


def _with_any_length(kernel: Kernel) -> Kernel:
    length = symbol("n0", 2, _TYPICAL_LENGTH)
    counter = var("p0", length)
    return kernel.rewritten({kernel.parallel[0]: counter}, sizes=(length,), parallel=(counter,))


def _size_symbols(indices: Iterable[Index]) -> list[Atom]:
    """A division of sizes counts as one, which the launcher works out. They can be nested deep."""
    found, pending = set(), list(indices)
    while pending:
        for atom in (atom for monomial, _ in terms(pending.pop()) for atom in monomial):
            if not varies(atom):
                found.add(atom)
            elif isinstance(atom, Apply):
                pending += atom.left, atom.right
            else:
                pending.append(atom.size)  # type: ignore[attr-defined]
    return sorted(found, key=lambda size: (len(str(size)), str(size)))


def _cuts_within(sizes: Sequence[Index], cuts: Sequence[Index]) -> list[tuple[Index, ...]]:
    """For each size, the run of cuts whose product it is."""
    remaining = iter(cuts)
    runs = []
    for size in sizes:
        run: list[Index] = []
        covered: Index = 1
        while covered != size:
            run.append(next(remaining))
            covered = covered * run[-1]
        runs.append(tuple(run))
    return runs


def _counted(dims: Sequence[Dim], cuts: Sequence[Index], counters: Sequence[Index]) -> dict[Var, Index]:
    """A loop's variables in terms of the kernel's."""
    remaining = iter(counters)
    found: dict[Var, Index] = {}
    for dim, run in zip(dims, _cuts_within([dim.size for dim in dims], cuts), strict=True):
        position: Index = 0
        for size in run:
            position = position * size + next(remaining)
        if dim.variable:
            found[dim.variable] = position
    return found
