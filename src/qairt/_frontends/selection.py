"""Chooses the front end for a user's model. Nothing here imports or unpickles anything."""

import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from qairt._core.errors import ArgumentError, UnsupportedError
from qairt._core.paths import as_path, require_readable
from qairt._frontends.interface import Examples, Frontend
from qairt._frontends.onnx_models import OnnxFile, OnnxProto
from qairt._frontends.tflite.file import TfliteFile

_EXPECTED = "the path of a model, an onnx.ModelProto, a torch.nn.Module or an ExportedProgram"
PYTORCH_SUFFIXES = (".pt", ".pt2", ".pth", ".ckpt", ".torchscript", ".safetensors")


def select_frontend(model: Any, examples: Examples) -> Frontend:
    # Without a library loaded, the argument is none of its models.
    if (onnx := sys.modules.get("onnx")) and isinstance(model, onnx.ModelProto):
        return OnnxProto(model)
    torch = sys.modules.get("torch")
    if torch and isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        from qairt._frontends.pytorch.models import open_object

        return open_object(model, examples)
    path = require_readable(as_path(model, _EXPECTED))
    if _is_tflite(path):
        return open_graph_file(path, examples)
    if (kind := identify_pytorch_file(path)) is not None:
        try:
            from qairt._frontends.pytorch import models
        except ImportError as error:
            raise UnsupportedError(
                f"{str(path)!r} is a PyTorch model, which needs PyTorch ({error}). Install it "
                "with: pip install 'open-qairt[torch]'"
            ) from None
        return models.ProgramFile(path) if kind == "pt2" else models.ScriptFile(path, examples)
    if path.suffix.lower() in (".bin", ".dlc"):
        raise ArgumentError(f"{str(path)!r} is already converted. Open it with `qairt.load`.")
    if path.suffix.lower() == ".tflite":
        raise ArgumentError(
            f"Damaged file: {str(path)!r} ({path.stat().st_size} bytes) does not start as a TFLite "
            "model does. Download it again; from Git LFS, with `git lfs pull`."
        )
    return OnnxFile(path)


def open_graph_file(path: Path, examples: Examples) -> Frontend:
    """Open a TFLite or ONNX file, neither of which holds code."""
    if not _is_tflite(path):
        return OnnxFile(path)
    if find_spec("ai_edge_litert") is None:
        raise UnsupportedError(
            f"{str(path)!r} is a TFLite model, which needs LiteRT. Install it with: "
            "pip install 'open-qairt[tflite]'"
        )
    return TfliteFile(path, examples)


def _is_tflite(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(8)[4:] == b"TFL3"


def identify_pytorch_file(path: Path) -> str | None:
    """Tell "pt2" from "torchscript" by the archive's names, and refuse a file without a graph."""
    with path.open("rb") as file:
        start = file.read(9)
    names = _list_archive(path) if start.startswith(b"PK") else set()
    if "archive_format" in names or "serialized_exported_program.json" in names:
        return "pt2"
    if "constants.pkl" in names:
        return "torchscript"
    is_named_so = path.suffix.lower() in PYTORCH_SUFFIXES
    is_weights = start.startswith(b"\x80") or start[8:] == b"{"
    if "data.pkl" in names or (is_named_so and is_weights):
        raise ArgumentError(
            f"{str(path)!r} is a PyTorch checkpoint: it has weights, but no graph, and it was not "
            "opened. Build the module in Python and load the weights into it. Then pass the "
            "module to `qairt.convert`, or write a .pt2 with torch.export.save."
        )
    if is_named_so:
        raise ArgumentError(
            f"Damaged file: {str(path)!r} ({path.stat().st_size} bytes) is not a whole .pt2 or "
            "TorchScript archive. Copy or export it again."
        )
    return None


def _list_archive(path: Path) -> set[str]:
    """List the files below an archive's top folder; none if it is damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return set()
    # In a file that was cut short, zipfile may find an archive that this one holds.
    is_whole = any(entry.header_offset == 0 for entry in entries)
    return {entry.filename.partition("/")[2] or entry.filename for entry in entries if is_whole}
