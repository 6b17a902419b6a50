"""Decides which of a graph's outputs a call returns."""

from qairt._backends.options import RunOptions
from qairt._core.errors import ArgumentError, UnsupportedError, cite, suggest
from qairt._formats.manifest import Binding, GraphManifest


def select_outputs(graph: GraphManifest, options: RunOptions) -> list[Binding]:
    """Give the outputs that the options ask for, and refuse options that the graph cannot meet."""
    for binding in (*graph.inputs, *graph.outputs) if options.engine.batch_multiplier > 1 else ():
        if binding.source.shape == ():
            raise UnsupportedError(
                f"batch_multiplier multiplies dimension 0, and {binding.source} of graph "
                f"{graph.name!r} has none. Pass a list of inputs instead."
            )
    available = {binding.source.name: binding for binding in graph.outputs}
    wanted = options.get_optional_outputs(graph.name)
    optional = [name for name, binding in available.items() if binding.source.optional]
    for name in wanted or ():
        if name not in available:
            hint = suggest(name, optional) if optional else "It has no optional outputs."
            raise ArgumentError(
                f"optional_output_tensor_names has {name!r}, which is not an output of graph "
                f"{graph.name!r}. {hint}"
            )
        if name not in optional:
            raise ArgumentError(
                f"optional_output_tensor_names has {name!r}, which graph {graph.name!r} always "
                f"returns; its optional outputs are: {cite(optional)}. Mark outputs with "
                "OutputTensorConfig(optional=True)."
            )
    return [
        binding
        for name, binding in available.items()
        if (options.debug or not binding.debug_only or name in options.set_output_tensors)
        and (wanted is None or name not in optional or name in (*wanted, *options.state_outputs))
    ]
