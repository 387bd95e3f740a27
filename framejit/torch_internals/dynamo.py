"""torch.compile's marks, which count as our own, and its frame hook. Nothing here imports Dynamo."""

from __future__ import annotations

import os
import types

import torch
from torch._compile import _disable_dynamo

from framejit.support import marks

DIRECTORY = os.path.join(os.path.dirname(torch.__file__), "_dynamo", "")

# By module and qualified name, because they exist only once the user has imported Dynamo.
GRAPH_BREAK = ("torch._dynamo.decorators", "graph_break")
TAG_NEW_MODULE = ("torch._dynamo.mutation_guard", "GenerationTracker.tag", "_GenerationTracker.tag")  # old, new

frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback

LAZILY_DISABLED_CODE = _disable_dynamo(len).__code__  # the variant of `disable` that torch uses on itself


def is_disabled(function: object) -> bool:
    """Whether it comes from `framejit.disable` or `torch.compiler.disable`."""
    return type(function) is types.FunctionType and (
        function.__code__ is marks.DISABLED_CODE or vars(function).get("_torchdynamo_disable") is True
    )


def has_constant_result(function: types.FunctionType) -> bool:
    """`torch.compiler.assume_constant_result`. `functools.wraps` copies the mark to a wrapper, where it is void."""
    wrapped = vars(function).get("__wrapped__")
    return vars(function).get("_dynamo_marked_constant") is True and not hasattr(wrapped, "_dynamo_marked_constant")


# A jagged tensor marks its values with one of the last two.
_DYNAMIC_DIMS = ("_dynamo_dynamic_indices", "_dynamo_weak_dynamic_indices", "_dynamo_propagated_dynamic_indices")


def dynamic_dims(tensor: torch.Tensor) -> frozenset[int]:
    """The dimensions marked by `framejit.mark_dynamic`, or by torch.compile's function of that name."""
    attributes = vars(tensor)
    return frozenset(dim for name in (marks.DYNAMIC_DIMS, *_DYNAMIC_DIMS) for dim in attributes.get(name, ()))
