import pytest
import torch
import torch.nn.functional as F

from framejit.backends import resolve_backend
from framejit.support.backend_contract import CannotUndo
from tests.helpers.captured import capture, check, compiled

BACKENDS = ["aten", "native"]


def write_through_slices(x, y):
    z = x * 2
    row = z[1]
    z[:, 1:3] = y[:, :2]
    row.add_(1)
    z.t()[0].zero_()
    return z, row


def write_through_reshapes(x, y):
    z = (x + y).t()
    z.t().view(-1)[::3].mul_(5)
    z.unsqueeze(0).permute(2, 0, 1).neg_()
    z.diagonal().fill_(7)
    return z


def write_through_unfold(x, y):
    z = x.clone()
    z.unfold(1, 2, 2)[..., 0].add_(y[:, :2])
    z.as_strided((2, 2), (4, 2), 1).mul_(3)
    return z


def write_to_inputs(x, y):
    before = x * 1
    x[0] += 1
    y.copy_(x.flip(0))
    x[:, 0] += x[:, 1]
    return before, x, y[1:]


def swap_inputs(x, y):
    kept = x.clone()
    x.copy_(y)
    y.copy_(kept)
    return kept


def write_through_data(x, y):
    x.data.mul_(2).add_(y, alpha=0.5)
    return x.data, y.detach()


def reshape_in_place(x, y):
    z = x + y
    earlier = z * 2
    z.t_().unsqueeze_(1)
    z.add_(1)
    return z, earlier


def out_arguments(x, y):
    values, indices = torch.empty(0), torch.empty(0, dtype=torch.long)
    torch.max(x, 1, out=(values, indices))
    torch.add(x, 1, out=y)
    return values, indices


def constants(x, y):
    table = torch.tensor([1.0, 2.0, 3.0, 4.0])
    table[0] += x[0, 0]
    x[torch.tensor([0, 2])] = 5.0
    return table, torch.tensor([1, 2]), torch.tensor(2.5), y[torch.tensor(1)]


def random_stream(x, y):
    torch.rand(3)
    noise = torch.randn_like(x.t())
    y[:, ::2].normal_()
    return F.dropout(x.t(), 0.4), noise, torch.randint(9, (4,)), torch.multinomial(x.abs(), 2)


def aliased_outputs(x, y):
    z = x + y
    return z, z, z[1:], z.expand(2, 3, 4), x.view(-1), (x * 2).t(), (y * 2)[:, 1], x.clone(), *x.sin().chunk(2, 1)


def casts_on_write(x, y):
    half, whole = x.half(), y.long()
    half.add_(y).lt_(0)
    whole.copy_(x[0] * 10)
    bits = x.clone()
    bits.view(torch.int32).bitwise_and_(-256)
    return half, whole, bits


def foreach(x, y):
    torch._foreach_mul_([x, y], 0.5)
    torch._foreach_addcdiv_([x], [y], [y.abs() + 1], [0.25])
    torch._foreach_lerp_([y], [x], 0.1)
    return *torch._foreach_norm([x, y]), *torch._foreach_maximum([x], [y])


def batch_norm_statistics(x, y):
    return F.batch_norm(x, y[0], y[1].abs_(), training=True), F.batch_norm(x, y[0], y[1])


def autocast_region(x, y):
    with torch.autocast("cpu", torch.bfloat16):
        low = x @ y.t()
    return low, x @ y.t()


def sizes_from_data(x, y):
    mask = x > 0
    kept = x[mask] * y[mask]
    start = mask.sum().item() // 3
    return kept, kept.shape[0] + 1, x.flatten()[start:] * 2, x.select(0, mask[0].sum().item() % 3), x * y.max().item()


FUNCTIONS = [
    aliased_outputs,
    autocast_region,
    batch_norm_statistics,
    casts_on_write,
    constants,
    foreach,
    out_arguments,
    random_stream,
    reshape_in_place,
    sizes_from_data,
    swap_inputs,
    write_through_data,
    write_through_reshapes,
    write_through_slices,
    write_through_unfold,
    write_to_inputs,
]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_does_what_eager_does(function, backend):
    later = [(torch.randn(3, 4), torch.randn(3, 4))]
    check(function, torch.randn(3, 4), torch.randn(3, 4), backend=backend, later=later)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("function", [write_through_slices, write_to_inputs, swap_inputs, batch_norm_statistics])
def test_inputs_with_gaps_and_other_orders(function, backend):
    check(function, torch.randn(3, 8)[:, ::2], torch.randn(4, 3).t(), backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("function", [write_through_slices, write_through_reshapes, swap_inputs, sizes_from_data])
def test_symbolic_sizes(function, backend):
    later = [(torch.randn(7, 9), torch.randn(7, 9))]
    check(function, torch.randn(5, 6), torch.randn(5, 6), backend=backend, dynamic=True, later=later)


@pytest.mark.parametrize("backend", BACKENDS)
def test_numbers_are_inputs(backend):
    def step(x, rate, count):
        x.add_(x.sin(), alpha=-rate / (1 - 0.9**rate))
        return F.leaky_relu(x, rate)[:count], rate * 2, count * x.shape[0] // 2

    check(step, torch.randn(9), 0.5, 3, backend=backend, dynamic=True, later=[(torch.randn(12), 0.125, 5)])


@pytest.mark.parametrize("backend", BACKENDS)
def test_inference_mode(backend):
    with torch.inference_mode():
        x, weight = torch.randn(2, 3, 4), torch.randn(5, 4)
        graph = compiled(lambda x, weight: F.linear(x.mul_(2), weight).reshape(-1), x, weight, backend=backend)
        expected = F.linear(x * 2, weight).reshape(-1)
        torch.testing.assert_close(graph(x, weight)[0], expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_assumptions_about_data_are_checked(backend):
    def positive(count):
        number = count.item()
        torch._check(number == 2)
        return torch.ones(number)

    graph = compiled(positive, torch.tensor(2), backend=backend)
    assert graph(torch.tensor(2))[0].shape == (2,)
    with pytest.raises(RuntimeError):
        graph(torch.tensor(3))

    graph = compiled(lambda x, y: x[x > 0] * y[y > 0], torch.ones(4), torch.ones(4), backend=backend)
    with pytest.raises(RuntimeError):
        graph(torch.ones(4), torch.tensor([1.0, 1, 0, 0]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_failure_leaves_inputs_unchanged(backend):
    def step(total, index):
        total.add_(1)
        total[index]  # unused, but it raises

    total = torch.zeros(3)
    graph = compiled(lambda *args: step(*args) or (), total, torch.tensor([0]), backend=backend)
    with pytest.raises((IndexError, RuntimeError)):
        graph(total, torch.tensor([3]))
    assert total.tolist() == [0, 0, 0]
    assert total._version == 0


@pytest.mark.parametrize("backend", BACKENDS)
def test_mutating_library_operator(backend):
    @torch.library.custom_op(f"recorder_test::accumulate_{backend}", mutates_args={"total"})
    def accumulate(total: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return total.data.add_(x) * 2

    accumulate.register_fake(lambda total, x: torch.empty_like(total))
    check(
        lambda total, x: (total * 1, accumulate(total[1], x), total * 2),
        torch.ones(2, 3),
        torch.randn(3),
        backend=backend,
    )


@pytest.mark.parametrize(
    "function",
    [lambda x: x[1:].add_(x[:-1]), lambda x: x.expand(2, 4).add_(1), lambda x: x.as_strided((2,), (1,), 1) * 2],
    ids=["overlap", "expanded", "absolute offset"],
)
def test_what_has_no_functional_form_runs_as_captured(function):
    module, compile_fn = capture(function, [torch.ones(4)]), resolve_backend("aten").compile_fn
    with pytest.raises(CannotUndo):
        compile_fn(module, [torch.ones(4)])
    module.meta["needs_transaction"] = False
    assert compile_fn(module, [torch.ones(4)]) == module.forward


def test_write_to_part_of_an_expanded_input_is_not_recorded():
    with pytest.raises(CannotUndo, match="share memory"):
        compiled(lambda x: x[0].zero_(), torch.ones(4).expand(3, 4))
