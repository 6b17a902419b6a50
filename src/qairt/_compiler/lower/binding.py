"""Ties manifests to the graphs that QNN has really built, as the worker describes them."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qairt._compiler.lower.costs import read_cost
from qairt._compiler.request import CompileOptions
from qairt._core.errors import CompileError
from qairt._core.findings import InputLimit
from qairt._core.source_map import Node, SourceMap
from qairt._core.tensors import GraphSpec, Quantization, TensorSpec
from qairt._formats.manifest import Binding, GraphManifest, source_map_to_json
from qairt._protocol.messages import GraphDescription, TensorInfo

_INT32 = np.iinfo(np.int32)
_INT64_ON_HTP = InputLimit(_INT32.min, _INT32.max, "the NPU computes int64 in 32 bits")


def _make_tensor_spec(info: TensorInfo) -> TensorSpec:
    dtype = np.dtype(info.dtype)
    encoding = None if info.scale is None else Quantization(info.scale, info.offset, dtype)
    return TensorSpec(info.name, info.shape, dtype, encoding, optional=info.optional)


def _make_graph_spec(graph: GraphDescription) -> GraphSpec:
    sides = (tuple(map(_make_tensor_spec, side)) for side in (graph.inputs, graph.outputs))
    return GraphSpec(graph.name, *sides)


def make_bare_manifest(described: GraphDescription, on_htp: bool) -> GraphManifest:
    """Make the manifest of a graph that came with none."""
    spec = _make_graph_spec(described)
    graph = GraphManifest.as_is(spec, settings=described.settings)
    if described.nodes is not None:
        nodes = map(Node._make, described.nodes)
        own = SourceMap.from_source(nodes, (tensor.name for tensor in spec.inputs))
        graph = replace(graph, stored_map=source_map_to_json(own))
    return replace(graph, inputs=limit_to_32_bits(graph.inputs, spec)) if on_htp else graph


def limit_to_32_bits(inputs: Sequence[Binding], native: GraphSpec) -> tuple[Binding, ...]:
    wide = {tensor.name for tensor in native.inputs if tensor.dtype == np.int64}
    return tuple(
        b._replace(limit=_INT64_ON_HTP) if b.native in wide and b.limit is None else b
        for b in inputs
    )


def bind_to_built(
    graph: GraphManifest, described: GraphDescription, options: CompileOptions
) -> GraphManifest:
    """Tie the bindings to the tensors that QNN really has."""
    native = _make_graph_spec(described)
    taken = {tensor.name for tensor in native.inputs}
    inputs = [b if b.native in taken else b._replace(native=None) for b in graph.inputs]
    given = {tensor.name: tensor for tensor in native.outputs}
    outputs = []
    for binding in graph.outputs:
        tensor = given.get(binding.native or "")
        if binding.native is not None and tensor is None:
            if binding.debug_only:
                continue
            raise _make_binding_error(graph, binding.source.name, "is missing from")
        if tensor is not None and not binding.source.is_fixed:
            binding = binding._replace(source=replace(binding.source, shape=tensor.shape))
        if tensor and math.prod(tensor.fixed_shape) != math.prod(binding.source.fixed_shape):
            raise _make_binding_error(graph, binding.source.name, f"has become {tensor} in")
        outputs.append(binding)
    if strays := taken - {binding.native for binding in inputs}:
        raise _make_binding_error(graph, min(strays), "has appeared as an input of")
    bound = {binding.native for binding in outputs}
    extra = [b for b in GraphManifest.as_is(native).outputs if b.native not in bound]
    outputs += [binding._replace(debug_only=options.debug) for binding in extra]

    given_settings = (g._asdict() for g in options.engine.graphs if g.name == graph.name)
    asked = {k: v for each in given_settings for k, v in each.items() if isinstance(v, int)}
    source_map = graph.source_map
    if source_map is not None and described.nodes is not None:
        nodes = list(map(Node._make, described.nodes))
        if [node.name for node in nodes] != [node.name for node in source_map.graph]:
            source_map = source_map.follow(nodes, taken)
    return replace(
        graph,
        inputs=limit_to_32_bits(inputs, native) if options.backend.narrow else tuple(inputs),
        outputs=tuple(outputs),
        native=native,
        settings=asked | described.settings,
        stored_map=source_map_to_json(source_map) if source_map else None,
        cost=read_cost(described.costs, source_map),
    )


def _make_binding_error(graph: GraphManifest, tensor: str, fate: str) -> CompileError:
    return CompileError(
        f"Cannot compile {graph.name!r}: its tensor {tensor!r} {fate} the lowered graph. Run the "
        "model with backend='CPU', and report this to open-qairt."
    )
