"""Gives a convolution the zeros that were padded on just before it, so that no padded copy is made."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

aten = torch.ops.aten


def absorb_padding(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        pad, weight, bias, stride, own, dilation, transposed, *rest = node.args
        if transposed or pad.target is not aten.constant_pad_nd.default or node.meta["val"].device.type != "cpu":
            continue
        margins = _margins(pad)
        is_static = len(own) == len(margins) and all(type(margin) is int and margin >= 0 for margin in (*own, *margins))
        if is_static and not (node.meta.get("should_fallback") or pad.meta.get("should_fallback")):
            padding = [a + b for a, b in zip(own, margins, strict=True)]
            node.args = (pad.args[0], weight, bias, stride, padding, dilation, transposed, *rest)
            if not pad.users:
                graph.erase_node(pad)


def _margins(pad: Any) -> list[Any]:
    """For each dim of the image, the zeros on both sides of it. Empty if the padding is anything else."""
    example = pad.args[0].meta["val"]
    axes, sides = example.dim() - 2, list(pad.args[1])
    is_zero = pad.args[2:] in ((), (0,)) and not pad.kwargs
    is_empty = any(type(size) is int and size == 0 for size in example.shape)
    if not is_zero or is_empty or len(sides) > 2 * axes or sides[::2] != sides[1::2]:
        return []
    return [0] * (axes - len(sides) // 2) + sides[::-2]
