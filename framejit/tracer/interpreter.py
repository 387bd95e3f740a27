"""The loop that runs instructions over an explicit stack of frames, and its budgets."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from framejit.guards.sources import Slot
from framejit.support import handled_exception, interrupts
from framejit.tracer import breaks, layers
from framejit.tracer.breaks import Raised
from framejit.tracer.decoder import Instruction
from framejit.tracer.frame import Frame, UnrolledLoop
from framejit.tracer.state import Tracer
from framejit.variables import NONE, Constant, Object, Value

# Budgets in instructions. Under `fullgraph` they are ten times as large.
MAX_WORK = 2_000_000  # in one segment
MAX_IDLE_WORK = 150_000  # in a row without a tensor operator
MAX_IDLE_WORK_PER_STEP = 100_000  # the same inside one call of a built-in, such as `sum` over a generator
_CHECK_EVERY = 0x3FF
MAX_CALL_DEPTH = 400
MAX_NESTING = 40  # protocols inside protocols, each of which takes some of our own stack
UNROLLED_TRIP_COUNTS = 2  # different ones
LONG_LOOP_TRIPS = 256
LONG_LOOP_OPERATORS, _FEW_TRIPS = 2000, 8
LONG_PYTHON_LOOP_TRIPS = 4096  # for a loop without tensor operators, which adds nothing to the graph


class FrameExit:
    """A frame returns or yields."""

    def __init__(self, value: Value) -> None:
        self.value = value


# A handler returns a value to push, a frame to enter, FrameExit, or None.
OpcodeHandler = Callable[[Tracer, Frame, Instruction], "Value | Frame | FrameExit | None"]
OPCODES: dict[str, OpcodeHandler] = {}


def opcode(*names: str, pops: int = 0) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register `handler(tx, frame, instruction, *operands)`, for an instruction that takes `pops` operands."""

    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        def with_operands(tx: Tracer, frame: Frame, instruction: Instruction) -> Any:
            return handler(tx, frame, instruction, *map(tx.realize, frame.pop(pops)))

        def with_operand(tx: Tracer, frame: Frame, instruction: Instruction) -> Any:
            return handler(tx, frame, instruction, tx.realize(frame.stack.pop()))

        OPCODES.update(dict.fromkeys(names, {0: handler, 1: with_operand}.get(pops, with_operands)))
        return handler

    return register


def run(tx: Tracer) -> Value | None:
    """Run the resumable frames until the outermost returns. None if they pause at `tx.stop`."""
    return _run(tx, 0, resumable=True)


def run_nested(tx: Tracer, frame: Frame, thrown: Raised | None = None) -> Value:
    """Run a frame on behalf of a protocol, until it returns or yields."""
    if tx.nesting >= MAX_NESTING:
        raise breaks.LIMIT(f"special methods and generators nest more than {MAX_NESTING} deep")
    base = len(tx.frames)
    tx.frames.append(frame)
    tx.nesting += 1
    try:
        if thrown is not None:
            _unwind(tx, base, thrown)
        result = _run(tx, base, resumable=False)
    finally:
        tx.nesting -= 1
    assert result is not None
    return result


def run_until(tx: Tracer, has_arrived: Callable[[], bool]) -> None:
    """Run the innermost frame on, as part of the current step. It must arrive before it returns."""
    tx.nesting += 1
    try:
        _run(tx, len(tx.frames) - 1, resumable=False, has_arrived=has_arrived)
    finally:
        tx.nesting -= 1


def _run(tx: Tracer, base: int, *, resumable: bool, has_arrived: Callable[[], bool] | None = None) -> Value | None:
    frames = tx.frames
    while True:
        frame = frames[-1]
        frame.offset = frame.next_offset
        if resumable:
            if tx.step == tx.stop:
                return None
            tx.resumable_depth, tx.work_before_step = len(frames), tx.work
        elif has_arrived is not None and len(frames) == base + 1 and has_arrived():
            return None
        tx.work += 1
        if not tx.work & _CHECK_EVERY:
            _check_budgets(tx)
        instruction = frame.listing.instructions[frame.offset]
        frame.next_offset += 1
        try:
            outcome = OPCODES.get(instruction.op, _unknown)(tx, frame, instruction)
        except Raised as raised:
            _unwind(tx, base, raised)
            outcome = None
        if outcome is None:
            pass
        elif isinstance(outcome, Value):
            frame.stack.append(outcome)
        elif isinstance(outcome, Frame):
            if len(frames) >= min(MAX_CALL_DEPTH, tx.headroom):
                raise breaks.WholeSegment(breaks.LIMIT, f"calls nest more than {len(frames)} deep")
            if outcome.module is not None and (result := layers.enter(tx, outcome, outcome.module)) is not None:
                frame.stack.append(result)
            else:
                frames.append(outcome)
        else:
            if tx.journal is not None and tx.journal.frame is frame:
                layers.leave(tx, tx.journal, outcome.value)
            frames.pop()
            if len(frames) == base:
                return outcome.value
            frames[-1].stack.append(outcome.value)
            if frame.called_at < 0:
                release(tx, *frame.variables.values())
        tx.step += resumable


def release(tx: Tracer, *values: Value) -> None:
    """Drop references. If that may finalize a real object, such as a generator or a file, it must happen now."""
    if tx.nesting or tx.policy.fullgraph or tx.stop == tx.step + 1:
        return
    for value in values:
        if isinstance(value.source, Slot) and (hasattr(value.type, "__del__") or hasattr(value.type, "__next__")):
            raise breaks.Cut(tx.step + 1, runs_instruction=False)


def _unknown(tx: Tracer, frame: Frame, instruction: Instruction) -> None:
    raise breaks.BYTECODE(f"the instruction {instruction.op}")


def _unwind(tx: Tracer, base: int, raised: Raised) -> None:
    """Continue at the nearest handler among the frames above `base`, or pass the exception on."""
    _note_raised(tx, raised.exception)
    while len(tx.frames) > base:
        frame = tx.frame
        handler = frame.listing.instructions[frame.offset].handler
        if handler is not None:
            release(tx, *frame.pop(len(frame.stack) - handler.depth))
            frame.stack += [Constant(0), raised.exception] if handler.push_lasti else [raised.exception]
            frame.next_offset = handler.target
            return
        if len(tx.frames) > 1:
            release(tx, *frame.stack)
        tx.frames.pop()
    raise raised


def handled(tx: Tracer) -> Value:
    """The exception being handled, which a running generator may hide with its own."""
    for frame in reversed(tx.frames):
        if frame.generator is not None and frame.generator.handled is not NONE:
            return frame.generator.handled
    own = tx.realize(tx.handled or tx.outer_exception)
    return tx.query(handled_exception.consumers, template="sys.exception()") if own is NONE else own


def _note_raised(tx: Tracer, exception: Object) -> None:
    """Give a newly raised exception its context, as _PyErr_SetObject does, and a traceback that cannot be read."""
    if exception.fields.get("__traceback__", NONE) is not NONE:
        return
    exception.fields["__traceback__"] = tx.new_object(types.TracebackType)
    context = link = handled(tx)
    if context is NONE or context is exception:
        return
    seen = set()
    while isinstance(link, Object) and link.source is None and link not in seen:
        seen.add(link)
        if link.fields.get("__context__") is exception:
            link.fields["__context__"] = NONE
        link = link.fields.get("__context__", NONE)
    exception.fields["__context__"] = context


def count_work(tx: Tracer) -> None:
    tx.work += 1
    if not tx.work & _CHECK_EVERY:
        _check_budgets(tx)


def _check_budgets(tx: Tracer) -> None:
    interrupts.safe_point()
    scale = 10 if tx.policy.fullgraph else 1
    idle = tx.work - tx.graph.work_at_last_operator
    if min(idle, tx.work - tx.work_before_step) > MAX_IDLE_WORK_PER_STEP * scale:
        raise breaks.LIMIT(f"this call runs over {MAX_IDLE_WORK_PER_STEP * scale:,} Python instructions")
    if idle > MAX_IDLE_WORK * scale or tx.work > MAX_WORK * scale:
        budget = MAX_IDLE_WORK if idle > MAX_IDLE_WORK * scale else MAX_WORK
        raise breaks.WholeSegment(breaks.LIMIT, f"it runs over {budget * scale:,} Python instructions")


def jump(tx: Tracer, frame: Frame, target: int) -> None:
    """A loop of many trips is not unrolled: the segment ends after its first, and the body is compiled once."""
    frame.next_offset = target
    if tx.nesting:
        return
    tx.jumps.append(tx.step)
    if target > frame.offset or tx.policy.fullgraph:
        return
    if frame.listing.instructions[target].op == "FOR_ITER" and getattr(frame.stack[-1], "is_counted", False):
        return  # its other trips become a region
    if frame.listing.instructions[target].op == "FOR_ITER" and frame.stack[-1].source is not None:
        return  # a real iterator ends the segment anyway
    graph = tx.graph
    loop = frame.loops.get(target) or UnrolledLoop(0, tx.step + 1, graph.operator_count, len(graph.inputs), 0)
    frame.loops = {head: seen for head, seen in frame.loops.items() if head < target}  # inner loops start afresh
    frame.loops[target] = loop._replace(trips=loop.trips + 1, inputs=len(graph.inputs))
    operators = graph.operator_count - loop.first_operators
    # A loop over layers takes new weights on each trip, and stays unrolled however large it is.
    is_large = operators > LONG_LOOP_OPERATORS and loop.trips >= _FEW_TRIPS and loop.inputs == len(graph.inputs)
    if is_large or loop.trips >= (LONG_LOOP_TRIPS if operators else LONG_PYTHON_LOOP_TRIPS):
        tx.policy.long_loops.add((frame.listing, target))
        if operators and tx.policy.keeps_regions and (frame.listing, target) not in tx.policy.wanted_loops:
            tx.policy.wanted_loops.add((frame.listing, target))
            raise breaks.Retrace
    if (frame.listing, target) in tx.policy.long_loops and not tx.step < tx.stop <= loop.first_step:
        raise breaks.Cut(loop.first_step, runs_instruction=False)


def end_loop(tx: Tracer, frame: Frame) -> None:
    """A `for` loop whose number of trips keeps changing is not unrolled either, unless it is over a model's layers."""
    loop = frame.loops.pop(frame.offset, None)
    if loop is None or tx.graph.operator_count == loop.first_operators or tx.graph.has_weights_from(loop.first_inputs):
        return
    head = frame.listing, frame.offset
    tx.loops_ended[head] += 1
    if tx.history.variety(head, tx.loops_ended[head], loop.trips) > UNROLLED_TRIP_COUNTS:
        tx.policy.long_loops.add(head)
        tx.policy.wanted_loops.add(head)
        raise breaks.Retrace
