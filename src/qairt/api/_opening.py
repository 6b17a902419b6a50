"""Opens a file of any kind that `qairt.load` takes."""

import os
from dataclasses import replace

from qairt._compiler.artifact import AnyModel, Artifact
from qairt._compiler.conversion import convert_model
from qairt._compiler.request import ConvertOptions
from qairt._compiler.storage import files as storage
from qairt._core.errors import ArgumentError
from qairt._core.paths import as_path, require_readable
from qairt._core.preprocess import ImagePreprocess
from qairt._formats.manifest import GraphManifest
from qairt._formats.pictures import list_picture_inputs
from qairt._frontends.interface import Examples
from qairt._frontends.onnx_models import OnnxFile
from qairt._frontends.selection import PYTORCH_SUFFIXES, identify_pytorch_file, select_frontend
from qairt._protocol.options import FileFormat


def open_file(path: str | os.PathLike[str], preprocess: ImagePreprocess | None = None) -> AnyModel:
    model = _open(path, preprocess)
    if preprocess is None or not isinstance(model, Artifact):
        return model

    def prepare(graph: GraphManifest) -> GraphManifest:
        names = list_picture_inputs(graph.spec.inputs, preprocess)
        inputs = (
            b._replace(source=replace(b.source, preprocess=preprocess))
            if b.source.name in names
            else b
            for b in graph.inputs
        )
        return replace(graph, inputs=tuple(inputs))

    graphs = tuple(map(prepare, model.manifest.graphs))
    return replace(model, manifest=replace(model.manifest, graphs=graphs))


def _open(path: str | os.PathLike[str], preprocess: ImagePreprocess | None) -> AnyModel:
    file = require_readable(as_path(path, "the path of a .bin, .dlc or .onnx file"))
    suffix = file.suffix.lower()
    if suffix == ".dlc":
        return storage.load_native(file, FileFormat.DLC)
    # Hugging Face names its checkpoints .bin too.
    if suffix == ".bin" and identify_pytorch_file(file) is None:
        return storage.load_native(file, FileFormat.BINARY)
    if (
        suffix not in (".onnx", ".ort", ".tflite", *PYTORCH_SUFFIXES)
        and identify_pytorch_file(file) is None
    ):
        raise ArgumentError(
            f"Cannot load {str(file)!r}: its name ends in {suffix!r}. Expected .bin (a QNN context "
            "binary), .dlc, .onnx, .tflite or .pt2; export other models to ONNX first."
        )
    frontend = select_frontend(file, Examples())
    if isinstance(frontend, OnnxFile) and frontend.is_compiled:
        return storage.load_ep_context(frontend)
    return convert_model(frontend, ConvertOptions(preprocess=preprocess))
