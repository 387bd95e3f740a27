"""Runs the attention template: picks the kernels that suit a call's sizes and addresses, and launches them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from framejit.compiler.gpu import spelling
from framejit.compiler.gpu.attention import kernels
from framejit.compiler.gpu.attention.kernels import FlexProblem, FlexTiling, Writer
from framejit.compiler.gpu.attention.lowering import POSITION, FlexTemplate
from framejit.compiler.gpu.contract import MULTIPLE, Gpu, Parameter, TritonSource, too_large
from framejit.compiler.gpu.space import measurer
from framejit.compiler.gpu.tiling import NARROW_REACH, divide, power_of_two
from framejit.compiler.index import Index, product
from framejit.compiler.ir import Kernel
from framejit.compiler.ops import ScalarArgument
from framejit.compiler.schedule import Pointer, TemplateLaunch

_TENSORS = {
    "attention": ("q", "k", "v", "output", "log_sums"),
    "attention_backward": ("q", "k", "v", "upstream", "log_sums", "offsets", "q_gradient", "k_gradient", "v_gradient"),
}
_SCRATCH = ("kinds", "query_lists", "key_lists")
_BLOCK = 128
_SMALLEST_TILE = 16  # of a product
_REMEMBERED_SIZES = 256
_SMALL_KERNEL = FlexTiling(0, 0, 4, 1)


class FlexSignature(NamedTuple):
    """What launches have in common if they share their kernels, as the layers of a model do."""

    template: FlexTemplate
    dtype: torch.dtype
    functions: tuple[Kernel, ...]
    parameters: tuple[Parameter, ...]  # the pointers, then the sizes, then the scalars
    constants: tuple[tuple[str, int], ...]


def describe(step: TemplateLaunch) -> tuple[FlexSignature, list[Pointer], list[Index], list[ScalarArgument]]:
    """The signature, and the arguments for its parameters."""
    assert isinstance(step.template, FlexTemplate)
    views, names = (*step.inputs, *step.outputs), _TENSORS[step.template.name]
    query, key = (view.sizes for view in views[:2])
    counts = zip(POSITION, (*query[:3], key[2]), strict=True)
    numbers = {"group": query[1] // key[1], **{f"{dim}_count": count for dim, count in counts}}
    given: dict[Parameter, Any] = {}
    for position, view in enumerate(views):
        if position < len(names):
            name = names[position]
            numbers |= {f"{name}_{dim}": stride for dim, stride in enumerate(view.strides[:3])}
            numbers |= {f"{name}_width": width for width in view.sizes[3:]}
        else:
            name = f"sum{position - len(names)}"
            numbers[f"{name}_count"] = product(view.sizes)
        given[Parameter(name, spelling.pointer_type(view.buffer.dtype))] = Pointer(view.buffer, view.offset)
    constants = {name: number for name, number in numbers.items() if isinstance(number, int)}
    given |= {Parameter(name, "i64"): number for name, number in numbers.items() if name not in constants}
    for number, function in enumerate(step.functions):
        arguments = (*function.pointers, *function.sizes, *function.scalars)
        given |= zip(kernels.function_parameters(number, function.kernel), arguments, strict=True)
    kinds = [[parameter for parameter in given if parameter.type[0] == letter] for letter in "*if"]
    pointers, sizes, scalars = ([given[parameter] for parameter in kind] for kind in kinds)
    functions = tuple(function.kernel for function in step.functions)
    parameters = tuple(parameter for kind in kinds for parameter in kind)
    signature = FlexSignature(step.template, views[0].buffer.dtype, functions, parameters, tuple(constants.items()))
    return signature, pointers, sizes, scalars


def best_tiling(kernel: str, dtype: torch.dtype, width: int) -> FlexTiling:
    if dtype == torch.float32:
        return FlexTiling(64 if width <= 64 else 32, 32, 4, 2)
    if width > 128:
        return FlexTiling(32 if kernel == "key_gradients" else 64, 32, 4, 2)  # that kernel has two accumulators
    return FlexTiling(128, 64, 8, 3) if width > 64 else FlexTiling(128 if kernel == "forward" else 64, 64, 4, 3)


def _smaller(tiling: FlexTiling) -> Iterator[FlexTiling]:
    """The tiling, and then ones that take less and less shared memory."""
    yield tiling
    while tiling.stages > 1 or max(tiling.held, tiling.step) > _SMALLEST_TILE:
        if tiling.stages > 2 or max(tiling.held, tiling.step) <= 2 * _SMALLEST_TILE < tiling.stages * 32:
            tiling = tiling._replace(stages=tiling.stages - 1)
        elif tiling.step >= tiling.held:
            tiling = tiling._replace(step=tiling.step // 2)
        else:
            tiling = tiling._replace(held=tiling.held // 2, warps=4)
        yield tiling


@functools.lru_cache(_REMEMBERED_SIZES)
def _source(problem: FlexProblem, tiling: FlexTiling, kernel: str, *details: str) -> TritonSource:
    return getattr(Writer(problem, tiling), kernel)(*details)  # type: ignore[no-any-return]


Choices = Iterator[
    tuple[TritonSource, int]
]  # a kernel and its number of programs, then stand-ins should it not fit the GPU


class AttentionLauncher:
    """Call it with the addresses, sizes and scalars of its signature."""

    def __init__(self, signature: FlexSignature, gpu: Gpu) -> None:
        self._signature, self._gpu = signature, gpu
        letters = [parameter.type[0] for parameter in signature.parameters]
        self._addresses = slice(letters.count("*"))
        self._sizes = slice(letters.count("*"), len(letters) - letters.count("f"))
        self._measures = [measurer(function) for function in signature.functions]
        self._prepared = functools.lru_cache(_REMEMBERED_SIZES)(self._prepare)

    def sources(self, aligned: Sequence[bool], sizes: Sequence[int]) -> list[TritonSource]:
        return [next(choices)[0] for choices in self._plan(aligned, sizes)[0]]

    def _problem(self, aligned: Sequence[bool], numbers: dict[str, int]) -> FlexProblem:
        template, dtype, functions, parameters, constants = self._signature
        multiples = (*aligned, *(numbers.get(p.name, 1) % MULTIPLE == 0 for p in parameters[len(aligned) :]))
        marked = (parameter._replace(is_multiple=flag) for parameter, flag in zip(parameters, multiples, strict=True))
        parameters = (*marked, *(Parameter(name, "*i32", True) for name in _SCRATCH))
        reach = max(
            measure(*(numbers[f"f{number}_{size.name}"] for size in function.sizes))
            for number, (function, measure) in enumerate(zip(functions, self._measures, strict=True))
        )
        fixed = dict(constants) | {name: numbers[name] for name in numbers if name.endswith(("_width", "group"))}
        counts = numbers["query_count"], numbers["key_count"]
        rows, columns = (min(max(power_of_two(length), _SMALLEST_TILE), _BLOCK) for length in counts)
        is_wide = reach >= NARROW_REACH
        return FlexProblem(template, dtype, functions, is_wide, parameters, tuple(fixed.items()), (rows, columns))

    def _plan(self, aligned: Sequence[bool], sizes: Sequence[int]) -> tuple[list[Choices], list[int]]:
        """The launches, and how many numbers each part of the scratch memory holds."""
        signature = self._signature
        numbers = dict(signature.constants)
        numbers |= zip((parameter.name for parameter in signature.parameters[self._sizes]), sizes, strict=True)
        problem, count = self._problem(aligned, numbers), {dim: numbers[f"{dim}_count"] for dim in POSITION}
        block = dict(zip(("query", "key"), problem.blocks, strict=True))
        rows, columns = (divide(count[dim], size) for dim, size in block.items())
        mask = signature.functions[kernels.MASK]
        masks = math.prod(count[dim] for dim in ("batch", "head") if kernels.depends_on(mask, dim))

        def small(programs: int, *kernel: str) -> Choices:
            yield _source(problem, _SMALL_KERNEL, *kernel), programs

        def tiled(kernel: str, held: str, other: str, heads: int) -> Choices:
            best = best_tiling(kernel, signature.dtype, max(numbers["q_width"], numbers["v_width"]))
            best = best._replace(held=min(best.held, block[held]), step=min(best.step, block[other]))
            for tiling in _smaller(best if best.held == _BLOCK else best._replace(warps=4)):
                yield _source(problem, tiling, kernel), count["batch"] * heads * divide(count[held], tiling.held)

        launches = [small(masks * rows * columns, "classify"), small(masks * rows, "list_blocks", "query")]
        scratch = [masks * rows * columns, masks * rows * 2 * (1 + columns), masks * columns * 2 * (1 + rows)]
        if signature.template.name == "attention":
            return [*launches, tiled("forward", "query", "key", count["head"])], scratch
        for name in (parameter.name for parameter in signature.parameters[self._addresses]):
            if name.startswith("sum"):
                launches.append(small(divide(numbers[f"{name}_count"], kernels.FILLED_BY_A_PROGRAM), "clear", name))
        launches += [
            tiled("query_gradient", "query", "key", count["head"]),
            small(masks * columns, "list_blocks", "key"),
            tiled("key_gradients", "key", "query", count["head"] // numbers["group"]),
        ]
        return launches, scratch

    def _prepare(
        self, aligned: tuple[bool, ...], sizes: tuple[int, ...]
    ) -> tuple[list[tuple[Callable[..., None], int]], list[int]]:
        """The launches, and where each part of the scratch memory starts and the last one ends."""
        plan, scratch = self._plan(aligned, sizes)
        starts = [0]
        for count in scratch:
            starts.append(starts[-1] + divide(4 * count, MULTIPLE) * MULTIPLE)
        return [self._first_that_fits(choices) for choices in plan], starts

    def _first_that_fits(self, choices: Choices) -> tuple[Callable[..., None], int]:
        loaded = ((self._gpu.load([source])[0], programs) for source, programs in choices)
        return next((launch for launch in loaded if launch[0] is not too_large), (too_large, 0))

    def __call__(self, *arguments: Any) -> tuple[()]:
        aligned = tuple([not address % MULTIPLE for address in arguments[self._addresses]])
        launches, (*starts, end) = self._prepared(aligned, arguments[self._sizes])
        scratch = torch.empty(end, dtype=torch.uint8, device=self._gpu.device)
        addresses = [scratch.data_ptr() + start for start in starts]
        for function, programs in launches:
            function(programs, *arguments, *addresses)
        return ()
