"""A device with Python runs our worker, which stays resident between calls."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from qairt._core.backends import HTP, BackendSpec
from qairt._core.chips import Chip
from qairt._core.errors import ExecutionError, QairtError, UnsupportedError, WorkerLostError
from qairt._protocol.messages import Done, Identify, Libraries
from qairt._protocol.options import EngineOptions, FileFormat
from qairt._protocol.platforms import name_library
from qairt._targets import bundle
from qairt._targets.identification import identify_chip, probe_chip
from qairt._targets.interface import Channel, Program, Session, TargetFacts
from qairt._targets.libraries import require_library
from qairt._targets.remote import runtime as runtimes
from qairt._targets.remote.device import RemoteDevice
from qairt._targets.remote.failures import diagnose
from qairt._targets.remote.runtime import Runtime
from qairt._targets.remote.survey import Python
from qairt._targets.remote.transport import COMMAND_SECONDS, UNREACHABLE
from qairt._targets.worker import MAX_VERSION_BYTES, Worker
from qairt._targets.worker_session import WorkerSession
from qairt._targets.worker_target import WorkerTarget

_WORKER = "worker.pyz"


class RemoteWorkerTarget(WorkerTarget):
    """A device on which our worker runs."""

    def __init__(self, device: RemoteDevice, python: Python) -> None:
        super().__init__()
        self.label = device.label
        self._device, self._python = device, python
        self._runtimes: dict[BackendSpec, Runtime] = {}
        self._probed: Chip | None = None
        self._starts = 0

    def find_runtime(self, backend: BackendSpec) -> Runtime:
        if backend not in self._runtimes:
            device = self._device
            runtime = runtimes.choose_worker_runtime(
                device.sdk_root, device.survey, backend, device.label
            )
            if runtime.on_device is not None:
                name = name_library(backend.library_stem, device.survey.platform)
                version = self._read_version(runtime.on_device, name)
                runtime = dataclasses.replace(runtime, sdk_version=version)
            self._runtimes[backend] = runtime
        return self._runtimes[backend]

    def _read_version(self, folder: str, name: str) -> str | None:
        """Ask one of the device's own libraries which SDK it is from."""
        library = f"{folder}/{name}"
        worker = self._make_helper(library)
        request, action = Identify(library), f"load {name}"
        try:
            _, blobs = worker.request(request, Done, action, (), COMMAND_SECONDS, MAX_VERSION_BYTES)
        except UnsupportedError as error:
            raise self.explain(error) from None
        finally:
            worker.stop()
        version = re.search(rb"\d+\.\d+\.\d+", b"".join(blobs))
        return version[0].decode() if version else None

    def open(self, program: Program, options: EngineOptions, timeout: float | None) -> Session:
        starts = self._starts
        try:
            return WorkerSession(self, program, options, timeout)
        except WorkerLostError as error:
            if self._starts != starts or isinstance(error.__cause__, TimeoutError):
                raise
        # That worker was an earlier model's, and may have been dead since long ago.
        return WorkerSession(self, program, options, timeout)

    def find_facts(self, backend: BackendSpec) -> TargetFacts:
        survey = self._device.survey
        emulated = survey.emulated and backend.on_dsp
        version = self.find_runtime(backend).sdk_version if backend.compiles_ahead else None
        facts = TargetFacts(survey.chip, emulated, version, self._python.has_onnxruntime)
        if survey.emulated:
            return facts
        probe = self._probe_chip if backend.per_chip else None
        return identify_chip(facts, self._device.label, survey.chip_name, probe)

    def _probe_chip(self) -> Chip:
        if self._probed is None:
            runtime = self.find_runtime(HTP)
            name = name_library(HTP.library_stem, self._device.survey.platform)
            library = f"{runtime.on_device}/{name}"
            if runtime.on_device is None:
                files = runtime.find_files([name], f"Backend {HTP} on {self.label}")
                library = self._device.store().deploy(files)[name]
            self._probed = probe_chip(self._make_helper(library), library)
        return self._probed

    def _make_helper(self, library: str) -> Worker:
        return Worker(lambda: self.start_worker(Libraries(library, "")), self.label)

    def find_libraries(self, program: Program, options: EngineOptions) -> Libraries | None:
        if program.format is FileFormat.ONNX:
            if not self._python.has_onnxruntime:
                raise UnsupportedError(
                    f"This model needs ONNX Runtime, which {self._python.program} on {self.label} "
                    "lacks. Install onnxruntime there, name another Python in QAIRT_DEVICE_PYTHON, "
                    "or run a model that is wholly on the HTP."
                )
            return None
        names = runtimes.list_libraries(program, self._device.survey)
        if options.library is None:
            runtime = self.find_runtime(program.backend).narrow_to(program)
        else:
            library = require_library(options.library, "The backend library")
            runtime, names[0] = Runtime("its folder", None, (library.parent,)), library.name
        if runtime.on_device is not None:
            return Libraries(*(f"{runtime.on_device}/{name}" for name in names[:2]))
        files = runtime.find_files(names, f"Backend {program.backend} on {self.label}")
        paths = self._device.store().deploy(files)
        return Libraries(paths[names[0]], paths[names[1]])

    def stage(self, path: Path, companions: Sequence[Path] = ()) -> str:
        if not path.is_file():
            # An op package may be installed on the device.
            return path.as_posix()
        # A model's own name is left out, so that a renamed copy is not sent again.
        name = path.name if path.suffix in (".so", ".dll") else f"model{path.suffix}"
        files = {companion.name: companion for companion in companions} | {name: path}
        return self._device.store().deploy(files)[name]

    def start_worker(self, libraries: Libraries | None) -> Channel:
        self._starts += 1
        transport, store = self._device.transport, self._device.store()
        # Python reads it as it imports, so the path is kept, which pins the file.
        self._zipapp = store.deploy({_WORKER: bundle.build_zipapp()})[_WORKER]
        search = {}
        if libraries is not None:
            folder = libraries.backend.rpartition("/")[0]
            search = runtimes.make_search_paths([folder], self._device.system)
        # QNN needs no package, and Python starts sooner without looking for any.
        flags = ["-B"] if libraries is None else ["-B", "-S"]
        command = [self._python.program, *flags, self._zipapp]
        return transport.start(transport.shell.launch(command, store.root, search))

    def explain(self, error: QairtError) -> QairtError:
        if isinstance(error, WorkerLostError) and UNREACHABLE in str(error):
            happened = str(error).partition(". The next call")[0]
            return WorkerLostError(f"{happened}. {self._device.transport.remedy_for_loss}")
        if isinstance(error, ExecutionError):
            return self._device.explain(error)
        # A library that does not load leaves nothing in the device's log.
        explanation = diagnose(str(error), code=None, arch=None).explanation
        return type(error)(f"{error}\n{explanation}") if explanation else error
