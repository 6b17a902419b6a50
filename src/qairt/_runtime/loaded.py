"""A loaded graph, and the only conversions between the source model's tensors and an engine's."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from qairt._backends.interface import Backend, LoadPlan
from qairt._backends.options import RunOptions
from qairt._compiler.artifact import AnyModel
from qairt._core.errors import ArgumentError, UnsupportedError, cite, suggest
from qairt._core.findings import NO_RESULT, Rejection, make_placement_error
from qairt._core.fixed_point import dequantize, quantize
from qairt._core.source_map import SourceMap
from qairt._core.tensors import Array, Quantization, TensorSpec, Values
from qairt._formats.manifest import Binding, GraphManifest
from qairt._runtime.record import Latency, RunRecord
from qairt._runtime.sessions import SessionPool
from qairt._targets.interface import Inference, Schedule, Session

_Convert = Callable[[Array], Array]


@dataclass(slots=True)
class Step:
    """One inference, not yet judged."""

    graph: "LoadedGraph"
    inputs: Values
    outputs: dict[str, Array] | None
    """As the caller gets them; None if they stayed on a device."""
    inference: Inference
    record: RunRecord
    """Where it ran."""


class LoadedGraph:
    """One graph, ready to run on one target with one set of options."""

    def __init__(
        self,
        model: AnyModel,
        backend: Backend,
        plan: LoadPlan,
        options: RunOptions,
        pool: SessionPool,
    ) -> None:
        self.model, self.backend, self.plan = model, backend, plan
        self.options, self.target, self.pool = options, backend.target, pool
        self.manifest, self.native_name = plan.graph, plan.graph.native.name
        self._selected = _select_outputs(self.manifest, options)
        self._encoders = self._make_encoders()
        self._decoders = self._make_decoders(options.native_outputs)
        self.session = self._open_session()
        self.stream_sessions: dict[int, list[Session]] = {}
        """By the number of streams."""
        self.best_streams: int | None = None

        report, chip = self.session.report, plan.program.chip
        self.record = RunRecord(
            self.backend.spec.name,
            chip.name if chip else None,
            plan.emulated or report.software_adapter,
            self.target.label,
            report.adapter,
            self.manifest.cpu_nodes or self._name_cpu_nodes(report.cpu_nodes),
            {**options.unapplied, **plan.unapplied, **report.unapplied},
            NO_RESULT,
            Latency(),
            plan.graph.npu_share if backend.spec.in_npu and not report.cpu_nodes else None,
        )
        """What all its results share. Each has a verdict and a latency of its own."""

    def _open_session(self) -> Session:
        return self.pool.open(self.plan, self.plan.engine, self.target, self.options.timeout)

    def run_once(self, inputs: Values, timeout: float | None) -> Step:
        """Run once, and profile that if the options say so."""
        if self.options.profiling_level is None:
            return self.run(inputs, timeout)
        tensors = [self.encode(inputs)]
        (inference,) = self.session.run_all(self.native_name, lambda: tensors, Schedule(), timeout)
        return self.make_step(inputs, inference)

    def run(self, inputs: Values, timeout: float | None) -> Step:
        """Run once, on checked inputs."""
        inference = self.session.run(self.native_name, self.encode(inputs), timeout)
        return self.make_step(inputs, inference)

    def encode(self, inputs: Values, skip: Collection[str] = ()) -> list[Array]:
        """Convert the inputs, but for those in `skip`, to the engine's tensors in its order."""
        return [
            convert(inputs[name]) if convert else inputs[name]
            for name, convert in self._encoders
            if name not in skip
        ]

    def make_step(self, inputs: Values, inference: Inference, skip: Collection[str] = ()) -> Step:
        """Decode the engine's outputs, but for those in `skip`."""
        if (given := inference.outputs) is None:
            return Step(self, inputs, None, inference, self.record)
        outputs = {
            name: convert(given[index]) if convert else given[index]
            for name, index, convert in self._decoders
            if name not in skip
        }
        return Step(self, inputs, outputs, inference, self.record)

    def decode_as_real(self, step: Step) -> Values:
        """Give a step's outputs as the source model has them, even if the caller's are native."""
        if not self.options.native_outputs:
            return step.outputs or {}
        given = step.inference.outputs or []
        return {
            name: convert(given[index]) if convert else given[index]
            for name, index, convert in self._make_decoders(native=False)
            if name in (step.outputs or ())
        }

    @functools.cached_property
    def executed_map(self) -> SourceMap | None:
        """The source map of the nodes that a profile names."""
        source_map, nodes = self.manifest.source_map, self.session.report.nodes
        if source_map is None or not nodes:
            return source_map
        return source_map.follow(nodes, (t.name for t in self.manifest.native.inputs))

    def _name_cpu_nodes(self, nodes: Sequence[str]) -> tuple[str, ...]:
        """Give the source's names for the nodes that a provider left to the CPU, or refuse them."""
        source_map = self.manifest.source_map if nodes else None
        if source_map is None:
            return tuple(nodes)
        names = dict.fromkeys(n for node in nodes for n in source_map.find_sources(node) or [node])
        if self.plan.must_place_all:
            op_types = {node.name: node.op_type for node in source_map.source}
            reason = "The provider does not take this operator with these types or shapes"
            rejected = [Rejection(name, op_types.get(name, "Node"), reason) for name in names]
            raise make_placement_error(self.manifest.name, str(self.plan.engine.provider), rejected)
        return tuple(names)

    def _make_encoders(self) -> list[tuple[str, _Convert | None]]:
        bindings = {binding.native: binding for binding in self.manifest.inputs}
        encoders = []
        for tensor in self.manifest.native.inputs:
            binding = bindings[tensor.name]
            native = tensor.multiply_batch(self.options.engine.batch_multiplier)
            is_native = self.options.is_native_input(binding.source.name)
            encoders.append((binding.source.name, _make_encoder(binding, native, is_native)))
        return encoders

    def _make_decoders(self, native: bool) -> list[tuple[str, int, _Convert | None]]:
        tensors, multiplier = self.manifest.native.outputs, self.options.engine.batch_multiplier
        positions = {tensor.name: index for index, tensor in enumerate(tensors)}
        decoders, taken = [], set()
        for binding in self._selected:
            index = positions.get(binding.native or "", 0)
            convert: _Convert | None
            if binding.native is None:
                convert = _make_constant(binding, multiplier)
            else:
                convert = _make_decoder(binding, tensors[index], multiplier, native, index in taken)
                taken.add(index)
            decoders.append((binding.source.name, index, convert))
        return decoders


def _find_reshape(have: TensorSpec, want: TensorSpec) -> tuple[int, ...] | None:
    differ = have.is_fixed and want.is_fixed and have.shape != want.shape
    return want.fixed_shape if differ else None


def _find_encoding(source: TensorSpec, native: TensorSpec, is_native: bool) -> Quantization | None:
    """Find how the host converts a tensor: not at all if the source has the integers itself."""
    return None if is_native or source.dtype.kind in "iu" else native.quantization


def _make_encoder(binding: Binding, native: TensorSpec, is_native: bool) -> _Convert | None:
    source, limit = binding.source, binding.limit
    encoding = _find_encoding(source, native, is_native)
    shape = _find_reshape(source, native)
    if is_native and native.quantization:
        limit = None
    if not (encoding or limit or shape is not None or source.dtype != native.dtype):
        return None

    def convert(array: Array) -> Array:
        if (limit or encoding) and array.size:
            low = array.min()
            if limit and not (limit.low <= low and array.max() <= limit.high):
                raise ArgumentError(
                    f"Input {source.name!r} holds {array.max() if limit.low <= low else low}, "
                    f"outside the limits {limit.low} to {limit.high}: {limit.reason}. Keep it "
                    "within them, or run with backend='CPU'."
                )
            if low != low:
                raise ArgumentError(
                    f"Input {source.name!r} holds NaN, which a quantized model has no value for. "
                    "Replace it, for instance with numpy.nan_to_num."
                )
        array = quantize(array, encoding) if encoding else array.astype(native.dtype, copy=False)
        return array if shape is None else array.reshape(shape)

    return convert


def _make_decoder(
    binding: Binding, native: TensorSpec, multiplier: int, is_native: bool, copy: bool
) -> _Convert | None:
    """Make an output's conversion. `copy` is for a tensor that another output hands out too."""
    source, scale = binding.source.multiply_batch(multiplier), binding.scale
    shape = _find_reshape(native.multiply_batch(multiplier), source)
    encoding = _find_encoding(source, native, is_native)
    dtype = native.dtype if is_native else source.dtype
    if is_native and scale != 1:
        raise UnsupportedError(
            f"A repair holds {source.name!r} at another scale, so it has no native value. Leave "
            "out use_native_output_data, or debug."
        )
    if not (copy or encoding or shape is not None or dtype != native.dtype or scale != 1):
        return None

    def convert(array: Array) -> Array:
        array = (dequantize(array, encoding) if encoding else array).astype(dtype, copy=copy)
        if scale != 1:
            array = np.asarray(array * dtype.type(scale))
        return array if shape is None else array.reshape(shape)

    return convert


def _make_constant(binding: Binding, multiplier: int) -> _Convert:
    values = np.array(binding.constant, binding.source.dtype).reshape(binding.source.fixed_shape)
    if multiplier > 1:
        values = np.concatenate([values] * multiplier)
    return lambda _: values.copy()


def _select_outputs(graph: GraphManifest, options: RunOptions) -> list[Binding]:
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
