"""Which of Qualcomm's files a device needs, and the one place that they all come from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from qairt._core.backends import LPAI, BackendSpec
from qairt._core.errors import DeviceError, UnsupportedError, cite
from qairt._protocol.options import FileFormat
from qairt._protocol.platforms import detect_platform, list_sdk_targets, name_library
from qairt._targets.interface import Program
from qairt._targets.libraries import read_sdk_version
from qairt._targets.remote import wheels
from qairt._targets.remote.address import System
from qairt._targets.remote.survey import Survey

# The DSP's own C++ runtime lies in one of these.
_DSP_FOLDERS = {
    System.ANDROID: ("/vendor/dsp/cdsp", "/vendor/lib/rfsa/adsp", "/system/lib/rfsa/adsp", "/dsp"),
    System.LINUX: ("/usr/lib/rfsa/adsp", "/usr/lib/dsp/cdsp", "/dsp"),
}


@dataclass(frozen=True)
class Runtime:
    """One release of Qualcomm's files. A run never takes files from two."""

    origin: str
    sdk_version: str | None
    folders: tuple[Path, ...] = ()
    """Where they are on this machine."""
    support: tuple[Path, ...] = ()
    on_device: str | None = None
    """The device's own folder of them, in which case nothing is sent."""

    def find(self, name: str) -> Path | None:
        return next((f / name for f in self.folders if (f / name).is_file()), None)

    def narrow_to(self, program: Program) -> "Runtime":
        """Leave out the skeletons for other LPAI hardware, which all have the same name."""
        version = program.chip and program.chip.lpai_version
        versions = {f.parent.name for f in self.folders if f.parent.name.startswith("lpai-")}
        if program.backend == LPAI and version is None and len(versions) > 1:
            raise UnsupportedError(
                f"The LPAI version of {program.chip} is unknown, and {self.origin} has skeletons "
                f"for {cite(sorted(versions))}. Leave only the right one in its lib folder."
            )
        others = versions - {f"lpai-{version}"} if version else set()
        return replace(self, folders=tuple(f for f in self.folders if f.parent.name not in others))

    def find_files(self, names: Sequence[str], purpose: str) -> dict[str, Path]:
        """Local paths of these files, and of those that go with them."""
        found = {name: path for name in names if (path := self.find(name))}
        if missing := [name for name in names if name not in found]:
            sought = [f for f in self.folders if not f.name.endswith("signed")]
            skeletons = (
                ", and for a skeleton lib/*/unsigned" if sought != list(self.folders) else ""
            )
            raise UnsupportedError(
                f"{purpose} needs {' and '.join(missing)}, which {self.origin} lacks (sought in "
                f"{', '.join(map(str, sought))}{skeletons}). Set QAIRT_SDK_ROOT to a complete SDK "
                "that supports this chip."
            )
        # Windows wants the signature of a skeleton beside it.
        signatures = [name.lower().replace("skel.so", ".cat") for name in names if "Skel" in name]
        extras = [*filter(None, map(self.find, signatures)), *self.support]
        return found | {path.name: path for path in extras}


def find_sdk_runtime(
    root: Path, platform: str, release: tuple[int, ...] | None = None
) -> Runtime | None:
    """Find an SDK's build for a platform, or None."""
    if not (root / "lib").is_dir():
        raise DeviceError(
            f"QAIRT_SDK_ROOT is {root}, which has no lib folder. Set it to the folder of one SDK "
            "version, the one that holds bin, lib and sdk.yaml."
        )
    for target in list_sdk_targets(platform, release):
        for kind in ("", "-safe"):
            if (libraries := root / f"lib{kind}" / target).is_dir():
                tools = dict.fromkeys([root / f"bin{kind}" / target, root / "bin" / target])
                # LPAI takes only a signed skeleton, which users make themselves.
                patterns = ("lpai-v*/signed", "*/unsigned")
                skeletons = [f for each in patterns for f in sorted(libraries.parent.glob(each))]
                version = read_sdk_version(libraries / "library")
                return Runtime(f"the SDK at {root}", version, (libraries, *tools, *skeletons))
    return None


def require_sdk(root: Path | None, survey: Survey, why: str) -> Runtime:
    """Find the SDK's build for a device, or raise an error that starts with `why`."""
    folder = " or ".join(f"lib/{t}" for t in list_sdk_targets(survey.platform, survey.release))
    if root is None:
        raise UnsupportedError(
            f"{why} through qnn-net-run from Qualcomm's QAIRT SDK, but QAIRT_SDK_ROOT is not set. "
            f"Download the SDK, and set the variable to the folder that holds {folder}."
        )
    if (runtime := find_sdk_runtime(root, survey.platform, survey.release)) is None:
        raise UnsupportedError(
            f"{why} through qnn-net-run, but the SDK at {root} has no {folder}. Set QAIRT_SDK_ROOT "
            f"to an SDK with a build for {survey.platform}."
        )
    return runtime


def _from_wheel(origin: str, wheel: wheels.Unpacked | None) -> Runtime | None:
    return wheel and Runtime(origin, wheel.sdk_version, (wheel.folder,), wheel.support)


def choose_worker_runtime(
    root: Path | None, survey: Survey, backend: BackendSpec, label: str
) -> Runtime:
    """Choose the user's libraries, else the device's own, else this machine's wheel."""
    platform = survey.platform
    name, system = name_library(backend.library_stem, platform), name_library("System", platform)
    sdk = find_sdk_runtime(root, platform, survey.release) if root else None
    for runtime in (sdk, _from_wheel("the fetched runtime", wheels.find_fetched(platform))):
        if runtime and runtime.find(name):
            return runtime
    for folder, names in (survey.python.libraries if survey.python else {}).items():
        if name in names and system in names:
            return Runtime(f"the device's {folder}", None, on_device=folder)
    own = _from_wheel("this machine's onnxruntime-qnn", wheels.find_installed())
    if platform == detect_platform() and own and own.find(name):
        return own
    in_wheel = backend.in_wheel and not (backend.needs_adreno and platform == "windows-x86_64")
    fetch = f"Run `qairt fetch-runtime {platform}`, or set" if in_wheel else "Set"
    sdk_state = f"the SDK at {root} has none" if root else "QAIRT_SDK_ROOT is not set"
    raise UnsupportedError(
        f"Backend {backend} on {label} needs {name} for {platform}. The device has none, "
        f"{sdk_state}, and none was fetched. {fetch} QAIRT_SDK_ROOT to Qualcomm's QAIRT SDK."
    )


def list_libraries(program: Program, survey: Survey) -> list[str]:
    """List a program's libraries: the backend's first, and the System library second."""
    platform, stem = survey.platform, program.backend.library_stem
    stems, skeleton = [stem, "System"], None
    if program.backend.on_dsp and not platform.endswith("x86_64"):
        if program.backend.per_chip:
            if program.format is FileFormat.DLC:
                stems.append("HtpPrepare")
            stem = f"HtpV{find_arch(program, survey)}"
        stems.append(f"{stem}Stub")
        # The DSP runs ELF files, whatever the system beside it.
        skeleton = f"libQnn{stem}Skel.so"
    return [*(name_library(stem, platform) for stem in stems), *filter(None, [skeleton])]


def find_arch(program: Program, survey: Survey) -> int:
    for chip in (survey.chip, program.chip):
        if chip is not None and chip.arch is not None:
            return chip.arch
    raise UnsupportedError(
        f"The NPU architecture of the device's chip ({survey.chip_name or 'not named'}) is "
        "unknown, and decides which libraries it needs. Pass soc_details='dsp_arch:v73', with "
        "the right version."
    )


def make_search_paths(folders: Sequence[str], system: System) -> dict[str, list[str]]:
    """Make search paths with our folders first, so that no other release's library is found."""
    paths = {
        "PATH" if system is System.WINDOWS else "LD_LIBRARY_PATH": list(folders),
        "ADSP_LIBRARY_PATH": [*folders, *_DSP_FOLDERS.get(system, ())],
    }
    return paths | ({"CDSP_LIBRARY_PATH": list(folders)} if system is System.QNX else {})
