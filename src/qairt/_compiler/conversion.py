"""Turns an ONNX model into a `Source`, and one `Source` into another, through the cache.

The modules that rewrite graphs are imported only after a miss: they take over a second to load.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from qairt._compiler.origin import add_step
from qairt._compiler.request import ConvertOptions, TensorRequest
from qairt._compiler.source import Source, arrays_key
from qairt._core.cache import cached, key_of
from qairt._core.digests import digest_of, file_digest
from qairt._core.errors import ArgumentError, warn
from qairt._core.source_map import SourceMap
from qairt._core.tensors import Array
from qairt._formats.external_data import GRAPH_FILE, WEIGHTS_FILE, file_beside
from qairt._formats.manifest import source_map_to_json, spec_to_json

if TYPE_CHECKING:
    import onnx
    import onnx_ir as ir

    from qairt._graph.passes import PassContext

_QUANTIZED_OPS = ("QuantizeLinear", "DequantizeLinear", "QLinear")
_MOST_PROTO_BYTES = (1 << 31) - 1


class Rewritten(NamedTuple):
    """What a rewrite may return; None stands for a model changed in place, with no report."""

    model: "ir.Model | None" = None
    report: Mapping[str, Any] | None = None


class OnnxFile:
    """A model on disk, parsed at most once and only if the cache cannot answer."""

    def __init__(self, path: Path) -> None:
        self.path, self.origin = path.absolute(), repr(str(path))
        self.size = path.stat().st_size
        if self.size > _MOST_PROTO_BYTES:
            raise ArgumentError(
                f"{self.origin} has {self.size} bytes, and an ONNX file holds at most "
                "2 GB. Export the model with its weights as external data."
            )
        self._digest = file_digest(path)

    @functools.cached_property
    def proto(self) -> "onnx.ModelProto":
        from qairt._frontends.onnx_reader import parse

        return parse(self.path.read_bytes(), self.origin)

    @functools.cached_property
    def _outline(self) -> dict[str, Any]:
        def build(_: Path) -> dict[str, Any]:
            from qairt._frontends.onnx_reader import outline

            return outline(self.proto)

        return cached(key_of("outline", self._digest), build).facts

    @property
    def is_compiled(self) -> bool:
        """Whether it is an EPContext model."""
        return bool(self._outline["compiled"])

    @property
    def content_key(self) -> tuple[str, ...]:
        files = (file_beside(self.path, location) for location in self._outline["files"])
        return (self._digest, *map(file_digest, files))


def convert_file(file: OnnxFile, options: ConvertOptions) -> Source:
    if file.is_compiled:
        raise ArgumentError(
            f"{file.origin} is an EPContext model, which is already compiled. Open it with "
            "`qairt.load`, or convert the model that it was made from."
        )
    name = file.path.stem
    return _converted(
        name, file.content_key, file.size, lambda: file.proto, file.path, file.origin, options
    )


def convert_proto(proto: "onnx.ModelProto", options: ConvertOptions) -> Source:
    from google.protobuf.message import EncodeError

    from qairt._frontends.onnx_reader import parse

    try:
        data = proto.SerializeToString()
    except (EncodeError, ValueError) as error:
        raise ArgumentError(
            f"The model cannot be serialized ({error}); past 2 GB that is expected. Save it with "
            "`onnx.save(..., save_as_external_data=True)` and pass the path."
        ) from error
    origin, name = "the model", proto.graph.name or "model"
    content_key = (digest_of(data),)
    return _converted(
        name, content_key, len(data), lambda: parse(data, origin), None, origin, options
    )


def conversion_key(content_key: tuple[str, ...], options: ConvertOptions) -> str:
    return key_of("convert", content_key, options, arrays_key(options.constants))


def _converted(
    name: str,
    content_key: tuple[str, ...],
    size: int,
    read: "Callable[[], onnx.ModelProto]",
    path: Path | None,
    origin: str,
    options: ConvertOptions,
) -> Source:
    def build(folder: Path) -> dict[str, Any]:
        from qairt._compiler.convert.steps import convert_graph
        from qairt._frontends.onnx_reader import deserialize
        from qairt._graph.graphs import name_of, skeleton_of

        model = deserialize(read(), path, origin)
        inputs = [name_of(v) for v in model.graph.inputs if v.name not in options.constants]
        source_map = SourceMap.of_source(skeleton_of(model.graph), inputs)
        convert_graph(model, options, origin)
        facts = _stored(model, folder, followed(source_map, model), {})
        files = {"sha256": content_key, "bytes": size, "steps": ()}
        return facts | {"origin": add_step(files, options)}

    return Source(name, cached(conversion_key(content_key, options), build))


def load_graph(source: Source) -> "ir.Model":
    """Load a copy to rewrite, whose weights are mapped from the cache."""
    import onnx_ir as ir

    return ir.load(source.path)


def followed(
    source_map: SourceMap, model: "ir.Model", context: "PassContext | None" = None
) -> SourceMap:
    """Give the source map of a graph that has been rewritten."""
    from qairt._graph.graphs import name_of, skeleton_of

    inputs = map(name_of, model.graph.inputs)
    return source_map.followed_to(
        skeleton_of(model.graph), inputs, context.renamed if context else None
    )


def derive(
    source: Source,
    key_parts: object,
    rewrite: "Callable[[ir.Model, PassContext], Rewritten | None]",
    conversion: ConvertOptions | None = None,
) -> Source:
    """Rewrite a source. `key_parts` must hold, in its `repr`, all that decides the result.

    A float model that comes out quantized is remembered as its `float_source`. `conversion` is
    what the rewrite does, if it changes the inputs.
    """

    def build(folder: Path) -> dict[str, Any]:
        from qairt._graph.passes import PassContext

        model, context = load_graph(source), PassContext(samples=source.samples())
        result = rewrite(model, context) or Rewritten()
        if result.model is not None:
            model, notes = result.model, model.metadata_props
            model.metadata_props.update(notes)
        report = source.report if result.report is None else result.report
        facts = _stored(model, folder, followed(source.source_map, model, context), report)
        origin = add_step(source.origin, conversion) if conversion else source.origin
        return facts | {"origin": origin}

    derived = replace(source, entry=cached(key_of("derive", source.key, key_parts), build))
    if derived.quantized and not source.quantized:
        return replace(derived, float_source=source)
    return derived


def specialize(
    source: Source, shapes: Mapping[str, tuple[int, ...]], constants: Mapping[str, Array]
) -> Source:
    """Give a source these shapes for its inputs, and turn these inputs into constants."""
    requests = tuple(TensorRequest(name, shape) for name, shape in shapes.items())
    options = ConvertOptions(inputs=requests, constants=constants)

    def rewrite(model: "ir.Model", _: object) -> None:
        from qairt._compiler.convert.steps import convert_graph

        convert_graph(model, options, repr(source.name))

    special = derive(source, (options, arrays_key(constants)), rewrite, options)

    def select_fitting(given: Sequence[Mapping[str, Array]]) -> list[dict[str, Array]]:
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


def _stored(
    model: "ir.Model", folder: Path, source_map: SourceMap, report: Mapping[str, Any]
) -> dict[str, Any]:
    from qairt._compiler.boundary import graph_spec_of
    from qairt._graph.graphs import save_model
    from qairt._graph.parameters import parameter_inputs

    spec = graph_spec_of(model)
    save_model(model, folder / GRAPH_FILE)
    weights = folder / WEIGHTS_FILE
    if weights.exists() and not weights.stat().st_size:
        weights.unlink()
    return {
        "spec": spec_to_json(spec),
        "source_map": source_map_to_json(source_map),
        "quantized": any(n.op_type.startswith(_QUANTIZED_OPS) for n in model.graph.all_nodes()),
        "parameter_inputs": parameter_inputs(model),
        "report": dict(report),
    }
