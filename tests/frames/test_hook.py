import sys
import threading

import pytest

from framejit.frames import _hook, hook
from framejit.support import marks


class Pause(hook.Suspension):
    pass


class Spy:
    """A runner that notes the frames offered to it, and answers for some by name."""

    def __init__(self, **answers):
        self.answers, self.offered, self.first_calls = answers, [], 0

    def entry(self, code):
        self.offered.append(code.co_name)
        return self.answers.get(code.co_name)

    def finish(self, suspension):
        return "finished", _hook.is_installed()

    def after_first_call(self):
        self.first_calls += 1


def everything(a, b=2, *rest, c=3, **more):
    return lambda: a


def pair(a, b):
    return a + b


def echo(function, *parameters):
    return *parameters, _hook.is_installed()


def test_entry_gets_bound_parameters_with_the_hook_off():
    spy = Spy(everything=echo, pair=echo)
    entry = hook.Entry(spy, everything)
    assert entry(1) == (1, 2, 3, (), {}, False)
    assert entry(1, 4, 5, c=6, d=7) == (1, 4, 6, (5,), {"d": 7}, False)
    assert hook.Entry(spy, pair)(1, 2) == hook.Entry(spy, pair, 1)(b=2) == (1, 2, False)
    assert hook.Entry(spy, everything, 0)(*range(40))[3] == tuple(range(1, 40))
    assert spy.offered.count("everything") == 2


@pytest.mark.parametrize("call", [lambda entry: entry(1, 2), lambda entry: entry(1, b=2)])
def test_the_three_answers_and_errors(call):
    assert call(hook.Entry(Spy(pair=lambda *_: hook.RUN_ORIGINAL), pair)) == call(hook.Entry(Spy(), pair)) == 3
    assert call(hook.Entry(Spy(pair=lambda *_: Pause()), pair)) == ("finished", False)
    with pytest.raises(ZeroDivisionError):
        call(hook.Entry(Spy(pair=lambda *_: 1 / 0), pair))


def test_a_call_that_does_not_bind_raises_pythons_error():
    with pytest.raises(TypeError, match=r"pair\(\) missing 1 required"):
        hook.Entry(Spy(pair=echo), pair)(1)
    assert not _hook.is_installed()


def test_replaced_frames_release_their_arguments():
    entry, argument = hook.Entry(Spy(pair=lambda *_: None), pair), object()
    before = sys.getrefcount(argument)
    for _ in range(100):
        entry(argument, b=argument)
        hook.call_intercepting(Spy(pair=lambda *_: None), lambda: pair(argument, argument))
    assert sys.getrefcount(argument) == before


def test_only_plain_callees_of_this_thread_are_offered():
    def generator():
        yield pair(1, 2)

    def elsewhere():
        pass

    def caller():
        class Made:
            pass

        thread.start()
        thread.join()
        return next(generator()), marks.disabled(pair)(1, 2), pair(3, 4)

    thread, spy = threading.Thread(target=elsewhere), Spy(pair=lambda function, a, b: a * b)
    assert hook.call_intercepting(spy, caller) == (2, 3, 12)
    assert not {"caller", "generator", "Made", "elsewhere", "<lambda>"} & set(spy.offered)
    assert not _hook.is_installed()


def test_an_entry_pauses_the_watch_of_its_caller():
    outer, entry = Spy(), hook.Entry(Spy(), lambda: everything(1))
    hook.call_intercepting(outer, lambda: (entry(), pair(1, 2)))
    assert outer.offered == ["pair"]


def test_deep_recursion_never_overflows_the_c_stack():
    def plain(depth):
        return depth and 1 + plain(depth - 1)

    def through_entry(depth):
        return depth and 1 + entry(depth - 1)

    entry, limit = hook.Entry(Spy(), through_entry), sys.getrecursionlimit()
    sys.setrecursionlimit(10**7)
    try:
        assert hook.call_intercepting(Spy(), plain, 100_000) == 100_000
        assert entry(400) == 400
        with pytest.raises(RecursionError):
            entry(5 * 10**6)
    finally:
        sys.setrecursionlimit(limit)
