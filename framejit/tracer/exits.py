"""What a segment must know in case its graph does not finish, and where it has to end because of that.

Python effects follow the graph, so a graph that stops halfway leaves a state that eager can reach only if nothing has
been done yet. Writes to inputs can be undone by some backends. A collective or a custom operator cannot be undone.
"""

from __future__ import annotations

import builtins
import types
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch.fx import Node

from framejit.shapes import Inferred, usual_elements
from framejit.support import higher_order
from framejit.support.nested import tensors_in
from framejit.support.records import Location
from framejit.torch_internals import functions
from framejit.tracer.breaks import Cut
from framejit.tracer.decoder import Handler, Instruction, Listing
from framejit.tracer.frame import Frame
from framejit.tracer.origins import CodeOwner, is_users, origin_of
from framejit.tracer.policy import Policy
from framejit.variables import Object, Value

Lines = tuple[tuple[str, int], ...]  # the file and line of each frame of the user's own, outermost first

_INTERRUPTS = (KeyboardInterrupt, TimeoutError, SystemExit)  # what signal handlers raise, but for the user's own types
_HEAVY_FACTOR = 64
_SPELL_A_TYPE = ("LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF", "LOAD_ATTR", "BUILD_TUPLE")


class TryBlock(NamedTuple):
    """A `try` or `with` statement, whose body is running."""

    frame: Frame
    handler: Handler


class Spot(NamedTuple):
    """Where an operator was called."""

    step: int  # the one after it
    offset: int  # of its instruction, in the innermost frame that can pause
    operator_count: int  # up to and with it


class Trace(Protocol):
    """What is needed of the tracer."""

    policy: Policy
    frames: list[Frame]
    resumable_depth: int
    step: int

    @property
    def has_effects(self) -> bool: ...


class Exits:
    def __init__(self, tx: Trace) -> None:
        self._tx = tx
        self.python_operators: set[Any] = set()
        self.once: dict[str, tuple[Location, ...]] = {}  # what must not run twice, and the frames that first call it
        self.is_fallible = False  # but for those
        self.runs_python = self.may_not_end = False
        self.raising_lines: set[tuple[str, int]] = set()  # where Python raises if a check in the graph fails
        self.work = 0
        self.work_by_lines: Counter[Lines] = Counter()
        self.last_in_block: dict[TryBlock, Spot] = {}  # for the user's own blocks
        self._once_blocks: list[TryBlock] = []
        self.has_gradients = False
        self.has_new_filters = False  # of warnings, under which any later operator has to run

    def runs_once(self, target: Any) -> bool:
        return target in self.python_operators or functions.COLLECTIVES in str(getattr(target, "__module__", ""))

    def admit(self, target: Any, inferred: Inferred, writes_input: bool, has_written: bool) -> None:
        """End the segment before an operator if the graph could not be given up, or interrupted, with it."""
        if self.has_new_filters:
            raise Cut(self._tx.step, runs_instruction=False)
        is_python, is_endless = target in self.python_operators, target is higher_order.while_loop
        is_collective = not is_python and self.runs_once(target)
        if torch.is_grad_enabled() and not self.has_gradients:
            self.has_gradients = any(tensor.requires_grad for tensor in tensors_in(inferred.value))
        if self.has_gradients and (is_python or self.runs_python):  # `create_graph=True` runs a graph again
            raise Cut(self._tx.step, runs_instruction=is_python)
        # Signals wait for a graph that writes, which must therefore be sure to end.
        waits = (is_endless and has_written) or (writes_input and (self.runs_python or self.may_not_end))
        may_replay_once = bool(self.once) and inferred.fallible and not (is_python or is_collective)
        if may_replay_once or (waits and not self._tx.policy.fullgraph):
            raise Cut(self._tx.step, runs_instruction=False)
        if is_python or is_collective:
            self._admit_once(target, is_python, has_written)
        else:
            self.is_fallible |= inferred.fallible
        self.runs_python |= is_python
        self.may_not_end |= is_endless

    def _admit_once(self, target: Any, is_python: bool, has_written: bool) -> None:
        """Its error is raised at the segment's start, where everything must be as it is here.

        Collectives overlap, so the failure of any is put down to the first.
        """
        tx, blocks = self._tx, blocks_around(self._tx.frames)
        if is_python or not self.once:
            has_moved = tx.step > 0 or len(tx.frames) > tx.resumable_depth
            is_as_at_start = not (has_written or tx.has_effects or (blocks and has_moved))
        else:
            is_as_at_start = blocks == self._once_blocks
        if not is_as_at_start:
            raise Cut(tx.step, runs_instruction=False)
        self._once_blocks = blocks
        stack = tuple(frame.location for frame in tx.frames if is_users(frame.listing.code.co_filename))
        self.once.setdefault(functions.operator_name(target), stack)

    def note_operator(self, node: Node, is_heavy: bool, operator_count: int) -> None:
        tx = self._tx
        own = [frame for frame in tx.frames if frame.listing.owner is CodeOwner.USER]
        work = _work_of(node) * (_HEAVY_FACTOR if is_heavy else 1)
        self.work += work
        if own:
            self.work_by_lines[tuple(frame.location[:2] for frame in own)] += work
            spot = Spot(tx.step + 1, tx.frames[tx.resumable_depth - 1].offset, operator_count)
            nested = tx.frames[tx.resumable_depth :]
            for block in blocks_around(own):
                if block.frame not in nested and not _is_left_unchecked(block):
                    self.last_in_block[block] = spot

    def landing(self, has_written: bool) -> Lines | None:
        """Where eager spends its time, if an exception there would leave another state than one at the start."""
        matters = has_written or self.last_in_block or self._tx.has_effects
        return max(self.work_by_lines, key=self.work_by_lines.__getitem__, default=None) if matters else None

    def spot_to_pause(self, operator_count: int) -> Spot | None:
        """A graph that cannot be undone is finished before a signal's exception is raised, which then has to happen
        inside the block that would catch it.

        A block that only cleans up needs that only if the segment pauses later, perhaps in the midst of its cleaning.
        """
        frames, may_split = self._tx.frames, not self._tx.policy.fullgraph
        still_inside, spots = blocks_around(frames), []
        for block, spot in self.last_in_block.items():
            is_last = spot.operator_count == operator_count
            if block not in still_inside and (is_last or may_split):
                spots += [spot] * ((is_last and bool(frames)) or _may_catch_interrupt(block))
        return min(spots, default=None)


def _work_of(node: Node) -> int:
    """A rough guess, which only has to rank lines."""
    if node.target in (higher_order.while_loop, higher_order.loop):
        return 1 << 62
    tensors = tensors_in([part.meta.get("example_value") for part in (node, *node.all_input_nodes)])
    return 1 + sum(map(usual_elements, tensors))


def blocks_around(frames: Sequence[Frame]) -> list[TryBlock]:
    """The blocks of the user's and of libraries that an exception would meet, but for torch's `with` blocks."""
    return [
        TryBlock(frame, handler)
        for frame in frames
        if frame.listing.instructions[frame.offset].handler and is_users(frame.listing.code.co_filename)
        for handler in handlers_at(frame.listing.instructions, frame.offset)
        if not _is_torchs(frame, handler)
    ]


def handlers_at(instructions: Sequence[Instruction], offset: int) -> Iterator[Handler]:
    """Innermost first, without those that CPython adds to tidy up after another."""
    handler = instructions[offset].handler
    while handler is not None:
        if instructions[handler.target].op == "PUSH_EXC_INFO":
            yield handler
        handler = instructions[handler.target].handler


def lines_in_blocks_ahead(listing: Listing, offset: int) -> set[Lines]:
    """The lines of a function of the user's own that are inside a block which does not hold the given instruction."""
    instructions, filename = listing.instructions, listing.code.co_filename
    entered = set(handlers_at(instructions, offset))
    inside = (at for at in range(offset, len(instructions)) if not entered.issuperset(handlers_at(instructions, at)))
    return {((filename, instructions[at].line),) for at in inside if origin_of(filename) is CodeOwner.USER}


def _is_torchs(frame: Frame, handler: Handler) -> bool:
    """Whether it is a `with` block that only sets one of torch's modes."""
    manager = _manager(frame, handler)
    return manager is not None and manager.__module__.startswith(("torch.autograd", "torch.amp"))


def _manager(frame: Frame, handler: Handler) -> type | None:
    """The type of a `with` block's context manager, whose bound `__exit__` is among the last values it keeps."""
    if not handler.push_lasti:
        return None
    return next(filter(None, map(_receiver, reversed(frame.stack[: handler.depth][-2:]))), None)


def _receiver(method: Value) -> type | None:
    if isinstance(method, Object) and "__self__" in method.fields:
        return method.fields["__self__"].type
    real = getattr(method, "real", None)
    return type(real.__self__) if type(real) is types.MethodType else None


def _is_left_unchecked(block: TryBlock) -> bool:
    """Whether a `try` body ends here, and not with a call. CPython then looks for signals only once it has left it."""
    instructions, offset = block.frame.listing.instructions, block.frame.offset
    if instructions[offset].op.startswith("CALL") or block.handler in handlers_at(instructions, offset + 1):
        return False
    return _may_catch_interrupt(block)


def _may_catch_interrupt(block: TryBlock) -> bool:
    instructions, at = block.frame.listing.instructions, block.handler.target + 1
    while instructions[at].op != "POP_TOP":  # which begins a bare `except`
        names = []
        while instructions[at].op in _SPELL_A_TYPE:
            names += [instructions[at].arg] * (instructions[at].op != "BUILD_TUPLE")
            at += 1
        if instructions[at].op != "CHECK_EXC_MATCH":
            return False
        kinds = [getattr(builtins, name, None) for name in names]
        if any(not isinstance(kind, type) or any(issubclass(one, kind) for one in _INTERRUPTS) for kind in kinds):
            return True
        at = instructions[at + 1].target
    return True
