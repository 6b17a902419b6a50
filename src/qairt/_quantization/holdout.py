"""Divides the samples into those that choose encodings, and those that judge the choice."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qairt._core.tensors import Array, Values, copy_values
from qairt._graph.evaluation import run_on_cpu
from qairt._graph.graphs import get_name, is_float32
from qairt._quantization.calibration import Samples, run_samples
from qairt._quantization.draft import Draft
from qairt._quantization.probe import measure_noise
from qairt._quantization.recipe import Recipe
from qairt._runtime.samples import Sample

EVERY = 4
"""One sample in so many is held out."""
_MOST_SAMPLES, _MOST_BYTES = 128, 256 << 20
_MOST_HELD_OUT, _FEWEST_FOR_A_TARGET = 16, 4


class Holdout:
    """Samples from all over the set, in memory, each with the state that it ran with."""

    def __init__(self, model: ir.Model, samples: Samples, recipe: Recipe) -> None:
        self._model = model
        self.outputs = [get_name(value) for value in model.graph.outputs if is_float32(value)]
        stream = samples()
        if recipe.state:
            stream = (sample for sample, _ in run_samples(model, (), samples, recipe.state))
        kept: list[Sample] = []
        stride = 1
        for index, (label, inputs) in enumerate(stream):
            if index % stride == 0:
                kept.append(Sample(label, copy_values(inputs)))
                size = len(kept) * sum(array.nbytes for array in inputs.values())
                if len(kept) > _MOST_SAMPLES or (size > _MOST_BYTES and len(kept) >= 2 * EVERY):
                    kept, stride = kept[::2], stride * 2
        every = max(EVERY, len(kept) // _MOST_HELD_OUT)
        self.held_out = kept[every - 1 :: every][:_MOST_HELD_OUT]
        labels = {sample.label for sample in self.held_out}
        self.fitting = [sample for sample in kept if sample.label not in labels]

    @property
    def judging(self) -> Sequence[Values]:
        return [sample.inputs for sample in self.held_out]

    @property
    def searching(self) -> Sequence[Values]:
        """The inputs on which a target is measured: those held out, filled up if they are few."""
        others = self.fitting[: max(_FEWEST_FOR_A_TARGET - len(self.held_out), 0)]
        return [sample.inputs for sample in self.held_out + others]

    def restrict(self, draft: Draft, most: int = _MOST_SAMPLES) -> Draft:
        """Give a draft whose ranges come from samples that are not held out."""
        few = self.fitting[:: math.ceil(len(self.fitting) / most)]
        # Each of these samples has its state already.
        recipe = replace(draft.recipe, state={})
        return replace(draft, samples=lambda: few, recipe=recipe, measured=None)

    @functools.cached_property
    def expected(self) -> list[list[Array]]:
        return list(self._run(self._model))

    def measure(self, model: ir.Model) -> Array:
        """Measure the SQNR of each float output, on the CPU."""
        return to_decibels(measure_noise(self.expected, self._run(model)))

    def _run(self, model: ir.Model) -> Iterator[list[Array]]:
        return ([found[name] for name in self.outputs] for found in run_on_cpu(model, self.judging))


def to_decibels(noise: Array) -> Array:
    return np.asarray(-10 * np.log10(noise + 1e-30))
