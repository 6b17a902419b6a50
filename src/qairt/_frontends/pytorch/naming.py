"""Names an exported graph's nodes after the modules that they came from."""

import ast
import collections
import re
from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from qairt._core import operator_traits as traits
from qairt._frontends.pytorch.modules import INNER


def find_exported_module(node: ir.Node) -> str:
    """Read the innermost module from what `torch.export` recorded; the last scope is the call."""
    scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
    return str(scopes[-2]).removeprefix(INNER).lstrip(".") if len(scopes) > 1 else ""


def find_scripted_module(node: ir.Node) -> str:
    """Read the module from a name such as `/layer1/layer1.0/conv1/Conv`."""
    path = ""
    for scope in (node.name or "").split("/")[1:-1]:
        parent = scope.rpartition(".")[0]
        path = f"{path.removesuffix(parent).rstrip('.')}.{scope}".lstrip(".")
    return path.removeprefix(INNER).lstrip(".")


def name_sizes(graph: ir.Graph, open_axes: Mapping[str, Mapping[int, str]]) -> None:
    """Call an open size `<input>_<axis>`, where `torch.export` has a symbol such as `s31`."""
    names: dict[str, str] = {}
    for value in graph.inputs:
        own = open_axes.get(value.name or "", {})
        for axis, size in enumerate(value.shape or ()):
            if isinstance(size, ir.SymbolicDim):
                names.setdefault(str(size), own.get(axis, f"{value.name}_{axis}"))
    results = (value for node in graph.all_nodes() for value in node.outputs)
    for value in (*graph.inputs, *results):
        if value.shape is not None and not value.shape.is_static():
            value.shape = ir.Shape(
                size.value and re.sub(r"\w+", lambda n: names.get(n[0], n[0]), size.value)
                if isinstance(size, ir.SymbolicDim)
                else size
                for size in value.shape
            )


def name_graph(
    graph: ir.Graph,
    find_module: Callable[[ir.Node], str],
    inputs: Sequence[str],
    outputs: Sequence[str],
) -> None:
    """Call a module's only node, or its one layer, `conv1`, and its other nodes `conv1/Add`."""
    for index, value in enumerate(graph.outputs):
        # One value cannot have two names.
        if value.producer() is None or value in graph.outputs[:index]:
            graph.append(copy := ir.node("Identity", [value]))
            copy.outputs[0].type, copy.outputs[0].shape = value.type, value.shape
            graph.outputs[index] = copy.outputs[0]
    data, by_module = set(graph.inputs), collections.defaultdict(list)
    for node in graph:
        if not data.isdisjoint(node.inputs) and node.op_type not in traits.SHAPE_READERS:
            data.update(node.outputs)
        by_module[find_module(node)].append(node)
    for module, nodes in by_module.items():
        computing = [node for node in nodes if node.outputs[0] in data]
        layers = [node for node in computing if node.op_type in traits.PRODUCTS] or computing
        counts: collections.Counter[str] = collections.Counter()
        for node in dict.fromkeys([*computing, *nodes]):
            own = node.op_type + (f"_{counts[node.op_type]}" if counts[node.op_type] else "")
            counts[node.op_type] += 1
            is_first_use = layers[:1] == [node] and len({each.op_type for each in layers}) == 1
            node.name = module if module and is_first_use else f"{module}/{own}".lstrip("/")
            for index, value in enumerate(node.outputs):
                value.name = value.name and f"{node.name}_output" + (f"_{index}" if index else "")
    for value in list(graph.initializers.values()):
        if (name := (value.name or "").removeprefix(f"{INNER}.")) not in (*inputs, *outputs):
            value.name = name
    for value, name in zip(graph.inputs, inputs, strict=True):
        value.name = name
    for value, name in zip(graph.outputs, outputs, strict=True):
        # A module may return what it was given, under the same key.
        value.name = f"{name}_output" if name in inputs else name
