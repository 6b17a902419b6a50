"""Refuses a compiled model that its target could not run, or not as asked.

The emulator checks none of this, and a device says only "error 5000".
"""

import re
from collections.abc import Sequence

from qairt._backends.options import RunOptions
from qairt._compiler.artifact import Artifact
from qairt._core.chips import Chip
from qairt._core.errors import ArgumentError, UnsupportedError, cite, suggest
from qairt._formats.manifest import GraphManifest
from qairt._targets.interface import TargetFacts

_FIELDS = {"vtcm_mb": "vtcm_size_in_mb", "optimization_level": "optimization_type"}


def _parse_release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def require_compatible(
    artifact: Artifact, chip: Chip | None, facts: TargetFacts, place: str | None, strict: bool
) -> None:
    manifest, name = artifact.manifest, repr(artifact.name)
    made_with, has = manifest.sdk_version, facts.sdk_version
    if made_with and has and _parse_release(made_with) > _parse_release(has):
        remedy = (
            f"have newer libraries sent: set QAIRT_SDK_ROOT to SDK {made_with} or, for Linux and "
            "Windows, unset it and run `qairt fetch-runtime`"
            if place
            else "upgrade onnxruntime-qnn"
        )
        raise UnsupportedError(
            f"{name} was compiled with QNN SDK {made_with}, but {place or 'this machine'} has "
            f"{has}, which cannot load a newer SDK's binary. Compile it with "
            f"CompileConfig(sdk_root=...) set to SDK {has}, or {remedy}."
        )
    built = manifest.chip
    if chip is None or built is None or not manifest.backend.per_chip:
        return
    if manifest.other_chips:
        _require_one_of(name, (built, *manifest.other_chips), chip, facts)
        return
    target = f"{chip}{f' of {place}' if place else ''}"
    again = f"Compile it again with soc_details='chipset:{chip.name}'"
    if built.arch and chip.arch and built.arch > chip.arch:
        raise UnsupportedError(
            f"{name} was compiled for {built}, and cannot run on the older {target}. {again}."
        )
    if chip.fp16 is False and built.fp16 and not manifest.quantized:
        raise UnsupportedError(
            f"{name} was compiled in floating point for {built}, but {target} has no floating "
            f"point. Quantize the model. {again}."
        )
    if strict and built.arch and chip.arch and built.arch != chip.arch:
        raise UnsupportedError(
            f"{name} was compiled for {built}, so it would not make full use of {target}, which "
            f"cache_compatibility_mode='strict' refuses. {again}: recompiling is recommended."
        )
    for graph in manifest.graphs:
        needed = graph.settings.get("vtcm_mb")
        if not needed or not chip.vtcm_mb or needed == chip.vtcm_mb:
            continue
        sizes = f"Graph {graph.name!r} was compiled for {needed} MB of VTCM on {built}"
        if needed > chip.vtcm_mb:
            raise UnsupportedError(f"{sizes}, but {target} has {chip.vtcm_mb} MB. {again}.")
        if strict:
            raise UnsupportedError(
                f"{sizes}, less than the {chip.vtcm_mb} MB of {target}, which "
                "cache_compatibility_mode='strict' refuses. Recompiling with "
                f"HtpGraphConfig(vtcm_size_in_mb={chip.vtcm_mb}) is recommended."
            )


def _require_one_of(name: str, built: Sequence[Chip], chip: Chip, facts: TargetFacts) -> None:
    """Refuse a binary for several chips. QNN itself chooses among them, on hardware alone."""
    again = f"Compile its source with soc_details='chipset:{chip.name}'"
    if facts.emulated:
        raise UnsupportedError(
            f"{name} holds binaries for several chips ({cite(built)}), and the emulator cannot "
            f"load such a file. {again}, or run it on a device."
        )
    if all((each.arch or 0) > (chip.arch or 0) for each in built):
        raise UnsupportedError(
            f"{name} was compiled for {cite(built)}, and cannot run on the older {chip}. {again}."
        )


def require_unchanged(artifact: Artifact, graph: GraphManifest, options: RunOptions) -> None:
    """Refuse a call that asks for other settings than are fixed in a compiled model."""
    manifest = artifact.manifest
    graphs = {other.name: other for other in manifest.graphs}
    for wanted in options.engine.graphs:
        if wanted.name not in graphs:
            raise ArgumentError(
                f"HtpGraphConfig is for {wanted.name!r}, which is not a graph of the model. "
                f"{suggest(wanted.name, graphs)}"
            )
        for setting, value in wanted._asdict().items():
            fixed = graphs[wanted.name].settings.get(setting)
            if setting == "vtcm_mb" and value == 0 and manifest.chip:
                value = manifest.chip.vtcm_mb or fixed
            if setting != "name" and value is not None and value != fixed:
                raise _explain_fixed(artifact, _FIELDS.get(setting, setting), fixed, value)
    if options.engine.weight_sharing and not manifest.weight_sharing:
        raise _explain_fixed(artifact, "weight_sharing_enabled", False, True)

    outputs = {binding.source.name: binding for binding in graph.outputs}
    if options.debug and not manifest.debug:
        raise UnsupportedError(
            f"{artifact.name!r} was compiled without its layers' outputs, so it cannot run with "
            "debug=True. Compile it again with CompileConfig(debug=True)."
        )
    anywhere = {binding.source.name for other in graphs.values() for binding in other.outputs}
    if missing := [name for name in options.set_output_tensors if name not in anywhere]:
        name, nodes = missing[0], graph.source_map.source if graph.source_map else ()
        layers = [tensor for node in nodes for tensor in node.outputs]
        if layers and name not in layers:
            raise ArgumentError(
                f"set_output_tensors names {name!r}, which no node computes. "
                f"{suggest(name, [*layers, *outputs])}"
            )
        raise UnsupportedError(
            f"{artifact.name!r} was compiled without the output {name!r}. Compile it again with "
            f"CompileConfig(set_output_tensors={list(options.set_output_tensors)})."
        )


def _explain_fixed(
    artifact: Artifact, setting: str, fixed: object, wanted: object
) -> UnsupportedError:
    return UnsupportedError(
        f"{setting} is fixed in the compiled {artifact.name!r}, at "
        f"{'its default' if fixed is None else fixed}, and cannot be changed to {wanted} by a "
        "call. Compile the model again with that value in CompileConfig."
    )
