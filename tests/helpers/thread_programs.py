"""Seeded random programs that update shared objects between tensor operators, run by several threads at once.

CPython runs each statement below without a switch of threads, so what they add up to does not depend on the order.
"""

import random
import textwrap
import threading
import time
import warnings
from collections import Counter

import torch

import framejit

PRELUDE = """
import collections, torch
class Box:
    calls = 0
    def __init__(self): self.calls, self.ticket, self.inbox = 0, 0, []
class Slotted:
    __slots__ = ("calls",)
box, slotted, total, single = Box(), Slotted(), 0, [0]
slotted.calls = 0
table, lazy, tally, ordered = {"calls": 0}, {}, collections.Counter(), collections.OrderedDict(calls=0)
queue, stack, pending, seen = collections.deque(), [], {}, set()
taken, tickets = [], []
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
    *(f"if stack: taken.append(stack.{pop})" for pop in ("pop()", "pop(0)")),
    "batch, box.inbox = box.inbox, []; taken.extend(batch)",
    "batch = stack[:]; del stack[:]; taken.extend(batch)",
    "if 'job' in pending: del pending['job']",
)
OPERATORS = ("x = x.sin()", "x = x * 2", "own.add_(1)")
THREADS, CALLS = 3, 6


def _yielding(graph, inputs):
    """A backend whose graphs are sure to let the other threads run."""

    def run(*inputs):
        time.sleep(1e-4)
        return graph(*inputs)

    return run


def program(seed):
    draw = random.Random(seed)
    operators = OPERATORS[: draw.choice((2, 3))]
    family = draw.choice(("", "", "queue", "stack", "inbox"))
    statements = [text for text in STATEMENTS if family in text]
    lines = [draw.choice(statements if draw.random() < 0.65 else operators) for _ in range(draw.randint(2, 7))]
    if draw.random() < 0.3 and not any("ticket" in line for line in lines):
        lines = ["for _ in range(2):", *(textwrap.indent(line, "    ") for line in lines)]
    lines.insert(draw.choice((0, len(lines))), "x = x + 1")
    return PRELUDE.replace("{body}", textwrap.indent("\n".join(lines), " " * 8))


def _observe(code, wrap):
    """The last thread runs the program without the JIT."""
    names, errors = {}, []
    exec(code, names)
    plain, read_cell = names["make"]()
    jitted, owns = wrap(plain), [torch.zeros(2) for _ in range(THREADS)]
    finished = [threading.Event() for _ in range(CALLS)]

    def work(number):
        for call in range(CALLS):
            try:
                if number == THREADS - 1:
                    finished[max(0, call - 1)].wait()  # or it would be done before the first compile is
                (plain if number == THREADS - 1 else jitted)(torch.ones(2), owns[number], number * CALLS + call)
            except Exception as error:
                errors.append(repr(error))
            finished[call].set() if number < THREADS - 1 else None

    threads = [threading.Thread(target=work, args=(number,)) for number in range(THREADS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    jobs = Counter([*names["taken"], *names["queue"], *names["stack"], *names["box"].inbox])
    counters = {counter: read_cell() if counter == "cell" else eval(counter, names) for counter in COUNTERS}
    state = {name: names[name] for name in ("lazy", "seen")} | {"tickets": sorted(names["tickets"])}
    return {"errors": errors, "jobs": jobs, "tensors": [own.tolist() for own in owns], **counters, **state}


def check(seed):
    """Raises AssertionError if an update is lost or repeated. Gives the number of graphs."""
    source = program(seed)
    code = compile(source, f"<program {seed}>", "exec")
    framejit.reset()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = _observe(code, lambda main: main)
        actual = _observe(code, lambda main: framejit.jit(main, backend=_yielding))
    different = {name: (actual[name], value) for name, value in expected.items() if actual[name] != value}
    assert not different, f"jitted and plain: {different}\n{source[source.index('    def main') :]}"
    return framejit.stats().graphs
