"""A signal that is pending while framejit's objects are freed still raises in the user's code."""

import _thread
import functools
import operator
import signal
import weakref

import pytest

from framejit.support import weak

TABLE = weak.table(weakref.WeakValueDictionary())


class Plain:
    pass


class WithFinalizer:
    @weak.finalizer
    def __del__(self):
        self.log.append("freed")


def in_a_table(log):
    TABLE["key"] = item = Plain()
    weak.Finalize(item, log.append, "freed")
    return item


def with_a_finalizer(log):
    item = WithFinalizer()
    item.log = log
    return item


@pytest.mark.parametrize("make", [in_a_table, with_a_finalizer])
def test_freeing_swallows_no_signal(make):
    def time_out(*_):
        raise TimeoutError

    log = []
    holder = [make(log)]
    earlier = signal.signal(signal.SIGUSR1, time_out)
    try:
        with pytest.raises(TimeoutError):
            # No Python code runs between the two steps, so the callbacks are the first to meet the signal.
            list(map(operator.call, [functools.partial(_thread.interrupt_main, signal.SIGUSR1), holder.clear]))
            for _ in range(100):
                pass
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert (log, len(TABLE.data)) == (["freed"], 0)
