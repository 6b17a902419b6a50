"""What `Model` and `CompiledModel` have in common: being called."""

import os
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self

from qairt._calls.runner import Runner
from qairt._compiler.artifact import Artifact
from qairt._compiler.source import Source
from qairt._core.errors import ArgumentError, QairtError, listed
from qairt._core.tensors import GraphSpec, TensorSpec
from qairt._runtime.dispatch import make_room
from qairt._runtime.options import RunOptions
from qairt._targets.interface import Target
from qairt.api.configs.common import ExecutionInputData, ExecutionResult
from qairt.api.profiler._active import ACTIVE

if TYPE_CHECKING:
    from qairt.api.configs.device import Device
    from qairt.api.executor.execution_config import ExecutionConfig

_PLAIN_VALUES = (str, int, float, type(None))
_DEFAULTS = RunOptions()


class _NotPicklableError(QairtError, TypeError):
    """A TypeError, as pickle's own refusals are."""


class _Initialized(NamedTuple):
    fields: Mapping[str, Any]
    target: Target | None


def target_of(device: "Device | None") -> Target | None:
    if device is None:
        return None
    from qairt.api.configs import _device_target
    from qairt.api.configs.device import Device

    if not isinstance(device, Device):
        raise ArgumentError(
            f"device is a {type(device).__name__}. Expected qairt.Device(type=..., identifier=...)."
        )
    return _device_target.target_of(device)


class Runnable:
    _runner: Runner

    @classmethod
    def _of(cls, model: Source | Artifact) -> Self:
        made = cls.__new__(cls)
        made._hold(model)
        return made

    def __init__(self) -> None:
        raise TypeError(
            f"A {type(self).__name__} comes from qairt.convert, qairt.compile or qairt.load."
        )

    def _hold(self, model: Source | Artifact) -> None:
        self._runner = Runner(model)
        self._initialized = _Initialized({}, None)
        self._known_options: dict[Hashable, RunOptions] = {}

    @property
    def name(self) -> str:
        return self._runner.model.name

    @property
    def graph_names(self) -> list[str]:
        return list(self._runner.graphs)

    @property
    def graphs(self) -> Mapping[str, GraphSpec]:
        """Each graph's `inputs` and `outputs`, by its name."""
        return dict(self._runner.graphs)

    @property
    def input_tensors(self) -> list[TensorSpec]:
        """In the source model's order; with several graphs, one graph's after another's."""
        return [tensor for graph in self._runner.graphs.values() for tensor in graph.inputs]

    @property
    def output_tensors(self) -> list[TensorSpec]:
        return [tensor for graph in self._runner.graphs.values() for tensor in graph.outputs]

    @property
    def quantized(self) -> bool:
        model = self._runner.model
        return model.quantized if isinstance(model, Source) else model.manifest.quantized

    def initialize(
        self,
        *,
        device: "Device | None" = None,
        config: "ExecutionConfig | None" = None,
        **fields: Any,
    ) -> None:
        """Load the model now rather than in the first call.

        The device and the options become the defaults of later calls, until `destroy`.
        """
        previous = self._initialized
        self._initialized = _Initialized(_merged({}, config, fields), target_of(device))
        self._known_options = {}
        try:
            self._runner.initialize(self._options(None, {}), self._initialized.target)
        except BaseException:
            self._initialized, self._known_options = previous, {}
            raise

    def destroy(self) -> None:
        """Free what is loaded. A later call loads it again."""
        self._initialized, self._known_options = _Initialized({}, None), {}
        self._runner.close()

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
        """Run the model. `fields` are those of `ExecutionConfig`, and win over `config`.

        Raises `AccuracyError` in place of returning a wrong result.
        """
        target = self._initialized.target if device is None else target_of(device)
        result = self._runner.run(inputs, self._options(config, fields), target, graph_names)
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
        """One result for each item, lazily and in order.

        `state={"output": "input"}` feeds outputs back. `devices`, or an `executor` (any
        `concurrent.futures.Executor`, or a Dask client), share the work.
        """
        options = self._options(config, fields)
        places = {"device": device, "devices": devices, "executor": executor}
        if len(given := [name for name, place in places.items() if place is not None]) > 1:
            raise ArgumentError(f"{listed(given)} each say where to run. Give one of them.")
        if not isinstance(graph_names, str | None):
            raise ArgumentError(
                f"`map` runs one graph, but graph_names is {graph_names!r}. Give a name."
            )
        targets = [self._initialized.target if device is None else target_of(device)]
        if devices is not None:
            if not isinstance(devices, Collection) or isinstance(devices, str):
                raise ArgumentError(
                    f"devices is a {type(devices).__name__}. Expected a list of qairt.Device."
                )
            targets = list(dict.fromkeys(map(target_of, devices)))
            if not targets:
                raise ArgumentError("devices is empty. Name at least one, or leave it out.")
        elif executor is not None:
            from qairt._targets.executor import ExecutorTarget

            targets = [cluster := ExecutorTarget(executor)]
            # Twice as many, so that a worker's next task is already waiting.
            options = replace(options, streams=options.streams or 2 * cluster.capacity)
        if state is not None and (len(targets) > 1 or executor is not None):
            raise ArgumentError(
                "With `state`, each inference needs the one before, so the work cannot be "
                "spread. Use one device and no executor."
            )
        recording = ACTIVE.get()
        results = self._runner.stream(
            iterable, options, targets, graph_names, state, recording and recording.add
        )
        if progress:
            from qairt._core.progress import tracked

            total = options.schedule.count or (
                len(iterable) if isinstance(iterable, list | tuple) else None
            )
            results = tracked(results, self.name, total)
        return (result for result in results if result.data is not None)

    def _options(self, config: "ExecutionConfig | None", fields: Mapping[str, Any]) -> RunOptions:
        recording = ACTIVE.get()
        key: Hashable = None
        if config is None and recording is None:
            key = (*fields.items(), *map(type, fields.values())) if fields else ()
            if fields and not all(isinstance(value, _PLAIN_VALUES) for value in fields.values()):
                key = None
            elif options := self._known_options.get(key):
                return options
        given = _merged(self._initialized.fields, config, fields)
        if given or recording or os.environ.get("QAIRT_LOG_LEVEL"):
            from qairt.api._options import run_options
            from qairt.api.executor.execution_config import ExecutionConfig

            model = self._runner.model
            own = "CPU" if isinstance(model, Source) else model.manifest.backend.name
            options = run_options(ExecutionConfig(**given), own, self.graph_names, recording)
        else:
            options = _DEFAULTS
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
        def shown(graph: GraphSpec) -> str:
            inputs, outputs = (", ".join(map(str, side)) for side in (graph.inputs, graph.outputs))
            return f"{graph.name}({inputs}) -> ({outputs})"

        return f"<{type(self).__name__} {'; '.join(map(shown, self._runner.graphs.values()))}>"


def _merged(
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
    return {
        **defaults,
        **{name: getattr(config, name) for name in config.model_fields_set},
        **fields,
    }
