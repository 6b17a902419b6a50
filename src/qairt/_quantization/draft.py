"""A float graph with all that decides its encodings, and the way to its quantized form."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import onnx_ir as ir

from qairt._core.errors import ArgumentError, UnsupportedError, cite
from qairt._formats.encodings import Entries
from qairt._graph.graphs import get_name
from qairt._quantization import report
from qairt._quantization.biases import find_averaged_input
from qairt._quantization.calibration import Calibration, Samples, calibrate
from qairt._quantization.concat import widen_concats
from qairt._quantization.decomposition import list_steps
from qairt._quantization.exactness import keep_exact, list_tested_groups
from qairt._quantization.graph_plan import plan_graph
from qairt._quantization.layers import Layer, Network
from qairt._quantization.plan import Chooser, Fit, Precision, Widths
from qairt._quantization.qdq import write_plan
from qairt._quantization.recipe import Recipe


class Outline(NamedTuple):
    """A draft's widths, before any search for a target."""

    chooser: Chooser
    precision: str
    base: Widths
    widths: Widths
    reasons: dict[Layer, str]
    """Why a layer is wider than in `base`."""
    warnings: list[str]


@dataclass(frozen=True)
class Draft:
    """Algorithms derive one draft from another, and leave the first as it is."""

    model: ir.Model
    recipe: Recipe
    entries: Entries
    decomposed: Mapping[str, str]
    samples: Samples | None
    measured: Calibration | None = None
    """What `samples` show in `model`, if that is known already."""
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """By tensor, a range in place of the one that was seen."""
    widened: Mapping[str, str] = field(default_factory=dict)
    """By layer, why it has 16-bit activations."""
    fits: Mapping[str, Fit] = field(default_factory=dict)
    """By layer."""
    headroom: float = 1.0
    """The factor by which a 16-bit range exceeds what was seen."""

    @functools.cached_property
    def network(self) -> Network:
        network = Network(self.model, self.entries)
        if not network.groups:
            raise UnsupportedError(
                f"The model {self.model.graph.name!r} computes no float32 tensor, so there is "
                "nothing to quantize. If it is in float64, quantize its float32 export."
            )
        return network

    @functools.cached_property
    def calibration(self) -> Calibration:
        network, recipe = self.network, self.recipe
        if self.measured or self.samples is None:
            return self.measured or Calibration()
        variables = (group for group in network.groups if not group.tensors[0].is_initializer())
        computed = [group.name for group in variables if not group.floored]
        averaged = set(filter(None, map(find_averaged_input, network.layers)))
        steps = list_steps(network.layers, self.decomposed)
        tested = {each.name for each in list_tested_groups(network, steps, recipe.activation_bits)}
        heads = {get_name(value): group.name for value, group in network.group_at.items()}
        looped = [(heads.get(output, output), fed) for output, fed in recipe.state.items()]
        return calibrate(self.model, computed, averaged, tested, looped, self.samples, recipe)

    @functools.cached_property
    def outline(self) -> Outline:
        network, recipe, calibration = self.network, self.recipe, self.calibration
        unrounded, warnings = keep_exact(network, calibration.observed, recipe.activation_bits)
        chooser = Chooser(
            network, calibration, recipe, unrounded, self.ranges, self.fits, self.headroom
        )
        base = chooser.choose_widths()
        precision = report.find_usual_precision(base) or recipe.precision
        _widen_steps(chooser, base, list_steps(network.layers, self.decomposed))
        _require_ranges(chooser, base)
        widths = dict(base)
        reasons = widen_concats(chooser, widths)
        for layer in (layer for layer in base if layer.name in self.widened):
            widths[layer] = widths[layer]._replace(activations=16)
            reasons.setdefault(layer, self.widened[layer.name])
        return Outline(chooser, precision, base, widths, reasons, warnings)

    def list_unranged(self) -> list[str]:
        """List the tensors for which nothing gives a range."""
        chooser = Chooser(self.network, self.calibration, self.recipe, set(), {}, {})
        return [group.name for group in self.network.groups if not chooser.has_range(group)]

    def write(self, widths: Widths | None = None) -> ir.Model:
        outline = self.outline
        return write_plan(self.model, plan_graph(outline.chooser, widths or outline.widths))

    def keep_calibration(self) -> "Draft":
        """Give a twin from which drafts with the same float graph can be derived."""
        return replace(self, measured=self.calibration)


def _widen_steps(chooser: Chooser, widths: dict[Layer, Precision], steps: Iterable[Layer]) -> None:
    """Give 16 bits to the steps of one operator, which would else be rounded many times over."""
    for layer in steps:
        if layer in widths and not chooser.is_pinned(layer):
            weights, activations = widths[layer]
            widths[layer] = Precision(activations if layer.computed_weight else weights, 16)


def _require_ranges(chooser: Chooser, widths: Widths) -> None:
    groups = [s for s in chooser.network.groups if chooser.find_bits(s, widths)]
    if missing := [group.name for group in groups if not chooser.has_range(group)]:
        raise ArgumentError(
            f"The encodings leave {len(missing)} tensor(s) without a range: {cite(missing)}. "
            "Add them to the file, or give a calibration_config with a dataset to measure them."
        )
