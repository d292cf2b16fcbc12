"""LSTM and GRU, as steps for each position. Gates are split first, so that the rest of a step fuses."""

from typing import Any

from dsgraph import _C
from dsgraph._C import Tensor
from dsgraph._torch.lowering.rules import rule
from dsgraph.nn import functional as F

_MOST_STEPS = 4096
"""Over all layers and directions. More would take seconds to record."""


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return F._widened(x) if bias is None else F._widened(x) + bias


def _lstm_state(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    entering, keeping, candidate, showing = gates.split(cell.shape[1], 1)
    cell = keeping.sigmoid() * cell + entering.sigmoid() * candidate.tanh()
    return showing.sigmoid() * cell.tanh(), cell


@rule("_thnn_fused_lstm_cell")
def _lstm_gates(
    from_input: Tensor, from_hidden: Tensor, cell: Tensor, input_bias: Any = None, hidden_bias: Any = None
) -> tuple[Tensor, ...]:
    gates = _plus(from_input, input_bias) + _plus(from_hidden, hidden_bias)
    return tuple(x.to(cell.dtype) for x in _lstm_state(gates, cell))


@rule("_thnn_fused_gru_cell")
def _gru_gates(
    from_input: Tensor, from_hidden: Tensor, hidden: Tensor, input_bias: Any = None, hidden_bias: Any = None
) -> Tensor:
    def gates(products: Tensor, bias: Tensor | None) -> list[Tensor]:
        parts = products.split(hidden.shape[1], 1)
        return list(map(_plus, parts, [None] * 3 if bias is None else bias.split(hidden.shape[1])))

    x, h = gates(from_input, input_bias), gates(from_hidden, hidden_bias)
    new = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return (new + (x[1] + h[1]).sigmoid() * (hidden - new)).to(hidden.dtype)


def _run(
    x: Tensor, state: list[Tensor], weights: list[Tensor], has_biases: bool, *, backwards: bool
) -> tuple[Tensor, list[Tensor]]:
    """Runs one layer in one direction. Gives its outputs, and the last state."""
    input_bias, hidden_bias = weights[2:4] if has_biases else (None, None)
    projections = weights[4 if has_biases else 2 :]
    from_input = _plus(_C.widened_matmul(x, weights[0].T), input_bias)
    outputs = []
    for position in range(x.shape[0])[:: -1 if backwards else 1]:
        from_hidden = _plus(_C.widened_matmul(state[0], weights[1].T), hidden_bias)
        if len(state) == 1:
            state = [_gru_gates(from_input[position], from_hidden, state[0])]
        else:
            hidden, cell = _lstm_state(from_hidden + from_input[position], state[1])
            hidden = hidden.to(x.dtype)
            state = [hidden @ projections[0].T if projections else hidden, cell]
        outputs.append(state[0])
    return _C.stack(outputs[:: -1 if backwards else 1]), [each.to(x.dtype) for each in state]


@rule("lstm.input gru.input")
def _recurrent(
    x: Tensor,
    state: Tensor | list[Tensor],
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...] | None:
    states = list(state) if isinstance(state, list | tuple) else [state]
    x, directions = x.transpose(0, 1) if batch_first else x, 1 + bidirectional
    if (dropout and training) or x.shape[0] * layers * directions > _MOST_STEPS:
        return None
    count, last_states = len(weights) // (layers * directions), []
    for layer in range(layers):
        outputs = list[Tensor]()
        for at in range(layer * directions, (layer + 1) * directions):
            own = weights[at * count : (at + 1) * count]
            output, last = _run(x, [each[at] for each in states], own, has_biases, backwards=bool(outputs))
            outputs.append(output)
            last_states.append(last)
        x = _C.cat(outputs, 2)
    return x.transpose(0, 1) if batch_first else x, *map(_C.stack, zip(*last_states, strict=True))
