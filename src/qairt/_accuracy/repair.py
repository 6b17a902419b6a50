"""Proposes compilations that may get right an input that a model got wrong."""

from collections.abc import Iterator

from qairt._compiler.learnt import MAX_LEARNT, add_learnt_samples, remember_learnt_samples
from qairt._compiler.lower.lowering import list_repairs
from qairt._compiler.source import Source
from qairt._core.errors import QairtError
from qairt._core.tensors import Values, copy_values
from qairt._runtime.loaded import LoadedGraph
from qairt._runtime.staged import load_graph_on


def load_repaired(graph: LoadedGraph, samples: list[Values]) -> Iterator[LoadedGraph]:
    """Load the graph as rescaled for `samples` too, in each way worth a try. Only fp16 can be."""
    source, options = graph.model, graph.plan.artifact.options
    if not (isinstance(source, Source) and options and graph.backend.rescales):
        return
    if source.quantized:
        return
    names = [tensor.name for tensor in source.spec.inputs]
    failing = [copy_values({name: sample[name] for name in names}) for sample in samples]
    # Another call or process may have learnt enough already.
    known = add_learnt_samples(source).learnt
    tried = {source.samples_key}
    # One scale may not serve all that was learnt, and then the present input comes first.
    for learnt in (known, [*known, *failing][-MAX_LEARNT:], failing):
        candidate = source.with_learnt(learnt)
        if candidate.samples_key in tried:
            continue
        tried.add(candidate.samples_key)
        try:
            # Finding that nothing would change takes far less than compiling.
            if list_repairs(candidate, options) == graph.manifest.repairs:
                continue
            repaired = load_graph_on(
                candidate, source.name, graph.options, graph.target, graph.pool
            )
        except QairtError:
            # The wrong result is what the caller needs to hear of.
            continue
        yield repaired


def remember_repair(graph: LoadedGraph) -> None:
    """Keep the samples of a repaired graph, so that later compilations start from them."""
    assert isinstance(graph.model, Source)
    remember_learnt_samples(graph.model)
