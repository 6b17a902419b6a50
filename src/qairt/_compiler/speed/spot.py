"""What a rewrite for speed is, and the builder with which it works."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qairt._compiler.speed.quantizers import get_encoding, is_rewritable, set_encoding
from qairt._core import operator_traits as traits
from qairt._core.tensors import Array
from qairt._graph.builder import Input, Tensor
from qairt._graph.encodings import count_bits
from qairt._graph.expressions import get_only_user
from qairt._graph.graphs import get_constant, get_inputs, get_op
from qairt._graph.inference import NoMatchError
from qairt._graph.rules import inherit_history
from qairt._graph.site import Obstacle, Site

_MOVING = traits.COPYING | {"Concat", "Pad"}


class Spot(Site):
    """A site whose new tensors take over the encodings that are set aside."""

    def __init__(self, model: ir.Model, node: ir.Node, is_forced: bool = False) -> None:
        super().__init__(model, node)
        self._is_forced = is_forced
        self.is_declined = False
        """Whether the rewrite could apply here, but is not sure to win."""
        self.require(is_rewritable(node))

    def require(self, condition: object) -> None:
        if not condition:
            raise NoMatchError

    def require_gain(self, is_sure: object) -> None:
        """End the rewrite where it may lose, unless it was asked for by name."""
        self.is_declined = not (is_sure or self._is_forced)
        self.require(not self.is_declined)

    @property
    def quantized(self) -> bool:
        return any(map(get_encoding, get_inputs(self.node)))

    @property
    def has_16_bits(self) -> bool:
        """Whether it computes on integers of 16 bits."""
        return any(count_bits(e) == 16 for e in map(get_encoding, get_inputs(self.node)) if e)

    def add(
        self,
        op_type: str,
        inputs: Sequence[Input],
        attributes: Mapping[str, Any],
        outputs: int = 1,
        domain: str = "",
    ) -> list[Tensor]:
        results = super().add(op_type, inputs, attributes, outputs, domain)
        if op_type in _MOVING and isinstance(source := inputs[0], Tensor):
            for result in results:
                set_encoding(result.value, get_encoding(source.value))
        return results

    def again_with_all_outputs(self, inputs: Sequence[Input], **changes: Any) -> list[Tensor]:
        results = super().again_with_all_outputs(inputs, **changes)
        inherit_history(self.nodes[-1], self.node)
        for result, own in zip(results, self.node.outputs, strict=True):
            set_encoding(result.value, get_encoding(own))
        return results

    def _round_new_tensors(self, replaced: dict[ir.Value, ir.Value]) -> None:
        """Leave that until the quantizers are put back."""

    def finish(self, y: Tensor, restore: Callable[[Tensor], Tensor], end: ir.Value) -> None:
        """Have `restore(y)` stand for `end`. Activations after that go before the restoring."""
        chain = [self if end.producer() is self.node else Spot(self.model, _get_maker(end))]
        while (user := get_only_user(end)) and get_op(user) in traits.UNARY:
            if user.inputs[0] is not end or not is_rewritable(user):
                break
            chain.append(Spot(self.model, user))
            end = user.outputs[0]
        for spot in chain[1:]:
            y = spot.again(Tensor(spot, y.insert()), *spot.inputs[1:])
        last = chain[-1]
        last.replace([restore(y if y.builder is last else Tensor(last, y.insert()))])


def _get_maker(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node


class Rewrite(NamedTuple):
    """A function of a `Spot` and its inputs, which replaces nodes or raises `NoMatchError`."""

    name: str
    operators: frozenset[str]
    function: Callable[..., None]
    copies_weights: bool = True

    def apply(self, model: ir.Model, is_forced: bool) -> tuple[int, int]:
        """Give the numbers of places where it was made, and where only forcing would make it."""
        made = declined = 0
        for node in [node for node in model.graph if get_op(node) in self.operators]:
            if node.graph is None or not is_rewritable(node):
                continue
            spot = Spot(model, node, is_forced)
            with contextlib.suppress(NoMatchError, Obstacle):
                self.function(spot, *spot.inputs)
                made += 1
            spot.discard()
            declined += spot.is_declined
        return made, declined


def rearrange_weights(weights: Tensor, channels: int, move: Callable[[Array], Array]) -> Tensor:
    """Move or pad constant weights, float or quantized. `move` puts axis `channels` first."""
    op, node = weights.builder, weights.value.producer()
    if (contents := get_constant(weights.value)) is not None:
        return op.constant(move(contents))
    if node is None or get_op(node) != "DequantizeLinear" or node.attributes.get_int("block_size"):
        raise NoMatchError
    stored, scale, zero = (*map(get_constant, node.inputs), np.zeros(1))[:3]
    if stored is None or scale is None or zero is None:
        raise NoMatchError
    if scale.size > 1 and node.attributes.get_int("axis", 1) % stored.ndim != channels:
        raise NoMatchError
    if zero.any():
        along = [-1 if axis == channels else 1 for axis in range(stored.ndim)]
        steps = move(stored.astype(np.int32) - zero.astype(np.int32).reshape(along))
        moved = (steps.T + zero.astype(np.int32).ravel()).T.astype(stored.dtype)
    else:
        moved = move(stored)
    inputs = [op.constant(moved), *weights.operands[1:]]
    return op.add("DequantizeLinear", inputs, {"axis": 0}, domain=node.domain)[0]


def is_constant(x: Tensor) -> bool:
    """Whether a tensor is a weight, without the cost of dequantizing it."""
    return (x.operands[0] if x.op_type == "DequantizeLinear" else x).value.is_initializer()
