"""What `jit` returns for an `nn.Module`."""

from __future__ import annotations

import copy
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, Self

import torch

from framejit import jitted, methods, sessions
from framejit.frames.options import Request
from framejit.sessions import Session
from framejit.support import marks, weak

_SLOTS = ("_framejit_original", "_framejit_session", "_framejit_call", "_framejit_forward", "_framejit_reach")


class OptimizedModule(torch.nn.Module):
    """A module whose calls are compiled. It is the original in all else: both have one `__dict__`.

    Its type is a subclass of the original's, so methods that call `self(...)` or `self.forward(...)` reach compiled
    code. That code, and the hooks, get the original as their module. Its methods also compile the modules they call.
    """

    _framejit_original: torch.nn.Module
    _framejit_session: Session | None  # None if it comes from `disable`
    _framejit_call: Callable[..., Any]
    _framejit_forward: Any
    _framejit_reach: Callable[..., Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(self)(...)` and class methods make plain modules."""
        if cls is OptimizedModule:
            raise TypeError("an OptimizedModule is made by framejit.jit(module)")
        return cls.__bases__[-1](*args, **kwargs)

    def __init_subclass__(cls) -> None:
        """The original's base classes must not register the wrapper's type as a new kind of model."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._framejit_call(*args, **kwargs)

    @property
    def forward(self) -> Any:
        forward = self._framejit_original.forward
        if self._framejit_forward.__wrapped__ != forward:
            object.__setattr__(self, "_framejit_forward", _wrap(forward, self._framejit_session))
        return self._framejit_forward

    @forward.setter
    def forward(self, forward: Any) -> None:
        # Libraries patch `forward` and later put back what they had read; that must leave the original unjitted.
        is_ours = isinstance(forward, jitted.JittedCallable) and forward._framejit_runner is self._framejit_session
        self._framejit_original.forward = forward.__wrapped__ if is_ours else forward

    @forward.deleter
    def forward(self) -> None:
        del self._framejit_original.forward

    @property
    def __class__(self) -> type:
        return type(self._framejit_original)

    @__class__.setter
    def __class__(self, kind: type) -> None:
        # Parametrisations and FSDP change a module's class.
        self._framejit_original.__class__ = kind
        vars(object)["__class__"].__set__(self, _wrapper_type(kind))

    def __eq__(self, other: object) -> Any:
        """A table that is keyed by `named_modules()` must also know the original, which hooks get."""
        return self._framejit_original == (other._framejit_original if isinstance(other, OptimizedModule) else other)

    def __hash__(self) -> int:
        return hash(self._framejit_original)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._framejit_original, name)
        if type(found) is types.MethodType and isinstance(found.__self__, torch.nn.Module):
            return methods.borrowed(self._framejit_reach, found)  # PEFT's wrappers pass on those of their model
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("forward", "__class__"):
            object.__setattr__(self, name, value)
        else:
            setattr(self._framejit_original, name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return wrap_module, (self._framejit_original, _request_of(self))

    def __copy__(self) -> OptimizedModule:
        return wrap_module(copy.copy(self._framejit_original), _request_of(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> OptimizedModule:
        return wrap_module(copy.deepcopy(self._framejit_original, memo), _request_of(self))

    def _register_load_state_dict_pre_hook(self, *args: Any, **kwargs: Any) -> Any:
        """These hooks hold their module weakly, and may outlive the wrapper."""
        return self._framejit_original._register_load_state_dict_pre_hook(*args, **kwargs)

    def apply(self, fn: Callable[[torch.nn.Module], None]) -> Self:
        """Initialisers pick modules by their exact type."""
        self._framejit_original.apply(fn)
        return self

    def _replicate_for_data_parallel(self) -> Any:
        return self._framejit_original._replicate_for_data_parallel()


# A wrapper's type keeps its base alive, and with it the id.
_wrapper_types: weakref.WeakValueDictionary[int, type] = weak.table(weakref.WeakValueDictionary())


def _wrapper_type(base: type) -> type:
    if (known := _wrapper_types.get(id(base))) is not None:
        return known
    namespace = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace |= {name: _forwarded(name) for name in _slots_of(base)} | {"__slots__": _SLOTS}
    namespace |= methods.stand_ins(base, OptimizedModule)
    if issubclass(base, torch.fx.GraphModule):  # it puts code in the type of its `self`
        namespace["recompile"] = _forwarded("recompile")
    made: type = _wrapper_metaclass(type(base))(base.__name__, (OptimizedModule, base), namespace)
    return _wrapper_types.setdefault(id(base), made)


@functools.cache
def _wrapper_metaclass(metaclass: Any) -> Any:
    """What is written to a wrapper's type, as by a class method, goes to the original's."""

    def shown(kind: type) -> Any:
        """The original's type, once the wrapper's is complete."""
        return kind.__bases__[-1] if _wrapper_types.get(id(kind.__bases__[-1])) is kind else kind

    def create(meta: type, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **keywords: Any) -> Any:
        """A class that is derived from a wrapper's type is derived from the original's."""
        if OptimizedModule in bases:
            return metaclass.__new__(meta, name, bases, namespace)
        originals = tuple(base.__bases__[-1] if issubclass(base, OptimizedModule) else base for base in bases)
        return metaclass(name, originals, namespace, **keywords)

    members = {
        "__new__": create,
        "__instancecheck__": lambda kind, instance: isinstance(instance, kind.__bases__[-1]),
        "__subclasscheck__": lambda kind, subclass: issubclass(subclass, kind.__bases__[-1]),
        "__setattr__": lambda kind, name, value: metaclass.__setattr__(shown(kind), name, value),
        "__delattr__": lambda kind, name: metaclass.__delattr__(shown(kind), name),
        "__dict__": property(lambda kind: vars(type)["__dict__"].__get__(shown(kind))),  # for `mock.patch` to restore
        "forward": property(lambda kind: kind.__bases__[-1].forward),
    }
    return type(metaclass.__name__, (metaclass,), members)


def _slots_of(kind: type) -> list[str]:
    attributes = {name: value for parent in reversed(kind.__mro__) for name, value in vars(parent).items()}
    return [name for name, value in attributes.items() if isinstance(value, types.MemberDescriptorType)]


def _forwarded(name: str) -> property:
    """A slot is not in the shared `__dict__`, so the wrapper uses the original's."""
    return property(
        lambda self: getattr(self._framejit_original, name),
        lambda self, value: setattr(self._framejit_original, name, value),
        lambda self: delattr(self._framejit_original, name),
    )


def _request_of(module: OptimizedModule) -> Request | None:
    return None if module._framejit_session is None else module._framejit_session.request


def _wrap(target: Callable[..., Any], session: Session | None) -> Callable[..., Any]:
    return marks.disabled(target) if session is None else jitted.JittedCallable(target, session)


def wrap_module(original: torch.nn.Module, request: Request | None) -> OptimizedModule:
    """Its calls are compiled as requested, or never traced if `request` is None."""
    if isinstance(original, dict | list | set | tuple):
        problem = f"{type(original).__name__} keeps its items in a built-in container, which a wrapper cannot share"
        raise TypeError(f"{problem}; wrap its forward instead, as in module.forward = framejit.jit(module.forward)")
    session = None if request is None else sessions.find(original, request)
    wrapper: OptimizedModule = object.__new__(_wrapper_type(type(original)))
    values = (original, session, _wrap(original, session), _wrap(original.forward, session), methods.reach(session))
    for name, value in zip(("__dict__", *_SLOTS), (vars(original), *values), strict=True):
        object.__setattr__(wrapper, name, value)
    return wrapper
