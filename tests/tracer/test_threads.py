"""What other threads do to shared objects while a graph runs is not lost."""

import collections
import subprocess
import sys
import threading
import types

import pytest
import torch

import framejit
from tests.helpers import thread_programs


@pytest.mark.parametrize("seed", range(25))
def test_random_programs_lose_no_update(seed):
    assert thread_programs.check(seed) > 0


def interrupted(function, meanwhile):
    """`function`, jitted so that another thread calls `meanwhile` during its first graph."""
    pending = [meanwhile]

    def backend(graph, inputs):
        def run(*inputs):
            if pending:
                thread = threading.Thread(target=pending.pop())
                thread.start()
                thread.join()
            return graph(*inputs)

        return run

    return framejit.jit(function, backend=backend, fullgraph=True)


def test_a_counter_between_operators_keeps_one_graph():
    stats = {"calls": 0}

    def serve(x):
        x = x.sin()
        stats["calls"] += 1
        return x.cos()

    jitted = interrupted(serve, lambda: serve(torch.ones(1)))
    jitted(torch.ones(1)), jitted(torch.ones(1))
    assert (stats, framejit.stats(jitted).graphs) == ({"calls": 3}, 1)


def test_two_consumers_never_take_the_same_job():
    jobs, taken = collections.deque([1, 2, 3]), []
    jitted = interrupted(lambda x: (jobs.popleft(), x + 1)[0], lambda: taken.append(jobs.popleft()))
    taken += [jitted(torch.ones(1)), jitted(torch.ones(1))]
    assert (sorted(taken), list(jobs)) == ([1, 2, 3], [])


def test_popping_needs_no_compile_for_each_length():
    jobs = collections.deque(torch.full((2,), float(number)) for number in range(30))
    jitted = framejit.jit(lambda: jobs.popleft() * 2, backend="eager", fullgraph=True)
    assert [jitted()[0].item() for _ in range(30)] == [2.0 * number for number in range(30)]
    assert framejit.stats(jitted).graphs == 1


def test_an_append_follows_a_list_that_was_swapped_meanwhile():
    box, drained = types.SimpleNamespace(results=[0]), []

    def drain():
        batch, box.results = box.results, []
        drained.extend(batch)

    interrupted(lambda x: (x + 1, box.results.append(1)), drain)(torch.ones(1))
    assert (drained, box.results) == ([0], [1])


def test_writes_to_a_list_keep_what_was_appended_meanwhile():
    items = [3, 1, 2]

    def rearrange(x):
        x.add_(1)
        items.sort()
        items[0] = 0

    x = torch.zeros(1)
    interrupted(rearrange, lambda: items.append(9))(x)
    assert (sorted(items), x.item()) == ([0, 2, 3, 9], 1)


def test_a_new_object_is_whole_before_it_is_published():
    box, seen = types.SimpleNamespace(latest={"value": 0}), []

    def publish(x):
        box.latest = {"value": x + 1}

    def look(frame, event, arg):
        seen.append("value" in box.latest)
        return look

    jitted = framejit.jit(publish, backend="eager")
    jitted(torch.ones(1))
    sys.settrace(look)
    try:
        jitted(torch.ones(1))
    finally:
        sys.settrace(None)
    assert seen and all(seen)


def test_a_count_goes_to_the_object_that_is_there_by_then():
    box, retired = types.SimpleNamespace(stats=types.SimpleNamespace(calls=0)), []

    def serve(x):
        x = x + 1
        box.stats.calls += 1
        return x

    def roll_over():
        retired.append(box.stats.calls)
        box.stats = types.SimpleNamespace(calls=0)

    interrupted(serve, roll_over)(torch.ones(1))
    assert (retired, box.stats.calls) == ([0], 1)


def test_an_optimiser_stays_one_graph_beside_other_threads():
    class Descent(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                state = self.state[weight]
                state["step"] = state.get("step", 0) + 1
                weight.sub_(1 / state["step"])

    optimizer, done = Descent([torch.ones(2) for _ in range(3)], {}), threading.Event()
    step, waiter = framejit.jit(optimizer.step, backend="eager"), threading.Thread(target=done.wait)
    waiter.start()
    try:
        step()
    finally:
        done.set()
    assert framejit.stats(step).graphs == 1


IMPORTS_IN_TWO_THREADS = """
import sys, threading, torch, framejit
importing, tracing = threading.Event(), threading.Event()
double = framejit.jit(lambda x: x * 2, backend="eager")
announce = torch.compiler.assume_constant_result(lambda: tracing.set() or importing.wait())

def lazy(x):
    announce()
    import outer
    return x + outer.value

thread = threading.Thread(target=lambda: __import__("inner"), daemon=True)
thread.start()
print(framejit.jit(lazy, backend="eager", fullgraph=True)(torch.ones(1)).item())
"""


def test_a_traced_import_meets_another_threads_import(tmp_path):
    inner = (
        "import __main__ as main\nmain.importing.set(), main.tracing.wait()\nvalue = main.double(main.torch.ones(1))\n"
    )
    for name, text in {"main": IMPORTS_IN_TWO_THREADS, "outer": "from inner import value\n", "inner": inner}.items():
        (tmp_path / f"{name}.py").write_text(text)
    done = subprocess.run([sys.executable, str(tmp_path / "main.py")], capture_output=True, text=True, timeout=120)
    assert done.stdout == "3.0\n", done.stderr


def test_a_worker_loop_stays_compiled_after_a_conflict():
    jobs, taken = collections.deque(range(6)), []

    def work(x):
        while jobs:
            taken.append(jobs.popleft())
            x = x + 1
            framejit.graph_break()
        return x

    pending, runs = [lambda: taken.append(jobs.popleft())], []
    backend = lambda graph, _: lambda *inputs: (pending and pending.pop()(), runs.append(1), graph(*inputs))[2]  # noqa: E731
    assert framejit.jit(work, backend=backend)(torch.zeros(1)).item() == 5
    assert sorted(taken) == [*range(6)] and len(runs) == 6
