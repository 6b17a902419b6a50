"""`qairt.load`."""

import os

from qairt._compiler.artifact import Artifact
from qairt._core.preprocess import ImagePreprocess
from qairt.api._opening import open_file
from qairt.api.compiled_model import CompiledModel
from qairt.api.model import Model


def load(
    path: str | os.PathLike[str], *, preprocess: ImagePreprocess | None = None
) -> Model | CompiledModel:
    """Open a saved model.

    Args:
        path: An .onnx, .tflite, .pt2, .dlc or .bin file. A manifest beside it is read too.
        preprocess: How pictures become its input, in place of what the file remembers.

    Returns:
        A `CompiledModel` for a .bin or an EPContext .onnx, and else a `Model`.

    Raises:
        QairtError: The file is missing, damaged or of another kind.
    """
    model = open_file(path, preprocess)
    is_compiled = isinstance(model, Artifact) and model.is_compiled
    return CompiledModel._wrap(model) if is_compiled else Model._wrap(model)
