"""Numbers from Python's `random` stay in the graph, and the stream goes on as it does in eager."""

import random
import threading

import pytest
import torch

import framejit
from framejit.tracer import races
from framejit.tracer.builtin import draws
from tests.helpers.differential import assert_same, outcome

X = torch.arange(4.0)
ROWS = [X + n for n in range(9)]
OWN = random.Random()


@pytest.fixture
def alone(monkeypatch):
    """Whatever threads earlier tests have left."""
    monkeypatch.setattr(races, "has_other_threads", lambda tx: False)


def compare(function, *args, calls=12, **options):
    jitted, observed = framejit.jit(function, **{"backend": "eager", **options}), []
    for each in (function, jitted):
        random.seed(1), OWN.seed(2)
        observed.append(([outcome(each, *args) for _ in range(calls)], random.random(), OWN.random()))
    assert_same(observed[1], observed[0])
    return framejit.stats(jitted), {cause.kind for cause in framejit.report(jitted).breaks}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.sin() * random.random() + random.uniform(1, 2)).cos(),
        lambda x: x * random.randint(1, 1000) + random.getrandbits(9) + OWN.randrange(5, 50, 5),
        lambda x: (x.sin(), random.random(), OWN.random(), random.getrandbits(200)),
        lambda x: x.sin() if random.uniform(0, 1) < 0.0 else x.cos(),
        lambda x: x * random.choice(ROWS),
        lambda x: (random.seed(3), x * random.random(), random.sample(range(9), 3)),
    ],
)
def test_one_graph_serves_all_calls(alone, function):
    stats, breaks = compare(function, X)
    assert (stats.graphs, stats.recompiles, breaks) == (1, 0, set())


def test_generated_kernels_take_the_number(alone):
    stats, breaks = compare(lambda x: (x * random.random()).sin() + 1, X, backend="native")
    assert (stats.graphs, breaks) == (1, set())


def test_a_coin_gets_a_version_for_each_side(alone):
    stats, breaks = compare(lambda x: x.sin().flip(0) if random.random() < 0.5 else x.cos(), X)
    assert (stats.graphs, breaks) == (2, set())


def shuffled(x):
    random.shuffle(order := list(range(4)))
    return x.sin()[order]


def dropped(x):
    for _ in range(6):
        x = x if random.random() < 0.5 else x.sin()
    return x + 1


@pytest.mark.parametrize("function", [shuffled, dropped, lambda x: x * sum(random.random() for _ in range(200))])
def test_draws_become_breaks_where_the_path_keeps_changing(alone, function):
    assert "side-effect" in compare(function, X)[1]


def test_errors_leave_the_stream_where_eager_does(alone):
    def pick(x, index):
        scale = random.random()
        return x[index] * scale * random.random()

    compare(pick, X, torch.tensor([7]), calls=3)
    compare(lambda x, n: x * random.random() * random.randrange(n), X, 0, calls=3)
    compare(lambda x: x * random.random() * random.getrandbits(-1), X, calls=3)


def test_two_names_for_one_generator(alone):
    jitted = framejit.jit(function := lambda x, a, b: x * a.random() + b.random(), backend="eager")
    for is_shared in (False, True, False):
        pairs = [(first := random.Random(1), first if is_shared else random.Random(2)) for _ in range(2)]
        assert_same(jitted(X, *pairs[0]), function(X, *pairs[1]))
        assert [each.getstate() for each in pairs[0]] == [each.getstate() for each in pairs[1]]


def test_a_generator_with_its_own_bits(alone):
    class Counting(random.Random):
        count = 0

        def getrandbits(self, bits):
            self.count += 1
            return super().getrandbits(bits)

    generators = Counting(1), Counting(1)
    jitted = framejit.jit(function := lambda x, generator: x * generator.randrange(5), backend="eager")
    for _ in range(8):
        assert_same(jitted(X, generators[0]), function(X, generators[1]))
    assert generators[0].count == generators[1].count


def test_a_custom_operator_draws_in_its_turn(alone):
    @torch.library.custom_op("framejit_tests::jitter", mutates_args=())
    def jitter(x: torch.Tensor) -> torch.Tensor:
        return x + random.random()

    jitter.register_fake(torch.empty_like)
    compare(lambda x: jitter(jitter(x) * random.random()) * random.random(), X, calls=3)


def test_with_another_thread_the_real_generator_draws():
    done, has_started = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (has_started.set(), done.wait()))
    thread.start()
    has_started.wait()
    try:
        assert compare(lambda x: x * random.random(), X)[1] == {"side-effect"}
    finally:
        done.set()
        thread.join()


def test_a_generator_is_copied_whole_and_starts_unseeded():
    original = random.Random(5)
    original.random()
    assert draws._copy(original)[0].getstate() == original.getstate()[1]
    assert not any(draws.Twister.__new__(draws.Twister).getstate())
