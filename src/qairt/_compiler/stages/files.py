"""The ONNX files of the stages that a binary does not hold. In the cache, a digest names each."""

from dataclasses import replace
from pathlib import Path

from qairt._compiler.conversion import convert_model, load_graph
from qairt._compiler.request import ConvertOptions
from qairt._compiler.source import Source
from qairt._core.digests import digest_bytes
from qairt._core.errors import UnsupportedError
from qairt._frontends.onnx_models import OnnxFile

_MAX_BYTES = (1 << 31) - (64 << 20)


def locate_stage(folder: Path, sha256: str) -> Path:
    return folder / f"stage-{digest_bytes(sha256.encode())[:16]}.onnx"


def open_stage(folder: Path, sha256: str, name: str) -> Source:
    file = OnnxFile(locate_stage(folder, sha256))
    return replace(convert_model(file, ConvertOptions()), name=name)


def write_stage(data: bytes, folder: Path) -> str:
    """Write a stage into a cache entry, and give its digest."""
    locate_stage(folder, digest := digest_bytes(data)).write_bytes(data)
    return digest


def store_stage(stage: Source, folder: Path) -> str:
    import onnx_ir as ir

    if sum(path.stat().st_size for path in stage.companions) > _MAX_BYTES:
        raise UnsupportedError(
            f"The stage {stage.name!r} has over 2 GB of weights, more than its ONNX file holds. "
            "Split the model with start_at and end_at."
        )
    model = ir.external_data.load_to_model(load_graph(stage))
    model.graph.name = stage.name
    return write_stage(ir.to_proto(model).SerializeToString(), folder)
