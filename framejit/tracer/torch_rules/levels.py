"""What a trace knows of the derivatives that it takes: the open levels of transforms, and autograd's state."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from framejit.support.records import Location
from framejit.torch_internals import transforms
from framejit.tracer.frame import Frame
from framejit.tracer.origins import CodeOwner, is_users, origin_of
from framejit.variables import ScalarValue, TensorValue


class TorchCall(NamedTuple):
    """A call into torch, which CPython can make in the trace's place."""

    step: int
    stack: list[Location]


def call_into_torch(frames: Sequence[Frame], resumable_depth: int, step: int) -> TorchCall:
    """The call by which the innermost of the user's frames came to be in torch's code."""
    frames = frames[:resumable_depth]
    first = max((at + 1 for at, frame in enumerate(frames) if is_users(frame.location.filename)), default=0)
    for frame in frames[first:]:
        if frame.called_at >= 0 and origin_of(frame.location.filename) is CodeOwner.RUNTIME:
            step = frame.called_at
            break
    return TorchCall(step, [frame.location for frame in frames[: first or 1]])


class DerivativeState:
    def __init__(self) -> None:
        self.levels = transforms.DormantLevels()
        self.transforms: list[
            tuple[int, TorchCall]
        ] = []  # the outermost ones, each with the first serial made inside it
        self.leaves: dict[TensorValue, TorchCall] = {}  # that the graph has made to require gradients
        self.stand_ins: dict[int, Any] = {}  # by id, the leaves that give a subgraph's results a history
        self.is_in_rule = False  # of a custom Function inside a transform, whose levels are set aside
        self.tree_specs: dict[int, Any] = {}  # by id, the structures of trees that the trace has flattened
        self.tangents: set[Any] = set()  # the storages of those that dual tensors were made with
        self.spent: set[Any] = set()  # autograd's nodes that have freed their saved tensors

    def close(self, kept: int = 0) -> None:
        with self.levels:
            while len(self.levels.kinds) > kept:
                self.levels.leave()

    def unfinished(self, outputs: Iterable[TensorValue | ScalarValue]) -> TorchCall | None:
        """The first transform that is still open, or of which a wrapper lives on, as in the function from `vjp`."""
        calls = [self.transforms[-1][1]] if self.levels.kinds else []
        for value in outputs if self.transforms else ():
            if isinstance(value, TensorValue) and is_wrapped(value):
                calls.append(next(call for first, call in reversed(self.transforms) if first <= value.serial))
        return min(calls, default=None)

    def visible_leaf(self, outputs: Iterable[TensorValue | ScalarValue]) -> TorchCall | None:
        """A leaf that outlives the graph collects gradients, so it has to be an input of the graph that uses it."""
        return min((self.leaves[value] for value in outputs if value in self.leaves), default=None)


def is_wrapped(tensor: TensorValue) -> bool:
    return tensor.example is not None and transforms.is_wrapper(tensor.example)
