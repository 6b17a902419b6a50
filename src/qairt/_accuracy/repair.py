"""Proposes compilations that may get right an input that a model got wrong."""

from collections.abc import Iterator, Mapping

from qairt._compiler.learnt import MOST_LEARNT, with_learnt_samples
from qairt._compiler.lower.lowering import list_repairs
from qairt._compiler.source import Source
from qairt._core.errors import QairtError
from qairt._core.tensors import Array
from qairt._runtime.inputs import detached
from qairt._runtime.loaded import LoadedGraph


def load_repaired(graph: LoadedGraph, samples: list[Mapping[str, Array]]) -> Iterator[LoadedGraph]:
    """The graph compiled with `samples` too, from which it is rescaled. Only fp16 can be."""
    source, options = graph.model, graph.prepared.artifact.options
    if not (isinstance(source, Source) and options and graph.options.compiles_for_htp):
        return
    if source.quantized:
        return
    names = [tensor.name for tensor in source.spec.inputs]
    failing = [detached({name: sample[name] for name in names}) for sample in samples]
    # Another call or process may have learnt enough already.
    known = with_learnt_samples(source).learnt
    tried = {source.samples_key}
    # One scale may not serve all that was learnt, and then the present input comes first.
    for learnt in (known, [*known, *failing][-MOST_LEARNT:], failing):
        candidate = source.having_learnt(learnt)
        if candidate.samples_key in tried:
            continue
        tried.add(candidate.samples_key)
        try:
            # Finding that nothing would change takes far less than compiling.
            if list_repairs(candidate, options) == graph.manifest.repairs:
                continue
            repaired = LoadedGraph(candidate, source.name, graph.options, graph.target, graph.pool)
        except QairtError:
            # The wrong result is what the caller needs to hear of.
            continue
        yield repaired
