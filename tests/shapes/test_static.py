import operator
import subprocess
import sys
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from framejit.shapes import CannotInfer, NeedsData, ShapeContext, inference, probes, storage_key


def infer(function, *args, **kwargs):
    shapes = ShapeContext()
    args, kwargs = tree_map_only(torch.Tensor, lambda real: shapes.tensor(real, id(real)), (args, kwargs))
    return shapes.run(function, args, kwargs)


def describe(result):
    return [
        (t.shape, t.stride(), t.storage_offset(), t.dtype, t.requires_grad, t.is_conj(), t.is_inference())
        for t in tree_leaves(result)
    ]


def images():
    return torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)


CALLS = {
    "linear": lambda: (F.linear, torch.randn(2, 3, 4), torch.randn(5, 4, requires_grad=True)),
    "channels-last roll": lambda: (torch.roll, images(), 1, 2),
    "convolution": lambda: (F.conv2d, images(), torch.randn(6, 3, 1, 1)),
    "attention": lambda: (F.scaled_dot_product_attention, *[torch.randn(2, 5, 3, 8).transpose(1, 2)] * 3),
    "slice": lambda: (operator.getitem, torch.randn(4, 6), (slice(1, None), None, 2)),
    "list index": lambda: (operator.getitem, torch.randn(4, 6), [0, 3]),
    "split": lambda: (torch.Tensor.split, torch.randn(4, 6), 4, 1),
    "integer division": lambda: (torch.floor_divide, torch.ones(3, dtype=torch.int32), torch.tensor([1, 2, 3])),
    "conjugate": lambda: (torch.conj, torch.randn(3, dtype=torch.complex64)),
    "factory": lambda: (torch.arange, 0, 1, 0.3),
    "constant": lambda: (torch.tensor, [[1, 2.5]]),
    "dropout": lambda: (F.dropout, images(), 0.5),
    "large": lambda: (torch.Tensor.t_, torch.empty(300, 400)),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_results_are_eagers(name, context):
    function, *args = CALLS[name]()
    with context():
        assert describe(infer(function, *args).value) == describe(function(*args))


def test_number_types_and_the_default_dtype_are_told_apart():
    flags = torch.ones(2, dtype=torch.bool)
    dtypes = [infer(operator.mul, flags, number).value.dtype for number in (True, 1, 1.0)]
    assert dtypes == [torch.bool, torch.int64, torch.float32]
    torch.set_default_dtype(torch.float64)
    try:
        assert infer(operator.mul, flags, 1.0).value.dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_identity_and_aliasing():
    shapes = ShapeContext()
    x = shapes.tensor(torch.randn(4, 6), "x")
    assert shapes.run(torch.Tensor.float, (x,), {}).value is x
    assert shapes.run(operator.iadd, (x, 1), {}).value is x
    assert storage_key(shapes.run(torch.Tensor.reshape, (x, -1), {}).value) == storage_key(x)
    assert storage_key(shapes.run(lambda x: x.t().reshape(-1), (x,), {}).value) != storage_key(x)


@pytest.mark.parametrize(
    "call",
    [
        lambda: (F.linear, torch.randn(2, 3), torch.randn(4, 3, dtype=torch.float64)),
        lambda: (torch.Tensor.add_, torch.randn(2, requires_grad=True), 1),
        lambda: (torch.Tensor.add_, torch.randn(2, requires_grad=True)[:1], 1),
        lambda: (torch.Tensor.add_, torch.inference_mode()(torch.ones)(2), 1),
        lambda: (torch.Tensor.add_, torch.ones(1).expand(3), 1),
        lambda: (lambda x: x[1:].add_(x[:-1]), torch.ones(4)),
        lambda: (torch.Tensor.view, torch.ones(2, 3).t(), 6),
        lambda: (F.rrelu, torch.ones(2, dtype=torch.int32)),
        lambda: (torch.Tensor.uniform_, torch.ones(2), 1, 0),
    ],
)
def test_refuses_where_eager_raises(call):
    function, *args = call()
    with pytest.raises(CannotInfer):
        infer(function, *args)
    with pytest.raises(RuntimeError):
        function(*args)


@pytest.mark.parametrize("method", ["data_ptr", "storage_offset", "numpy", "is_pinned", "to_sparse"])
def test_refuses_what_an_example_cannot_know(method):
    with pytest.raises(CannotInfer):
        infer(getattr(torch.Tensor, method), torch.ones(2))


@pytest.mark.parametrize("function", [bool, int, lambda x: torch.equal(x, x)])
def test_reading_data_is_refused_as_such(function):
    with pytest.raises(NeedsData):
        infer(function, torch.ones(1))


def test_a_result_with_history_may_be_written():
    assert infer(torch.Tensor.add_, torch.randn(2, requires_grad=True) * 2, 1).value.requires_grad


def test_writes():
    x, mean, variance = torch.randn(4, 3), torch.zeros(3), torch.ones(3)
    assert len(infer(F.batch_norm, x, mean, variance, training=True).written) == 2
    assert not infer(F.batch_norm, x, mean, variance, training=False).written
    assert not infer(F.dropout, x).written
    assert len(infer(operator.setitem, x, 0, 1.0).written) == 1
    transposed = infer(torch.Tensor.t_, x)
    assert transposed.reshaped[0] is transposed.value and not transposed.written


def test_fallible():
    x, index = torch.randn(3, 3), torch.tensor([0, 1, 2])
    assert infer(F.embedding, index, x).fallible
    assert infer(F.cross_entropy, x, index).fallible
    assert infer(torch.linalg.inv, x).fallible
    assert infer(operator.mod, index, index).fallible
    assert not infer(operator.floordiv, index, 2).fallible
    assert not infer(operator.truediv, index, index).fallible
    assert not infer(lambda x: F.max_pool2d(x[None], 2).norm(), x).fallible


@pytest.mark.parametrize(
    "function",
    [
        F.dropout,
        F.gumbel_softmax,
        torch.bernoulli,
        torch.poisson,
        torch.randn_like,
        lambda x: torch.multinomial(x, 1),
        lambda x: torch.native_dropout(x, 0.5, True),
        lambda x: torch.randint(5, (7,)),
        lambda x: torch.randperm(7),
    ],
)
def test_random_calls_leave_the_generator_alone(function):
    x = torch.rand(3, 11)
    state = torch.get_rng_state()
    assert infer(function, x).random
    assert torch.equal(torch.get_rng_state(), state)


def test_a_users_generator_is_left_alone_and_cannot_be_replayed():
    generator = torch.Generator()
    state = generator.get_state()
    assert infer(torch.rand, 13, generator=generator).irreversible
    assert torch.equal(generator.get_state(), state)


def test_a_custom_operator_is_never_run():
    @torch.library.custom_op("framejit_shapes::widen", mutates_args=("count",))
    def widen(x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
        raise AssertionError("ran")

    widen.register_fake(lambda x, count: x.new_empty(len(x), 2))
    inferred = infer(torch.ops.framejit_shapes.widen, torch.ones(3), torch.zeros(()))
    assert inferred.value.shape == (3, 2) and inferred.fallible and inferred.written[0].dim() == 0


def test_a_huge_result_is_never_made(monkeypatch):
    monkeypatch.setattr(probes.KernelProbe, "call", None)
    column, row = torch.ones(100_000, 1), torch.ones(100_000)
    assert infer(lambda a, b: (a - b).sum(1), column, row).value.shape == (100_000,)
    assert infer(torch.zeros, 100_000, 100_000).value.stride() == (100_000, 1)


def test_other_devices():
    shapes = ShapeContext()
    x = shapes.empty_strided((2, 3), (3, 1), torch.float16, torch.device("meta"))
    result = shapes.run(lambda x: (x + 1).t(), (x,), {}).value
    assert (result.device.type, result.stride()) == ("meta", (1, 3))


def test_hooks_and_warnings_stay_out_of_it():
    def warn_here_and_elsewhere(x):
        thread = threading.Thread(target=warnings.warn, args=("elsewhere",))
        thread.start()
        thread.join()
        return F.softmax(x).sin()  # warns of its implicit dimension

    saved = []
    with warnings.catch_warnings(record=True) as caught, torch.autograd.graph.saved_tensors_hooks(saved.append, id):
        warnings.simplefilter("always")
        infer(warn_here_and_elsewhere, torch.ones(2, requires_grad=True))
    assert [str(warning.message) for warning in caught] == ["elsewhere"] and not saved


def test_our_own_bug_is_not_taken_for_a_refusal(monkeypatch):
    monkeypatch.setattr(inference, "SignedCall", None)
    with pytest.raises(TypeError):
        infer(torch.sin, torch.ones(2))


def test_results_come_back_from_the_disk(monkeypatch):
    call = torch.var_mean, images(), 2
    first = describe(infer(*call).value)
    monkeypatch.setattr(inference, "_static_results", {})
    monkeypatch.setattr(probes.Probe, "result", None)
    assert describe(infer(*call).value) == first


def test_static_inference_imports_neither_dynamo_nor_sympy():
    program = """
import sys, torch
from framejit.shapes import ShapeContext
shapes = ShapeContext()
x = shapes.tensor(torch.randn(4, 4, requires_grad=True) * 2, "x")
shapes.run(lambda x: torch.dropout(x @ x.t(), 0.5, True).softmax(1)[1:] + torch.randn(4), (x,), {})
print(shapes.guards(), {"sympy", "torch._dynamo"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[] set()\n"


def test_a_repeated_call_gives_a_new_tensor_and_follows_every_argument_and_mode():
    shapes = ShapeContext()
    x, weight = shapes.tensor(torch.ones(2, 3, dtype=torch.int32), "x"), shapes.tensor(torch.ones(3, 3), "weight")
    first, second = (shapes.run(torch.mul, (x, 1), {}).value for _ in range(2))
    assert storage_key(first) is not storage_key(second) and second.dtype is torch.int32
    assert shapes.run(torch.mul, (x, 1.0), {}).value.dtype is torch.float32
    assert all(shapes.run(torch.floor_divide, (x, x), {}).fallible for _ in range(2))
    assert shapes.run(torch.mm, (weight, weight), {}).value.dtype is torch.float32
    with torch.autocast("cpu"):
        assert shapes.run(torch.mm, (weight, weight), {}).value.dtype is torch.bfloat16
    assert shapes.run(torch.mm, (weight.requires_grad_(), weight), {}).value.grad_fn is not None
