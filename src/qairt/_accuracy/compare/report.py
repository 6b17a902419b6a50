"""What `qairt.compare` found."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from qairt._core.errors import format_count
from qairt._core.metrics import Slice

QUANTIZED, HTP = "quantized", "HTP"
STAGE_TITLES = {QUANTIZED: "Quantized on CPU", HTP: "HTP"}


class Difference(NamedTuple):
    """How far a tensor is from the float model's, over all samples."""

    sqnr_db: float
    largest_error: float
    worst_slice: Slice | None

    def to_dict(self) -> dict[str, Any]:
        worst = self.worst_slice
        return {
            "sqnr_db": _spell_infinity(self.sqnr_db),
            "largest_error": _spell_infinity(self.largest_error),
            "worst_slice": worst and worst._asdict() | {"sqnr_db": _spell_infinity(worst.sqnr_db)},
        }


class OutputComparison(NamedTuple):
    """One output's error in each stage."""

    name: str
    stages: dict[str, Difference]
    drift: dict[str, list[float]]
    """With `state`: the SQNR at each step of the stream."""
    wrong_in: str | None


class LayerComparison(NamedTuple):
    """Source nodes that are computed as one, and the tensor that they yield."""

    name: str
    op_type: str
    nodes: tuple[str, ...]
    tensor: str
    total: dict[str, Difference]
    """The layer's own error together with what it inherited."""
    own: dict[str, Difference]
    """The error against a float layer that is given the same inputs."""
    wrong_in: str | None
    """The first stage in which its own error is more than the precision explains."""


@dataclass(frozen=True, repr=False)
class Findings:
    """The errors of a model's outputs and layers in each stage, and what follows from them."""

    model: str
    chipset: str | None
    emulated: bool
    device: str | None
    samples: int
    stages: tuple[str, ...]
    outputs: dict[str, OutputComparison]
    layers: tuple[LayerComparison, ...]
    notes: tuple[str, ...]

    @property
    def first_wrong_layer(self) -> LayerComparison | None:
        return next((layer for layer in self.layers if layer.wrong_in), None)

    @property
    def ok(self) -> bool:
        return not (self.first_wrong_layer or any(out.wrong_in for out in self.outputs.values()))

    @property
    def title(self) -> str:
        place = "emulated" if self.emulated else self.device or "this machine"
        samples = format_count(self.samples, "sample")
        return f"{self.model} on {self.chipset} ({place}) against float on CPU, {samples}"

    @property
    def summary(self) -> str:
        if layer := self.first_wrong_layer:
            return _blame(layer)
        found = "No layer or output goes wrong." if self.layers else "No output goes wrong."
        if output := next((item for item in self.outputs.values() if item.wrong_in), None):
            stage = output.wrong_in or HTP
            extent = _describe_extent(output.stages[stage])
            found = f"Output {output.name!r} is wrong {_locate(stage)}: {extent}."
            if steps := output.drift.get(stage):
                found += (
                    f" It starts at {format_db(steps[0])} dB and ends at {format_db(steps[-1])} dB."
                )
            found += " No single layer is to blame." if self.layers else ""
        noisiest = min(self.layers, key=lambda item: item.own[HTP].sqnr_db, default=None)
        if noisiest is None or noisiest.own[HTP].sqnr_db == math.inf:
            return found
        own = format_db(noisiest.own[HTP].sqnr_db)
        return f"{found} The noisiest layer is {noisiest.name!r}, at {own} dB of its own."

    def to_dict(self) -> dict[str, Any]:
        """Give plain values for JSON, where infinity is the text "inf" or "-inf"."""
        first = self.first_wrong_layer
        return vars(self) | {
            "ok": self.ok,
            "summary": self.summary,
            "first_wrong_layer": first and first.name,
            "stages": list(self.stages),
            "notes": list(self.notes),
            "outputs": {
                name: {
                    "stages": _to_dicts(output.stages),
                    "drift": {
                        s: list(map(_spell_infinity, steps)) for s, steps in output.drift.items()
                    },
                    "wrong_in": output.wrong_in,
                }
                for name, output in self.outputs.items()
            },
            "layers": [
                layer._asdict()
                | {
                    "nodes": list(layer.nodes),
                    "total": _to_dicts(layer.total),
                    "own": _to_dicts(layer.own),
                }
                for layer in self.layers
            ],
        }


def format_db(value: float) -> str:
    return "exact" if value == math.inf else f"{value:.1f}"


def describe_slice(worst: Slice | None) -> str:
    if worst is None:
        return ""
    return f"[{':,' * worst.axis}{worst.position}] {format_db(worst.sqnr_db)}"


def _spell_infinity(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def _to_dicts(differences: dict[str, Difference]) -> dict[str, Any]:
    return {stage: difference.to_dict() for stage, difference in differences.items()}


def _locate(stage: str) -> str:
    return "on HTP" if stage == HTP else "once quantized, already on the CPU"


def _describe_extent(difference: Difference) -> str:
    worst = difference.worst_slice
    part = f", and {format_db(worst.sqnr_db)} dB at {worst}" if worst else ""
    return f"{format_db(difference.sqnr_db)} dB in all{part}"


def _blame(layer: LayerComparison) -> str:
    stage = layer.wrong_in or HTP
    remedy = (
        "Check its encodings and the calibration data, or widen it with target_sqnr_db."
        if stage == QUANTIZED
        else "Check that the binary is this model's and that the values suit the precision."
    )
    return (
        f"The first layer that goes wrong is {layer.name!r} ({layer.op_type}), {_locate(stage)}. "
        f"Its own SQNR, without what it inherits, is {_describe_extent(layer.own[stage])}. {remedy}"
    )
