"""Short cuts through the two methods of `nn.Module` that a large model runs thousands of times.

Each takes only the common case, under the guards that tracing the original would give, and leaves the rest to it.
"""

from __future__ import annotations

from collections import OrderedDict

import torch

from framejit.guards.kinds import LengthIs, TypeIs
from framejit.guards.sources import Item
from framejit.torch_internals import dynamo
from framejit.torch_internals.modules import CALL, COMPILED_CALL, HOOK_TABLES, MEMBER_TABLES, STANDARD_CALL
from framejit.tracer import breaks, constants
from framejit.tracer.builtin import storage
from framejit.tracer.frame import Frame
from framejit.tracer.handlers import handles, handles_named
from framejit.tracer.journal import step_unless_own
from framejit.tracer.protocols import attributes, calls
from framejit.tracer.state import Tracer
from framejit.variables import ABSENT, NONE, DictValue, Object, Value


def _is_empty_table(tx: Tracer, namespace: DictValue, name: str) -> bool:
    table = storage.get_entry(tx, namespace, name, read=True)
    return isinstance(table, DictValue) and table.type in storage.PLAIN_CONTAINERS and storage.is_empty(tx, table)


@step_unless_own
def _has_no_hooks(tx: Tracer, module: Value) -> bool:
    own = attributes.instance_dict(tx, module)
    if own is None or attributes.find_attribute(tx, module, COMPILED_CALL) is not NONE:
        return False
    is_untouched = own not in tx.changed and all(value.type is not OrderedDict for value in tx.changed)
    tables = [dict.get(own.real, name) for name in HOOK_TABLES] if own.source and is_untouched else [None]
    if own.source is None or not all(type(table) is OrderedDict and not table for table in tables):
        return all(_is_empty_table(tx, own, name) for name in HOOK_TABLES)
    for name in HOOK_TABLES:  # these are a third of a model's guards, and need no trackers
        tx.guard(TypeIs(source := Item(own.source, name), OrderedDict))
        tx.guard(LengthIs(source, 0))
    return True


@handles(torch.nn.Module.__call__)
def _call(tx: Tracer, module: Value, /, *args: Value, **kwargs: Value) -> Value | Frame | None:
    if tx.policy.is_for_helper:
        raise breaks.WholeSegment(breaks.LIMIT, "it calls a module, which is compiled on its own")
    if issubclass(module.type, torch.jit.ScriptModule):
        raise breaks.SCRIPTED()
    shared = attributes.instance_dict(tx, tx.pin(torch.nn.modules.module))
    if tx.history.needs_module_frames or shared is None or not _has_no_hooks(tx, module):
        return None
    if not all(_is_empty_table(tx, shared, name) for name in HOOK_TABLES.values()):
        return None
    implementation = attributes.lookup(tx, module.type, CALL)
    if not isinstance(implementation, Object) or implementation.real is not STANDARD_CALL:
        return None
    begun = calls.begin_call(tx, attributes.get_attribute(tx, module, "forward"), args, kwargs)
    if isinstance(begun, Frame) and isinstance(module, Object):
        begun.module = module
    return begun


@handles(torch.nn.Module.__getattr__)
def _attribute(tx: Tracer, module: Value, name: Value, /) -> Value | None:
    if (found := _member(tx, module, key := constants.unwrap(tx, name))) is ABSENT:
        raise constants.raised(tx, AttributeError, f"'{module.type.__name__}' object has no attribute '{key}'")
    return found


@step_unless_own
def _member(tx: Tracer, module: Value, key: str) -> Value | None:
    own = attributes.instance_dict(tx, module)
    if own is None:
        return None
    label = None if module.source is None else f"{module.source}.{key}"
    for table_name in MEMBER_TABLES:
        table = storage.get_entry(tx, own, table_name, read=True)
        if not isinstance(table, DictValue) or table.type not in storage.PLAIN_CONTAINERS:
            return None
        if (found := storage.get_entry(tx, table, key, read=True, label=label)) is not ABSENT:
            return found
    return ABSENT


@handles_named(*dynamo.TAG_NEW_MODULE)
def _tag(tx: Tracer, /, *args: Value) -> Value:
    """Once torch.compile has run, it has every new module noted down, for its own use."""
    return NONE
