"""Random programs with tensor and Python effects, each of which meets one fault at a random point.

A bad index, a failing custom operator and a failed allocation must leave exactly eager's state and error. A signal
arrives at a random time, during the compile or a later call, and must leave a state that eager can reach.

    python -m conformance.faults [--count 2000] [--first 0] [--backend native]
"""

from __future__ import annotations

import contextlib
import dis
import itertools
import random
import signal
import sys
import time
from collections.abc import Callable, Iterator
from types import FrameType, SimpleNamespace
from typing import Any

import torch

import framejit
from conformance.seeds import parser_for, sweep

FAULTS = ("signal", "index", "operator", "allocation")
SIZE = 64
NEXT_DRAW = 3  # its position in what `observe` gives
FILENAME = "<faults program>"

STATEMENTS = (
    "y = (y @ s.weight).tanh()",
    "y = y * 0.5 + s.a",
    "y = y.cumsum(0).cos()",
    "y = y + torch.rand_like(y)",
    "y = torch.fft.fft(y).real.sin()",
    "y = y.sort(0)[0]",
    "y = helper(s, y)",
    "s.a.add_(1)",
    "s.b.mul_(0.5).add_(y)",
    "s.a[{n}] = y[0]",
    "s.log.append({n})",
    "s.log.append(y.mean())",
    "s.counts['calls'] += 1",
    "s.last = y + {n}",
    "graph_break()",
)
FAULTY = {
    "index": ("y = y + y[indices[{at}]][0]", "s.b.index_add_(0, indices[{at}], y[:2])", "s.a[indices[{at}]] = 1.5"),
    "operator": ("y = scale(y)",),
    "allocation": ("s.log.append(y.new_ones(sizes[{at}]))", "y = y + y.new_ones(sizes[{at}]).sort()[0][0]"),
}
CAUGHT = {"signal": "Late", "index": "(IndexError, RuntimeError)", "operator": "OSError", "allocation": "RuntimeError"}
HELPER = "def helper(s, y):\n    s.log.append('helper')\n    y = y @ s.weight\n    s.b.sub_(1)\n    return y.tanh()\n"

_operator = SimpleNamespace(calls=0, fails_at=-1)


class Late(Exception):
    pass


@torch.library.custom_op("framejit_faults::scale", mutates_args=())
def scale(x: torch.Tensor) -> torch.Tensor:
    _operator.calls += 1
    if _operator.calls == _operator.fails_at:
        raise ConnectionError("no answer")
    return x * 0.5


scale.register_fake(torch.empty_like)


def write_program(choices: random.Random, fault: str) -> tuple[str, int]:
    """Its source, and the number of statements that can fail."""
    places = itertools.count()

    def block(depth: int, count: int) -> Iterator[str]:
        for _ in range(count):
            kind = choices.random()
            if depth < 2 and kind < 0.2:
                yield from compound(depth)
            elif fault in FAULTY and kind < 0.45:
                yield choices.choice(FAULTY[fault]).format(at=next(places))
            else:
                yield choices.choice(STATEMENTS).format(n=choices.randrange(8))

    def compound(depth: int) -> Iterator[str]:
        headers = choices.choice(
            [
                ["try:", f"except {CAUGHT[fault]}:"],
                ["try:", "except Exception:", "finally:"],
                ["try:", "finally:"],
                ["with torch.no_grad():"],
                ["for _ in range(2):"],
            ]
        )
        for header in headers:
            yield header
            lines = ["s.log.append('caught')"] * header.startswith("except") + [
                *block(depth + 1, choices.randint(1, 3))
            ]
            yield from (f"    {line}" for line in lines)

    body = [*block(0, choices.randint(4, 9)), "return y + 1"]
    return HELPER + "def program(s, y, indices, sizes):\n" + "".join(f"    {line}\n" for line in body), next(places)


def observe(
    program: Callable[..., Any], places: int, bad: int, around: Callable[[], Any] = contextlib.nullcontext
) -> list[Any]:
    """All that one call leaves behind. Its statement number `bad` gets data on which it fails."""
    torch.manual_seed(0)
    tensors = {name: torch.rand(SIZE, SIZE) / 8 for name in ("a", "b", "weight", "last")}
    state = SimpleNamespace(**tensors, log=[], counts={"calls": 0})
    indices = [torch.tensor([1, 2 + SIZE * (at == bad)]) for at in range(places)]
    sizes = [1 << 50 if at == bad else 3 for at in range(places)]
    _operator.calls, _operator.fails_at = 0, bad + 1
    result: Any = None
    try:
        with around():
            result = program(state, tensors["a"] * 2, indices, sizes)
    except (Late, IndexError, RuntimeError, OSError) as error:
        result = f"{type(error).__name__}: {error}"
    return [result, vars(state), _operator.calls, torch.rand(1), torch.is_grad_enabled()]


def is_same(ours: Any, eagers: Any) -> bool:
    if type(ours) is not type(eagers):
        return False
    if isinstance(ours, torch.Tensor):
        return ours.shape == eagers.shape and torch.allclose(ours, eagers, rtol=1e-2, atol=1e-2)
    if isinstance(ours, dict):
        return is_same(list(ours.values()), list(eagers.values()))
    return len(ours) == len(eagers) and all(map(is_same, ours, eagers)) if isinstance(ours, list) else ours == eagers


@contextlib.contextmanager
def signal_within(seconds: float) -> Iterator[None]:
    """The block does not end before the signal has been handled."""
    arrived = []

    def handler(number: int, frame: FrameType | None) -> None:
        arrived.append(number)
        raise Late

    earlier = signal.signal(signal.SIGALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds + 1e-6)
        yield
        while not arrived:
            time.sleep(1e-4)
    finally:
        signal.signal(signal.SIGALRM, earlier)


@contextlib.contextmanager
def interrupted_at(point: int, passed: list[None]) -> Iterator[None]:
    """Raises where CPython looks for signals, at a line's start or after a call, or else after the block."""

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        if frame.f_code.co_filename != FILENAME:
            return None
        frame.f_trace_opcodes = True
        follows_call, last[frame] = last.get(frame, False), "CALL" in dis.opname[frame.f_code.co_code[frame.f_lasti]]
        if event == "line" or (event == "opcode" and follows_call):
            passed.append(None)
            if len(passed) > point:
                raise Late
        return trace

    last: dict[FrameType, bool] = {}
    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(earlier)
        torch.set_grad_enabled(True)
    if len(passed) <= point:
        raise Late


def reachable_states(program: Callable[..., Any]) -> Iterator[list[Any]]:
    for point in itertools.count():
        passed: list[None] = []
        yield observe(program, 0, -1, lambda: interrupted_at(point, passed))  # noqa: B023
        if len(passed) <= point:
            return


def after_signal(choices: random.Random, fast: Callable[..., Any]) -> list[Any]:
    seconds = 0.05  # for a compile
    for _ in range(2 * (choices.random() < 0.7)):
        start = time.perf_counter()
        observe(fast, 0, -1)
        seconds = time.perf_counter() - start
    return observe(fast, 0, -1, lambda: signal_within(choices.random() * seconds))


def check(seed: int, backend: str) -> str:
    choices, fault = random.Random(seed), FAULTS[seed % len(FAULTS)]
    source, places = write_program(choices, fault)
    namespace: dict[str, Any] = {"torch": torch, "scale": scale, "graph_break": framejit.graph_break, "Late": Late}
    exec(compile(source, FILENAME, "exec"), namespace)
    program = namespace["program"]
    fast = framejit.jit(program, backend=backend, dynamic=fault == "allocation" or None)
    if fault == "signal":
        ours = after_signal(choices, fast)
        is_right = any(is_same(ours, state) for state in reachable_states(program))
    else:
        bad = choices.randrange(places or 1)
        if choices.random() < 0.7:
            observe(fast, places, -1)
        ours, eagers = observe(fast, places, bad), observe(program, places, bad)
        if fault == "allocation" and len(sys._current_frames()) > 1:
            # A graph may draw before it allocates, and draws are not taken back while another thread could repeat them.
            del ours[NEXT_DRAW], eagers[NEXT_DRAW]
        is_right = is_same(ours, eagers)
    assert is_right and is_same(observe(fast, places, -1), observe(program, places, -1)), f"{fault} in\n{source}"
    assert framejit.stats(fast).graphs
    return f"with a fault of the kind `{fault}`"


def main():
    options = parser_for(__doc__, 2000, backend="native").parse_args()
    return sweep(options, lambda seed: check(seed, options.backend))


if __name__ == "__main__":
    sys.exit(main())
