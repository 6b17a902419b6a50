"""A device as a target: our worker where it has Python, and qnn-net-run where it has none."""

from typing import Any

from qairt._core.backends import HTP, BackendSpec
from qairt._core.errors import UnsupportedError
from qairt._protocol.options import EngineOptions
from qairt._targets.interface import Program, Session, Target, TargetFacts
from qairt._targets.remote.address import AdbAddress, SshAddress, System
from qairt._targets.remote.device import RemoteDevice, Settings
from qairt._targets.remote.launcher import RemoteWorkerTarget
from qairt._targets.remote.net_run import NetRunTarget

_targets: dict[tuple[object, ...], "RemoteTarget"] = {}


class RemoteTarget(Target):
    """A device, which is driven by a worker or by qnn-net-run once it has been surveyed."""

    is_device = True

    def __init__(self, device: RemoteDevice) -> None:
        self.device = device
        self.label = device.label
        self._chosen: RemoteWorkerTarget | NetRunTarget | None = None

    @property
    def _driver(self) -> RemoteWorkerTarget | NetRunTarget:
        if self._chosen is None:
            device, python = self.device, self.device.survey.python
            # adb's only device has a name by now.
            self.label = device.label
            driver = NetRunTarget(device) if python is None else RemoteWorkerTarget(device, python)
            self._chosen = self._chosen or driver
        return self._chosen

    def find_facts(self, backend: BackendSpec) -> TargetFacts:
        return self._driver.find_facts(backend)

    def open(self, program: Program, options: EngineOptions, timeout: float | None) -> Session:
        driver = self._driver if options.extension is None else NetRunTarget(self.device)
        return driver.open(program, options, timeout)

    def describe(self) -> dict[str, str]:
        """Facts for `qairt doctor`."""
        driver, survey = self._driver, self.device.survey
        chip, store = survey.chip, self.device.store()
        try:
            runtime = driver.find_runtime(HTP)
            libraries = f"QNN {runtime.sdk_version or 'of unknown version'} from {runtime.origin}"
            chip = driver.find_facts(HTP).chip
        except UnsupportedError as error:
            libraries = f"none. {error}"
        python = survey.python
        return {
            "device": self.device.label,
            "platform": f"{survey.platform} (HTP emulator)" if survey.emulated else survey.platform,
            "chip": str(chip or survey.chip_name or "not named"),
            "route": f"worker, on Python {python.version}" if python else "qnn-net-run",
            "onnxruntime": "yes" if python and python.has_onnxruntime else "no",
            "libraries": libraries,
            "folder": store.root,
            "storage": f"{store.measure_usage().total / 1e9:.2f} of {store.limit / 1e9:g} GB",
        }

    def clean(self) -> dict[str, Any]:
        """Remove all that was sent, but for what other processes use."""
        if isinstance(self._chosen, RemoteWorkerTarget):
            self._chosen.stop_workers()
        store = self.device.store()
        freed, kept = store.clean()
        return {"folder": store.root, "device": self.device.label, "freed": freed, "kept": kept}


def get_remote_target(system: System, address: AdbAddress | SshAddress) -> RemoteTarget:
    """Get the one target for a device, so that its connection and workers are shared."""
    settings = Settings.from_environment()
    key = (system, address, settings)
    if key not in _targets:
        _targets.setdefault(key, RemoteTarget(RemoteDevice(system, address, settings)))
    return _targets[key]
