"""Scale, concurrency, lifetime and bad input.

Every public function takes `jit`, a one-argument decorator for a function or an
nn.Module, and returns what a user could observe. The result must not depend on
whether `jit` is the identity or a compiler. torch is seeded first.

"""

import contextlib
import gc
import multiprocessing
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import nn


def _outcome(fn, *args):
    try:
        return {"returned": fn(*args)}
    except Exception as error:
        return {"raised": type(error).__name__}


def eight_threads_call_cold(jit):
    """Eight threads make the first call together, half of them under no_grad, and each gets its own answer."""
    weight = torch.randn(16, 16, requires_grad=True)
    inputs = [torch.randn(4, 16) for _ in range(8)]
    barrier = threading.Barrier(8)

    @jit
    def layer(x):
        return torch.tanh(x @ weight).sum(1)

    def work(number):
        barrier.wait(timeout=30)
        with torch.set_grad_enabled(number % 2 == 0):
            outputs = [layer(inputs[number] + repeat) for repeat in range(5)]
        return [(out.detach(), out.requires_grad) for out in outputs]

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(work, range(8)))


def forty_distinct_shapes(jit):
    """One function sees 40 shapes of rank one to four, with sizes of zero and one among them."""

    @jit
    def activate(x):
        return (x * torch.sigmoid(x) + 1).sum(-1)

    shapes = [(rows, columns) for rows in (4, 7, 1, 33, 0) for columns in (8, 17, 1, 64)]
    shapes += [(n,) for n in (5, 1, 0, 100, 1000)]
    shapes += [(batch, rows, 6) for batch in (2, 1, 5) for rows in (3, 1, 9)]
    shapes += [(batch, 3, side, side) for batch in (2, 1) for side in (4, 7, 10)]
    assert len(set(shapes)) == 40
    return [activate(torch.randn(shape)) for shape in shapes]


def two_hundred_python_scalars(jit):
    """200 distinct floats and 200 distinct ints are used as operands, as operator options and as a slice bound."""

    @jit
    def arithmetic(x, scale, shift):
        return x * scale + shift

    @jit
    def options(x, slope, count):
        return F.leaky_relu(x, slope)[:count].sum()

    x = torch.randn(256)
    pairs = [(0.01 * n - 0.5, n) for n in range(200)]
    return {
        "arithmetic": torch.stack([arithmetic(x, real, whole) for real, whole in pairs]),
        "options": torch.stack([options(x, real, whole) for real, whole in pairs]),
    }


def three_thousand_iteration_loop(jit):
    """A Python loop of 3,000 damped-oscillator steps runs inside the jitted function, twice."""

    @jit
    def simulate(position, velocity):
        for _ in range(3000):
            velocity = 0.998 * velocity - 0.01 * torch.sin(position)
            position = position + 0.01 * velocity
        return position, velocity

    return [simulate(torch.rand(8), torch.zeros(8)) for _ in range(2)]


def recursion_three_hundred_deep(jit):
    """A function recurses 300 deep under the default recursion limit, through a plain name and the jitted one."""

    def descend(x, depth):
        return x if depth == 0 else descend(0.99 * x + 0.01, depth - 1)

    @jit
    def decorated(x, depth):
        return x if depth == 0 else decorated(0.99 * x + 0.01, depth - 1)

    x = torch.randn(8)
    return {"plain": _outcome(jit(descend), x, 300), "decorated": _outcome(decorated, x, 300)}


def graph_break_in_loop_in_try_in_nested_call(jit):
    """A branch on tensor data sits in a loop, in with and try blocks, two calls down; events keep their order."""
    events = []

    @contextlib.contextmanager
    def section(name):
        events.append(f"enter {name}")
        try:
            yield
        finally:
            events.append(f"exit {name}")

    def inner(x):
        try:
            with section("inner"), torch.no_grad():
                for step in range(4):
                    x = 1.5 * x + 0.25
                    if x.sum().item() > 10:
                        raise OverflowError(step)
                    events.append(f"step {step} grad {torch.is_grad_enabled()}")
        except OverflowError as error:
            events.append(f"caught at {error.args[0]}")
            x = x.clamp(max=1.0)
        finally:
            events.append(f"finally grad {torch.is_grad_enabled()}")
        return x

    def middle(x):
        with section("middle"):
            return inner(x.abs()) * x

    @jit
    def outer(x):
        return middle(x * 2).sum()

    results = []
    for scale in (0.001, 0.4, 10.0, 0.001):
        x = (scale * torch.tensor([1.0, -1.0, 0.5])).requires_grad_()
        out = outer(x)
        out.backward()
        results.append((out.detach(), x.grad))
    return {"results": results, "events": events, "grad_enabled": torch.is_grad_enabled()}


def exception_after_side_effect(jit):
    """When Python code or an operator raises midway, earlier effects have happened once and later ones have not."""
    log, before, after = [], torch.zeros(()), torch.zeros(())

    @jit
    def factor(matrix, refuse):
        log.append("started")
        before.add_(1)
        if refuse:
            raise ValueError("refused")
        lower = torch.linalg.cholesky(matrix)
        after.add_(1)
        log.append("finished")
        return lower

    @jit
    def factor_or_default(matrix):
        try:
            return torch.linalg.cholesky(matrix)
        except torch.linalg.LinAlgError:
            return torch.zeros_like(matrix)

    good, bad = 4 * torch.eye(3), -torch.eye(3)
    calls = []
    for matrix, refuse in ((good, False), (bad, False), (good, True), (good, False)):
        log.clear()
        before.zero_()
        after.zero_()
        outcome = _outcome(factor, matrix, refuse)
        calls.append({"outcome": outcome, "log": list(log), "before": int(before), "after": int(after)})
    return {"calls": calls, "handled": [_outcome(factor_or_default, matrix) for matrix in (good, bad)]}


def deleted_model_is_freed(jit):
    """Deleting a model frees it and its parameters, whether it was wrapped or passed to a jitted function."""

    @jit
    def evaluate(model, x):
        return model(x).sum()

    def use_and_drop(run):
        model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
        x = torch.randn(4, 8)
        loss = run(model, x)
        loss.backward()
        references = {"model": weakref.ref(model), "input": weakref.ref(x)}
        references.update((name, weakref.ref(p)) for name, p in model.named_parameters())
        return loss.item(), references

    report = {}
    for name, run in (("wrapped", lambda model, x: jit(model)(x).sum()), ("argument", evaluate)):
        loss, references = use_and_drop(run)
        gc.collect()
        alive = {key: ref() is not None for key, ref in references.items()}
        report[name] = {"loss": torch.tensor(loss), "alive": alive}
    return report


def fork_after_compile(jit):
    """A forked child calls functions that its parent has already run, and answers within five seconds."""

    @jit
    def small(x):
        return torch.relu(x) * 2 + 1

    @jit
    def medium(x):
        return torch.relu(x) * 3 - 1

    def in_child(fn, x):
        context = multiprocessing.get_context("fork")
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=lambda: writer.send(fn(x)[:8].tolist()))
        child.start()
        writer.close()
        try:
            return torch.tensor(reader.recv()) if reader.poll(5) else "hung"
        except EOFError:
            return "died"
        finally:
            child.kill()
            child.join()
            reader.close()

    # Eager starts threads above 32,768 elements and is not safe across fork there; both sizes stay below.
    report = {}
    for name, fn, x in (("small", small, torch.randn(64)), ("medium", medium, torch.randn(20_000))):
        report[name] = {"before": fn(x), "child": in_child(fn, x), "after": fn(x)}
    return report


def out_of_range_index_raises(jit):
    """A bad index in a warm function raises eager's exception, and the next good call still works."""
    table = torch.randn(10, 64)

    @jit
    def take(index):
        return table[index] * 2

    @jit
    def embed(index):
        return F.embedding(index, table) * 2

    report = {}
    for name, fn, count in (("take", take, 4), ("embed", embed, 512)):
        good = torch.arange(count) % 10
        report[name] = [_outcome(fn, good)]
        for value in (10, -1, -11, 2**40):
            index = good.clone()
            index[-1] = value
            report[name].append(_outcome(fn, index))
        report[name].append(_outcome(fn, good))
    return report


def wrong_shape_raises_like_eager(jit):
    """Inputs of the wrong shape or dtype raise eager's exception type, and good input works afterwards."""
    model = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 3)).eval().requires_grad_(False)

    @jit
    def loss(x, y):
        return F.cross_entropy(model(x), y)

    @jit
    def join(a, b):
        return (a + b).sum(1)

    x, y = torch.randn(4, 8), torch.randint(3, (4,))
    return {
        "good": [_outcome(loss, x, y), _outcome(join, x, x)],
        "wrong_width": _outcome(loss, torch.randn(4, 7), y),
        "wrong_rank": _outcome(loss, torch.randn(8), y),
        "wrong_batch": _outcome(loss, x, y[:3]),
        "wrong_dtype": _outcome(loss, x.double(), y),
        "no_broadcast": _outcome(join, x, x[:3]),
        "missing_dim": _outcome(join, x[0], x[0]),
        "good_again": [_outcome(loss, x, y), _outcome(join, x, x)],
    }
