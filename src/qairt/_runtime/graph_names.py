"""Checks the names of graphs that a call gives, and parts its inputs by graph."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from qairt._backends.options import RunOptions
from qairt._core.errors import ArgumentError, cite, suggest
from qairt._core.tensors import GraphSpec

_Graphs = Mapping[str, GraphSpec]


def require_graph(name: object, graphs: _Graphs, given_in: str) -> None:
    if not isinstance(name, str) or name not in graphs:
        raise ArgumentError(
            f"{given_in} names {name!r}, which is not a graph of the model. {suggest(name, graphs)}"
        )


def require_known_names(graph: str, graphs: _Graphs, options: RunOptions) -> None:
    """Refuse options that name what the model lacks, or that leave `graph` unloaded."""
    enabled = options.engine.enable_graphs
    for name in enabled:
        require_graph(name, graphs, "enable_graphs")
    if enabled and graph not in enabled:
        raise ArgumentError(
            f"Graph {graph!r} is not loaded, because enable_graphs lists only {cite(enabled)}. "
            "Add it to the list, or leave the list empty for all."
        )
    inputs = [tensor.name for spec in graphs.values() for tensor in spec.inputs]
    named = () if isinstance(options.native_inputs, bool) else options.native_inputs
    if unknown := [name for name in named if name not in inputs]:
        raise ArgumentError(
            f"native_input_tensor_names has {unknown[0]!r}, which is not an input of the "
            f"model. {suggest(unknown[0], inputs)}"
        )
    if others := [key for key in options.optional_outputs if key not in (None, *graphs)]:
        raise ArgumentError(
            f"optional_output_tensor_names has the key {others[0]!r}, which is not a graph of the "
            f"model. {suggest(others[0], graphs)}"
        )
    if len(graphs) > 1 and options.optional_outputs.get(None):
        raise ArgumentError(
            "optional_output_tensor_names is a list, but the model has several graphs. Give "
            f"a dict by graph, such as {{{graph!r}: [...]}}."
        )


def has_graph_keys(inputs: object, graphs: _Graphs) -> bool:
    """Whether `inputs` is a dict by graph rather than by input."""
    tensors = {tensor.name for graph in graphs.values() for tensor in graph.inputs}
    keys = set(inputs) if isinstance(inputs, Mapping) else set()
    return bool((keys & graphs.keys()) - tensors)


def split_by_graph(
    inputs: Any, graphs: _Graphs, graph_names: Sequence[str] | None
) -> Mapping[str, Any]:
    """Give the inputs of each graph that is to run."""
    if graph_names is None:
        if not isinstance(inputs, Mapping) or not inputs.keys() <= graphs.keys():
            found = cite(inputs) if isinstance(inputs, Mapping) else "no dict"
            raise ArgumentError(
                f"The model has the graphs {cite(graphs)}, so its inputs are a dict by "
                f"graph, but it got {found}. Pass {{graph: inputs}}, or select one with "
                "graph_names."
            )
        return inputs
    names = list(graph_names) if isinstance(graph_names, Iterable) else [graph_names]
    for name in names:
        require_graph(name, graphs, "graph_names")
    if not names:
        raise ArgumentError(f"graph_names is empty. Name some of {cite(graphs)}.")
    if not has_graph_keys(inputs, graphs):
        shared = list(inputs) if isinstance(inputs, Iterator) else inputs
        return dict.fromkeys(names, shared)
    for name in inputs:
        require_graph(name, graphs, "The dict of inputs")
    if missing := [name for name in names if name not in inputs]:
        raise ArgumentError(
            f"graph_names selects {cite(missing)}, but the inputs are only for "
            f"{cite(inputs)}. Give inputs for each selected graph."
        )
    return {name: inputs[name] for name in names}
