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
from onnx_ir.passes import common

from qairt._compiler.artifact import Artifact, make_facts
from qairt._compiler.boundary import describe_graph
from qairt._compiler.description import list_stages
from qairt._compiler.lower.binding import limit_to_32_bits
from qairt._compiler.stages.files import locate_stage, write_stage
from qairt._core.digests import digest_bytes
from qairt._core.errors import ArgumentError, UnsupportedError
from qairt._core.tensors import GraphSpec, TensorSpec
from qairt._formats.external_data import find_beside
from qairt._formats.manifest import GraphManifest, Manifest, Stage
from qairt._frontends.onnx_models import OnnxFile
from qairt._frontends.onnx_reader import MANIFEST_KEY, locate_binary, read_attributes
from qairt._graph.builder import Builder, Tensor
from qairt._graph.graphs import MICROSOFT, get_name
from qairt._graph.rounding import add_quantizer
from qairt._graph.subgraphs import extract
from qairt._protocol.options import FileFormat

_OPSET = 21
_GRAPH_KEY = "open-qairt.graph_sha256"
_MAX_BYTES = (1 << 31) - (64 << 20)


def serialize(artifact: Artifact) -> tuple[bytes, str]:
    """Serialize the model, and give the digest that its manifest holds."""
    manifest = artifact.manifest
    if len(manifest.graphs) > 1 or not manifest.backend.per_chip:
        raise UnsupportedError(
            f"An EPContext model holds one graph for HTP, but {artifact.name!r} has "
            f"{len(manifest.graphs)} for {manifest.backend}. Save it as .bin."
        )
    stages = manifest.graphs[0].stages
    if any(stage.kind == "npu" and stage.sha256 for stage in stages):
        raise UnsupportedError(
            f"{artifact.name!r} has a stage for the NPU whose shapes depend on the data, which "
            "stock ONNX Runtime would run on the CPU. Save it as .bin."
        )
    files = [locate_stage(artifact.entry.folder, stage.sha256) for stage in stages if stage.sha256]
    if (
        sum(path.stat().st_size for path in (artifact.path, *artifact.companions, *files))
        > _MAX_BYTES
    ):
        raise UnsupportedError(
            f"{artifact.name!r} is larger than the 2 GB that an ONNX file holds. Save it as .bin."
        )
    if artifact.format is FileFormat.BINARY:
        binary = artifact.path.read_bytes()
        proto, digest = _wrap_binary(binary, artifact), digest_bytes(binary)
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


def _adapt(x: Tensor, have: TensorSpec, want: TensorSpec) -> Tensor:
    """Turn one of the source's tensors into the binary's, or back, as the host would."""
    encoding = have.quantization or want.quantization
    if encoding and x.is_float != (want.dtype.kind == "f"):
        x = add_quantizer("QuantizeLinear" if x.is_float else "DequantizeLinear", x, encoding)
    return x.cast(want.dtype).reshape(*want.fixed_shape)


def _declare(op: Builder, name: str, tensor: TensorSpec) -> Tensor:
    return Tensor(op, ir.val(name, ir.DataType.from_numpy(tensor.dtype), tensor.fixed_shape))


def _wrap_binary(binary: bytes, artifact: Artifact) -> onnx.ModelProto:
    """Make a graph with the source's inputs and outputs, in the source's order."""
    (graph,), version = artifact.manifest.graphs, artifact.manifest.sdk_version
    files = {
        stage.sha256: ir.load(locate_stage(artifact.entry.folder, stage.sha256))
        for stage in graph.stages
        if stage.sha256
    }
    opsets = {domain: n for part in files.values() for domain, n in part.opset_imports.items()}
    body = ir.Graph([], [], nodes=[], opset_imports=opsets or {"": _OPSET}, name=graph.name)
    model = ir.Model(body, ir_version=10, producer_name="open-qairt")
    op = Builder(model, ir.val(graph.name))
    outer = {tensor.name: _declare(op, tensor.name, tensor) for tensor in graph.spec.inputs}
    body.inputs.extend(x.value for x in outer.values())
    natives: dict[str, GraphSpec] = {}
    for stage in list_stages(graph):
        if stage.sha256:
            _add_nodes(op, files[stage.sha256], outer)
        else:
            natives[stage.graphs[0].native.name] = stage.graphs[0].native
            _add_context(op, stage.graphs[0], outer)
    body.outputs.extend(outer[tensor.name].value for tensor in graph.spec.outputs)
    # ONNX Runtime aborts on a result that nothing takes: a layer's, or the copy of an input.
    results = [y for node in body if node.op_type == "EPContext" for y in node.outputs]
    body.outputs.extend([y for y in results if not (y.uses() or y.is_graph_output())])
    # Stages have copies of the constants that they share.
    common.NameFixPass()(model)

    # The attributes go into the proto, since onnx-ir takes a string of bytes for a mistake.
    proto = ir.to_proto(model)
    contexts = (node for node in proto.graph.node if node.op_type == "EPContext")
    for index, (context, native) in enumerate(zip(contexts, natives.values(), strict=True)):
        names = zip([*context.input, *context.output], native.inputs + native.outputs, strict=True)
        fields = {
            "embed_mode": 1,
            "ep_cache_context": None if index else binary,
            "ep_sdk_version": f"v{version}",
            "io_name_overrides": "".join(f"{n}={t.name};" for n, t in names if n != t.name) or None,
            "is_multi_soc_ep_context": 1 if artifact.manifest.other_chips else None,
            "main_context": int(index == 0),
            "partition_name": native.name,
            "source": "QNNExecutionProvider",
        }
        given = ((name, value) for name, value in fields.items() if value is not None)
        context.attribute.extend(helper.make_attribute(*item) for item in given)
    return proto


def _add_context(op: Builder, graph: GraphManifest, outer: dict[str, Tensor]) -> None:
    """Add the node for one graph of the binary, and put its results into `outer`."""
    native, sources = graph.native, {binding.native: binding.source for binding in graph.inputs}
    fed = [_adapt(outer[sources[t.name].name], sources[t.name], t).value for t in native.inputs]
    given = {t.name: (_declare(op, f"{t.name}/native", t), t) for t in native.outputs}
    results = [y.value for y, _ in given.values()]
    op.nodes.append(ir.Node(MICROSOFT, "EPContext", fed, outputs=results, name=native.name))
    op.commit()
    for binding in graph.outputs:
        source = binding.source
        if binding.debug_only or source.name in outer:
            continue
        if binding.native is None:
            y = op.constant(np.array(binding.constant, source.dtype).reshape(source.fixed_shape))
        else:
            y = _adapt(*given[binding.native], source) * binding.scale
        outer[source.name] = op("Identity", y) if y in outer.values() else y
        outer[source.name].insert().name = source.name


def _add_nodes(op: Builder, stage: ir.Model, outer: dict[str, Tensor]) -> None:
    """Move a stage's nodes into the graph, and put its results into `outer`."""
    graph, body = stage.graph, op.model.graph
    outputs, nodes, weights = list(graph.outputs), list(graph), list(graph.initializers.values())
    for value in graph.inputs:
        value.replace_all_uses_with(outer[get_name(value)].value)
    graph.outputs.clear()
    graph.initializers.clear()
    graph.remove(nodes)
    for value in weights:
        while value.name in body.initializers:
            value.name = f"{value.name}_"
        body.register_initializer(value)
    body.extend(nodes)
    op.model.functions.update(stage.functions)
    outer |= {get_name(value): Tensor(op, value) for value in outputs}


def _take_stages_out(proto: onnx.ModelProto, manifest: Manifest, folder: Path) -> Manifest:
    """Write the stages that are plain nodes of an EPContext model as files of their own."""

    def take_out(stage: Stage) -> Stage:
        if stage.sha256 is None:
            return stage
        model = ir.from_proto(proto)
        model.metadata_props.clear()
        extract(model, stage.inputs, stage.outputs)
        return stage._replace(sha256=write_stage(ir.to_proto(model).SerializeToString(), folder))

    return replace(manifest, graphs=tuple(g.map_stages(take_out) for g in manifest.graphs))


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
            return make_facts(FileFormat.BINARY, _take_stages_out(proto, manifest, folder))
    elif main is None:
        raise ArgumentError(f"Damaged file: {file.origin} has an EPContext node but no binary.")
    else:
        manifest, nodes = read_binary(binary), proto.graph.node
        spec = describe_graph(ir.from_proto(proto), file.path.stem)
        if len(nodes) == len(manifest.graphs) == 1 and not main.get("io_name_overrides"):
            graph = _reorder(manifest.graphs[0], spec)
            return make_facts(FileFormat.BINARY, replace(manifest, graphs=(graph,)))
        others = [node.name or node.op_type for node in nodes if node.op_type != "EPContext"]
        manifest = replace(manifest, graphs=(_describe_mixed(spec, others),))

    binary.unlink(missing_ok=True)
    onnx.load_external_data_for_model(proto, str(file.path.parent))
    _embed_binaries(proto, file.path)
    (folder / FileFormat.ONNX.value).write_bytes(proto.SerializeToString())
    return make_facts(FileFormat.ONNX, manifest)


def _describe_mixed(spec: GraphSpec, cpu_nodes: list[str]) -> GraphManifest:
    """Describe a model that ONNX Runtime runs whole, so that its quantizers stay inside."""
    sides = (spec.inputs, spec.outputs)
    inputs, outputs = (tuple(replace(t, quantization=None) for t in side) for side in sides)
    graph = GraphManifest.as_is(GraphSpec(spec.name, inputs, outputs), cpu_nodes=tuple(cpu_nodes))
    return replace(graph, inputs=limit_to_32_bits(graph.inputs, spec))


def _reorder(graph: GraphManifest, spec: GraphSpec) -> GraphManifest:
    """Give the binary's graph under the ONNX model's name, with its order of tensors."""
    order = {tensor.name: index for index, tensor in enumerate((*spec.inputs, *spec.outputs))}
    inputs, outputs = (
        tuple(sorted(side, key=lambda binding: order.get(binding.source.name, len(order))))
        for side in (graph.inputs, graph.outputs)
    )
    return replace(graph, name=spec.name, inputs=inputs, outputs=outputs)
