"""Runs two versions of a graph on copies of its inputs, and says how they differ. It leaves no trace of either run."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from framejit.torch_internals import accelerators, dispatch, switches

Runnable = Callable[..., Sequence[Any]]

# Relative to an element's size plus the tensor's typical size, by bytes per real number.
_TOLERANCE = {8: 1e-8, 4: 1e-4, 2: 2e-2, 1: 0.25}
_NOISE_FACTOR = 10
_NOT_ARITHMETIC = frozenset({torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view})


class EagerRaised(Exception):
    """Eager rejects these inputs, so there is nothing to compare with."""


def copies(inputs: Sequence[Any]) -> list[Any]:
    """Leaves with the same layout, and the same sharing of memory, as the tensors in `inputs`."""
    storages: dict[tuple[torch.device, int], torch.UntypedStorage] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        key = (tensor.device, storage.data_ptr())
        if key not in storages:
            storages[key] = storage.clone()
        with torch.inference_mode(tensor.is_inference()):
            twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            twin.set_(storages[key], tensor.storage_offset(), tensor.shape, tensor.stride())
            return twin.requires_grad_(tensor.requires_grad)

    return list(pytree.tree_map_only(torch.Tensor, copy, list(inputs)))


@contextlib.contextmanager
def leaving_no_trace(inputs: Sequence[Any]) -> Iterator[None]:
    """Restore the random state, and the modes that a graph may leave changed when it is cut short."""
    devices = {leaf.device for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, torch.Tensor)}
    with (
        torch.random.fork_rng([d for d in devices if d.type == accelerators.GPU]),
        torch.set_grad_enabled(torch.is_grad_enabled()),
        switches.keeping_autocast(),
        dispatch.without_saved_tensor_hooks(),
    ):
        yield


def _observe(run: Runnable, inputs: Sequence[Any], *, nudged: bool = False) -> dict[str, Any]:
    """All that a caller could see of one run, by name."""
    arguments = copies(inputs)
    tensors = {n: leaf for n, leaf in enumerate(pytree.tree_leaves(arguments)) if isinstance(leaf, torch.Tensor)}
    if nudged:
        for tensor in tensors.values():
            _nudge(tensor)
    sources = {n: tensor for n, tensor in tensors.items() if tensor.requires_grad}
    with leaving_no_trace(inputs):
        outputs = pytree.tree_leaves(run(*stand_ins(inputs, arguments)))
        gradients = _gradients(outputs, list(sources.values()))
    return (
        {"the number of outputs": len(outputs)}
        | {f"output {n}": output for n, output in enumerate(outputs)}
        | {f"input {n} afterwards": tensor for n, tensor in tensors.items()}
        | {f"the gradient of input {n}": gradient for n, gradient in zip(sources, gradients, strict=False)}
    )


def stand_ins(inputs: Sequence[Any], leaves: Sequence[Any]) -> list[Any]:
    """The `leaves` from `copies`, each made a non-leaf if its original is one: only those may be written to."""
    computed: Callable[[torch.Tensor], torch.Tensor] = _Computed.apply
    return [
        computed(leaf) if isinstance(original, torch.Tensor) and not original.is_leaf else leaf
        for original, leaf in zip(inputs, leaves, strict=True)
    ]


class _Computed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.data

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def _pattern(like: torch.Tensor) -> torch.Tensor:
    """Uneven values between -1 and 1, drawn from no generator."""
    return torch.arange(like.numel(), device=like.device).add(1).mul(1.7).sin().to(like.dtype).view(like.shape)


def _nudge(tensor: torch.Tensor) -> None:
    """Change the last bits, as another order of rounding might have."""
    if tensor.is_floating_point() and tensor.itemsize > 1 and 0 not in tensor.stride():
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.mul_(1 + 2 * torch.finfo(tensor.dtype).eps * _pattern(tensor))


def _gradients(outputs: list[Any], sources: list[torch.Tensor]) -> Sequence[torch.Tensor | None]:
    roots = [output for output in outputs if isinstance(output, torch.Tensor) and output.requires_grad]
    if not roots or not sources:
        return ()
    try:
        return torch.autograd.grad(roots, sources, [_pattern(root) for root in roots], allow_unused=True)
    except RuntimeError:  # some operator has no derivative
        return ()


def tolerance_of(nodes: Iterable[torch.fx.Node]) -> float:
    """That of the coarsest dtype among the nodes' values: a float32 result can inherit bfloat16's rounding."""
    values = pytree.tree_leaves([node.meta.get("example_value") for node in nodes])
    dtypes = {value.dtype for value in values if isinstance(value, torch.Tensor)}
    sizes = [dtype.to_real().itemsize for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
    return _TOLERANCE[min(sizes, default=8)]


@dispatch.without_saved_tensor_hooks()  # comparing two results would save them, as if for a backward
def difference(eager: Runnable, compiled: Runnable, inputs: Sequence[Any], tolerance: float) -> str | None:
    """The first way in which `compiled` departs from `eager` by more than rounding explains, or None."""
    try:
        expected = _observe(_filling_empty(eager), inputs)
    except Exception as error:
        raise EagerRaised from error
    try:
        actual = _observe(compiled, inputs)
    except Exception as error:
        return f"it raises {type(error).__name__}: {error}"
    nudged: dict[str, Any] | None = None
    refilled: dict[str, Any] = {}
    precise: dict[str, Any] = {}
    for name, wanted in expected.items():
        if _mismatch(name, wanted, actual.get(name), tolerance) is None:
            continue
        if nudged is None:
            nudged = {}
            with contextlib.suppress(Exception):
                nudged = _observe(_filling_empty(eager), inputs, nudged=True)
                refilled = _observe(_filling_empty(eager, 1), inputs)
                with dispatch.active(_InDoublePrecision()):
                    precise = _observe(_filling_empty(eager), inputs)
        defined = _where_defined(actual.get(name), wanted, refilled.get(name))
        if found := _mismatch(name, wanted, defined, tolerance, nudged.get(name), precise.get(name)):
            return found
    return None


def _filling_empty(run: Runnable, fill: int = 0) -> Runnable:
    class Filling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = function(*args, **kwargs or {})
            if getattr(function, "__name__", "").startswith(("empty", "new_empty")):
                result.data.fill_(fill)
            return result

    def filling(*inputs: Any) -> Sequence[Any]:
        with Filling():
            return run(*inputs)

    return filling


class _InDoublePrecision:
    """A dispatch mode that gives each operator's result with a single rounding."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)

        kwargs, precise = kwargs or {}, None
        if op.namespace == "aten" and _NOT_ARITHMETIC.isdisjoint(op.tags) and not op.is_view:
            wide_args, wide_kwargs = pytree.tree_map_only(torch.Tensor, widened, (args, kwargs))
            with contextlib.suppress(RuntimeError):  # it has no version for float64
                precise = op(*wide_args, **wide_kwargs)
        result = op(*args, **kwargs)
        for rounded, exact in zip(pytree.tree_leaves(result), pytree.tree_leaves(precise), strict=False):
            if isinstance(exact, torch.Tensor) and exact.dtype == torch.float64 and exact.shape == rounded.shape:
                rounded.data.copy_(exact)
        return result


def _where_defined(actual: Any, expected: Any, refilled: Any) -> Any:
    """`actual`, with eager's values wherever those depend on what `torch.empty` happened to hold."""
    tensors = actual, expected, refilled
    if not all(isinstance(t, torch.Tensor) and (t.shape, t.dtype) == (expected.shape, expected.dtype) for t in tensors):
        return actual
    undefined = (expected != refilled) & ~(expected.isnan() & refilled.isnan())
    if not undefined.any():
        return actual
    merged = torch.empty_like(actual).copy_(torch.where(undefined, expected, actual).detach())
    return merged.requires_grad_(actual.requires_grad)


def _mismatch(
    name: str, expected: Any, actual: Any, tolerance: float, nudged: Any = None, precise: Any = None
) -> str | None:
    if not (isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor)):
        is_close = type(expected) is type(actual) is float and math.isclose(expected, actual, rel_tol=tolerance)
        is_same = is_close or repr(expected) == repr(actual)
        return None if is_same else f"{name} is {_brief(actual)}, but eager's is {_brief(expected)}"
    facts = ["dtype", "device", "shape"] + ["requires_grad", "strides"] * name.startswith("output")
    for fact in facts:
        wanted, found = (_strides(each) if fact == "strides" else getattr(each, fact) for each in (expected, actual))
        if wanted != found:
            return f"{name} has {fact} {found}, but eager's has {wanted}"
    wrong = _wrong_elements(expected.detach(), actual.detach(), nudged, tolerance)
    if isinstance(precise, torch.Tensor) and precise.shape == expected.shape and expected.is_floating_point():
        wrong = wrong & ~_is_nearer(actual.detach(), expected.detach(), precise.detach())
    if not wrong.any():
        return None
    index = tuple(wrong.nonzero()[0].tolist())
    return (
        f"{name} differs in {int(wrong.sum())} of {wrong.numel()} elements; at {list(index)} it is "
        f"{actual[index].item():.7g}, but eager's is {expected[index].item():.7g}"
    )


def _is_nearer(actual: torch.Tensor, expected: torch.Tensor, precise: torch.Tensor) -> torch.Tensor:
    """Where `actual` is no further from the precise result than eager gets anywhere, as in a very long sum."""
    eagers_error = (expected.double() - precise).abs().nan_to_num(0, 0).max()
    return (actual.double() - precise).abs() <= eagers_error


def _brief(value: Any) -> str:
    return "a tensor" if isinstance(value, torch.Tensor) else repr(value)


def _strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """The strides that affect which memory the tensor addresses."""
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    return tuple(stride for size, stride in dims if size > 1 and tensor.numel())


def _wrong_elements(expected: torch.Tensor, actual: torch.Tensor, nudged: Any, tolerance: float) -> torch.Tensor:
    """`nudged` is eager's result from inputs with other last bits: it shows how much the graph magnifies rounding."""
    if expected.is_meta or torch.equal(expected, actual):
        return torch.zeros((), dtype=torch.bool)
    has_nudged = isinstance(nudged, torch.Tensor) and nudged.shape == expected.shape
    if not (expected.is_floating_point() or expected.is_complex()):
        return (expected != actual) & (expected == nudged if has_nudged else True)
    wide = torch.complex128 if expected.is_complex() else torch.float64
    expected, actual = expected.to(wide), actual.to(wide)
    sizes = expected.abs()
    margin = tolerance * float(sizes[sizes.isfinite() & (sizes > 0)].median().nan_to_num())
    if has_nudged:
        margin += _NOISE_FACTOR * float((nudged.detach().to(wide) - expected).abs().nan_to_num(0, 0).max())
    return ~torch.isclose(actual, expected, rtol=tolerance, atol=margin, equal_nan=True)
