"""The shape context: makes the examples of one trace, runs calls on them, and collects the guards."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch._ops import OpOverload

from framejit.operators import Cost, argument, is_fallible, is_random, traits, written_arguments
from framejit.shapes.calls import call_on_examples
from framejit.shapes.contract import CannotInfer, Inferred, Symbolic, SymbolSource
from framejit.shapes.examples import (
    Example,
    Metadata,
    is_for_others,
    make_example,
    passed_on,
    reshape_example,
    storage_key,
)
from framejit.shapes.helpers import NAMESPACE
from framejit.shapes.inference import infer
from framejit.shapes.repeats import Repeats
from framejit.shapes.scope import SymbolScope
from framejit.shapes.torch_messages import refusing
from framejit.support.nested import leaves, tensors_in
from framejit.torch_internals import autograd_state, release
from framejit.torch_internals.dispatch import active, decompose, needs_static_sizes, only_kernels
from framejit.torch_internals.functions import COLLECTIVES
from framejit.torch_internals.transforms import unwrapped

if TYPE_CHECKING:
    from framejit.shapes.numbers import Number

_MOST_SELECTS = 1024  # in one call. Where `vmap` falls back to a loop, each sample of each argument takes one.


class ShapeContext(SymbolScope):
    """Infers what calls give on examples. Each trace has its own."""

    namespace: dict[str, Any] = NAMESPACE  # the functions that `spell` and `guards` may call

    @functools.cached_property
    def _repeats(self) -> Repeats:
        return Repeats()

    def tensor(
        self,
        real: torch.Tensor,
        key: Hashable,
        dynamic_dims: Collection[int] = (),
        dynamic_strides: Collection[int] = (),
    ) -> torch.Tensor:
        """An example of an input. A size or stride that comes out as an int is for the caller to guard."""
        metadata = self.metadata(real)
        if (dynamic_dims or dynamic_strides) and self._has_symbols():
            sizes, strides = self.solver.input_geometry(real, key, dynamic_dims, dynamic_strides)
            metadata = metadata._replace(sizes=sizes, strides=strides)
        if not real.requires_grad and real.is_inference() == torch.is_inference_mode_enabled():
            return make_example(self, metadata)
        with autograd_state.inference_mode(real.is_inference()):  # which also sets grad mode
            example = make_example(self, metadata).requires_grad_(real.requires_grad)
            if real.is_leaf:
                return example
            # What may be written in place depends on being a leaf, a view of one, or neither.
            is_view_of_leaf = autograd_state.view_base(real).is_leaf
            derive = torch.ops.aten.alias.default if is_view_of_leaf else autograd_state.with_history
            return self.run(derive, (example,), {}).value  # type: ignore[no-any-return]

    def empty_strided(
        self, sizes: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        return make_example(self, Metadata(dtype, device, self.extents(sizes), self.extents(strides)))

    def number(self, value: int | float, key: Hashable) -> torch.SymInt | torch.SymFloat:
        """A number that is an input of the graph."""
        self._require_symbols()
        return self.solver.input_number(value, SymbolSource(key, "value"))

    def unknown(self, kind: type) -> Symbolic:
        self._require_symbols()
        return super().unknown(kind)

    def _has_symbols(self) -> bool:
        return not release.is_newer_than_tested() or _symbols_work()

    def _require_symbols(self) -> None:
        if not self._has_symbols():
            raise CannotInfer("symbolic numbers do not work with this release of torch")

    def recall(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Inferred | None:
        """The same as `run`, if a call like this one has been run and can be repeated without torch."""
        key = self._repeats.key(function, args, kwargs)
        return None if key is None else self._repeats.recall(key, self)

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Inferred:
        """What a call does, under the thread's grad, inference and autocast state."""
        key = self._repeats.key(function, args, kwargs)
        if key is not None and (inferred := self._repeats.recall(key, self)) is not None:
            return inferred
        try:
            inferred = _Observer(self).observe(function, args, kwargs)
        except CannotInfer as refusal:
            if not needs_static_sizes(refusal.__cause__):
                raise
        else:
            if key is not None:
                self._repeats.keep(key, (args, kwargs), inferred)
            return inferred
        self.make_static([*args, *kwargs.values()])
        return _Observer(self).observe(function, args, kwargs)

    def run_operator(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """One operator's result, as if called below autograd and autocast."""
        if traits(op).is_composite:
            with autograd_state.bare_kernels():
                return self.run(functools.partial(decompose, op), args, kwargs).value
        return infer(self, op, args, kwargs)

    def free_numbers(self, arguments: Sequence[Any]) -> list[Number]:
        """The symbolic sizes and numbers among the arguments that no guard has fixed yet."""
        if not self.has_solver:
            return []
        shapes = [tensor._metadata.sizes for tensor in tensors_in(arguments) if type(tensor) is Example]
        numbers: list[Any] = [size for shape in shapes for size in shape if type(size) is not int]
        numbers += [self.solver.intern(item.node) for item in arguments if isinstance(item, Symbolic)]
        return [number for number in numbers if number.hint is not None and not number.is_fixed]

    def limit(self, value: torch.SymInt, bound: int) -> None:
        """Guard that its magnitude stays below `bound`."""
        self.solver.limit(self.solver.intern(value.node), bound)

    def spell(self, value: Symbolic) -> str | None:
        """A Python expression over the names in `symbols`, or None if the value depends on data."""
        return self.solver.spell(value.node.expr)

    def guards(self) -> list[str]:
        """Python conditions over the names in `symbols`, to be checked in order. One that raises has failed."""
        release.warn_of_losses()  # here, at the end of a trace, warnings are no longer dropped
        return self.solver.guards() if self.has_solver else []

    def make_static(self, value: Any) -> None:
        """Give up the symbols in a call's arguments."""
        for item in leaves(value):
            if isinstance(item, Symbolic):
                self.decide(item)
            elif isinstance(item, Example):
                self.make_static([*item.shape, *item.stride(), item.storage_offset()])
                reshape_example(item, self.metadata(item), self.extent(item.storage_offset()))


class _Trial(ShapeContext):
    """Tries what symbolic sizes assume of torch."""

    def _has_symbols(self) -> bool:
        return True

    def succeeds(self) -> bool:
        x = self.tensor(torch.empty(6, 4, device="cpu"), "x", [0])
        joined = self.run(torch.ops.aten.cat.default, ([x, x],), {}).value
        length = self.run(torch.ops.aten.view.default, (joined, [-1]), {}).value.shape[0]
        count = self.run(torch.ops.aten.nonzero.default, (x,), {}).value.shape[0]
        if not (self.decide(length > 40) and self.spell(count) is None):
            return False
        guards, (name,) = " and ".join(self.guards()), self.symbols
        return [eval(guards, self.namespace | {name: rows}) for rows in (5, 6, 7)] == [False, True, True]


@functools.cache
def _symbols_work() -> bool:
    try:
        with only_kernels():
            problem = None if _Trial().succeeds() else "its guards are not as expected"
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    if problem is not None:
        release.note_loss(f"sizes cannot be symbolic ({problem}), so each new size is compiled anew")
    return problem is None


class _Observer:
    """A dispatch mode that answers each operator of one call by inference, and notes its effects."""

    supports_higher_order_operators = False

    def __init__(self, shapes: ShapeContext) -> None:
        self._shapes = shapes
        self._written: list[torch.Tensor] = []
        self._made: set[Hashable] = set()  # storages
        self._fallible = self._random = self._irreversible = self._heavy = False
        self._collective: OpOverload | None = None
        self._selects_left = math.inf
        self._bug: Exception | None = None

    def observe(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Inferred:
        tensors = tensors_in((args, kwargs))
        if any(type(tensor) is not Example for tensor in tensors):  # wrappers of a transform
            self._selects_left = _MOST_SELECTS
        examples = [tensor for tensor in map(unwrapped, tensors) if type(tensor) is Example]
        before = [example._metadata for example in examples]
        unknowns, checks = self._shapes.unknown_count(), self._shapes.check_count()
        try:
            with refusing(), active(self):
                value = call_on_examples(function, args, kwargs)
        finally:
            if self._bug is not None:
                raise self._bug
        return Inferred(
            value,
            written=tuple(tensor for tensor in self._written if storage_key(tensor) not in self._made),
            reshaped=tuple(tensor for tensor, old in zip(examples, before, strict=True) if tensor._metadata is not old),
            fallible=self._fallible or self._shapes.check_count() > checks,
            random=self._random,
            data_dependent=self._shapes.unknown_count() > unknowns,
            heavy=self._heavy,
            irreversible=self._irreversible,
            collective=self._collective,
        )

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_for_others(types):
            return passed_on(op, types, args, kwargs)
        kwargs = kwargs or {}
        known = traits(op)
        if known.is_composite:  # under inference mode these arrive whole
            with active(self):
                return decompose(op, *args, **kwargs)
        self._selects_left -= known.name == "select"
        if self._selects_left < 0:
            raise CannotInfer("torch has no rule to batch it, and would loop over a large batch")
        try:
            self._written += written_arguments(op, args, kwargs)
            if self._collective is None and op.namespace.startswith(COLLECTIVES):
                self._collective = op
            self._fallible |= is_fallible(op, args, kwargs)
            self._random |= is_random(op, args, kwargs)
            self._heavy |= known.facts.cost is Cost.HEAVY
            has_own_generator = known.is_seeded and argument(op, args, kwargs, "generator") is not None
            self._irreversible |= known.facts.irreversible or has_own_generator
            result = infer(self._shapes, op, args, kwargs)
            if not (known.is_view or known.written):
                self._made.update(map(storage_key, tensors_in(result)))
            return result
        except CannotInfer:
            raise
        except Exception as bug:  # on its way out through torch, it would be taken for eager's own error
            self._bug = bug
            raise
