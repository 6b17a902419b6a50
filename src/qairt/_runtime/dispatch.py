"""Picks the loaded graph for a call's inputs, and loads one where there is none."""

import threading
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from qairt._backends.options import RunOptions
from qairt._backends.selection import select_backend
from qairt._compiler.artifact import AnyModel
from qairt._compiler.conversion import specialize
from qairt._compiler.learnt import add_learnt_samples
from qairt._compiler.source import Source
from qairt._core.errors import ArgumentError, warn
from qairt._core.tensors import GraphSpec, TensorSpec, Values, format_shape
from qairt._runtime.inputs import Signature
from qairt._runtime.loaded import LoadedGraph
from qairt._runtime.sessions import SessionPool, make_room
from qairt._runtime.staged import load_graph_on
from qairt._targets.interface import Target

_SPECIALIZATIONS_WITHOUT_WARNING = 2


class Loader:
    """Loads the graphs of one model into one pool, and warns once of what that entails."""

    def __init__(self, model: AnyModel, pool: SessionPool | None = None) -> None:
        self.model, self.pool = model, pool or SessionPool()
        self._specializations: set[str] = set()
        self._warned: set[tuple[str, str]] = set()

    def load(self, model: AnyModel, name: str, options: RunOptions, target: Target) -> LoadedGraph:
        """Load a graph of the loader's own model, or of a specialization of it."""
        special = model if isinstance(model, Source) and model is not self.model else None
        if isinstance(model, Source) and select_backend(model, options, target).rescales:
            model = add_learnt_samples(model)
        graph = load_graph_on(model, name, options, target, self.pool)
        for option, reason in graph.record.unapplied.items():
            if (option, reason) not in self._warned:
                self._warned.add((option, reason))
                warn(f"{option} was not applied to {self.model.name!r}: {reason}.")
        if special and special.key not in self._specializations:
            self._specializations.add(special.key)
            if len(self._specializations) == _SPECIALIZATIONS_WITHOUT_WARNING + 1:
                warn(
                    f"{special.name!r} has now been specialized for three different shapes or "
                    "parameter values, and each new one compiles again. Pad the inputs to one "
                    "shape, or build several at once with qairt.compile(model, shapes=[...])."
                )
        return graph


class Dispatcher:
    """The loaded graphs behind one signature, by the shapes and parameter values that each takes.

    Without `graphs`, the loader's source is specialized for each new set of them.
    """

    def __init__(
        self,
        spec: GraphSpec,
        graphs: Sequence[LoadedGraph],
        loader: Loader,
        options: RunOptions,
        target: Target,
    ) -> None:
        self._loader, self._options, self._target = loader, options, target
        self._multiplier = options.engine.batch_multiplier
        self._source = loader.model if isinstance(loader.model, Source) and not graphs else None
        self._parameters = self._source.parameter_inputs if self._source else ()
        if self._multiplier > 1 and self._parameters:
            raise ArgumentError(
                f"batch_multiplier cannot apply to {self._parameters[0]!r}, which gives the graph "
                "a size, an axis or a branch. Fix it with convert(constant_inputs=...)."
            )
        self.signature = Signature(spec, self._multiplier, _find_natives(spec, graphs, options))
        self.only = graphs[0] if len(graphs) == 1 else None
        """The graph that takes every call, if one does."""
        self._graphs: dict[Hashable, LoadedGraph] = {
            tuple(t.multiply_batch(self._multiplier).shape for t in g.manifest.spec.inputs): g
            for g in graphs
        }
        self._lock = threading.Lock()

    def pick(self, inputs: Values) -> LoadedGraph:
        """Give the graph for these checked inputs."""
        if self.only is not None:
            return self.only
        key = (
            *(array.shape for array in inputs.values()),
            *(inputs[name].tobytes() for name in self._parameters),
        )
        with self._lock:
            if key not in self._graphs:
                graph = self._load_for(inputs)
                make_room(self._graphs)
                self._graphs[key] = graph
            return self._graphs[key]

    def swap(self, old: LoadedGraph, new: LoadedGraph) -> None:
        """Send the calls that went to `old` to `new`."""
        with self._lock:
            self._graphs = {k: new if each is old else each for k, each in self._graphs.items()}
            self.only = new if self.only is old else self.only

    def _load_for(self, inputs: Values) -> LoadedGraph:
        def show(shapes: Any) -> str:
            return ", ".join(map("{!r} {}".format, inputs, map(format_shape, shapes)))

        if self._source is None:
            raise ArgumentError(
                f"{self.signature.graph.name!r} has no graph for "
                f"{show(array.shape for array in inputs.values())}. It was compiled for "
                f"{'; '.join(map(show, self._graphs))}. Pad the inputs to one of these, or add "
                "theirs to `shapes`."
            )
        shapes = {
            tensor.name: shape and (shape[0] // self._multiplier, *shape[1:])
            for tensor in self._source.spec.inputs
            if not tensor.is_fixed and tensor.name not in self._parameters
            for shape in [inputs[tensor.name].shape]
        }
        special = specialize(self._source, shapes, {n: inputs[n] for n in self._parameters})
        return self._loader.load(special, special.name, self._options, self._target)


def _find_natives(
    spec: GraphSpec, graphs: Iterable[LoadedGraph], options: RunOptions
) -> dict[str, TensorSpec]:
    """Give the engine's form of each input that the caller passes unconverted."""
    natives = {tensor.name: tensor for tensor in spec.inputs}
    if (graph := next(iter(graphs), None)) is not None:
        own = {tensor.name: tensor for tensor in graph.manifest.native.inputs}
        natives |= {b.source.name: own[b.native] for b in graph.manifest.inputs if b.native}
    return {name: tensor for name, tensor in natives.items() if options.is_native_input(name)}
