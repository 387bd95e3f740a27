"""Recording and compiling during a backward pass, when the guards of the forward have long been collected."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from framejit.aten.record.tape import Tape
from framejit.aten.record.values import TapeValue, Unrecordable, ancestry
from framejit.shapes import CannotInfer
from framejit.support import collector, interrupts, marks, settings
from framejit.support.errors import FramejitWarning
from framejit.support.log import log
from framejit.torch_internals import dispatch, profiler
from framejit.torch_internals.autograd_state import outside_transforms
from framejit.torch_internals.native import is_out_of_memory

T = TypeVar("T")


class Guarded(NamedTuple, Generic[T]):
    """Something that was made late, and what it assumes of the sizes that the forward's guards leave open."""

    made: T | None
    holds: Callable[[Sequence[Any]], bool] | None = None

    def given(self, numbers: Sequence[Any]) -> T | None:
        return self.made if self.holds is None or self.holds(numbers) else None


class Late:
    """One is shared by all the graphs that are cut from a tape."""

    def __init__(self, tape: Tape) -> None:
        self.lock = threading.RLock()
        self._tape = tape
        self._forward_guards: Collection[str] | None = None

    def find(
        self, made: dict[Any, Guarded[T]], key: Hashable, maker: Callable[[], T], numbers: Sequence[TapeValue]
    ) -> Guarded[T]:
        """`made[key]`, which is made if need be. At run time, its guards are given the values of `numbers`."""

        def make() -> None:
            with self.lock:
                if key not in made:
                    made[key] = self._make(maker, numbers)

        if key not in made:
            interrupts.uninterrupted(make)
        return made[key]

    def _make(self, maker: Callable[[], T], numbers: Sequence[TapeValue]) -> Guarded[T]:
        shapes = self._tape.shapes
        if self._forward_guards is None:
            self._forward_guards = set(shapes.guards())
        if (made := attempt(maker)) is None:
            return Guarded(None)
        # Earlier guards count too: one that fixes a size has changed the examples.
        if not (guards := [guard for guard in shapes.guards() if guard not in self._forward_guards]):
            return Guarded(made)
        symbols = self._tape.numbers.input_symbols()
        positions = {name: numbers.index(value) for name, value in symbols.items() if value in numbers}
        return Guarded(made, _checker(guards, positions, shapes.namespace))

    def require_computable(self, values: Iterable[TapeValue], given: Collection[TapeValue], first_new: int) -> None:
        """Raises unless the values follow from those given, without a second run of any earlier effect."""
        used = ancestry(values, given)
        if not {*self._tape.numbers.symbols_in(used)} <= {*given, *used}:
            raise Unrecordable("a size that it needs was not saved")
        for value in used:
            is_unique = value.effect or (value.target is None and value.constant is None)
            if is_unique and value.position < first_new and value not in given:
                raise Unrecordable("a tensor that it needs was not saved")


def attempt(maker: Callable[[], T]) -> T | None:
    made: T | None = interrupts.uninterrupted(profiler.unobserved, _attempt_now, maker)
    return made


@marks.disabled  # the frame hook is on if the backward runs inside a call that breaks the graph
def _attempt_now(maker: Callable[[], T]) -> T | None:
    try:
        with collector.paused(), dispatch.without_modes(), torch.inference_mode(False), outside_transforms():
            return maker()
    except CannotInfer as refusal:
        reason = str(refusal)
        log("graphs", lambda: f"a variant of a backward graph is not compiled, because {reason}")
    except Exception as bug:  # no frame is left to run in CPython instead
        if settings.is_strict() and not is_out_of_memory(bug):
            raise
        warnings.warn(f"framejit could not compile a variant of a backward graph: {bug!r}", FramejitWarning, 3)
    return None


def _checker(
    guards: Sequence[str], positions: Mapping[str, int], namespace: Mapping[str, Any]
) -> Callable[[Sequence[Any]], bool]:
    condition = eval(f"lambda {', '.join(positions)}: ({') and ('.join(guards)})", dict(namespace))

    def holds(numbers: Sequence[Any]) -> bool:
        try:
            return bool(condition(*map(numbers.__getitem__, positions.values())))
        except (ArithmeticError, NameError, ValueError):  # a guard that raises has failed
            return False

    return holds
