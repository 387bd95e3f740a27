"""Seeded random programs that update shared objects between tensor operators, run by several threads at once.

CPython runs each statement below without a switch of threads, so what they add up to does not depend on the order.
"""

import contextlib
import itertools
import random
import textwrap
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch

import framejit
from framejit.frames import loop
from framejit.tracer.state import Tracer

PRELUDE = """
import collections, heapq, torch
class Box:
    calls = 0
    def __init__(self): self.calls, self.ticket, self.inbox, self.is_open = 0, 0, [], False
class Slotted:
    __slots__ = ("calls",)
box, slotted, total, single = Box(), Slotted(), 0, [0]
slotted.calls = 0
table, lazy, tally, ordered = {"calls": 0}, {}, collections.Counter(), collections.OrderedDict(calls=0)
queue, stack, pending, seen = collections.deque(), [], {}, set()
taken, tickets, inverse, loose, heap = [], [], {}, set(), []
def make():
    cell = 0
    def main(x, own, job):
        global total
        nonlocal cell
{body}
        return x
    return main, lambda: cell
"""
COUNTERS = ("table['calls']", "ordered['calls']", "tally['calls']", "box.calls", "slotted.calls", "Box.calls")
COUNTERS += ("total", "cell", "single[0]")
STATEMENTS = (
    *(f"{counter} += 1" for counter in COUNTERS),
    "if job % 2 not in lazy: lazy[job % 2] = 0\nlazy[job % 2] += 1",
    "ticket = box.ticket; box.ticket += 1; tickets.append(ticket)",
    *(f"{line}.append(job)" for line in ("queue", "stack", "box.inbox")),
    *("queue.appendleft(job)", "stack.insert(0, job)", "seen.add(job % 3)", "pending['job'] = 1"),
    *(f"if {line}: taken.append({line}.{pop})" for line, pop in (("queue", "popleft()"), ("queue", "pop()"))),
    "if inverse: taken.append(inverse.popitem()[1])",
    "inverse[object()] = job",
    *("loose.add((object(), job))", "if loose: taken.append(loose.pop()[1])"),
    *("heapq.heappush(heap, job)", "if heap: taken.append(heapq.heappop(heap))"),
    "if box.is_open: box.is_open = False; box.calls += 1\nelse: box.is_open = True; box.calls += 1",
    *(f"if stack: taken.append(stack.{pop})" for pop in ("pop()", "pop(0)")),
    "batch, box.inbox = box.inbox, []; taken.extend(batch)",
    "batch = stack[:]; del stack[:]; taken.extend(batch)",
    "if 'job' in pending: del pending['job']",
)
OPERATORS = ("x = x.sin()", "x = x * 2", "own.add_(1)")
THREADS, CALLS, PLAIN_CALLS = 2, 6, 60  # jitted calls in each of those threads, and plain calls in one more


def program(seed):
    draw = random.Random(seed)
    operators = OPERATORS[: draw.choice((2, 3))]
    family = draw.choice(("", "", "queue", "stack", "inbox", "inverse", "is_open", "loose", "heap"))
    statements = [text for text in STATEMENTS if family in text]
    lines = [draw.choice(statements if draw.random() < 0.65 else operators) for _ in range(draw.randint(2, 7))]
    if draw.random() < 0.3 and not any("ticket" in line for line in lines):
        lines = ["for _ in range(2):", *(textwrap.indent(line, "    ") for line in lines)]
    lines.insert(draw.choice((0, len(lines))), "x = x + 1")
    return PRELUDE.replace("{body}", textwrap.indent("\n".join(lines), " " * 8))


@contextlib.contextmanager
def _switching(switch):
    """Calls `switch` in traces and between segments, and gives a backend that calls it in graphs."""

    def before(function):
        return lambda *args: (switch(function is note_read), function(*args))[1]

    note_read = Tracer.note_read
    with (
        mock.patch.object(Tracer, "note_read", before(note_read)),
        mock.patch.object(loop, "deliver_signals", before(loop.deliver_signals)),
    ):
        yield lambda graph, inputs: before(graph)


def in_turns(plain, call):
    """Each switch of threads comes at a seeded point, and lasts for one call. So a seed always gives the same run."""
    draw, waiting = random.Random(0), [THREADS] * PLAIN_CALLS + [1] * CALLS
    draw.shuffle(waiting)

    def switch(is_tracing):
        is_due = waiting and threading.current_thread() is first and draw.random() < (0.1 if is_tracing else 0.7)
        if is_due and (waiting[-1] == THREADS or not is_tracing):  # a jitted call would wait for this compile
            pool.submit(take_turn, waiting.pop()).result()

    def take_turn(thread):
        call(plain if thread == THREADS else jitted, thread)

    with _switching(switch) as backend, ThreadPoolExecutor(1) as pool:
        first, jitted = threading.current_thread(), framejit.jit(plain, backend=backend)
        pool.submit(int).result()
        for _ in range(CALLS):
            take_turn(0)
        while waiting:
            take_turn(waiting.pop())


def at_once(plain, call):
    """The threads run freely. The plain one is held back, or it would be done before the first compile is."""
    turns = threading.Semaphore(0)

    def switch(is_tracing):
        if not is_tracing or random.random() < 0.1:
            turns.release()
            time.sleep(1e-4)

    with _switching(switch) as backend, ThreadPoolExecutor(THREADS + 1) as pool:
        jitted = framejit.jit(plain, backend=backend)
        pool.submit(lambda: [turns.acquire() and call(plain, THREADS) for _ in range(PLAIN_CALLS)])
        list(pool.map(lambda thread: [call(jitted, thread) for _ in range(CALLS)], range(THREADS)))
        turns.release(PLAIN_CALLS)


def _without_the_jit(plain, call):
    for thread in [*range(THREADS)] * CALLS + [THREADS] * PLAIN_CALLS:
        call(plain, thread)


def _observe(code, schedule):
    names, errors = {}, []
    exec(code, names)
    plain, read_cell = names["make"]()
    owns, numbers = [torch.zeros(2) for _ in range(THREADS + 1)], itertools.count()

    def call(function, thread):
        try:
            function(torch.ones(2), owns[thread], next(numbers))
        except Exception as error:
            errors.append(repr(error))

    schedule(plain, call)
    jobs = Counter([*names["taken"], *names["queue"], *names["stack"], *names["box"].inbox, *names["inverse"].values()])
    jobs.update([*names["heap"], *(job for _, job in names["loose"])])
    counters = {counter: read_cell() if counter == "cell" else eval(counter, names) for counter in COUNTERS}
    state = {name: names[name] for name in ("lazy", "seen")} | {"tickets": sorted(names["tickets"])}
    state["is_open"] = names["box"].is_open
    return {"errors": errors, "jobs": jobs, "tensors": [own.tolist() for own in owns], **counters, **state}


def check(seed, schedule=in_turns):
    """Raises AssertionError if an update is lost or repeated. Gives the number of graphs."""
    source = program(seed)
    code = compile(source, f"<program {seed}>", "exec")
    framejit.reset()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = _observe(code, _without_the_jit)
        actual = _observe(code, schedule)
    different = {name: (actual[name], value) for name, value in expected.items() if actual[name] != value}
    assert not different, f"jitted and plain: {different}\n{source[source.index('    def main') :]}"
    return framejit.stats().graphs
