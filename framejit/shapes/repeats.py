"""Remembers whole calls, so that a repeated layer's products and arithmetic skip torch's dispatcher.

Only calls that make one new tensor are kept. Views, writes and autograd's nodes are made by the real call.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from framejit.shapes.contract import Inferred
from framejit.shapes.examples import Example, Metadata, Owner, make_example, storage_key
from framejit.support.nested import tensors_in
from framejit.torch_internals import autograd_state, switches, transforms

_NATIVE = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_PLAIN = frozenset({int, str, types.NoneType, types.EllipsisType, torch.dtype, torch.device, torch.memory_format})


class _NoKey(Exception):
    pass


def key_of(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable | None:
    """All that the call's result depends on, if it can be told."""
    if type(function) not in _NATIVE or autograd_state.is_transformed():
        return None
    if transforms.is_forward_mode_open():  # only the real call gives its result a tangent
        return None
    try:
        return function, _freeze(args), _freeze([*kwargs.items()]), switches.all_codes()
    except _NoKey:
        return None


def is_plain(inferred: Inferred) -> bool:
    """Whether the call gives one tensor, and all that it does to examples can be read off that."""
    has_effect = inferred.written or inferred.reshaped or inferred.data_dependent
    return type(inferred.value) is Example and not (inferred.value.requires_grad or has_effect)


class Repeats:
    def __init__(self) -> None:
        self._results: dict[Hashable, tuple[Metadata, Inferred]] = {}
        self._not_kept: set[Callable[..., Any]] = set()  # functions that have given something else

    def key(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable | None:
        return None if type(function) not in _NATIVE or function in self._not_kept else key_of(function, args, kwargs)

    def recall(self, key: Hashable, owner: Owner) -> Inferred | None:
        if (known := self._results.get(key)) is None:
            return None
        return known[1]._replace(value=make_example(owner, known[0]))

    def keep(self, key: Any, arguments: Any, inferred: Inferred) -> None:
        result: Any = inferred.value
        is_new = is_plain(inferred) and result._offset == 0 and autograd_state.view_base(result) is result
        if is_new and all(storage_key(tensor) is not storage_key(result) for tensor in tensors_in(arguments)):
            self._results[key] = result._metadata, inferred._replace(value=None)
        else:
            self._not_kept.add(key[0])


def _freeze(value: Any) -> Hashable:
    kind = type(value)
    if kind is Example and not (value.requires_grad and torch.is_grad_enabled()):
        return value._metadata, value._offset, value.requires_grad, value.is_inference()
    if kind in _PLAIN:
        return value  # type: ignore[no-any-return]
    if kind is float or kind is bool:
        return kind.__name__, repr(value)
    if kind is tuple or kind is list:
        return kind, *map(_freeze, value)
    if kind is slice:
        return kind, *map(_freeze, (value.start, value.stop, value.step))
    if kind is torch.SymInt:
        return value.node  # type: ignore[no-any-return]
    raise _NoKey
