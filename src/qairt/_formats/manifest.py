"""The description that goes with a binary, a DLC or an EPContext model. See docs/files.md."""

import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from qairt._core.backends import BACKENDS, BackendSpec
from qairt._core.chips import Chip, find_chip, find_chip_by_soc_model
from qairt._core.costs import Cost
from qairt._core.digests import digest_bytes
from qairt._core.errors import ArgumentError, UnsupportedError, cite
from qairt._core.findings import AppliedRepair, InputLimit, Verification
from qairt._core.preprocess import ImagePreprocess
from qairt._core.source_map import Node, NodeOrigin, SourceMap, TensorOrigin
from qairt._core.tensors import GraphSpec, Quantization, TensorSpec

FORMAT_VERSION = 2
_FORMAT = "open-qairt manifest"
_NOT_RECORDED = Verification("skipped", "no verification is recorded")


class Binding(NamedTuple):
    """Ties a tensor of the source model to the tensor that an engine has in its place."""

    source: TensorSpec
    native: str | None
    """The engine's name for it; None for an unused input or a constant output."""
    limit: InputLimit | None = None
    scale: float = 1.0
    """source value = native value * scale, for a tensor that a repair has rescaled."""
    debug_only: bool = False
    constant: tuple[float, ...] | None = None
    safe_range: tuple[float, float] | None = None
    """Of a float input. Beyond it fp16 overflows, so a result stands only if it is verified."""


class Stage(NamedTuple):
    """A part of a model that runs in one place: `kind` is "npu" or "host"."""

    kind: str
    nodes: tuple[str, ...]
    """The source's names."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    multiply_adds: int = 0
    graphs: tuple["GraphManifest", ...] = ()
    """Its graphs in the binary: one, or with open shapes, one for each that the samples gave."""
    sha256: str | None = None
    """Of its ONNX file, which a stage has if it is the host's or its shapes are open."""
    file: str | None = None
    """The name of that file beside a saved binary."""

    def __repr__(self) -> str:
        return f"<Stage on the {self.kind}: {cite(self.nodes, most=3)}>"


def measure_npu_share(stages: Sequence[Stage]) -> float:
    """Give the NPU's share of the multiply-adds or, if there are none, of the nodes."""
    has_products = any(stage.multiply_adds for stage in stages)
    sizes = [stage.multiply_adds if has_products else len(stage.nodes) for stage in stages]
    on_npu = (size for size, stage in zip(sizes, stages, strict=True) if stage.kind == "npu")
    return sum(on_npu) / max(sum(sizes), 1)


@dataclass(frozen=True)
class GraphManifest:
    """One graph of a file: its source's tensors, tied to the engine's."""

    name: str
    inputs: tuple[Binding, ...]
    outputs: tuple[Binding, ...]
    native: GraphSpec
    """The graph as the engine has it: what an app needs to feed the file itself."""
    settings: Mapping[str, int] = field(default_factory=dict)
    cpu_nodes: tuple[str, ...] = ()
    repairs: tuple[AppliedRepair, ...] = ()
    stored_map: Mapping[str, Any] | None = None
    origin: Mapping[str, Any] | None = None
    """The digests and conversions by which its source is found."""
    verified: Verification = _NOT_RECORDED
    """What was known of it when it was saved."""
    stages: tuple[Stage, ...] = ()
    """Empty unless it needs the host for a part. `native` is then the source's own boundary."""
    rewrites: tuple[str, ...] = ()
    """The names of those that were made for speed."""
    cost: Cost | None = None

    @classmethod
    def as_is(cls, graph: GraphSpec, **fields: Any) -> "GraphManifest":
        """Describe a graph whose source is unknown, or is what runs."""
        inputs, outputs = (
            tuple(Binding(_as_real(tensor), tensor.name) for tensor in tensors)
            for tensors in (graph.inputs, graph.outputs)
        )
        return cls(graph.name, inputs, outputs, graph, **fields)

    @property
    def built(self) -> tuple["GraphManifest", ...]:
        """The graphs that the file holds for it."""
        return tuple(g for stage in self.stages for g in stage.graphs) if self.stages else (self,)

    @property
    def npu_share(self) -> float | None:
        """None for a model that ONNX Runtime has partitioned."""
        return measure_npu_share(self.stages) if self.stages else None if self.cpu_nodes else 1.0

    def map_stages(self, change: Callable[[Stage], Stage]) -> "GraphManifest":
        return replace(self, stages=tuple(map(change, self.stages)))

    def map_staged_graphs(
        self, change: Callable[["GraphManifest"], "GraphManifest"]
    ) -> "GraphManifest":
        return self.map_stages(lambda s: s._replace(graphs=tuple(map(change, s.graphs))))

    @functools.cached_property
    def source_map(self) -> SourceMap | None:
        return None if self.stored_map is None else source_map_from_json(self.stored_map)

    @functools.cached_property
    def spec(self) -> GraphSpec:
        """The graph as its user sees it."""
        outputs = (output.source for output in self.outputs if not output.debug_only)
        return GraphSpec(self.name, tuple(b.source for b in self.inputs), tuple(outputs))


@dataclass(frozen=True)
class Manifest:
    """What a compiled file holds, and how it was compiled."""

    backend: BackendSpec
    graphs: tuple[GraphManifest, ...]
    chip: Chip | None = None
    sdk_version: str | None = None
    sha256: str | None = None
    """Of the file that is described."""
    quantized: bool = False
    weight_sharing: bool = False
    debug: bool = False
    """The graphs have their layers' outputs."""
    chosen_by_shape: bool = False
    """The graphs are one model at several shapes, and a call takes the one that fits."""
    profiling_level: str | None = None
    other_chips: tuple[Chip, ...] = ()
    """Further chips for which the binary has the same graphs."""

    def to_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = vars(self) | {
            "backend": self.backend.name,
            "chip": self.chip and _chip_to_json(self.chip),
            "graphs": [_graph_to_json(graph) for graph in self.graphs],
            "other_chips": [_chip_to_json(chip) for chip in self.other_chips],
        }
        if not self.other_chips:
            del fields["other_chips"]
        return fields

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Manifest":
        chip = fields["chip"] and _chip_from_json(fields["chip"])
        others = tuple(filter(None, map(_chip_from_json, fields.get("other_chips", ()))))
        if fields["backend"] not in BACKENDS or not fields["graphs"]:
            raise ValueError("it names no known backend or no graph")
        graphs = tuple(map(_graph_from_json, fields["graphs"]))
        fields = {**fields, "other_chips": others}
        known = {name: fields[name] for name in cls.__dataclass_fields__}
        known.update(backend=BACKENDS[fields["backend"]], chip=chip, graphs=graphs)
        return cls(**known)

    def to_text(self) -> str:
        fields = {"format": _FORMAT, "format_version": FORMAT_VERSION, **self.to_json()}
        fields["graphs"] = fields.pop("graphs")
        return json.dumps({**fields, "manifest_sha256": _digest(fields)}, indent=1) + "\n"

    @classmethod
    def from_text(cls, text: str | bytes, origin: str) -> "Manifest":
        """Parse and check a manifest. `origin` names the file in errors."""
        try:
            fields = json.loads(text)
            if fields.get("format") != _FORMAT:
                raise ValueError("it is another kind of file")
            if fields["format_version"] > FORMAT_VERSION:
                raise UnsupportedError(
                    f"{origin} has format version {fields['format_version']}, and this open-qairt "
                    f"reads up to {FORMAT_VERSION}. Upgrade open-qairt."
                )
            if fields.pop("manifest_sha256") != _digest(fields):
                raise ValueError("its contents do not match its own checksum")
            if fields["format_version"] == 1:
                _upgrade_from_1(fields)
            manifest = cls.from_json(fields)
            for graph in manifest.graphs:
                for each in (graph, *graph.built):
                    _check_bindings(each)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ArgumentError(
                f"Damaged file: {origin} is not a whole manifest ({problem}). Copy it again or "
                "save the model again; without it, a binary loads under its own tensor names."
            ) from None
        return manifest


def _chip_to_json(chip: Chip) -> dict[str, Any]:
    arch = chip.arch and f"v{chip.arch}"
    return {"chipset": chip.name, "soc_model": chip.soc_model, "dsp_arch": arch}


def _chip_from_json(fields: Mapping[str, Any]) -> Chip | None:
    arch = fields["dsp_arch"] and int(fields["dsp_arch"][1:])
    return identify_chip(fields["soc_model"], arch, fields["chipset"])


def _upgrade_from_1(fields: Mapping[str, Any]) -> None:
    for graph in fields["graphs"]:
        graph |= {"origin": None, "verified": _NOT_RECORDED._asdict()}
        for binding in (*graph["inputs"], *graph["outputs"]):
            binding["safe_range"] = None


def identify_chip(soc_model: int | None, arch: int | None, name: str | None = None) -> Chip | None:
    """The chip that a file names, even one that the table lacks."""
    if not soc_model:
        return None
    known = (name and find_chip(name)) or find_chip_by_soc_model(soc_model)
    if known:
        return replace(known, arch=arch or known.arch)
    return Chip(name or f"soc_model {soc_model}", soc_model, arch)


def _as_real(tensor: TensorSpec) -> TensorSpec:
    return replace(tensor, dtype=np.dtype(np.float32)) if tensor.quantization else tensor


def _digest(fields: Mapping[str, Any]) -> str:
    return digest_bytes(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())


def _check_bindings(graph: GraphManifest) -> None:
    if {t.name for t in graph.native.inputs} - {b.native for b in graph.inputs} or (
        {b.native for b in graph.outputs} - {t.name for t in graph.native.outputs} - {None}
    ):
        raise ValueError(f"the tensors of graph {graph.name!r} do not match each other")
    _ = graph.source_map


def _parse_dtype(name: str) -> np.dtype[Any]:
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401 - teaches numpy the names of bfloat16 and its like.
    return np.dtype(str(name))


def _to_json(value: Any) -> Any:
    """Turn tensors, graphs and bindings into objects, by the names of their fields."""
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, Binding | Quantization | TensorSpec | GraphSpec | ImagePreprocess):
        fields = value._asdict() if isinstance(value, Binding) else vars(value)
        return {
            name: _to_json(item) for name, item in fields.items() if item or name != "preprocess"
        }
    if isinstance(value, tuple | list):
        return list(map(_to_json, value))
    # JSON has no infinity or NaN, so they are written as text.
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


spec_to_json: Callable[[GraphSpec], dict[str, Any]] = _to_json


def _tensor_from_json(fields: Mapping[str, Any]) -> TensorSpec:
    encoding = fields["quantization"]
    return TensorSpec(
        fields["name"],
        None if fields["shape"] is None else tuple(fields["shape"]),
        _parse_dtype(fields["dtype"]),
        encoding
        and Quantization(encoding["scale"], encoding["offset"], _parse_dtype(encoding["dtype"])),
        fields["layout"],
        fields["optional"],
        ImagePreprocess(**fields["preprocess"]) if "preprocess" in fields else None,
    )


def spec_from_json(fields: Mapping[str, Any]) -> GraphSpec:
    inputs, outputs = (
        tuple(map(_tensor_from_json, fields[side])) for side in ("inputs", "outputs")
    )
    return GraphSpec(fields["name"], inputs, outputs)


def _from_number(value: float | str) -> float:
    return float(value) if isinstance(value, str) else value


def _binding_from_json(fields: Mapping[str, Any]) -> Binding:
    limit, constant, safe = fields["limit"], fields["constant"], fields["safe_range"]
    return Binding(
        _tensor_from_json(fields["source"]),
        fields["native"],
        limit and InputLimit(_from_number(limit[0]), _from_number(limit[1]), limit[2]),
        fields["scale"],
        fields["debug_only"],
        None if constant is None else tuple(map(_from_number, constant)),
        safe and (_from_number(safe[0]), _from_number(safe[1])),
    )


def _graph_to_json(graph: GraphManifest) -> dict[str, Any]:
    stages = [s._asdict() | {"graphs": list(map(_graph_to_json, s.graphs))} for s in graph.stages]
    cost = graph.cost and graph.cost._asdict()
    optional = {"stages": stages, "rewrites": graph.rewrites, "cost": cost}
    return {
        "name": graph.name,
        "native": spec_to_json(graph.native),
        "inputs": _to_json(graph.inputs),
        "outputs": _to_json(graph.outputs),
        "settings": dict(graph.settings),
        "cpu_nodes": graph.cpu_nodes,
        "repairs": graph.repairs,
        "origin": graph.origin,
        "verified": graph.verified._asdict(),
        "source_map": graph.stored_map,
    } | {key: value for key, value in optional.items() if value}


def _graph_from_json(fields: Mapping[str, Any]) -> GraphManifest:
    return GraphManifest(
        fields["name"],
        tuple(map(_binding_from_json, fields["inputs"])),
        tuple(map(_binding_from_json, fields["outputs"])),
        spec_from_json(fields["native"]),
        dict(fields["settings"]),
        tuple(fields["cpu_nodes"]),
        tuple(AppliedRepair(*repair) for repair in fields["repairs"]),
        fields["source_map"],
        fields["origin"],
        Verification(**fields["verified"]),
        tuple(map(_stage_from_json, fields.get("stages", ()))),
        tuple(fields.get("rewrites", ())),
        Cost.from_json(fields["cost"]) if fields.get("cost") else None,
    )


def _stage_from_json(fields: Mapping[str, Any]) -> Stage:
    names = {key: tuple(fields[key]) for key in ("nodes", "inputs", "outputs")}
    return Stage(**{**fields, **names, "graphs": tuple(map(_graph_from_json, fields["graphs"]))})


def source_map_to_json(source_map: SourceMap) -> dict[str, Any]:
    return {name: getattr(source_map, name) for name in ("source", "graph", "origins", "tensors")}


def source_map_from_json(fields: Mapping[str, Any]) -> SourceMap:
    source, graph = (
        tuple(Node(name, op, tuple(ins), tuple(outs)) for name, op, ins, outs in fields[part])
        for part in ("source", "graph")
    )
    return SourceMap(
        source,
        graph,
        {
            name: NodeOrigin(tuple(nodes), added)
            for name, (nodes, added) in fields["origins"].items()
        },
        {
            name: TensorOrigin(origin, scale, None if shape is None else tuple(shape))
            for name, (origin, scale, shape) in fields["tensors"].items()
        },
    )
