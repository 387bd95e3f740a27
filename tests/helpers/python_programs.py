"""Seeded random Python programs: control flow, aliasing, mutation, exceptions, and graph breaks at random places."""

import random
import warnings

import torch

import framejit
from tests.helpers.differential import assert_same, outcome

PRELUDE = """
import collections, contextlib, itertools, torch, framejit
log, setting, table = [], 1, {"a": 1}

class Box:
    shared = 2
    def __init__(self, value): self.value = value
    @property
    def double(self): return self.value * 2
    def __add__(self, other): log.append("add"); return self.value + other
    def __enter__(self): log.append("enter"); return self.value
    def __exit__(self, kind, error, traceback):
        log.append(("exit", kind and kind.__name__, torch.is_grad_enabled()))
        return kind is KeyError

@contextlib.contextmanager
def section(name):
    log.append(name)
    try: yield len(log)
    finally: log.append("left " + name)

def countdown(n):
    try:
        while n > 0:
            n -= (yield n) or 1
    finally: log.append("done")
"""
INTS, TENSORS, LISTS, DICTS, BOXES = "ij", "xy", "pq", "de", "ab"
STATE = "i, j, x, y, p, q, d, e, a, b"
ERRORS = ("KeyError", "IndexError", "ValueError", "ZeroDivisionError", "(KeyError, AttributeError)", "Exception")


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def pick(self, *options):
        """One of the templates, with its holes filled."""
        return self.random.choice(options).format_map(self)

    def __getitem__(self, hole):
        names = {"i": INTS, "t": TENSORS, "l": LISTS, "d": DICTS, "b": BOXES, "n": "01235", "error": ERRORS}
        return self.random.choice(names[hole]) if hole in names else getattr(self, hole)()

    def key(self):
        return self.pick("'a'", "'b'", "'c'", "{i} % 2")

    def int(self):
        if self.random.random() < 0.55:
            return self.pick("{i}", "{i}", "{n}", "setting", "{b}.value", "Box.shared", "len({l})", "{t}.shape[0]")
        return self.pick(
            *(
                "({int} + {int})",
                "({int} - {n})",
                "({int} * {int} % 7)",
                "({int} // {int})",
                "{l}[{int} % 3]",
                "{l}[-1]",
            ),
            *("{d}[{key}]", "{d}.get({key}, {n})", "table.get({key}, 0)", "{b}.double", "({b} + {int})", "{l}.pop()"),
            *("sum(v for v in {l} if v != {n})", "max({int}, {int})", "({int} if {test} else {int})", "len(log) % 4"),
            *("int({t}.sum().item()) % 5", "getattr({b}, 'extra', {n})", "{b}.extra", "next(countdown({n}), 9)"),
            *("len([v + {n} for v in {l}])", "(lambda v: v + {i})({int})", "len(f'{{{i}}}{{{l}!r}}')"),
        )

    def test(self):
        return self.pick(
            *("{int} < {int}", "{int} == {n}", "{l}", "not {d}", "{key} in {d}", "{int} in {l}", "{l} is {l}"),
            *("{b} is {b}", "{t} is {t}", "{t}.sum() > {n}", "({test} and {test})", "({test} or {test})", "{l} == {l}"),
            *("hasattr({b}, 'extra')", "torch.is_grad_enabled()", "any(v > {n} for v in {l})"),
        )

    def tensor(self):
        return self.pick(
            *("{t}", "{t} + {int}", "({t} - {t}).abs()", "{t}.flip(0)", "{t}.clamp(max={int})", "{t}[:]", "{t} % 5"),
            *("{t}[torch.full_like({t}, {int}, dtype=torch.long)]", "{t} + torch.randint(3, {t}.shape)"),
        )

    def simple(self):
        return self.pick(
            *("{i} = {int} % 9", "{i} += 1", "{t} = {tensor}", "{t} = {tensor}", "{t} += {n}", "{t}[{int}] = {n}"),
            *(
                "{l}.append({int})",
                "{l}[{n}] = {int}",
                "{l} = {l}",
                "{l} = {l}[1:] + [{int}]",
                "{l}.sort()",
                "del {l}[0]",
            ),
            *("{d}[{key}] = {int}", "del {d}[{key}]", "{d}.pop({key}, 0)", "{d} = {d}", "{d} = {{**{d}, {key}: {n}}}"),
            *("{d}.setdefault({key}, {int})", "table[{key}] = {int}", "setting = {int} % 4", "Box.shared = {int} % 4"),
            *("{b}.value = {int} % 9", "{b}.extra = {int}", "del {b}.extra", "{b} = {b}", "{b} = Box({int})"),
            *("log.append({int})", "log.append({tensor})", "log.append({l})", "log.append(list({d}.items()))"),
            *(
                "i, j = j, i",
                "{i}, *{l} = {l}",
                "assert {test}, {int}",
                "framejit.graph_break()",
                "framejit.graph_break()",
            ),
        )

    def block(self, depth, in_loop, callable_count):
        lines = []
        for _ in range(self.random.randint(1, 3 if depth else 6)):
            lines += self.statement(depth, in_loop, callable_count)
        return ["    " + line for line in lines]

    def statement(self, depth, in_loop, callable_count):
        def body(loop=in_loop):
            return self.block(depth + 1, loop, callable_count)

        kind = self.random.randrange(16 if depth < 3 else 10)
        if kind == 0 and callable_count:
            return [f"{STATE} = function{self.random.randrange(callable_count)}({STATE})"]
        if kind == 1 and depth:
            exits = ["raise ValueError({int})", "raise KeyError({key}) from None", f"return {STATE}"]
            return [self.pick("if {test}:"), "    " + self.pick(*exits, *["break", "continue"] * in_loop)]
        if kind < 10:
            return [self.simple()]
        if kind == 10:
            return [self.pick("if {test}:"), *body(), "else:", *body()]
        if kind == 11:
            header = self.pick(
                *("for {i} in range({int} % 4):", "for {i} in {l}[:3]:", "for {i} in countdown({n} % 4):"),
                *("for i, j in enumerate(tuple({l})[:3]):", "for i, j in zip(itertools.count(), {l}[:2]):"),
            )
            return [header, *body(loop=True), *(["else:", *body()] if self.random.random() < 0.2 else [])]
        if kind == 12:
            trips = f"trips{depth}"
            return [f"{trips} = 0", f"while {trips} < 3 and {self.test()}:", f"    {trips} += 1", *body(loop=True)]
        if kind == 13:
            return [self.pick("with {b} as {i}:", "with section('s'):", "with torch.no_grad():"), *body()]
        lines = ["try:", *body()]
        if kind == 14 or self.random.random() < 0.5:
            lines += [self.pick("except {error} as error:"), "    log.append(repr(error))", *body()]
            lines += ["    raise"] * (self.random.random() < 0.15)
        return lines + (["finally:", *body(loop=False)] if kind == 15 else [])

    def program(self):
        lines, count = [], self.random.randint(1, 3)
        for number in range(count):
            lines += [f"def function{number}({STATE}):", "    global setting"]
            lines += [*self.block(0, False, number), "    x = x + 1", f"    return {STATE}"]
        return "\n".join([*lines, f"main = function{count - 1}"])


def _observe(code, seed, wrap):
    """Several calls, with the arguments, their aliasing and the globals changed in between."""
    namespace, choices, seen = {}, random.Random(seed), []
    exec(code, namespace)
    main, box = wrap(namespace["main"]), namespace["Box"]
    torch.manual_seed(seed)
    for call in range(4):
        if call != 1:
            arguments_seed = choices.random()
            namespace["setting"], box.shared = choices.randrange(3), choices.randrange(3)
        draw = random.Random(arguments_seed)
        size = draw.choice((3, 3, 4))
        makers = (
            lambda draw=draw: draw.randrange(4),
            lambda draw=draw, size=size: torch.arange(float(size)) - draw.randrange(3),
            lambda draw=draw: [draw.randrange(4) for _ in range(draw.choice((3, 4, 4)))],
            lambda draw=draw: {key: draw.randrange(4) for key in draw.sample(["a", "b", "c", 0, 1], 4)},
            lambda draw=draw, box=box: box(draw.randrange(4)),
        )
        args = []
        for make in makers:
            first = make()
            args += [first, first if draw.random() < 0.25 else make()]
        result = outcome(main, *args)
        state = (namespace["setting"], box.shared, dict(namespace["table"]), torch.is_grad_enabled(), torch.rand(1))
        seen.append((result, args, list(namespace["log"]), state))
    return seen


def check(seed, backend="eager"):
    """Raises AssertionError if the program behaves differently when jitted. Gives the number of graphs."""
    source = Writer(seed).program()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        code = compile(PRELUDE + source, f"<program {seed}>", "exec")
        framejit.reset()
        expected = _observe(code, seed, lambda main: main)
        actual = _observe(code, seed, lambda main: framejit.jit(main, backend=backend))
    try:
        assert_same(actual, expected)
    except AssertionError as difference:
        raise AssertionError(f"{difference}\n{source}") from None
    return framejit.stats().graphs
