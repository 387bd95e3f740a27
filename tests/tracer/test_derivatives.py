"""`torch.autograd.grad`, `requires_grad_()` and `torch.autograd.functional` inside jitted code."""

import pytest
import torch
from torch.autograd import functional, grad
from torch.utils.checkpoint import checkpoint

import framejit
from tests.helpers.differential import Differential, assert_same, outcome, scenario, traces_whole

WEIGHT = torch.linspace(-1, 1, 12).reshape(4, 3)


@pytest.fixture(autouse=True)
def _nothing_compiled():
    framejit.reset()


def energy(x):
    return (x @ WEIGHT).tanh().square().sum()


def leaf(x):
    return x.detach().requires_grad_()


def third_derivative(x):
    y = (x := leaf(x)).sin() * x
    for _ in range(3):
        (y,) = grad(y.sum(), x, create_graph=True)
    return y.detach()


def retained(x):
    y = energy(x := leaf(x))
    return grad(y, x, retain_graph=True), grad(y * 2, x)


def unused(x):
    x, other = leaf(x), leaf(x)
    return grad(energy(x), [x, other], allow_unused=True), grad(energy(x), [other], materialize_grads=True)


def by_an_intermediate(x):
    hidden = leaf(x).exp()
    return grad([energy(hidden), hidden * 2], hidden, [None, x])


def batched(x):
    return grad((x := leaf(x)) @ WEIGHT.cos(), x, torch.ones(5, 2, 3).cumsum(0), is_grads_batched=True)


def from_a_factory(x):
    scale = torch.ones(4, requires_grad=True)
    shift = torch.tensor([1.0, 2.0, 3.0, 4.0], requires_grad=True)
    return grad(energy(x * scale + shift), (scale, shift)), scale.is_leaf, scale.grad, (scale * 2).is_leaf


def by_assignment(x):
    x = x.clone()
    x.requires_grad = True
    for _ in range(3):
        (step,) = grad(energy(x), x)
        with torch.no_grad():
            x -= 0.1 * step
    return x.detach()


def under_no_grad(x):
    with torch.no_grad():
        x = x * 2
        with torch.enable_grad():
            (step,) = grad(energy(x := leaf(x)), x)
        return x - step


def one_gradient_for_two(x):
    a, b = leaf(x), leaf(x)
    return grad((a + b).exp().sum(), (a, b))


def through_a_checkpoint(x):
    return grad(checkpoint(energy, x := leaf(x), use_reentrant=False), x)


def under_autocast(x):
    with torch.autocast("cpu"):
        return grad((x := leaf(x)).mm(WEIGHT).sum(), x)


WHOLE = [
    *(third_derivative, retained, unused, by_an_intermediate, batched, from_a_factory, by_assignment, under_no_grad),
    *(one_gradient_for_two, through_a_checkpoint, under_autocast),
    lambda x: functional.vjp(energy, x),
    lambda x: functional.jvp(energy, x, x.cos()),
    lambda x: functional.jacobian(lambda x: x[0].cumprod(0), x),
    lambda x: functional.jacobian(lambda x: (x.sin(), x.cumprod(1).sum(0)), x, vectorize=True),
    lambda x: functional.jacobian(torch.sin, x, vectorize=True, strategy="forward-mode"),
    lambda x: functional.hessian(energy, x[0]),
    lambda x: functional.hessian(energy, x, vectorize=True),
    lambda x: functional.hvp(energy, x, x.cos()),
    lambda x: functional.vhp(energy, x, x.cos()),
]


@pytest.mark.parametrize("backend", ["eager", "native"])
@pytest.mark.parametrize("function", WHOLE, ids=lambda f: f"{f.__name__}{f.__code__.co_firstlineno}")
def test_compiles_whole(function, backend):
    traces_whole(function, torch.randn(2, 4), backend=backend)
    assert backend == "eager" or framejit.stats().kernels


def test_symbolic_sizes_share_one_graph():
    run = Differential(third_derivative, backend="native", dynamic=True, fullgraph=True)
    run.check(torch.randn(3, 4), new_graphs=1)
    run.check(torch.randn(7, 5), new_graphs=0)


@scenario
def test_a_later_backward_goes_through_the_gradient(wrap):
    net = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))

    def loss(x):
        (slope,) = grad(net(x := leaf(x)).sum(), x, create_graph=True)
        return slope.square().mean()

    (jitted := wrap(loss))(torch.randn(5, 2)).backward()
    assert jitted is loss or (framejit.stats().graphs, framejit.stats().fallbacks) == (1, 0)
    again = grad(jitted(torch.randn(5, 2)), net[0].weight, create_graph=True)[0]
    return [parameter.grad for parameter in net.parameters()], grad(again.square().sum(), net[2].weight)


@scenario
def test_gradients_of_parameters(wrap):
    net = torch.nn.Linear(4, 2)

    def step(x):
        loss = net(x).square().sum()
        return loss, grad(loss, list(net.parameters()))

    loss, gradients = wrap(step)(torch.randn(3, 4))
    assert not framejit.stats().breaks
    assert not framejit.stats().fallbacks
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
    return loss, gradients


@scenario
def test_only_the_path_that_ran_is_freed(wrap):
    def step(a, b):
        first = a.sin().sum()
        return first + b.cos().sum(), grad(first, a)

    a, b = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
    total, gradient = wrap(step)(a, b)
    with pytest.raises(RuntimeError, match="second time"):
        grad(total, a, retain_graph=True)
    return gradient, grad(total, b)


@scenario
def test_a_history_that_ends_in_a_hidden_leaf(wrap):
    result = wrap(lambda x: energy(leaf(x)))(torch.randn(2, 4))
    result.backward()
    return result


@scenario
def test_a_leaf_that_lives_on_collects_its_gradient(wrap):
    def step(x):
        x = leaf(x * 2)
        (slope,) = grad(energy(x), x, create_graph=True)
        slope.square().sum().backward()
        return x, x.grad, x.is_leaf

    return wrap(step)(torch.randn(2, 4))


@scenario
def test_an_argument_comes_to_require_gradients(wrap):
    def force(x):
        x.requires_grad_()
        return grad(energy(x), x)

    x, jitted = torch.randn(2, 4), wrap(force)
    results = jitted(x), jitted(x), x
    assert not framejit.stats().breaks
    return results


@scenario
def test_a_path_that_leaves_the_graph_is_one_break(wrap):
    def step(x, y):
        return grad((x * y).sum(), x)[0] * 2

    x, jitted = torch.randn(3, requires_grad=True), wrap(step)
    results = [jitted(x, torch.randn(3, requires_grad=True))]
    assert not framejit.stats().breaks
    results += [jitted(x, x.exp()), jitted(x, x * 3)]
    if jitted is not step:
        (cause,) = framejit.report(jitted).breaks
        assert (cause.kind, cause.lineno) == ("derivative", step.__code__.co_firstlineno + 1)
        assert "`y`" in cause.reason
    return results


@scenario
def test_one_tensor_in_two_arguments(wrap):
    x, jitted = torch.randn(3, requires_grad=True), wrap(lambda a, b: grad((a * b.sin()).sum(), a))
    return jitted(x, torch.randn(3, requires_grad=True)), jitted(x, x)


def test_a_loop_that_is_differentiated_is_unrolled():
    def slope(x):
        y = x = leaf(x)
        for _ in range(70):
            y = y.sin()
        return grad(y.sum(), x)

    traces_whole(slope, torch.randn(3), backend="aten")


@scenario
def test_a_long_loop_passes_on_a_real_leaf(wrap):
    def descend(x):
        for _ in range(70):
            x = leaf(x * 0.9)
        return x

    x = wrap(descend)(torch.randn(3))
    x.sum().backward()
    return x.is_leaf, x.grad


@scenario
def test_an_input_with_a_history(wrap):
    base = torch.randn(2, 4, requires_grad=True)
    (slope,) = wrap(lambda x: grad(energy(x), x, create_graph=True))(base.exp())
    assert not framejit.stats().breaks
    return grad(slope.sum(), base)


@scenario
def test_hooks_run(wrap):
    x, seen = torch.randn(2, 4, requires_grad=True), []
    jitted = wrap(lambda x: grad(energy(x), x))
    results = [jitted(x)]
    with x.register_hook(lambda gradient: seen.append(gradient) or gradient * 2):
        results.append(jitted(x))
    hidden = x * 2
    hidden.retain_grad()
    results += [jitted(hidden), hidden.grad]
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor * 2):
        results.append(wrap(lambda x: grad(x.sin().sum(), x))(x))
    return results, seen


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, ignored):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 5 * ctx.saved_tensors[0] ** 2, None


def through_a_custom_function(x):
    x, other = leaf(x), leaf(x)
    first, nothing = grad(Cube.apply(x, other).sum(), (x, other), create_graph=True, allow_unused=True)
    return first.detach(), nothing, grad(first.sum(), x)


@pytest.mark.parametrize("backend", ["eager", "native"])
def test_a_custom_function(backend):
    traces_whole(through_a_custom_function, torch.randn(2, 4), backend=backend)


def freed(x):
    y = energy(x := leaf(x))
    return grad(y, x), grad(y, x)


def overwritten(x):
    y = (x := leaf(x)).exp()
    y += 1
    return grad(y.sum(), x)


@pytest.mark.parametrize(
    "function",
    [
        overwritten,
        lambda x: grad((x := leaf(x)).sin(), x),
        lambda x: grad((x := leaf(x)).sin(), x, x[0]),
        lambda x: grad(energy(leaf(x)), leaf(x)),
        lambda x: grad(energy(x), x),
        lambda x: (x * 2).long().requires_grad_(),
        lambda x: leaf(x).mul_(2),
        lambda x: (leaf(x) * 2).requires_grad_(False),
    ],
)
def test_errors_are_eagers(function):
    x = torch.randn(2, 4)
    expected = outcome(function, x)
    assert expected[0] == "raised"
    actual = outcome(framejit.jit(function), x)
    assert type(actual[1]) is type(expected[1])
    assert str(actual[1])[:60] == str(expected[1])[:60]


def test_a_graph_is_freed():
    with pytest.raises(RuntimeError, match="second time"):
        framejit.jit(freed)(torch.randn(2, 4))


def test_control_flow_on_the_path_is_a_break():
    def step(x):
        return grad(torch.cond(x.sum() > 0, torch.sin, torch.cos, (x := leaf(x),)).sum(), x)

    x, jitted = torch.rand(3), framejit.jit(step)
    assert_same(jitted(x), (x.cos(),))
    assert [cause.kind for cause in framejit.report(jitted).breaks] == ["derivative"]
