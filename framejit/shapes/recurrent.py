"""Reads a call of `torch.lstm`, `gru`, `rnn_tanh` or `rnn_relu`, if it is one that can run as loops of a program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from framejit.torch_internals.tensors import is_from_data

GATES = {torch.lstm: 4, torch.gru: 3, torch.rnn_tanh: 1, torch.rnn_relu: 1}


class Weights(NamedTuple):
    """The weights of one direction of one layer."""

    of_input: torch.Tensor
    of_state: torch.Tensor
    input_bias: torch.Tensor | None
    state_bias: torch.Tensor | None
    projection: torch.Tensor | None


class Recurrence(NamedTuple):
    function: Any
    data: torch.Tensor
    batch_sizes: torch.Tensor | None  # of a packed sequence
    states: Sequence[torch.Tensor]  # the hidden state, and an LSTM's cell state
    layers: Sequence[Sequence[Weights]]
    dropout: float  # zero unless it is training
    batch_first: bool

    @property
    def output_sizes(self) -> tuple[Any, ...]:
        """The sizes of the output, with time as its first dim."""
        sizes = self.data.shape[1::-1] if self.batch_first else self.data.shape[:-1]
        return *sizes, len(self.layers[0]) * self.states[0].shape[2]


def read_recurrence(function: Any, args: Sequence[Any]) -> Recurrence | None:
    """None leaves the call to torch, which also raises its errors."""
    if len(args) != 9 or torch.is_autocast_enabled("cpu"):
        return None
    is_packed = not isinstance(args[2], (list, tuple)) or isinstance(args[3], (list, tuple))
    given: Sequence[Any] = (*args, False) if is_packed else (args[0], None, *args[1:])
    data, batch_sizes, states, flat, *options = given
    states = states if function is torch.lstm else [states]
    if not all(isinstance(x, (list, tuple)) for x in (states, flat)) or len(states) != 1 + (function is torch.lstm):
        return None
    if not all(isinstance(x, torch.Tensor) and x.is_cpu and x.dtype is data.dtype for x in (data, *states, *flat)):
        return None
    if data.dtype not in (torch.float32, torch.float64) or any(type(x) not in (bool, int, float) for x in options):
        return None
    has_biases, layer_count, dropout, is_training, is_bidirectional, batch_first = options
    directions = 1 + bool(is_bidirectional)
    if data.dim() != 3 - is_packed or any(x.dim() != 3 for x in states) or layer_count < 1 or not 0 <= dropout < 1:
        return None
    width = 2 + 2 * bool(has_biases) + bool(states[0].shape[2] != states[-1].shape[2])
    if len(flat) != layer_count * directions * width:
        return None
    weights = [_weights(flat[start : start + width], has_biases) for start in range(0, len(flat), width)]
    layers = [weights[start : start + directions] for start in range(0, len(weights), directions)]
    call = Recurrence(function, data, batch_sizes, states, layers, dropout * bool(is_training), bool(batch_first))
    return call if _has_right_sizes(call) else None


def _weights(given: Sequence[torch.Tensor], has_biases: bool) -> Weights:
    biases = given[2:4] if has_biases else (None, None)
    return Weights(given[0], given[1], biases[0], biases[1], given[-1] if len(given) % 2 else None)


def _has_right_sizes(call: Recurrence) -> bool:
    data, states, sizes = call.data, call.states, call.batch_sizes
    if sizes is not None and not (isinstance(sizes, torch.Tensor) and sizes.is_cpu and sizes.dtype is torch.int64):
        return False
    if (sizes is not None and sizes.dim() != 1) or any(isinstance(size, int) and not size for size in data.shape):
        return False
    shown, hidden, count = states[0].shape[2], states[-1].shape[2], len(call.layers) * len(call.layers[0])
    rows = GATES[call.function] * hidden
    for depth, layer in enumerate(call.layers):
        inputs = call.output_sizes[-1] if depth else data.shape[-1]
        expected = (rows, inputs), (rows, shown), (rows,), (rows,), (shown, hidden)
        if any(x is not None and x.shape != size for way in layer for x, size in zip(way, expected, strict=True)):
            return False
    batch = states[0].shape[1] if sizes is not None else call.output_sizes[1]
    for state in states:
        if is_from_data(state.shape[1]) or is_from_data(batch):
            torch._check(state.shape[1] == batch)
    return all(state.shape[0] == count and state.shape[1] == batch for state in states)
