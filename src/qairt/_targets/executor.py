"""A `concurrent.futures.Executor` or a Dask cluster as a target.

A task names its program by a key. A worker that has neither loaded nor cached that program says
so, and only then is sent the files, which is once for each worker.
"""

import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, CancelledError
from pathlib import Path
from typing import Any, NamedTuple

from qairt._core import parallel
from qairt._core.backends import BackendSpec
from qairt._core.cache import Entry, find_entry, find_or_build
from qairt._core.errors import ExecutionError, QairtError, WorkerLostError
from qairt._core.tensors import Array
from qairt._protocol.options import EngineOptions
from qairt._targets.interface import (
    Inference,
    LoadReport,
    Program,
    Schedule,
    Session,
    Target,
    TargetFacts,
)
from qairt._targets.local import LOCAL

_MAX_ATTEMPTS = 4
_MAX_LOADED = 2

_here = threading.local()
_streams = itertools.count(1000)


class _Task(NamedTuple):
    """An inference for an executor to run, or a load.

    It holds no `Path`, since Windows and Linux cannot unpickle each other's.
    """

    key: str
    files: tuple[str, ...]
    """The names of the program's file and its companions."""
    program: dict[str, Any]
    """Its other fields."""
    options: EngineOptions
    graph: str | None
    """None only loads."""
    inputs: Sequence[Array]
    timeout: float | None


def _find_facts(backend: BackendSpec) -> TargetFacts:
    return LOCAL.find_facts(backend)


def _work(task: _Task, files: dict[str, bytes] | None) -> Inference | LoadReport | None:
    """Run a task in the executor, or return None to ask for the program's files."""
    if not hasattr(_here, "loaded"):
        _here.loaded, _here.stream = {}, next(_streams)
    key, identity = task.key, (task.key, task.program["chip"], task.options)
    if identity not in _here.loaded:
        entry = find_entry(key) or find_entry(f"sent-{key}") or (files and _store(key, files))
        if not entry:
            return None
        path, *companions = (entry.folder / name for name in task.files)
        local = Program(**task.program, path=path, companions=tuple(companions))
        # Each of the executor's threads has a worker, and a core, of its own.
        options = task.options._replace(stream=_here.stream, threads=1)
        if len(_here.loaded) >= _MAX_LOADED:
            _here.loaded.pop(next(iter(_here.loaded)))[0].close()
        session = LOCAL.open(local, options, task.timeout)
        _here.loaded[identity] = (session, entry)
    loaded: Session = _here.loaded[identity][0]
    if task.graph is None:
        return loaded.report
    (inference,) = loaded.run_all(task.graph, lambda: [task.inputs], Schedule(), task.timeout)
    return inference


def _store(key: str, files: dict[str, bytes]) -> Entry:
    def build(folder: Path) -> dict[str, Any]:
        for name, data in files.items():
            (folder / name).write_bytes(data)
        return {}

    return find_or_build(f"sent-{key}", build)


class ExecutorTarget(Target):
    """Runs each inference as a task of an executor or a Dask cluster."""

    def __init__(self, executor: Any) -> None:
        self.executor = executor
        self.capacity = parallel.estimate_capacity(executor)
        self.is_dask = parallel.is_dask_client(executor)
        self.label = "a Dask cluster" if self.is_dask else f"a {type(executor).__name__}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ExecutorTarget) and other.executor is self.executor

    def __hash__(self) -> int:
        return id(self.executor)

    def find_facts(self, backend: BackendSpec) -> TargetFacts:
        facts: TargetFacts = self.call(_find_facts, backend)
        return facts

    def call(self, function: Callable[..., object], *arguments: object) -> Any:
        try:
            return parallel.submit(self.executor, function, *arguments).result()
        except (QairtError, CancelledError):
            raise
        except BrokenExecutor as error:
            raise ExecutionError(
                f"The executor is broken: {error} The results so far are whole; make a new "
                "executor for the rest. A Dask cluster replaces a lost worker by itself."
            ) from error
        except Exception as error:
            raise ExecutionError(
                f"The executor could not run a task: {error!r}. Keep it open until the last "
                "result is read, and give each of its workers the same version of open-qairt."
            ) from error

    def open(self, program: Program, options: EngineOptions, timeout: float | None) -> Session:
        fields = dict(vars(program))
        paths = (fields.pop("path"), *fields.pop("companions"))
        key, names = program.path.parent.name, tuple(path.name for path in paths)
        return _ExecutorSession(self, _Task(key, names, fields, options, None, (), timeout), paths)


class _ExecutorSession(Session):
    """A program that each of the executor's workers loads when it first meets it."""

    concurrent = True

    def __init__(self, target: ExecutorTarget, load: _Task, paths: Sequence[Path]) -> None:
        self._target, self._load, self._paths = target, load, paths
        self._sending = threading.Lock()
        self._scattered: Any = None
        self.report = self._run_task(load)

    def run(self, graph: str, inputs: Sequence[Array], timeout: float | None = None) -> Inference:
        task = self._load._replace(graph=graph, inputs=inputs, timeout=timeout)
        inference: Inference = self._run_task(task)
        return inference

    def close(self) -> None:
        self._scattered = None

    def _run_task(self, task: _Task) -> Any:
        """Run a task, again if its worker was lost: an inference has no side effects."""
        for _ in range(_MAX_ATTEMPTS - 1):
            try:
                return self._attempt(task)
            except (WorkerLostError, CancelledError):
                self._scattered = None
        return self._attempt(task)

    def _attempt(self, task: _Task) -> Any:
        return self._target.call(_work, task, None) or self._target.call(
            _work, task, self._gather_files()
        )

    def _gather_files(self) -> Any:
        with self._sending:
            if self._scattered is not None:
                return self._scattered
            files = {path.name: path.read_bytes() for path in self._paths}
            if not self._target.is_dask:
                return files
            (self._scattered,) = self._target.executor.scatter([files], hash=False)
            return self._scattered
