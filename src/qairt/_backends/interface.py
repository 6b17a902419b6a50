"""What every backend offers: a plan of what a target is to load for a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from qairt._backends.options import RunOptions
from qairt._compiler.artifact import AnyModel, Artifact
from qairt._core.backends import BackendSpec
from qairt._core.chips import Chip, resolve_chip
from qairt._core.errors import UnsupportedError
from qairt._formats.manifest import GraphManifest
from qairt._protocol.options import EngineOptions
from qairt._targets.interface import Program, Target, TargetFacts


class LoadPlan(NamedTuple):
    """One graph of an artifact, and how an engine is to load it."""

    artifact: Artifact
    graph: GraphManifest
    program: Program
    engine: EngineOptions
    unapplied: Mapping[str, str]
    """Hints that have no effect here, with the reasons."""
    emulated: bool = False
    must_place_all: bool = False
    """Whether nodes that a provider leaves to the CPU are an error."""


class Backend(ABC):
    """A way to execute models, set up for one set of options and one target."""

    needs_fixed_shapes = True
    """Whether a source is specialized to each call's shapes and parameter inputs."""
    is_reference = False
    """Whether it is ONNX Runtime on the CPU, against which the others are verified."""
    rescales = False
    """Whether it compiles a source to suit its samples, so that a wrong result may be repaired."""

    def __init__(self, spec: BackendSpec, options: RunOptions, target: Target) -> None:
        self.spec, self.options, self.target = spec, options, target

    @abstractmethod
    def takes(self, model: AnyModel) -> bool:
        """Whether the options ask for this backend, and the target has it."""

    @abstractmethod
    def plan(self, model: AnyModel, graph: str) -> LoadPlan:
        """Compile the model if need be, and refuse what cannot run as asked."""

    def _choose_chip(
        self, facts: TargetFacts, built_for: Chip | None, unapplied: dict[str, str]
    ) -> Chip:
        asked = self.options.chip
        if facts.unknown_chip and self.spec.on_dsp:
            if asked is None:
                raise UnsupportedError(facts.unknown_chip)
            return asked
        if facts.chip and asked and facts.chip.soc_model != asked.soc_model:
            unapplied["soc_details"] = f"the device is {facts.chip}, not {asked}"
        return facts.chip or asked or built_for or resolve_chip()

    def _make_program(self, artifact: Artifact, chip: Chip | None) -> Program:
        graphs = tuple(each.native for graph in artifact.manifest.graphs for each in graph.built)
        version = artifact.manifest.sdk_version
        return Program(
            artifact.format, artifact.path, self.spec, graphs, chip, artifact.companions, version
        )
