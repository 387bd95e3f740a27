"""Whole graphs against eager: interpreted and compiled for sm_90, and through `native` on a GPU if there is one."""

import pytest
import torch
import torch.nn.functional as F

from framejit.testing.backend import backend_on
from tests.helpers import captured
from tests.helpers.gpu import CompilingInterpreter, RecordingInterpreter, needs_cuda


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def check(request):
    """`captured.check`, with its inputs moved to the GPU, or on a stand-in."""
    backend = "native" if request.param == "cuda" else backend_on(CompilingInterpreter())

    def moved(inputs):
        return [
            x.detach().to(request.param).requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in inputs
        ]

    def check(function, *inputs, later=(), **options):
        return captured.check(function, *moved(inputs), backend=backend, later=list(map(moved, later)), **options)

    return check


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_after_each_operator(check, dtype):
    x, y = torch.randn(2, 33, 70, dtype=dtype)
    record = check(lambda x, y: ((x * y + x) * y - 3, x.view(torch.int16) >> 3), x, y, atol=0, rtol=0)
    assert len(record.kernels) == 1 and not record.fallbacks


@pytest.mark.parametrize("rows", [1, 150])
def test_norm_backward_reads_its_operands_once(check, rows):
    x, weight, bias = leaves((rows, 96), 96, 96)
    record = check(lambda *args: F.layer_norm(args[0], (96,), *args[1:]), x, weight, bias, atol=1e-4, rtol=1e-4)
    assert not record.fallbacks and (rows == 1 or len(record.kernels) == 2)


def test_one_graph_serves_sizes_that_need_different_tilings(check):
    later = [[torch.randn(shape)] for shape in ((300, 17), (3, 9000), (2, 70_000))]
    record = check(lambda x: (x.log_softmax(1), x.argmax(1)), torch.randn(4, 6), dynamic=True, later=later)
    assert not record.fallbacks


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_long_softmax_finds_its_peak_and_sum_in_one_pass(check, dtype):
    x = torch.randn(6, 9001, dtype=dtype) * 20
    x[0], x[1, :8999], x[2, 5000], x[3, 7], x[4] = -torch.inf, -torch.inf, torch.inf, torch.nan, torch.arange(9001)
    check(lambda x: (x.softmax(1), x.log_softmax(1)), x)
    captured.compiled(lambda x: x.log_softmax(1), x, backend=backend_on(gpu := RecordingInterpreter()))
    assert sum(source.text.count("for start in") for source in gpu.sources) == 2  # the second writes the result


def test_gather_scatter_and_padding(check):
    def function(table, ids, x):
        rows = F.pad(torch.cat([F.embedding(ids, table), x], 1), (1, 2))
        return torch.zeros_like(rows).index_add(0, ids, rows), x.scatter(1, ids[:, None], 2.0), x[ids, -ids].cumsum(0)

    assert not check(function, torch.randn(5, 8), torch.randint(5, (40,)), torch.randn(40, 6)).fallbacks


def test_convolutions_and_products_call_aten_between_kernels(check):
    def function(x, weight, mean, variance, matrix):
        x = F.batch_norm(F.conv2d(x, weight), mean, variance).relu()
        return (F.max_pool2d(x, 3, 2, 1).mean((2, 3)) @ matrix).tanh()

    inputs = torch.randn(2, 3, 12, 12), torch.randn(8, 3, 3, 3), torch.randn(8), torch.rand(8) + 1, torch.randn(8, 4)
    record = check(function, *inputs, atol=1e-2, rtol=1e-2)
    assert set(record.fallbacks) == {"aten.convolution.default", "aten.mm.default"}


def test_updates_in_place(check):
    def step(weight, moment, gradient, count):
        count += 1
        weight -= moment.mul_(0.9).add_(gradient) / count
        return weight.sum()

    assert not check(step, *torch.randn(3, 50, 7), torch.tensor(2.0), atol=1e-4, rtol=1e-5).fallbacks


@pytest.mark.parametrize("deterministic", [False, True])
def test_atomics_are_used_only_where_eager_uses_them(check, deterministic):
    def function(x, ids, small):
        return x.index_add(0, ids, x), x.index_put((ids,), x, accumulate=True), small.scatter_add(0, ids, small)

    torch.use_deterministic_algorithms(deterministic)
    try:
        record = check(function, torch.randn(9, 4), torch.randint(3, (9,)), torch.ones(9, dtype=torch.int8))
    finally:
        torch.use_deterministic_algorithms(False)
    left = {name.split(".")[1] for name in record.fallbacks}
    assert left == {"index_put", "scatter_add"} | ({"index_add"} if deterministic else set())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_writes_to_inputs_are_undone_when_a_later_operator_fails(device):
    def function(cache, at, row):
        cache.index_copy_(0, at, row)
        return torch.linalg.cholesky(cache)

    backend = "native" if device == "cuda" else backend_on(CompilingInterpreter())
    cache, at = torch.eye(4, device=device), torch.tensor([1], device=device)
    graph = captured.compiled(function, cache, at, cache[1:2] * 2, backend=backend)
    with pytest.raises(torch.linalg.LinAlgError):
        graph(cache, at, -cache[1:2])
    assert torch.equal(cache.cpu(), torch.eye(4))
    graph(cache, at, cache[1:2] * 4)
    assert cache.diag().tolist() == [1, 4, 1, 1]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_casts_are_exact(check, dtype):
    def function(x, codes):
        return (x * 1).to(dtype).view(torch.uint8), codes.view(dtype).float(), x.to(dtype).to(torch.bfloat16)

    codes = torch.arange(256, dtype=torch.uint8)
    numbers = codes.view(dtype).float()
    ties = (numbers + numbers.roll(1)) / 2
    beyond = torch.tensor([464, 465, 480, 61439, 61440, 1e30, torch.inf, -torch.inf, 1e-30])
    x = torch.cat([numbers, ties, ties.nextafter(numbers), ties.nextafter(-ties), beyond]).nan_to_num(
        1, torch.inf, -torch.inf
    )
    record = check(function, torch.cat([x, torch.tensor([torch.nan])]), codes, atol=0, rtol=0)
    assert set(record.fallbacks) == {"aten.view.dtype"}


def test_a_saved_result_with_unpredicted_strides_is_read_correctly(check):
    with torch.library._scoped_library("framejit_gpu_test", "FRAGMENT") as library:
        library.define("factor(Tensor x) -> Tensor")
        library.impl("factor", lambda x: x.T.contiguous().T * 2, "CompositeExplicitAutograd")
        library.impl("factor", torch.empty_like, "Meta")
        check(lambda x, y: (torch.ops.framejit_gpu_test.factor(x) @ y).exp(), torch.randn(4, 4) / 4, *leaves(4))


def test_a_result_that_nothing_reads_may_differ_from_its_prediction(check):
    """As cuDNN's attention gives no logsumexp unless it is asked for, although its meta rule predicts one."""
    with torch.library._scoped_library("framejit_gpu_test", "FRAGMENT") as library:
        library.define("attend(Tensor x) -> (Tensor, Tensor)")
        library.impl("attend", lambda x: (x * 2, None), "CompositeExplicitAutograd")
        library.impl("attend", lambda x: (torch.empty_like(x), x.new_empty(3)), "Meta")
        assert check(lambda x: torch.ops.framejit_gpu_test.attend(x)[0] + 1, torch.randn(4)).kernels
