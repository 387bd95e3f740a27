"""Where the instructions for loops and branches hand over to regions, and where tracing goes on after one."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterable

import torch

from framejit.shapes import storage_key
from framejit.tracer import breaks, interpreter, scalars
from framejit.tracer.exits import blocks_around
from framejit.tracer.frame import Frame
from framejit.tracer.regions import branches, rows, scopes, whiles
from framejit.tracer.regions.counted import Counted, entry_of, may_hold_regions
from framejit.tracer.regions.flow import flow_of
from framejit.tracer.regions.ledger import Site, Unfit, Ways
from framejit.tracer.regions.loops import Roller, Unsettled, exhausted
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules import tensors
from framejit.tracer.torch_rules.operators import operate
from framejit.variables import TRUE, Constant, ScalarValue, TensorValue, Value

_MOST_UNROLLED = 3


def next_item(tx: Tracer, frame: Frame, iterator: Counted) -> Value | None:
    """FOR_ITER. After the first trip, or the first few, the rest of the loop is one region."""
    head = frame.offset
    if iterator.may_be_empty:
        _enter_if_any(tx, frame, iterator)
        return None
    with scopes.attempt(tx, iterator.site):
        if not (may_hold_regions(tx, frame) and flow_of(frame.listing).is_loop(head)):
            raise Unfit("it is in a generator or an exception handler, or never makes a second trip")
        if iterator.is_guarded:
            _recount(tx, iterator)
        if iterator.position and tx.graph.operator_count - iterator.first_operators <= len(iterator.items.tensors):
            raise Unfit("it has no tensor operators")
        if not _has_more(tx, iterator):
            _go_on(tx, frame, iterator.site, {exhausted(head): TRUE}, None)
            return None
        if iterator.position:
            try:
                exits = Roller(tx, frame, iterator.site, head, {head: TRUE}, iterator).roll()
            except Unsettled as unsettled:
                if iterator.position >= _MOST_UNROLLED or getattr(iterator.items.length, "depends_on_data", False):
                    raise Unfit(str(unsettled)) from None
                frame.offset, frame.next_offset = head, head + 1
            else:
                _dispatch(tx, frame, iterator.site, exits, flow_of(frame.listing).loop_around(head, outside=head))
                return None
    iterator.position += 1
    return iterator.items.at(Constant(iterator.position - 1))


def _enter_if_any(tx: Tracer, frame: Frame, iterator: Counted) -> None:
    """The number of trips depends on data. The whole loop is one way of a branch on whether there are any."""
    head, flow, count = frame.offset, flow_of(frame.listing), iterator.items.length
    site = entry_of(iterator.site)
    with scopes.attempt(tx, site):
        if not (may_hold_regions(tx, frame) and flow.is_loop(head)):
            raise Unfit("it is in a generator or an exception handler, or never makes a second trip")
        iterator.may_be_empty, iterator.is_guarded = False, True
        ways = {head: scalars.compute(tx, operator.gt, count, Constant(0)), exhausted(head): TRUE}
        _dispatch(tx, frame, site, ways, flow.loop_around(head, outside=head))


def _recount(tx: Tracer, iterator: Counted) -> None:
    """Inside that branch the count is a new unknown, since what is assumed of the old one would hold outside too."""
    count = scopes.like(tx, Constant(0), scopes.as_tensor(tx, iterator.items.length))
    operate(tx, torch._check, scalars.compute(tx, operator.gt, count, Constant(0)))
    iterator.items, iterator.is_guarded = iterator.items._replace(length=count), False


def jump(tx: Tracer, frame: Frame, target: int) -> None:
    """Back at the head of a long `while` loop, most of its other trips become one region."""
    site, exploring = (frame.listing, target), tx.graph.regions.exploring
    is_wanted = target <= frame.offset and site in tx.policy.wanted_loops and site not in tx.policy.refused_regions
    if (
        not (is_wanted and may_hold_regions(tx, frame))
        or frame.listing.instructions[target].op == "FOR_ITER"
        or any(other is frame and target in stops for other, stops in exploring)
    ):
        interpreter.jump(tx, frame, target)
        return
    with scopes.attempt(tx, site):
        if not flow_of(frame.listing).is_loop(target):
            raise Unfit("it is in an exception handler, or never ends")
        ways = whiles.WhileRoller(tx, frame, target).roll()
        if ways:
            _dispatch(tx, frame, site, ways, flow_of(frame.listing).loop_around(target, outside=target))
        else:
            frame.next_offset = target


def _has_more(tx: Tracer, iterator: Counted) -> bool:
    """A count that follows from an outer loop's counter is known to be at least 1. The region may then be empty."""
    more = scalars.compute(tx, operator.gt, iterator.items.length, Constant(iterator.position))
    return (isinstance(more, ScalarValue) and more.depends_on_data) or scalars.truth(tx, more)


def branch(tx: Tracer, frame: Frame, condition: Value, if_true: int, if_false: int) -> bool:
    """A conditional jump. Gives False if it is not one on data, or must be a graph break."""
    site = frame.listing, frame.offset
    is_on_data = _is_on_data(tx, condition)
    if isinstance(condition, Constant) or not may_hold_regions(tx, frame):
        return False
    if not is_on_data:
        if whiles.notice_changing_limit(tx, frame, condition, (if_true, if_false)):
            raise breaks.Retrace
        return False
    if (decide := tx.graph.scope.decide) and (way := decide(frame, condition, if_true, if_false)) is not None:
        frame.next_offset = way
        return True
    if (reason := tx.policy.refused_regions.get(site)) is not None:
        raise breaks.GraphBreak(breaks.TENSOR_BRANCH, f"{breaks.TENSOR_BRANCH.why}, and is not in the graph: {reason}")
    flow = flow_of(frame.listing)
    returning = [offset for offset in (if_true, if_false) if offset in flow.offsets]
    if len(returning) == 1:
        # The other way only raises. It becomes a check, which is replayed if it fails, unless that is routine.
        if _may_be_caught(tx) or not tensors.require(tx, condition, returning == [if_true]):
            return False
        interpreter.jump(tx, frame, returning[0])
    elif returning:
        with scopes.attempt(tx, site):
            ways = {if_true: _as_bool(tx, condition), if_false: TRUE}
            _dispatch(tx, frame, site, ways, flow.loop_around(frame.offset))
        frame.offset = site[1]
        if tx.graph.regions.pending is None:
            interpreter.jump(tx, frame, frame.next_offset)
    return bool(returning)


def _may_be_caught(tx: Tracer) -> bool:
    return any(not block.handler.push_lasti for block in blocks_around(tx.frames))  # as a `with` block's does


def _is_on_data(tx: Tracer, condition: Value) -> bool:
    if isinstance(condition, TensorValue):
        example = tx.graph.example(condition)
        return example.is_cpu and all(isinstance(size, int) and size == 1 for size in example.shape)
    if not (isinstance(condition, ScalarValue) and condition.depends_on_data):
        return False
    try:
        scalars.truth(tx, condition)
    except breaks.GraphBreak:
        return True
    return False


def _as_bool(tx: Tracer, condition: Value) -> Value:
    if not isinstance(condition, TensorValue):
        return condition if condition.type is bool else scalars.compute(tx, operator.ne, condition, Constant(0))
    if tx.graph.example(condition).dtype is not torch.bool:
        condition = operate(tx, torch.ne, condition, 0)
    return operate(tx, torch.reshape, condition, ()) if tx.graph.example(condition).dim() else condition


def _target(frame: Frame, way: int) -> int:
    return way if way >= 0 else frame.listing.instructions[~way].target


def _dispatch(tx: Tracer, frame: Frame, site: Site, ways: Ways, loop: int | None) -> None:
    """Take the first of the ways whose condition holds, as far as they join or a trip of the loop around ends."""
    if len(ways) > 1:
        flow = flow_of(frame.listing)
        join = flow.join([_target(frame, way) for way in ways], loop)
        ways = _follow(tx, frame, site, list(ways.items()), flow.ends(loop) if join is None else {join})
    _go_on(tx, frame, site, ways, loop)


def _follow(tx: Tracer, frame: Frame, site: Site, ways: list[tuple[int, Value]], stops: Collection[int]) -> Ways:
    (way, condition), *others = ways
    if others:
        sides = [functools.partial(_follow, tx, frame, site, some, stops) for some in (ways[:1], others)]
        return branches.fork(tx, frame, site, condition, sides)
    if way < 0:
        frame.stack.pop()
    return scopes.explore(tx, frame, _target(frame, way), stops)


def _go_on(tx: Tracer, frame: Frame, site: Site, ways: Ways, loop: int | None) -> None:
    ledger, (way, *others) = tx.graph.regions, ways
    if not others:
        if way < 0:
            frame.stack.pop()
        frame.next_offset = _target(frame, way)
        return
    if ledger.exploring and ledger.exploring[-1][0] is frame and all(x in ledger.exploring[-1][1] for x in ways):
        ledger.pending, frame.next_offset = ways, way
        return
    assert loop is not None
    if loop in ways:
        try:
            ways = _roll_rest(tx, frame, site, ways, loop)
        except Unsettled as unsettled:
            raise Unfit(str(unsettled)) from None
    _dispatch(tx, frame, site, ways, flow_of(frame.listing).loop_around(loop, outside=loop))


def _roll_rest(tx: Tracer, frame: Frame, site: Site, ways: Ways, head: int) -> Ways:
    """Whether the loop goes on depends on data."""
    if frame.listing.instructions[head].op != "FOR_ITER":
        return Roller(tx, frame, site, head, ways, None).roll()
    iterator = frame.stack[-1]
    if not isinstance(iterator, Counted):
        if (frame.listing, head) in tx.policy.wanted_loops:
            raise Unfit("it leaves a loop that is not over a range or a tensor")
        tx.policy.wanted_loops.add((frame.listing, head))
        raise breaks.Retrace
    if not _has_more(tx, iterator):
        return {exhausted(head) if way == head else way: condition for way, condition in ways.items()}
    return Roller(tx, frame, iterator.site, head, ways, iterator).roll()


def forget_dead_variables(tx: Tracer) -> None:
    """Called before a pause: a variable that nothing will read must not make a region's list or result visible."""
    ledger = tx.graph.regions
    for frame in tx.frames if ledger.kept else ():
        live = flow_of(frame.listing).live_at([frame.offset])
        for name, value in list(frame.variables.items()):
            is_twin = isinstance(value, TensorValue) and value.example is not None and ledger.is_twin(value.example)
            if name not in live and (is_twin or rows.is_rolled(value)):
                del frame.variables[name]


def check_results(tx: Tracer, outputs: Iterable[Value]) -> None:
    if tx.graph.regions.kept:
        examples = [tx.graph.example(value) for value in outputs if isinstance(value, TensorValue)]
        tx.graph.regions.check_twins(map(storage_key, [*examples, *tx.graph.input_examples()]))
