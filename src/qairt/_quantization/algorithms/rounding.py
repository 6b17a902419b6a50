"""Rounds each layer's weights so that their errors cancel on its inputs, as GPTQ does."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from qairt._compiler.legalize.operators.windows import read_windows
from qairt._core.progress import track
from qairt._core.tensors import Array
from qairt._formats.encodings import Encoding
from qairt._graph.evaluation import run_on_cpu
from qairt._graph.graphs import get_inputs, get_name, tidy
from qairt._graph.site import Site
from qairt._quantization.algorithms.feedback import round_with_feedback
from qairt._quantization.draft import Draft
from qairt._quantization.holdout import Holdout
from qairt._quantization.layers import Layer
from qairt._quantization.plan import Fit, get_values

_MOST_INPUTS = 8192
# Rows beyond so many for each input of a layer add little.
_ROWS_PER_INPUT, _FEWEST_ROWS = 8, 8192
_DAMPING, _DAMPING_FOR_FEW_ROWS = 0.01, 0.02
_FEWEST_BYTES = 96 << 20


class _Moments:
    """The sums over one layer's inputs. Arrays have a first axis of groups."""

    def __init__(self, model: ir.Model, layer: Layer, samples: int) -> None:
        assert layer.weight is not None
        self.layer, self._site = layer, Site(model, layer.node)
        self.input = get_name(get_inputs(layer.node)[0])
        self._axis, self._groups = layer.weight.axis or 0, self._site.attribute("group", 1)
        self._kernel = get_values(layer.weight.value)
        self.size = self._kernel.size // self._kernel.shape[self._axis]
        self.nbytes = 4 * self._groups * self.size**2
        self._most = math.ceil(max(_ROWS_PER_INPUT * self.size, _FEWEST_ROWS) / samples)
        self._random = np.random.default_rng(0)
        self._waiting: list[Array] = []
        self._count = 0
        self._squares: Any = 0
        self._total: Any = 0

    def add(self, x: Array) -> None:
        self._waiting.append(self._list_rows(x))
        if sum(rows.shape[1] for rows in self._waiting) >= self.size // 4:
            self._flush()

    def _flush(self) -> None:
        rows, self._waiting = np.concatenate(self._waiting, 1), []
        self._count += rows.shape[1]
        self._squares += rows.swapaxes(1, 2) @ rows
        self._total += rows.sum(1)

    def _list_rows(self, x: Array) -> Array:
        """Give the inputs of some of the layer's sums, as [groups, rows, inputs]."""
        if self.layer.node.op_type != "Conv":
            rows = x.reshape(1, -1, self.size)
            return rows[:, self._random.permutation(rows.shape[1])[: self._most]]
        windows = read_windows(self._site, x.shape[2:], self._kernel.shape[2:])
        padding = [(0, 0), *((w.before, w.reach) for w in windows), (0, 0)]
        padded, grid = (
            np.pad(np.moveaxis(x, 1, -1), padding),
            (len(x), *(w.outputs for w in windows)),
        )
        chosen = self._random.permutation(math.prod(grid))[: self._most]
        batch, *places = np.unravel_index(chosen[:, None], grid)
        taps = np.indices(self._kernel.shape[2:]).reshape(len(windows), -1)
        axes = zip(windows, places, taps, strict=True)
        patches: Array = padded[
            batch, *(w.stride * place + w.dilation * tap for w, place, tap in axes)
        ]
        return patches.swapaxes(1, 2).reshape(len(chosen), self._groups, self.size).swapaxes(0, 1)

    def _by_input(self, array: Array) -> Array:
        """Arrange what is shaped as the weights as [groups, inputs, outputs]."""
        return np.moveaxis(array, self._axis, 0).reshape(self._groups, -1, self.size).swapaxes(1, 2)

    def fit(self, encoding: Encoding) -> Fit:
        if self._waiting:
            self._flush()
        count, hessian, self._squares = max(self._count, 1), self._squares, 0
        mean, diagonal = self._total / count, np.einsum("gii->gi", hessian)
        floor = 1e-5 * diagonal.mean(1, keepdims=True)
        if self.layer.bias:  # It takes up the mean error, which the weights then need not.
            hessian -= self._total[:, :, None] * mean[:, None, :]
        damping = _DAMPING + _DAMPING_FOR_FEW_ROWS * self.size / count
        diagonal += np.where(floor > 0, damping * diagonal.mean(1, keepdims=True) + floor, 1)
        weights = self._by_input(self._kernel)
        place = self._kernel.shape, self._axis
        scales = self._by_input(encoding.spread_scales(*place))
        factors = self._by_input(np.broadcast_to(encoding.spread_factors(*place), place[0]))
        steps = round_with_feedback(hessian, weights, scales * factors, encoding.bits)
        steps *= factors
        bias = None
        if self.layer.bias:
            shift = np.einsum("gio,gi->go", weights - steps * scales, mean)
            bias = get_values(self.layer.bias.value) + shift.ravel().astype(np.float32)
        shape = np.moveaxis(self._kernel, self._axis, 0).shape
        fitted = np.moveaxis(steps.swapaxes(1, 2).reshape(shape), 0, self._axis).astype(np.int8)
        return Fit(replace(encoding, fitted=fitted), bias)


def fit_weights(draft: Draft, holdout: Holdout) -> Draft | None:
    chooser, widths = draft.outline.chooser, draft.outline.widths
    layers = [layer for layer in widths if _can_fit(layer) and widths[layer].weights <= 8]
    moments = (_Moments(draft.model, layer, len(holdout.fitting)) for layer in layers)
    chosen = [each for each in moments if 1 < each.size <= _MOST_INPUTS]
    if not chosen:
        return None
    fits: dict[str, Fit] = {}
    for each in track(_gather(chosen, draft.model, holdout), "Fitting weights", len(chosen)):
        layer = each.layer
        assert layer.weight is not None
        choice = chooser.encode_constant(layer, layer.weight, widths[layer])
        with contextlib.suppress(np.linalg.LinAlgError):  # It is then rounded plainly.
            fits[layer.name] = each.fit(choice.encoding)
    return replace(draft.keep_calibration(), fits=fits)


def _can_fit(layer: Layer) -> bool:
    node, weight = layer.node, layer.weight
    if node.op_type not in ("Conv", "Gemm", "MatMul") or weight is None or weight.axis is None:
        return False
    is_plain = node.attributes.get_float("alpha", 1) == 1 and not node.attributes.get_int("transA")
    return is_plain and bool(layer.inputs) and len(weight.value.uses()) == 1


def _gather(layers: Sequence[_Moments], model: ir.Model, holdout: Holdout) -> Iterator[_Moments]:
    """Fill and give the layers' sums, as many at a time as take a quarter of the weights' bytes."""
    tensors = (value.const_value for value in model.graph.initializers.values())
    room = max(_FEWEST_BYTES, sum(tensor.nbytes for tensor in tensors if tensor) // 4)
    waiting = list(layers)
    while waiting:
        count = max(1, int(np.searchsorted(np.cumsum([each.nbytes for each in waiting]), room)))
        batch, waiting, part = waiting[:count], waiting[count:], model.clone()
        values = ir.convenience.create_value_mapping(part.graph)
        part.graph.outputs.clear()
        part.graph.outputs.extend({values[each.input]: None for each in batch})
        tidy(part)
        for found in run_on_cpu(part, (sample.inputs for sample in holdout.fitting), optimize=True):
            for each in batch:
                each.add(found[each.input])
        yield from batch
