"""What a server relies on: threads, processes, interrupts, other tools in the process, and memory."""

import contextlib
import cProfile
import gc
import io
import os
import pdb
import re
import sys
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import framejit
from framejit.support import progress
from framejit.support.records import Record
from tests.helpers.forks import in_forked_child

X = torch.arange(8.0)
pytestmark = pytest.mark.usefixtures("fresh_state")


def smooth(x):
    return x.tanh() * 2 + 1


@framejit.disable
def opaque(x):
    return x


def broken_up(x):
    y = opaque(x + 1)
    if opaque(y.sum() > 0):
        y = smooth(y)
    return y * 2


@pytest.mark.parametrize(("function", "graphs"), [(smooth, 1), (broken_up, 3)])
def test_eight_threads_calling_cold_compile_once(function, graphs):
    fast, barrier = framejit.jit(function), threading.Barrier(8)

    def work(number):
        barrier.wait(timeout=30)
        return [fast(x=X + number) for _ in range(50)][-1]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)
    torch.testing.assert_close(results, [function(X + number) for number in range(8)])
    assert framejit.stats(fast).graphs == graphs


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_child_forked_while_another_thread_compiles_can_compile():
    compiling, forked = threading.Event(), threading.Event()

    def slow_backend(graph_module, example_inputs):
        compiling.set()
        forked.wait(timeout=60)
        return graph_module.forward

    def child():
        fast = framejit.jit(broken_up)
        return fast(X).tolist(), framejit.stats(fast).graphs, torch.compiler.is_compiling()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(framejit.jit(smooth, backend=slow_backend), X)
        assert compiling.wait(timeout=60)
        answer = in_forked_child(child)
        forked.set()
    assert answer == (pytest.approx(broken_up(X).tolist()), 3, False)


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_data_loader_workers():
    fast = framejit.jit(smooth)
    fast(X)
    rows = [X + number for number in range(4)] + [X.double()]
    loader = DataLoader(
        rows, batch_size=None, collate_fn=fast, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    torch.testing.assert_close(list(loader), [smooth(row) for row in rows])


def test_interrupt_at_any_point_of_a_compile_leaves_the_function_usable():
    def step(x, log):
        log.append("once")
        with torch.no_grad():
            return smooth(x)

    def run_interrupted(after_calls):
        """Interrupts are delivered as functions start. Returns how many started."""
        started = 0

        def interrupt(frame, event, argument):
            nonlocal started
            started += event == "call"
            if started == after_calls and event == "call":
                raise KeyboardInterrupt

        framejit.reset()
        sys.setprofile(interrupt)
        try:
            fast(X, [])
        finally:
            sys.setprofile(None)
        return started

    fast = framejit.jit(step)
    fast(X, [])
    total, interrupted = run_interrupted(None), 0
    for point in range(1, total, total // 40):
        try:
            run_interrupted(point)
        except KeyboardInterrupt:
            interrupted += 1
        assert (torch.is_grad_enabled(), torch.compiler.is_compiling()) == (True, False)
        log = []
        torch.testing.assert_close(fast(X, log), smooth(X))
        assert log == ["once"]
        assert framejit.stats(fast).graphs >= 1
    assert interrupted >= 30


def test_torch_compile_in_the_same_process():
    fast, seen = framejit.jit(broken_up), []

    def spy(graph_module, example_inputs):
        seen.append(graph_module)
        return graph_module.forward

    inner = torch.compile(smooth, backend=spy)
    outside_ours = torch.compile(lambda x: fast(x + 1) - 1, backend=spy)
    inside_ours = framejit.jit(lambda x: inner(x + 1) - 1)
    for _ in range(2):
        torch.testing.assert_close(outside_ours(X), broken_up(X + 1) - 1)
        torch.testing.assert_close(inside_ours(X), smooth(X + 1) - 1)
        torch.testing.assert_close(fast(X), broken_up(X))
    assert seen
    assert framejit.stats(fast).graphs == 3
    assert framejit.stats(inside_ours).graphs >= 1


def test_profiler_and_line_tracer():
    fast, lines = framejit.jit(broken_up), set()

    def trace(frame, event, argument):
        lines.add((frame.f_code.co_name, event))
        return trace

    with cProfile.Profile() as profile:
        torch.testing.assert_close(fast(x=X), broken_up(X))
    assert profile.getstats()
    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        result = fast(x=X.double())
    finally:
        sys.settrace(earlier)
    torch.testing.assert_close(result, broken_up(X.double()))
    assert ("opaque", "line") in lines
    assert framejit.stats(fast).graphs == 6


def test_debugger_steps_through_the_users_frame(monkeypatch, capsys):
    def function(x):
        y = x + 1
        breakpoint()
        z = y * 2
        return z + 1

    steps = "n\n" * (2 if sys.version_info >= (3, 13) else 1)  # it then stops on the line of `breakpoint()`
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"p y[0]\n{steps}p z[0]\nc\n"))
    monkeypatch.setattr(sys, "breakpointhook", lambda: pdb.Pdb(nosigint=True, readrc=False).set_trace(sys._getframe(1)))
    fast, earlier = framejit.jit(function), sys.gettrace()
    try:
        result = fast(X)
    finally:
        sys.settrace(earlier)
    assert re.findall(r"tensor\(.*\)$", capsys.readouterr().out, re.MULTILINE) == ["tensor(1.)", "tensor(2.)"]
    assert (result[0], framejit.stats(fast).graphs) == (3, 1)


def test_torch_profiler_shows_kernels_by_name():
    fast = framejit.jit(smooth)
    fast(X)
    with torch.profiler.profile() as profile:
        fast(X)
    (kernel,) = framejit.report(fast).kernels
    assert any(kernel.name in event.name for event in profile.events())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model, **options: framejit.jit(model, **options),
        lambda model, **options: framejit.jit(model.forward, **options),
        lambda model, **options: framejit.jit(lambda x: broken_up(model(x)), **options),
    ],
    ids=["module", "method", "closure"],
)
def test_deleted_model_is_freed_with_its_compiled_code(wrap):
    references = []

    def backend(graph_module, example_inputs):
        references.append(weakref.ref(graph_module))
        return graph_module.forward

    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
    wrap(model, backend=backend)(X).sum().backward()
    assert references
    references += map(weakref.ref, (model, *model.parameters()))
    del model
    gc.collect()
    gc.collect()  # the first one frees the model, which lets go of the code
    assert [reference() for reference in references] == [None] * len(references)


def test_inputs_are_freed_at_once_without_the_collector():
    fast = framejit.jit(broken_up)
    gc.disable()
    try:
        for _ in range(2):
            x = X.clone()
            references = weakref.ref(x), weakref.ref(fast(x))
            del x
            assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.skipif(sys.platform != "linux" or "ASAN_OPTIONS" in os.environ, reason="needs the true resident size")
@pytest.mark.parametrize(("function", "calls"), [(smooth, 1_000_000), (broken_up, 40_000)])
def test_many_calls_do_not_grow_memory(function, calls):
    fast = framejit.jit(function)
    for _ in range(100):
        fast(X), fast(x=X)
    blocks, rises = sys.getallocatedblocks(), []
    for _ in range(4):
        resident = resident_bytes()
        for _ in range(calls // 8):
            fast(X), fast(x=X)
        rises.append(resident_bytes() - resident)
    assert sys.getallocatedblocks() - blocks < 1000
    assert min(rises) < 2**18  # a leak shows in every quarter; free pages that malloc touches again, only once


def test_recursion_through_the_jitted_name():
    @framejit.jit(backend="eager")
    def descend(x, depth):
        return x if depth == 0 else descend(x + 1, depth - 1)

    assert descend(X, 300)[0] == 300
    with pytest.raises(RecursionError):
        descend(X, -1)
    assert descend(X, 2)[0] == 2


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compile_shows_progress_only_on_a_terminal(is_terminal, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with progress.compiling(Record("quick")):
        pass
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    with progress.compiling(record := Record("slow")), record.phase("trace"):
        time.sleep(0.5)
    shown = capsys.readouterr().err
    assert "quick" not in shown
    assert ("compiling slow (trace)" in shown and shown.endswith(" \r")) if is_terminal else shown == ""


def test_a_first_call_on_a_nearly_full_stack_runs_or_overflows():
    fast, x = framejit.jit(lambda x: x + 41, backend="eager"), torch.ones(1)

    def descend():
        """Calls it at every depth, deepest first."""
        results = []
        with contextlib.suppress(RecursionError):
            results = descend()
            results.append(fast(x))
        return results

    with warnings.catch_warnings(action="ignore"):
        assert {result.item() for result in descend()} == {42}
    assert framejit.stats(fast).graphs == 1
