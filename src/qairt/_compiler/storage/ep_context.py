"""EPContext models: ONNX files that carry a context binary, for stock ONNX Runtime."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from qairt._compiler.artifact import Artifact, make_facts
from qairt._compiler.boundary import describe_graph
from qairt._compiler.lower.binding import limit_to_32_bits
from qairt._core.digests import digest_bytes
from qairt._core.errors import ArgumentError, UnsupportedError
from qairt._core.tensors import GraphSpec, TensorSpec
from qairt._formats.external_data import find_beside
from qairt._formats.manifest import Binding, GraphManifest, Manifest
from qairt._frontends.onnx_models import OnnxFile
from qairt._frontends.onnx_reader import MANIFEST_KEY, locate_binary, read_attributes
from qairt._protocol.options import FileFormat

_OPSET = 21
_GRAPH_KEY = "open-qairt.graph_sha256"
_MAX_BYTES = (1 << 31) - (64 << 20)


def serialize(artifact: Artifact) -> tuple[bytes, str]:
    """The model, and the digest that its manifest holds."""
    manifest = artifact.manifest
    if len(manifest.graphs) > 1 or not manifest.backend.per_chip:
        raise UnsupportedError(
            f"An EPContext model holds one graph for HTP, but {artifact.name!r} has "
            f"{len(manifest.graphs)} for {manifest.backend}. Save it as .bin."
        )
    if sum(path.stat().st_size for path in (artifact.path, *artifact.companions)) > _MAX_BYTES:
        raise UnsupportedError(
            f"{artifact.name!r} is larger than the 2 GB that an ONNX file holds. Save it as .bin."
        )
    if artifact.format is FileFormat.BINARY:
        binary = artifact.path.read_bytes()
        proto, digest = _wrap_binary(binary, manifest), digest_bytes(binary)
    else:
        proto = onnx.load(artifact.path)
        _embed_binaries(proto, artifact.path)
        digest = _digest_graph(proto)
    kept = {entry.key: entry.value for entry in proto.metadata_props}
    kept[_GRAPH_KEY] = _digest_graph(proto)
    helper.set_model_props(proto, kept | {MANIFEST_KEY: replace(manifest, sha256=digest).to_text()})
    return bytes(proto.SerializeToString()), digest


def _digest_graph(proto: onnx.ModelProto) -> str:
    return digest_bytes(proto.graph.SerializeToString())


def _embed_binaries(proto: onnx.ModelProto, path: Path) -> None:
    for node in proto.graph.node:
        if node.op_type == "EPContext" and (location := locate_binary(read_attributes(node))):
            for attribute in node.attribute:
                if attribute.name == "embed_mode":
                    attribute.i = 1
                elif attribute.name == "ep_cache_context":
                    attribute.s = find_beside(path, location).read_bytes()


class _Adapters:
    """Nodes that turn the source's tensors into the binary's and back, as the host would."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add(self, op_type: str, value: str, *constants: Any, **attributes: Any) -> str:
        name = f"{value}/{op_type}{len(self.nodes)}"
        names = [f"{name}.{index}" for index in range(len(constants))]
        self.constants += map(onnx.numpy_helper.from_array, map(np.asarray, constants), names)
        self.nodes.append(helper.make_node(op_type, [value, *names], [name], name, **attributes))
        return name

    def adapt(self, value: str, have: TensorSpec, want: TensorSpec, scale: float = 1.0) -> str:
        encoding = have.quantization or want.quantization
        if encoding and (have.dtype.kind == "f") != (want.dtype.kind == "f"):
            op_type = "QuantizeLinear" if have.dtype.kind == "f" else "DequantizeLinear"
            zero_point = np.array(-encoding.offset, encoding.dtype)
            value = self.add(op_type, value, np.float32(encoding.scale), zero_point)
        elif have.dtype != want.dtype:
            value = self.add("Cast", value, to=helper.np_dtype_to_tensor_dtype(want.dtype))
        if have.shape != want.shape:
            value = self.add("Reshape", value, np.array(want.fixed_shape, np.int64))
        return value if scale == 1 else self.add("Mul", value, np.array(scale, want.dtype))


def _make_value_info(name: str, tensor: TensorSpec) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(tensor.dtype)
    return helper.make_tensor_value_info(name, element, tensor.fixed_shape)


def _wrap_binary(binary: bytes, manifest: Manifest) -> onnx.ModelProto:
    """A graph with the source's inputs and outputs, in the source's order."""
    (graph,) = manifest.graphs
    native, adapters = graph.native, _Adapters()
    sources = {binding.native: binding.source for binding in graph.inputs}
    inputs = {adapters.adapt(sources[t.name].name, sources[t.name], t): t for t in native.inputs}
    before = len(adapters.nodes)

    given = {tensor.name: tensor for tensor in native.outputs}
    shown = [binding for binding in graph.outputs if not binding.debug_only]
    passed_through = {binding.source.name for binding in graph.inputs}
    computed = [binding for binding in shown if binding.source.name not in passed_through]
    direct = {b.native: b.source.name for b in computed if _needs_no_adapter(b, given)}
    names = {name: direct.get(name, f"{name}/native") for name in given}
    for binding in computed:
        source = binding.source
        if binding.native is None:
            values = np.array(binding.constant, source.dtype).reshape(source.fixed_shape)
            adapters.constants.append(onnx.numpy_helper.from_array(values, source.name))
        elif names[binding.native] != source.name:
            last = adapters.adapt(
                names[binding.native], given[binding.native], source, binding.scale
            )
            adapters.nodes.append(helper.make_node("Identity", [last], [source.name]))

    inner = inputs | {names[name]: tensor for name, tensor in given.items()}
    renamed = {name: tensor.name for name, tensor in inner.items() if name != tensor.name}
    context = helper.make_node(
        "EPContext",
        list(inputs),
        list(names.values()),
        native.name,
        domain="com.microsoft",
        embed_mode=1,
        ep_cache_context=binary,
        ep_sdk_version=f"v{manifest.sdk_version}",
        main_context=1,
        partition_name=native.name,
        source="QNNExecutionProvider",
        io_name_overrides="".join(f"{name}={own};" for name, own in renamed.items()) or None,
    )
    body = helper.make_graph(
        [*adapters.nodes[:before], context, *adapters.nodes[before:]],
        graph.name,
        [_make_value_info(binding.source.name, binding.source) for binding in graph.inputs],
        [_make_value_info(binding.source.name, binding.source) for binding in shown],
        adapters.constants,
        value_info=[_make_value_info(name, inner[name]) for name in renamed],
    )
    opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(body, opset_imports=opsets, ir_version=10, producer_name="open-qairt")


def _needs_no_adapter(binding: Binding, given: dict[str, TensorSpec]) -> bool:
    native, source = given.get(binding.native or ""), binding.source
    same = native is not None and (native.dtype, native.shape) == (source.dtype, source.shape)
    return same and binding.scale == 1


def unpack(file: OnnxFile, folder: Path, read_binary: Callable[[Path], Manifest]) -> dict[str, Any]:
    """Fill a cache entry from an EPContext model, ours or ONNX Runtime's."""
    proto = file.proto
    contexts = [read_attributes(node) for node in proto.graph.node if node.op_type == "EPContext"]
    for context in contexts:
        if b"QNN" not in context.get("source", b"QNN").upper():
            raise UnsupportedError(
                f"{file.origin} was compiled for {context['source'].decode(errors='replace')}, "
                "not for QNN. Run it in ONNX Runtime with that provider."
            )
    main = next((context for context in contexts if context.get("ep_cache_context")), None)
    binary = folder / FileFormat.BINARY.value
    if main is not None and (location := locate_binary(main)):
        shutil.copyfile(find_beside(file.path, location), binary)
    elif main is not None:
        binary.write_bytes(main["ep_cache_context"])

    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    if MANIFEST_KEY in metadata:
        manifest = Manifest.from_text(metadata[MANIFEST_KEY], f"the manifest in {file.origin}")
        # Only the binary of a pure model runs, so an edit of the nodes around it must not pass.
        if metadata.get(_GRAPH_KEY) != _digest_graph(proto):
            raise ArgumentError(
                f"Damaged file: {file.origin} does not match the checksum that it was saved with. "
                "Copy it again, or compile the model again. If it was edited on purpose, remove "
                f"its metadata {MANIFEST_KEY!r}."
            )
        if main is not None and manifest.sha256 == digest_bytes(main["ep_cache_context"]):
            return make_facts(FileFormat.BINARY, manifest)
    elif main is None:
        raise ArgumentError(f"Damaged file: {file.origin} has an EPContext node but no binary.")
    else:
        manifest = read_binary(binary)
        spec = describe_graph(ir.from_proto(proto), file.path.stem)
        others = [
            node.name or node.op_type for node in proto.graph.node if node.op_type != "EPContext"
        ]
        lone = len(proto.graph.node) == len(manifest.graphs) == 1
        if lone and not main.get("io_name_overrides"):
            return make_facts(
                FileFormat.BINARY, replace(manifest, graphs=(_reorder(manifest.graphs[0], spec),))
            )
        floats = GraphSpec(
            spec.name, *(_drop_quantization(side) for side in (spec.inputs, spec.outputs))
        )
        graph = GraphManifest.as_is(floats, cpu_nodes=tuple(others))
        manifest = replace(
            manifest, graphs=(replace(graph, inputs=limit_to_32_bits(graph.inputs, floats)),)
        )

    binary.unlink(missing_ok=True)
    onnx.load_external_data_for_model(proto, str(file.path.parent))
    _embed_binaries(proto, file.path)
    (folder / FileFormat.ONNX.value).write_bytes(proto.SerializeToString())
    return make_facts(FileFormat.ONNX, manifest)


def _drop_quantization(tensors: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
    return tuple(replace(tensor, quantization=None) for tensor in tensors)


def _reorder(graph: GraphManifest, spec: GraphSpec) -> GraphManifest:
    """The binary's graph under the ONNX model's name, with its order of tensors."""
    order = {tensor.name: index for index, tensor in enumerate((*spec.inputs, *spec.outputs))}
    inputs, outputs = (
        tuple(sorted(side, key=lambda binding: order.get(binding.source.name, len(order))))
        for side in (graph.inputs, graph.outputs)
    )
    return replace(graph, name=spec.name, inputs=inputs, outputs=outputs)
