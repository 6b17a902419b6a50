"""A device without Python runs the SDK's qnn-net-run, once for all the inputs of a call."""

import contextlib
import functools
import itertools
import logging
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from qairt._core.backends import BackendSpec
from qairt._core.errors import DeviceError, ExecutionError, UnsupportedError, WorkerLostError, warn
from qairt._core.tensors import Array, GraphSpec, TensorSpec
from qairt._protocol.options import EngineOptions, FileFormat
from qairt._protocol.platforms import (
    detect_platform,
    name_extension_library,
    name_library,
    name_tool,
)
from qairt._protocol.scratch import make_scratch_folder
from qairt._targets.identification import identify_chip
from qairt._targets.interface import (
    Inference,
    Inputs,
    LoadReport,
    Program,
    Schedule,
    Session,
    Target,
    TargetFacts,
)
from qairt._targets.libraries import require_library
from qairt._targets.remote import net_run_command as command
from qairt._targets.remote import net_run_profile as profiles
from qairt._targets.remote import runtime as runtimes
from qairt._targets.remote.device import RemoteDevice, Settings, detect_system
from qairt._targets.remote.net_run_profile import Timed, Viewer
from qairt._targets.remote.store import Store
from qairt._targets.remote.transport import (
    MAX_REPLY_BYTES,
    describe_status,
    take_last_lines,
    to_printable,
)
from qairt._targets.worker import emit_native

_KEPT_OUTPUT_BYTES = 256 << 10
_LEVEL_OF_TAG = {"ERROR": logging.ERROR, "WARN": logging.WARNING, "VERBOSE": logging.DEBUG}


class NetRunTarget(Target):
    """A device, or this machine, that runs programs with qnn-net-run."""

    def __init__(self, device: RemoteDevice) -> None:
        self.label = None if device.is_local else device.label
        self._device = device

    def find_runtime(self, backend: BackendSpec) -> runtimes.Runtime:
        device, survey = self._device, self._device.survey
        why = f"These options for {backend} are applied"
        if survey.python is None:
            why = f"{device.label} has no Python 3.10 or newer for our worker, so it is driven"
        return runtimes.require_sdk(device.sdk_root, survey, why)

    def find_facts(self, backend: BackendSpec) -> TargetFacts:
        survey = self._device.survey
        emulated = survey.emulated and backend.on_dsp
        facts = TargetFacts(survey.chip, emulated, self.find_runtime(backend).sdk_version, False)
        if survey.emulated:
            return facts
        return identify_chip(facts, self._device.label, survey.chip_name)

    def open(self, program: Program, options: EngineOptions, timeout: float | None) -> Session:
        if program.format is FileFormat.ONNX:
            raise UnsupportedError(
                f"This model needs ONNX Runtime, and {self._device.label} has only qnn-net-run. "
                "Run it without `provider`; if it is an EPContext model, compile its source again."
            )
        runtime = self.find_runtime(program.backend).narrow_to(program)
        return NetRunSession(self._device, runtime, program, options)


@functools.cache
def make_local_target(settings: Settings) -> Target:
    """Make a target of this machine's qnn-net-run, for options that the C API cannot take."""
    return NetRunTarget(RemoteDevice(detect_system(), None, settings))


def _find_viewer(sdk_root: Path | None) -> Viewer | None:
    tools = runtimes.find_sdk_runtime(sdk_root, detect_platform()) if sdk_root else None
    if tools is None:
        return None
    program = tools.find(name_tool("qnn-profile-viewer"))
    reader = tools.find(name_library("JsonProfilingReader"))
    return Viewer(program, reader) if program and reader else None


class NetRunSession(Session):
    """A program whose files are on the device. Each call starts the tool and loads it."""

    batched = True

    def __init__(
        self,
        device: RemoteDevice,
        runtime: runtimes.Runtime,
        program: Program,
        options: EngineOptions,
    ) -> None:
        self._device, self._transport = device, device.transport
        self._program, self._options = program, options
        self._viewer = _find_viewer(device.sdk_root)
        if self._viewer is None and options.profiling_level is not None:
            raise UnsupportedError(
                f"Profiles from {device.label} are read by the SDK's qnn-profile-viewer and its "
                f"JSON reader, which {runtime.origin} lacks for {detect_platform()}. "
                "Use a complete SDK, on a Linux or Windows host."
            )
        platform = device.survey.platform
        self._tool = name_tool("qnn-net-run", platform)
        self._dlc_loader = name_library("ModelDlc", platform)
        self._extensions = name_extension_library(program.backend.library_stem, platform)
        self._backend, *others = runtimes.list_libraries(program, device.survey)
        names = [self._tool, *([] if options.library else [self._backend]), *others]
        if program.format is FileFormat.DLC:
            names.append(self._dlc_loader)
        if command.make_backend_json(program, options):
            names.append(self._extensions)
        self._files = runtime.find_files(names, f"Backend {program.backend} on {device.label}")
        if options.library:
            self._files[self._backend] = require_library(options.library, "The backend library")
        packages = [Path(package.path) for package in options.op_packages]
        self._files |= {path.name: path for path in packages if path.is_file()}
        # Any other op package is taken to be installed on the device.
        self._package_folders = [path.parent.as_posix() for path in packages if not path.is_file()]
        self._warned_of_times = False

        started = time.perf_counter()
        self._deploy(device.store())
        unapplied = command.list_unapplied(program, options)
        self.report = LoadReport(time.perf_counter() - started, unapplied=unapplied)

    def _deploy(self, store: Store) -> tuple[dict[str, str], str]:
        """The device's paths of the SDK's files, and of the model."""
        name = self._program.format.value
        # The paths keep their files on the device.
        self._deployed = store.deploy(self._files), store.deploy({name: self._program.path})[name]
        return self._deployed

    def run(self, graph: str, inputs: Sequence[Array], timeout: float | None = None) -> Inference:
        [inference] = self.run_all(graph, lambda: [inputs], Schedule(), timeout)
        return inference

    def run_all(
        self, graph: str, inputs: Inputs, schedule: Schedule, timeout: float | None = None
    ) -> Iterator[Inference]:
        spec = self._program.batch_graphs(self._options.batch_multiplier)[graph]
        store = self._device.store()
        with store.make_scratch() as folder:
            sent = self._send_inputs(folder, spec, itertools.islice(inputs(), schedule.count))
            if not sent:
                return
            script = self._prepare(store, folder, graph, schedule)
            planned = None if schedule.seconds is not None else schedule.count or sent
            if timeout is not None:
                # Each inference may take the timeout, and so may loading.
                timeout = timeout * (1 + (planned or 1)) + (schedule.seconds or 0)
            seconds = self._invoke(script, graph, timeout)
            results = f"{folder}/{command.OUTPUT_FOLDER}"
            count, times = self._read_times(results, planned, seconds)
            kept = count if schedule.keep is None else min(count, schedule.keep)
            outputs = self._collect(results, spec, kept)
            for _, timed in zip(range(count), times, strict=False):
                yield Inference(next(outputs, None), *timed)

    def _send_inputs(self, folder: str, graph: GraphSpec, inputs: Iterable[Sequence[Array]]) -> int:
        count = 0
        for tensors in inputs:
            for position, array in enumerate(tensors):
                path = f"{folder}/{command.name_input_file(count, position)}"
                self._transport.upload([array.tobytes()], path)
            count += 1
        self._transport.upload(
            [command.make_input_list(graph, count)], f"{folder}/{command.INPUT_LIST}"
        )
        return count

    def _prepare(self, store: Store, folder: str, graph: str, schedule: Schedule) -> str:
        """Send the configuration, and give the script that runs the tool."""
        program, options = self._program, self._options
        paths, model = self._deploy(store)
        arguments = [paths[self._tool], f"--backend={paths[self._backend]}"]
        if program.format is FileFormat.DLC:
            arguments += [f"--model={paths[self._dlc_loader]}", f"--dlc_path={model}"]
        else:
            arguments.append(f"--retrieve_context={model}")
        configs = command.make_config_files(program, options, paths.get(self._extensions, ""))
        for name, content in configs.items():
            self._transport.upload([content], f"{folder}/{name}")
        if configs:
            arguments.append(f"--config_file={command.CONFIG_FILE}")
        arguments += command.make_flags(program, options, graph, schedule, timed=bool(self._viewer))
        folders = dict.fromkeys(path.rpartition("/")[0] for path in paths.values())
        search = runtimes.make_search_paths([*folders, *self._package_folders], self._device.system)
        return self._transport.shell.launch(arguments, folder, search)

    def _invoke(self, script: str, graph: str, timeout: float | None) -> float:
        """Run the tool to its end, and give the seconds that took."""
        failure = f"Cannot run graph {graph!r}: qnn-net-run on {self._device.label}"
        started, output = time.monotonic(), bytearray()
        with self._transport.report_loss():
            with contextlib.closing(self._transport.start(script)) as process:
                try:
                    while data := process.read(None if timeout is None else started + timeout):
                        output += data
                        del output[:-_KEPT_OUTPUT_BYTES]
                except TimeoutError:
                    raise WorkerLostError(
                        f"{failure} did not finish within {timeout:g} s, which is the timeout for "
                        "loading and for each inference, and was stopped. Raise `timeout`."
                    ) from None
            status = process.require_status()
        said = f"{to_printable(output)}\n{process.take_log()}"
        self._forward_log(said)
        if status != 0:
            complaints = re.findall(r"(?im)^.*(?:error|fail|unable|cannot|not found).*$", said)
            reason = take_last_lines("\n".join(complaints) or said).replace("\n", "\n  ")
            error = ExecutionError(f"{failure} {describe_status(status)}.\n  {reason}")
            raise self._device.explain(error, said)
        return time.monotonic() - started

    def _forward_log(self, text: str) -> None:
        if (least := self._options.log_level) is not None:
            for line in filter(None, text.splitlines()):
                levels = (level for tag, level in _LEVEL_OF_TAG.items() if tag in line[:40])
                if (level := next(levels, logging.INFO)) >= least:
                    emit_native(level, line)

    def _read_times(
        self, results: str, count: int | None, whole: float
    ) -> tuple[int, Iterable[Timed]]:
        """How many inferences ran, and what each took."""
        reason = "the SDK has no qnn-profile-viewer for this machine"
        if self._viewer is not None:
            try:
                profile = self._read_profile(self._viewer, results)
                found = len(profile.inferences)
                if not found or count not in (None, found):
                    raise profiles.UnreadableProfileError(f"it has {found} inferences, not {count}")
            except profiles.UnreadableProfileError as error:
                reason = f"its profile cannot be read ({error})"
            else:
                self.report.seconds, self.report.events = profile.loading
                return found, profile.inferences
        if self._options.profiling_level is not None:
            raise ExecutionError(
                f"qnn-net-run ran on {self._device.label}, but {reason}. Run without profiling, "
                "or with another version of the SDK."
            )
        if not self._warned_of_times:
            self._warned_of_times = True
            warn(f"Latencies include the start of qnn-net-run and loading, because {reason}.")
        count = count or self._count_completed(results)
        return count, itertools.repeat(Timed(whole / count))

    def _read_profile(self, viewer: Viewer, results: str) -> profiles.Profile:
        with make_scratch_folder() as folder:
            log = Path(folder, profiles.LOG_NAME)
            chunks = self._transport.download(f"{results}/{log.name}", profiles.MAX_PROFILE_BYTES)
            try:
                with log.open("wb") as file:
                    file.writelines(chunks)
            except DeviceError as error:
                if self._transport.lost:
                    raise
                raise profiles.UnreadableProfileError(str(error).partition("\n")[0]) from None
            return profiles.view(viewer, log)

    def _count_completed(self, results: str) -> int:
        path = f"{results}/execution_metadata.yaml"
        metadata = b"".join(self._transport.download(path, MAX_REPLY_BYTES))
        if stated := re.search(rb"inferences_completed: *([1-9][0-9]{0,8})\b", metadata):
            return int(stated[1])
        raise ExecutionError(
            f"qnn-net-run on {self._device.label} did not say how many inferences it ran. "
            "Give num_inferences in place of duration."
        )

    def _collect(self, results: str, graph: GraphSpec, count: int) -> Iterator[list[Array]]:
        if not count:
            return
        listing = self._transport.run(
            self._transport.shell.list_first_results(results), limit=16 << 20
        )
        paths = command.find_output_paths(graph, set(listing.values("file")))
        for number in range(count):
            yield [
                self._pull(f"{results}/{before}Result_{number}{after}", tensor)
                for (before, after), tensor in zip(paths, graph.outputs, strict=True)
            ]

    def _pull(self, path: str, tensor: TensorSpec) -> Array:
        size = tensor.nbytes
        data = bytearray().join(self._transport.download(path, size))
        if len(data) != size:
            raise DeviceError(
                f"{path} on {self._device.label} has {len(data):,} bytes, not {size:,}. If its "
                "disk is full, free space with `qairt devices clean`, or lower keep_num_outputs."
            )
        return np.frombuffer(data, tensor.dtype).reshape(tensor.fixed_shape)

    def close(self) -> None:
        self._deployed = {}, ""
