"""The catalogue of graph breaks, and the two ways in which an instruction can fail to complete."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from framejit.variables import Object


@dataclass(frozen=True)
class BreakKind:
    name: str
    why: str  # `{}` is the thing in question
    fix: str
    in_library: str = ""  # replaces `why` inside a function of torch's or Python's, whose name goes first
    abandons_frame: bool = False  # CPython runs the rest of the frame, not just one instruction
    may_be_an_error: bool = False  # perhaps eager raises here, and then it is no break at all

    def __call__(self, subject: object = "") -> GraphBreak:
        return GraphBreak(self, self.why.format(subject), str(subject))


class GraphBreak(Exception):
    """CPython has to run this instruction."""

    def __init__(self, kind: BreakKind, reason: str, subject: str = "") -> None:
        super().__init__(reason)
        self.kind = kind
        self.reason = reason
        self.subject = subject


class WholeSegment(GraphBreak):
    """CPython has to run all of the segment: it is too much to trace, or tracing it would show."""


class Cut(Exception):
    """The segment has to end here, though nothing is untraceable. It is not reported."""

    def __init__(self, step: int, *, runs_instruction: bool, enters: bool = False) -> None:
        self.step = step
        self.runs_instruction = runs_instruction  # CPython runs one before the next segment starts
        self.enters = enters  # and that may call the user's functions


class Retrace(Exception):
    """The trace has learnt something that it needed earlier, and starts again."""


class Raised(Exception):
    """The traced program raised `exception`."""

    def __init__(self, exception: Object) -> None:
        self.exception = exception


CATALOGUE: list[BreakKind] = []


def _kind(name: str, why: str, fix: str, **details: Any) -> BreakKind:
    CATALOGUE.append(BreakKind(name, why, fix, **details))
    return CATALOGUE[-1]


_MOVE_OUT = "move it out of the jitted function, or to its start or end, where it splits no graph"
IN_LIBRARY = "do the same with plain tensor operators, or " + _MOVE_OUT

EXPLICIT = _kind("explicit", "`graph_break()` was called", "remove the call when it has served its purpose")
DISABLED = _kind(
    "disabled",
    "`{}` is marked as not to be compiled",
    "remove the mark if the function is your own and can be traced, or " + _MOVE_OUT,
    in_library="`{}` calls a function that is marked as not to be compiled",
)
TENSOR_BRANCH = _kind(
    "tensor-branch",
    "the branch depends on the contents of a tensor, unknown until it runs",
    "let both ways only compute new tensors of the same sizes, or use torch.where or torch.cond",
    in_library="`{}` branches on the contents of a tensor, unknown until it runs",
)
TENSOR_DATA = _kind(
    "tensor-data",
    "{} needs the contents of a tensor, unknown until it runs",
    "keep the value in a tensor, or use it after the jitted function returns",
    in_library="`{}` needs the contents of a tensor, unknown until it runs",
)
TENSOR_OPERATOR = _kind(
    "tensor-operator",
    "the result of {} cannot be worked out without running it",
    "if eager accepts this call, " + _MOVE_OUT,
    in_library="the result of `{}`{} cannot be worked out without running it",
    may_be_an_error=True,
)
TENSOR_INTERNALS = _kind(
    "tensor-internals",
    "`{}` reads or changes a tensor's storage, metadata or autograd history",
    _MOVE_OUT + "; for a change of shape in place, use the form that returns a new tensor",
    in_library="`{}` works on a tensor's storage, type, metadata or autograd history",
)
UNUSUAL_TENSOR = _kind(
    "unusual-tensor",
    "{} is not a plain dense tensor, and may define its own operators",
    "pass plain tensors, for example with `as_subclass(torch.Tensor)` or `to_dense()`",
    abandons_frame=True,
)
TORCH_STATE = _kind(
    "torch-state",
    "{} is active, and must see each operator as it runs",
    "call the jitted function outside it",
    abandons_frame=True,
)
SUBGRAPH = _kind(
    "subgraph",
    "a function passed to {}",
    "keep the function free of graph breaks and of writes to outside tensors and objects",
)
AUTOGRAD = _kind(
    "autograd",
    "`{}` runs the autograd engine, which works between graphs, not inside one",
    "nothing, if speed is the concern: the backward pass is compiled all the same",
)
DERIVATIVE = _kind(
    "derivative",
    "this derivative or transform is left to eager, because {}",
    "compute all that is differentiated inside the jitted function, with no graph break on the way",
)
_HAS_EFFECT = "`{}` has an effect that cannot be undone or delayed"
SIDE_EFFECT = _kind("side-effect", _HAS_EFFECT, _MOVE_OUT, in_library=_HAS_EFFECT)
NATIVE_CALL = _kind(
    "native-call",
    "`{}` is written in C, and framejit does not know what it does with these arguments",
    "use torch operators in its place, or " + _MOVE_OUT,
    in_library="`{}` runs code written in C, and framejit does not know what that does",
)
SCRIPTED = _kind(
    "torchscript",
    "this module runs TorchScript, which has no Python bytecode to trace",
    "use the module that it was made from, without `torch.jit.script` or `torch.jit.trace`",
)
OPAQUE_OBJECT = _kind("opaque-object", "framejit cannot follow {}", _MOVE_OUT)
LIVE_ITERATOR = _kind(
    "live-iterator",
    "this {} was made outside the graph, so advancing it runs outside too",
    "pass a list or tuple, or remove the break that comes earlier in the loop",
)
ESCAPING_VALUE = _kind(
    "escaping-value",
    "this {} outlives the traced code, so it has to be a real one",
    "turn it into a list or plain data before returning or storing it",
)
KEEPS_CHANGING = _kind(
    "keeps-changing",
    "{} keeps changing, and this would need a compile for each value",
    "nothing, unless this line is the bottleneck: then pad to a few fixed sizes",
)
LIMIT = _kind("limit", "{}", "express the repetition with tensor operators")
RECOMPILE_LIMIT = _kind(
    "recompile-limit",
    "it was compiled too many times, most recently because {}",
    "pass what varies as a tensor or a number, or keep it out of the jitted function",
    abandons_frame=True,
)
REPLACED_BUILTIN = _kind(
    "replaced-builtin",
    "`builtins.{}` has been replaced, and the compiler depends on it",
    "patch the name in your own module instead",
    abandons_frame=True,
)
DEBUGGER = _kind(
    "debugger",
    "`{}` needs the real frame from here on",
    "remove the call when it has served its purpose",
    in_library="`{}` looks at the frames of its callers",
    abandons_frame=True,
)
BYTECODE = _kind(
    "bytecode",
    "{} is not traced",
    "move the statement into a function of its own",
    in_library="`{}` has a statement that is not traced",
    abandons_frame=True,
)
