"""Measures a graph's tensors on the user's samples."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from qairt._core.errors import ArgumentError
from qairt._core.tensors import Array
from qairt._graph.expressions import is_float
from qairt._graph.graphs import fixed_shape_of, name_of, run_on_cpu


def _fitted(sample: Mapping[str, Array], graph: ir.Graph) -> dict[str, Array]:
    """Earlier repairs may have changed the type or the shape of an input."""
    fitted = {}
    for value in graph.inputs:
        array = np.asarray(sample[name_of(value)], value.dtype.numpy() if value.dtype else None)
        shape = fixed_shape_of(value)
        fitted[name_of(value)] = array if shape is None else array.reshape(shape)
    return fitted


def tensors_on(
    model: ir.Model, samples: Iterable[Mapping[str, Array]], names: Sequence[str]
) -> Iterator[dict[str, Array]]:
    """For each sample, the graph's inputs, its outputs and the named tensors."""
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

    fitted, done = [_fitted(sample, model.graph) for sample in samples], 0
    try:
        for results in run_on_cpu(model, fitted, names):
            yield fitted[done] | results
            done += 1
    except InvalidArgument as error:
        raise ArgumentError(
            f"The model fails on sample {done}: {error} Correct that sample or remove it."
        ) from error


def peak_of(array: Array) -> float:
    """The largest magnitude, NaN aside."""
    if array.size == 0:
        return 0.0
    return float(np.nan_to_num(np.fmax.reduce(np.abs(array), axis=None), posinf=np.inf))


def peaks_on(model: ir.Model, samples: Iterable[Mapping[str, Array]]) -> dict[ir.Value, float]:
    """The largest magnitude that each float input and each computed float tensor reaches."""
    computed = [value for node in model.graph for value in node.outputs if is_float(value)]
    peaks = dict.fromkeys([*filter(is_float, model.graph.inputs), *computed], 0.0)
    for tensors in tensors_on(model, samples, [name_of(value) for value in computed]):
        for value, peak in peaks.items():
            peaks[value] = max(peak, peak_of(tensors[name_of(value)]))
    return peaks
