"""Targets that run programs in a worker, here or on a device."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from pathlib import Path

from qairt._core.errors import QairtError
from qairt._protocol.messages import Libraries
from qairt._protocol.options import EngineOptions
from qairt._targets.interface import Channel, Program, Target
from qairt._targets.worker import Worker


class WorkerTarget(Target):
    """A target whose programs run in workers, as `WorkerSession`s.

    For each load, `libraries` is called first, then `stage`, then `start_worker` if needed.
    """

    shares_memory = False
    """Whether the worker is on this machine, and can map this process's memory."""

    def __init__(self) -> None:
        self._workers: dict[Hashable, Worker] = {}

    @abstractmethod
    def find_libraries(self, program: Program, options: EngineOptions) -> Libraries | None:
        """The QNN libraries, by the worker's paths; None for a program that needs none."""

    @abstractmethod
    def stage(self, path: Path, companions: Sequence[Path] = ()) -> str:
        """The worker's path of a local file. `companions` must lie beside it, under their names."""

    @abstractmethod
    def start_worker(self, libraries: Libraries | None) -> Channel:
        """Start a worker that can load these libraries."""

    def explain(self, error: QairtError) -> QairtError:
        """Add what this target knows about a failure."""
        return error

    def get_worker(
        self, libraries: Libraries | None, soc_model: int | None, options: EngineOptions
    ) -> Worker:
        """Get the worker for these settings. Chips, libraries and op packages leak within one."""
        lane = (options.stream, options.host_cores)
        key = (libraries, soc_model, options.provider, options.backend_settings, lane)
        if key not in self._workers:
            worker = Worker(lambda: self.start_worker(libraries), self.label)
            self._workers.setdefault(key, worker)
        return self._workers[key]

    def stop_workers(self) -> None:
        for worker in list(self._workers.values()):
            worker.stop()
