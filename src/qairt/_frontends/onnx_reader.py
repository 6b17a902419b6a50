"""Reads a user's ONNX model, and refuses one that is damaged, too large or reaches outside."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common

from qairt._core.errors import ArgumentError
from qairt._core.tensors import format_shape
from qairt._formats.external_data import find_beside
from qairt._graph.graphs import get_name, get_spec

MAX_ELEMENTS = 1 << 34
MANIFEST_KEY = "open-qairt.manifest"
_BLOCKED_FOR_ONE_CPU = "com.microsoft.nchwc"
_LOOKALIKES = {
    b"PK": "a zip archive, such as a DLC or a PyTorch checkpoint; export a PyTorch model to ONNX",
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"<": "a web page; download the raw file",
    b"\x80": "a Python pickle; export the model to ONNX",
}

# It warns of harmless things, such as a context binary that is no UTF-8 text.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


def parse(data: bytes, origin: str) -> onnx.ModelProto:
    try:
        proto = onnx.load_model_from_string(data)
    except DecodeError:
        proto = onnx.ModelProto()
    if proto.graph.output and proto.opset_import:
        return proto
    found = next((kind for start, kind in _LOOKALIKES.items() if data.startswith(start)), None)
    if data[4:8] == b"ORTM":
        found = (
            "a model in ONNX Runtime's own .ort format, which cannot be turned back into ONNX; "
            "use the .onnx file that it was made from"
        )
    if found:
        raise ArgumentError(f"{origin} is not an ONNX model but {found}.")
    raise ArgumentError(
        f"Damaged file: {origin} ({len(data)} bytes) is not a whole ONNX model with a graph and "
        "outputs. Copy or export it again."
    )


def summarize(proto: onnx.ModelProto) -> dict[str, Any]:
    """List the other files that a model needs, and say whether it is an EPContext model."""
    bodies: list[onnx.GraphProto | onnx.FunctionProto] = [proto.graph, *proto.functions]
    files = {
        entry.value
        for body in bodies
        for tensor in _list_tensors(body)
        if tensor.data_location == onnx.TensorProto.EXTERNAL
        for entry in tensor.external_data
        if entry.key == "location"
    }
    contexts = [read_attributes(node) for node in proto.graph.node if node.op_type == "EPContext"]
    files |= {location for context in contexts if (location := locate_binary(context))}
    ours = any(entry.key == MANIFEST_KEY for entry in proto.metadata_props)
    return {"files": sorted(files), "compiled": bool(contexts) or ours}


def _list_tensors(body: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.TensorProto]:
    yield from body.initializer if isinstance(body, onnx.GraphProto) else ()
    for attribute in (attribute for node in body.node for attribute in node.attribute):
        yield from (attribute.t, *attribute.tensors)
        for graph in (attribute.g, *attribute.graphs):
            yield from _list_tensors(graph)


def read_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}


def locate_binary(context: Mapping[str, Any]) -> str | None:
    """Locate the file in which an EPContext node keeps its binary, unless it is embedded."""
    if context.get("embed_mode", 1) or not context.get("ep_cache_context"):
        return None
    return str(context["ep_cache_context"].decode(errors="replace"))


def relocate_tensors(model: ir.Model, locate: Callable[[ir.ExternalTensor], Path]) -> None:
    """Have each tensor whose data lies in a file name the file that `locate` gives for it."""

    def relocate(old: Any) -> Any:
        if not isinstance(old, ir.ExternalTensor):
            return old
        file, fields = locate(old), (old.offset, old.length, old.dtype)
        return ir.ExternalTensor(
            file.name, *fields, shape=old.shape, name=old.name or "", base_dir=file.parent
        )

    for body in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in (body, *body.subgraphs()):
            for value in graph.initializers.values():
                value.const_value = relocate(value.const_value)
        for node in body.all_nodes():
            for name, field in list(node.attributes.items()):
                if field.type == ir.AttributeType.TENSOR and not field.is_ref():
                    node.attributes[name] = ir.AttrTensor(name, relocate(field.value))
                elif field.type == ir.AttributeType.TENSORS and not field.is_ref():
                    node.attributes[name] = ir.AttrTensors(name, list(map(relocate, field.value)))


def deserialize(proto: onnx.ModelProto, path: Path | None, origin: str) -> ir.Model:
    """Give the graph with every node and value named. `path` is None for a model in memory."""
    try:
        model = ir.from_proto(proto)
    except (ir.serde.SerdeError, ValueError, TypeError) as error:
        raise ArgumentError(
            f"{origin} is not valid ONNX: {error.__cause__ or error}. Export it again."
        ) from error
    relocate_tensors(model, lambda tensor: _find_data_file(tensor, path, origin))
    # Old exporters list the weights among the inputs.
    common.RemoveInitializersFromInputsPass()(model)
    _name_nodes(model, {node.name for node in proto.graph.node})
    return complete_model(model, origin)


def complete_model(model: ir.Model, origin: str) -> ir.Model:
    """Make a graph's names unique, and refuse it unless it is whole and within the limits."""
    graph = model.graph
    common.NameFixPass()(model)
    _require_connected(graph, origin)
    _require_portable(graph, origin)
    for value in (*graph.inputs, *graph.outputs):
        if value.type is not None or value.is_graph_input():
            get_spec(value)
    require_within_limits(model, origin)
    return model


def _find_data_file(tensor: ir.ExternalTensor, path: Path | None, origin: str) -> Path:
    if path is None:
        raise ArgumentError(
            f"{origin} keeps {tensor.name!r} in the file {str(tensor.location)!r}, whose folder is "
            "unknown. Pass the model's path, or load it with its external data."
        )
    data = find_beside(path, str(tensor.location)).resolve()
    if (tensor.offset or 0) + tensor.nbytes > data.stat().st_size:
        raise ArgumentError(
            f"Damaged file: {data} has {data.stat().st_size} bytes, but {origin} expects "
            f"{tensor.name!r} to end at byte {(tensor.offset or 0) + tensor.nbytes}. Copy it again."
        )
    return data


def _name_nodes(model: ir.Model, given: set[str]) -> None:
    """Name unnamed nodes after their outputs: the IR's own names say nothing in an error."""
    for node in model.graph:
        if node.name not in given or not node.name:
            node.name = f"{node.op_type}_{next(filter(None, map(get_name, node.outputs)), '')}"


def _require_connected(graph: ir.Graph, origin: str) -> None:
    used = [value for node in graph.all_nodes() for value in node.inputs if value is not None]
    for value in (*used, *graph.outputs):
        if not (value.producer() or value.is_graph_input() or value.is_initializer()):
            raise ArgumentError(
                f"{origin} is not valid ONNX: nothing computes the tensor {value.name!r}. "
                "Export it again."
            )
    try:
        graph.sort()
    except ValueError:
        raise ArgumentError(f"{origin} is not valid ONNX: its graph has a cycle.") from None


def _require_portable(graph: ir.Graph, origin: str) -> None:
    for node in graph.all_nodes():
        if node.domain == _BLOCKED_FOR_ONE_CPU:
            raise ArgumentError(
                f"{origin} was optimized by ONNX Runtime for one kind of CPU: node {node.name!r} "
                f"is of the domain {node.domain}, whose weights are laid out for that CPU's "
                "vectors. Use the original model, or save it again with "
                "`graph_optimization_level=ORT_ENABLE_BASIC`."
            )


def require_within_limits(model: ir.Model, origin: str) -> None:
    graph = model.graph
    computed = (value for node in graph.all_nodes() for value in node.outputs)
    for value in (*graph.inputs, *graph.initializers.values(), *computed):
        sizes = [size for size in value.shape or () if isinstance(size, int)]
        if abs(math.prod(sizes)) > MAX_ELEMENTS:
            raise ArgumentError(
                f"Tensor {value.name!r} of {origin} has the shape {format_shape(tuple(sizes))}, "
                f"more than the limit of {MAX_ELEMENTS:,} elements. Check the dimensions given."
            )
