"""Each kind of loop nest, on ragged sizes, for each instruction set."""

import dataclasses
import math
import re

import pytest
import torch
from torch.testing import assert_close

from framejit.compiler import ir, ops
from framejit.compiler.cpu.analysis import unroll_short_dim
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.kernels import write_kernel
from framejit.compiler.cpu.target import INSTRUCTION_SETS, current_target
from framejit.compiler.ops import apply
from framejit.support.dtypes import DTYPES
from tests.helpers.bare_kernel import compile_assembly
from tests.helpers.hand_kernels import build, prepare, run, threads


@pytest.fixture(params=["native", "native symbolic", "avx512", "neon symbolic", "baseline"])
def symbolic(request, monkeypatch):
    """Sets the instruction set and three threads, and says whether sizes are symbolic."""
    isa = request.param.split()[0]
    if isa != "native":
        monkeypatch.setenv("FRAMEJIT_CPU_ISA", isa)
    with threads(3):
        yield request.param.endswith("symbolic")


class Fenced:
    """An output in the middle of a larger tensor, to notice stores past its ends."""

    def __init__(self, *sizes, dtype=torch.float32):
        self.all = torch.full((math.prod(sizes) + 256,), 7, dtype=dtype)
        self.tensor = self.all[128:-128].view(sizes)

    def check(self, expected, **tolerances):
        assert_close(self.tensor, expected, equal_nan=True, **tolerances)
        assert (self.all[:128] == self.all[-1]).all() and (self.all[-128:] == self.all[0]).all()


def softmax(x, out, i, j):
    power = apply("exp", apply("sub", x[i, j], ops.reduce("maximum", x[i, j])))
    return [out.store((i, j), apply("div", power, ops.reduce("add", power)))]


def row_sum(x, out, i, j):
    return [out.store(i, ops.reduce("add", x[i, j]))]


@pytest.mark.parametrize("sizes", [(1, 1), (5, 3), (3, 21), (2, 40_003), (700, 50)])
def test_pointwise_with_broadcasts(sizes, symbolic):
    def body(x, row, column, out, i, j):
        return [out.store((i, j), apply("add", apply("mul", x[i, j], row[j]), apply("sqrt", column[i])))]

    x, row, column, out = torch.randn(sizes), torch.randn(sizes[1]), torch.rand(sizes[0]), Fenced(*sizes)
    run(body, [x, row, column, out.tensor], sizes, symbolic=symbolic)
    out.check(x * row + column.sqrt()[:, None])


@pytest.mark.parametrize(("sizes", "dtype"), [((2, 64, 128), torch.float32), ((3, 139, 101), torch.int16)])
def test_transposed_operand(sizes, dtype, symbolic):
    def body(x, y, out, b, i, j):
        return [out.store((b, i, j), apply("add", x[b, j, i], y[b, i, j]))]

    x, y = (torch.randn(sizes).mT.contiguous() * 99).to(dtype), (torch.randn(sizes) * 99).to(dtype)
    out = Fenced(*sizes, dtype=dtype)
    run(body, [x, y, out.tensor], sizes, symbolic=symbolic)
    out.check(x.mT + y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
@pytest.mark.parametrize("length", [32, 37])
def test_reversed_strided_periodic_and_padded_loads(length, dtype, symbolic):
    def body(x, out, i, j):
        padded = x.masked((i, j - 3), ops.nonnegative(j - 3))
        loads = [x[i, j.size - 1 - j], x[i, 2 * j], x[i, 3 * j], x[i, j % 16], x[i, j // 3], x[i, (j - 9) % 7], padded]
        return [out.store((kind, i, j), load) for kind, load in enumerate(loads)]

    x, out, j = (torch.randn(2, 3 * length) * 30).to(dtype), Fenced(7, 2, length, dtype=dtype), torch.arange(length)
    run(body, [x, out.tensor], (2, length), symbolic=symbolic)
    picks = [length - 1 - j, 2 * j, 3 * j, j % 16, j // 3, (j - 9) % 7]
    out.check(torch.stack([*(x[:, pick] for pick in picks), x[:, j - 3] * (j >= 3)]))


def test_loads_through_divisions_with_long_periods(symbolic):
    def body(x, out, j):
        period = x.strides[0]
        indices = [(j + 41) % period, j // period, j // 90 % 3 * 5 + j % 90, (j - 7) % period // 70]
        return [out.store((kind, j), x[0, index]) for kind, index in enumerate(indices)]

    x, out, j = torch.randn(2, 101), Fenced(4, 555), torch.arange(555)
    run(body, [x, out.tensor], (555,), symbolic=symbolic)
    out.check(x[0, torch.stack([(j + 41) % 101, j // 101, j // 90 % 3 * 5 + j % 90, (j - 7) % 101 // 70])])


def test_a_reduction_that_is_the_same_in_all_lanes_can_be_an_index(symbolic):
    def body(table, picks, out, j, i):
        return [out.store(j, ops.reduce("add", table[ops.indirect(ops.reduce("maximum", picks[i]), 9) - i, j]))]

    table, picks, out = torch.randn(9, 50), torch.tensor([2, 7, 3]), Fenced(50)
    run(body, [table, picks, out.tensor], (50,), (3,), symbolic)
    out.check(table[5:8].sum(0))


@pytest.mark.parametrize(("channels", "dtype"), [(2, torch.bfloat16), (3, torch.float32), (4, torch.uint8)])
@pytest.mark.parametrize("isa", ["", "avx512"])
def test_a_short_last_dim_is_interleaved(channels, dtype, isa, monkeypatch):
    def body(x, keep, other, out, i, c):
        return [out.store((i, c), ops.where(keep[c], x[i, c], other[i]))]

    monkeypatch.setenv("FRAMEJIT_CPU_ISA", isa)
    x, other = (torch.rand(75, channels) * 99).to(dtype), (torch.rand(75) * 99).to(dtype)
    keep, out = torch.arange(channels) != 1, Fenced(75, channels, dtype=dtype)
    kernel, _ = build(body, [x, keep, other, out.tensor], x.shape)
    assert len(unroll_short_dim(kernel).stores) == channels
    run(body, [x, keep, other, out.tensor], x.shape)
    out.check(torch.where(keep, x, other[:, None]))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("sizes", [(50, 3), (9, 45), (40, 1100), (1, 70_001)])
def test_softmax(sizes, transposed, symbolic):
    x, out = torch.randn(sizes), torch.empty(sizes)
    x[-1, 0], x[0, 1] = -math.inf, math.nan if sizes[0] > 1 else 0
    if transposed:
        x, out = x.T.contiguous().T, out.T.contiguous().T
    run(softmax, [x, out], sizes[:1], sizes[1:], symbolic)
    assert_close(out, x.softmax(1), equal_nan=True, atol=0, rtol=2e-6)


@pytest.mark.parametrize("strides", [(3_000_001, 1), (1, 8)])
def test_long_sums_stay_accurate(strides, symbolic):
    rows, length = (1, 3_000_001) if strides[1] == 1 else (8, 500_001)
    x, out = torch.full((rows * length,), 0.1).as_strided((rows, length), strides), Fenced(rows)
    run(row_sum, [x, out.tensor], (rows,), (length,), symbolic)
    out.check(x.double().sum(1).float(), atol=0, rtol=5e-7)


@pytest.mark.parametrize("sizes", [(6, 5, 49), (6, 3, 3), (70, 2, 300)])
def test_reduction_over_two_dims(sizes, symbolic):
    def body(x, total, positive, least, c, n, p):
        value = x[n, c, p]
        return [
            total.store(c, ops.reduce("add", apply("mul", value, value))),
            positive.store(c, ops.reduce("or", apply("lt", 3, value))),
            least.store(c, ops.reduce("minimum", ops.cast(apply("mul", value, 9), torch.int64))),
        ]

    x = torch.randn(sizes)
    outs = [torch.empty(sizes[1], dtype=dtype) for dtype in (torch.float32, torch.bool, torch.int64)]
    run(body, [x, *outs], sizes[1:2], sizes[::2], symbolic)
    assert_close(outs, [x.square().sum((0, 2)), (x > 3).any((0, 2)), (x * 9).long().amin((0, 2))])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("sizes", [(20, 5), (70, 531)])
def test_scan(sizes, transposed, symbolic):
    def body(x, sums, peaks, i, j):
        return [sums.store((i, j), ops.scan("add", x[i, j])), peaks.store((i, j), ops.scan("maximum", x[i, j]))]

    tensors = [torch.randn(sizes[::-1]).T if transposed else torch.randn(sizes) for _ in range(3)]
    run(body, tensors, sizes[:1], sizes[1:], symbolic)
    assert_close(tensors[1:], [tensors[0].cumsum(1), tensors[0].cummax(1).values])


@pytest.mark.parametrize("width", [1, 130])
def test_scatters_take_effect_in_order(width, symbolic):
    def body(x, where, sums, lasts, column, i):
        row = ops.indirect(where[i], 5)
        return [
            sums.store((row, column), x[i, column], ir.Mode.SCATTER_ADD),
            lasts.store((row, column), x[i, column], ir.Mode.SCATTER),
        ]

    x, where, (sums, lasts) = torch.randn(301, width), torch.randint(5, (301,)), torch.zeros(2, 5, width)
    run(body, [x, where, sums, lasts], (width,), (301,), symbolic)
    assert torch.equal(sums, torch.zeros(5, width).index_add(0, where, x))
    assert torch.equal(lasts, torch.stack([x[where == row][-1] for row in range(5)]))


def test_gather_checks_its_indices(symbolic):
    def body(table, where, out, i):
        return [out.store(i, table[ops.indirect(where[i], 9)]), apply("lt", where[i], 9)]

    table, where, out = torch.randn(9), torch.randint(9, (40_003,)), Fenced(40_003)
    gather = prepare(body, [table, where, out.tensor], (40_003,), symbolic=symbolic)
    gather()
    out.check(table[where])
    where[-1] = 1 << 40
    with pytest.raises(RuntimeError, match="out of range"):
        gather()


@pytest.mark.parametrize("sizes", [(1, 20), (9, 1), (333, 101)])
def test_row_and_column_sums_in_one_kernel(sizes, symbolic):
    def body(x, centred, columns, i, j):
        value = apply("sub", x[i, j], ops.reduce("add", x[i, j]))
        return [centred.store((i, j), value), columns.store(j, value, ir.Mode.COLUMN_SUM)]

    x, centred, columns = torch.randint(9, sizes).float(), Fenced(*sizes), Fenced(sizes[1])
    run(body, [x, centred.tensor, columns.tensor], sizes[:1], sizes[1:], symbolic)
    centred.check(x - x.sum(1, keepdim=True))
    columns.check(centred.tensor.sum(0))


@pytest.mark.parametrize("sizes", [(0, 4), (4, 0)])
def test_empty_dims(sizes, symbolic):
    out = Fenced(sizes[0])
    run(row_sum, [torch.empty(sizes), out.tensor], sizes[:1], sizes[1:], symbolic)
    out.check(torch.zeros(sizes[0]))


@pytest.mark.parametrize("source", sorted(DTYPES, key=str), ids=str)
def test_casts_round_and_wrap_as_eager_does(source):
    def body(x, *rest):
        *outs, i = rest
        return [out.store(i, ops.cast(x[i], out.argument.dtype)) for out in outs]

    x = torch.tensor([0, -0.0, 0.5, -1.5, 2.5, 100.7, -127, 257, 1001.3, 32767, 2049, 1e-40]).to(source)
    outs = [torch.empty(len(x), dtype=dtype) for dtype in DTYPES]
    run(body, [x, *outs], x.shape)
    assert_close(outs, [x.to(dtype) for dtype in DTYPES], atol=0, rtol=0)


def test_results_are_the_same_from_run_to_run():
    x, out = torch.randn(1, 500_000), torch.empty(1)
    total = prepare(row_sum, [x, out], (1,), (500_000,))
    with threads(4):
        assert len({(total(), out.item()) for _ in range(20)}) == 1


@pytest.mark.parametrize(("isa", "instruction"), [("avx512", r"vfmadd\w+ps\s.*%zmm"), ("neon", r"fmla\s+v\d+\.4s")])
@pytest.mark.parametrize("symbolic_sizes", [False, True])
def test_code_for_other_processors_is_vectorised(isa, instruction, symbolic_sizes, monkeypatch):
    monkeypatch.setenv("FRAMEJIT_CPU_ISA", isa)
    machine = INSTRUCTION_SETS[isa].machine
    k = KernelFunction(dataclasses.replace(current_target(), machine=machine))
    write_kernel(build(softmax, [torch.empty(9, 300)] * 2, (9,), (300,), symbolic_sizes)[0], k)
    assert re.search(instruction, compile_assembly(k.module(), machine))


def test_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("FRAMEJIT_CPU_ISA", "mmx")
    with pytest.raises(ValueError, match="avx512, avx2, neon"):
        current_target()
