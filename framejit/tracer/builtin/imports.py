"""What happens only once: an import, and a miss of `functools.lru_cache`.

Libraries do such things lazily, so they are no breaks there, nor under `fullgraph`. They happen while tracing unless an
effect precedes them. Then CPython does them in their turn, and later calls are traced whole.
"""

from __future__ import annotations

import functools
import gc
import importlib.util
import sys
import typing
from collections.abc import Callable
from typing import Any

from framejit.guards.kinds import Is
from framejit.support import interrupts
from framejit.tracer import breaks, constants
from framejit.tracer.builtin import storage
from framejit.tracer.handlers import handles
from framejit.tracer.origins import CodeOwner, origin_of
from framejit.tracer.protocols import attributes, calls
from framejit.tracer.state import Tracer
from framejit.variables import ABSENT, NONE, Constant, DictValue, Object, ScalarValue, Value

_LruCache: Any = type(functools.lru_cache(len))
_CACHES_ONLY_FOR_SPEED = "einops.einops"  # it goes without them itself, for sizes that cannot be hashed


def _is_unreported(tx: Tracer, filename: str) -> bool:
    return tx.policy.fullgraph or origin_of(filename) is not CodeOwner.USER


def _follows_effects(tx: Tracer) -> bool:
    return bool(tx.changed or tx.effects or tx.graph.written_inputs or tx.graph.random)


def _is_imported(name: str) -> bool:
    """Another thread may be in the middle of it."""
    spec = getattr(sys.modules.get(name), "__dict__", {}).get("__spec__")
    return name in sys.modules and not getattr(spec, "_initializing", False)


def _is_package(name: str) -> bool:
    return "__path__" in getattr(sys.modules.get(name), "__dict__", {})


def _unimported_submodules(package: str, names: tuple[str, ...]) -> list[str]:
    """The submodules that `from package import names` would import, unless the package computes its attributes."""
    module = sys.modules.get(package)
    if type(module) is not type(sys) or not _is_package(package) or "__getattr__" in vars(module):
        return []
    missing = [f"{package}.{item}" for item in names if item not in vars(module)]
    return [name for name in missing if name not in sys.modules and importlib.util.find_spec(name)]


def import_name(tx: Tracer, name: str, level: int, names: tuple[str, ...] | None) -> Value:
    modules, scope = tx.pin(sys.modules), attributes.field(tx, tx.frame.function, "__globals__")
    assert isinstance(modules, DictValue) and isinstance(scope, DictValue)
    try:
        if level:
            package = constants.unwrap(tx, storage.get_entry(tx, scope, "__package__"))
            name = importlib.util.resolve_name("." * level + name, package)
        is_wanted = name in sys.modules or _is_unreported(tx, tx.frame.listing.code.co_filename)
        if is_wanted and not _is_imported(name):
            if _follows_effects(tx) or name in sys.modules:
                raise tx.run_once(functools.partial(_is_imported, name), f"`{name}` has been imported")
            interrupts.call_foreign(__import__, name, fromlist=names or ())
    except (ImportError, TypeError):
        raise breaks.SIDE_EFFECT(f"import {name}") from None
    for submodule in _unimported_submodules(name, names or ()):
        import_name(tx, submodule, 0, None)
    module = storage.get_entry(tx, modules, name, read=True)
    if module is ABSENT or module.type is type(None):
        raise breaks.SIDE_EFFECT(f"import {name}")
    # This instruction is the one that imports submodules, so the break cannot wait for the one that reads them.
    for item in names if names and _is_package(name) else ():
        if item != "*" and attributes.find_attribute(tx, module, item) is ABSENT:
            raise breaks.SIDE_EFFECT(f"import {item}")
    return module if names else storage.get_entry(tx, modules, name.partition(".")[0], read=True)


@handles(vars(_LruCache)["__get__"])
def _bind_cached(tx: Tracer, function: Value, instance: Value, owner: Value = NONE, /) -> Value:
    return function if instance is NONE else tx.new_method(function, instance)


def _call_with_keywords(function: Callable[..., Any], names: tuple[str, ...], *args: Any) -> Any:
    split = len(args) - len(names)
    return function(*args[:split], **dict(zip(names, args[split:], strict=True)))


def _membership_test(function: Any, names: tuple[str, ...]) -> Callable[..., bool]:
    """Whether arguments are in the cache, which only the collector is told of. The key is lru_cache_make_key's."""
    held = gc.get_referents(function)
    at = max(place for place, part in enumerate(held) if type(part) is object)
    table, mark, is_typed = held[at - 2], held[at], function.cache_parameters()["typed"]

    def is_cached(*args: Any) -> bool:
        split = len(args) - len(names)
        named = [part for pair in zip(names, args[split:], strict=True) for part in pair]
        key = (*args[:split], *[mark] * bool(names), *named, *map(type, args if is_typed else ()))
        return (key[0] if len(key) == 1 and type(key[0]) in (int, str) else key) in table

    return is_cached


@handles(vars(_LruCache)["__call__"])
def _call_cached(tx: Tracer, function: Object, /, *args: Value, **kwargs: Value) -> Value | None:
    """The guards make the call, which from then on is a lookup in the function's cache."""
    code = getattr(getattr(function.real, "__wrapped__", None), "__code__", None)
    given = constants.leaves_of(tx, tx.new_tuple([*args, *kwargs.values()]))
    if sizes := [x.hint for x in given if isinstance(x, ScalarValue) and x.source is None and not x.settled]:
        if getattr(function.real, "__module__", None) == _CACHES_ONLY_FOR_SPEED:
            return calls.call(tx, attributes.get_attribute(tx, function, "__wrapped__"), args, kwargs)
        tx.require_steady(tx.frame.location, sizes, f"an argument of `{constants.name_of(function.real)}`")
    known = constants.as_query_arguments(tx, function, Constant(tuple(kwargs)), *args, *kwargs.values())
    is_annotation = code is not None and code.co_filename == typing.__file__
    if known is None and is_annotation:
        # An annotation that names a class made while tracing cannot be in the cache.
        return calls.call(tx, attributes.get_attribute(tx, function, "__wrapped__"), args, kwargs)
    if known is None or code is None or not _is_unreported(tx, code.co_filename):
        raise breaks.SIDE_EFFECT(f"{constants.name_of(function.real)}, through its cache,")
    if _follows_effects(tx) and origin_of(code.co_filename) is not CodeOwner.RUNTIME:
        is_cached, name = _membership_test(function.real, tuple(kwargs)), constants.name_of(function.real)
        tx.guard(Is(function.source, function.real))  # type: ignore[arg-type]
        if not constants.unwrap(tx, constants.attempt(tx, tx.query, is_cached, *known[2:], template=f"{name} has run")):
            reals = [arg.value if isinstance(arg, Constant) else arg.real for arg in known[2:]]
            raise tx.run_once(functools.partial(is_cached, *reals), f"{name} has run")
    template = "{0}(" + ", ".join(f"{{{place}}}" for place in range(2, len(known))) + ")"
    result: Value = constants.attempt(tx, tx.query, _call_with_keywords, *known, template=template)
    return result
