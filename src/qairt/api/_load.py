"""`qairt.load`."""

import os

from qairt._compiler.conversion import convert_model
from qairt._compiler.request import ConvertOptions
from qairt._compiler.storage import files as storage
from qairt._core.errors import ArgumentError
from qairt._core.paths import as_path, require_readable
from qairt._frontends.onnx_models import OnnxFile
from qairt._protocol.options import FileFormat
from qairt.api.compiled_model import CompiledModel
from qairt.api.model import Model


def load(path: str | os.PathLike[str]) -> Model | CompiledModel:
    """Open a saved model.

    Args:
        path: An .onnx, .dlc or .bin file. A manifest beside it is read too.

    Returns:
        A `CompiledModel` for a .bin or an EPContext .onnx, and else a `Model`.

    Raises:
        QairtError: The file is missing, damaged or of another kind.
    """
    file = require_readable(as_path(path, "the path of a .bin, .dlc or .onnx file"))
    suffix = file.suffix.lower()
    if suffix == ".dlc":
        return Model._wrap(storage.load_native(file, FileFormat.DLC))
    if suffix == ".bin":
        return CompiledModel._wrap(storage.load_native(file, FileFormat.BINARY))
    if suffix not in (".onnx", ".ort"):  # The reader says what an .ort file is.
        raise ArgumentError(
            f"Cannot load {str(file)!r}: its name ends in {suffix!r}. Expected .bin (a QNN context "
            "binary), .dlc or .onnx; export other models to ONNX first."
        )
    onnx_file = OnnxFile(file)
    if onnx_file.is_compiled:
        return CompiledModel._wrap(storage.load_ep_context(onnx_file))
    return Model._wrap(convert_model(onnx_file, ConvertOptions()))
