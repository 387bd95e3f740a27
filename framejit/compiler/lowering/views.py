"""The operators that only show another tensor's elements, and who reads a tensor through them."""

from __future__ import annotations

import operator
from typing import NamedTuple

import torch
from torch import fx

from framejit.compiler.lowering.registry import COMPLEX_LOWERINGS, LOWERINGS, overloads

RESHAPES = frozenset(overloads("view _unsafe_view _reshape_alias"))
REPEATING_VIEWS = frozenset(overloads("expand unfold"))
# A view needs no lowering of its own: its example value says where its elements lie.
VIEWS = RESHAPES.union(
    REPEATING_VIEWS,
    overloads(
        "alias detach permute t transpose.int slice.Tensor select.int squeeze squeeze.dim squeeze.dims "
        "unsqueeze diagonal split.Tensor split_with_sizes unbind.int unsafe_split.Tensor lift_fresh"
    ),
)
SIZE, STRIDE = overloads("sym_size.int sym_stride.int")
_SLICE, _SELECT = torch.ops.aten.slice.Tensor, torch.ops.aten.select.int


class Readers(NamedTuple):
    """The operators that read a value, through any views."""

    number: float  # one that reads half of it counts half
    all_inline: bool  # none needs it in memory


def count_readers(graph: fx.Graph) -> dict[fx.Node, Readers]:
    readers: dict[fx.Node, Readers] = {}
    demands: dict[fx.Node, Readers] = {}  # what each node asks of its arguments
    for node in reversed(graph.nodes):
        number, all_inline = 0.0, True
        for user in node.users:
            number += demands[user].number
            all_inline &= demands[user].all_inline
        readers[node] = Readers(number, all_inline)
        if node.target is operator.getitem or node.target in VIEWS:
            demands[node] = Readers(number * _share(node) if all_inline else number, all_inline)
        elif node.target is SIZE or node.target is STRIDE:
            demands[node] = Readers(0, True)
        else:
            demands[node] = Readers(1, node.target in LOWERINGS or node.target in COMPLEX_LOWERINGS)
    return readers


def _share(view: fx.Node) -> float:
    """How much of its base a view shows."""
    if view.target is not _SLICE and view.target is not _SELECT:
        return 1
    dim = view.args[1] if len(view.args) > 1 else 0
    whole = view.all_input_nodes[0].meta["val"].shape[dim]
    part = view.meta["val"].shape[dim] if view.target is _SLICE else 1
    return part / whole if type(part) is int and type(whole) is int and whole else 1
