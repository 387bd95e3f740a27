"""The packing of sequences, whose kernel and backward read lengths from memory, as indexing that a graph can hold."""

from __future__ import annotations

from typing import Any

import torch

from framejit.polyfills.registry import give_up


def _require_lengths(data: Any, lengths: Any, rank: int) -> None:
    if type(data) is not torch.Tensor or type(lengths) is not torch.Tensor or data.dim() < rank or not data.is_cpu:
        give_up("packing of these arguments")
    if lengths.dim() != 1 or lengths.dtype is not torch.int64 or not lengths.is_cpu:
        give_up("packing with these lengths")


def pack(padded: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> tuple[torch.Tensor, torch.Tensor]:
    _require_lengths(padded, lengths, 2)
    padded = padded.transpose(0, 1) if batch_first else padded
    if padded.numel() == 0 or len(lengths) != padded.shape[1]:
        give_up("packing of these sizes")
    longest = int(lengths[0])
    assert (lengths[:-1] >= lengths[1:]).all() & (lengths[-1] > 0)
    torch._check(longest >= 1)
    torch._check(longest <= padded.shape[0])
    is_present = torch.arange(padded.shape[0], device="cpu")[:, None] < lengths
    rows = is_present.flatten().nonzero()[:, 0]
    return padded.flatten(0, 1).index_select(0, rows), is_present.sum(1).narrow(0, 0, longest).clone()


def pad(
    data: torch.Tensor, batch_sizes: torch.Tensor, batch_first: bool, padding: float, length: int
) -> tuple[torch.Tensor, torch.Tensor]:
    _require_lengths(data, batch_sizes, 1)
    if type(batch_first) is not bool or type(padding) not in (int, float) or type(length) is not int:
        give_up("padding with these options")
    steps, batch = batch_sizes.shape[0], int(batch_sizes[0])
    assert (batch_sizes[:-1] >= batch_sizes[1:]).all() & (batch_sizes[-1] >= 0) & (batch_sizes.sum() <= data.shape[0])
    torch._check(batch >= 1)
    torch._check(length >= steps)
    sizes = torch.nn.functional.pad(batch_sizes, (0, length - steps))
    members = torch.arange(batch, device="cpu")
    is_present = members < sizes[:, None]
    rows = torch.where(is_present, (sizes.cumsum(0) - sizes)[:, None] + members, 0)
    taken = data.index_select(0, rows.flatten()).unflatten(0, (length, batch))
    padded = torch.where(is_present[(..., *[None] * (data.dim() - 1))], taken, data.new_full((), padding))
    return padded.transpose(0, 1) if batch_first else padded, is_present.sum(0)
