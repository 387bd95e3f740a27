import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import framejit
from framejit.compiler.index import hint
from tests.helpers.schedules import Compiled, generated, twin


def test_a_cache_is_updated_where_it_lies():
    def decode(keys, values, position, new):
        keys.index_copy_(1, position, new)
        values[:, 3:4] = new * 2
        return (keys * values).sum(-1)

    caches = torch.randn(2, 4, 512, 16)
    compiled = generated(decode, *caches, torch.tensor([7]), torch.randn(4, 1, 16))
    assert compiled.schedules[0].arena_bytes < 2000
    assert sum(len(kernel.parallel + kernel.reduced) > 0 and kernel.name == "copy" for kernel in compiled.kernels) == 0


def test_a_cache_is_updated_at_a_position_that_changes():
    def append(cache, position, new):
        cache[:, position] = new
        cache[0, position - 2 : position, :4] += 1

    compiled = Compiled(append, dynamic=True)
    for position in (5, 9, -3, 63):
        compiled.check(torch.randn(3, 64, 16), position, torch.randn(3, 16))
    assert compiled.fallbacks == []
    assert all(hint(schedule.arena_bytes) < 1000 for schedule in compiled.schedules)


def test_a_write_through_a_view_of_a_view_is_one_small_kernel():
    def mark(board, patch):
        board[2][10:20, ::8] += patch

    (kernel,) = generated(mark, torch.randn(4, 64, 64), torch.randn(8)).kernels
    assert [variable.size for variable in kernel.parallel] == [10, 8]


def exchange(bank, at, new):
    old = bank[at].clone()
    bank[at] = new
    return old + bank[at + 1]


def transfer(bank, at, new):
    bank[at[0]] += new[0]
    bank[at[0] + 1] -= new[0]


@pytest.mark.parametrize(
    "function",
    [
        exchange,
        transfer,
        lambda bank, at, new: bank.view(2, 4, 64, 16)[1].__setitem__((slice(None), at), new),
        lambda bank, at, new: bank[:256].index_add_(0, at.abs(), new).shape,
        lambda bank, at, new: bank.put_(at, new[:, 0], accumulate=True).shape,
        lambda bank, at, new: bank.index_reduce_(0, at.abs(), new, "amax", include_self=False).shape,
    ],
)
@pytest.mark.filterwarnings("ignore:index_reduce")
def test_a_small_update_copies_no_large_tensor(function):
    compiled = Compiled(function)
    for at in (5, -3):
        compiled.check(torch.randn(512, 16), torch.tensor([at]), torch.randn(1, 16))
    assert set(compiled.fallbacks) <= {"aten._local_scalar_dense.default"}
    (schedule,) = compiled.schedules
    assert schedule.arena_bytes < 2000


@pytest.mark.parametrize("part", [lambda x, t: x[t], lambda x, t: x[:, t], lambda x, t: x[:, t : t + 2]])
def test_the_gradients_of_many_slices_touch_only_those(part):
    def total(x):
        return sum(part(x, t).sin().sum() * t for t in range(12))

    compiled, x = Compiled(total), torch.randn(32, 32, 16, requires_grad=True)
    with compiled.watching():
        torch.testing.assert_close(torch.autograd.grad(compiled(x), x), torch.autograd.grad(total(x), x))
    sizes = [math.prod(variable.size for variable in kernel.parallel + kernel.reduced) for kernel in compiled.kernels]
    assert sizes.count(x.numel()) == 1
    assert sum(size <= x.numel() // 16 for size in sizes) >= 8


def test_an_optimiser_step_is_one_kernel_without_temporaries():
    def step(weight, average, gradient):
        average.mul_(0.9).add_(gradient, alpha=0.1)
        weight.sub_(average / (average.abs() + 1))

    compiled = generated(step, *torch.randn(3, 100))
    assert (len(compiled.kernels), compiled.schedules[0].arena_bytes) == (1, 0)


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)


def rotate(x, y):
    old = x.clone()
    x.add_(y)
    y.sub_(old)


def shift(x, y):
    x[1:] = x[:-1] + y[1:]
    y[0] = x[-1]


def read_after_write(x, y):
    old = x * 2
    x[2] = y[0]
    return old + x.T


@pytest.mark.parametrize(
    "function",
    [
        swap,
        rotate,
        shift,
        read_after_write,
        lambda x, y: x.sub_(x.flip(0)),
        lambda x, y: x.copy_(x.T * y),
        lambda x, y: x.div_(x.sum(1, keepdim=True).abs() + 1),
        lambda x, y: x.add_(x @ y),
        lambda x, y: (x.copy_(y.exp()), y.copy_(y.exp())),
    ],
)
def test_an_update_reads_the_old_values(function):
    generated(function, *torch.randn(2, 20, 20), rtol=1e-5, atol=1e-5)


def test_filling_a_temporary_row_by_row_never_copies_it():
    def fill(x):
        table = torch.zeros(30, 256)
        for row in range(1, 30):
            table[row] = table[row - 1].flip(0) + x
        return table

    compiled = generated(fill, torch.randn(256))
    whole = [kernel for kernel in compiled.kernels if kernel.name == "copy"]
    assert not whole and compiled.schedules[0].arena_bytes <= 2048


def test_a_failure_leaves_the_inputs_for_the_replay():
    def step(cache, total, rows, picks):
        cache.index_add_(0, rows, torch.ones(3, 64))
        cache[5] *= 3
        total += 1
        return cache[picks + cache[0, 0].long() * 0]

    arguments = torch.randn(100, 64), torch.zeros(3), torch.tensor([1, 5, 1]), torch.tensor([4, 5])
    compiled = generated(step, *arguments)
    assert any(getattr(step, "undo", None) for step in compiled.schedules[0].steps)
    assert compiled.schedules[0].arena_bytes < 100 * 64 * 4
    observed = []
    for function in (compiled, step):
        cache, total, rows, _ = map(twin, arguments)
        with pytest.raises(IndexError):
            function(cache, total, rows, torch.tensor([4, 500]))
        observed.append((cache, total))
    torch.testing.assert_close(*observed)


@pytest.mark.parametrize("dynamic", [False, True])
def test_temporaries_reuse_memory(dynamic):
    def chain(x):
        for _ in range(10):
            x = x.softmax(0).softmax(1) * 50
        return x

    x = torch.randn(48, 64)
    compiled = Compiled(chain, dynamic).check(x, rtol=1e-3, atol=1e-3)
    assert 0 < hint(compiled.schedules[0].arena_bytes) < 3 * x.nbytes


def test_outputs_own_their_memory():
    x = torch.randn(4, 6)
    results = generated(lambda x: (x.exp(), x.exp(), x * 1, x.clone()), x)(x)
    assert len({tensor.data_ptr() for tensor in (x, *results)}) == 5


def test_two_updated_copies_of_one_temporary_stay_apart():
    def function(x, u, v):
        base = x.sin()
        a = base.clone()
        a[0] = u
        b = base.clone()
        b[1] = v
        return b, u + x.flip(0).cumsum(0)[-1], v + a.cumsum(0)[-1]

    assert generated(function, torch.randn(5, 4), torch.randn(4), torch.randn(4)).kernels


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.as_strided((3, 4), (2, 1)) * 2,
        lambda x: x.clone().view(torch.float64).view(torch.float32) + 1,
        lambda x: x.unfold(0, 2, 3).mul_(2).sum() + x,
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_copy_is_made_where_its_offset_can_be_seen(function, dynamic):
    fast = framejit.jit(function, dynamic=dynamic, fullgraph=True)
    assert torch.equal(fast(torch.arange(21.0)[9:]), function(torch.arange(21.0)[9:]))


def test_a_running_sum_keeps_few_of_its_terms():
    x = torch.randn(256, 8)
    (schedule,) = generated(lambda x: sum((x * i) @ x.T for i in range(12)), x, rtol=1e-4, atol=1e-3).schedules
    assert schedule.arena_bytes < 4 * 256 * 256 * x.itemsize


def test_checkpointed_blocks_are_recomputed_one_at_a_time():
    def chunked(x, weight):
        return sum(checkpoint(lambda c: (c @ weight).logsumexp(1).sum(), c, use_reentrant=False) for c in x.split(64))

    compiled, x, weight = Compiled(chunked), torch.randn(512, 4), torch.randn(4, 1024, requires_grad=True)
    with compiled.watching():
        ours, eagers = (torch.autograd.grad(callee(x, weight), weight) for callee in (compiled, chunked))
    torch.testing.assert_close(ours, eagers)
    assert max(schedule.arena_bytes for schedule in compiled.schedules) < 3 * 64 * 1024 * x.itemsize
