"""Compares random programs with eager: loops and branches on data, with writes, gradients and failures."""

import random
import sys
import warnings

import torch

import framejit
from conformance.seeds import parser_for, sweep

TENSORS = ("a", "b", "c", "state['h']")
UNARY = ("torch.tanh({x})", "({x} * 0.5)", "torch.sin({x}) * 0.7", "({x} @ w).tanh() * 0.5", "{x}.softmax(-1)", "{x}")
BINARY = ("({x} + {y}) * 0.4", "({x} * {y}).tanh() * 0.5", "torch.where({x} > 0.013, {x}, {y}) * 0.9")
RARE = ("{x} * 0.5 + torch.rand(2, 3) * 0.1", "{x} * (0.5 + 0.1 * (n % 3))", "{x} * s", "{x}.detach() * 0.5")
ROWS = (
    "xs[{t}]",
    "xs[len(xs) - 1 - {t}]",
    "(xs[{t}, :1].expand(2, 3) * 1)",
    "table[picks[{t}]]",
    "out[{t} - 1].clone()",
)
TESTS = ("{x}.sum() > 0.113", "{x}[0, 0] < {x}[1, 1] + 0.013", "{x}.mean().item() > 0.0137", "({x} > 0.613).any()")
LOOPS = (
    "for {t} in range(len(xs)):",
    "for {t} in range(1, len(xs)):",
    "for {t} in reversed(range(len(xs))):",
    "for {t}, row in enumerate(xs):",
    "for {t}, row in zip(range(len(xs) - 1), xs[1:]):",
)
SHORT_LOOPS = ("for {t} in range(3):", "for {t} in range(0, len(xs), 9):")


class Writer:
    def __init__(self, seed):
        self.rng, self.lines = random.Random(seed), []
        self.counters, self.depth, self.names = [], 1, 0

    def tensor(self):
        rng = self.rng
        return (
            rng.choice(ROWS).format(t=rng.choice(self.counters))
            if self.counters and rng.random() < 0.4
            else rng.choice(TENSORS)
        )

    def expression(self):
        template = self.rng.choice(self.rng.choices((UNARY, BINARY, RARE), (5, 6, 1))[0])
        return template.format(x=self.tensor(), y=self.tensor())

    def test(self):
        rng, test = self.rng, self.rng.choice(TESTS).format(x=self.tensor())
        if self.counters and rng.random() < 0.25:
            return rng.choice(("{t} % 3 == 1", "{t} < 20", "{t} > 0")).format(t=self.counters[-1])
        return f"{test} {rng.choice(('and', 'or'))} not {self.test()}" if rng.random() < 0.15 else test

    def emit(self, line):
        self.lines.append("    " * self.depth + line)

    def block(self, header, count, in_loop, *last):
        self.emit(header)
        self.depth += 1
        for _ in range(count):
            self.statement(in_loop)
        for line in last:
            self.emit(line)
        self.depth -= 1

    def statement(self, in_loop):
        rng, can_nest = self.rng, self.depth < 4
        kinds = {self.assign: 10, self.effect: 3, self.branch: 3 * can_nest, self.leave: 1.5 * can_nest}
        kinds[self.loop] = 0 if self.depth > 2 else 0.7 if in_loop else 5
        rng.choices(list(kinds), list(kinds.values()))[0](in_loop)

    def assign(self, in_loop):
        first, second = self.rng.sample(TENSORS, 2)
        if self.rng.random() < 0.1:
            self.emit(f"{first}, {second} = {second}, {self.expression()}")
        else:
            self.emit(f"{first} = {self.expression()}")

    def effect(self, in_loop):
        choices = ["n += 1", "s *= 0.99", "total += {e}", "total.mul_(0.5)", "given.add_(({e}).detach())"]
        choices += (
            ["out[{t}] = {e}", "out[{t}] += {e}", "kept.append({e})", "kept.append({e})"] * 2 * bool(self.counters)
        )
        self.emit(self.rng.choice(choices).format(e=self.expression(), t=(self.counters or [0])[-1]))

    def branch(self, in_loop):
        if self.rng.random() < 0.15:
            self.emit(f"{self.rng.choice(TENSORS)} = {self.expression()} if {self.test()} else {self.expression()}")
            return
        self.block(f"if {self.test()}:", self.rng.randint(1, 2), in_loop)
        if self.rng.random() < 0.5:
            self.block("else:", self.rng.randint(1, 2), in_loop)

    def leave(self, in_loop):
        rng = self.rng
        way = rng.choice(("break", "continue", "continue", "raise", "return") if in_loop else ("raise", "return"))
        rare = f"{self.tensor()}.sum() > {rng.choice((2.1, 3.7, 30.0))}"
        last = {"raise": "raise ValueError(n)", "return": "return a * 2, b * 1, c + 0, n, s"}.get(way, way)
        self.block(f"if {self.test() if way == 'continue' else rare}:", rng.randint(0, 1), in_loop, last)

    def loop(self, in_loop):
        rng, self.names = self.rng, self.names + 1
        if rng.random() < 0.3:
            fuel = f"fuel{self.names}"
            self.emit(f"{fuel} = {self.tensor()}.detach().abs().sum() * 3")
            is_plain = rng.random() < 0.6
            self.emit(f"while {fuel} > 1.013:" if is_plain else "while True:")
            self.emit(f"    {fuel} = {fuel} * 0.7")
            for line in () if is_plain else (f"if {fuel} < 1.013:", "    break"):
                self.emit(f"    {line}")
            self.depth += 1
            for _ in range(rng.randint(1, 3)):
                self.statement(True)
            self.depth -= 1
            return
        self.counters.append(f"t{self.names}")
        header = rng.choice(SHORT_LOOPS if rng.random() < (0.8 if in_loop else 0.1) else LOOPS)
        self.block(header.format(t=self.counters[-1]), rng.randint(1, 4), True)
        self.counters.pop()


def generate(seed):
    writer = Writer(seed)
    for line in (
        "a, b, c, state, kept, n, s = xs[0] @ w, xs[1] * w[0], xs[2] + w[1], {'h': xs[3] - w[2]}, [], 0, 0.9",
        "total, out = a * 0, xs * w[0]",
    ):
        writer.emit(line)
    (writer.loop if writer.rng.random() < 0.7 else writer.branch)(False)
    for _ in range(writer.rng.randint(0, 2)):
        writer.statement(False)
    bare = writer.rng.random() < 0.3
    results = [name if bare else f"{name} * 1" for name in TENSORS if writer.rng.random() < 0.7]
    writer.emit(f"return {', '.join([*results, 'total, out, n, s, torch.stack(kept) if kept else None'])}")
    return "\n".join(["def program(xs, w, table, picks, given):", *writer.lines])


def make_inputs(seed, call):
    """The second call has other data. The third has another length, and at times an index that is out of range."""
    generator, length = torch.Generator().manual_seed(3 * seed + call), 67 if call < 2 else 23
    xs, w, table, given = (
        torch.randn(*size, generator=generator).double() * 0.6 for size in ((length, 2, 3), (3, 3), (4, 2, 3), (2, 3))
    )
    picks = torch.randint(4, (length,), generator=generator)
    if call == 2 and seed % 2:
        picks[17] = 9
    return [tensor.requires_grad_(seed % 3 == 0) for tensor in (xs, w, table)] + [picks, given]


def observe(function, seed, call):
    torch.manual_seed(seed)
    inputs, errors = make_inputs(seed, call), []
    try:
        results = list(function(*inputs))
    except (ValueError, IndexError, RuntimeError) as error:
        results, errors = [], [type(error).__name__, str(error)]
    tensors = [x for x in (*results, *inputs) if isinstance(x, torch.Tensor)]
    losses = [x.sin().sum() for x in tensors[call : len(tensors) - len(inputs)] if x.requires_grad]
    try:
        sum(losses, torch.zeros((), requires_grad=True)).backward()
    except RuntimeError as error:
        if "inplace operation" not in str(error):
            raise
        errors.append("a saved tensor was written to")
    memory = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    facts = (
        errors,
        [*map(memory.index, memory)],
        [(x.requires_grad, x.stride()) for x in tensors],
        [*map(type, results)],
    )
    gradients = [] if errors else [x.grad for x in inputs]
    return facts, [results, inputs, gradients, torch.rand(1)]


def check(seed):
    """Raises if the jitted program differs from eager. Says what its graphs hold."""
    scope = {"torch": torch}
    exec(compile(generate(seed), f"/program {seed}.py", "exec"), scope)
    jitted = framejit.jit(scope["program"])
    for call in range(3 if seed % 4 < 2 else 2):
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            actual, expected = (observe(function, seed, call) for function in (jitted, scope["program"]))
        assert actual[0] == expected[0], f"call {call}: {actual[0]} is not {expected[0]}"
        torch.testing.assert_close(actual[1], expected[1], rtol=1e-7, atol=1e-7)
    report = framejit.report(jitted)
    regions = {f"with a {kind} in a graph": 1 for graph in report.graphs for kind, _ in graph.regions}
    return {**regions, "with no break": int(not report.breaks)}


def main():
    return sweep(parser_for(__doc__, 2000).parse_args(), check, generate)


if __name__ == "__main__":
    sys.exit(main())
