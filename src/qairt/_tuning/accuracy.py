"""Checks that a faster binary is as near to the float model as the default one is."""

import contextlib
import functools
from collections.abc import Sequence

import numpy as np

from qairt._accuracy.judged import JudgedExecutor
from qairt._backends.options import RunOptions
from qairt._compiler.artifact import AnyModel, Artifact
from qairt._compiler.source import Source
from qairt._core.metrics import measure_sqnr
from qairt._core.random_inputs import make_random_inputs
from qairt._core.tensors import Array, Values
from qairt._targets.interface import Target
from qairt._targets.local import LOCAL

_MOST_SAMPLES = 2
# Another order of rounding moves a figure by so many dB, either way.
_JITTER = 0.5
# Fp16 gives no more, so an output that happens to be exact need not stay so.
_EXACT = 70.0


def list_inputs(source: Source) -> Sequence[Values]:
    known = [*source.list_samples(), *source.calibration_samples]
    return known[:_MOST_SAMPLES] or [make_random_inputs(source.spec)]


class Comparer:
    """The default binary's accuracy, against which others are held."""

    def __init__(self, default: Artifact, device: Target | None) -> None:
        self._default, self._target = default, device or LOCAL

    def object_to(self, candidate: Artifact) -> str | None:
        """Name an output that is less accurate than the default's, if there is one."""
        for name, found in self._measure(candidate).items():
            if not found >= min(self._baseline[name], _EXACT) - _JITTER:
                return f"{name[1]!r} has {found:.1f} dB, for {self._baseline[name]:.1f} by default"
        return None

    @functools.cached_property
    def _baseline(self) -> dict[tuple[str, str], float]:
        return self._measure(self._default)

    @functools.cached_property
    def _expected(self) -> dict[str, dict[str, Array]]:
        return {
            name: _run(source.float_source or source, None, source, LOCAL)
            for name, source in self._default.sources.items()
        }

    def _measure(self, artifact: Artifact) -> dict[tuple[str, str], float]:
        figures = {}
        for graph, source in self._default.sources.items():
            actual = _run(artifact, graph, source, self._target)
            for name, expected in self._expected[graph].items():
                is_alike = expected.shape == actual[name].shape
                figures[graph, name] = measure_sqnr(expected, actual[name]) if is_alike else 0.0
        return figures


def _run(model: AnyModel, graph: str | None, source: Source, target: Target) -> dict[str, Array]:
    """Give each output's values for all of a source's inputs, end to end."""
    with contextlib.closing(JudgedExecutor(model)) as judged:
        options = RunOptions(verify="off")
        results = [judged.run(dict(x), options, target, graph) for x in list_inputs(source)]
    names = (tensor.name for tensor in source.spec.outputs)
    return {name: np.concatenate([each[name].ravel() for each in results]) for name in names}
