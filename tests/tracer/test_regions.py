"""Python's loops and branches on data stay inside the graph, and do what they do in eager."""

import copy
import re
import signal

import pytest
import torch
import torch.nn.functional as F

import framejit
from tests.helpers.differential import Differential, assert_same
from tests.helpers.hand_kernels import threads


def regions_of(jitted):
    return [kind for graph in framejit.report(jitted).graphs for kind, _ in graph.regions]


def rand(*shape, grad=False, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_(grad)


def keeps(kinds, function, *args, also=(), backend="native", **options):
    """One graph, with regions of just these kinds, does for the arguments and for those in `also`."""
    run = Differential(function, backend=backend, **options)
    for arguments in (args, *also):
        run.check(*arguments)
    assert (sorted(set(regions_of(run.jitted))), run.stats.graphs, run.stats.breaks) == (kinds.split(), 1, 0)
    return run


def same_gradients(function, *args, kinds="loop", unused=(), backend="native", **options):
    jitted, observed = framejit.jit(function, backend=backend, **options), []
    for callee in (function, jitted):
        torch.manual_seed(0)
        arguments = copy.deepcopy(args)
        results = callee(*arguments)
        results = results if isinstance(results, tuple) else (results,)
        sum(
            x.sin().sum() for at, x in enumerate(results) if getattr(x, "requires_grad", False) and at not in unused
        ).backward()
        observed.append((results, [x.grad for x in arguments if isinstance(x, torch.Tensor)]))
    assert_same(observed[1], observed[0])
    assert sorted(set(regions_of(jitted))) == kinds.split()
    return jitted


def advantages(rewards, values, done):
    result, last = torch.zeros_like(rewards), 0
    for t in reversed(range(len(rewards))):
        alive = 1.0 - done[t]
        result[t] = last = rewards[t] + 0.99 * values[t + 1] * alive - values[t] + 0.9 * alive * last
    return result


def over_rows(xs, w):
    h, outs = xs.new_zeros(xs.shape[1:]), []
    for x in xs:
        h = torch.tanh(x + h @ w)
        outs.append(h)
    return torch.stack(outs, 1), h


def zipped(xs, w):
    total, state = xs[0] * 0, (xs[0], xs[1])
    for i, (x, y) in enumerate(zip(xs, xs[3:] @ w, strict=False), 1):
        state = state[1] * 0.5, state[0] + x
        total += state[0] * y / i
    return total, i


def reads_its_own_output(xs, w):
    out = xs.clone()
    for t in range(1, len(xs), 1):
        out[t] += 0.5 * out[t - 1]
    return out @ w


def reads_the_latest_item(xs, w):
    path = [xs[0]]
    for t in range(2, len(xs)):
        path.append(torch.sin(path[-1] @ w / 4) + xs[t])
    return torch.cat(path[::-1], dim=-1), path[-1] + 1


def inserts(xs, w):
    returns, state = [], {"sum": xs[0] * 0}
    for t in range(len(xs) - 1, -1, -1):
        state["sum"] = xs[t] + 0.9 * state["sum"] @ w.softmax(0)
        returns.insert(0, state["sum"])
    return torch.stack(returns)


def layered(xs, w):
    hs = [xs[0] * 0, xs[0] * 0]
    for t in range(len(xs)):
        x = xs[t]
        for layer in range(2):
            hs[layer] = x = torch.tanh(x @ w + hs[layer])
    return torch.stack(hs)


def comprehension(xs, w):
    return torch.stack([(x @ w).sum() for x in xs])


def writes_columns(xs, w):
    out, h = xs.new_empty(2, len(xs), 3), xs[0]
    for t in range(len(xs)):
        h = torch.tanh(h @ w + xs.transpose(0, 1)[:, t])
        out[:, t] = h
    return out


def with_dropout(xs, w):
    h = xs[0]
    for x in xs:
        h = F.dropout(torch.tanh(h @ w), 0.2) + x * torch.rand(3)
    return h


def discounts(xs, w):
    total, discount = xs[0] * 0, 1.0
    for x in xs:
        total, discount = total + discount * (x @ w) / (1 + x.abs().max().item()), discount * 0.9
    return total


LOOPS = [over_rows, zipped, reads_its_own_output, reads_the_latest_item, inserts, layered, comprehension]
LOOPS += [writes_columns, with_dropout, discounts]


@pytest.mark.parametrize("function", [zipped, reads_its_own_output, writes_columns])
def test_a_long_loop_is_one_region(function):
    keeps("loop", function, rand(70, 2, 3), rand(3, 3))


@pytest.mark.parametrize("function", LOOPS)
def test_its_backward_is_too(function):
    same_gradients(function, rand(70, 2, 3, grad=True), rand(3, 3, grad=True))


@pytest.mark.parametrize("backend", ["native", "aten"])
def test_a_reversed_range(backend):
    keeps("loop", advantages, rand(80, 4), rand(81, 4), (rand(80, 4) > 1).double(), backend=backend)
    same_gradients(over_rows, rand(70, 2, 3, grad=True), rand(3, 3, grad=True), backend=backend)


def test_one_graph_serves_every_length():
    run = Differential(over_rows, backend="native")
    for length, new_graphs in ((70, 1), (90, 1), (9, 0), (2, 0), (300, 0)):
        run.check(rand(length, 2, 3), rand(3, 3), new_graphs=new_graphs)
    same_gradients(over_rows, rand(20, 2, 3, grad=True), rand(3, 3, grad=True), dynamic=True)


def test_nested_loops():
    def triangle(x):
        out = torch.zeros_like(x)
        for i in range(len(x)):
            total = x[i, i] * 0
            for j in range(i + 1):
                total = total * 0.5 + x[i, j]
            out[i, i] = total
        return out

    assert regions_of(keeps("loop", triangle, rand(70, 70)).jitted) == ["loop", "loop"]


def conjugate_gradient(a, b):
    x, r, p, rs, steps = torch.zeros_like(b), b, b, b @ b, 0
    while rs.sqrt() > 1e-9:
        ap = a @ p
        x, r = x + rs / (p @ ap) * p, r - rs / (p @ ap) * ap
        p, rs = r + (r @ r) / rs * p, r @ r
        steps += 1
    return x, steps


def test_while_on_a_tensor():
    a = rand(6, 6) @ rand(6, 6).T + torch.eye(6)
    keeps("branch loop", conjugate_gradient, a, rand(6), also=[(a, rand(6) * 0), (a * 0 + torch.eye(6), rand(6))])


def halves(x):
    x = x * 1
    while True:
        x = torch.sin(x) * 0.6
        if x.abs().max().item() < 0.01:
            break
    return x


def stops_early(xs, limit):
    total, seen = xs[0] * 0, []
    for t, x in enumerate(xs):  # noqa: B007
        total = total + x.abs()
        seen.append(total * 2)
        if total.sum() > limit:
            break
    else:
        total = -total
    return total * t, torch.stack(seen)


def skips(xs, limit):
    total, count = xs[0] * 0, 0
    for t in range(len(xs)):
        if xs[t].sum() < 0 or t % 5 == 0:
            continue
        total, count = total + xs[t] * limit, count + 1
    return total, count


def test_break_and_continue():
    keeps("loop", halves, rand(4), also=[(rand(4) / 1000,)])
    limits = [(rand(10, 3), torch.tensor(limit)) for limit in (9.0, 0.0, 1e3)]
    keeps("branch loop", stops_early, *limits[0], also=limits[1:])
    keeps("branch loop", skips, rand(70, 3), torch.tensor(2.0))


def test_gradients_of_loops_that_end_on_data():
    same_gradients(halves, rand(4, grad=True))
    same_gradients(stops_early, rand(10, 3, grad=True), torch.tensor(9.0), kinds="branch loop")


def chooses(x, w):
    if x.sum() > 0 and (x > -5).all():
        y, scale = x @ w, 2
    elif x.sum().item() < -100:
        return x * w.sum(), 0
    else:
        y, scale = x.sin() * w[0], 3
    return y * scale + (x.cos() if y.mean() > 0 else x * 3), scale


def test_branches():
    x, w = rand(2, 3).abs(), rand(3, 3)
    keeps("branch", chooses, x, w, also=[(-x, w), (-1000 * x, w)])


@pytest.mark.parametrize("sign", [1, -1])
def test_gradients_of_a_branch(sign):
    def function(x, w):
        return (x @ w).tanh() if x.sum() > 0 else x.exp() * w[0]

    same_gradients(function, (rand(2, 3).abs() * sign).requires_grad_(), rand(3, 3, grad=True), kinds="branch")


def test_only_the_way_taken_runs():
    def function(x, index):
        if index.max() < len(x):
            return x[index] + torch.rand(2)
        return x[:2] * 2

    keeps("branch", function, rand(3), torch.tensor([0, 2]), also=[(rand(3), torch.tensor([0, 9]))])


def test_experts_without_tokens():
    def mixture(x, weights, chosen):
        out = torch.zeros_like(x)
        for expert in range(3):
            (tokens,) = torch.where(chosen == expert)
            if tokens.numel() == 0:
                continue
            out.index_add_(0, tokens, x[tokens] @ weights[expert])
        return out

    x, weights = rand(4, 3), rand(3, 3, 3)
    keeps("branch", mixture, x, weights, torch.tensor([0, 2, 2, 0]), also=[(x, weights, torch.tensor([1, 1, 0, 2]))])


def test_a_way_that_raises():
    def function(x):
        if x.isnan().any():
            raise ValueError(f"NaN in {x.shape}")
        return x * 2

    run = keeps("", function, rand(3))
    assert isinstance(run.check(rand(3) * torch.nan), ValueError)


def test_a_failure_on_a_late_trip_leaves_the_earlier_trips_done_once():
    def function(counts, indices):
        for t in range(len(indices)):
            counts[indices[t : t + 1]] += torch.rand(1)
        return counts.sum()

    indices = torch.arange(400) % 5
    run = keeps("loop", function, torch.zeros(5), indices)
    assert isinstance(run.check(torch.zeros(5), indices.index_fill(0, torch.tensor(300), 9)), IndexError)


def may_return_its_argument(x, xs):
    if x.sum() > 0:
        x = x * 2
    return x


def writes_to_either(x, xs):
    y = x * 2 if x.sum() > 0 else x
    y += 1
    return x * 1


def compares_identity(x, xs):
    y = x * 2 if x.sum() > 0 else x
    return x + (y is x)


def keeps_the_last_row(x, xs):
    for row in xs:
        x = x + row
    row += 1
    return x


def returns_the_list(x, xs):
    return [x + row for row in xs]


def appends_one_tensor(x, xs):
    outs = []
    for row in xs:
        x += row
        outs.append(x)
    return torch.stack(outs)


def writes_before_stacking(x, xs):
    outs = []
    for row in xs:
        outs.append(row)
        x = x + row
    xs += 1
    return torch.stack(outs)


def counts_its_list(x, xs):
    outs = []
    for row in xs:
        outs.append(row * len(outs))
    return torch.stack(outs)


def advances_another_iterator(x, xs):
    scales = iter([1, 2, 3] * 30)
    for row in xs:
        x = x + row * next(scales)
    return x


def outgrows_64_bits(x, xs):
    n = 1
    for row in xs:
        x, n = x + row, n * 3
    return x, n


@pytest.mark.parametrize(
    "function",
    [
        may_return_its_argument,
        writes_to_either,
        compares_identity,
        keeps_the_last_row,
        returns_the_list,
        appends_one_tensor,
        writes_before_stacking,
        counts_its_list,
        advances_another_iterator,
        outgrows_64_bits,
    ],
)
def test_what_a_region_cannot_hold_is_traced_without_one(function):
    run = Differential(function, backend="aten")
    for sign in (1, -1):
        run.check(rand(3).abs() * sign, rand(66, 3))
    assert regions_of(run.jitted) == []


def test_a_weight_that_only_an_unused_result_needs_gets_no_gradient():
    def function(xs, w):
        h, outs = xs[0], []
        for x in xs:
            h = torch.tanh(h + x)
            outs.append(((h @ w) * 0).sqrt())
        return h, torch.stack(outs)

    same_gradients(function, rand(70, 2, 3, grad=True), rand(3, 3, grad=True), unused=[1])


def test_other_backends_get_no_regions():
    run = Differential(over_rows, backend=lambda module, inputs: module.forward)
    run.check(rand(70, 2, 3), rand(3, 3))
    assert regions_of(run.jitted) == []


def test_explain_names_rolled_loops_and_why_others_are_not():
    line = over_rows.__code__.co_firstlineno + 2
    assert re.search(
        rf"rolled loops +\S*test_regions.py:{line}", str(framejit.explain(over_rows, rand(70, 2, 3), rand(3, 3)))
    )
    assert "it reads a list that it adds to" in str(
        framejit.explain(framejit.jit(counts_its_list, backend="aten"), rand(3), rand(66, 3))
    )


def test_a_recompile_after_a_break_is_named_after_a_variable():
    def function(xs):
        first, second = framejit.disable(tuple)(xs)
        return first + second

    run = Differential(function)
    run.check([rand(2), rand(2)])
    run.check([rand(2).float(), rand(2)], recompiles_on="first.dtype")


@pytest.mark.parametrize("step", [lambda x: x + 1, lambda x: x + torch.rand(())])
@pytest.mark.parametrize("backend", ["aten", "native"])
def test_a_signal_stops_an_endless_loop_and_no_write_shows(step, backend):
    def function(x, limit):
        while x[0] != limit:
            x.copy_(step(x))

    def time_out(*_):
        raise TimeoutError

    jitted, x = framejit.jit(function, backend=backend), torch.zeros(2, dtype=torch.float64)
    jitted(x, torch.tensor(0.0))
    earlier = signal.signal(signal.SIGVTALRM, time_out)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
    try:
        with pytest.raises(TimeoutError):
            jitted(x, torch.tensor(-1.0))
    finally:
        signal.signal(signal.SIGVTALRM, earlier)
    assert "loop" in regions_of(jitted) and x.tolist() == [0, 0]


def test_threads_share_the_kernels_of_a_loop_that_ends_on_data():
    def function(x, w, index):
        x = x @ w
        while x.abs().max() > 1e-3:
            x = (x @ w)[index].tanh()
        return x

    x, w, index = rand(64, 96), rand(96, 96) / 30, torch.arange(64).flip(0)
    with threads(2):
        run = keeps("branch loop", function, x, w, index)
        assert isinstance(run.check(x, w, index + 1), IndexError)


def test_a_generous_limit_takes_no_memory():
    def function(x):
        seen = []
        for _ in range(10**9):
            seen.append(x := x.sin() / 2)
            if x.abs().max() < 1e-3:
                break
        return torch.stack(seen)

    same_gradients(function, rand(50, grad=True))


def test_a_derivative_through_a_loop_unrolls_it():
    def function(xs):
        x = y = xs[0].detach().requires_grad_()
        for row in xs:
            y = (y + row).sin()
        return torch.autograd.grad(y.sum(), x)[0]

    keeps("", function, rand(64, 2), backend="aten")


def test_a_loop_in_a_handler_and_second_derivatives():
    def handles(xs, w):
        try:
            raise KeyError
        except KeyError:
            for x in xs:
                w = w + x
        return w

    Differential(handles, backend="aten").check(rand(64, 3), rand(3))
    xs, w, penalties = rand(70, 2, 3), rand(3, 3, grad=True), []
    for function in (over_rows, framejit.jit(over_rows)):
        (gradient,) = torch.autograd.grad(function(xs, w / 4)[0].sum(), w, create_graph=True)
        penalties.append(torch.autograd.grad(gradient.square().sum(), w))
    assert_same(*penalties)


def overwrites(xs):
    for x in xs:
        root = x.sqrt()
    return root * 1


def takes_the_last_item(xs):
    roots = [x.sqrt() for x in xs]
    return roots[-1] * 1


def lags(xs):
    earlier = latest = xs[-1] * 1
    for x in xs:
        earlier, latest = latest, x.sqrt()
    return earlier * 1


def alternates(xs):
    first, second = xs[0].sqrt(), xs[-1] * 1
    for x in xs:
        first, second = second * x.cos(), first * 1
    return second * 1


@pytest.mark.parametrize("function", [overwrites, takes_the_last_item, lags, alternates])
def test_a_trip_whose_result_is_unused_spreads_no_nan(function):
    xs = rand(70, 3).abs().index_fill(0, torch.tensor([0, 1, 30]), 0).requires_grad_()
    same_gradients(function, xs, backend="aten")


def test_a_branch_may_pass_on_an_argument():
    def function(x):
        if x.sum() > 0:
            x = x.sin()
        return x * x.scale if hasattr(x, "scale") else x * 1

    x = -rand(3).abs()
    run = keeps("branch", function, x, also=[(-x,)], backend="aten")
    x.scale = 3
    run.check(x)


def counts_by_data(xs, count):
    h = xs[0] * 1
    for t in range(count.item()):
        h = h.sin() + xs[t]
    return h


def test_a_count_that_depends_on_data():
    xs, counts = rand(9, 3), [torch.tensor(count) for count in (9, 1, 0, -2)]
    run = keeps("branch loop", counts_by_data, xs, counts[0], also=[(xs, count) for count in counts])
    assert isinstance(run.check(xs, torch.tensor(10)), IndexError)
    same_gradients(counts_by_data, rand(9, 3, grad=True), counts[0], kinds="branch loop", backend="aten")


def counts_up(xs):
    h, t = xs[0], 0
    while t < len(xs):
        h, t = h.sin() + xs[t], t + 1
    return h, t


def counts_down(xs):
    t, outs = len(xs) - 1, []
    while t >= 0:
        outs.append(xs[t] * 2)
        t -= 2
    return torch.stack(outs), t


def adds_up_time(xs):
    h, time = xs[0], 0.0
    while time < 2.7:
        h, time = h.sin() + time, time + 0.01
    return h, time


@pytest.mark.parametrize("function", [counts_up, counts_down, adds_up_time])
def test_while_on_plain_numbers(function):
    run = Differential(function, backend="aten")
    for length in (20, 30, 41, 50):
        run.check(rand(length, 2))
    assert "loop" in regions_of(run.jitted) and (run.stats.graphs, run.stats.breaks) == (2, 0)


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.h, self.steps = rand(3), 0
        self.register_buffer("mean", rand(3))


def test_a_loop_assigns_attributes():
    def function(module, xs, count):
        for t in range(count):
            module.h = torch.tanh(module.h + xs[t])
            module.mean = module.mean * 0.9 + module.h
            module.steps += 1

    keeps("loop", function, Stateful(), rand(70, 3), 70, backend="aten")
    run = Differential(function, backend="aten")
    assert isinstance(run.check(Stateful(), rand(70, 3), 75), IndexError)


def test_an_attribute_that_only_a_late_trip_assigns():
    def function(module, xs):
        for t in range(len(xs)):
            module.h = module.h + xs[t]
            if t == 5:
                module.early = module.h * 1

    keeps("", function, Stateful(), rand(64, 3), backend="aten")


def test_a_state_that_the_body_only_overwrites_has_its_gradient_after_one_trip():
    def overwrite(fuel, b, h):
        b, h, fuel = b * 1, h * 1, fuel * 1
        while fuel > 0.5:
            fuel, h = fuel - 1, b * 0.9
        return h * 1

    jitted = framejit.jit(overwrite, fullgraph=True)
    for trips in range(4):
        gradients = []
        for function in (jitted, overwrite):
            b, h = (torch.ones(3, requires_grad=True) for _ in range(2))
            function(torch.tensor(float(trips)), b, h).sum().backward()
            gradients.append([b.grad, h.grad])
        torch.testing.assert_close(*gradients)
    assert "loop" in regions_of(jitted)


def if_positive(state, count):
    if count > 0:
        state.add_(1)


def so_many_times(state, count):
    for _ in range(count.item()):
        state.add_(1)


def on_some_trips(state, count):
    for trip in range(70):
        if count > trip:
            state[trip % 3] = trip


def through_data(state, count):
    if count > 0:
        state.data.add_(1)


@pytest.mark.parametrize("function", [if_positive, so_many_times, on_some_trips, through_data])
@pytest.mark.parametrize("backend", ["aten", "native"])
def test_an_input_counts_as_written_only_if_it_is(function, backend):
    jitted = framejit.jit(function, backend=backend, fullgraph=True)
    for count in (2, 0, 1):
        seen = []
        for callee in (function, jitted):
            callee(state := torch.ones(3), torch.tensor(count))
            seen.append((state, state._version > 0))
        assert_same(seen[1], seen[0])
    assert regions_of(jitted)


@pytest.mark.parametrize("function", [if_positive, on_some_trips])
def test_a_large_input_is_not_copied_for_a_region(function):
    run = Differential(function, backend="native")
    run.check(torch.ones(1 << 10, 1 << 9), torch.tensor(2))
    assert not regions_of(run.jitted)


def test_a_large_tensor_is_not_copied_to_pass_it_on():
    def rescaled(x, excess):
        if excess > 0:
            x = x / excess
        return x[0] * 2

    keeps("branch", rescaled, torch.ones(8, 8), torch.tensor(-1.0))
    framejit.reset()
    run = Differential(rescaled, backend="native")
    run.check(torch.ones(1 << 9, 1 << 9), torch.tensor(-1.0))
    assert not regions_of(run.jitted)
