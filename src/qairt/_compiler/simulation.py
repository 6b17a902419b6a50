"""Estimates a model's time on a chip, through the compiler's timing models of a few chips."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from qairt._compiler.artifact import AnyModel, Artifact
from qairt._compiler.compilation import identify_request, lower_models
from qairt._compiler.lower import settings
from qairt._compiler.lower.costs import read_cost
from qairt._compiler.lower.toolchain import Toolchain
from qairt._compiler.request import CompileOptions
from qairt._core.cache import find_or_build, make_key
from qairt._core.chips import Chip, require_chip
from qairt._core.costs import Cost, Estimate, add_costs
from qairt._core.errors import ArgumentError, UnsupportedError
from qairt._protocol.options import GraphOptions

TIMED_CHIPS = (require_chip("SA8775"), require_chip("SA8797"))


class Simulation(NamedTuple):
    """The costs of a model's graphs by each timing model, and the rewrites that it took."""

    costs: dict[str, dict[str, Cost]]
    made: Sequence[str]
    declined: Sequence[str]


def simulate(
    models: Sequence[AnyModel], options: CompileOptions, chips: Sequence[Chip]
) -> Simulation:
    """Lower for the chip of `options`, and finalize as each of `chips`, with no more VTCM."""
    options = settings.fit_to_chip(options, [name for model in models for name in model.graphs])

    def build(folder: Path) -> dict[str, Any]:
        (scratch := folder / "scratch").mkdir()
        lowered = lower_models(models, options, folder)
        asked = {graph.name: graph for graph in lowered.options.engine.graphs}
        built = [each for graph in lowered.graphs for each in graph.built]

        def finalize(chip: Chip, vtcm_mb: int) -> Any:
            given = (asked.get(graph.name, GraphOptions(graph.name)) for graph in built)
            most = settings.find_vtcm(chip) or vtcm_mb
            graphs = tuple(g._replace(vtcm_mb=min(g.vtcm_mb or vtcm_mb, most)) for g in given)
            engine = options.engine._replace(graphs=graphs, profiling_level="detailed")
            own = replace(options, chip=chip, engine=engine)
            binary = Toolchain(own).finalize(lowered.dlcs, models[0].name, scratch / "trial")
            return {graph.name: graph for graph in binary.graphs}

        vtcm_mb = settings.find_vtcm(options.chip)
        if vtcm_mb is None:  # Asked for all of it, the compiler tells.
            vtcm_mb = finalize(options.chip, 0)[built[0].name].settings["vtcm_mb"]
        costs = {}
        for chip in chips:
            described = finalize(chip, vtcm_mb)
            found = {g.name: read_cost(described[g.name].costs, g.source_map) for g in built}
            costs[chip.name] = {name: cost._asdict() for name, cost in found.items() if cost}
        shutil.rmtree(scratch)
        made = {name: None for graph in built for name in graph.rewrites}
        return {"costs": costs, "made": list(made), "declined": lowered.declined}

    key = make_key("simulate", identify_request(models, options), chips)
    facts = find_or_build(key, build).facts
    costs = {
        chip: {graph: Cost.from_json(cost) for graph, cost in own.items()}
        for chip, own in facts["costs"].items()
    }
    return Simulation(costs, facts["made"], facts["declined"])


def find_nearest_timed(chip: Chip) -> Chip:
    return min(TIMED_CHIPS, key=lambda timed: abs((timed.arch or 0) - (chip.arch or 0)))


def get_free_estimate(artifact: Artifact) -> Estimate | None:
    """Give the estimate that came with compiling, as it does for a chip with a timing model."""
    costs = _get_costs(artifact)
    is_timed = costs and add_costs(costs.values()).seconds is not None
    return _make_estimate(artifact, artifact.chip, costs) if is_timed and artifact.chip else None


def estimate_artifact(artifact: Artifact, models: Sequence[AnyModel]) -> Estimate:
    """Estimate a binary. `models` are what it was compiled from, if that is at hand."""
    name, options = artifact.name, artifact.options
    if not artifact.backend.per_chip or (options and not _get_costs(artifact)):
        raise UnsupportedError(
            f"There is no estimate for {name!r}: the compiler gives one only for graphs that it "
            "compiles ahead for HTP. Fix the shapes, or give `convert` some `samples`; to measure "
            "another backend, use `qairt bench`."
        )
    free = get_free_estimate(artifact)
    # Only a simulation of its own names the steps that were not timed.
    if free and not (free.untimed_steps and options and models):
        return free
    if options is None or artifact.chip is None or not models:
        raise ArgumentError(
            f"{name!r} is compiled for {artifact.chip or 'an unknown chip'}, and holds no estimate "
            "of its time. Pass the model that it was made from, with the same config."
        )
    timed = artifact.chip if free else find_nearest_timed(artifact.chip)
    return _make_estimate(artifact, timed, simulate(models, options, [timed]).costs[timed.name])


def _get_costs(artifact: Artifact) -> dict[str, Cost]:
    built = (each for graph in artifact.manifest.graphs for each in graph.built)
    return {graph.name: graph.cost for graph in built if graph.cost}


def _make_estimate(artifact: Artifact, timed: Chip, costs: Mapping[str, Cost]) -> Estimate:
    own, total = add_costs(_get_costs(artifact).values()), add_costs(costs.values())
    if total.seconds is None or not costs:
        raise UnsupportedError(
            f"QNN SDK {artifact.manifest.sdk_version} has no timing model for {timed}, so there is "
            "no estimate. Leave `sdk_root` out, or upgrade onnxruntime-qnn."
        )
    return Estimate(
        artifact.name,
        (artifact.chip or timed).name,
        timed.name,
        total.seconds,
        (total.low or 0, total.high or 0),
        total.cycles or 0,
        own.ddr_bytes,
        own.spill_bytes,
        total.untimed_steps,
        total.untimed_nodes,
        tuple(node for graph in artifact.manifest.graphs for node in graph.cpu_nodes),
        {name: cost.seconds or 0 for name, cost in costs.items()},
    )
