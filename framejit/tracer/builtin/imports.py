"""The `import` statement inside traced code."""

from __future__ import annotations

import importlib.util
import sys

from framejit.tracer import breaks, constants
from framejit.tracer.builtin import storage
from framejit.tracer.origins import CodeOwner, origin_of
from framejit.tracer.protocols import attributes
from framejit.tracer.state import Tracer
from framejit.variables import ABSENT, DictValue, Value


def may_run_early(tx: Tracer, filename: str) -> bool:
    """Whether to import, or fill a cache, while tracing. Its effects then come before those of the traced code.

    Libraries do such things lazily and unobservably. For the user's own code it takes `fullgraph`.
    """
    return tx.policy.fullgraph or origin_of(filename) is not CodeOwner.USER


def import_name(tx: Tracer, name: str, level: int, names: tuple[str, ...] | None) -> Value:
    modules, scope = tx.pin(sys.modules), attributes.field(tx, tx.frame.function, "__globals__")
    assert isinstance(modules, DictValue) and isinstance(scope, DictValue)
    try:
        if level:
            package = constants.unwrap(tx, storage.get_entry(tx, scope, "__package__"))
            name = importlib.util.resolve_name("." * level + name, package)
        if name not in sys.modules and may_run_early(tx, tx.frame.listing.code.co_filename):
            __import__(name, fromlist=names or ())
    except (ImportError, TypeError):
        raise breaks.SIDE_EFFECT(f"import {name}") from None
    module = storage.get_entry(tx, modules, name, read=True)
    if module is ABSENT or module.type is type(None):
        raise breaks.SIDE_EFFECT(f"import {name}")
    return module if names else storage.get_entry(tx, modules, name.partition(".")[0], read=True)
