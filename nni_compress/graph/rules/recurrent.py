"""Rules for recurrent layers.

A hidden unit is cut together with its rows in all the gates. The layers and directions of one
module share a `hidden_size`, so each must lose the same number of units.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from nni_compress.execution.batches import tensors_in
from nni_compress.graph.call import Call
from nni_compress.graph.identities import Labels, State, along
from nni_compress.graph.rules.broadcast import Operand, meet, operands
from nni_compress.graph.rules.registry import rule
from nni_compress.layers.layout import Axis


def _cell(
    call: Call, source: Tensor | Labels, weights: Sequence[Tensor], starts_at_zero: bool
) -> Labels:
    """Describe one layer in one direction, and return the identities of its hidden units.

    Args:
        source: The input tensor, or the identities of the previous layer's hidden units.
        weights: `weight_ih`, `weight_hh`, and the biases if there are any.
        starts_at_zero: Whether the initial state is zero. Only then does a unit whose weights and
            biases are all zero count as constant.
    """
    from_input, from_hidden = map(call.parameter, weights[:2])
    if isinstance(source, Tensor):
        call.read(source, -1, from_input, Axis(1))
    else:
        call.read_ids(source, from_input, Axis(1))

    rows = [call.new_channels(weight, Axis(0), None) for weight in (from_input, from_hidden)]
    is_live = np.any([call.ids.state(ids) == State.VARYING for ids in rows], axis=0)
    for bias in weights[2:]:
        call.attach(bias, rows[0])
        is_live |= (bias != 0).cpu().numpy()
    width = weights[1].shape[1]
    units = call.ids.tie(np.concatenate(rows).reshape(-1, width), 0).ravel()
    is_live = is_live.reshape(-1, width).any(0) | (not starts_at_zero)
    units = call.ids.with_state(units, np.where(is_live, State.VARYING, State.CONSTANT))
    call.read_ids(units, from_hidden, Axis(1))
    call.ids.named.append((units, "hidden units"))
    return units


def _give_states(
    call: Call, units: Labels, initial: Sequence[Tensor], final: Sequence[Tensor]
) -> None:
    """Merge the hidden units with the channels of the initial states, and label the final ones."""
    for before, after in zip(initial, final, strict=True):
        own = Operand(after, range(after.ndim), units)
        call.label_output(meet(call, [own, *operands(call, [before], after.ndim)]), after)


@rule("lstm gru rnn_tanh rnn_relu")
def _stack_of_layers(call: Call) -> None:
    is_packed = not isinstance(call.args[3], bool)  # a packed call has `batch_sizes` at index 1
    initial, weights, has_biases, depth, _, _, is_bidirectional = call.args[1 + is_packed :][:7]
    directions, per_cell = 1 + is_bidirectional, 4 if has_biases else 2
    if len(weights) != depth * directions * per_cell or not all(map(call.ref, weights)):
        return  # an LSTM with `proj_size`, or weights that are computed, can't be cut
    initial = list(tensors_in(initial))
    starts_at_zero = not any(state.any() for state in initial)

    source, cells = call.input, []
    for start in range(0, len(weights), per_cell):
        cells.append(_cell(call, source, weights[start : start + per_cell], starts_at_zero))
        if len(cells) % directions == 0:
            source = np.concatenate(cells[-directions:])  # type: ignore[assignment]
    call.ids.balances.append(np.stack(cells))
    output, *final = call.output
    call.label_output(along(np.concatenate(cells[-directions:]), -1, output.ndim), output)
    _give_states(call, np.stack(cells)[:, None], initial, final)


@rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def _single_step(call: Call) -> None:
    weights = [weight for weight in call.args[2:] if weight is not None]
    if all(map(call.ref, weights)):
        units = _cell(call, call.input, weights, starts_at_zero=False)
        initial, final = list(tensors_in(call.args[1])), list(tensors_in(call.output))
        _give_states(call, units[None], initial, final)


@rule("_pack_padded_sequence _pad_packed_sequence")
def _pack(call: Call) -> None:
    if (ids := call.channels(call.input, -1)) is not None:
        call.label_output(along(ids, -1, call.output[0].ndim), call.output[0])
