"""CUDA graphs on a stand-in: a capture notes launches with their addresses and runs none; a replay runs them."""

import contextlib
import functools
import gc
import threading
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from framejit.compiler.gpu import loader
from framejit.support.errors import FramejitWarning
from framejit.testing import backend
from framejit.testing.backend import backend_on
from framejit.testing.interpreter import Interpreter
from tests.helpers.captured import compiled


class FakeGraph:
    """As in torch, a graph takes the cuBLAS workspace of its capture's stream with it when it goes."""

    stream = None

    def __del__(self):
        if self.stream is not None and self.stream.workspace is not None:
            self.stream.workspace.is_freed, self.stream.workspace = True, None


class FakeCuda(Interpreter):
    def __init__(self, monkeypatch):
        self.noted, self.captures, self.replays, self.waits, self.pools = None, 0, 0, [], []
        self.stream, self.fails_to_end = self.new_stream("first"), False
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None, raising=False)
        compile_with_gpus = functools.partial(loader.compile_with_gpus, cuda_graphs=True)
        monkeypatch.setattr(backend, "compile_with_gpus", compile_with_gpus)
        for name, fake in {
            "CUDAGraph": FakeGraph,
            "graph": self.capture,
            "device": contextlib.nullcontext,
            "current_stream": lambda: self.stream,
            "set_stream": functools.partial(setattr, self, "stream"),
            "is_current_stream_capturing": lambda: self.noted is not None,
        }.items():
            monkeypatch.setattr(torch.cuda, name, fake)

    def new_stream(self, name="own"):
        return SimpleNamespace(
            name=name, workspace=None, wait_stream=lambda other: self.waits.append((name, other.name))
        )

    def load(self, sources):
        return [functools.partial(self.launch, function) for function in super().load(sources)]

    def launch(self, function, *arguments):
        function(*arguments) if self.noted is None else self.noted.append((function, arguments))

    @contextlib.contextmanager
    def capture(self, graph, pool=None, stream=None, **options):
        graph.stream, before, pool = stream or self.new_stream(), self.stream, pool or object()
        self.captures, self.noted, self.stream = self.captures + 1, [], graph.stream
        self.stream.workspace = self.stream.workspace or SimpleNamespace(is_freed=False)
        self.pools.append(pool)
        graph.pool, graph.replay = lambda: pool, functools.partial(self.replay, self.noted, self.stream.workspace)
        yield
        self.noted = None
        if self.fails_to_end:
            raise RuntimeError("operation failed due to a previous error during capture")
        self.stream = before

    def replay(self, launches, workspace):
        assert not workspace.is_freed
        self.replays += 1
        for function, arguments in launches:
            function(*arguments)


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda(monkeypatch)


def affine(x, weight):
    return x * weight + 1


def test_earlier_outputs_stay_valid_and_weights_stay_live(cuda):
    inputs, weight = [torch.randn(1, 5).expand(3, 5) for _ in range(4)], torch.randn(5)
    graph = compiled(affine, inputs[0], weight, backend=backend_on(cuda))
    results, expected = [], []
    for x in inputs:
        weight.data.add_(1)
        results += graph(x, weight)
        expected.append(affine(x, weight))
    assert_close(results, expected)
    assert (cuda.captures, cuda.replays) == (1, 3)


def test_an_input_that_starts_to_move_is_copied_from_then_on(cuda):
    x, weights = torch.randn(5), [torch.randn(5) for _ in range(3)]
    graph = compiled(affine, x, weights[0], backend=backend_on(cuda))
    for weight in (weights[0], weights[0], *weights, weights[0]):
        assert_close(graph(x, weight), (affine(x, weight),))
    assert (cuda.captures, cuda.replays) == (2, 5)


def test_inputs_are_written_once_a_call_whether_or_not_they_move(cuda):
    def step(total, x):
        total += x.mul_(2)
        return ()

    total, inputs = torch.zeros(5), [torch.ones(5) for _ in range(3)]
    graph = compiled(step, total, inputs[0], backend=backend_on(cuda))
    for x in inputs:
        graph(total, x)
    assert_close([total, *inputs], [torch.full((5,), value) for value in (6.0, 2.0, 2.0, 2.0)])
    assert ([x._version for x in (total, *inputs)], cuda.replays) == ([3, 1, 1, 1], 2)


def test_a_replay_on_another_stream_waits_for_the_last_one(cuda):
    x = torch.randn(5)
    graph = compiled(torch.neg, x, backend=backend_on(cuda))
    for name in ("first", "first", "second"):
        cuda.stream = cuda.stream if cuda.stream.name == name else cuda.new_stream(name)
        graph(x)
    assert cuda.waits == [("first", "own"), ("second", "first")]


def test_nothing_is_captured_on_a_threads_first_call_or_inside_the_users_own_capture(cuda):
    x = torch.randn(5)
    graph = compiled(torch.neg, x, backend=backend_on(cuda))
    graph(x)
    (other := threading.Thread(target=graph, args=(x,))).start()
    other.join()
    with cuda.capture(users := SimpleNamespace()):
        (result,) = graph(x)
    users.replay()
    assert_close(result, -x)
    assert cuda.captures == 1


def test_graphs_outlive_each_other_and_their_own_recapture(cuda):
    x, weights = torch.randn(5), torch.randn(2, 5)
    kept, dropped = (compiled(affine, x, weights[0], backend=backend_on(cuda)) for _ in range(2))
    for weight in (weights[0], weights[0], weights[1]):
        kept(x, weight), dropped(x, weight)
    del dropped
    gc.collect()
    assert_close(kept(x, weights[0]), (affine(x, weights[0]),))
    assert (cuda.captures, cuda.replays, len(set(cuda.pools))) == (4, 5, 2)


def test_the_forward_and_backward_of_one_callable_share_a_pool(cuda):
    x = torch.randn(5, requires_grad=True)
    graph = compiled(torch.sin, x, backend=backend_on(cuda))
    for _ in range(3):
        assert_close(torch.autograd.grad(graph(x), x, torch.ones(5)), (x.cos(),))
    assert cuda.captures >= 2 and len(set(cuda.pools)) == 1


def test_a_capture_that_cannot_be_ended_leaves_the_callers_stream_current(cuda):
    x, cuda.fails_to_end = torch.randn(5), True
    graph = compiled(torch.neg, x, backend=backend_on(cuda))
    graph(x)
    with pytest.warns(FramejitWarning, match="without a CUDA graph"):
        assert_close([graph(x), graph(x)], [(-x,)] * 2)
    assert (cuda.stream.name, cuda.captures, cuda.replays) == ("first", 1, 0)
