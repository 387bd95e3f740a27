"""Traces both ways of a branch on data, and merges what they leave."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from framejit.support import higher_order
from framejit.support.nested import tensors_in
from framejit.tracer import scalars
from framejit.tracer.frame import Frame
from framejit.tracer.regions import places, scopes
from framejit.tracer.regions.flow import flow_of
from framejit.tracer.regions.ledger import Site, Unfit, Ways
from framejit.tracer.regions.places import Contents, Holder, Leaf, SavedContents
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules.graph import GraphScope
from framejit.tracer.torch_rules.operators import operate
from framejit.tracer.torch_rules.subgraphs import close
from framejit.variables import ABSENT, FALSE, TRUE, Constant, Object, TensorValue, Value


@dataclass
class _Way:
    scope: GraphScope
    ways: Ways
    contents: dict[Holder, Contents]


def negation(tx: Tracer, condition: Value) -> Value:
    if isinstance(condition, TensorValue):
        return operate(tx, torch.logical_not, condition)  # type: ignore[no-any-return]
    return scalars.compute(tx, operator.eq, condition, FALSE)


def fork(tx: Tracer, frame: Frame, site: Site, condition: Value, sides: Sequence[Callable[[], Ways]]) -> Ways:
    """`sides` run the frame on for a true condition and for a false one. It is a bool, or a tensor of one."""
    before = SavedContents(tx, frame)
    traced = []
    for side in sides:
        with scopes.inside(tx, before) as scope:
            ways = side()
            traced.append(_Way(scope, ways, {holder: places.contents_of(holder) for holder in (frame, *scope.changed)}))
    return _Merge(tx, site, before, condition, traced).finish()


class _Merge:
    def __init__(self, tx: Tracer, site: Site, before: SavedContents, condition: Value, sides: list[_Way]) -> None:
        self._tx, self._site, self._before, self._condition, self._sides = tx, site, before, condition, sides
        self._leaves: list[Leaf] = []
        self._containers: set[Value] = set()

    def finish(self) -> Ways:
        tx, sides = self._tx, self._sides
        holders = dict.fromkeys(holder for side in sides for holder in side.contents)
        models = {holder: self._merge_contents(holder) for holder in holders}
        ways = {offset: self._merge_condition(offset) for offset in {**sides[0].ways, **sides[1].ways}}
        self._outputs = [self._outputs_of(number) for number in (0, 1)]
        self._check_histories()
        results = self._add_node() if self._leaves or any(len(side.scope.graph.nodes) for side in sides) else []
        new = {leaf.path: scopes.like(tx, leaf.first, x) for leaf, x in zip(self._leaves, results, strict=True)}
        for holder, model in models.items():
            places.fill(holder, {key: places.rebuilt(tx, (holder, key), value, new) for key, value in model.items()})
            if isinstance(holder, Object):
                tx.write_to(holder)
        storages = {x: self._storages(leaf) for leaf, x in zip(self._leaves, results, strict=True)}
        scopes.note_twins(tx, self._site, storages)
        return {offset: new.get((None, offset), condition) for offset, condition in ways.items()}

    def _merge_contents(self, holder: Holder) -> Contents:
        """Gives what the first way leaves, without the variables that nothing will read."""
        first, second = (side.contents.get(holder, self._before.contents[holder]) for side in self._sides)
        if isinstance(holder, Frame):
            first, second = self._without_dead(holder, dict(first), dict(second))
        if first.keys() != second.keys() or (not isinstance(holder, Frame) and list(first) != list(second)):
            raise Unfit("only one of its ways adds to a container, or sets a variable")
        for key in first:
            for leaf in places.differences(self._tx, (holder, key), first[key], second[key], self._are_new):
                if (reason := scopes.mismatch(self._tx, leaf.first, leaf.second, histories=False)) is not None:
                    raise Unfit(f"{places.name_of(leaf.path)} {reason}")
                self._leaves.append(leaf)
        return first

    def _without_dead(self, frame: Frame, first: Contents, second: Contents) -> tuple[Contents, Contents]:
        needs = [flow_of(frame.listing).live_at(side.ways) for side in self._sides]
        for name in frame.listing.local_names:
            values = [first.pop(name, ABSENT), second.pop(name, ABSENT)]
            is_needed = [name in live for live in needs]
            if is_needed.count(True) == 1:
                values = self._for_one_way(values, is_needed.index(True))
            if any(is_needed) or values[0] is values[1]:
                first[name], second[name] = values
        return first, second

    def _for_one_way(self, values: list[Value], needing: int) -> list[Value]:
        """The other way has left a loop, or goes on with it, and will never read this variable."""
        tx, value, scope = self._tx, values[needing], self._sides[needing].scope
        is_inner = isinstance(value, Object) and value.serial >= scope.first_serial
        if not is_inner and not getattr(value, "depends_on_data", False):
            return [value, value]
        if scopes.is_number(value):
            values[1 - needing] = Constant(value.type())
        elif isinstance(value, TensorValue) and scopes.mismatch(tx, value, tx.realize(values[1 - needing])):
            example = tx.graph.example(value)
            if all(isinstance(size, int) for size in (*example.shape, *example.stride())):
                geometry = tuple(example.shape), example.stride()
                values[1 - needing] = operate(tx, torch.empty_strided, *geometry, dtype=example.dtype, device="cpu")
        return values

    def _are_new(self, first: Object, second: Object) -> bool:
        """Whether each way has made its container, which is in no other place."""
        is_new = all(x.serial >= side.scope.first_serial for x, side in zip((first, second), self._sides, strict=True))
        is_alone = self._containers.isdisjoint((first, second))
        self._containers |= {first, second}
        return is_new and is_alone

    def _merge_condition(self, offset: int) -> Value:
        first, second = (side.ways.get(offset, FALSE) for side in self._sides)
        if {first, second} == {TRUE, FALSE}:
            return self._condition if first is TRUE else negation(self._tx, self._condition)
        if first is not second:
            self._leaves.append(Leaf((None, offset), *map(self._as_flag, (first, second), self._sides)))
        return first

    def _as_flag(self, condition: Value, side: _Way) -> Value:
        with self._tx.graph.again(side.scope):
            return scopes.as_tensor(self._tx, condition)

    def _storages(self, leaf: Leaf) -> set[Hashable]:
        graph = self._tx.graph
        tensors = [x for x in leaf[1:] if isinstance(x, TensorValue) and leaf.path[0] is not None]
        return {storage for x in tensors for storage in graph.regions.storages(graph.example(x))}

    def _outputs_of(self, number: int) -> list[Node]:
        tx = self._tx
        with tx.graph.again(self._sides[number].scope):
            return [tx.graph.argument(scopes.as_tensor(tx, x.second if number else x.first)) for x in self._leaves]

    def _check_histories(self) -> None:
        """Eager leaves no gradient at all for what only the other way uses. Only an outermost branch can do so too."""
        graph, inner = self._tx.graph, [side.scope for side in self._sides]
        sources = [{node for node in scope.captured if _needs_gradient(node)} for scope in inner]
        first, second = ([*map(_needs_gradient, outputs)] for outputs in self._outputs)
        writes = any(tensor.requires_grad for scope in inner for tensor in scope.written)
        is_one_sided = sources[0] != sources[1] and (writes or any(first))
        may_lack = first != second or (writes and (is_one_sided or not all(scope.written for scope in inner)))
        if (is_one_sided or may_lack) and len(graph.scopes) > 1:
            # If the loop around it were refused instead, it would be unrolled into a branch for each trip.
            raise graph.regions.refuse(self._site, "it is nested, and only one of its ways gives a tensor a gradient")
        if may_lack:
            graph.regions.may_lack_history.append(self._site)

    def _add_node(self) -> list[TensorValue]:
        tx, graph = self._tx, self._tx.graph
        inner = [side.scope for side in self._sides]
        captured = list(dict.fromkeys(node for scope in inner for node in scope.captured))
        written = scopes.written_positions(inner, captured)
        scopes.require_cheap_copies(tx, [captured[at] for at in written], trips=1)
        passed_on = [node for nodes in self._outputs for node in nodes if node.op == "placeholder"]
        scopes.require_cheap_passing(tx, tensors_in([node.meta["example_value"] for node in passed_on]))
        pairs = [sorted(pair, key=_needs_gradient) for pair in zip(*self._outputs, strict=True)]
        examples = [scopes.stand_in(tx, node.meta["example_value"]) for _, node in pairs]
        if any(not tx.graph.shapes.is_known_outside(x, inner[0].unknowns) for x in examples):
            raise Unfit("the size of its result depends on data")
        changed = {storage for at in written for storage in graph.regions.storages(captured[at].meta["example_value"])}
        if any(changed & self._storages(leaf) for leaf in self._leaves):
            raise Unfit("it passes on a tensor that it also writes to")
        subgraphs = [close(tx, scope, nodes, captured) for scope, nodes in zip(inner, self._outputs, strict=True)]
        args = (graph.argument(self._condition), *subgraphs, captured, written)
        return scopes.add_region(tx, self._site, higher_order.branch, args, examples, [captured[at] for at in written])


def _needs_gradient(node: Node) -> bool:
    return bool(getattr(node.meta["example_value"], "requires_grad", False))
