"""This machine: the emulator on x86, and the real NPU on a Snapdragon."""

import os
from collections.abc import Hashable, Sequence
from pathlib import Path

from qairt._core.backends import BackendSpec
from qairt._core.errors import UnsupportedError
from qairt._protocol import shared_memory
from qairt._protocol.messages import Libraries
from qairt._protocol.options import EngineOptions, FileFormat
from qairt._protocol.platforms import is_arm
from qairt._targets import libraries as installed
from qairt._targets.chip_names import detect_chip
from qairt._targets.interface import Channel, Program, Session, TargetFacts
from qairt._targets.process import ProcessChannel
from qairt._targets.worker import Worker
from qairt._targets.worker_session import WorkerSession
from qairt._targets.worker_target import WorkerTarget


class LocalTarget(WorkerTarget):
    """This machine, whose workers are subprocesses."""

    shares_memory = shared_memory.AVAILABLE

    def find_facts(self, backend: BackendSpec) -> TargetFacts:
        if not backend.compiles_ahead:
            return TargetFacts(detect_chip(), emulated=False, sdk_version=None)
        version = installed.read_sdk_version(installed.find_backend_library(backend))
        emulated = backend.on_dsp and not is_arm()
        return TargetFacts(detect_chip(), emulated, version)

    def find_libraries(self, program: Program, options: EngineOptions) -> Libraries | None:
        if program.format is FileFormat.ONNX:
            return None
        if program.backend.needs_adreno and not is_arm():
            raise UnsupportedError(
                "QNN's GPU library runs only on an Adreno GPU. Name a Snapdragon with `device=`, "
                "or run the ONNX model, which uses WebGPU here."
            )
        return find_local_libraries(program.backend, options.library)

    def stage(self, path: Path, companions: Sequence[Path] = ()) -> str:
        return str(path)

    def start_worker(self, libraries: Libraries | None) -> Channel:
        return ProcessChannel()

    def open(self, program: Program, options: EngineOptions, timeout: float | None) -> Session:
        if options.extension is not None:
            from qairt._targets.remote.device import Settings
            from qairt._targets.remote.net_run import make_local_target

            return make_local_target(Settings.from_environment()).open(program, options, timeout)
        # ONNX Runtime prints its log, so only a worker's can be captured.
        on_cpu = program.format is FileFormat.ONNX and options.provider is None
        if (on_cpu and options.log_level is None) or os.environ.get("QAIRT_IN_PROCESS") == "1":
            from qairt._targets.in_process import OrtSession, QnnSession

            libraries = self.find_libraries(program, options)
            if libraries is None:
                return OrtSession(program, options)
            return QnnSession(program, libraries, options)
        return WorkerSession(self, program, options, timeout)

    def get_helper(self, job: str, *settings: Hashable) -> Worker:
        """A worker for one of the compiler's jobs, apart from those that run: it grows larger."""
        if (job, settings) not in self._workers:
            self._workers.setdefault((job, settings), Worker(ProcessChannel))
        return self._workers[job, settings]


def find_local_libraries(
    backend: BackendSpec, library: str | None = None, sdk_root: Path | None = None
) -> Libraries:
    if library is None:
        path = installed.find_backend_library(backend, sdk_root)
    else:
        path = installed.require_library(library, "The backend library")
    return Libraries(str(path), str(installed.find_system_library(path)))


LOCAL = LocalTarget()
