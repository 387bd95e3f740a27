"""The private parts of `torch.func` and of forward-mode differentiation, as functions that a graph can call.

A transform enters a level, wraps its arguments for that level, calls the user's function, unwraps the results and
leaves. While a level is open, torch turns each operator on wrappers into operators on the tensors inside them.
"""

from __future__ import annotations

import functools
import importlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch._functorch import autograd_function, eager_transforms, predispatch
from torch.autograd import forward_ad
from torch.fx.node import has_side_effect

from framejit.torch_internals.autograd_state import outside_transforms

_C: Any = torch._C
_FUNCTORCH: Any = _C._functorch
_EAGER: Any = eager_transforms

# "batched gradients" is the older batching behind `is_grads_batched`, and "dual" a level of `forward_ad`.
Kind = Literal["vmap", "grad", "jvp", "batched gradients", "dual"]


def _named(name: str, *homes: Any) -> tuple[Any, ...]:
    """A primitive, with the wrappers in Python that later versions of torch call in its place."""
    return tuple(getattr(home, name) for home in (*homes, predispatch) if hasattr(home, name))


# What torch's own Python calls. The tracer has a handler for each.
ENTERING: dict[Kind, tuple[Any, ...]] = {
    "vmap": _named("_vmap_increment_nesting", _FUNCTORCH),
    "grad": _named("_grad_increment_nesting", _FUNCTORCH),
    "jvp": _named("_jvp_increment_nesting", _FUNCTORCH),
    "batched gradients": (_C._vmapmode_increment_nesting,),
    "dual": _named("_enter_dual_level", _C),
}
LEAVING: dict[Kind, tuple[Any, ...]] = {
    "vmap": _named("_vmap_decrement_nesting", _FUNCTORCH),
    "grad": _named("_grad_decrement_nesting", _FUNCTORCH),
    "jvp": _named("_jvp_decrement_nesting", _FUNCTORCH),
    "batched gradients": (_C._vmapmode_decrement_nesting,),
    "dual": _named("_exit_dual_level", _C),
}
ADD_BATCH, REMOVE_BATCH = _named("_add_batch_dim", _FUNCTORCH), _named("_remove_batch_dim", _FUNCTORCH)
WRAP, UNWRAP = _named("_wrap_for_grad", _FUNCTORCH), _named("_unwrap_for_grad", _FUNCTORCH)
# Wrappers in Python, each with the operator that it calls.
OPERATORS = {wrapper: getattr(torch, name) for name in ("_make_dual", "_unpack_dual") for wrapper in _named(name)}
LEVEL_COUNTERS = (vars(forward_ad), vars(eager_transforms))  # the globals in which they count open levels
MAKE_DUAL = torch._make_dual
VMAP_INFO = autograd_function.VmapInfo
TENSOR_QUESTIONS = (_FUNCTORCH.is_batchedtensor, _FUNCTORCH.is_functorch_wrapped_tensor, *_named("_is_fake_tensor", _C))
ARE_ACTIVE = _C._are_functorch_transforms_active
MAKE_DIFFERENTIABLE, GRADIENTS_OR_ZEROS = _EAGER._create_differentiable, _EAGER._autograd_grad
REFUSING_SAVED_TENSOR_HOOKS = (_EAGER.grad_and_value_impl, _EAGER._vjp_with_argnums)
LOADING_RULES = (predispatch.lazy_load_decompositions, *_named("_maybe_load_decompositions", forward_ad))
is_forward_mode_enabled, set_forward_mode_enabled = _C._is_fwd_grad_enabled, _C._set_fwd_grad_enabled
is_old_batch: Callable[[torch.Tensor], bool] = _FUNCTORCH.is_legacy_batchedtensor

_in_forward_mode: set[int] = set()  # threads in which a trace or a graph has a dual level open, as `jvp` does too


def load_rules(kind: Kind) -> None:
    """Register the rules that torch writes in Python, as it does on first use."""
    if kind == "vmap":
        predispatch.lazy_load_decompositions()
    elif kind == "dual" and __debug__:
        importlib.import_module("torch._decomp.decompositions_for_jvp")


class Levels:
    """Levels that are open, outermost first."""

    def __init__(self) -> None:
        self.kinds: list[Kind] = []

    def enter(self, kind: Kind, *options: Any) -> int:
        load_rules(kind)
        level: int = ENTERING[kind][0](*options)
        self.kinds.append(kind)
        if kind == "dual":
            _in_forward_mode.add(threading.get_ident())
        return level

    def leave(self) -> None:
        kind = self.kinds.pop()
        if kind == "dual":
            _in_forward_mode.discard(threading.get_ident())
        LEAVING[kind][0](**{"level": 0} if kind == "dual" else {})  # dual levels do not nest


class DormantLevels(Levels):
    """They act only inside `with`, which `enter` and `leave` also need. So a tracer's own code sees none of them."""

    def __init__(self) -> None:
        super().__init__()
        self._layers: list[Any] = []

    def __enter__(self) -> None:
        while self._layers:
            _FUNCTORCH.push_dynamic_layer_stack(self._layers.pop())
        for _ in range(self.kinds.count("batched gradients")):
            _C._vmapmode_increment_nesting()

    def __exit__(self, *exception: object) -> None:
        for kind in self.kinds:
            if kind == "batched gradients":
                _C._vmapmode_decrement_nesting()
            elif kind != "dual":
                self._layers.append(_FUNCTORCH.pop_dynamic_layer_stack())

    @property
    def depth(self) -> int:
        """The number of the innermost level of `torch.func`."""
        return len(self._layers)

    def lower_to_batch(self, tensors: Sequence[torch.Tensor]) -> Lowered | None:
        """What a custom Function's `vmap` method sees, at the innermost level that batches any of its tensors."""
        lowered, grad_enabled = DormantLevels(), None
        lowered.kinds, lowered._layers = list(self.kinds), list(self._layers)
        with self:
            interpreters = _FUNCTORCH.get_interpreter_stack() or []
        for interpreter in reversed(interpreters):
            kind, level = interpreter.key().name.lower(), interpreter.level()
            del lowered._layers[0], lowered.kinds[len(lowered.kinds) - 1 - lowered.kinds[::-1].index(kind)]
            if kind != "vmap":
                tensors = [_FUNCTORCH._unwrap_for_grad(tensor, level) for tensor in tensors]
                grad_enabled = kind == "jvp" or _FUNCTORCH.CGradInterpreterPtr(interpreter).prevGradMode()
                continue
            tensors, dims = zip(*(_FUNCTORCH._unwrap_batched(tensor, level) for tensor in tensors), strict=True)
            if any(dim is not None for dim in dims):
                randomness = _FUNCTORCH.CVmapInterpreterPtr(interpreter).randomness().name.lower()
                return Lowered(lowered, tensors, dims, randomness, grad_enabled)
        return None


class Lowered(NamedTuple):
    levels: DormantLevels  # the outer ones, which stay open
    tensors: Sequence[torch.Tensor]
    dims: Sequence[int | None]
    randomness: str
    grad_enabled: bool | None  # None if the grad mode stays as it is


class _RunningLevels(Levels, threading.local):
    """The levels that graphs have entered in this thread."""


_running = _RunningLevels()


def unwinding_after(graph: Callable[..., Any]) -> Callable[..., Any]:
    """`graph`, made to leave the levels that it had entered if it fails."""

    @functools.wraps(graph, assigned=("__name__", "__qualname__"), updated=())
    def unwinding(*inputs: Any) -> Any:
        count = len(_running.kinds)
        try:
            return graph(*inputs)
        finally:
            while len(_running.kinds) > count:
                _running.leave()

    return unwinding


# The tangent of a Python number. torch turns a tensor that stands for a number back into one before an operator
# reaches Python, and this object is what it then gives.
ZERO_TANGENT = float("0")


def mark_zero_tangent(tensor: torch.Tensor) -> None:
    tensor._wrapped_number = ZERO_TANGENT  # type: ignore[attr-defined]


def batch_sizes() -> list[int | torch.SymInt]:
    levels = [level for level in _FUNCTORCH.get_interpreter_stack() or () if level.key().name == "Vmap"]
    return [_FUNCTORCH.CVmapInterpreterPtr(level).batchSize() for level in levels]


def is_forward_mode_open() -> bool:
    return threading.get_ident() in _in_forward_mode


def is_wrapper(tensor: torch.Tensor) -> bool:
    return _FUNCTORCH.is_functorch_wrapped_tensor(tensor) or is_old_batch(tensor)


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    while _FUNCTORCH.is_functorch_wrapped_tensor(tensor):
        tensor = _FUNCTORCH.get_unwrapped(tensor)
    return tensor


def sample_by_sample(function: Callable[[Sequence[Any]], Any], tensors: Sequence[Any]) -> Any:
    """The tensors that `function` would give for batched ones, if it took them. Any of them may be None, as may all."""
    levels = [_batch_level(tensor) for tensor in tensors]
    if not (level := max(levels)):
        with outside_transforms():
            return function(tensors)
    first = tensors[levels.index(level)]
    home = torch if is_old_batch(first) else _FUNCTORCH
    size = len(home._remove_batch_dim(first, level, 0, 0))
    stacks = [x if x is None else home._remove_batch_dim(x, level, size, 0) for x in tensors]
    rows = [sample_by_sample(function, [x if x is None else x[at] for x in stacks]) for at in range(size)]
    if not rows or None in rows:
        return None
    return [x[0] if x[0] is None else home._add_batch_dim(torch.stack(x), 0, level) for x in zip(*rows, strict=True)]


def _batch_level(tensor: torch.Tensor | None) -> int:
    if tensor is not None and is_old_batch(tensor):  # it does not tell, but a level that it lacks comes out empty
        return next((level for level in range(1, 64) if len(torch._remove_batch_dim(tensor, level, 0, 0))), 0)
    return _FUNCTORCH.maybe_get_level(tensor) if tensor is not None and _FUNCTORCH.is_batchedtensor(tensor) else 0


# Nodes of a captured graph. Each acts on the innermost level.


@has_side_effect
def enter(kind: Kind, *options: Any) -> None:
    """The options of "vmap" are the batch size and the randomness."""
    _running.enter(kind, *options)


@has_side_effect
def leave() -> None:
    _running.leave()


def add_batch(tensor: torch.Tensor, dim: int) -> Any:
    return _FUNCTORCH._add_batch_dim(tensor, dim + tensor.dim() if dim < 0 else dim, _FUNCTORCH.current_level())


def remove_batch(tensor: torch.Tensor, size: int, dim: int) -> Any:
    return _FUNCTORCH._remove_batch_dim(tensor, _FUNCTORCH.current_level(), size, dim)


def wrap(tensor: torch.Tensor) -> Any:
    return _FUNCTORCH._wrap_for_grad(tensor, _FUNCTORCH.current_level())


def unwrap(tensor: torch.Tensor) -> Any:
    return _FUNCTORCH._unwrap_for_grad(tensor, _FUNCTORCH.current_level())


@has_side_effect
def make_differentiable(tensor: torch.Tensor) -> Any:
    """`requires_grad_()`, which a level refuses to its users."""
    return MAKE_DIFFERENTIABLE(tensor)
