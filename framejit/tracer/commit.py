"""Writes the code that repeats a trace's changes on the live outside objects.

The checks and the writes are chained iterators of functions written in C. So no other thread and no signal handler
runs between the first check and the last write.
"""

from __future__ import annotations

import itertools
import operator
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from framejit.guards.sources import MISSING, Computed, InstanceDict, Source
from framejit.support.type_facts import class_dict
from framejit.tracer import races
from framejit.tracer.builtin import storage
from framejit.tracer.rebuild import Escapes, Rebuilder, spell_tuple
from framejit.tracer.state import Tracer
from framejit.variables import (
    ABSENT,
    CONTENTS,
    NONE,
    Access,
    ClassValue,
    Constant,
    DictValue,
    ListValue,
    Object,
    ScalarValue,
    SetValue,
    Unread,
    Value,
)

START_AGAIN = "start_again"  # a function that whoever runs the code puts in its namespace
_NOTHING = itertools.repeat(object())


class _Write(NamedTuple):
    function: Any
    target: Object
    arguments: list[str]
    counter: tuple[Access, Source] | None = None  # it and the arithmetic on it, which gives one more argument


def _commit(differences: Iterable[Iterator[bool]], calls: Iterable[tuple[Any, ...]]) -> bool:
    """Make the calls, unless there is a difference."""
    results = itertools.starmap(operator.call, calls)
    return any(itertools.chain(*differences, map(operator.is_, results, _NOTHING)))


def finish(tx: Tracer, roots: Iterable[Value]) -> tuple[Rebuilder, list[str]]:
    """The code that ends a segment, and an expression for each of `roots`."""
    if begun := [*(marker for _, marker in tx.function_modes), *(block[0] for block in tx.function_blocks)]:
        raise Escapes(min(begun, key=lambda marker: marker.born))
    code = Rebuilder(tx)
    results = [code.expression(root) for root in roots]
    effects = code.effects()
    writer = _Writer(tx, code)
    code.fill()  # new objects are whole before another thread can reach them
    effects = [*writer.lines(), *effects]
    code.lines += effects
    code.has_effects = bool(effects)
    return code, results


class _Writer:
    def __init__(self, tx: Tracer, code: Rebuilder) -> None:
        self._tx, self._code = tx, code
        self._counters = {(update.target, update.key): update for update in tx.updates if races.is_counter(update)}
        self._writes = [write for target in tx.changed for write in self._writes_to(target)]

    # What is written

    def _writes_to(self, target: Object) -> Iterator[_Write]:
        code = self._code
        if isinstance(target, DictValue):
            yield from self._writes_to_dict(target)
        elif isinstance(target, ListValue):
            for method, args in target.operations:
                yield _Write(getattr(storage.base_of(target), method), target, [*map(code.argument, args)])
        elif isinstance(target, SetValue):
            for method, arguments in code.set_operations(target.history, target):
                yield _Write(getattr(set, method), target, arguments)
        elif isinstance(target, ClassValue):
            for name, member in target.members.items():
                yield self._assignment(type.__setattr__, target, name, [code.constant(name)], member)
        for name, descriptor in target.written_fields.items():
            value = target.fields[name]
            yield self._assignment(descriptor.__set__, target, descriptor, [], NONE if value is ABSENT else value)
            if value is ABSENT:  # it may have been empty already
                yield _Write(descriptor.__delete__, target, [])

    def _writes_to_dict(self, target: DictValue) -> Iterator[_Write]:
        base = storage.base_of(target)
        if target.rewritten:
            yield _Write(base.clear, target, [])
        for key, deleted in (dict.fromkeys(target.entries, False) if target.rewritten else target.changes).items():
            if races.is_restored(self._tx, target, key):
                continue
            spelled = self._code.expression(storage.from_key(self._tx, key))
            if deleted:
                yield _Write(base.pop, target, [spelled, "None"])
            if (item := target.entries.get(key, ABSENT)) is not ABSENT:
                setter = operator.setitem if target.type is base else base.__setitem__
                yield self._assignment(setter, target, key, [spelled], item)

    def _assignment(self, setter: Any, target: Object, key: Any, arguments: list[str], value: Value) -> _Write:
        if (counter := self._counters.get((target, key))) is None:
            return _Write(setter, target, [*arguments, self._code.expression(value)])
        assert isinstance(value, ScalarValue) and value.source is not None
        return _Write(setter, target, arguments, (counter, value.source))

    # The code

    def lines(self) -> list[str]:
        code = self._code
        checked = races.to_check(self._tx, code.parameters)
        links = {target: link for target in self._tx.changed if (link := self._link_to(target))}
        # A container that is only added to is looked up again, since another thread may have put a new one there.
        followed = {target: link for target, link in links.items() if not self._is_relied_on(target, checked)}
        watched = [*checked, *(links[u.target] for u in checked if u.target in links)]
        watched += [access for update in checked for access in _reads_of(update.replaced)]
        distinct = {(access.target, access.key): access for access in watched}.values()
        differences = [test for access in distinct for test in self._tests(access)]
        calls = [self._call(write, followed.get(write.target)) for write in self._writes]
        are_plain = (
            w.function is operator.setitem and not w.counter and w.target not in followed for w in self._writes
        )
        if not differences and all(are_plain):  # CPython switches threads only at calls and loops
            return [f"{target}[{key}] = {value}" for _, target, key, value in calls]
        if len(calls) < 2 and not differences:
            return [f"{call[0]}({', '.join(call[1:])})" for call in calls]
        commit = code.spell_call(_commit, spell_tuple(differences), spell_tuple(map(spell_tuple, calls)))
        if not differences:
            return [commit]
        places = [update.place for update in checked] if self._tx.graph.operator_count else []
        note = code.spell_call(self._tx.policy.contended.update, code.constant(places))
        if races.can_start_again(self._tx):
            return [f"if {commit}:", f"    {note}", f"    return {START_AGAIN}()"]
        unchecked = code.spell_call(_commit, "()", spell_tuple(map(spell_tuple, calls)))
        return [f"if {commit}:", f"    {note}", f"    {unchecked}"]

    def _link_to(self, target: Object) -> Access | None:
        return None if (link := target.reached_through) is None or link.target.accesses[link.key].was_written else link

    def _is_relied_on(self, target: Object, checked: list[Access]) -> bool:
        reads = [access for access in target.accesses.values() if access.was_read]
        has_reads = any((target, access.key) not in self._counters for access in reads)
        source = target.source
        if isinstance(source, InstanceDict) and isinstance(target, DictValue):
            source = source.base  # only the counters of an object are followed
            has_reads = has_reads or any((target, key) not in self._counters for key in target.changes)
        return has_reads or source in self._code.parameters or any(a.target is target for a in checked)

    def _call(self, write: _Write, link: Access | None) -> list[str]:
        """The function and its arguments."""
        code, target = self._code, self._code.expression(write.target)
        if link is None and write.counter is None:
            return [code.constant(write.function), target, *write.arguments]
        live = spell_tuple([target]) if link is None else self._followed(write.target, link)
        arguments = [spell_tuple([argument]) for argument in write.arguments]
        if write.counter is not None:
            arguments.append(self._recomputed(*write.counter, live))
        return [code.constant(next), self._map(write.function, live, *arguments)]

    def _followed(self, target: Object, link: Access) -> str:
        if not isinstance(target.source, InstanceDict):
            return self._same_kind(target.type, self._live(link), self._code.expression(target))
        owner = self._tx.read(target.source.base, None)
        return self._map(vars, self._same_kind(owner.type, self._live(link), self._code.expression(owner)))

    def _map(self, function: Any, *iterables: str) -> str:
        return self._code.spell_call(map, self._code.constant(function), *iterables)

    def _same_kind(self, kind: type, live: str, earlier: str) -> str:
        code = self._code
        fitting = code.spell_call(filter, code.constant(types.MethodType(type.__instancecheck__, kind)), live)
        return code.spell_call(itertools.chain, fitting, spell_tuple([earlier]))

    def _live(self, access: Access, owner: str | None = None) -> str:
        """An iterator that gives what the entry, field or class attribute holds by then."""
        code, target = self._code, access.target
        owner = owner or spell_tuple([code.expression(target)])
        if access.is_field:
            return self._map(access.key.__get__, owner)
        key, missing = (
            spell_tuple([code.expression(v)]) for v in (storage.from_key(self._tx, access.key), Constant(MISSING))
        )
        if isinstance(target, ClassValue):
            return self._map(types.MappingProxyType.get, self._map(class_dict, owner), key, missing)
        return self._map(dict.get, owner, key, missing)

    def _recomputed(self, counter: Access, source: Any, owner: str) -> str:
        code, stored = self._code, races.source_of(counter)
        if not isinstance(source, Source):
            return spell_tuple([code.constant(source)])
        if source == stored:
            kind = self._tx.read(source, None).type
            return self._same_kind(kind, self._live(counter, owner), code.parameter(source))
        if not isinstance(source, Computed) or stored not in [*races.parts_of([source])]:
            return spell_tuple([code.parameter(source)])
        return self._map(source.function, *(self._recomputed(counter, part, owner) for part in source.arguments))

    def _tests(self, access: Access) -> Iterator[str]:
        """Iterators that give True if what was read has changed."""
        code, target = self._code, access.target
        assert target.source is not None
        if access.key is not CONTENTS:
            source = races.source_of(access)
            if isinstance(target, ClassValue):  # its own entry, since what it inherits is not what it writes
                source = Computed(types.MappingProxyType.get, Computed(class_dict, target.source), access.key, MISSING)
            if source is not None:
                yield self._map(operator.is_not, self._live(access), spell_tuple([code.parameter(source)]))
            return
        base, owner = storage.base_of(target), spell_tuple([code.expression(target)])
        length = self._map(base.__len__, owner)
        yield self._map(operator.ne, length, spell_tuple([code.parameter(storage.length_source(target))]))
        if storage.is_read_whole(target):
            for method in ("__iter__", "values") if isinstance(target, DictValue) else ("__iter__",):
                now = code.spell_call(itertools.chain.from_iterable, self._map(getattr(base, method), owner))
                yield self._map(operator.is_not, now, code.parameter(storage.snapshot_source(target, method)))
        for function, key in target.peeks:
            source = Computed(function, target.source, key)
            spelled = code.parameter(key) if isinstance(key, Source) else code.constant(key)
            present = self._map(function, owner, spell_tuple([spelled]))
            yield self._map(operator.is_not, present, spell_tuple([code.parameter(source)]))


def _reads_of(value: Value | None) -> list[Access]:
    """The reads of an object that the trace took out of its place, as `batch, self.jobs = self.jobs, []` does."""
    value = value.read_as if isinstance(value, Unread) else value
    owners = [value, value.attributes] if isinstance(value, Object) else []
    return [access for owner in owners if owner is not None for access in owner.accesses.values() if access.was_read]
