import math
import operator
import random

import pytest
import torch
import torch.nn.functional as F

from framejit.shapes import CannotInfer, NeedsData, ShapeContext, probes


class Trace:
    """Examples of some inputs, with every size and number symbolic."""

    def __init__(self, *inputs):
        self.shapes = ShapeContext()
        self.inputs = [
            self.shapes.tensor(value, key, range(value.dim()))
            if isinstance(value, torch.Tensor)
            else self.shapes.number(value, key)
            for key, value in enumerate(inputs)
        ]

    def run(self, function):
        return self.shapes.run(function, self.inputs, {})

    def evaluate(self, text, inputs):
        read = {"size": torch.Tensor.size, "stride": torch.Tensor.stride, "value": lambda value, _: value}
        values = {name: read[at.part](inputs[at.key], at.dim) for name, at in self.shapes.symbols.items()}
        return eval(text, {"__builtins__": {}, **self.shapes.namespace, **values})

    def accepts(self, *inputs):
        return all(self.evaluate(guard, inputs) for guard in self.shapes.guards())

    def value(self, number, *inputs):
        return number if type(number) in (int, float) else self.evaluate(self.shapes.spell(number), inputs)

    def geometry(self, example, *inputs):
        return [tuple(self.value(n, *inputs) for n in numbers) for numbers in (example.shape, example.stride())]


def attention(x):
    heads = x.unsqueeze(-1).expand(-1, -1, -1, 8).contiguous().transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


@pytest.mark.parametrize(
    "function",
    [
        attention,
        lambda x: (x.transpose(0, 2) * 2 + 1).softmax(0),
        lambda x: x.flatten(0, 1) @ x[0].t(),
        lambda x: torch.cat([x, x[:, 1:]], 1).sum(2, keepdim=True),
        lambda x: torch.arange(x.shape[1])[None] >= x.new_zeros(x.shape[0], 1),
        lambda x: x[None].contiguous(memory_format=torch.channels_last).roll(1, 2),
        lambda x: x.permute(2, 0, 1)[:, None, ::2].clone(),
    ],
)
def test_one_trace_serves_other_sizes(function):
    trace = Trace(torch.randn(5, 5, 6))
    result = trace.run(function).value
    other = torch.randn(3, 9, 7)
    assert trace.accepts(other)
    sizes, strides = trace.geometry(result, other)
    expected = function(other)
    assert sizes == expected.shape
    assert all(
        size == 1 or ours == theirs for size, ours, theirs in zip(sizes, strides, expected.stride(), strict=True)
    )


def test_interpolation_keeps_its_symbols():
    trace = Trace(torch.ones(2, 3, 4))
    result = trace.shapes.run(F.interpolate, trace.inputs, {"scale_factor": 1.5}).value
    other = torch.ones(4, 5, 7)
    assert trace.accepts(other) and trace.geometry(result, other)[0] == (4, 5, 10)


def test_guards_hold_sizes_and_strides_to_what_was_assumed():
    trace = Trace(torch.ones(4, 6), torch.ones(6))
    trace.run(operator.add)
    assert trace.accepts(torch.ones(9, 2), torch.ones(2))
    assert not trace.accepts(torch.ones(9, 2), torch.ones(3))
    assert not trace.accepts(torch.ones(9, 1), torch.ones(1))
    assert not trace.accepts(torch.ones(9, 4)[:, :2], torch.ones(2))


def test_a_write_that_equates_two_sizes_reshapes_nothing():
    for order in (lambda x, y: x.add_(y), lambda x, y: y.add_(x)):
        assert not Trace(torch.ones(4), torch.ones(4)).run(order).reshaped
    trace = Trace(torch.ones(4, 6))
    strided = trace.run(lambda x: x[..., ::2]).value
    assert not trace.shapes.run(torch.Tensor.neg_, (strided,), {}).reshaped


def test_a_stride_with_gaps_is_a_symbol_of_its_own():
    trace = Trace(torch.ones(4, 9)[:, :6])
    other = torch.ones(3, 20)[:, :5]
    assert trace.accepts(other) and trace.geometry(trace.inputs[0], other) == [(3, 5), (20, 1)]


def test_sizes_0_and_1_stay_ints():
    assert [type(size) for size in Trace(torch.ones(0, 1, 2)).inputs[0].shape] == [int, int, torch.SymInt]


def test_equal_layers_are_inferred_once(monkeypatch):
    trace = Trace(*(torch.ones(2, 3, 5) for _ in range(2)))
    trace.run(lambda first, second: attention(first))
    monkeypatch.setattr(probes.Probe, "result", None)
    trace.run(lambda first, second: attention(second))
    assert not trace.accepts(torch.ones(2, 3, 5), torch.ones(2, 4, 5))


@pytest.mark.parametrize(
    "function",
    [operator.mul, operator.pow, torch.clamp, F.leaky_relu, torch.full_like, lambda x, f: x.add(x, alpha=1 - f)],
)
def test_a_float_stays_a_run_time_value(function):
    trace = Trace(torch.ones(3), 0.5)
    assert trace.run(function).value.dtype is torch.float32
    assert all(trace.accepts(torch.ones(3), other) for other in (-2.5, 0.0, 1.0, math.inf, math.nan))


def test_a_fused_optimisers_learning_rate_is_not_guarded():
    trace = Trace(torch.ones(3), torch.ones(3), 0.5)
    weight, gradient, rate = trace.inputs
    flags = dict.fromkeys(["nesterov", "maximize", "is_first_step"], False)
    options = {"weight_decay": 0.0, "momentum": 0.0, "dampening": 0.0, "lr": rate, **flags}
    assert trace.shapes.run(torch._fused_sgd_, ([weight], [gradient], []), options).written
    assert trace.accepts(torch.ones(3), torch.ones(3), 0.25)


def test_a_float_option_is_guarded():
    trace = Trace(torch.ones(3), 0.0)
    trace.run(lambda x, eps: F.layer_norm(x, x.shape, eps=eps))
    assert [trace.accepts(torch.ones(3), eps) for eps in (0.0, -0.0, 0.1)] == [True, False, False]


@pytest.mark.parametrize("seed", range(20))
def test_arithmetic_is_pythons(seed):
    choices = random.Random(seed)
    binary = [operator.add, operator.sub, operator.mul]
    steps = [
        *(lambda a, b, apply=apply: apply(a, b) for apply in binary),
        lambda a, b: a * 0.1 * 3,
        lambda a, b: -a / 7,
        lambda a, b: math.floor(a) // 3 + math.ceil(b) % -5,
        lambda a, b: abs(a) - b,
    ]
    program = [(choices.choice(steps), choices.randrange(3 + n), choices.randrange(3 + n)) for n in range(6)]

    def results(*numbers):
        numbers = list(numbers)
        for step, first, second in program:
            numbers.append(step(numbers[first], numbers[second]))
        return numbers

    trace = Trace(1, 0, 0.3)
    symbolic = results(*trace.inputs)
    for _ in range(20):
        inputs = choices.randint(-50, 50), choices.randint(-50, 50), choices.uniform(-9, 9)
        assert trace.accepts(*inputs)
        assert [trace.value(number, *inputs) for number in symbolic] == results(*inputs)


def test_a_decision_on_nan():
    trace = Trace(math.nan)
    assert trace.shapes.decide(trace.inputs[0] < 1) is False
    assert trace.shapes.decide(trace.inputs[0] >= 1) is False
    assert [trace.accepts(value) for value in (math.nan, 0.0, 2.0)] == [True, False, False]


def test_formulas_do_not_grow_without_bound():
    trace = Trace(0.5)
    (number,) = trace.inputs
    for _ in range(60):
        number = number * number
    assert len(trace.shapes.spell(number)) < 10_000


def test_an_int_index_is_guarded_only_by_its_range():
    trace = Trace(torch.ones(5, 6, 7), 1)
    x, index = trace.inputs
    result = trace.shapes.run(operator.getitem, (x, (None, ..., index, slice(None))), {}).value
    other = torch.ones(2, 9, 3)
    assert trace.accepts(other, 8) and not trace.accepts(other, 9)
    assert trace.geometry(result, other, 8)[0] == (1, 2, 3)
    assert trace.value(result.storage_offset(), other, 8) == 24


def test_an_operator_without_a_symbolic_rule_fixes_its_sizes():
    trace = Trace(torch.ones(4, 3))
    assert trace.run(torch.geqrf).value[1].shape == (3,)
    assert trace.accepts(torch.ones(4, 3)) and not trace.accepts(torch.ones(5, 3))


def test_eagers_dtype_errors_hold_for_symbolic_sizes():
    with pytest.raises(CannotInfer):
        Trace(torch.ones(2, 3), torch.ones(4, 3, dtype=torch.float64)).run(F.linear)


def test_sizes_that_depend_on_data():
    trace = Trace(torch.ones(6), torch.tensor(2))
    shapes, (x, bound) = trace.shapes, trace.inputs
    first, second = (trace.run(lambda x, _: x[x > 0]) for _ in range(2))
    assert first.data_dependent and shapes.spell(first.value.shape[0]) is None
    with pytest.raises(NeedsData):
        shapes.decide(first.value.shape[0] == second.value.shape[0])
    assert shapes.run(operator.add, (first.value, second.value), {}).fallible
    assert shapes.run(operator.getitem, (x, slice(bound)), {}).data_dependent
    assert shapes.run(operator.getitem, (x, bound), {}).fallible
    assert trace.accepts(torch.ones(9), bound)


def test_a_check_teaches_and_is_listed():
    shapes = ShapeContext()
    count = shapes.run(torch.Tensor.item, (shapes.tensor(torch.tensor(3), "count"),), {}).value
    assert shapes.run(torch._check, (count > 2,), {}).fallible
    assert shapes.decide(count > 0) is True
    assert [check.subs(count.node.expr, 2) for check in shapes.solver.checks()] == [False]


def test_tensors_to_and_from_lists_of_numbers():
    shapes = ShapeContext()
    numbers = shapes.run(torch.Tensor.tolist, (shapes.tensor(torch.ones(2, 3), "x"),), {}).value
    assert [[type(number) for number in row] for row in numbers] == [[torch.SymFloat] * 3] * 2
    tensor = shapes.run(torch.tensor, ([numbers[0], [1, True, shapes.unknown(int)]],), {}).value
    assert (tensor.shape, tensor.dtype) == ((2, 3), torch.float32)
