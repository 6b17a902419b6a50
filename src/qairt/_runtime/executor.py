"""Keeps the graphs of one model loaded between calls."""

import os
import threading
import weakref
from collections.abc import Hashable

from qairt._compiler.artifact import Artifact
from qairt._compiler.source import Source
from qairt._core.errors import ArgumentError, ExecutionError, suggest
from qairt._runtime.dispatch import Dispatcher, common_spec, make_room
from qairt._runtime.loaded import LoadedGraph
from qairt._runtime.loader import Loader
from qairt._runtime.options import RunOptions
from qairt._runtime.preparation import needs_fixed_shapes, require_enabled
from qairt._runtime.sessions import OPEN_SESSIONS
from qairt._targets.interface import Target

_executors: "weakref.WeakSet[Executor]" = weakref.WeakSet()
# ONNX Runtime's threads do not survive a fork, so freeing a parent's session would wait for ever.
_inherited: list[object] = []


class Executor:
    """One model, with a dispatcher for each graph, set of options and target that was asked for."""

    def __init__(self, model: Source | Artifact) -> None:
        self.model = model
        graphs = (
            [model.spec] if isinstance(model, Source) else [g.spec for g in model.manifest.graphs]
        )
        self.graphs = {graph.name: graph for graph in graphs}
        self._reset()
        _executors.add(self)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._dispatchers: dict[Hashable, Dispatcher] = {}
        self.loader = Loader(self.model)

    def load(self, graph: str | None, options: RunOptions, target: Target) -> Dispatcher:
        """With no graph, the inputs' shapes choose one."""
        key = (graph, options.key, target)
        if dispatcher := self._dispatchers.get(key):
            return dispatcher
        with self._lock:
            if key not in self._dispatchers:
                dispatcher = self._make_dispatcher(graph, options, target)
                make_room(self._dispatchers)
                self._dispatchers[key] = dispatcher
            return self._dispatchers[key]

    def swap(self, old: LoadedGraph, new: LoadedGraph) -> None:
        """Send the calls that went to `old` to `new`."""
        with self._lock:
            for dispatcher in self._dispatchers.values():
                dispatcher.swap(old, new)

    def close(self) -> None:
        with self._lock:
            self.loader.pool.close()
            self._dispatchers.clear()

    def _make_dispatcher(self, name: str | None, options: RunOptions, target: Target) -> Dispatcher:
        if name is not None:
            graphs = self._load_up_front(name, options, target)
            return Dispatcher(self.graphs[name], graphs, self.loader, options, target)
        names = options.engine.enable_graphs or self.graphs
        graphs = [graph for n in names if (graph := self.load(n, options, target).only)]
        spec = common_spec(self.model.name, [self.graphs[name] for name in names])
        return Dispatcher(spec, graphs, self.loader, options, target)

    def _load_up_front(self, name: str, options: RunOptions, target: Target) -> list[LoadedGraph]:
        """The graph, unless it has to be specialized for each call's inputs."""
        self._require_names(name, options)
        source = self.model if isinstance(self.model, Source) else None
        if source and not source.is_static and needs_fixed_shapes(options, target):
            return []
        try:
            return [self.loader.load(self.model, name, options, target)]
        except ExecutionError:
            # ONNX Runtime wants every branch to fit the shapes, even one that is never taken.
            if source and source.parameter_inputs:
                return []
            raise

    def _require_names(self, graph: str, options: RunOptions) -> None:
        names = list(self.graphs)
        require_enabled(graph, names, options)
        inputs = [tensor.name for spec in self.graphs.values() for tensor in spec.inputs]
        if not isinstance(options.native_inputs, bool):
            unknown = [name for name in options.native_inputs if name not in inputs]
            if unknown:
                raise ArgumentError(
                    f"native_input_tensor_names has {unknown[0]!r}, which is not an input of the "
                    f"model. {suggest(unknown[0], inputs)}"
                )
        if others := options.optional_outputs.keys() - {None, *names}:
            other = others.pop()
            raise ArgumentError(
                f"optional_output_tensor_names has the key {other!r}, which is not a graph of the "
                f"model. {suggest(other, names)}"
            )
        if len(names) > 1 and options.optional_outputs.get(None):
            raise ArgumentError(
                "optional_output_tensor_names is a list, but the model has several graphs. Give "
                f"a dict by graph, such as {{{graph!r}: [...]}}."
            )


def _forget_sessions() -> None:
    import ctypes

    _inherited.extend(OPEN_SESSIONS)
    for executor in list(_executors):
        _inherited.append(executor._dispatchers)
        executor._reset()
    # Not even the interpreter's exit may free them.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_inherited))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_sessions)
