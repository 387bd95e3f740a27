import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from framejit.aten.autograd import stages
from tests.helpers.captured import check, compiled, observe, saved_by, twins

BACKENDS = ["aten", "native"]


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


@pytest.fixture
def many_stages(monkeypatch):
    monkeypatch.setattr(stages, "LEAST_STAGE_BYTES", 0)


def mlp(x, first, second):
    return F.gelu(F.layer_norm(x @ first, (4,), first[0], first[1])) @ second + x


def attention(x, first, second):
    query, key = (x @ first).chunk(2, 1)
    return (query @ key.t()).softmax(-1) @ (x @ second), key, query


def losses(x, first, second):
    target = torch.tensor([0, -100, 3, 1])
    return F.cross_entropy(x @ first, target), F.mse_loss(x.sigmoid(), second.tanh()), F.silu(x).norm(dim=1)


def norms(x, first, second):
    mean, variance = torch.zeros(4), torch.ones(4)
    y = F.batch_norm(x, mean, variance, first[0], first[1], training=True).relu()
    y = F.batch_norm(y, mean.clone(), variance.clone(), first[2], first[3])
    return F.group_norm(y[..., None], 2, second[0], second[1]), F.rms_norm(x, (4,), second[2]), mean


def writes_through_views(x, first, second):
    y = F.linear(x[None], first, second[0]).relu_()
    z = x * 2
    z[1:, :2] += second[1:, 2:].sin()
    return y, z, z[0]


def dropout(x, first, second):
    return F.dropout(x @ first, 0.5) @ second


def unused_and_detached(x, first, second):
    with torch.no_grad():
        scale = first.sum()
    return x.t(), (x * scale).exp(), (second * 2).detach(), x.argmax()


def indexing(x, first, second):
    index = torch.tensor([3, 0, 3])
    return F.embedding(index, first) * x[index], torch.cat([x, second])[2:7].amax(1), x[x > 0].sum()


def complex_numbers(x, first, second):
    rotated = torch.view_as_complex((x @ first).view(4, 2, 2)) * torch.polar(second[:, :2], second[:, 2:])
    mirrored = rotated.clone()
    mirrored.conj()[1:].add_(1j)
    return torch.view_as_real(rotated), mirrored.conj().imag


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def custom_function(x, first, second):
    return Reverse.apply(x), Reverse.apply(x @ first) * second


FUNCTIONS = [
    attention,
    complex_numbers,
    custom_function,
    dropout,
    indexing,
    losses,
    mlp,
    norms,
    unused_and_detached,
    writes_through_views,
]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_gradients(function, backend):
    check(function, *leaves((4, 4), (4, 4), (4, 4)), backend=backend, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_gradients_pass_between_stages(function, many_stages):
    check(function, *leaves((4, 4), (4, 4), (4, 4)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_symbolic_sizes(backend, many_stages):
    def step(x, weight, scale):
        y = F.layer_norm(x @ weight, weight.shape[1:]) * scale
        return (y @ weight.t()).view(-1)[1:].mean(), y

    later = [(*leaves((7, 3), (3, 9)), 0.25)]
    check(step, *leaves((5, 4), (4, 6)), 1.5, backend=backend, dynamic=True, later=later, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_autocast(backend):
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        inputs = leaves((4, 4), (4, 4), (4, 4))
        graph, expected = compiled(mlp, *inputs, backend=backend), mlp(*inputs)
        (actual,) = graph(*inputs)
    assert actual.dtype == expected.dtype
    gradients = [torch.autograd.grad(output.sum(), inputs) for output in (actual, expected)]
    assert_close(*gradients, atol=0.1, rtol=0.05)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_second_derivatives(function, many_stages):
    def penalty(graph, inputs):
        torch.manual_seed(1)
        outputs = graph(*inputs)
        total = sum(output.sin().sum() for output in outputs if output.requires_grad)
        slopes = torch.autograd.grad(total, inputs, create_graph=True, allow_unused=True)
        sum(slope.square().sum() for slope in slopes if slope is not None).backward()
        return slopes, [tensor.grad for tensor in inputs], torch.rand(1)

    def eager(*inputs):
        outputs = function(*inputs)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    inputs = leaves((4, 4), (4, 4), (4, 4))
    assert_close(penalty(compiled(function, *inputs), twins(inputs)), penalty(eager, inputs), atol=1e-3, rtol=1e-3)


def test_second_derivative_uses_the_old_value_of_a_written_input():
    def step(x, state):
        return (x.sin() * state.mul_(2).clone(),)

    (x,), state = leaves(3), torch.ones(3)
    graph = compiled(step, x, state)
    (first,), _ = graph(x, state), graph(x, state)
    assert_close(torch.autograd.grad(first.sum(), x, create_graph=True)[0], 2 * x.cos())
    assert state.tolist() == [4, 4, 4]


def batched(y, x):
    return torch.autograd.grad(y, x, torch.eye(3), is_grads_batched=True)


def vmapped(y, x):
    return torch.vmap(lambda row: torch.autograd.grad(y, x, row))(torch.eye(3))


def dual(y, x):
    with forward_ad.dual_level():
        tangent = forward_ad.make_dual(torch.ones(3), torch.arange(3.0))
        return tuple(forward_ad.unpack_dual(torch.autograd.grad(y, x, tangent)[0]))


@pytest.mark.parametrize("differentiate", [batched, vmapped, dual])
def test_backward_under_a_transform(differentiate):
    def step(x):
        return (x.sin() * x.sum() * torch.rand(3),)

    (x,), gradients = leaves(3), []
    for graph in (compiled(step, x), step):
        torch.manual_seed(1)
        gradients.append(differentiate(*graph(x), x))
    assert_close(*gradients)


@pytest.mark.parametrize("create_graph", [False, True])
def test_one_output_is_differentiable_in_another(create_graph):
    def step(x):
        features, view = x.tanh(), x[1:]
        return features, view, features.square().sum() + view.exp().sum()

    (x,) = leaves(4)
    features, view, score = compiled(step, x)(x)
    seen = []
    features.register_hook(seen.append)
    gradients = torch.autograd.grad(score, (features, view, x), create_graph=create_graph)
    assert_close(gradients, (2 * features, view.exp(), torch.autograd.grad(step(x)[2], x)[0]))
    assert_close(seen, [2 * features])


def test_outputs_are_differentiated_separately():
    a, b = leaves(3, 3)
    b.register_hook(lambda gradient: calls.append(gradient))
    calls = []
    first, second = compiled(lambda a, b: (a.sin(), b.log()), a, b)(a, b)
    first.sum().backward()
    assert b.grad is None
    assert calls == []
    second.sum().backward()
    assert_close(b.grad, 1 / b)


def test_retain_graph():
    (x,) = leaves(3)
    (y,) = compiled(lambda x: x.exp().sum(), x)(x)
    y.backward(retain_graph=True)
    y.backward()
    assert_close(x.grad, 2 * x.exp())
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("function", "written", "raises"),
    [
        (lambda x: x.sin() + 1, "input", True),
        (lambda x: (x + 1).sin(), "input", False),
        (lambda x: x.sigmoid().t(), "output", True),
        (lambda x: (x.sigmoid() + 1).t(), "output", False),
    ],
)
def test_writing_after_the_forward_raises_where_eager_does(function, written, raises, backend):
    (x,) = leaves((2, 3))
    (expected,) = torch.autograd.grad(function(x).sum(), x)
    (y,) = compiled(function, x, backend=backend)(x)
    loss = y.sum()
    (x if written == "input" else y).detach().zero_()
    if raises:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    else:
        assert_close(torch.autograd.grad(loss, x)[0], expected)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    "take", [lambda y: y, lambda y: y[1], lambda y: y.detach()], ids=["whole", "view", "no history"]
)
def test_differentiable_write_to_an_input(take, create_graph):
    def step(y, weight):
        before = (y + 1).sin()
        y.mul_(3).add_(weight).tanh_()
        return before, y * weight, y[:1]

    def run(make_graph):
        x, weight = twins(inputs)
        base = x * 2
        y = take(base)
        outputs = make_graph(y, weight)(y, weight)
        total = sum(tensor.square().sum() for tensor in (*outputs, base))
        return (
            outputs,
            y._version,
            torch.autograd.grad(total, (x, weight, y), create_graph=create_graph, allow_unused=True),
        )

    inputs = leaves((2, 3), 3)
    assert_close(run(lambda *args: compiled(step, *args)), run(lambda *args: step))


def test_write_to_one_output_reaches_the_gradient_of_its_view():
    def step(x):
        y = x * 2
        return y[0], y[:, 1]

    def run(graph):
        row, column = graph(x)
        row.mul_(5)
        return column, torch.autograd.grad(column.sum(), x)

    (x,) = leaves((2, 3))
    assert_close(run(compiled(step, x)), run(step))


def test_cheap_operators_are_computed_again():
    def step(x, weight):
        y = x @ weight
        return 0.5 * y * (1 + (0.8 * (y + 0.04 * y**3)).tanh())

    inputs = leaves((8, 4), (4, 16))
    shapes = sorted(tuple(tensor.shape) for tensor in saved_by(compiled(step, *inputs), *inputs))
    assert shapes == [(4, 16), (8, 4), (8, 16)]


def test_dropout_saves_a_byte_for_each_element():
    (x,) = leaves(100)
    assert [tensor.dtype for tensor in saved_by(compiled(lambda x: F.dropout(x, 0.5), x), x)] == [torch.bool]


def test_checkpoint_around_a_compiled_graph(many_stages):
    inputs = leaves((4, 4), (4, 4), (4, 4))
    graph, gradients = compiled(dropout, *inputs), []
    for function in (lambda *args: graph(*args)[0], dropout):
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(checkpoint(function, *inputs, use_reentrant=False).sum(), inputs))
    assert_close(*gradients)


def test_saved_tensors_are_freed_and_gradients_delivered_as_backward_goes(many_stages):
    def step(x, *weights):
        for weight in weights:
            x = (x @ weight).tanh()
        return x.sum()

    inputs, saved, alive = leaves(*[(4, 4)] * 5), [], []
    graph = compiled(step, *inputs)
    for weight in inputs[1:]:
        weight.register_hook(lambda _: alive.append(sum(reference() is not None for reference in saved)))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(weakref.ref(t)) or t, lambda t: t):
        (loss,) = graph(*inputs)
    loss.backward()
    assert alive == [7, 6, 5, 5]  # the five inputs, and the activations that are still to be used


def test_history_holds_no_cycle():
    def step(x):
        y = x.exp()
        return y.view(-1), y.sum()

    (leaf,) = leaves((2, 3))
    x = leaf * 2
    graph = compiled(step, x)
    outputs = graph(x)
    x.add_(outputs[1])
    references = [weakref.ref(tensor.untyped_storage()) for tensor in (x, *outputs)]
    gc.disable()
    try:
        del x, outputs
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize("training", [False, True])
def test_cudnn_batch_norm_is_recorded_as_the_native_one(training):
    def norm(function):
        return lambda x, weight, bias, mean, variance: function(x, weight, bias, mean, variance, training, 0.1, 1e-5)[
            :1
        ]

    inputs = [*leaves((3, 2, 4, 4), 2, 2), torch.zeros(2), torch.ones(2)]
    graph = compiled(norm(torch.cudnn_batch_norm), *inputs)
    assert_close(observe(graph, inputs), observe(norm(torch.native_batch_norm), inputs))


@pytest.mark.parametrize("is_written", [False, True])
def test_gradient_of_a_view_whose_own_view_is_returned(is_written):
    def step(x):
        outer = (x + 1).t()
        inner = outer[1:]
        return inner.mul_(2) if is_written else inner, outer

    def run(graph):
        inner, outer = graph(x)
        return torch.autograd.grad(inner.sum() + outer.square().sum(), (outer, x))

    (x,) = leaves((2, 3))
    assert_close(run(compiled(step, x)), run(step))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sin().unbind(),
        lambda x: x.sin().chunk(2)[:1],
        lambda x: x.split(1),
        lambda x: (x.sin().split(1)[0].t(),),
        lambda x: (Reverse.apply(x),),
    ],
)
def test_views_that_eager_refuses_to_write_to(function):
    x = leaves((2, 3))[0] * 1
    for graph in (function, compiled(function, x)):
        with pytest.raises(RuntimeError, match="is a view and is being modified inplace"):
            graph(x)[0].add_(1)
