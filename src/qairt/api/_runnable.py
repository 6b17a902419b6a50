"""What `Model` and `CompiledModel` have in common: being called."""

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

from qairt._accuracy.judged import JudgedExecutor
from qairt._backends.options import RunOptions
from qairt._compiler.artifact import AnyModel, Artifact
from qairt._compiler.description import describe_model
from qairt._core.errors import ArgumentError, QairtError
from qairt._core.progress import track
from qairt._core.tensors import GraphSpec, TensorSpec
from qairt._runtime.graph_names import require_graph
from qairt._runtime.record import ACTIVE
from qairt._runtime.sessions import make_room
from qairt._targets.interface import Target
from qairt._targets.local import LOCAL
from qairt.api._placement import find_target, place_stream
from qairt.api.configs.common import ExecutionInputData, ExecutionResult

if TYPE_CHECKING:
    from qairt.api.configs.device import Device
    from qairt.api.executor.execution_config import ExecutionConfig

_PLAIN_VALUES = (str, int, float, type(None))
_DEFAULTS = RunOptions()


class _NotPicklableError(QairtError, TypeError):
    """A TypeError, as pickle's own refusals are."""


class Runnable:
    """A model that can be called. It stays loaded between calls, until `destroy`."""

    _IS_COMPILED = False

    def __init__(self) -> None:
        raise TypeError(
            f"A {type(self).__name__} comes from qairt.convert, qairt.compile or qairt.load."
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Open a file as `qairt.load` does. Raises a `QairtError` if it holds the other class."""
        from qairt.api._opening import open_file

        model = open_file(path)
        if (isinstance(model, Artifact) and model.is_compiled) != cls._IS_COMPILED:
            raise ArgumentError(
                f"{os.fspath(path)!r} is {'not ' * cls._IS_COMPILED}compiled, so it is no "
                f"{cls.__name__}. Open it with qairt.load."
            )
        return cls._wrap(model)

    @classmethod
    def _wrap(cls, model: AnyModel) -> Self:
        made = cls.__new__(cls)
        made._hold(model)
        return made

    def _hold(self, model: AnyModel) -> None:
        self._model, self._judged = model, JudgedExecutor(model)
        self._set_defaults({}, LOCAL)

    def _set_defaults(self, fields: Mapping[str, Any], target: Target) -> None:
        self._fields, self._target = fields, target
        self._known_options: dict[Hashable, RunOptions] = {}

    @property
    def name(self) -> str:
        """The name of the file or the model that it came from."""
        return self._model.name

    @property
    def graph_names(self) -> list[str]:
        """The names of its graphs, in order."""
        return list(self._model.graphs)

    @property
    def graphs(self) -> Mapping[str, GraphSpec]:
        """Each graph's `inputs` and `outputs`, by its name."""
        return self._model.graphs

    @property
    def graphs_info(self) -> list[GraphSpec]:
        """Each graph, with its `name`, `inputs` and `outputs`."""
        return list(self.graphs.values())

    @property
    def input_tensors(self) -> list[TensorSpec]:
        """The inputs in the source model's order, one graph's after another's."""
        return [tensor for graph in self.graphs.values() for tensor in graph.inputs]

    @property
    def output_tensors(self) -> list[TensorSpec]:
        """The outputs in the source model's order, one graph's after another's."""
        return [tensor for graph in self.graphs.values() for tensor in graph.outputs]

    @property
    def quantized(self) -> bool:
        """Whether it computes in integers."""
        return self._model.quantized

    def describe(self) -> dict[str, Any]:
        """Give its chip, SDK, graphs and tensors as plain values, as `qairt inspect` shows them."""
        return describe_model(self._model)

    def initialize(
        self,
        *,
        device: "Device | None" = None,
        config: "ExecutionConfig | None" = None,
        **fields: Any,
    ) -> None:
        """Load the model now rather than in the first call.

        The arguments are a call's, and become the defaults of later calls, until `destroy`.

        Raises:
            QairtError: It cannot be compiled or loaded as asked. The earlier defaults stay.
        """
        previous = self._fields, self._target
        self._set_defaults(_merge_fields({}, config, fields), find_target(device))
        try:
            options = self._make_options(None, {})
            for graph in options.engine.enable_graphs or self.graphs:
                require_graph(graph, self.graphs, "enable_graphs")
                self._judged.executor.load(graph, options, self._target)
        except BaseException:
            self._set_defaults(*previous)
            raise

    def destroy(self) -> None:
        """Free what is loaded, and forget the defaults. A later call loads it again."""
        self._set_defaults({}, LOCAL)
        self._judged.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.destroy()

    def __call__(
        self,
        inputs: ExecutionInputData,
        *,
        device: "Device | None" = None,
        graph_names: str | Sequence[str] | None = None,
        config: "ExecutionConfig | None" = None,
        **fields: Any,
    ) -> ExecutionResult:
        """Run the model.

        Args:
            inputs: An array, a dict of arrays by name, a list of either, or an input list's path.
                For several graphs, a dict of those by graph.
            device: Where to run; by default, this machine.
            graph_names: The graphs to run, of a model that has several.
            config: How to run.
            **fields: Fields of `ExecutionConfig`, which win over `config`.

        Returns:
            The outputs by name, with a record of the run in `run`.

        Raises:
            AccuracyError: The result is wrong. The error's `result` holds it.
            QairtError: An input or an option does not fit, or the model cannot run as asked.
        """
        target = self._target if device is None else find_target(device)
        result = self._judged.run(inputs, self._make_options(config, fields), target, graph_names)
        if result.profiling_data is not None and (recording := ACTIVE.get()):
            recording.add(result.profiling_data)
        return result

    def map(
        self,
        iterable: Iterable[Any] | str | os.PathLike[str],
        *,
        state: Mapping[str, str] | None = None,
        devices: "Sequence[Device] | None" = None,
        executor: Any = None,
        device: "Device | None" = None,
        graph_names: str | None = None,
        progress: bool = False,
        config: "ExecutionConfig | None" = None,
        **fields: Any,
    ) -> Iterator[ExecutionResult]:
        """Run the model on each item, lazily and in order. Other arguments are a call's.

        Args:
            iterable: Each inference's inputs, or an input list's path.
            state: Outputs that feed the next inference, as `{"output": "input"}`.
            devices: Devices that share the work.
            executor: A `concurrent.futures.Executor` or a Dask client that shares the work.
            progress: Whether to show a bar on a terminal.

        Returns:
            An iterator with a result for each item.

        Raises:
            QairtError: As a call does, once the results before the failing item have been given.
        """
        options = self._make_options(config, fields)
        options, targets = place_stream(options, device, devices, executor, self._target)
        if not isinstance(graph_names, str | None):
            raise ArgumentError(
                f"`map` runs one graph, but graph_names is {graph_names!r}. Give a name."
            )
        if state is not None and (len(targets) > 1 or executor is not None):
            raise ArgumentError(
                "With `state`, each inference needs the one before, so the work cannot be "
                "spread. Use one device and no executor."
            )
        recording = ACTIVE.get()
        results = self._judged.map(
            iterable, options, targets, graph_names, state, recording and recording.add
        )
        if progress:
            length = len(iterable) if isinstance(iterable, list | tuple) else None
            results = track(results, self.name, options.schedule.count or length)
        return (result for result in results if result.data is not None)

    def _make_options(
        self, config: "ExecutionConfig | None", fields: Mapping[str, Any]
    ) -> RunOptions:
        """Translate a call's options. Plain keywords are remembered, since validating is slow."""
        recording = ACTIVE.get()
        key: Hashable = None
        if config is None and recording is None:
            key = (*fields.items(), *map(type, fields.values())) if fields else ()
            if fields and not all(isinstance(value, _PLAIN_VALUES) for value in fields.values()):
                key = None
            elif options := self._known_options.get(key):
                return options
        given = _merge_fields(self._fields, config, fields)
        options = _DEFAULTS
        if given or recording or os.environ.get("QAIRT_LOG_LEVEL"):
            from qairt.api._options import make_run_options
            from qairt.api.executor.execution_config import ExecutionConfig

            options = make_run_options(ExecutionConfig(**given), self._model, recording)
        if key is not None:
            make_room(self._known_options)
            self._known_options[key] = options
        return options

    def __reduce__(self) -> NoReturn:
        raise _NotPicklableError(
            f"{self.name!r} cannot be pickled or copied. Save it and pass the path, which "
            "qairt.load opens anywhere; or spread the work with map(executor=...)."
        )

    def __repr__(self) -> str:
        def show(graph: GraphSpec) -> str:
            inputs, outputs = (", ".join(map(str, side)) for side in (graph.inputs, graph.outputs))
            return f"{graph.name}({inputs}) -> ({outputs})"

        return f"<{type(self).__name__} {'; '.join(map(show, self.graphs.values()))}>"


def _merge_fields(
    defaults: Mapping[str, Any], config: "ExecutionConfig | None", fields: Mapping[str, Any]
) -> dict[str, Any]:
    if config is None:
        return {**defaults, **fields}
    from qairt.api.executor.execution_config import ExecutionConfig

    if not isinstance(config, ExecutionConfig):
        raise ArgumentError(
            f"config is a {type(config).__name__}. Expected an ExecutionConfig, or its fields as "
            "keywords."
        )
    given = {name: getattr(config, name) for name in config.model_fields_set}
    return {**defaults, **given, **fields}
