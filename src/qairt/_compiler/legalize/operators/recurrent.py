"""Unrolls RNN, GRU and LSTM. The inputs of all steps go through their weights in one MatMul."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from qairt._compiler.legalize.operators.control_flow import require_affordable
from qairt._core.metrics import FP16_MAX
from qairt._graph.rules import Obstacle, RuleSet, Site, Tensor

RECURRENT = RuleSet("unroll-recurrent")

_NODES_PER_STEP = 20
_DEFAULT_ACTIVATIONS = {
    "RNN": ["Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
}
# Each operator that may be an activation, with the attributes it takes.
_ACTIVATIONS = {
    **dict.fromkeys(["Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"], ()),
    **dict.fromkeys(["Elu", "LeakyRelu", "ThresholdedRelu"], ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
}

_Activation = Callable[[Tensor], Tensor]


class _Cell(NamedTuple):
    """What one direction applies at each step."""

    recurrence: Tensor
    after_reset: Tensor | None
    """The weights of a GRU's candidate, if they apply after its reset gate."""
    activations: list[_Activation]
    hidden_bias: Tensor | None
    peepholes: list[Tensor]


@RECURRENT.rule("RNN GRU LSTM", "unrolled over its steps")
def _unroll(op: Site, x: Tensor, w: Tensor, r: Tensor, *optional: Tensor | None) -> list[Tensor]:
    bias, lengths, first_h, first_c, peepholes = (*optional, *[None] * 5)[:5]
    batch_first = op.attribute("layout", 0)
    x = x.transpose(1, 0, 2) if batch_first else x
    (steps, batch, _), (directions, _, hidden) = x.shape, r.shape
    require_affordable(steps * directions, _NODES_PER_STEP)
    if lengths and lengths.constant is not None and (lengths.constant == steps).all():
        lengths = None
    activations = list(_read_activations(op, directions))
    count = len(_DEFAULT_ACTIVATIONS[op.op_type])

    sequences, finals = [], []
    for direction in range(directions):
        input_bias, hidden_bias = _split_biases(op, bias and bias.pick(0, direction))
        projected = x.reshape(steps * batch, -1) @ w.pick(0, direction).transpose(1, 0)
        projected += input_bias or 0
        cell = _Cell(
            *_split_recurrence(op, r.pick(0, direction).transpose(1, 0)),
            activations[direction * count : (direction + 1) * count],
            hidden_bias,
            peepholes.pick(0, direction).split(0, 3) if peepholes else [],
        )
        state = [
            first.pick(batch_first, direction) if first else x.like(np.zeros((batch, hidden)))
            for first in ([first_h, first_c] if op.op_type == "LSTM" else [first_h])
        ]
        backwards = direction == 1 or op.attribute("direction") == "reverse"
        outputs = {}
        for step in reversed(range(steps)) if backwards else range(steps):
            given = projected.slice(0, step * batch, (step + 1) * batch)
            new = _STEPS[op.op_type](op, cell, given, *state)
            outputs[step] = new[0]
            if lengths:
                is_live = lengths.reshape(-1, 1) > step
                outputs[step] = op.where(is_live, new[0], 0)
                new = [op.where(is_live, a, b) for a, b in zip(new, state, strict=True)]
            state = new
        joined = op.concat([outputs[step] for step in range(steps)], 0)
        sequences.append(joined.reshape(steps, 1, batch, hidden))
        finals.append(state)

    y = op.concat(sequences, 1)
    states = [op.stack(parts, batch_first) for parts in zip(*finals, strict=True)]
    return [y.transpose(2, 0, 1, 3) if batch_first else y, *states]


def _split_recurrence(op: Site, weights: Tensor) -> tuple[Tensor, Tensor | None]:
    if op.op_type != "GRU" or op.attribute("linear_before_reset", 0):
        return weights, None
    size = weights.shape[0]
    return weights.slice(1, 0, 2 * size), weights.slice(1, 2 * size, 3 * size)


def _split_biases(op: Site, both: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Split the biases into what is added to the inputs, and what stays with the recurrence."""
    if both is None:
        return None, None
    of_input, of_hidden = both.split(0, 2)
    if op.attribute("linear_before_reset", 0):
        return of_input, of_hidden
    return of_input + of_hidden, None


def _read_activations(op: Site, directions: int) -> Iterator[_Activation]:
    known = {name.lower(): name for name in _ACTIVATIONS}
    given = {field: iter(op.attribute(f"activation_{field}", ())) for field in ("alpha", "beta")}
    for name in op.attribute("activations", _DEFAULT_ACTIVATIONS[op.op_type] * directions):
        if (op_type := known.get(name.lower())) is None:
            raise Obstacle(
                f"its activation {name} has no counterpart on the NPU",
                f"Use one of {', '.join(_ACTIVATIONS)}.",
            )
        fields = {field: next(given[field], None) for field in _ACTIVATIONS[op_type]}
        yield functools.partial(op, op_type, **fields)


def _clip(op: Site, x: Tensor) -> Tensor:
    limit = op.attribute("clip")
    return x if limit is None else x.clip(-limit, limit)


def _clip_always(op: Site, x: Tensor) -> Tensor:
    """Clip a sum, or else the NPU fuses it with the activation after it, and loses 20 dB."""
    limit = op.attribute("clip", FP16_MAX)
    return _clip(op, x) if op.awaits_quantizing else x.clip(-limit, limit)


def _step_rnn(op: Site, cell: _Cell, x: Tensor, h: Tensor) -> list[Tensor]:
    return [cell.activations[0](_clip_always(op, x + h @ cell.recurrence))]


def _step_gru(op: Site, cell: _Cell, x: Tensor, h: Tensor) -> list[Tensor]:
    gate, squash = cell.activations
    size = h.shape[1]
    of_hidden = h @ cell.recurrence + (cell.hidden_bias or 0)
    gates = gate(_clip_always(op, x.slice(1, 0, 2 * size) + of_hidden.slice(1, 0, 2 * size)))
    update, reset = gates.split(1, 2)
    if cell.after_reset is None:
        remembered = reset * of_hidden.slice(1, 2 * size, 3 * size)
    else:
        remembered = (reset * h) @ cell.after_reset
    candidate = squash(_clip_always(op, x.slice(1, 2 * size, 3 * size) + remembered))
    return [candidate + update * (h - candidate)]


def _step_lstm(op: Site, cell: _Cell, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
    gate, squash, squash_output = cell.activations
    admit, emit, keep, candidate = (x + h @ cell.recurrence).split(1, 4)
    if cell.peepholes:
        admit, keep = admit + cell.peepholes[0] * c, keep + cell.peepholes[2] * c
    admit = gate(_clip(op, admit))
    keep = 1 - admit if op.attribute("input_forget", 0) else gate(_clip(op, keep))
    c = keep * c + admit * squash(_clip(op, candidate))
    if cell.peepholes:
        emit = emit + cell.peepholes[1] * c
    return [gate(_clip(op, emit)) * squash_output(c), c]


_STEPS: dict[str, Callable[..., list[Tensor]]] = {
    "RNN": _step_rnn,
    "GRU": _step_gru,
    "LSTM": _step_lstm,
}
