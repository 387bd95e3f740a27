"""What other threads do to shared objects while a graph runs is not lost."""

import collections
import concurrent.futures
import heapq
import itertools
import subprocess
import sys
import threading
import types
import warnings

import pytest
import torch

import framejit
from framejit.api import require_session
from framejit.frames import loop
from framejit.tracer.state import Tracer
from tests.helpers import thread_programs


@pytest.mark.parametrize("first", range(0, 24, 4))
def test_random_programs_lose_no_update(first):
    assert sum(map(thread_programs.check, range(first, first + 4))) >= 4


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


def _pop(jobs, state):
    if jobs:
        return jobs.pop()


def _pop_item(jobs, state):
    if jobs:
        return jobs.popitem()


def _pop_by_flag(jobs, state):
    if state.is_verbose:
        print(end="")
    if jobs:
        return jobs.pop()


def _drain(jobs, state):
    batch = jobs[:]
    del jobs[:]
    return batch


@pytest.mark.parametrize(
    ("take", "full"), [(_pop, [1]), (_pop, collections.deque([1])), (_pop_item, {1: 1}), (_pop_by_flag, [1])]
)
def test_a_change_in_the_middle_of_a_trace_splits_no_update(take, full, monkeypatch):
    """Another thread takes the last job at each read of the trace in turn, and later between any two segments."""
    note_read = Tracer.note_read
    for moment in itertools.count():
        jobs, state, reads = full.copy(), types.SimpleNamespace(is_verbose=True), itertools.count()

        def interfering(*args, jobs=jobs, state=state, reads=reads, moment=moment):
            if next(reads) == moment:
                jobs.clear()
                state.is_verbose = False
            return note_read(*args)

        framejit.reset()
        jitted = framejit.jit(lambda x, jobs, state: (take(jobs, state), x + 1), backend="eager")
        with monkeypatch.context() as patches:
            patches.setattr(Tracer, "note_read", interfering)
            jitted(torch.ones(2), jobs, state)
        if next(reads) <= moment:
            break
        with monkeypatch.context() as patches:
            patches.setattr(loop, "deliver_signals", jobs.clear)
            jobs.update(full) if isinstance(jobs, dict) else jobs.extend(full)
            jitted(torch.ones(2), jobs, state)
        assert {cause.kind for cause in require_session(jitted, "").record.breaks} <= {"side-effect"}
    assert moment > 2


@pytest.mark.parametrize(("take", "jobs"), [(set.pop, {1}), (heapq.heappop, [1])])
def test_a_break_does_not_part_a_pop_from_its_test(take, jobs, monkeypatch):
    jitted = framejit.jit(lambda x, jobs: (x + 1, take(jobs) if jobs else None)[1], backend="eager")
    assert jitted(torch.ones(2), jobs.copy()) == 1
    monkeypatch.setattr(loop, "deliver_signals", jobs.clear)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(jitted, torch.ones(2), jobs).result() is None


def test_a_queue_of_ever_new_lengths_is_drained_in_one_go(monkeypatch):
    jobs, taken, stop = [], [], threading.Event()
    other = threading.Thread(target=stop.wait)
    jitted = framejit.jit(lambda x: (x + 1, _drain(jobs, None))[1], backend="eager")
    arrivals = itertools.count()
    monkeypatch.setattr(loop, "deliver_signals", lambda: jobs.append(next(arrivals)))
    other.start()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for length in range(9):
            jobs.extend(itertools.islice(arrivals, length))
            taken += jitted(torch.ones(2))
    stop.set()
    other.join()
    assert [*taken, *jobs] == list(range(next(arrivals)))
