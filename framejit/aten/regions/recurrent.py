"""Records `nn.LSTM`, `nn.GRU` and `nn.RNN`: for each layer and direction, one product of all inputs and one loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from framejit.aten.record.recorder import Recorder
from framejit.aten.regions.loops import record_loop
from framejit.shapes.recurrent import Recurrence, Weights, read_recurrence

State = Sequence[torch.Tensor]


def record_recurrent(function: Any, recorder: Recorder, *args: Any, **kwargs: Any) -> Any:
    generates_code = recorder.consumer.generates_code and not recorder.tape.origin.should_fallback
    call = read_recurrence(function, args) if generates_code and not kwargs else None
    if call is None:
        return function(*args, **kwargs)
    sizes = call.batch_sizes
    packing = None if sizes is None else _Packing(sizes, call.data.shape[0], call.states[0].shape[1])
    data = call.data.transpose(0, 1).contiguous() if call.batch_first else call.data
    data, is_present = (packing.padded(data), packing.is_present) if packing else (data, None)
    lasts: list[State] = []
    for depth, layer in enumerate(call.layers):
        if depth and call.dropout:  # eager draws a number for each element of the packed tensor
            dropped = F.dropout(packing.packed(data) if packing else data, call.dropout)
            data = packing.padded(dropped) if packing else dropped
        outputs = []
        for direction, weights in enumerate(layer):
            first = [state[len(lasts)].contiguous() for state in call.states]
            *last, output = _one_direction(recorder, call, weights, data, first, is_present, bool(direction))
            lasts.append(last)
            outputs.append(output)
        data = torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]
    data = packing.packed(data) if packing else data
    output = data.transpose(0, 1) if call.batch_first else data
    return output, *(torch.stack(column) for column in zip(*lasts, strict=True))


class _Packing:
    """A packed sequence runs as a padded one, whose sequences keep their state on the steps that they do not have."""

    def __init__(self, batch_sizes: torch.Tensor, count: Any, batch: Any) -> None:
        torch._assert_async((batch_sizes.sum() == count) & (batch_sizes[0] == batch))
        members = torch.arange(batch, device="cpu")
        self.is_present = members < batch_sizes[:, None]
        rows = (batch_sizes.cumsum(0) - batch_sizes)[:, None] + members
        self._rows = torch.where(self.is_present, rows, 0)
        places = torch.arange(rows.numel(), device="cpu")
        targets = torch.where(self.is_present, rows, count).flatten()
        self._places = places.new_zeros(count + 1).scatter(0, targets, places)[:count]

    def padded(self, data: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(data.index_select(0, self._rows.flatten()), 0, self._rows.shape)

    def packed(self, data: torch.Tensor) -> torch.Tensor:
        return data.flatten(0, 1).index_select(0, self._places)


def _one_direction(
    recorder: Recorder,
    call: Recurrence,
    weights: Weights,
    data: torch.Tensor,
    first: State,
    is_present: torch.Tensor | None,
    is_reversed: bool,
) -> tuple[torch.Tensor, ...]:
    """The last state, and the hidden state after each step."""
    cell, bias, state_bias = _CELLS[call.function], weights.input_bias, weights.state_bias
    if call.function is not torch.gru and bias is not None and state_bias is not None:
        bias, state_bias = bias + state_bias, None
    from_inputs = F.linear(data, weights.of_input, bias)
    captured = [from_inputs, weights.of_state, state_bias, weights.projection, is_present]

    def step(time: Any, *operands: Any) -> tuple[torch.Tensor, ...]:
        *state, from_inputs, of_state, state_bias, projection, is_present = operands
        hidden, *rest = cell(from_inputs.select(0, time), F.linear(state[0], of_state, state_bias), state)
        following = [hidden if projection is None else F.linear(hidden, projection), *rest]
        if is_present is not None:
            keeps = is_present.select(0, time)[:, None]
            following = [torch.where(keeps, new, old) for new, old in zip(following, state, strict=True)]
        return *following, following[0]

    steps = from_inputs.shape[0]
    return record_loop(recorder, step, steps, first, captured, (), first[:1], is_reversed=is_reversed, promotes=True)


def _lstm(from_input: torch.Tensor, from_state: torch.Tensor, state: State) -> State:
    admit, forget, candidate, show = (from_state + from_input).chunk(4, 1)
    cell = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell


def _gru(from_input: torch.Tensor, from_state: torch.Tensor, state: State) -> State:
    (reset, keep, candidate), own = from_input.chunk(3, 1), from_state.chunk(3, 1)
    new = (candidate + own[2] * (own[0] + reset).sigmoid()).tanh()
    return [(state[0] - new) * (own[1] + keep).sigmoid() + new]


_CELLS: dict[Any, Callable[[torch.Tensor, torch.Tensor, State], State]] = {
    torch.lstm: _lstm,
    torch.gru: _gru,
    torch.rnn_tanh: lambda from_input, from_state, _: [(from_state + from_input).tanh()],
    torch.rnn_relu: lambda from_input, from_state, _: [(from_state + from_input).relu()],
}
