"""Runs the float model over the calibration set, one sample at a time."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from qairt._core.errors import ArgumentError, QairtError
from qairt._core.tensors import Array
from qairt._graph.graphs import run_on_cpu
from qairt._quantization.ranges import Observed
from qairt._quantization.recipe import Recipe, Sample

Samples: TypeAlias = Callable[[], Iterable[Sample]]
"""Gives the same samples each time it is called."""

_MOST_KEPT = 32


@dataclass
class Calibration:
    observed: dict[str, Observed] = field(default_factory=dict)
    means: dict[str, Array] = field(default_factory=dict)
    """The mean of each index of axis 1."""
    count: int = 0
    kept: list[dict[str, Array]] = field(default_factory=list)
    """A few samples spread over the set, each with the state that it ran with."""


class _Run(NamedTuple):
    label: str
    inputs: dict[str, Array]
    values: dict[str, Array]


def calibrate(
    model: ir.Model,
    tensors: Sequence[str],
    averaged: Collection[str],
    tested: Collection[str],
    samples: Samples,
    recipe: Recipe,
) -> Calibration:
    """Observe the named tensors, given in graph order. Memory does not grow with the set.

    Of those that are `tested`, it also notes whether they hold whole numbers.
    """
    result = Calibration({name: Observed(is_whole=name in tested) for name in tensors})
    stride = 1
    for run in _runs(model, [*tensors, *averaged], samples, recipe.state):
        for name, observed in result.observed.items():
            low, high = (float(end(run.values[name], initial=0)) for end in (np.min, np.max))
            if not math.isfinite(high - low):
                raise ArgumentError(
                    f"With calibration {run.label}, the float model's tensor {name!r} holds NaN "
                    "or infinity, which has no range. Remove that sample, or replace the "
                    "infinite constant in the model with a finite one."
                )
            observed.widen(low, high)
            observed.is_whole = observed.is_whole and not np.any(run.values[name] % 1)
        for name in averaged:
            values, so_far = run.values[name], result.means.get(name, 0.0)
            mean = values.mean((0, *range(2, values.ndim)), np.float64)
            result.means[name] = so_far + (mean - so_far) / (result.count + 1)
        if recipe.target_sqnr_db is not None and result.count % stride == 0:
            result.kept.append(run.inputs)
            if len(result.kept) > _MOST_KEPT:
                result.kept, stride = result.kept[::2], stride * 2
        result.count += 1
    for output, fed in recipe.state.items():
        if output in result.observed and fed in result.observed:
            result.observed[fed].widen(result.observed[output].low, result.observed[output].high)
    if recipe.method != "min-max":
        # A second pass, so that the bins can be laid over the final range.
        for run in _runs(model, tensors, samples, recipe.state):
            for name, observed in result.observed.items():
                observed.count(run.values[name])
    return result


def _runs(
    model: ir.Model, tensors: Sequence[str], samples: Samples, state: Mapping[str, str]
) -> Iterator[_Run]:
    fed_back: dict[str, Array] = {}
    current: Sample | None = None

    def feed() -> Iterator[dict[str, Array]]:
        nonlocal current
        for sample in samples():
            current = Sample(sample.label, fed_back | sample.inputs)
            yield current.inputs
            current = None

    computed = set(tensors) - {value.name for value in model.graph.inputs}
    try:
        for values in run_on_cpu(model, feed(), sorted(computed)):
            assert current is not None
            fed_back = {name: values[output] for output, name in state.items()}
            yield _Run(current.label, current.inputs, current.inputs | values)
    except (QairtError, MemoryError):
        raise
    except Exception as error:
        # ONNX Runtime's errors share no base class.
        if current is None:
            raise
        raise ArgumentError(
            f"The float model fails on calibration {current.label}: {error} "
            "Correct that sample or remove it."
        ) from error
