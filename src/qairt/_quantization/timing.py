"""A rough model of a layer's time on the NPU, by which the search ranks what to widen.

The compiler's own estimate is for whole graphs, and takes seconds for each. The unit here is one
multiply-add at w8a8; the ratios are those of the compiler's timing model for SA8775.
"""

import functools
from collections.abc import Mapping

from qairt._graph.work import count_elements, count_multiply_adds
from qairt._quantization.layers import Layer, TensorGroup
from qairt._quantization.plan import Precision, Widths

_PER_WEIGHT_BYTE, _PER_ACTIVATION_BYTE = 200, 30


class TimeModel:
    def __init__(self) -> None:
        self._count_products = functools.cache(lambda layer: count_multiply_adds([layer.node]))
        self._count_elements = functools.cache(count_elements)

    def estimate_change(self, widths: Widths, changes: Mapping[Layer, Precision]) -> float:
        """Estimate the time that it adds to give some layers other precisions."""
        groups = {group for layer in changes for group in (*layer.inputs, *layer.outputs)}
        near = (layer for group in groups for layer in (group.producer, *group.readers))
        before = {layer: widths[layer] for layer in near if layer and layer in widths}

        def estimate(own: Widths) -> float:
            layers = sum(self._estimate_layer(layer, own[layer]) for layer in changes)
            return layers + sum(self._estimate_conversion(group, own) for group in groups)

        return estimate(before | dict(changes)) - estimate(before)

    def _estimate_layer(self, layer: Layer, precision: Precision) -> float:
        weights, activations = (bits / 8 for bits in precision)
        stored = self._count_elements(layer.weight.value) if layer.weight else 0
        moved = sum(self._count_elements(g.tensors[0]) for g in (*layer.inputs, *layer.outputs))
        products: int = self._count_products(layer)
        return (
            products * activations * max(weights, 1)
            + stored * weights * _PER_WEIGHT_BYTE
            + moved * activations * _PER_ACTIVATION_BYTE
        )

    def _estimate_conversion(self, group: TensorGroup, widths: Widths) -> float:
        """Estimate the pass that reads a tensor in one width and writes it in the other."""
        layers = (layer for layer in (group.producer, *group.readers) if layer and layer in widths)
        is_mixed = len({widths[layer].activations for layer in layers}) > 1
        return is_mixed * self._count_elements(group.tensors[0]) * 3 * _PER_ACTIVATION_BYTE
