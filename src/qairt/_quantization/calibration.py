"""Runs the float model over the calibration set, one sample at a time."""

import copy
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from qairt._core.errors import ArgumentError
from qairt._core.tensors import Array
from qairt._graph.evaluation import EvaluationError, open_on_cpu
from qairt._quantization.ranges import Observed
from qairt._quantization.recipe import Recipe
from qairt._runtime.samples import Sample

Samples: TypeAlias = Callable[[], Iterable[Sample]]
"""Gives the same samples each time it is called."""


@dataclass
class Calibration:
    """What the float model showed over the calibration set."""

    observed: dict[str, Observed] = field(default_factory=dict)
    means: dict[str, Array] = field(default_factory=dict)
    """The mean of each index of axis 1."""
    count: int = 0


def calibrate(
    model: ir.Model,
    tensors: Sequence[str],
    averaged: Collection[str],
    tested: Collection[str],
    looped: Iterable[tuple[str, str]],
    samples: Samples,
    recipe: Recipe,
) -> Calibration:
    """Observe the named tensors, given in graph order. Memory does not grow with the set.

    Of those that are `tested`, it also notes whether they hold whole numbers. The `looped`
    pairs hold a state as it is given out and as it is fed, and get one range.
    """
    result = Calibration({name: Observed(is_whole=name in tested) for name in tensors})
    for sample, values in run_samples(model, [*tensors, *averaged], samples, recipe.state):
        for name, observed in result.observed.items():
            low, high = (float(end(values[name], initial=0)) for end in (np.min, np.max))
            if not math.isfinite(high - low):
                raise ArgumentError(
                    f"With calibration {sample.label}, the float model's tensor {name!r} holds NaN "
                    "or infinity, which has no range. Remove that sample, or replace the "
                    "infinite constant in the model with a finite one."
                )
            observed.widen(low, high)
            if recipe.activation_bits == 8:
                observed.magnitudes += float(np.abs(values[name]).sum())
                observed.size += int(np.count_nonzero(values[name] != 0))
            observed.is_whole = observed.is_whole and not np.any(values[name] % 1)
        for name in averaged:
            mean = values[name].mean((0, *range(2, values[name].ndim)), np.float64)
            so_far = result.means.get(name, 0.0)
            result.means[name] = so_far + (mean - so_far) / (result.count + 1)
        result.count += 1
    pairs = [pair for pair in looped if result.observed.keys() >= set(pair)]
    for output, fed in pairs:
        result.observed[fed].widen(result.observed[output].low, result.observed[output].high)
    if recipe.method != "min-max":
        count_values(model, result.observed, samples, recipe.state)
    # With one encoding on both sides, the state need not be converted between steps.
    for output, fed in pairs:
        if not result.observed[output].is_whole:
            result.observed[output] = copy.deepcopy(result.observed[fed])
    return result


def count_values(
    model: ir.Model, observed: Mapping[str, Observed], samples: Samples, state: Mapping[str, str]
) -> None:
    """Fill the histograms, in a pass of its own, so that the bins lie over the final range."""
    for _, values in run_samples(model, list(observed), samples, state):
        for name, seen in observed.items():
            seen.count(values[name])


def run_samples(
    model: ir.Model, tensors: Sequence[str], samples: Samples, state: Mapping[str, str]
) -> Iterator[tuple[Sample, dict[str, Array]]]:
    """Give each sample, with the state that it ran with, and what the inputs and `tensors` held."""
    fed_back: dict[str, Array] = {}
    computed = set(tensors) - {value.name for value in model.graph.inputs}
    with open_on_cpu(model, sorted(computed)) as run:
        for label, inputs in samples():
            sample = Sample(label, fed_back | inputs)
            try:
                values = run(sample.inputs)
            except EvaluationError as error:
                raise ArgumentError(
                    f"The float model fails on calibration {label}: {error} "
                    "Correct that sample or remove it."
                ) from error
            fed_back = {name: values[output] for output, name in state.items()}
            yield sample, sample.inputs | values
