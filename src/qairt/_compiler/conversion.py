"""Turns a user's model into a `Source`, and one `Source` into another, through the cache.

The modules that rewrite graphs are imported only after a miss: they take over a second to load.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from qairt._compiler.origin import add_step
from qairt._compiler.request import ConvertOptions, TensorRequest
from qairt._compiler.source import Source, make_arrays_key
from qairt._core.cache import find_or_build, make_key
from qairt._core.errors import warn
from qairt._core.findings import AppliedRepair
from qairt._core.node_tracing import list_stems
from qairt._core.source_map import SourceMap, TensorOrigin
from qairt._core.tensors import Array, TensorSpec, Values
from qairt._formats.external_data import GRAPH_FILE, WEIGHTS_FILE
from qairt._formats.manifest import source_map_to_json, spec_to_json
from qairt._frontends.interface import Examples, Frontend

if TYPE_CHECKING:
    import onnx_ir as ir

    from qairt._graph.passes import PassContext

Rewritten: TypeAlias = "tuple[ir.Model, Mapping[str, Any]]"
"""A new model and its report. A rewrite that changes the model in place returns None."""


def make_conversion_key(content_key: tuple[str, ...], options: ConvertOptions) -> str:
    return make_key("convert", content_key, options, make_arrays_key(options.constants))


def make_examples(options: ConvertOptions, samples: Any = None, dataset: Any = None) -> Examples:
    declared = [
        TensorSpec(r.name, r.shape, r.dtype or np.dtype(np.float32), layout=r.layout)
        for r in options.inputs
    ]
    return Examples(samples, dataset, declared, options.batch, options.constants)


def convert_model(frontend: Frontend, options: ConvertOptions) -> Source:
    """Give a user's model the shapes and the boundary that were asked for, and simplify it."""
    content_key = frontend.content_key
    key = make_conversion_key(content_key, options)
    written_key = make_key("as written", key)
    origin = add_step({"sha256": content_key, "bytes": frontend.size, "steps": ()}, options)

    @functools.cache
    def convert() -> "tuple[ir.Model, SourceMap, PassContext]":
        from qairt._compiler.convert.cutting import cut_model
        from qairt._compiler.convert.steps import convert_graph
        from qairt._graph.graphs import get_name, list_skeleton
        from qairt._graph.passes import PassContext

        model, context = frontend.read(), PassContext()
        if options.start_at or options.end_at:
            cut_model(model, options.start_at, options.end_at)
        inputs = [get_name(v) for v in model.graph.inputs if v.name not in options.constants]
        source_map = SourceMap.from_source(list_skeleton(model.graph), inputs)
        convert_graph(model, options, frontend.origin, context)
        if options.preprocess or options.fold_preprocess:
            from qairt._compiler.boundary import describe_graph
            from qairt._compiler.convert.pictures import add_preprocessing

            tensors = describe_graph(model).inputs
            add_preprocessing(model, tensors, options.preprocess, options.fold_preprocess)
        return model, source_map, context

    def store(folder: Path) -> dict[str, Any]:
        model, source_map, context = convert()
        facts = _store(model, folder, follow_source_map(source_map, model), {}, context.applied)
        return facts | {"origin": origin}

    def build(folder: Path) -> dict[str, Any]:
        from qairt._compiler.dialects.normalization import has_integer_weights, normalize_weights

        model, _, context = convert()
        if has_two_forms := has_integer_weights(model):
            find_or_build(written_key, store)
        normalize_weights(model, context)
        return store(folder) | {"has_two_forms": has_two_forms}

    entry = find_or_build(key, build)
    if not entry.facts["has_two_forms"]:
        return Source(frontend.name, entry)
    written = Source(frontend.name, find_or_build(written_key, store))
    return Source(frontend.name, entry, as_written=written)


def load_graph(source: Source) -> "ir.Model":
    """Load a copy to rewrite, whose weights are mapped from the cache."""
    import onnx_ir as ir

    return ir.load(source.path)


def follow_source_map(
    source_map: SourceMap, model: "ir.Model", renamed: Mapping[str, TensorOrigin] | None = None
) -> SourceMap:
    """Give the source map of a graph that has been rewritten."""
    from qairt._graph.graphs import get_name, list_skeleton

    inputs = map(get_name, model.graph.inputs)
    return source_map.follow(list_skeleton(model.graph), inputs, renamed)


def derive(
    source: Source,
    key_parts: object,
    rewrite: "Callable[[ir.Model, PassContext], Rewritten | None]",
    conversion: ConvertOptions | None = None,
    is_part: bool = False,
) -> Source:
    """Rewrite a source. `key_parts` must hold, in its `repr`, all that decides the result.

    A float model that comes out quantized is remembered as its `float_source`. `conversion` is
    what the rewrite does, if it changes the inputs. With `is_part`, the nodes that it drops are
    no longer computed.
    """

    def build(folder: Path) -> dict[str, Any]:
        from qairt._graph.passes import PassContext

        model, context = load_graph(source), PassContext(samples=source.list_samples())
        model, report = rewrite(model, context) or (model, source.report)
        source_map = source.source_map
        if is_part:
            source_map = source_map.restrict({n.name or "" for n in model.graph.all_nodes()})
        source_map = follow_source_map(source_map, model, context.renamed)
        origin = add_step(source.origin, conversion) if conversion else source.origin
        repairs = [*source.repairs, *(context.applied if conversion else ())]
        return _store(model, folder, source_map, report, repairs) | {"origin": origin}

    entry = find_or_build(make_key("derive", source.key, key_parts), build)
    derived = replace(source, entry=entry, as_written=None)
    if derived.quantized and not source.quantized:
        return replace(derived, float_source=source)
    return derived


def specialize(source: Source, shapes: Mapping[str, tuple[int, ...]], constants: Values) -> Source:
    """Give a source these shapes for its inputs, and turn these inputs into constants."""
    requests = tuple(TensorRequest(name, shape) for name, shape in shapes.items())
    options = ConvertOptions(inputs=requests, constants=constants)

    def rewrite(model: "ir.Model", context: "PassContext") -> None:
        from qairt._compiler.convert.steps import convert_graph
        from qairt._compiler.dialects.normalization import normalize_weights

        convert_graph(model, options, repr(source.name), context)
        normalize_weights(model, context)

    special = derive(source, (options, make_arrays_key(constants)), rewrite, options)

    def select_fitting(given: Sequence[Values]) -> list[dict[str, Array]]:
        return [
            {tensor.name: sample[tensor.name] for tensor in special.spec.inputs}
            for sample in given
            if all(tensor.accepts(sample[tensor.name].shape) for tensor in special.spec.inputs)
        ]

    samples = select_fitting(source.sample_data)
    if source.sample_data and not samples:
        warn(
            f"None of the samples of {source.name!r} has the shapes {dict(shapes)}, so no ranges "
            "are measured for them. Add a sample of these shapes to `samples`."
        )
    original = source.float_source and specialize(source.float_source, shapes, constants)
    calibration = select_fitting(source.calibration_samples)
    return replace(
        special.with_samples(samples), float_source=original, calibration_samples=calibration
    )


def _store(
    model: "ir.Model",
    folder: Path,
    source_map: SourceMap,
    report: Mapping[str, Any],
    repairs: Iterable[AppliedRepair],
) -> dict[str, Any]:
    from qairt._compiler.boundary import describe_graph
    from qairt._compiler.dialects.weights import rounds_activations
    from qairt._graph.graphs import save_model
    from qairt._graph.parameters import find_parameter_inputs
    from qairt._graph.work import count_multiply_adds

    spec, is_quantized = describe_graph(model), rounds_activations(model)
    if not is_quantized:
        outputs = (
            replace(t, quantization=None) if t.dtype.kind == "f" else t for t in spec.outputs
        )
        spec = replace(spec, outputs=tuple(outputs))
    names = {node.name for node in source_map.source}
    traced = (
        r._replace(node=next((stem for stem in list_stems(r.node) if stem in names), r.node))
        for r in repairs
    )
    save_model(model, folder / GRAPH_FILE)
    weights = folder / WEIGHTS_FILE
    if weights.exists() and not weights.stat().st_size:
        weights.unlink()
    return {
        "spec": spec_to_json(spec),
        "source_map": source_map_to_json(source_map),
        "quantized": is_quantized,
        "repairs": list(dict.fromkeys(traced)),
        "parameter_inputs": find_parameter_inputs(model),
        "report": dict(report),
        "multiply_adds": count_multiply_adds(model.graph),
    }
