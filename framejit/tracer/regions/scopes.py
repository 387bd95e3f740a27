"""Traces a stretch of a frame's code into a subgraph, and passes tensors and numbers into it and out."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from framejit.shapes import Inferred, storage_key, usual_elements
from framejit.support.strides import has_no_gaps
from framejit.tracer import breaks, interpreter
from framejit.tracer.builtin import storage
from framejit.tracer.frame import Frame, FramePosition
from framejit.tracer.origins import is_users
from framejit.tracer.protocols import attributes
from framejit.tracer.regions import places
from framejit.tracer.regions.flow import flow_of
from framejit.tracer.regions.ledger import Site, Unfit, Ways
from framejit.tracer.regions.places import SavedContents
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules.graph import GraphScope
from framejit.tracer.torch_rules.operators import operate
from framejit.tracer.torch_rules.subgraphs import fresh_example, items_of, layout
from framejit.variables import TRUE, Constant, ScalarValue, TensorValue, Value

DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
# Copying these takes as long as a graph break, and as a trip through CPython.
_FEW_ELEMENTS, _ELEMENTS_PER_TRIP = 1 << 14, 1 << 11
_MOST_NESTED = 6


@contextlib.contextmanager
def attempt(tx: Tracer, site: Site) -> Iterator[None]:
    """If what is traced inside cannot be a region, the outermost one is refused and tracing starts again."""
    ledger = tx.graph.regions
    ledger.depth += 1
    try:
        if ledger.depth > 2 * _MOST_NESTED:
            raise Unfit("it nests too many loops and branches")
        yield
    except (Unfit, breaks.GraphBreak, breaks.Cut, breaks.Raised) as obstacle:
        if ledger.depth > 1:
            raise
        reason = str(obstacle) if isinstance(obstacle, (Unfit, breaks.GraphBreak)) else "it cannot be in one graph"
        raise ledger.refuse(site, "it may raise" if isinstance(obstacle, breaks.Raised) else reason) from None
    finally:
        ledger.depth -= 1


def _surroundings(tx: Tracer) -> tuple[Any, ...]:
    graph = tx.graph
    return graph.modes, graph.default_device, len(tx.effects), len(tx.entered), tx.handled


@contextlib.contextmanager
def inside(tx: Tracer, before: SavedContents) -> Iterator[GraphScope]:
    """A subgraph that may change the containers in the snapshot. They are put back when it ends."""
    graph, shapes = tx.graph, tx.graph.shapes
    surroundings, assumed = _surroundings(tx), set(shapes.assumptions())
    older = shapes.unknowns()
    with graph.subgraph("a loop or a branch") as scope:
        scope.may_change, scope.unknowns = before.contents, older
        yield scope
    before.restore(scope.changed)
    if _surroundings(tx) != surroundings:
        raise Unfit("it changes one of torch's modes, or has an effect outside the graph")
    if any(graph.exits.runs_once(node.target) for node in scope.graph.nodes):
        raise Unfit("it calls a custom operator or a collective, which a replay could not repeat")
    # What inference assumes of a number holds everywhere, but a check of it would run only here.
    newer = shapes.unknowns() - older
    if any(newer.isdisjoint(check.free_symbols) for check in set(shapes.assumptions()) - assumed):
        raise Unfit("it needs something of a size that depends on data")


def explore(tx: Tracer, frame: Frame, start: int, stops: Collection[int], leaves_start: bool = False) -> Ways:
    """Run the frame from `start` until it comes to one of `stops`. All returns count as the first."""
    ledger, flow = tx.graph.regions, flow_of(frame.listing)
    frame.next_offset = start
    ledger.exploring.append((frame, stops))

    def has_arrived() -> bool:
        nonlocal leaves_start
        if frame.offset not in flow.offsets:
            raise Unfit("it raises an exception")
        is_there, leaves_start = frame.offset in stops and not leaves_start, False
        return is_there

    interpreter.run_until(tx, has_arrived)
    ledger.exploring.pop()
    ways, ledger.pending = ledger.pending, None
    return ways or {min(flow.returns) if frame.offset in flow.returns else frame.offset: TRUE}


def is_number(value: Value) -> bool:
    return isinstance(value, (Constant, ScalarValue)) and value.type in DTYPES


def as_tensor(tx: Tracer, value: Value) -> TensorValue:
    """A region passes on only tensors. A number goes as one with no dims."""
    if isinstance(value, TensorValue):
        return value
    if value.type is int and not tx.graph.integers.fits(tx.graph.number_example(value)):
        raise Unfit("an int in it may outgrow 64 bits")
    tensor: TensorValue = operate(tx, torch.scalar_tensor, value, dtype=DTYPES[value.type], device="cpu")
    return tensor


def like(tx: Tracer, model: Value, tensor: TensorValue) -> Value:
    """The tensor, or its number if `model` is one."""
    result: Value = tensor if isinstance(model, TensorValue) else operate(tx, torch.Tensor.item, tensor)
    return result


def is_dense(example: torch.Tensor) -> bool:
    """With symbolic sizes this adds no guard, and may say no."""
    strides = example.stride()

    def typical(number: Any) -> int:
        return number if isinstance(number, int) else number.node.hint or 64

    def same(first: Any, second: Any) -> bool:
        return str(first) == str(second) or str(first) == str(torch.sym_max(second, 1))

    return has_no_gaps(example.shape, strides, sorted(range(example.dim()), key=lambda d: -typical(strides[d])), same)


def mismatch(tx: Tracer, first: Value, second: Value, histories: bool = True) -> str | None:
    """Why one tensor of a region cannot stand for both values, if it cannot."""
    if is_number(first) and is_number(second) and first.type is second.type:
        return None
    if not (isinstance(first, TensorValue) and isinstance(second, TensorValue)):
        return "is not always a tensor, nor always a number of one type"
    if any(x.type is not torch.Tensor or _has_attributes(tx, x) for x in (first, second)):
        return "may be a parameter, or has attributes"
    one, other = tx.graph.example(first), tx.graph.example(second)
    if layout(one) != layout(other) or not is_dense(one) or any(x.is_conj() or x.is_neg() for x in (one, other)):
        return "changes its sizes, strides or dtype"
    return "needs gradients only at times" if histories and one.requires_grad != other.requires_grad else None


def _has_attributes(tx: Tracer, tensor: TensorValue) -> bool:
    own = attributes.instance_dict(tx, tensor)
    return own is not None and not storage.is_empty(tx, own)


def stand_in(tx: Tracer, example: torch.Tensor) -> torch.Tensor:
    if example.requires_grad and not tx.graph.modes.grad:
        raise Unfit("it passes on a tensor that needs gradients while they are off")
    return fresh_example(tx, example, example.requires_grad)


def written_positions(scopes: Sequence[GraphScope], captured: Sequence[Node]) -> list[int]:
    """The positions of the captured tensors that the subgraphs write to."""
    written = {storage_key(tensor) for scope in scopes for tensor in scope.written}
    examples = {at: x for at, node in enumerate(captured) if isinstance(x := node.meta["example_value"], torch.Tensor)}
    if not all(example.is_cpu for example in examples.values()):
        raise Unfit("its tensors are not on the CPU")
    positions = [at for at, example in examples.items() if storage_key(example) in written]
    if len({storage_key(examples[at]) for at in positions}) < len(positions):
        raise Unfit("it writes to a tensor that it also reaches through another view")
    chosen = [examples[at] for at in positions]
    if not all(is_dense(example) and not (example.is_leaf and example.requires_grad) for example in chosen):
        raise Unfit("it writes to a parameter, or to a view with gaps")
    return positions


def require_cheap_copies(
    tx: Tracer, written: Iterable[Node], trips: int, each_trip: Iterable[torch.Tensor] = ()
) -> None:
    """A region works on a copy of each tensor from outside the graph that it writes to, so that it can be given up.

    `each_trip` are the parts that a trip writes.
    """
    graph, examples = tx.graph, [node.meta["example_value"] for node in written]
    copied = sum(usual_elements(example) for example in examples if graph.input_holding(example))
    gain = trips * (_ELEMENTS_PER_TRIP + sum(map(usual_elements, each_trip)))
    if copied > max(gain, _FEW_ELEMENTS) and len(graph.scopes) == 1 and not tx.policy.fullgraph:
        raise Unfit("it would have to copy a large tensor from outside the function in order to write to it")


def require_cheap_passing(tx: Tracer, passed_on: Iterable[torch.Tensor]) -> None:
    """A way that leaves a variable as it was copies its tensor, which matters if the graph has done little else."""
    graph, copied = tx.graph, sum(map(usual_elements, passed_on))
    if copied > max(4 * _FEW_ELEMENTS, graph.exits.work // 16) and len(graph.scopes) == 1 and not tx.policy.fullgraph:
        raise Unfit("it would have to copy a large tensor that one of its ways leaves as it is")


def add_region(
    tx: Tracer, site: Site, target: Any, args: Sequence[Any], examples: Sequence[torch.Tensor], written: Sequence[Node]
) -> list[TensorValue]:
    graph = tx.graph
    inferred = Inferred(tuple(examples), written=tuple(node.meta["example_value"] for node in written))
    if sum(x.requires_grad for x in (*examples, *inferred.written)) > 1:
        graph.regions.require_certain_history()  # they share an autograd node, which would give each a history
    node = graph.add_operator(target, args, {}, inferred)
    graph.needs_transaction = True  # so a backend that cannot hold the region asks for a trace without any
    place = FramePosition(*site, ()).location
    graph.regions.kept.append((target.__name__, place if is_users(place.filename) else node.meta["location"]))
    return items_of(tx, node, examples)


def note_twins(tx: Tracer, site: Site, results: dict[TensorValue, set[Hashable]]) -> None:
    """Each result may show some storages in eager. Those count that anything else can still show."""
    uses = Counter(key for storages in results.values() for key in storages)
    in_use = places.storages_in_use(tx, results) if uses else None
    for tensor, storages in results.items():
        shared = {key for key in storages if uses[key] > 1 or in_use is None or key in in_use}
        tx.graph.regions.add_twin(site, tx.graph.example(tensor), shared, tx.graph.scope.written)
