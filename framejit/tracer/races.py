"""Keeps a segment from losing the updates of other threads.

CPython runs `job = jobs.popleft()` or `if key not in seen: seen[key] = 0` without a switch of threads. A segment reads
in its guards and writes after its graph, and other threads run in between. So each such update is made safe:

- A counter is read again as it is written.
- Otherwise, if the graph has no effects, the segment checks that what it read is unchanged. If not, it starts again.
- Otherwise, and after such a conflict, the update gets a segment of its own, which has no graph.
"""

from __future__ import annotations

import _thread
import functools
import threading
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from framejit.guards.kinds import Equals, Is, IsPresent, TypeIs
from framejit.guards.sources import ClassAttribute, Computed, Member, Pinned, Source
from framejit.support.nested import reachable
from framejit.torch_internals.functions import registered_operator
from framejit.tracer import breaks
from framejit.tracer.builtin import storage
from framejit.tracer.state import Tracer
from framejit.variables import CONTENTS, Access, ClassValue, Constant, DictValue, ScalarValue, Unread, Value

_OTHER_THREADS = Computed(_thread._count, template="the number of other threads")
_CALLER = Computed(threading.get_ident, template="the calling thread")
_EMPTYING = ("DELETE_SUBSCR", "STORE_SLICE", "STORE_SUBSCR")
_LONGEST_UPDATE = 16  # instructions
_MOST_OPERATIONS = 32  # in the arithmetic on a counter


def source_of(update: Access) -> Source | None:
    """Where the trace read the entry, field or class attribute."""
    target, key = update.target, update.key
    assert target.source is not None
    if key is CONTENTS:
        return None
    if update.is_field:
        return Member(target.source, key)
    return (
        storage.entry_source(target, key) if isinstance(target, DictValue) else ClassAttribute(target.source, str(key))
    )


def _final_value(update: Access) -> Value | None:
    target, key = update.target, update.key
    if update.is_field:
        return target.fields[key.__name__]
    if isinstance(target, ClassValue):
        return target.members.get(key)
    return target.entries.get(key) if isinstance(target, DictValue) and not target.rewritten else None


def is_restored(tx: Tracer, mapping: DictValue, key: Hashable) -> bool:
    """Whether the trace has put back what it found in an outside dict."""
    source = None if mapping.rewritten or mapping.changes.get(key, True) else storage.entry_source(mapping, key)
    found, final = source and tx.already_read(source), mapping.entries.get(key)
    if isinstance(found, ScalarValue) and found.settled and found.type is bool and isinstance(final, Constant):
        return final.value is found.hint
    return found is not None and found is (final.read_as if isinstance(final, Unread) else final)


def parts_of(sources: Iterable[Source]) -> Iterator[Source]:
    """The sources, and all from which they are computed."""
    return reachable(sources, lambda source: [x for x in getattr(source, "arguments", ()) if isinstance(x, Source)])


def is_counter(update: Access) -> bool:
    """Whether the new value is arithmetic on the old one."""
    value = _final_value(update)
    if not isinstance(value, ScalarValue) or value.settled or value.source is None:
        return False
    parts = list(parts_of([value.source]))
    return len(parts) <= _MOST_OPERATIONS and source_of(update) in parts


def to_check(tx: Tracer, passed_on: Iterable[Source]) -> list[Access]:
    """The updates that the segment must check before it writes. Raises Cut if one needs a segment of its own."""
    updates = [u for u in tx.updates if not (isinstance(u.target, DictValue) and is_restored(tx, u.target, u.key))]
    if any(map(is_counter, updates)):
        used = _used_sources(tx, passed_on)
        updates = [update for update in updates if not is_counter(update) or source_of(update) in used]
    if not updates or not tx.graph.operator_count:
        return updates
    for update in () if can_start_again(tx) else updates:
        if update.place not in tx.policy.contended and _may_be_shared(tx, update):
            tx.policy.contended.add(update.place)
    if contended := [update for update in updates if update.place in tx.policy.contended]:
        raise _set_apart(tx, contended)
    places = frozenset(update.place for update in updates)
    uncontended = Computed(set.isdisjoint, Pinned(tx.policy.contended, ""), places, template="no thread has interfered")
    tx.guard(Is(uncontended, True))
    tx.history.signs_of_sharing.append(functools.partial(tx.policy.contended.intersection, places))
    return updates


def start_of_split_update(tx: Tracer, is_about_length: bool) -> int | None:
    """If a break here would come in the middle of an update, the step from which CPython must take over instead.

    Such are `if jobs: jobs.pop()` on a set or a heap, and `batch = jobs[:]; del jobs[:]` at ever new lengths.
    """
    ahead = tx.frame.listing.instructions[tx.frame.offset : tx.frame.offset + _LONGEST_UPDATE]
    is_slicing = is_about_length and ahead[0].op in ("BINARY_SUBSCR", "BINARY_SLICE", "BINARY_OP")
    is_draining = is_slicing and any(step.op in _EMPTYING or step.arg == "clear" for step in ahead)
    is_popping = tx.last_use_before_pop is not None and 0 < tx.step - tx.last_use_before_pop <= _LONGEST_UPDATE
    if not (is_draining or is_popping) or not has_other_threads(tx):
        return None
    return tx.last_use_before_pop if is_popping else tx.step


def can_start_again(tx: Tracer) -> bool:
    """Whether the graph's results can be thrown away. Writes, custom operators and collectives would show it."""
    graphs: list[Any] = [tx.graph.scope.graph]
    graphs += [inner.graph for module in tx.graph.scope.subgraphs.values() for inner in module.modules()]
    operators = filter(None, (registered_operator(node.target) for graph in graphs for node in graph.nodes))
    return not tx.graph.written_inputs and all(str(op).startswith(("aten.", "framejit_held.")) for op in operators)


def _used_sources(tx: Tracer, passed_on: Iterable[Source]) -> set[Source]:
    """Those whose values, and not just their types, matter to the guards, the graph or the results."""
    sources = [*passed_on, *(key for key, _, _ in tx.graph.shapes.symbols.values() if isinstance(key, Source))]
    for guard in tx.guards.values():
        for source in (getattr(guard, "source", None), getattr(guard, "other", None)):
            if source is not None and (isinstance(source, Computed) or not isinstance(guard, (TypeIs, IsPresent))):
                sources.append(source)
    return set(parts_of(sources))


def _may_be_shared(tx: Tracer, update: Access) -> bool:
    """Whether other threads may see an update by a graph that cannot run twice. A yes is final, and a no is guarded."""
    final = _final_value(update)
    # Each layer of a KV cache and each parameter of an optimiser has such lines, and the graph would be split at all.
    counts = is_counter(update) if update.is_users else final is not None and final.type in (bool, int, float)
    is_repeated = (counts or update.is_in_optimizer) and (update.is_in_loop or not update.is_users)
    if update.takes or not is_repeated:
        return has_other_threads(tx)
    if not (update.is_users and update.is_first):
        return False
    is_background = tx.copies is not None  # then this thread is not the caller
    has_others = is_background or tx.history.variety(_CALLER, "thread", threading.get_ident()) > 1
    return has_others or _has_changed(tx, _CALLER, threading.get_ident())


def has_other_threads(tx: Tracer) -> bool:
    return _has_changed(tx, _OTHER_THREADS, 0)


def _has_changed(tx: Tracer, question: Computed, usual: int) -> bool:
    """A no is guarded."""
    if question.function() != usual:
        return True
    if (question, TypeIs) not in tx.guards:
        tx.guard(Equals(question, usual))
        tx.history.signs_of_sharing.append(lambda: question.function() != usual)
    return False


def _set_apart(tx: Tracer, updates: list[Access]) -> breaks.Cut:
    """End the segment before the first update, or after it if no operator has come yet."""
    operators = min(update.operators for update in updates)
    together = [update for update in updates if update.operators == operators]
    if operators:
        return breaks.Cut(min(update.first_step for update in together), runs_instruction=False, enters=True)
    last = max(update.last_step for update in together)
    if last + 1 == tx.stop or (not tx.frames and last == tx.step):  # that very instruction also runs an operator
        return breaks.Cut(last, runs_instruction=True, enters=True)
    return breaks.Cut(last + 1, runs_instruction=False)
