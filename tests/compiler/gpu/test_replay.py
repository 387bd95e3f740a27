"""CUDA graphs on a stand-in: a capture notes launches with their addresses and runs none; a replay runs them."""

import contextlib
import functools
import threading
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from framejit.compiler.gpu import loader, replay
from framejit.testing.backend import backend_on
from framejit.testing.interpreter import Interpreter
from tests.helpers.captured import compiled


class FakeCuda(Interpreter):
    def __init__(self, monkeypatch):
        self.noted, self.captures, self.replays, self.waits = None, 0, 0, []
        self.stream = self.new_stream("first")
        monkeypatch.setattr(replay, "_obstacle", lambda schedule: None)
        monkeypatch.setattr(replay, "_capture_stream", lambda device: None)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None, raising=False)
        load = loader.load
        monkeypatch.setattr(loader, "load", lambda schedule, *rest: replay.replayed(load(schedule, *rest), schedule))
        for name, fake in {
            "CUDAGraph": SimpleNamespace,
            "graph": self.capture,
            "device": contextlib.nullcontext,
            "current_stream": lambda: self.stream,
            "is_current_stream_capturing": lambda: self.noted is not None,
        }.items():
            monkeypatch.setattr(torch.cuda, name, fake)

    def new_stream(self, name):
        return SimpleNamespace(name=name, wait_stream=lambda other: self.waits.append((name, other.name)))

    def load(self, sources):
        return [functools.partial(self.launch, function) for function in super().load(sources)]

    def launch(self, function, *arguments):
        function(*arguments) if self.noted is None else self.noted.append((function, arguments))

    @contextlib.contextmanager
    def capture(self, graph, **options):
        self.captures, self.noted = self.captures + 1, []
        graph.replay = functools.partial(self.replay, self.noted)
        yield
        self.noted = None

    def replay(self, launches):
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
    assert cuda.waits == [("second", "first")]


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
