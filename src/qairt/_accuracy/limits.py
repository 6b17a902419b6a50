"""Tells whether inputs keep to the ranges that a graph was calibrated or probed for."""

from typing import NamedTuple

import numpy as np

from qairt._accuracy.tolerances import BADLY_CLIPPED_DB, CLIPPED_DB, CLIPPED_SHARE
from qairt._core.fixed_point import find_real_range
from qairt._core.metrics import measure_sqnr
from qairt._core.tensors import Array, Values
from qairt._formats.manifest import GraphManifest
from qairt._runtime.loaded import Step

# From here down, a number beside zeros stands for minus infinity.
_MASK = -500.0


class Breach(NamedTuple):
    """An input that is out of range."""

    finding: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.finding} {self.remedy}"


class _Limit(NamedTuple):
    name: str
    low: float
    high: float
    is_calibrated: bool


class Limits:
    """The ranges of a graph's inputs beyond which a result stands only if it is verified."""

    def __init__(self, graph: GraphManifest, calibrated: bool) -> None:
        """Collect them. `calibrated` tells whether the ranges of quantized inputs count."""
        self._limits = []
        encodings = {tensor.name: tensor.quantization for tensor in graph.native.inputs}
        for binding in graph.inputs:
            tensor = binding.source
            encoding = tensor.quantization or encodings.get(binding.native or "")
            if binding.native is None or tensor.dtype.kind != "f":
                continue
            if binding.safe_range is not None:
                self._limits.append(_Limit(tensor.name, *binding.safe_range, False))
            elif encoding is not None and calibrated:
                self._limits.append(_Limit(tensor.name, *find_real_range(encoding), True))
        staged = (own for stage in graph.stages for own in stage.graphs)
        self._stages = {g.name: limits for g in staged if (limits := Limits(g, calibrated=False))}

    def __bool__(self) -> bool:
        return bool(self._limits or self._stages)

    def find_breach_in_stages(self, step: Step) -> Breach | None:
        for _, own in step.inference.stages:
            limits = self._stages.get(name := own.graph.manifest.name)
            if limits and (breach := limits.find_breach(own.inputs)):
                return breach._replace(finding=f"In the stage {name!r}: {breach.finding}")
        return None

    def find_breach(self, inputs: Values) -> Breach | None:
        for name, low, high, is_calibrated in self._limits:
            array = inputs[name]
            least, most = (array.min(), array.max()) if array.size else (low, high)
            if not (least < low or most > high):
                continue
            given = f"Input {name!r} spans {least:.4g} to {most:.4g}"
            if not is_calibrated:
                return Breach(
                    f"{given}, beyond the limits of {low:.6g} to {high:.6g} for this binary.",
                    "Past them it overflows fp16. Compile the model again with `samples` of this "
                    "size, or keep its ONNX file beside the binary so that results are verified.",
                )
            if _is_badly_clipped(array, low, high):
                return Breach(
                    f"{given}, but was calibrated for {low:.4g} to {high:.4g}.",
                    "The rest is cut off. Preprocess it as the calibration data was, or calibrate "
                    "on data like it.",
                )
        return None


def _is_badly_clipped(array: Array, low: float, high: float) -> bool:
    if np.all((array == 0) | (array <= _MASK)):
        return False
    clipped = np.clip(array, low, high)
    left_db = measure_sqnr(array, clipped)
    is_widespread = np.mean(clipped != array) > CLIPPED_SHARE
    return left_db < (CLIPPED_DB if is_widespread else BADLY_CLIPPED_DB)
