"""Traces one segment: from a position to the outermost frame's return, or to the last point before a break.

Tracing is deterministic and changes nothing real, so to roll back is to trace again and pause at an earlier step.
"""

from __future__ import annotations

import enum
import inspect
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from framejit.guards import torch_state
from framejit.guards.kinds import Guard, MemoryOverlapIs, TorchStateIs, Unaliased
from framejit.guards.sources import Slot
from framejit.support.errors import GraphBreakError
from framejit.support.records import Break
from framejit.torch_internals.dispatch import default_device, function_mode_count
from framejit.torch_internals.wrappers import without_overrides
from framejit.tracer import breaks, commit, constants, interpreter, races, rules  # noqa: F401  (`rules` fills the handlers)
from framejit.tracer.breaks import Cut, GraphBreak, Raised, WholeSegment
from framejit.tracer.builtin import draws
from framejit.tracer.decoder import Listing
from framejit.tracer.exits import Spot
from framejit.tracer.explanations import describe
from framejit.tracer.frame import Frame, FramePosition, Position, pending_name
from framejit.tracer.origins import CodeOwner, origin_of
from framejit.tracer.policy import History, Policy
from framejit.tracer.protocols import class_creation, iteration
from framejit.tracer.rebuild import Escapes, Rebuilder
from framejit.tracer.regions import steering
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules import modes
from framejit.tracer.torch_rules.levels import TorchCall
from framejit.variables import NULL, Constant, Object, Unread, Value

_RECURSION_LEVELS = 2  # a break under more levels than this leaves the recursive call to CPython
_STACK_RESERVE = 50
_MOST_DETOURS = 8  # attempts that are thrown away, as `_has_strayed` says
_ABANDONED_GUARDS = 64  # enough to tell a small job from the large one that was given up


class Action(enum.Enum):
    """What happens where a segment pauses."""

    TRACE = enum.auto()  # another segment starts
    STEP = enum.auto()  # CPython runs one instruction
    STEP_INTO = enum.auto()  # and the functions that it calls are compiled on their own
    FINISH_FRAME = enum.auto()  # CPython runs the rest of the innermost frame


@dataclass
class Ending:
    """Where to pause, and why."""

    step: int
    action: Action
    cause: Break | None = None
    guards: list[Guard] = field(default_factory=list)  # of the attempt that found the reason to pause
    is_early: bool = False  # the cause lies further on, where a later segment may meet it too
    after: int | None = None  # the offset of an operator's instruction: a signal's exception counts as raised by that
    raises: bool = False  # the instruction there raises, or may well
    unless_it_raises: bool = False  # under `fullgraph`, the cause is an error only if eager has none of its own


@dataclass
class Segment:
    tx: Tracer
    code: Rebuilder
    results: list[str]  # expressions for the return value, or for the values of the frames at `position`
    ending: Ending | None
    position: Position
    idle_work: int = 0  # instructions interpreted, over all attempts, that led to no graph

    def guards(self) -> list[Guard]:
        """The attempt that found the ending went the same way, and so repeats most of them."""
        own = _guards(self.tx)
        if self.ending is None:
            return own
        known = {_subject(guard) for guard in own}
        return own + [guard for guard in self.ending.guards if _subject(guard) not in known]


def _subject(guard: Guard) -> object:
    if isinstance(guard, (Unaliased, MemoryOverlapIs)):
        return guard
    return type(guard), getattr(guard, "source", None), getattr(guard, "other", None)


def _guards(tx: Tracer) -> list[Guard]:
    return [*tx.all_guards(), *tx.graph.shape_guards(), *tx.graph.gradient_guards()]


def trace_segment(
    position: Position, slots: Sequence[Any], policy: Policy, history: History, copies: dict[int, Any] | None = None
) -> Segment:
    """A trace in the background reads `copies` in the place of the containers with those ids."""
    state, headroom = torch_state.snapshot(), stack_headroom()
    ending: Ending | None = None
    if state.obstacle is not None:
        cause = describe(breaks.TORCH_STATE(state.obstacle), [frame.location for frame in position])
        ending = _checked(policy, Ending(0, Action.FINISH_FRAME, cause))
    idle_work, way, detours, has_drawn = 0, list[int](), 0, False
    while True:
        tx = Tracer(policy, history, headroom)
        tx.copies = copies
        tx.guards[TorchStateIs] = TorchStateIs(state)
        if function_mode_count():
            tx.graph.default_device = constants.unwrap(tx, tx.query(default_device))
        tx.frames = _frames(position, slots)
        tx.stop = -1 if ending is None else ending.step
        outcome = _attempt(tx, ending)
        class_creation.detach_models(tx)
        idle_work += 0 if tx.graph.operator_count else tx.work
        if ending is not None and detours < _MOST_DETOURS and _has_strayed(tx, way):
            outcome, detours = None, detours + 1
        way, has_drawn = tx.jumps, has_drawn or bool(tx.draws)
        if isinstance(outcome, Segment) and has_drawn and draws.are_unsteady(tx, outcome.guards()):
            outcome = None
        if isinstance(outcome, Segment):
            history.has_tensors = True
            outcome.idle_work = idle_work
            return outcome
        if outcome is not None and (misled := _misled_frames(tx, outcome)):
            policy, outcome = replace(policy, eager_frames=policy.eager_frames | misled), None
        ending = outcome and _checked(policy, outcome)


def _has_strayed(tx: Tracer, way: list[int]) -> bool:
    """Whether another thread's write has sent this attempt another way, on which the ending's step means nothing."""
    reached = min(tx.step, tx.stop)
    return [step for step in tx.jumps if step < reached] != [step for step in way if step < reached]


def _misled_frames(tx: Tracer, ending: Ending) -> set[Listing]:
    """The code to trace again with `is_compiling()` false, since the path that it took may end in an error.

    Libraries skip checks of their data on that path. Past a break, CPython could no longer go back to take the other.
    """
    if tx.policy.fullgraph:
        return set()
    if ending.raises:
        return {frame.listing for frame in tx.asked_if_compiling}
    running = [frame for frame in tx.frames if ending.cause is not None and frame in tx.asked_if_compiling]
    return {frame.listing for frame in running if origin_of(frame.listing.code.co_filename) is CodeOwner.PACKAGE}


def stack_headroom() -> int:
    """How deep calls can nest from here before CPython would raise RecursionError."""
    depth, frame = 0, inspect.currentframe()
    while frame is not None:
        depth, frame = depth + 1, frame.f_back
    return sys.getrecursionlimit() - depth - _STACK_RESERVE


def _checked(policy: Policy, ending: Ending) -> Ending:
    if policy.fullgraph and ending.cause is not None and not ending.unless_it_raises:
        raise GraphBreakError(ending.cause)
    return ending


def _frames(position: Position, slots: Sequence[Any]) -> list[Frame]:
    frames, numbered = [], iter(enumerate(slots))

    def take(label: str) -> Unread:
        number, real = next(numbered)
        return Unread(Slot(number, label), real)

    for listing, offset, nulls in position:
        function = take(listing.code.co_name)
        names = listing.local_names[: listing.parameter_count] if offset == 0 else listing.local_names
        frame = Frame(function, listing, {name: take(name) for name in names})
        frame.stack = [NULL if null else take(pending_name(listing.instructions[offset].line)) for null in nulls]
        frame.offset, frame.next_offset = offset, offset + 1
        frames.append(frame)
    frames[-1].next_offset -= 1
    return frames


def _attempt(tx: Tracer, ending: Ending | None) -> Segment | Ending | None:
    """Trace once. Gives the segment, or the ending with which to try again."""
    try:
        with modes.applied(tx.graph.entry_modes), without_overrides():
            try:
                result = interpreter.run(tx)
                if (call := tx.graph.derivatives.unfinished(())) is not None:
                    return _ending_for_transform(tx, call, ending)
                if unfinished := iteration.unfinished(tx):
                    raise Escapes(unfinished)
            finally:
                tx.graph.derivatives.close()
                while tx.entered:
                    tx.entered.pop().__exit__(None, None, None)
        if result is None and _hides_compile_time_writes(tx):
            return None
        if (spot := _spot_for_signals(tx)) is not None and (ending is None or ending.after is None):
            return Ending(spot.step, Action.TRACE, after=spot.offset)
        steering.forget_dead_variables(tx)
        live = [result] if result is not None else [value for frame in tx.frames for value in frame.values()]
        code, results = commit.finish(tx, live)
        steering.check_results(tx, code.outputs)
    except GraphBreak as graph_break:
        return replace(_ending_for_break(tx, graph_break), raises=graph_break.kind.may_be_an_error)
    except breaks.Retrace:
        return None
    except Cut as cut:
        if cut.step and not cut.runs_instruction:
            return Ending(cut.step, Action.TRACE)
        return Ending(cut.step, Action.STEP_INTO if cut.enters or tx.is_nested else Action.STEP)
    except Raised as raised:
        traceback = raised.exception.fields["__traceback__"]
        assert isinstance(traceback, Object)
        if tx.policy.fullgraph:
            return Ending(0, Action.FINISH_FRAME, guards=_guards(tx))
        return Ending(traceback.born, Action.STEP, guards=_guards(tx), raises=True)
    except Escapes as escapes:
        return _ending_for_escape(tx, escapes.value, ending)
    if (call := tx.graph.derivatives.unfinished(code.outputs)) is not None:
        return _ending_for_transform(tx, call, ending)
    if (call := tx.graph.derivatives.visible_leaf(code.outputs)) is not None:
        return Ending(call.step, Action.STEP_INTO)
    position = tuple(frame.position() for frame in tx.frames)
    return Segment(tx, code, results, ending if result is None else None, position)


def _spot_for_signals(tx: Tracer) -> Spot | None:
    return None if tx.graph.is_interruptible else tx.graph.exits.spot_to_pause(tx.graph.operator_count)


def _hides_compile_time_writes(tx: Tracer) -> bool:
    """Code that knows it is traced may write to a shared object, counting on no other thread ever seeing it.

    At a break one could. So trace again, and tell that code that nothing is being compiled.
    """
    exposed = {
        frame.listing
        for mapping, frame in tx.compile_time_writes.items()
        if origin_of(frame.listing.code.co_filename) is CodeOwner.PACKAGE
        and any(_differs(mapping.entries.get(key), mapping.real.get(key)) for key in mapping.changes)
    }
    tx.policy.eager_frames.update(exposed)
    return bool(exposed)


def _differs(value: Value | None, real: Any) -> bool:
    return not (isinstance(value, Constant) and value.value is real)


def _ending_for_escape(tx: Tracer, value: Object, ending: Ending | None) -> Ending:
    """Let CPython create the value. A constructor may make hundreds like it, and each would cost a trace."""
    tx.policy.escaped_types.add(value.type)
    if ending is not None and tx.step == tx.stop:
        keeps_guards = ending.cause is None or ending.cause.kind == breaks.TENSOR_OPERATOR.name
        guards = ending.guards if keeps_guards else []
        return Ending(value.born, Action.STEP, ending.cause, guards, is_early=True)
    cause = describe(breaks.ESCAPING_VALUE(value.type.__name__), [FramePosition(*value.birthplace, ()).location])
    return Ending(value.born, Action.STEP, cause)


def _ending_for_transform(tx: Tracer, call: TorchCall, ending: Ending | None) -> Ending:
    """No segment ends inside a transform, so CPython runs all of it."""
    if ending is not None and tx.step == tx.stop and (ending.cause is not None or ending.guards):
        return Ending(call.step, Action.STEP, ending.cause, ending.guards, is_early=True)
    if tx.step != tx.stop:
        return Ending(call.step, Action.STEP, describe(breaks.DERIVATIVE("it outlives the traced code"), call.stack))
    if call.step and ending is not None and ending.action is Action.TRACE:
        return Ending(call.step, Action.TRACE)  # what came before it may have been the reason to pause
    reason = "it needs more than one graph, as a very long loop or a call of your own operator does"
    return Ending(call.step, Action.STEP, describe(breaks.DERIVATIVE(reason), call.stack))


def _ending_for_break(tx: Tracer, graph_break: GraphBreak) -> Ending:
    kind, frames = graph_break.kind, tx.frames[: tx.resumable_depth]
    cause = describe(graph_break, [frame.location for frame in tx.frames])
    instruction = frames[-1].listing.instructions[frames[-1].offset]
    if isinstance(graph_break, WholeSegment):
        return Ending(0, Action.FINISH_FRAME, cause, tx.all_guards()[:_ABANDONED_GUARDS])
    if kind.may_be_an_error and tx.policy.fullgraph:
        return Ending(0, Action.FINISH_FRAME, cause, _guards(tx), unless_it_raises=True)
    step = min((frame.called_at for frame in _atomic_frames(frames) if frame.called_at >= 0), default=tx.step)
    if kind is breaks.DEBUGGER and (step < tx.step or tx.is_nested):
        return Ending(step, Action.STEP, cause, _guards(tx))  # it is a library's frame that is needed
    if (start := races.start_of_split_update(tx, kind is breaks.KEEPS_CHANGING)) is not None:
        return Ending(start, Action.FINISH_FRAME, cause, _guards(tx))
    # DICT_MERGE cannot run alone: it looks far down the stack to word its errors.
    if kind.abandons_frame or (step == tx.step and instruction.op == "DICT_MERGE"):
        return Ending(step, Action.FINISH_FRAME, cause, _guards(tx))
    if kind is breaks.DERIVATIVE and tx.entered_users_code_at < step:
        return Ending(step, Action.STEP, cause, _guards(tx))
    worth_entering = kind is breaks.LIVE_ITERATOR or max(tx.entered_users_code_at, tx.graph.last_operator_step) >= step
    # What a library did on its way to an effect, as `random.sample` does with a list's length, is no reason to compile.
    is_incidental = kind is breaks.KEEPS_CHANGING or (step < tx.step and kind is breaks.SIDE_EFFECT)
    guards = [] if is_incidental else _guards(tx)
    return Ending(step, Action.STEP_INTO if worth_entering else Action.STEP, cause, guards)


def _atomic_frames(frames: list[Frame]) -> list[Frame]:
    """The frames that tracing should not resume in: library internals, and deep recursion."""
    atomic = []
    for frame in reversed(frames):
        if origin_of(frame.listing.code.co_filename) is not CodeOwner.RUNTIME:
            break
        atomic.append(frame)
    levels: dict[Any, list[Frame]] = {}
    for frame in frames:
        if origin_of(frame.listing.code.co_filename) is CodeOwner.USER:
            levels.setdefault(frame.listing, []).append(frame)
    return atomic + [frame for calls in levels.values() if len(calls) > _RECURSION_LEVELS for frame in calls[1:]]
