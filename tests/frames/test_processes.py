"""Forks, greenlets and limits that the process puts on itself."""

import contextlib
import ctypes
import gc
import subprocess
import sys
import threading

import greenlet
import pytest
import torch

import framejit
from framejit.frames import _hook
from framejit.support import interrupts
from tests.helpers.forks import in_forked_child

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")

X = torch.arange(4.0)


@pytest.mark.parametrize("function", [lambda x: x * 2 + 1, lambda x: x.cumsum(1)], ids=["pointwise", "cumsum"])
def test_a_child_can_use_threads_after_kernels_have(function):
    def child():
        return torch.ones(1 << 20).sum().item(), fast(x).sum().item()

    fast, x, threads = framejit.jit(function), torch.ones(128, 256), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = 1 << 20, fast(x).sum().item()
        assert in_forked_child(child) == expected == child()
    finally:
        torch.set_num_threads(threads)


def test_a_fork_waits_for_a_safe_point_of_another_threads_compile():
    def compiling():
        with interrupts.without_forks():
            state.append("half done")
            started.set()
            while not interrupts._gate.forks:
                pass
            state[:] = ["whole"]
            interrupts.safe_point()
            state.append("half done")

    state, started, thread = [], threading.Event(), threading.Thread(target=compiling)
    thread.start()
    started.wait()
    assert in_forked_child(lambda: (state, gc.isenabled())) == (["whole"], True)
    thread.join()


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_a_process_that_may_not_generate_code_warns_and_runs():
    def child():
        if ctypes.CDLL(None).prctl(65, *map(ctypes.c_ulong, (1, 0, 0, 0))):  # PR_SET_MDWE
            return None
        with pytest.warns(framejit.FramejitWarning, match="MemoryDenyWriteExecute"):
            before.sum().backward()
        fast = framejit.jit(lambda x: x.exp() * 0 + 5)
        return x.grad.tolist(), fast(X).tolist(), framejit.stats(fast).graphs

    def can_differentiate():
        with contextlib.suppress(RuntimeError):
            return bool(torch.autograd.grad(x.sum(), x))

    x = X.clone().requires_grad_()
    before = framejit.jit(lambda x: x * x)(x)
    if not in_forked_child(can_differentiate):
        pytest.skip("this build of torch has started autograd's threads, and runs no backward after a fork")
    if (answer := in_forked_child(child)) is None:
        pytest.skip("this kernel has no PR_SET_MDWE")
    assert answer == ([0, 2, 4, 6], [5] * 4, 1)


def test_greenlets_that_wait_inside_generators_leave_the_hook_off():
    def source():
        yield greenlet.getcurrent().parent.switch()

    def consume(x, items):
        return (x + 1) * next(items)

    def unrelated(x):
        return x.sin()

    fast = framejit.jit(consume)
    waiting = [greenlet.greenlet(lambda: fast(X, source())) for _ in range(2)]
    for one in waiting:
        one.switch()
    before = framejit.stats().graphs
    unrelated(X)
    assert (framejit.stats().graphs, _hook.is_installed()) == (before, False)
    assert [one.switch(2)[0] for one in waiting] == [2, 2]
    assert not _hook.is_installed()


def test_a_hook_that_is_put_back_late_does_not_bring_back_its_predecessor():
    program = """
import ctypes, functools
from framejit.frames import hook
api = ctypes.pythonapi
api.PyInterpreterState_Get.restype = api._PyInterpreterState_GetEvalFrameFunc.restype = ctypes.c_void_p
state = ctypes.c_void_p(api.PyInterpreterState_Get())
get = functools.partial(api._PyInterpreterState_GetEvalFrameFunc, state)
put = functools.partial(api._PyInterpreterState_SetEvalFrameFunc, state)
default, ours, other = get(), hook.call_intercepting(None, get), ctypes.c_void_p(8)  # which is never called
put(other), hook.call_intercepting(None, get), put(ctypes.c_void_p(ours))
(lambda: None)()
print(get() == default)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "True\n"


def test_framejits_frames_leave_the_users_cleanup_room_under_the_recursion_limit():
    def depth_left():
        try:
            return depth_left() + 1
        except RecursionError:
            return 0

    def cramped(x, log):
        limit = sys.getrecursionlimit()
        try:
            sys.setrecursionlimit(limit - framejit.disable(depth_left)() + 4)
            log.append(x.sum().item())
            int("no number")
        finally:
            sys.setrecursionlimit(limit)
            log.append("restored")

    log = []
    with pytest.raises(ValueError, match="no number"):
        framejit.jit(cramped)(X, log)
    assert log == [6, "restored"]


def test_a_profile_with_stacks_around_a_compile_can_be_read():
    fast = framejit.jit(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()))
    with torch.profiler.profile(with_stack=True) as profile:
        fast(X).sum().backward()
    assert len(profile.key_averages()) > 0
    assert not any("trace_segment" in event.name for event in profile.events())
