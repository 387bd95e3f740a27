"""Gradients that are missing, infinite, of another dtype or layout, or drawn at random are eager's."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import framejit
from framejit.aten import pipeline
from framejit.aten.autograd import stages
from tests.helpers.captured import compiled, twins
from tests.helpers.differential import outcome, scenario

grad = torch.autograd.grad
INF, NAN = torch.inf, torch.nan


def leaf(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def custom(backward):
    class Custom(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

    Custom.backward = staticmethod(lambda ctx, gradient: backward(gradient))
    return Custom.apply


def raises(function, *args):
    return type(outcome(function, *args)[1]).__name__


def same_as_eager(function, use, *inputs, **options):
    """Compares `use(outputs, *inputs)`, from the same random state."""
    seen = []
    for graph in (compiled(function, *inputs, **options), function):
        torch.manual_seed(0)
        arguments = twins(inputs)
        seen.append(use(graph(*arguments), *arguments))
    assert_close(*seen, equal_nan=True)


@scenario
def test_gradients_are_added_in_a_leafs_grad_dtype(wrap):
    uses = [torch.full((2,), value, dtype=torch.bfloat16) for value in (1.0, -256.0, 1.0, 256.0)]
    step, gradients = wrap(lambda weight, xs: sum((weight * x).sum() for x in xs)), []
    for dtype in (torch.float64, torch.float32):
        weight = leaf(1, 1, dtype=torch.bfloat16)
        step(weight, uses)
        weight.grad_dtype = dtype
        gradients += grad(step(weight, uses), weight)
    return gradients


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_stopped_branch_has_no_gradient(dynamic):
    stop = custom(lambda gradient: None)

    def losses(teacher, student):
        target, guess = teacher.sqrt(), student.sin()
        return (stop(target) - guess).square().sum(), (target * guess).mean()

    def use(outputs, *inputs):
        return [grad(loss, inputs, allow_unused=True, retain_graph=True) for loss in outputs]

    same_as_eager(losses, use, leaf(0, 4), leaf(1, 1), dynamic=dynamic)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("function", [torch.std_mean, torch.var_mean])
def test_an_unused_result_adds_no_nan(function):
    same_as_eager(lambda x: function(x, 0), lambda outputs, x: grad(outputs[1].sum(), x), leaf([1, 2, 3]))


def test_a_custom_function_makes_zeros_of_a_missing_gradient():
    shifted, stop = custom(lambda gradient: gradient + 1), custom(lambda gradient: None)
    same_as_eager(lambda x: (shifted(x).sin(),), lambda outputs, x: grad(stop(outputs[0]).sum(), x), leaf(1, 2))


@pytest.mark.parametrize("least_bytes", [0, 1 << 20])
def test_a_gradient_follows_the_layout_of_its_tangent(least_bytes, monkeypatch):
    monkeypatch.setattr(stages, "LEAST_STAGE_BYTES", least_bytes)

    def use(outputs, x):
        tangents = torch.randn(3, 3), torch.randn(3, 3).t()
        return [(g, g.stride()) for tangent in tangents for g in grad(outputs[0], x, tangent, retain_graph=True)]

    same_as_eager(lambda x: ((x * 2).t().sin(),), use, torch.randn(3, 3, requires_grad=True))


@pytest.mark.parametrize("tangent", [1.0, INF])
@pytest.mark.parametrize("values", [(1e30, 1e30, 1e-30), (0, 2, INF), (0, 0, INF), (3, NAN, 1), (1, 1, 2)])
def test_formulas_that_have_a_path_for_subclasses(values, tangent):
    def reductions(x):
        return x.max(), x.min(), x.median(), x.nanmedian(), x.prod(), x.prod(-1), x.cumprod(-1)

    def use(outputs, x):
        return [grad(output, x, torch.full_like(output, tangent)) for output in outputs]

    same_as_eager(reductions, use, leaf(*values))


@pytest.mark.filterwarnings("ignore:framejit compiled nothing")
@scenario
def test_calls_that_only_a_subclass_gets_away_with(wrap):
    x = torch.randn(2, 5, 8)
    narrow = torch.ones(3, 2, 4, dtype=torch.bfloat16).transpose(0, 1)
    return [
        raises(wrap(lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask)), x, torch.zeros(2, 1, 5, 5)),
        wrap(lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask))(x, torch.zeros(2, 1, 5)),
        raises(wrap(lambda x, w, bias: F.linear(x, w, bias)), x[0, 0], x[0], torch.zeros(3, 5)),
        wrap(lambda x, w, bias: F.linear(x, w, bias))(narrow, narrow[0], torch.ones(3)),
        raises(wrap(lambda x, q: x.quantile(q, interpolation="lower")), x, torch.tensor(1.001)),
    ]


def test_custom_backwards_draw_in_eagers_order():
    noisy = custom(lambda gradient: gradient + torch.randn_like(gradient))

    def towers(x, y):
        x, y = noisy(x), noisy(y)
        return noisy(x), y

    same_as_eager(towers, lambda outputs, *inputs: grad(sum(outputs).sum(), inputs), leaf(1, 2), leaf(3, 4))


@scenario
def test_a_write_that_autograd_refuses_changes_nothing(wrap):
    def under_no_grad(tensor):
        with torch.no_grad():
            return tensor[:2]

    add, seen = wrap(lambda target, addend: target.add_(addend)), []
    add((leaf(1, 2, 3, 4) * 1)[:2], leaf(1, 1))
    for base in (leaf(1, 2, 3, 4) * 1, leaf(1, 2, 3, 4), torch.ones(4)):
        for take in (lambda tensor: tensor.chunk(2)[0], under_no_grad, lambda tensor: tensor[:2]):
            seen += [raises(add, take(base), leaf(1, 1)), base.tolist()]
    return seen, raises(wrap(nn.ReLU(inplace=True)), (leaf(-1, 2) * 1).unbind()[0])


@pytest.mark.parametrize(
    "function",
    [lambda x, w: (x * w.data).tanh(), lambda x, w: (x * w).tanh(), lambda x, w: (x + w.sigmoid() * w).sin()],
)
def test_a_write_that_no_version_counter_sees_has_eagers_effect(function):
    def use(outputs, x, w):
        w.data.mul_(3)
        return grad(outputs[0].sum(), (x, w), allow_unused=True)

    same_as_eager(lambda x, w: (function(x, w),), use, leaf(1, 2), leaf(0.5, -0.25))


def test_what_a_custom_function_keeps_on_its_context_is_neither_checked_nor_freed():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            ctx.scale = scale
            return x * scale

        backward = staticmethod(lambda ctx, gradient: (gradient * ctx.scale, None))

    x, scale = leaf(1, 2), torch.full((2,), 3.0)
    step = framejit.jit(lambda x, scale: Scale.apply(x, scale).sum(), fullgraph=True)
    loss = step(x, scale)
    scale.add_(1)
    assert [grad(loss, x)[0].tolist() for _ in range(2)] == [[4, 4]] * 2


@pytest.mark.parametrize(
    ("function", "written"),
    [
        (lambda x, w: (F.layer_norm(x, (2,), None, w[0]), w), 1),
        (lambda x, w: ((y := x[None].expand(2, 2, 2) @ w).sin(), y), 1),
    ],
)
def test_every_tensor_that_eager_saves_is_checked(function, written):
    inputs = [torch.randn(2, 2, requires_grad=True) for _ in range(2)]
    for graph in (function, compiled(function, *inputs)):
        outputs = graph(*inputs)
        outputs[written].detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            grad(outputs[0].sum(), inputs[0])


@scenario
def test_reshaping_a_saved_tensor_in_place_is_a_write(wrap):
    def step(x, function):
        y = function(x)
        return y.unsqueeze_(0).sum()

    x = leaf(1, 2)
    return [outcome(grad, wrap(step)(x, function), x)[0] for function in (torch.exp, torch.sin)]


@scenario
def test_a_backward_raises_eagers_kind_of_error(wrap):
    class Pick(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, index: ctx.save_for_backward(index) or x * 2)
        backward = staticmethod(lambda ctx, gradient: (gradient[ctx.saved_tensors[0]] * 2, None))

    x, step = leaf(1, 2), wrap(lambda x, index: Pick.apply(x, index).sum())
    return raises(grad, step(x, torch.tensor([0, 7])), x), grad(step(x, torch.tensor([1, 0])), x)


@scenario
def test_a_write_shows_through_a_reshape_that_data_makes_a_view(wrap):
    def step(x):
        rows = x[x[:, 0] > 0]
        rows[:, :2].reshape(-1).zero_()
        return rows

    return [wrap(step)(torch.tensor([[1.0, 2, 3], [first, 5, 6]])) for first in (4, -4)]


@pytest.mark.parametrize("size", [2, 64])
def test_activations_at_nan(size):
    def activations(x):
        return F.elu(x), F.selu(x * 1, inplace=True), F.hardswish(x), F.relu6(x), F.hardshrink(x), F.softshrink(x)

    x = torch.tensor([NAN, -1.5]).repeat(size // 2).requires_grad_()
    same_as_eager(activations, lambda outputs, x: [grad(y.sum(), x) for y in outputs], x, backend="native")


def test_a_few_small_operators_keep_eagers_nodes(monkeypatch):
    monkeypatch.setattr(pipeline, "MOST_EAGER_OPERATORS", 5)

    def step(x, count):
        return 0.1 - x * 3 * (count * 2)

    jitted = framejit.jit(step, dynamic=False)
    for size, dtype in ((4, torch.float32), (4, torch.float64), (4, torch.bfloat16), (4000, torch.float32)):
        x, count = torch.randn(size, dtype=dtype, requires_grad=True), torch.arange(size)
        ours, eagers = jitted(x, count), step(x, count)
        assert (ours.grad_fn.name() == "CompiledBackward") == (size > 4)
        assert_close((ours, grad(ours.sum(), x)), (eagers, grad(eagers.sum(), x)))


def test_singular_values_and_eigenvalues_come_without_their_vectors():
    def spectra(x):
        return torch.linalg.svdvals(x), torch.linalg.eigvalsh(x), torch.linalg.matrix_norm(x, 2)

    x = torch.randn(30, 30)
    assert_close(compiled(spectra, x, backend="native")(x), spectra(x), rtol=0, atol=0)  # with vectors they differ
    same_as_eager(spectra, lambda outputs, x: grad(outputs[0].sum(), x), x[:3, :3].clone().requires_grad_())
