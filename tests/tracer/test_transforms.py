"""`torch.func` and dual tensors inside jitted code."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import forward_ad

import framejit
from tests.helpers.differential import Differential, assert_same, outcome, scenario, traces_whole

WEIGHT = torch.linspace(-1, 1, 12).reshape(4, 3)
NET = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 3))
NETS = [torch.nn.Linear(4, 2) for _ in range(3)]


@pytest.fixture(autouse=True)
def _nothing_compiled():
    framejit.reset()


def layer(x):
    return (x @ WEIGHT).tanh()


def energy(x):
    return layer(x).square().sum()


def pulled_back(x):
    y, pull, aux = func.vjp(lambda x: (layer(x), x.sum()), x, has_aux=True)
    return y, aux, pull(y), pull(y * 2)


def with_duals(x):
    with forward_ad.dual_level():
        y = layer(forward_ad.make_dual(x, x.cos()))
        y[0] *= 2
        y = y.sub(float("inf")) * 3
        return *forward_ad.unpack_dual(y), forward_ad.unpack_dual(x).tangent


def per_sample(x):
    def loss(parameters, x, label):
        return F.cross_entropy(func.functional_call(NET, parameters, x[None]), label[None])

    parameters = {name: parameter.detach() for name, parameter in NET.named_parameters()}
    return func.vmap(func.grad(loss), (None, 0, 0))(parameters, x, x[:, :3].argmax(1))


def ensemble(x):
    state = func.stack_module_state(NETS)
    return func.vmap(lambda *state: func.functional_call(NETS[0], state, x))(*state).detach()


def writes(row):
    row = row.clone()
    row[1:] *= row[0]
    return row.unsqueeze_(0)


class Scaled(torch.autograd.Function):
    """Its rules are not the true derivatives, so using any others would show."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, factor):
        return x.exp() * factor, x.argmax()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output[0])
        ctx.save_for_forward(inputs[0])
        ctx.mark_non_differentiable(output[1])
        ctx.factor = inputs[1]

    @staticmethod
    def backward(ctx, gradient, _):
        return gradient * ctx.saved_tensors[0] * (ctx.factor + 1), None

    @staticmethod
    def jvp(ctx, tangent, _):
        return tangent * ctx.saved_tensors[0], None


class Mapped(Scaled):
    generate_vmap_rule = False

    @staticmethod
    def vmap(info, dims, x, factor):
        assert dims[1] is None and info.randomness == "error"
        y, at = Mapped.apply(x.movedim(dims[0], -1) / info.batch_size, factor + 1)
        return (y, at), (-1, None)


class Remapped(Mapped):
    @staticmethod
    def vmap(info, dims, x, factor):
        return func.vmap(lambda row: (row.sin() * factor, row.argmin()), dims[0])(x), 0


def mapped(x):
    return Mapped.apply(x, 2)[0].sum()


def scaled(x):
    return Scaled.apply(x, 2)[0].sum()


def linearized(x):
    y, push = func.linearize(lambda x, scale: {"y": layer(x) * scale}, x, x.sum())
    return y, push(x.cos(), x.mean()), push(x * x, x.max())


def tagged(x):
    """Per-sample gradients through what torch cannot map for a symbolic batch."""

    def loss(table, x, ids):
        hidden = F.layer_norm(F.embedding(ids, table, padding_idx=1) * x[:3], (3,), table[0], table[1])
        return F.cross_entropy(hidden, ids - 1, ignore_index=-1) + x.gather(0, ids).sum()

    return func.vmap(func.grad_and_value(loss), (None, 0, 0))(WEIGHT, x, x.argsort())


def same_call_on_plain_and_dual(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(x.sin() + forward_ad.make_dual(x, x.cos()).sin().sin()).tangent


WHOLE = [
    same_call_on_plain_and_dual,
    linearized,
    *(func.grad(scaled), func.vmap(scaled), func.vmap(func.grad(scaled)), func.jacfwd(scaled), func.hessian(scaled)),
    func.grad(lambda x: func.grad(scaled)(x).sum()),
    *(pulled_back, with_duals, per_sample, ensemble),
    lambda x: func.grad(energy)(x),
    lambda x: func.grad_and_value(lambda tree, k: (energy(tree["x"]) * k, x), has_aux=True)({"x": x, "y": [x * 2]}, 2),
    lambda x: func.grad(lambda a, b: energy(a * b), argnums=(1, 0))(x, x.sin()),
    lambda x: func.grad(lambda x: func.grad(energy)(x).square().sum())(x),
    lambda x: func.jvp(layer, (x,), (x.cos(),)),
    lambda x: func.jvp(lambda x: func.jvp(layer, (x,), (x,))[1], (x,), (x.cos(),)),
    lambda x: func.jvp(func.grad(energy), (x,), (x.cos(),)),
    lambda x: func.jvp(lambda y: y + (x * 0).log() * 2, (x,), (x.cos(),)),
    lambda x: func.jvp(lambda y: y * y.exp() / (x * 0).add(1), (x[1:],), (x.t().contiguous().t()[:1],)),
    lambda x: func.jvp(lambda y: y.add(float("inf")) * x, (x,), (x.cos(),)),
    lambda x: func.jacrev(layer)(x),
    lambda x: func.jacrev(layer, chunk_size=4)(x),
    lambda x: func.jacfwd(layer)(x),
    lambda x: func.hessian(energy)(x[0]),
    lambda x: func.vmap(func.jacfwd(func.jacrev(energy)))(x),
    lambda x: func.vmap(func.vmap(torch.sin), in_dims=-1, out_dims=1)(x),
    lambda x: func.vmap(lambda a, b: {"sum": a + b, "b": b}, (0, None), {"sum": 1, "b": None})(x, x[0]),
    lambda x: func.vmap(torch.cos, chunk_size=3)(x.t()),
    lambda x: func.vmap(writes)(x),
    lambda x: func.vmap(func.jacfwd(lambda row: row[1:] * writes(row)[0, 1:]), chunk_size=1)(x),
    lambda x: func.vmap(lambda row: row + torch.randn(4), randomness="different")(x),
    lambda x: func.vmap(lambda row: F.dropout(row) + torch.rand(4), randomness="same")(x),
    lambda x: func.grad(lambda x: (x * torch.tensor([1.0, 2, 3, 4])).sum() * x.sum().item())(x),
    torch.no_grad()(func.grad(energy)),
    func.vmap(func.grad(energy)),
]


@pytest.mark.parametrize("backend", ["eager", "native"])
@pytest.mark.parametrize("function", WHOLE, ids=lambda f: f"{f.__name__}{f.__code__.co_firstlineno}")
def test_compiles_whole(function, backend):
    traces_whole(function, torch.randn(2, 4), backend=backend)
    assert backend == "eager" or framejit.stats().kernels


@pytest.mark.parametrize(
    "function",
    [per_sample, tagged, func.vmap(func.jacrev(layer)), func.vmap(func.hessian(energy)), func.jacrev(layer)],
)
@pytest.mark.skipif(torch.__version__ < "2.13", reason="more of its rules for vmap fix the batch size")
def test_batch_sizes_share_one_graph(function):
    run = Differential(function, backend="native", fullgraph=True)
    for size, new_graphs in ((2, 1), (5, 1), (7, 0), (11, 0)):
        run.check(torch.randn(size, 4), new_graphs=new_graphs)


def test_a_jacobian_of_several_results():
    run = Differential(lambda x: func.jacrev(lambda x: (layer(x), x.sum()), chunk_size=3)(x * 2), backend="native")
    run.check(torch.randn(2, 4))
    assert torch.__version__ < "2.13" or not run.break_kinds  # older versions keep the offsets in a tensor


def test_a_rule_that_fixes_the_batch_size_compiles_for_each():
    run = Differential(func.vmap(lambda row: F.group_norm(row[None], 2)), backend="aten", fullgraph=True)
    for size in (2, 3, 5):
        run.check(torch.randn(size, 4), new_graphs=1)


def test_a_negative_index_is_refused_at_any_batch_size():
    run = Differential(func.vmap(lambda row, at: row.gather(0, at)), backend="native", dynamic=True)
    assert isinstance(run.check(torch.randn(3, 4), torch.tensor([[0, 1], [2, -1], [3, 3]])), RuntimeError)


def test_a_large_batch_without_a_rule_is_not_unrolled():
    run = Differential(lambda x: func.vmap(lambda row: torch.histc(row, 3, 0, 1))(x * 2))
    run.check(torch.rand(2000, 4))
    assert run.break_kinds == ["tensor-operator"]


@scenario
def test_a_later_backward_goes_through_transforms(wrap):
    NET.zero_grad()
    wrap(lambda x: func.vmap(func.jacrev(NET))(x).square().sum())(torch.randn(3, 4)).backward()
    assert not framejit.stats().fallbacks
    return [parameter.grad for parameter in NET.parameters()]


@scenario
def test_a_write_to_an_argument(wrap):
    x = torch.randn(3, 4)
    return wrap(func.vmap(lambda row: row.mul_(2).sum()))(x), x


def test_a_break_inside_leaves_the_whole_transform_to_eager():
    def inner(row, seen):
        seen.append(1)
        framejit.graph_break()
        return energy(row)

    def step(x, seen):
        return func.vmap(func.grad(lambda row: inner(row, seen)))(x * 2) + 1

    run = Differential(step)
    run.check(torch.randn(3, 4), [], new_graphs=2)
    (cause,) = framejit.report(run.jitted).breaks
    assert (cause.kind, cause.lineno) == ("explicit", inner.__code__.co_firstlineno + 2)


def test_a_pullback_that_is_returned_is_real():
    x = torch.randn(2, 4)
    jitted = framejit.jit(lambda x: func.vjp(layer, x * 2))
    (y, pull), (expected, expected_pull) = jitted(x), func.vjp(layer, x * 2)
    assert_same((y, pull(y)), (expected, expected_pull(expected)))
    assert [cause.kind for cause in framejit.report(jitted).breaks] == ["derivative"]


@pytest.mark.parametrize(
    "function",
    [
        func.vmap(lambda row: Mapped.apply(row, 2), 1),
        func.vmap(func.vmap(mapped)),
        func.vmap(func.grad(mapped)),
        lambda x: func.grad(lambda x: func.vmap(mapped)(x).sum())(x).contiguous(),
        func.vmap(func.jacfwd(mapped)),
        func.vmap(lambda x: func.vmap(lambda y: mapped(x) * y)(x)),
        lambda x: func.vmap(lambda y: mapped(x) * y)(x),
        func.vmap(func.grad(lambda row: Remapped.apply(row, 2)[0].sum())),
    ],
)
def test_a_functions_own_vmap_rule(function):
    run = Differential(function, fullgraph=True, backend="aten")
    for rows, needs_gradients in ((3, False), (3, True), (5, False), (6, False)):
        run.check(torch.randn(rows, 4, requires_grad=needs_gradients))
    assert run.stats.graphs > 0


def caught(x):
    try:
        return func.vmap(lambda row: row.nope)(x)
    except AttributeError:
        return x * 2


def test_an_exception_leaves_its_levels():
    traces_whole(caught, torch.randn(2, 4), backend="native")


@pytest.mark.parametrize("backend", ["eager", "native"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: func.vmap(lambda row: row.item())(x),
        lambda x: func.vmap(lambda row: row + torch.rand(4))(x),
        lambda x: func.vmap(torch.add)(x, x.t()),
        lambda x: func.vmap(lambda row: torch.zeros(4).add_(row))(x),
        lambda x: func.vmap(lambda row: row[(row.sum() * 0 + 9).long()[None]])(x),
        lambda x: func.jvp(lambda x: x[(x.sum() * 0 + 9).long()[None]], (x,), (x,)),
        lambda x: func.grad(layer)(x),
        lambda x: func.grad(lambda x, k: energy(x), 1)(x, 2),
        lambda x: func.grad(lambda y: energy(y * x.clone().requires_grad_()))(x),
        lambda x: func.grad(lambda y: x.add_(y).sum())(x * 2),
        lambda x: func.grad(lambda x: torch.utils.checkpoint.checkpoint(energy, x, use_reentrant=False))(x),
    ],
)
def test_errors_are_eagers(function, backend):
    x = torch.randn(2, 4)
    expected = outcome(function, x)
    assert expected[0] == "raised"
    assert_same(outcome(framejit.jit(function, backend=backend), x), expected)
    assert not torch._C._are_functorch_transforms_active()
    with forward_ad.dual_level():
        pass


def test_transforms_do_not_load_torchs_compiler():
    call = "framejit.jit(torch.func.vmap(torch.func.jacrev(lambda x: x.sin())))(torch.ones(2, 3))"
    program = f"import sys, torch, framejit; {call}; print('torch._dynamo' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "False\n"
