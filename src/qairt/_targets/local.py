"""This machine: the emulator on x86, and the real NPU on a Snapdragon."""

import functools
import os
from collections.abc import Hashable, Sequence
from pathlib import Path

from qairt._core.backends import HTP, BackendSpec
from qairt._core.chips import Chip, resolve_chip
from qairt._core.errors import ExecutionError, QairtError, UnsupportedError
from qairt._protocol import shared_memory
from qairt._protocol.messages import Libraries
from qairt._protocol.options import EngineOptions, FileFormat
from qairt._protocol.platforms import is_arm
from qairt._targets import libraries as installed
from qairt._targets.chip_names import detect_chip, name_chip, read_own_names
from qairt._targets.identification import identify_chip, probe_chip
from qairt._targets.interface import Channel, Program, Session, TargetFacts
from qairt._targets.process import ProcessChannel
from qairt._targets.worker import Worker
from qairt._targets.worker_session import WorkerSession
from qairt._targets.worker_target import WorkerTarget


class LocalTarget(WorkerTarget):
    """This machine, whose workers are subprocesses."""

    shares_memory = shared_memory.AVAILABLE

    def find_facts(self, backend: BackendSpec) -> TargetFacts:
        facts, library = TargetFacts(detect_chip(), emulated=False, sdk_version=None), None
        if backend.compiles_ahead:
            library = installed.find_backend_library(backend)
            emulated = backend.on_dsp and not is_arm()
            facts = TargetFacts(facts.chip, emulated, installed.read_sdk_version(library))
        if not is_arm():
            return facts
        probe = functools.partial(_probe_chip, str(library)) if backend.per_chip else None
        return identify_chip(facts, "this machine", name_chip(read_own_names()), probe)

    def find_default_chip(self, backend: BackendSpec = HTP) -> Chip:
        """Find the chip to compile for when none is named: on a Snapdragon, its own."""
        if not (backend.per_chip and is_arm()):
            return resolve_chip()
        facts = self.find_facts(backend)
        if facts.unknown_chip or facts.chip is None:
            raise UnsupportedError(facts.unknown_chip)
        return facts.chip

    def can_compile_for(self, chip: Chip) -> bool:
        """Tell whether HTP's compiler builds for a chip. On a Snapdragon it knows only that one."""
        if not is_arm() or (facts := self.find_facts(HTP)).unknown_chip:
            return True
        return facts.chip is None or facts.chip.soc_model == chip.soc_model

    def explain(self, error: QairtError) -> QairtError:
        if not (is_arm() and isinstance(error, ExecutionError)):
            return error
        from qairt._targets.remote.failures import diagnose

        if explanation := diagnose(str(error), error.code, arch=None).explanation:
            error.args = (f"{error}\n{explanation}",)
        return error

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


@functools.cache
def _probe_chip(library: str) -> Chip:
    return probe_chip(Worker(ProcessChannel), library)


def find_local_libraries(
    backend: BackendSpec, library: str | None = None, sdk_root: Path | None = None
) -> Libraries:
    if library is None:
        path = installed.find_backend_library(backend, sdk_root)
    else:
        path = installed.require_library(library, "The backend library")
    return Libraries(str(path), str(installed.find_system_library(path)))


LOCAL = LocalTarget()
