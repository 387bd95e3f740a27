"""Small idioms of real code, which must not break a graph or keep recompiling it."""

import copy
import math
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable

import framejit
from tests.helpers.differential import Differential, assert_same, scenario, traces_whole

LAYER = nn.Linear(3, 3).requires_grad_(False)
BY_NAME, LAYERS, PROXY = weakref.WeakValueDictionary(a=LAYER), weakref.WeakSet([LAYER]), weakref.proxy(LAYER)
LOCK, REENTRANT = threading.Lock(), threading.RLock()


def locked(x):
    with LOCK, REENTRANT:
        return x + LOCK.locked()


def filled_in_numpy(x):
    scales = np.zeros(3, dtype=np.float32)
    for position, scale in enumerate(np.linspace(0, 1, 3)):
        scales[position] = scale
    scales *= 2
    return x * torch.from_numpy(scales)


IDIOMS = {
    "variable": lambda x: Variable(x) + Variable(x * 2, requires_grad=True),
    "sizes": lambda x: torch.FloatTensor(2, 3).fill_(1) + torch.LongTensor(x.size()).zero_() + len(torch.Tensor()),
    "data": lambda x: torch.FloatTensor(x) + torch.DoubleTensor((1, 2, 3)) + torch.LongTensor(range(3)),
    "addresses": lambda x: x + (x.data_ptr() == x[0].data_ptr()) + 2 * (x.data_ptr() == x[1].data_ptr()),
    "new addresses": lambda x: ((y := x * 2).data_ptr() == y.t().data_ptr(), y.data_ptr() != x.data_ptr(), y),
    "masked": lambda x: [getattr(torch.masked, name)(x, 1, mask=x > 0) for name in ("sum", "mean", "amax", "softmax")],
    "locks": locked,
    "weak": lambda x: weakref.ref(LAYER)()(x) + BY_NAME["a"](x) + (LAYER in LAYERS),
    "new weak": lambda x: (lambda y: weakref.ref(y)() + (weakref.ref(y) is weakref.ref(y)))(x * 2),
    "subclasses": lambda x: x + (nn.LazyLinear in nn.Linear.__subclasses__()),
    "deep copies": lambda x: copy.deepcopy({"a": x, "b": [y := x.t() * 2, y]})["b"][0].add_(y),
    "proxy": lambda x: PROXY(x) + PROXY.bias + isinstance(PROXY, nn.Linear),
    "numpy numbers": lambda x: x * np.mean([1.0, 2.0]) * np.clip(5, 0, 1) + np.cumsum([1, 2])[1],
    "numpy arrays": lambda x: x[:, np.array([0, 2, 1])].permute(*np.argsort([1, 0])).t() + torch.tensor(np.eye(3)[0]),
    "numpy writes": filled_in_numpy,
}


@pytest.mark.parametrize("name", IDIOMS)
def test_it_is_one_graph(name):
    traces_whole(IDIOMS[name], torch.arange(6.0).view(2, 3))


def test_addresses_of_inputs_are_compared_on_each_call():
    run, x = Differential(lambda a, b: a + 1 if a.data_ptr() == b.data_ptr() else a + b * 3), torch.ones(2)
    run.check(x, x.view(2))
    run.check(x, x.clone())


def test_an_array_and_its_tensor_share_memory():
    def fill(x):
        array = np.zeros(3)
        tensor = torch.from_numpy(array).add_(1)
        array[0] += 5
        return x + tensor, array.tolist()

    Differential(fill).check(torch.ones(3))


def test_each_call_gets_an_array_of_its_own():
    jitted = framejit.jit(lambda x: (x + 1, np.zeros(2)), backend="eager")
    jitted(torch.ones(1))[1][0] = 7
    assert jitted(torch.ones(1))[1].tolist() == [0, 0]


@scenario
def test_assigning_to_data(wrap):
    model, average = nn.Linear(3, 3), nn.Linear(3, 3)
    earlier = average.weight.detach()

    @wrap
    def step(x):
        model.weight.data *= x[0] > 0
        model.bias.data = model.bias.data.clamp(-0.1, 0.1)
        loss = model(x).square().sum()
        for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
            mean.data = 0.9 * mean.data
            mean.data += 0.1 * weight.data
        return loss

    for _ in range(2):
        step(torch.arange(6.0).view(2, 3)).backward()
    assert framejit.stats().breaks == 0
    return earlier, [*average.parameters()], [(weight, weight.grad) for weight in model.parameters()]


def warns(x, level):
    warnings.warn(f"level {level}", FutureWarning, stacklevel=level)
    return x.sin()


def calls_what_warns(x):
    x = warns(x, 1) + warns(x, 2) + warns(x, 3) + nn.functional.softmax(x) + SOFTMAX(x)
    return F.upsample(x[None, None], scale_factor=2)


SOFTMAX = nn.Softmax()


@pytest.mark.parametrize("action", ["always", "default", "ignore"])
def test_warnings_are_eagers(action):
    jitted, seen = framejit.jit(calls_what_warns, backend="eager", fullgraph=True), []
    for function in (calls_what_warns, jitted):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter(action)
            for _ in range(3):
                function(torch.ones(2))
        seen.append([(str(each.message), each.category, each.filename, each.lineno) for each in caught])
    assert seen[1] == seen[0] and bool(seen[0]) == (action != "ignore")
    assert framejit.stats(jitted).graphs == 1


@scenario
def test_a_warning_that_is_an_error_is_raised_in_its_turn(wrap):
    @wrap
    def step(x):
        try:
            warns(x.add_(1), 1).add_(1)
            x.add_(10)
        except FutureWarning:
            x.neg_()
        return x

    results = []
    for action in ("ignore", "error"):
        with warnings.catch_warnings():
            warnings.simplefilter(action, FutureWarning)
            results.append(step(torch.ones(1)))
    return results


@scenario
def test_traced_code_sees_the_warnings_that_it_records(wrap):
    @wrap
    def count(x):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return warns(x, 1), len(caught)

    return count(torch.ones(1)), count(torch.ones(1))


def with_a_new_hook(model, x):
    seen = []
    handle = model[0].register_forward_hook(lambda module, args, output: seen.append(output))
    result = model(x)
    handle.remove()
    return result, seen


@pytest.mark.parametrize("is_inside", [False, True])
def test_hooks_that_are_registered_again_compile_twice(is_inside):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.ReLU()), torch.ones(3)
    jitted = framejit.jit(with_a_new_hook if is_inside else model, backend="eager", fullgraph=True)
    for _ in range(20):
        assert_same(jitted(model, x) if is_inside else with_a_new_hook(jitted, x), with_a_new_hook(model, x))
    assert framejit.stats(jitted).graphs == 2 and not model[0]._forward_hooks


def test_deep_copies_of_tensors_share_memory_as_their_originals_do():
    def change_copy(x, y):
        first, second = copy.deepcopy([x, y])
        return first.add_(1), second * 1

    jitted, x = framejit.jit(change_copy, backend="eager"), torch.ones(2)
    for y in (torch.ones(2), x.view(2), torch.ones(3)[1:], x):
        torch.testing.assert_close(jitted(x, y), change_copy(x, y))


def test_a_weak_reference_does_not_keep_a_new_tensor_alive():
    def refer(x):
        kept, dropped = x + 1, weakref.ref(x + 2)
        return kept, weakref.ref(kept), dropped

    kept, alive, dead = framejit.jit(refer, backend="eager", fullgraph=True)(torch.ones(2))
    assert alive() is kept and dead() is None
    assert framejit.jit(lambda x: weakref.ref(x + 1)(), backend="eager")(torch.ones(2)) is None


def test_deepcopy_compiles_once_for_each_pattern_of_aliases():
    run, shared = Differential(lambda x, state: (x + 1, copy.deepcopy(state)), fullgraph=True), [1]
    for number in range(20):
        run.check(torch.ones(1), {"a": [1], "b": [number]}, new_graphs=int(number == 0))
    run.check(torch.ones(1), {"a": shared, "b": shared}, new_graphs=1)


def test_keys_that_change_are_still_told_apart():
    def tally(x, table, first, second):
        table[first] = table.get(first, 0) + 1
        table[second] = table.get(second, 0) + 10
        return x + table.pop(3, 0), [*table.items()]

    run = Differential(tally)
    for first, second in [(0, 1), (1, 2), (4, 5), (5, 5), (3, 6), (6, 3), (7, 9), (9, 8)]:
        run.check(torch.ones(1), {9: 100}, first, second)


def test_an_array_from_outside_is_an_input_of_the_graph():
    def convert(x, array, rows):
        shared, own = torch.from_numpy(array), torch.tensor(array)
        shared.add_(1)
        x[rows, 0] = 2
        return x[rows] + torch.as_tensor(array, dtype=torch.float32), own, torch.FloatTensor(array), shared * 2

    run = Differential(convert, backend="native", fullgraph=True)
    for step in range(2):
        array = np.arange(6.0).reshape(3, 2).T + step
        run.check(torch.randn(4, 3), array, np.array([step, 3]), new_graphs=1 - step)


def test_a_tensor_of_an_array_shares_its_memory_unless_eager_refuses():
    convert, array = framejit.jit(lambda array: (torch.from_numpy(array), torch.ones(1) + 1)[0]), np.zeros(2)
    convert(array).fill_(3)
    assert array.tolist() == [3, 3]
    with pytest.raises(ValueError, match="negative"):
        convert(array[::-1])


def test_resizing_a_new_empty_tensor():
    def fill(x):
        noise = x.new()
        noise.resize_(x.size(0), 2).fill_(1)
        return noise, torch.Tensor().resize_as_(x).zero_() + x

    traces_whole(fill, torch.ones(3), backend="native")


def test_tensors_where_python_wants_numbers():
    def scale(x):
        return x / math.sqrt(x.abs().sum()) + math.exp(x[0]), torch.Tensor([x.sum(), 1, x.mean()])

    traces_whole(scale, torch.randn(3), backend="native")
    traces_whole(lambda x: x + (torch.__version__ >= "1.2"), torch.ones(1))


def test_einops_keeps_sizes_symbolic():
    einops = pytest.importorskip("einops")
    run = Differential(lambda x: einops.rearrange(x * 2, "b (t k) c -> (b t) (k c)", k=4).softmax(-1))
    for length in range(2, 12):
        run.check(torch.randn(2, 4 * length, 3))
    assert run.stats.graphs <= 3 and not run.break_kinds
