"""`qairt.load`."""

import os

from qairt._compiler.conversion import OnnxFile, convert_file
from qairt._compiler.request import ConvertOptions
from qairt._compiler.storage import files as storage
from qairt._core.errors import ArgumentError
from qairt._protocol.options import FileFormat
from qairt.api._paths import as_path, readable_file
from qairt.api.compiled_model import CompiledModel
from qairt.api.model import Model


def load(path: str | os.PathLike[str]) -> Model | CompiledModel:
    """Open .onnx and .dlc as a `Model`; .bin and EPContext .onnx as a `CompiledModel`."""
    file = readable_file(as_path(path, "the path of a .bin, .dlc or .onnx file"))
    suffix = file.suffix.lower()
    if suffix == ".dlc":
        return Model._of(storage.load_native(file, FileFormat.DLC))
    if suffix == ".bin":
        return CompiledModel._of(storage.load_native(file, FileFormat.BINARY))
    if suffix != ".onnx":
        raise ArgumentError(
            f"Cannot load {str(file)!r}: its name ends in {suffix!r}. Expected .bin (a QNN context "
            "binary), .dlc or .onnx; export other models to ONNX first."
        )
    onnx_file = OnnxFile(file)
    if onnx_file.is_compiled:
        return CompiledModel._of(storage.load_ep_context(onnx_file))
    return Model._of(convert_file(onnx_file, ConvertOptions()))
