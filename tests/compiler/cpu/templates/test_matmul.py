import math
import random
import re

import pytest
import torch
import torch.nn.functional as F

import framejit
from framejit.compiler.cpu.builder import F32
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.matmul.multiply import multiply_block
from framejit.compiler.cpu.target import INSTRUCTION_SETS, Target
from framejit.compiler.cpu.templates.blocks import Matrix, Panels
from tests.helpers.bare_kernel import compile_assembly
from tests.helpers.templates import assert_matches, check, check_gradients, laid_out


@pytest.mark.parametrize("layouts", ["rr", "rc", "cr", "cc", "ss"])
def test_ragged_sizes_in_one_graph(layouts, isa):
    """The sizes are symbolic, so the strategy is picked at run time."""
    choose = random.Random(layouts).choice
    sizes = [(2, 3, 9, 49, 130, 290), (2, 4, 17, 33, 200, 700), (3, 16, 70, 257, 1100)]
    calls = [(11, 13, 19)] + [tuple(map(choose, sizes)) for _ in range(12)]
    pairs = [(laid_out(layouts[0], m, k), laid_out(layouts[1], k, n)) for m, n, k in calls]
    stats = check(lambda a, b: a @ b, *pairs, dynamic=True)
    assert stats.graphs < len(calls) // 2


@pytest.mark.parametrize("layout", "rc")
@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 2500, 67), (300, 1, 67), (1, 1, 5000), (30, 130, 9000)])
def test_extreme_shapes(rows, columns, depth, layout):
    check(lambda a, b: a @ b, (laid_out(layout, rows, depth), laid_out(layout, depth, columns)))


@pytest.mark.parametrize(("rows", "columns"), [(1, 3), (13, 1), (17, 23), (50, 7), (64, 61)])
def test_deep_products_with_small_results(rows, columns, isa):
    def products(a, b, wide):
        return (a.T @ b).relu(), wide @ b, b.T.double() @ wide.T.double()

    check(products, *((torch.randn(n, rows), torch.randn(n, columns), torch.randn(rows, n)) for n in (1100, 2307)))


@pytest.mark.parametrize("layouts", ["rr", "rc", "cr"])
def test_shallow_products_and_short_rows(layouts):
    def products(a, b, tall, vector):
        return a @ b, a[:3] @ b, tall @ vector, vector @ tall.T

    pair = laid_out(layouts[0], 70, 7), laid_out(layouts[1], 7, 19)
    check(products, (*pair, laid_out(layouts[0], 2000, 13), torch.randn(13)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_dtypes(dtype, monkeypatch):
    monkeypatch.setenv("FRAMEJIT_CPU_ISA", "baseline")  # no processor's own half precision, which ATen would get

    def layers(x, weight, bias):
        return F.linear(x, weight, bias), x @ weight.T.contiguous(), F.linear(x[:1], weight), x[:2, :37] @ weight

    check(layers, tuple(torch.randn(sizes).to(dtype) for sizes in [(21, 75), (37, 75), (37,)]))


def test_batches_vectors_and_broadcasts():
    def products(a, b, v):
        return a @ b, a[:1] @ b, a[0] @ v, v @ v, a[..., :1] @ b[:, :1], a[:, :3, :3] @ b[:, :3, :3]

    check(products, (torch.randn(5, 7, 33), torch.randn(5, 33, 20), torch.randn(33)))


def test_bias_activation_and_residual_are_one_kernel():
    def layer(x, weight, bias, residual):
        return F.gelu(F.linear(x, weight, bias)) + residual

    arguments = torch.randn(2, 9, 40), torch.randn(52, 40), torch.randn(52), torch.randn(2, 9, 52)
    assert check(layer, arguments).kernels == 1


def test_zero_beta_ignores_the_addend():
    arguments = torch.full((9, 12), math.nan), torch.randn(9, 20), torch.randn(20, 12)
    check(lambda c, a, b: (torch.addmm(c, a, b, beta=0, alpha=0.5), torch.addmm(b[0], a, b, beta=-2)), arguments)


def test_nan_and_infinity_reach_only_their_rows_and_columns():
    a, b = torch.randn(13, 21), torch.randn(21, 19)
    a[12, 20], b[0, 18] = math.nan, math.inf
    check(lambda a, b: a @ b, (a, b))


def test_weights_are_live():
    layer, x = torch.nn.Linear(64, 64).requires_grad_(False), torch.randn(32, 64)
    jitted = framejit.jit(layer)
    jitted(x)
    layer.weight.data.zero_()
    assert torch.equal(jitted(x), layer.bias.expand(32, 64))


def test_results_do_not_depend_on_the_threads():
    jitted, a, b = framejit.jit(lambda a, b: a @ b.T), torch.randn(100, 300), torch.randn(500, 300)
    first, threads = jitted(a, b), torch.get_num_threads()
    try:
        for count in (1, 2, 5, 5):
            torch.set_num_threads(count)
            assert torch.equal(jitted(a, b), first)
    finally:
        torch.set_num_threads(threads)


def test_mixed_dtypes_raise_as_in_eager():
    with pytest.raises(RuntimeError, match="dtype"):
        framejit.jit(lambda a, b: a @ b)(torch.randn(9, 9), torch.randn(9, 9, dtype=torch.float64))


@pytest.mark.parametrize("layouts", ["ccc", "crc", "rrc"])
def test_weights_that_share_an_input_are_one_launch(layouts):
    def gated(x, gate, up, other):
        return F.silu(x @ gate) * (x @ up), x @ other

    weights = [torch.nn.Parameter(laid_out(layout, 200, 300), requires_grad=False) for layout in layouts]
    calls = [(torch.randn(rows, 200), *weights) for rows in (30, 2, 9, 140, 700)]
    check(gated, *calls, dynamic=None)
    jitted = framejit.jit(gated)
    jitted(*calls[0])
    with torch.profiler.profile() as profile:
        jitted(*calls[0])
    assert sum("matmul" in event.name for event in profile.events()) == 1


@pytest.mark.parametrize(("name", "instruction"), [("avx512", r"vfmadd\w+ps.*zmm"), ("neon", r"fmla\s+v\d+\.4s")])
def test_tiles_use_the_vectors_of_other_processors(name, instruction):
    shape = INSTRUCTION_SETS[name]
    target = Target(name, shape.vector_bytes, shape.registers, 1 << 20, shape.machine)
    function = KernelFunction(target)
    matrix = Matrix(F32, function.argument(0), 64)
    multiply_block(function, matrix, Panels.over(function, matrix), matrix, 8, 48, 64, 0)
    while function.routines():  # down to the widest tile
        routine = max(function.routines().values(), key=lambda routine: routine.name)
        function = KernelFunction(target, routine.name, routine.parameters)
        routine.write(function)
    assert len(re.findall(instruction, compile_assembly(function.module(), target.machine))) >= 8 * 3


def experts(x, weights, stops):
    rows = torch.arange(len(x))[:, None]
    return torch.where(rows < stops[-1], torch._grouped_mm(x, weights, stops).relu() + x[:, :1], 0)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_grouped_products(dtype, transposed, templates_only):
    weights = torch.randn(5, 264, 72).to(dtype)
    weights = weights.mT.contiguous().mT if transposed else weights
    framejit.reset()
    jitted = framejit.jit(experts, fullgraph=True)
    for rows, stops in [(9, [1, 1, 3, 9, 9]), (70, [0, 5, 45, 46, 60]), (600, [590, 590, 600, 600, 999])]:
        arguments = torch.randn(rows, 264).to(dtype), weights, torch.tensor(stops, dtype=torch.int32)
        assert_matches(jitted(*arguments), experts(*arguments))
    assert (framejit.stats(jitted).graphs, framejit.stats(jitted).fallbacks) == (2, 0)


@pytest.mark.parametrize("stops", [[30, 10, 20, 5, 40], [40, 3, 9, 1, 2], [-31, -99, -1, 7, 40]])
def test_grouped_products_take_offsets_as_slices(stops):
    def both(x, weights, upstream, offsets):
        return torch._grouped_mm(x, weights, offsets) + 1, torch._grouped_mm(x.T, upstream, offsets) + 1

    offsets = torch.tensor(stops, dtype=torch.int32)
    check(both, (torch.randn(40, 24), torch.randn(5, 24, 16), torch.randn(40, 16), offsets))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("dtype", "rows", "columns"), [(torch.float32, 5000, 4), (torch.bfloat16, 304, 152)])
def test_the_gradients_of_grouped_products(dtype, rows, columns, transposed, templates_only):
    offsets = torch.tensor([1, 1, 290, rows], dtype=torch.int32)
    weights = laid_out("c" if transposed else "r", 4, 72, columns, dtype=dtype)
    check_gradients(lambda x, w: torch._grouped_mm(x, w, offsets), [torch.randn(rows, 72).to(dtype), weights])


def test_grouped_products_refuse_what_eager_refuses():
    arguments = torch.randn(4, 6), torch.randn(2, 6, 8), torch.tensor([1, 4], dtype=torch.int32)
    with pytest.raises(RuntimeError, match="16 bytes"):
        framejit.jit(experts)(*arguments)
