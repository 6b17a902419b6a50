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

    def format_cells(self) -> list[str]:
        """Give the three figures as a table shows them."""
        worst = self.worst_slice
        part = f"[{':,' * worst.axis}{worst.position}] {format_db(worst.sqnr_db)}" if worst else ""
        return [format_db(self.sqnr_db), f"{self.largest_error:.3g}", part]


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
        plain: dict[str, Any] = _make_plain(vars(self))
        for output in plain["outputs"].values():
            del output["name"]
        first = self.first_wrong_layer and self.first_wrong_layer.name
        return plain | {"ok": self.ok, "summary": self.summary, "first_wrong_layer": first}


def format_db(value: float) -> str:
    return "exact" if value == math.inf else f"{value:.1f}"


def _make_plain(value: Any) -> Any:
    """Turn named tuples into dicts, other tuples into lists, and what is not finite into text."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _make_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_make_plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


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
