"""Ties manifests to the graphs that QNN has really built, as the worker describes them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qairt._compiler.request import CompileOptions
from qairt._core.errors import CompileError
from qairt._core.findings import InputLimit
from qairt._core.source_map import Node, SourceMap
from qairt._core.tensors import GraphSpec, Quantization, TensorSpec
from qairt._formats.manifest import Binding, GraphManifest, source_map_to_json
from qairt._worker.qnn.abi import TensorInfo

_INT32 = np.iinfo(np.int32)
_INT64_ON_HTP = InputLimit(_INT32.min, _INT32.max, "the NPU computes int64 in 32 bits")


def described_graph(described: Mapping[str, Any]) -> GraphSpec:
    """A graph as the worker reports it."""

    def tensors(entries: Sequence[Sequence[Any]]) -> tuple[TensorSpec, ...]:
        specs = []
        for info in (TensorInfo(*entry) for entry in entries):
            dtype = np.dtype(info.dtype)
            spec = TensorSpec(info.name, tuple(info.shape), dtype, optional=info.optional)
            if info.scale is not None:
                spec = replace(spec, quantization=Quantization(info.scale, info.offset, dtype))
            specs.append(spec)
        return tuple(specs)

    return GraphSpec(described["name"], tensors(described["inputs"]), tensors(described["outputs"]))


def bare_graph(described: Mapping[str, Any], on_htp: bool) -> GraphManifest:
    """The manifest of a graph that came with none."""
    spec = described_graph(described)
    graph = GraphManifest.as_is(spec, settings=described["settings"])
    if "nodes" in described:
        own = SourceMap.of_source(_nodes_of(described), (tensor.name for tensor in spec.inputs))
        graph = replace(graph, stored_map=source_map_to_json(own))
    return replace(graph, inputs=within_32_bits(graph.inputs, spec)) if on_htp else graph


def _nodes_of(described: Mapping[str, Any]) -> list[Node]:
    return [Node(name, op, tuple(ins), tuple(outs)) for name, op, ins, outs in described["nodes"]]


def within_32_bits(inputs: Sequence[Binding], native: GraphSpec) -> tuple[Binding, ...]:
    wide = {tensor.name for tensor in native.inputs if tensor.dtype == np.int64}
    return tuple(
        b._replace(limit=_INT64_ON_HTP) if b.native in wide and b.limit is None else b
        for b in inputs
    )


def as_built(
    graph: GraphManifest, described: Mapping[str, Any], options: CompileOptions
) -> GraphManifest:
    """Tie the bindings to the tensors that QNN really has."""
    native = described_graph(described)
    taken = {tensor.name for tensor in native.inputs}
    inputs = [b if b.native in taken else b._replace(native=None) for b in graph.inputs]
    given = {tensor.name: tensor for tensor in native.outputs}
    outputs = []
    for binding in graph.outputs:
        tensor = given.get(binding.native or "")
        if binding.native is not None and tensor is None:
            if binding.debug_only:
                continue
            raise _lost_tensor(graph, binding.source.name, "is missing from")
        if tensor is not None and not binding.source.is_fixed:
            binding = binding._replace(source=replace(binding.source, shape=tensor.shape))
        if tensor and math.prod(tensor.fixed_shape) != math.prod(binding.source.fixed_shape):
            raise _lost_tensor(graph, binding.source.name, f"has become {tensor} in")
        outputs.append(binding)
    for name in taken - {binding.native for binding in inputs}:
        raise _lost_tensor(graph, name, "has appeared as an input of")
    bound = {binding.native for binding in outputs}
    extra = [b for b in GraphManifest.as_is(native).outputs if b.native not in bound]
    outputs += [binding._replace(debug_only=options.debug) for binding in extra]

    given_settings = (g._asdict() for g in options.engine.graphs if g.name == graph.name)
    asked = {k: v for each in given_settings for k, v in each.items() if isinstance(v, int)}
    source_map = graph.source_map
    if source_map is not None and "nodes" in described:
        nodes = _nodes_of(described)
        if [node.name for node in nodes] != [node.name for node in source_map.graph]:
            source_map = source_map.followed_to(nodes, taken)
    return replace(
        graph,
        inputs=within_32_bits(inputs, native) if options.backend.narrow else tuple(inputs),
        outputs=tuple(outputs),
        native=native,
        settings=asked | described["settings"],
        stored_map=source_map_to_json(source_map) if source_map else None,
    )


def _lost_tensor(graph: GraphManifest, tensor: str, fate: str) -> CompileError:
    return CompileError(
        f"Cannot compile {graph.name!r}: its tensor {tensor!r} {fate} the lowered graph. Run the "
        "model with backend='CPU', and report this to open-qairt."
    )
