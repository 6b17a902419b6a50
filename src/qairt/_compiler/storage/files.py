"""Saves models and compiled models, and loads them again.

A loaded file is copied into the cache, so that the model keeps working when the file changes.
"""

import contextlib
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from qairt._compiler.artifact import Artifact, make_facts
from qairt._compiler.conversion import load_graph
from qairt._compiler.lower.binding import make_bare_manifest
from qairt._compiler.lower.toolchain import describe
from qairt._compiler.source import Source
from qairt._compiler.stages.files import locate_stage
from qairt._compiler.storage.sources import remember_sources
from qairt._core.atomic import copy_into, replace_atomically, write_atomically
from qairt._core.backends import BACKENDS, HTP
from qairt._core.cache import Entry, find_or_build, make_key
from qairt._core.digests import compute_digest, digest_bytes, digest_file
from qairt._core.errors import ArgumentError, ExecutionError, QairtError
from qairt._formats.external_data import find_beside
from qairt._formats.manifest import Manifest, Stage, identify_chip
from qairt._frontends.onnx_models import OnnxFile
from qairt._protocol.options import FileFormat

_BACKENDS_BY_ID = {backend.qnn_id: backend for backend in BACKENDS.values()}
_MAX_INLINE_BYTES = (1 << 31) - (128 << 20)
_MAX_MANIFEST_BYTES = 256 << 20
_WORDS = {FileFormat.BINARY: "QNN context binary", FileFormat.DLC: "DLC"}


def name_manifest(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def save_with_manifest(artifact: Artifact, path: Path) -> None:
    digest, files = digest_file(artifact.path), {path: artifact.path}

    def name_file(stage: Stage) -> Stage:
        if stage.sha256 is None:
            return stage
        beside = path.with_name(f"{path.name}.stage{len(files)}.onnx")
        files[beside] = locate_stage(artifact.entry.folder, stage.sha256)
        return stage._replace(file=beside.name)

    graphs = tuple(graph.map_stages(name_file) for graph in artifact.manifest.graphs)
    text = replace(artifact.manifest, graphs=graphs, sha256=digest).to_text()
    earlier = _list_saved_stages(path)
    # All are written in full before any takes its place.
    with contextlib.ExitStack() as stack:
        description = stack.enter_context(replace_atomically(name_manifest(path)))
        description.write(text.encode())
        description.flush()
        for destination, original in files.items():
            copy_into(file := stack.enter_context(replace_atomically(destination)), original)
            file.flush()
    for stale in earlier - files.keys():
        stale.unlink(missing_ok=True)
    remember_sources(artifact, digest)


def _list_saved_stages(path: Path) -> set[Path]:
    """List the files that an earlier save to this path wrote for its stages, if still as saved."""
    beside = name_manifest(path)
    with contextlib.suppress(OSError, QairtError):
        if beside.stat().st_size <= _MAX_MANIFEST_BYTES:
            files = _find_stage_files(Manifest.from_text(beside.read_bytes(), beside.name), path)
            own = (file.name for file in files.values())
            return {path.with_name(name) for name in own if name.startswith(f"{path.name}.stage")}
    return set()


def save_ep_context(artifact: Artifact, path: Path) -> None:
    from qairt._compiler.storage.ep_context import serialize

    data, digest = serialize(artifact)
    write_atomically(path, data)
    remember_sources(artifact, digest)


def save_onnx(source: Source, path: Path) -> None:
    """Write one file, or past ONNX's 2 GB, the graph with its weights in `<name>.data`."""
    import onnx_ir as ir

    from qairt._frontends.onnx_reader import relocate_tensors

    source = replace(source.as_written or source, name=source.name)
    model = load_graph(source)
    model.graph.name = source.name
    with contextlib.ExitStack() as stack:
        graph = stack.enter_context(replace_atomically(path))
        if sum(file.stat().st_size for file in source.companions) > _MAX_INLINE_BYTES:
            weights = path.with_name(f"{path.name}.data")
            copy_into(stack.enter_context(replace_atomically(weights)), source.companions[0])
            relocate_tensors(model, lambda _: weights)
        else:
            ir.external_data.load_to_model(model)
        graph.write(ir.to_proto(model).SerializeToString())
        graph.flush()


def load_native(path: Path, format: FileFormat) -> Artifact:
    """Load a binary or a DLC, with the manifest beside it if there is one."""
    digest, text, beside = digest_file(path), None, name_manifest(path)
    if beside.is_file():
        if beside.stat().st_size > _MAX_MANIFEST_BYTES:
            raise ArgumentError(f"Damaged file: {beside} is too large to be a manifest.")
        text = beside.read_bytes()

    def build(folder: Path) -> dict[str, Any]:
        copy = folder / format.value
        shutil.copyfile(path, copy)
        if text is None:
            return make_facts(format, _read_manifest(copy, format, path))
        manifest = Manifest.from_text(text, repr(str(beside)))
        if manifest.sha256 != compute_digest(copy):
            raise ArgumentError(
                f"Damaged file: {str(path)!r} ({copy.stat().st_size} bytes) does not match the "
                f"checksum in {beside.name}. Copy both files again, or compile the model again. "
                f"If the file was replaced on purpose, delete {beside.name}."
            )
        for digest, file in _find_stage_files(manifest, path).items():
            shutil.copyfile(file, locate_stage(folder, digest))
        return make_facts(format, manifest)

    key = make_key("load", format, digest, text and digest_bytes(text))
    artifact = _make_artifact(path, find_or_build(key, build))
    # A hit in the cache must not hide that a copy of the folder is incomplete.
    _find_stage_files(artifact.manifest, path)
    graphs = artifact.manifest.graphs
    is_bare_dlc = format is FileFormat.DLC and text is None
    if is_bare_dlc and len(graphs) == 1 and graphs[0].name.startswith("QNNEx"):
        # ONNX Runtime names a graph by a hash, which would then be the binary's name for it too.
        renamed = replace(artifact.manifest, graphs=(replace(graphs[0], name=path.stem),))
        return replace(artifact, manifest=renamed)
    return replace(artifact, name=graphs[0].name) if text and len(graphs) == 1 else artifact


def _find_stage_files(manifest: Manifest, path: Path) -> dict[str, Path]:
    """Find the stages' files beside a binary, by digest."""
    stages = (stage for graph in manifest.graphs for stage in graph.stages)
    files = {stage.sha256: find_beside(path, stage.file or "") for stage in stages if stage.sha256}
    for digest, file in files.items():
        if digest_file(file) != digest:
            raise ArgumentError(
                f"Damaged file: {str(file)!r}, a stage of {path.name}, does not match the checksum "
                f"in {name_manifest(path).name}. Copy it again, or compile the model again."
            )
    return files


def load_ep_context(file: OnnxFile) -> Artifact:
    def build(folder: Path) -> dict[str, Any]:
        from qairt._compiler.storage.ep_context import unpack

        return unpack(
            file, folder, lambda binary: _read_manifest(binary, FileFormat.BINARY, file.path)
        )

    entry = find_or_build(make_key("load", file.content_key, file.path.stem), build)
    artifact = _make_artifact(file.path, entry)
    return replace(artifact, name=artifact.manifest.graphs[0].name)


def _make_artifact(path: Path, entry: Entry) -> Artifact:
    artifact = replace(Artifact.from_entry(path.stem, entry), folder=path.absolute().parent)
    return artifact if artifact.manifest.sha256 else replace(artifact, unchecked=repr(str(path)))


def _read_manifest(copy: Path, format: FileFormat, path: os.PathLike[str]) -> Manifest:
    """Make a manifest from the file's own metadata."""
    try:
        described = describe(copy, format)
        if not described.graphs:
            raise ExecutionError("it holds no graph")
    except ExecutionError as error:
        raise ArgumentError(
            f"Damaged file: {str(path)!r} ({copy.stat().st_size} bytes) is not a whole "
            f"{_WORDS[format]}, or is from a newer SDK. Copy it again, or compile the model again. "
            f"{error}"
        ) from error
    backend = HTP if described.backend_id is None else _BACKENDS_BY_ID.get(described.backend_id)
    if backend is None:
        raise ArgumentError(
            f"{str(path)!r} is for QNN backend number {described.backend_id}, which is none of "
            f"{', '.join(BACKENDS)}. Compile the model for one of these."
        )
    graphs = tuple(make_bare_manifest(graph, backend.narrow) for graph in described.graphs)
    tensors = [t for graph in graphs for t in (*graph.native.inputs, *graph.native.outputs)]
    return Manifest(
        backend,
        graphs,
        identify_chip(described.soc_model, described.arch),
        described.sdk_version,
        quantized=any(tensor.quantization for tensor in tensors),
        other_chips=tuple(filter(None, (identify_chip(*chip) for chip in described.other_chips))),
    )
