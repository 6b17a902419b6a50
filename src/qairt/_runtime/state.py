"""Feeds a streaming model's outputs back into its next inference, on the device where it can."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from qairt._backends.options import RunOptions
from qairt._core.errors import ArgumentError, suggest
from qairt._core.fixed_point import quantize
from qairt._core.tensors import Array, GraphSpec, Values, to_numpy
from qairt._runtime.dispatch import Dispatcher
from qairt._runtime.loaded import LoadedGraph, Step
from qairt._runtime.loops import Clock, Recorder, Restart
from qairt._targets.interface import Buffer


def require_state_names(state: Mapping[str, str], graph: GraphSpec) -> None:
    """Refuse a `state` that does not map outputs of the graph to distinct inputs."""
    inputs, outputs = ([t.name for t in side] for side in (graph.inputs, graph.outputs))
    if not isinstance(state, Mapping):
        raise ArgumentError(f"state is {state!r}. Expected a dict, {{'output': 'input'}}.")
    for output, input_ in state.items():
        for name, names, role in ((output, outputs, "output"), (input_, inputs, "input")):
            if name not in names:
                raise ArgumentError(
                    f"state maps outputs to inputs, but {name!r} is not an {role} of "
                    f"{graph.name!r}. {suggest(name, names)}"
                )
    if len(set(state.values())) < len(state):
        raise ArgumentError(f"state feeds two outputs into one input: {state}. Keep one.")


class _DeviceState:
    """The state that one graph's session holds, in the engine's own type.

    Each tensor has two buffers: a step reads one and writes the other.
    """

    def __init__(self, graph: LoadedGraph, state: Mapping[str, str]) -> None:
        self.graph, manifest = graph, graph.manifest
        self.current: dict[str, Buffer] = {}
        """By input: what the last step left."""
        self._pairs: dict[str, tuple[int, list[Buffer]]] = {}
        sources = {binding.native: binding.source.name for binding in manifest.inputs}
        self._order = [sources[tensor.name] for tensor in manifest.native.inputs]
        takers = dict(zip(self._order, manifest.native.inputs, strict=True))
        givers = {t.name: (index, t) for index, t in enumerate(manifest.native.outputs)}
        inputs = {binding.source.name: binding for binding in manifest.inputs}
        for binding in manifest.outputs if graph.session.has_buffers else ():
            name = state.get(binding.source.name, "")
            if name not in takers or binding.native not in givers:
                continue
            (index, given), taken, fed = givers[binding.native], takers[name], inputs[name]
            # Whatever the host would have to check or convert goes through the host.
            is_alike = replace(given, name=taken.name, optional=False, layout=taken.layout) == taken
            left, wanted = binding.source, fed.source
            fits = left.shape == wanted.shape and left.dtype == wanted.dtype
            is_shared = sum(other.native == binding.native for other in manifest.outputs) > 1
            is_plain = binding.scale == 1 and not fed.limit and not is_shared
            if is_alike and fits and is_plain and taken.is_fixed:
                tensor = taken.multiply_batch(graph.options.engine.batch_multiplier)
                self._pairs[name] = (index, [graph.session.allocate(tensor) for _ in range(2)])
        self.holds_all = len(self._pairs) == len(state)
        self._outputs = [output for output, name in state.items() if name in self._pairs]

    @property
    def is_lost(self) -> bool:
        return any(buffers[0].is_lost for _, buffers in self._pairs.values())

    def run(self, inputs: Values, options: RunOptions, fetch: bool) -> Step:
        """Run on the buffers in `current`, and on `inputs` for the rest."""
        graph = self.graph
        if not self._pairs or options.profiling_level is not None:
            return graph.run_once(inputs, options.timeout)
        encoded = iter(graph.encode(inputs, skip=self.current))
        tensors = [self.current.get(name) or next(encoded) for name in self._order]
        outputs = {index: buffers[1] for index, buffers in self._pairs.values()}
        inference = graph.session.run_with_buffers(
            graph.native_name, tensors, outputs, fetch, options.timeout
        )
        for name, (_, buffers) in self._pairs.items():
            buffers.reverse()
            self.current[name] = buffers[0]
        return graph.make_step(inputs, inference, skip=() if fetch else self._outputs)


class Feedback:
    """One stream's state. It starts at zeros, and an item that gives a state input sets it.

    The host keeps a copy whenever the state is returned or judged. With that copy a stream
    survives the loss of its buffers; without, the loss is an error.
    """

    def __init__(
        self, dispatcher: Dispatcher, state: Mapping[str, str], options: RunOptions
    ) -> None:
        if (options.streams or 1) > 1 or options.queue_depth is not None:
            raise ArgumentError(
                "With `state`, each inference needs the one before, so they cannot overlap. Leave "
                "out streams and synchronous=False."
            )
        self._dispatcher, self._state, self._options = dispatcher, state, options
        self._signature = signature = dispatcher.signature
        require_state_names(state, signature.graph)
        self._data = signature.drop(state.values())
        wanted = options.get_optional_outputs(signature.graph.name)
        optional = {tensor.name for tensor in signature.graph.outputs if tensor.optional}
        self._left_out = set() if wanted is None else (optional & state.keys()) - set(wanted)
        self._on_host: dict[str, Array] | None = {}
        self._on_device: _DeviceState | None = None

    def run(self, inputs: Any, clock: Clock) -> Iterator[Step]:
        """Yield a step for each item. Each must be given to `carry` before the next is taken."""
        schedule = self._options.schedule
        # An input list has the files of the other inputs only.
        start: Restart = functools.partial(self._data.iterate, inputs)
        if schedule.repeats and isinstance(inputs, Iterator):
            start = Recorder({n: to_numpy(v) for n, v in self._name(x).items()} for x in inputs)
        for index, item in enumerate(schedule.cycle(start, clock.read)):
            yield self._run_step(index, self._name(item))

    def carry(self, step: Step) -> dict[str, Array]:
        """Take the state from a judged step, and give the outputs that the caller gets."""
        if self._on_device and step.graph is not self._on_device.graph:
            # A repaired graph gave this step, so the buffers hold the wrong one's state.
            self._on_device = None
        real = step.graph.decode_as_real(step)
        self._on_host = None
        if self._state.keys() <= real.keys():
            self._on_host = {n: self._encode(n, real[output]) for output, n in self._state.items()}
        return {n: array for n, array in (step.outputs or {}).items() if n not in self._left_out}

    def _run_step(self, index: int, given: dict[str, Any]) -> Step:
        held = self._on_device
        if held is not None and self._on_host is None:
            signature = self._signature.drop(set(self._state.values()) - given.keys())
            inputs = signature.check_item(index, given)
        else:
            state = self._on_host or self._make_zeros(given)
            inputs = self._signature.check_item(index, state | given)
            graph = self._dispatcher.pick(inputs)
            if held is None or held.graph is not graph or held.is_lost:
                held = self._on_device = _DeviceState(graph, self._state)
        for name in given:
            held.current.pop(name, None)
        return held.run(inputs, self._options, self._needs_values(held, index))

    def _needs_values(self, held: _DeviceState, index: int) -> bool:
        """Whether the host has a use for the state of this step."""
        options, graph = self._options, held.graph
        is_returned = options.schedule.keeps(index) and self._left_out != self._state.keys()
        is_judged = options.verify != "off" or any(b.safe_range for b in graph.manifest.inputs)
        return is_returned or is_judged or not (held.holds_all and graph is self._dispatcher.only)

    def _name(self, item: Any) -> dict[str, Any]:
        """Name an item's arrays, which may or may not include the state."""
        arrays = isinstance(item, list | tuple) and all(hasattr(part, "shape") for part in item)
        with_state = arrays and len(item) == len(self._signature.tensors)
        return (self._signature if with_state else self._data).name_inputs(item)

    def _make_zeros(self, given: Mapping[str, Any]) -> dict[str, Array]:
        zeros = {}
        for tensor in self._signature.tensors:
            if tensor.name in given or tensor.name not in self._state.values():
                continue
            if not tensor.is_fixed:
                raise ArgumentError(
                    f"The state input {tensor} has open dimensions, so it cannot start at zeros. "
                    "Give it in the first item."
                )
            real = np.zeros(tensor.fixed_shape, tensor.dtype)
            zeros[tensor.name] = self._encode(tensor.name, real)
        return zeros

    def _encode(self, name: str, real: Array) -> Array:
        """Give a real value as the caller would pass it: a copy, since results are the caller's."""
        native = self._signature.natives.get(name)
        encoding = native and native.quantization
        return quantize(real, encoding) if encoding and real.dtype.kind == "f" else real.copy()
