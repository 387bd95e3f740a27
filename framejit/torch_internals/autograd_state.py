"""The private parts of torch's autograd that this package uses, and nothing else."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.autograd.graph import GradientEdge

from framejit.support.nested import reachable

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_C: Any = torch._C
_SKIPPED_NAMES = [
    *("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"),
    *(f"Autocast{device}" for device in ("CPU", "CUDA", "XPU", "MPS", "HPU", "PrivateUse1")),
]
_SKIPPED = functools.reduce(operator.or_, (_C.DispatchKeySet(getattr(_C.DispatchKey, key)) for key in _SKIPPED_NAMES))
SKIPPED_KEYS: int = _SKIPPED.raw_repr()  # the dispatch keys that `below_autograd` excludes

set_grad_enabled = torch._C._set_grad_enabled
without_autocast = torch._C._DisableAutocast
inference_mode = torch._C._InferenceMode  # quicker to enter than the public one


@contextlib.contextmanager
def bare_kernels() -> Iterator[None]:
    """Operators skip autograd, version counters and autocast."""
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
        yield


def below_autograd(function: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    """The operators that it calls record no history, bump no version counter and are not autocast."""

    def run(*inputs: Any) -> tuple[Any, ...]:
        with torch._C._ExcludeDispatchKeyGuard(_SKIPPED):
            return function(*inputs)

    return run


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


# Faster, and like autograd when it saves a tensor, it refuses one that was made in inference mode.
saved_version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")


def bump_versions(tensors: Iterable[torch.Tensor]) -> None:
    torch._C._increment_version(tensors)


def keeping_version(tensor: torch.Tensor) -> contextlib.AbstractContextManager[None]:
    return torch.autograd._unsafe_preserve_version_counter(tensor)  # type: ignore[attr-defined]


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd takes this one to be a view of, or the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def with_history(tensor: torch.Tensor) -> Any:
    """The result of an autograd node that raises if it is ever run."""
    return _C._functions.DelayedError("an example has no history", 1)(tensor)


def view_restriction(tensor: torch.Tensor) -> Any:
    """Why autograd refuses writes to this view, if it is one of `unbind`'s or the like, or a custom Function's."""
    if not tensor._is_view():
        return None
    kind = _C._autograd._get_creation_meta(tensor)
    return kind if kind.name in ("MULTI_OUTPUT_NODE", "IN_CUSTOM_FUNCTION") else None


def refuses_write(tensor: torch.Tensor) -> bool:
    """Whether autograd raises for a write that gives this tensor a new history."""
    if not tensor._is_view():
        return tensor.requires_grad and tensor.is_leaf
    base = view_base(tensor)
    is_special = _C._autograd._get_creation_meta(tensor).name != "DEFAULT"
    return is_special or (tensor.requires_grad and (base.is_leaf or tensor.is_leaf))


def restrict_view(view: torch.Tensor, restriction: Any) -> torch.Tensor:
    if view._is_view():  # in inference mode it may not be
        _C._autograd._set_creation_meta(view, restriction)
    return view


def is_transformed() -> bool:
    """Whether a transform of `torch.func`, or forward-mode differentiation, is active."""
    return forward_ad._current_level >= 0 or _C._are_functorch_transforms_active()


def backward_is_transformed() -> bool:
    """Whether the backward pass now running is itself differentiated, in either mode, or is inside functorch."""
    return torch.is_grad_enabled() or is_transformed()


def backward_only_creates_graph() -> bool:
    return torch.is_grad_enabled() and not is_transformed()


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Steps out of functorch, and of the batching behind `is_grads_batched`, which both refuse random numbers."""
    batching = _C.DispatchKeySet(_C._parse_dispatch_key("VmapMode"))
    with temporarily_clear_interpreter_stack(), _C._ExcludeDispatchKeyGuard(batching):
        yield


def next_sequence_number() -> int:
    """Autograd numbers its nodes as it makes them, and of those that are ready runs the newest first."""
    return torch._C._autograd._get_sequence_nr()


def sequence_number(node: Any) -> int:
    return node._sequence_nr()  # type: ignore[no-any-return]


def nodes_behind(tensors: Iterable[torch.Tensor | None], is_inside: Callable[[Any], bool]) -> list[Any]:
    """The nodes in these tensors' history, up to the first on each path that is not inside."""

    def inside(nodes: Iterable[Any]) -> list[Any]:
        return [node for node in nodes if node is not None and is_inside(node)]

    firsts = inside(tensor.grad_fn for tensor in tensors if tensor is not None)
    return list(reachable(firsts, lambda node: inside(following for following, _ in node.next_functions)))


def nodes_made_since(first: int, tensors: Iterable[torch.Tensor | None]) -> set[Any]:
    """The nodes in these tensors' history that this thread has just made, from a sequence number on."""
    numbers = range(first, next_sequence_number())
    return set(nodes_behind(tensors, lambda node: sequence_number(node) in numbers))


def gradient_shapes(node: Any) -> list[tuple[Sequence[Any], torch.dtype]]:
    """The sizes and dtype of each gradient that an autograd node takes."""
    return [(metadata.shape, metadata.dtype) for metadata in node._input_metadata]


def is_custom(node: Any) -> bool:
    """Whether an autograd node's backward is written in Python."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def saved_tensors(node: Any) -> list[torch.Tensor] | None:
    """The tensors whose versions a node checks. None for a write through a view, whose node does not tell."""
    kind: type = type(node)
    if kind.__name__ == "CopySlices":
        return None
    names = ("_raw_saved_tensors",) if is_custom(node) else _saved_names(kind)
    found = [getattr(node, name) for name in names]
    saved = [item.data for part in found for item in (part if isinstance(part, list | tuple) else [part])]
    return [tensor for tensor in saved if tensor is not None]


def saves_tensors(node: Any) -> bool:
    """Whether an autograd node runs only once, unless the graph is retained."""
    return (saved := saved_tensors(node)) is None or len(saved) > 0


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in vars(kind) if name.startswith("_raw_saved_")]


def saved_argument(node: Any, name: str) -> Any:
    """What an autograd node keeps of its operator's call, by the name in the schema, or None."""
    return getattr(node, f"_saved_{name}", None)


# The pair of hooks that packs and unpacks saved tensors now, or None.
saved_tensor_hooks: Callable[[], Any] = functools.partial(_C._autograd._top_saved_tensors_default_hooks, False)


def has_saved_tensor_hooks_installed() -> bool:
    """Hooks count as installed also while they are switched off for examples."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def stops_recomputation(error: BaseException) -> bool:
    """Checkpointing ends its recomputation by raising this from a saved-tensor hook."""
    return type(error).__name__ == "_StopRecomputationError"


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the part in Python, which is for functorch and costs as much as the rest."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,no-any-return]


def run_backward(
    roots: Sequence[GradientEdge],
    tangents: Sequence[torch.Tensor],
    targets: Sequence[GradientEdge | torch.Tensor],
    create_graph: bool = False,
) -> tuple[torch.Tensor | None, ...]:
    """`torch.autograd.grad` without its checks in Python, which import sympy."""
    return torch.autograd.Variable._execution_engine.run_backward(
        tuple(roots), tuple(tangents), True, create_graph, tuple(targets), allow_unreachable=True, accumulate_grad=False
    )


current_backward_pass: Callable[[], int] = _C._current_graph_task_id
after_backward_pass: Callable[[Callable[[], None]], None] = torch.autograd.Variable._execution_engine.queue_callback
# Whether the backward pass now running was asked to retain the graph.
backward_keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
# False if the backward pass now running, or one that it is inside, was given `inputs`.
backward_wants_everything: Callable[[], bool] = torch.autograd.Variable._execution_engine.is_checkpoint_valid


def backward_wants(node: Any) -> bool:
    """Whether the backward pass now running has a use for gradients that go to a node."""
    # The direct question is slow to raise. A node that leads to the leaf gives a gradient only if that is wanted.
    leaf: Any = getattr(node, "variable", None)
    if type(leaf) in _PLAIN_TYPES and leaf.layout is torch.strided:
        was_enabled = torch.is_grad_enabled()
        set_grad_enabled(True)  # as a context manager, this would take longer than all the rest
        try:
            probe = leaf[...].grad_fn
        finally:
            set_grad_enabled(was_enabled)
        if probe is not None and probe(leaf) is not None:
            return True
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # its answer for a leaf whose gradient `autograd.grad` is to return
        return True


def gradient_bucket_bytes() -> int | None:
    """The bucket size of the DistributedDataParallel module whose forward is running, if there is one."""
    running = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
    return None if running is None else int(running.bucket_bytes_cap)


@contextlib.contextmanager
def without_autocast_or_anomaly_checks() -> Iterator[None]:
    """Anomaly mode would look for NaN in the examples."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._C._DisableAutocast())
        if torch.is_anomaly_enabled():
            stack.enter_context(torch.autograd.set_detect_anomaly(False))
        yield
