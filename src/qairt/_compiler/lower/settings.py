"""Checks the graphs' settings against the chip, before and after Qualcomm's compiler gets them."""

from collections.abc import Sequence
from dataclasses import replace

from qairt._compiler.request import CompileOptions
from qairt._core.chips import Chip, get_chips
from qairt._core.errors import ArgumentError, UnsupportedError, cite, suggest
from qairt._formats.manifest import GraphManifest, Manifest
from qairt._protocol.options import GraphOptions

# The compiler plans for this much even on a chip that has less, which then cannot load the binary.
DEFAULT_VTCM_MB = 4
# No table publishes these chips' VTCM. Asked for all of it, the compiler takes 2 MB.
SOC_MODELS_WITH_2_MB = frozenset({32, 35, 38, 41, 50, 61, 64, 73, 74, 76, 78})


def fit_to_chip(options: CompileOptions, names: Sequence[str]) -> CompileOptions:
    """Give the options for graphs of these names, with defaults that the chip can meet."""
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ArgumentError(
            f"Several models are named {cite(sorted(repeated))}, and each graph of a binary "
            "needs a name of its own. Set `model.name`, or give the files different names."
        )
    chip, graphs = options.chip, {graph.name: graph for graph in options.engine.graphs}
    for graph in graphs.values():
        if graph.name not in names:
            raise ArgumentError(
                f"HtpGraphConfig is for {graph.name!r}, which is not a graph of the model. "
                f"{suggest(graph.name, names)}"
            )
        _require_vtcm(graph, chip)
    has = find_vtcm(chip)
    if not options.backend.per_chip or has is None or has >= DEFAULT_VTCM_MB:
        return options
    given = (graphs.get(name, GraphOptions(name)) for name in names)
    smaller = tuple(graph._replace(vtcm_mb=graph.vtcm_mb or has) for graph in given)
    return replace(options, engine=options.engine._replace(graphs=smaller))


def spread_over_stages(options: CompileOptions, graphs: Sequence[GraphManifest]) -> CompileOptions:
    """Give a graph's settings to each of its stages."""
    asked = {each.name: each for each in options.engine.graphs}
    shared = (
        asked[g.name]._replace(name=b.name) for g in graphs if g.name in asked for b in g.built
    )
    return replace(options, engine=options.engine._replace(graphs=tuple(shared)))


def find_vtcm(chip: Chip) -> int | None:
    """Find a chip's VTCM in MB. Part numbers with the same soc_model are the same silicon."""
    alike = (other for other in get_chips() if other.soc_model == chip.soc_model)
    published = next((other.vtcm_mb for other in (chip, *alike) if other.vtcm_mb), None)
    return published or (2 if chip.soc_model in SOC_MODELS_WITH_2_MB else None)


def _require_vtcm(graph: GraphOptions, chip: Chip) -> None:
    own = find_vtcm(chip)
    most = own or max(other.vtcm_mb or 0 for other in get_chips())
    if (graph.vtcm_mb or 0) > most:
        has = f"{chip} has {most} MB" if own else f"no known chip has more than {most} MB"
        raise ArgumentError(
            f"Graph {graph.name!r} asks for {graph.vtcm_mb} MB of VTCM, but {has}. Set "
            "vtcm_size_in_mb to at most that, or to 0 for all that the chip has."
        )


def complete_chip(options: CompileOptions, arch: int | None) -> Chip:
    """Complete the chip from a binary's `arch`, which alone shows that a chip has no HTP."""
    chip = replace(options.chip, arch=arch or options.chip.arch)
    if options.backend.per_chip:
        if chip.arch is None:
            raise UnsupportedError(
                f"Qualcomm's compiler knows no HTP in {chip}. Choose a chip with a dsp_arch "
                "(`qairt chips` lists them), or run on backend='CPU'."
            )
        chip.require_htp()
    return chip


def list_ignored(options: CompileOptions, built: Manifest) -> dict[str, str]:
    """List the settings that the compiler has accepted and then not followed, with the reasons."""
    if not options.backend.per_chip:
        return {}
    chip, graphs = options.chip, {graph.name: graph for graph in built.graphs}
    reasons = {}
    if chip.arch and built.chip and built.chip.arch != chip.arch:
        reasons["dsp_arch"] = f"the compiler knows the chip as {built.chip}"
    for asked in options.engine.graphs:
        threads = graphs[asked.name].settings.get("hvx_threads")
        if asked.hvx_threads and threads and threads != asked.hvx_threads:
            reasons["hvx_threads"] = f"the compiler gives it {threads} on {chip}"
        if asked.fp16_relaxed_precision is False and not built.quantized:
            reasons["fp16_relaxed_precision"] = "HTP computes floats in fp16 either way"
    return reasons
