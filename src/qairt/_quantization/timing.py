"""A rough model of a layer's time on the NPU, by which to choose what to widen.

The compiler's own estimate is for whole graphs, and takes seconds for each. The unit here is one
multiply-add at w8a8; the ratios are those of the compiler's timing model for SA8775.
"""

import functools
from collections.abc import Container, Iterable, Iterator, Mapping

from qairt._graph.work import count_elements, count_multiply_adds
from qairt._quantization.layers import Layer, TensorGroup
from qairt._quantization.plan import Precision, Widths

_PER_WEIGHT_BYTE, _PER_ACTIVATION_BYTE = 200, 30
# To convert one element between 8 and 16 bits. Rows of tokens have to change their layout for it.
_PER_PIXEL, _PER_FEATURE = 60, 3000
_LONGEST_GAP = 3


class TimeModel:
    """The times of a graph's layers. Only the `free` ones may change their precision."""

    def __init__(self, free: Container[Layer]) -> None:
        self._free = free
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

    def close_gaps(self, widths: Widths, widened: Iterable[Layer]) -> Widths:
        """Widen the few layers beside those, wherever fewer conversions then save time."""
        result, waiting = dict(widths), list(widened)
        while waiting:
            for run in self._list_runs(result, [waiting.pop()]):
                changes = {layer: result[layer]._replace(activations=16) for layer in run}
                if self.estimate_change(result, changes) < 0:
                    result |= changes
                    waiting += run
        return result

    def _list_runs(self, widths: Widths, path: list[Layer]) -> Iterator[list[Layer]]:
        """List the short runs of 8-bit layers that go on from the end of a path."""
        last = path[-1]
        after = (reader for group in last.outputs for reader in group.readers)
        for layer in (*(group.producer for group in last.inputs), *after):
            is_new = layer in self._free and layer not in path
            if layer and is_new and widths[layer].activations == 8:
                yield [*path[1:], layer]
                if len(path) < _LONGEST_GAP:
                    yield from self._list_runs(widths, [*path, layer])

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
        tensor = group.tensors[0]
        each = _PER_FEATURE if len(tensor.shape or ()) == 3 else _PER_PIXEL
        return is_mixed * self._count_elements(tensor) * each
