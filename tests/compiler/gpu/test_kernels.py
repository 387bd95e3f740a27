"""Each kind of tiling, on ragged sizes: interpreted and compiled for sm_90, and on a GPU if there is one."""

import ast
import math
import os
import time

import pytest
import torch
from torch.testing import assert_close

from framejit.compiler import ir, ops
from framejit.compiler.gpu import tiling, toolchain
from framejit.compiler.gpu.contract import Parameter, TritonSource
from framejit.compiler.gpu.launcher import Launcher
from framejit.compiler.ops import apply
from framejit.support.dtypes import DTYPES
from tests.helpers.gpu import CompilingInterpreter, needs_cuda, real_gpu, run
from tests.helpers.hand_kernels import build


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=needs_cuda)])
def gpu(request):
    return CompilingInterpreter() if request.param == "interpreter" else real_gpu()


class Fenced:
    """An output in the middle of a larger tensor, to notice stores past its ends."""

    def __init__(self, *sizes, dtype=torch.float32):
        self.all = torch.full((math.prod(sizes) + 256,), 7, dtype=dtype)
        self.tensor = self.all[128:-128].view(sizes)

    def check(self, expected, **tolerances):
        assert_close(self.tensor, expected, equal_nan=True, **tolerances)
        assert (self.all[:128] == 7).all() and (self.all[-128:] == 7).all()


def softmax(x, out, i, j):
    power = apply("exp", x[i, j] - ops.reduce("maximum", x[i, j]))
    return [out.store((i, j), power / ops.reduce("add", power))]


def row_sum(x, out, i, j):
    return [out.store(i, ops.reduce("add", x[i, j]))]


def broadcasts(x, row, column, out, i, j):
    return [out.store((i, j), x[i, j] * row[j] + apply("sqrt", column[i]))]


@pytest.mark.parametrize(
    ("sizes", "symbolic"), [((1, 1), False), ((3, 21), True), ((2, 5003), False), ((64, 160), True)]
)
def test_pointwise_with_broadcasts(gpu, sizes, symbolic):
    x, row, column, out = torch.randn(sizes), torch.randn(sizes[1]), torch.rand(sizes[0]), Fenced(*sizes)
    run(gpu, broadcasts, [x, row, column, out.tensor], sizes, symbolic=symbolic)
    out.check(x * row + column.sqrt()[:, None], atol=0, rtol=0)


@pytest.mark.parametrize(("sizes", "dtype"), [((2, 64, 128), torch.float32), ((3, 39, 101), torch.int16)])
def test_transposed_operand(gpu, sizes, dtype):
    def body(x, y, out, b, i, j):
        return [out.store((b, i, j), x[b, j, i] + y[b, i, j])]

    x, y = (torch.randn(sizes).mT.contiguous() * 99).to(dtype), (torch.randn(sizes) * 99).to(dtype)
    out = Fenced(*sizes, dtype=dtype)
    run(gpu, body, [x, y, out.tensor], sizes, symbolic=dtype == torch.int16)
    out.check(x.mT + y)


@pytest.mark.parametrize(("length", "dtype", "symbolic"), [(32, torch.float32, False), (37, torch.int8, True)])
def test_reversed_strided_periodic_and_padded_loads(gpu, length, dtype, symbolic):
    def body(x, out, i, j):
        padded = [x.masked(at, ops.nonnegative(j - 3)) for at in ((i, j - 3), (0, 1))]
        picks = [j.size - 1 - j, 2 * j, j % 16, j // 3, (j - 9) % 7, (j - 9) // (i + 2) + 5]
        return [out.store((kind, i, j), load) for kind, load in enumerate([x[i, pick] for pick in picks] + padded)]

    x, out, j = (torch.randn(2, 3 * length) * 30).to(dtype), Fenced(8, 2, length, dtype=dtype), torch.arange(length)
    run(gpu, body, [x, out.tensor], (2, length), symbolic=symbolic)
    expected = [x[:, pick] for pick in (length - 1 - j, 2 * j, j % 16, j // 3, (j - 9) % 7)]
    expected.append(x.gather(1, (j - 9) // torch.tensor([[2], [3]]) + 5))
    out.check(torch.stack([*expected, x[:, j - 3] * (j >= 3), (x[0, 1] * (j >= 3)).expand(2, -1)]))


@pytest.mark.parametrize(
    ("sizes", "transposed", "symbolic"),
    [
        ((50, 3), False, False),
        ((9, 1100), False, True),
        ((5, 9001), False, False),
        ((2, 70_001), False, True),
        ((50, 3), True, True),
        ((70, 300), True, False),
        ((3, 9001), True, False),
    ],
)
def test_softmax_persistent_looped_and_split(gpu, sizes, transposed, symbolic):
    x, out = torch.randn(sizes), torch.empty(sizes)
    x[-1, 0], x[0, 1] = -math.inf, math.nan
    if transposed:
        x, out = x.T.contiguous().T, out.T.contiguous().T
    run(gpu, softmax, [x, out], sizes[:1], sizes[1:], symbolic)
    assert_close(out, x.double().softmax(1).float(), equal_nan=True, atol=0, rtol=2e-6)


@pytest.mark.parametrize(("rows", "length", "strides"), [(1, 1_000_001, (1, 1)), (8, 100_001, (1, 8))])
def test_long_sums_stay_accurate(gpu, rows, length, strides):
    x, out = torch.full((rows * length,), 0.1).as_strided((rows, length), strides), Fenced(rows)
    run(gpu, row_sum, [x, out.tensor], (rows,), (length,))
    out.check(x.double().sum(1).float(), atol=0, rtol=1e-6)


@pytest.mark.parametrize(("sizes", "symbolic"), [((6, 5, 49), True), ((70, 2, 1000), False)])
def test_reductions_over_two_dims(gpu, sizes, symbolic):
    def body(x, total, positive, least, c, n, p):
        value = x[n, c, p]
        return [
            total.store(c, ops.reduce("add", value * value)),
            positive.store(c, ops.reduce("or", value > 3)),
            least.store(c, ops.reduce("minimum", ops.cast(value * 9, torch.int64))),
        ]

    x = torch.randn(sizes)
    outs = [torch.empty(sizes[1], dtype=dtype) for dtype in (torch.float32, torch.bool, torch.int64)]
    run(gpu, body, [x, *outs], sizes[1:2], sizes[::2], symbolic)
    assert_close(outs, [x.square().sum((0, 2)), (x > 3).any((0, 2)), (x * 9).long().amin((0, 2))])


@pytest.mark.parametrize(("sizes", "transposed"), [((20, 5), False), ((2, 5000), False), ((20, 531), True)])
def test_scan(gpu, sizes, transposed):
    def body(x, sums, peaks, i, j):
        return [sums.store((i, j), ops.scan("add", x[i, j])), peaks.store((i, j), ops.scan("maximum", x[i, j]))]

    tensors = [torch.randn(sizes[::-1]).T if transposed else torch.randn(sizes) for _ in range(3)]
    run(gpu, body, tensors, sizes[:1], sizes[1:], symbolic=transposed)
    assert_close(tensors[1:], [tensors[0].cumsum(1), tensors[0].cummax(1).values], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("width", [1, 130])
def test_scatters(gpu, width):
    def body(x, where, order, sums, moved, column, i):
        return [
            sums.store((ops.indirect(where[i], 5), column), x[i, column], ir.Mode.SCATTER_ADD),
            moved.store((ops.indirect(order[i], 301), column), x[i, column], ir.Mode.SCATTER),
        ]

    x, where, order = torch.randint(9, (301, width)).float(), torch.randint(5, (301,)), torch.randperm(301)
    sums, moved = torch.zeros(5, width), Fenced(301, width)
    run(gpu, body, [x, where, order, sums, moved.tensor], (width,), (301,))
    assert torch.equal(sums, torch.zeros(5, width).index_add(0, where, x))
    moved.check(torch.empty_like(x).index_copy(0, order, x))


def gather(table, where, out, i):
    return [out.store(i, table[ops.indirect(where[i], 9)]), where[i] < 9]


def test_gather(gpu):
    table, where, out = torch.randn(9), torch.randint(9, (1003,)), Fenced(1003)
    run(gpu, gather, [table, where, out.tensor], (1003,))
    out.check(table[where])


def test_a_bad_index_trips_a_device_side_assertion_and_touches_no_other_memory():
    interpreter, table, where, out = CompilingInterpreter(), torch.randn(9), torch.tensor([2, 1 << 50]), Fenced(2)
    with pytest.raises(RuntimeError, match="device-side assert"):
        run(interpreter, gather, [table, where, out.tensor], (2,))
    out.check(table[[2, 0]])  # the index is cut to 32 bits, and then clamped
    assert "__assertfail" in toolchain.compile_stages(*interpreter.sources, 90)["ptx"]


@pytest.mark.parametrize(
    ("sizes", "symbolic"), [((1, 20), False), ((9, 1), False), ((733, 101), True), ((9, 8200), False)]
)
def test_row_and_column_sums_in_one_pass(gpu, sizes, symbolic):
    def body(x, centred, columns, i, j):
        value = x[i, j] - ops.reduce("add", x[i, j])
        return [centred.store((i, j), value), columns.store(j, value, ir.Mode.COLUMN_SUM)]

    x, centred, columns = torch.randint(9, sizes).float(), Fenced(*sizes), Fenced(sizes[1])
    run(gpu, body, [x, centred.tensor, columns.tensor], sizes[:1], sizes[1:], symbolic)
    centred.check(x - x.sum(1, keepdim=True))
    columns.check(centred.tensor.sum(0))


@pytest.mark.parametrize(("sizes", "symbolic"), [((300, 333), False), ((0, 4), True), ((4, 0), True)])
def test_sums_along_either_dim_even_if_empty(gpu, sizes, symbolic):
    def column_sum(x, out, i, j):
        return [out.store(j, x[i, j], ir.Mode.COLUMN_SUM)]

    x = torch.randint(9, sizes).float()
    for dim, body in enumerate((column_sum, row_sum)):
        out = Fenced(sizes[1 - dim])
        run(gpu, body, [x, out.tensor], sizes[:1], sizes[1:], symbolic)
        out.check(x.sum(dim))


@pytest.mark.parametrize("source", sorted(DTYPES, key=str), ids=str)
def test_casts_round_and_wrap_as_eager_does(gpu, source):
    def body(x, *rest):
        *outs, i = rest
        return [out.store(i, ops.cast(x[i], out.argument.dtype)) for out in outs]

    x = torch.tensor([0, -0.0, 0.5, -1.5, 2.5, 100.7, -127, 257, 259, 1001.3, 32000, 2049, 1e-40]).to(source)
    dtypes = sorted(DTYPES, key=str)
    outs = [torch.empty(len(x), dtype=dtype) for dtype in dtypes]
    run(gpu, body, [x, *outs], x.shape)
    assert_close(outs, [x.to(dtype) for dtype in dtypes], atol=0, rtol=0)


_EAGER_NAMES = {"quotient": lambda a, b: a.div(b, rounding_mode="trunc"), "remainder": torch.fmod}
_EAGER_NAMES |= {name: getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor", "not")}
_EAGER_NAMES |= {"shift_left": torch.bitwise_left_shift, "shift_right": torch.bitwise_right_shift}
_EAGER_NAMES |= {"fma": lambda a, b, c: a * b + c}


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.int64, torch.int8, torch.uint8, torch.bool], ids=str
)
def test_every_operation(gpu, dtype):
    names = sorted(name for name, (_, dtypes) in ops.OPERATIONS.items() if dtype in dtypes)

    def body(a, b, out, i):
        values = [apply(name, *(a[i], b[i], a[i])[: ops.OPERATIONS[name][0]]) for name in names]
        return [out.store((row, i), ops.cast(value, dtype)) for row, value in enumerate(values)]

    floats = [0, -0.0, 0.5, -2.5, 1e-40, 80, math.inf, -math.inf, math.nan]
    left, right = (floats, floats) if dtype.is_floating_point else ([0, 1, -7, 127, -128], [1, 2, 7])
    a, b = torch.cartesian_prod(torch.tensor(left).to(dtype), torch.tensor(right).to(dtype)).T.contiguous()
    out = torch.empty(len(names), len(a), dtype=dtype)
    run(gpu, body, [a, b, out], a.shape)
    for name, actual in zip(names, out, strict=True):
        expected = (_EAGER_NAMES.get(name) or getattr(torch, name))(*(a, b, a)[: ops.OPERATIONS[name][0]]).to(dtype)
        assert_close(actual, expected, equal_nan=True, atol=1e-44 * dtype.is_floating_point, rtol=2e-6, msg=name)
        if name not in ("maximum", "minimum"):  # of two zeros, eager's devices give different ones
            assert torch.equal(actual[expected == 0].signbit(), expected[expected == 0].signbit()), name


def test_constants_and_bit_views_keep_every_bit(gpu):
    numbers = [-0.0, math.inf, -math.inf, 0.1]

    def body(singles, halves, i):
        pairs = ((singles, torch.float32), (halves, torch.bfloat16))
        return [
            out.store((row, i), ops.bitcast(ops.constant(number, dtype), out.argument.dtype))
            for row, number in enumerate(numbers)
            for out, dtype in pairs
        ]

    singles, halves = torch.empty(4, 1, dtype=torch.int32), torch.empty(4, 1, dtype=torch.int16)
    run(gpu, body, [singles, halves], (1,))
    assert torch.equal(singles[:, 0], torch.tensor(numbers).view(torch.int32))
    assert torch.equal(halves[:, 0], torch.tensor(numbers).bfloat16().view(torch.int16))


@pytest.mark.parametrize("symbolic", [False, True])
def test_addresses_beyond_32_bits(gpu, symbolic):
    far = (1 << 31) + 64
    x = torch.empty(far + 40, dtype=torch.uint8).as_strided((2, 40), (far, 1))  # untouched pages take no memory
    x.copy_(torch.randint(5, (2, 40)))
    out = Fenced(2, dtype=torch.uint8)
    run(gpu, row_sum, [x, out.tensor], (2,), (40,), symbolic)
    out.check(x.sum(1, dtype=torch.uint8))


def test_split_reductions_with_wide_indices(gpu, monkeypatch):
    monkeypatch.setattr(tiling, "NARROW_REACH", 0)
    x, out = torch.randn(2, 70_001), torch.empty(2, 70_001)
    run(gpu, softmax, [x, out], (2,), (70_001,), symbolic=True)
    assert_close(out, x.softmax(1))


def test_misaligned_tensors_get_code_of_their_own(gpu):
    x, out = torch.randn(1025)[1:].view(4, 256), Fenced(4)
    run(gpu, row_sum, [x, out.tensor], (4,), (256,))
    out.check(x.sum(1))


def _sources_on_an_h100(body, shapes, parallel, reduced=(), symbolic=False):
    h100 = CompilingInterpreter()
    h100.processors = 132
    kernel, sizes = build(body, [torch.empty(shape, device="meta") for shape in shapes], parallel, reduced, symbolic)
    return Launcher(kernel, h100).sources([True] * len(shapes), sizes)


@pytest.mark.parametrize("symbolic", [False, True])
def test_contiguous_rows_move_sixteen_bytes_at_a_time(symbolic):
    (source,) = _sources_on_an_h100(softmax, [(4096, 768)] * 2, (4096,), (768,), symbolic)
    ptx = toolchain.compile_stages(source, 90)["ptx"]
    accesses = {word for word in ptx.split() if word.startswith(("ld.global", "st.global"))}
    assert accesses == {"ld.global.v4.b32", "st.global.v4.b32"}
    assert "div.rn.f32" in ptx and "div.full" not in ptx


@pytest.mark.parametrize(
    ("sizes", "launches", "loops"), [((4096, 768), 1, False), ((256, 32_000), 1, True), ((2, 1 << 22), 3, True)]
)
def test_rows_are_held_looped_over_or_split_by_size(sizes, launches, loops):
    sources = _sources_on_an_h100(softmax, [sizes] * 2, sizes[:1], sizes[1:])
    assert [("for " in source.text) for source in sources] == [loops] * launches
    assert not any("int64" in source.text for source in sources)


def test_kernels_compiled_together_are_parsed_one_at_a_time(monkeypatch):
    parse, inside, overlaps = ast.parse, [], []

    def slow_parse(*arguments, **options):
        inside.append(None)
        time.sleep(0.05)  # as when a collection runs a finaliser, which lets another thread in
        overlaps.append(len(inside) - 1)
        inside.pop()
        return parse(*arguments, **options)

    pointer = Parameter("out", "*fp32")
    sources = [
        TritonSource("fill", f"def fill(out):\n    tl.store(out, {value}.0)\n", (pointer,), 1) for value in range(4)
    ]
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(4))
    with monkeypatch.context() as patch:
        patch.setattr(ast, "parse", slow_parse)
        binaries = toolchain.binaries(sources, 90)
    assert len(set(binaries)) == 4 and len(overlaps) >= 4 and not any(overlaps)
