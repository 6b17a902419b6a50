"""The files in which an ONNX model keeps its weights."""

from pathlib import Path

from qairt._core.errors import ArgumentError

GRAPH_FILE = "model.onnx"
WEIGHTS_FILE = "weights.bin"


def find_beside(model: Path, location: str) -> Path:
    """A file that a model names, which must lie in the model's folder or below it."""
    path = model.parent / location
    # A model hub's cache links both the model and its data into one other folder.
    homes = (model.parent.resolve(), model.resolve().parent)
    climbs = Path(location).anchor or ".." in Path(location.replace("\\", "/")).parts
    if climbs or "\0" in location or not any(map(path.resolve().is_relative_to, homes)):
        raise ArgumentError(
            f"{str(model)!r} refers to {location!r}, which is outside its folder. Only files in "
            "that folder are read: save the model again with its data beside it."
        )
    if not path.is_file():
        raise ArgumentError(
            f"{str(model)!r} keeps data in {location!r}, but {path} does not exist. Copy that "
            "file along with the model."
        )
    return path
