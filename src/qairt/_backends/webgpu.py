"""Keeps a model away from a fault in ONNX Runtime's WebGPU provider."""

from pathlib import Path
from typing import Any

from qairt._compiler.conversion import load_graph
from qairt._compiler.source import Source
from qairt._core.cache import cached, key_of


def safe_options(source: Source) -> dict[str, str]:
    """Provider options under which this model's results are right.

    In its default and faster layout, NHWC, the provider gets a Conv wrong when the input channels
    are a multiple of 3 but not of 4, except for 3 itself.
    """

    def build(_: Path) -> dict[str, Any]:
        from qairt._graph.graphs import infer_shapes

        model = load_graph(source)
        infer_shapes(model)
        filters = [node.inputs[1] for node in model.graph.all_nodes() if node.op_type == "Conv"]
        channels = [value.shape[1] if value and value.shape else None for value in filters]
        return {"affected": any(map(_is_affected, channels))}

    affected = cached(key_of("webgpu", source.key), build).facts["affected"]
    return {"preferredLayout": "NCHW"} if affected else {}


def _is_affected(channels: object) -> bool:
    return not isinstance(channels, int) or (channels > 3 and channels % 12 in (3, 6, 9))
