"""Moves a factor for each channel from one layer's weights into those of the layers after it.

The function stays the same. The tensors in between do not, so they get new names.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qairt._core import operator_traits as traits
from qairt._core.tensors import Array
from qairt._graph.expressions import get_only_user
from qairt._graph.graphs import get_input, get_inputs, get_name, get_op
from qairt._graph.weights import find_output_axis, get_float_constant, set_constant
from qairt._quantization.calibration import run_samples
from qairt._quantization.draft import Draft
from qairt._quantization.holdout import Holdout

# A positive factor for each channel passes through these.
_PASSING = frozenset({"LeakyRelu", "MaxPool", "PRelu", "Relu"})
_ROW_NORMS = traits.NORMS - {"InstanceNormalization"}
# A channel that was quiet in calibration may not stay so.
_MOST_FACTOR = 16.0


class _Link(NamedTuple):
    """A layer whose result only products with constant weights read, channel by channel."""

    constants: list[tuple[ir.Node, int, int]]
    """What scales the result: a node, the position of its constant, and the channels' axis."""
    tensors: list[ir.Value]
    axis: int
    readers: list[ir.Node]


def equalize(draft: Draft, _: Holdout) -> Draft | None:
    """Give each channel the same range in the weights before it and after it."""
    model, recipe = draft.model.clone(), draft.recipe
    links = [link for link in _find_links(model) if get_op(link.constants[0][0]) not in _ROW_NORMS]
    has_depthwise = any(_is_depthwise(node) for link in links for node in link.readers)
    # A scale for each channel does as much, but for weights that see one channel only.
    if not links or (recipe.algorithms is None and recipe.per_channel and not has_depthwise):
        return None
    for link in links * 2:
        node, index, axis = link.constants[0]
        _move(link, np.sqrt(_find_peaks(_read(node, index), axis) / _find_read_peaks(link)))
    return _finish(draft, model, links)


def smooth(draft: Draft, _: Holdout) -> Draft | None:
    """Move half of the difference between an activation's channels into the weights after it."""
    model, recipe = draft.model.clone(), draft.recipe
    links = list(_find_links(model))
    if not links or draft.samples is None:
        return None
    axes = {get_name(link.tensors[-1]): link.axis for link in links}
    peaks: dict[str, Array] = {}
    for _sample, values in run_samples(model, list(axes), draft.samples, {}):
        for name, axis in axes.items():
            peaks[name] = np.maximum(peaks.get(name, 0), _find_peaks(values[name], axis))
    for link in links:
        seen = peaks[get_name(link.tensors[-1])]
        # With a scale each, depthwise weights take any factor at no cost.
        is_free = recipe.per_channel and all(map(_is_depthwise, link.readers))
        _move(link, seen if is_free else np.sqrt(seen / _find_read_peaks(link)))
    return _finish(draft, model, links)


def _finish(draft: Draft, model: ir.Model, links: list[_Link]) -> Draft:
    for value in (value for link in links for value in link.tensors):
        value.name = f"{get_name(value).removesuffix('/balanced')}/balanced"
    return replace(draft, model=model, measured=None)


def _find_links(model: ir.Model) -> Iterator[_Link]:
    for node in model.graph:
        kind, weights, tensors = get_op(node), get_float_constant(node, 1), [*node.outputs[:1]]
        if weights is None or len(node.outputs) != 1:
            continue
        if kind in _ROW_NORMS and weights.ndim == 1:
            constants, axis = [(node, 1, 0)], -1
        elif kind in ("Conv", "Gemm") or (kind == "MatMul" and weights.ndim == 2):
            constants = [(node, 1, 1 if kind == "MatMul" else find_output_axis(node) or 0)]
            axis = 1 if kind == "Conv" else -1
        else:
            continue
        if get_input(node, 2) is not None:
            constants.append((node, 2, 0))
        elif (user := get_only_user(tensors[0])) and (kind, get_op(user)) == ("MatMul", "Add"):
            constants.append((user, int(user.inputs[0] is tensors[0]), 0))
            tensors += user.outputs
        channels = weights.shape[constants[0][2]]
        others = (get_float_constant(each, index) for each, index, _ in constants[1:])
        if any(bias is None or bias.shape != (channels,) for bias in others):
            continue
        while (user := get_only_user(tensors[-1])) and get_op(user) in _PASSING:
            if user.inputs[0] is not tensors[-1] or (get_op(user) == "MaxPool" and axis != 1):
                break
            tensors += user.outputs[:1]
        uses = tensors[-1].uses()
        is_read = all(index == 0 and _reads_channels(user, axis) for user, index in uses)
        if uses and is_read and not tensors[-1].is_graph_output():
            yield _Link(constants, tensors, axis, list(tensors[-1].consumers()))


def _reads_channels(node: ir.Node, axis: int) -> bool:
    weights, kind = get_float_constant(node, 1), get_op(node)
    if weights is None or kind not in (("Conv",) if axis == 1 else ("Gemm", "MatMul")):
        return False
    return kind == "Conv" or (weights.ndim == 2 and not node.attributes.get_int("transA"))


def _is_depthwise(node: ir.Node) -> bool:
    return node.attributes.get_int("group", 1) > 1 and _read(node, 1).shape[1] == 1


def _read(node: ir.Node, index: int) -> Array:
    tensor = get_inputs(node)[index].const_value
    assert tensor is not None
    return tensor.numpy()


def _view_by_input(node: ir.Node) -> Array:
    """View a product's weights as [groups, outputs of a group, inputs of a group, the rest]."""
    weights = _read(node, 1)
    if get_op(node) != "Conv":
        return (weights if node.attributes.get_int("transB") else weights.T)[None, :, :, None]
    groups = node.attributes.get_int("group", 1)
    return weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)


def _find_peaks(array: Array, axis: int) -> Array:
    peaks = np.abs(array).max(tuple(set(range(array.ndim)) - {axis % array.ndim}), initial=0)
    return np.asarray(np.maximum(peaks, 1e-6 * (peaks.max() or 1)))


def _find_read_peaks(link: _Link) -> Array:
    each = [np.abs(_view_by_input(node)).max((1, 3)).ravel() for node in link.readers]
    return _find_peaks(np.stack(each), 1)


def _move(link: _Link, factors: Array) -> None:
    """Divide the link's channels by the factors, in proportion, and have its readers undo that."""
    factors = (factors / np.median(factors)).clip(1 / _MOST_FACTOR, _MOST_FACTOR**2)
    factors = factors.astype(np.float32)
    for node, index, axis in link.constants:
        values = _read(node, index)
        along = [-1 if each == axis else 1 for each in range(values.ndim)]
        set_constant(node, index, values / factors.reshape(along), f"input_{index}")
    for node in link.readers:
        view = _view_by_input(node)
        scaled = view * factors.reshape(len(view), 1, -1, 1)
        is_turned = get_op(node) != "Conv" and not node.attributes.get_int("transB")
        values = scaled[0, :, :, 0].T if is_turned else scaled.reshape(_read(node, 1).shape)
        set_constant(node, 1, np.ascontiguousarray(values), "input_1")
