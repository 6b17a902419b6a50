"""Measures a graph's tensors on the user's samples."""

from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from qairt._core.errors import ArgumentError
from qairt._core.tensors import Array, Values
from qairt._graph.evaluation import EvaluationError, find_peak, fit_input, open_on_cpu
from qairt._graph.expressions import is_float
from qairt._graph.graphs import get_name


def run_samples(
    model: ir.Model, samples: Iterable[Values], names: Sequence[str]
) -> Iterator[dict[str, Array]]:
    """Give for each sample the graph's inputs, its outputs and the named tensors."""
    with open_on_cpu(model, names) as run:
        for index, sample in enumerate(samples):
            inputs = {get_name(v): fit_input(sample[get_name(v)], v) for v in model.graph.inputs}
            try:
                yield inputs | run(inputs)
            except EvaluationError as error:
                raise ArgumentError(
                    f"The model fails on sample {index}: {error} Correct that sample or remove it."
                ) from error


def measure_peaks(model: ir.Model, samples: Iterable[Values]) -> dict[ir.Value, float]:
    """Measure the largest magnitude of each float input and each computed float tensor."""
    computed = [value for node in model.graph for value in node.outputs if is_float(value)]
    peaks = dict.fromkeys([*filter(is_float, model.graph.inputs), *computed], 0.0)
    for tensors in run_samples(model, samples, [get_name(value) for value in computed]):
        for value, peak in peaks.items():
            peaks[value] = max(peak, find_peak(tensors[get_name(value)]))
    return peaks
