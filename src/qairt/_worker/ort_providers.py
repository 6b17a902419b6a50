"""Adds an execution provider to ONNX Runtime's session options, or says why it cannot be used.

Left to itself, ONNX Runtime answers most such faults by running on the CPU.
"""

import functools
import importlib.util
import os
import pkgutil
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .._protocol.messages import EngineError
from .._protocol.platforms import is_arm, list_sdk_folders, name_library
from . import vulkan
from .npu_driver import announce_folder, can_load, require_driver
from .ort_library import ERROR, RECORD_ASSIGNMENT, import_onnxruntime, make_settings
from .windows_paths import shorten_folder

QNN = "QNNExecutionProvider"
OPENVINO = "OpenVINOExecutionProvider"
WEBGPU = "WebGpuExecutionProvider"


class Provider(NamedTuple):
    """An execution provider, and how to get it."""

    short_name: str
    plugin: str | None
    """The Python package that brings it to any build of ONNX Runtime."""
    remedy: str


_BROWSERS = "It exists only in browsers, in onnxruntime-web. Use the WebGPU provider here."
PROVIDERS = {
    QNN: Provider(
        "QNN",
        "onnxruntime_qnn",
        "Run `pip install onnxruntime-qnn`; it exists for Linux and Windows.",
    ),
    OPENVINO: Provider(
        "OpenVINO",
        "onnxruntime_ep_openvino",
        "In an environment of its own, install onnxruntime-openvino in place of onnxruntime; "
        "on Intel hardware, `pip install onnxruntime-ep-openvino` also works.",
    ),
    "XnnpackExecutionProvider": Provider(
        "XNNPACK", None, "Install an ONNX Runtime that was built with --use_xnnpack."
    ),
    "WebNNExecutionProvider": Provider("WebNN", None, _BROWSERS),
    WEBGPU: Provider("WebGPU", "onnxruntime_ep_webgpu", "Run `pip install 'open-qairt[gpu]'`."),
    "AzureExecutionProvider": Provider(
        "Azure", None, "Install PyPI's onnxruntime for Linux or Windows, which has it."
    ),
    "JsExecutionProvider": Provider("JS", None, _BROWSERS),
    "VitisAIExecutionProvider": Provider(
        "VitisAI", None, "Install AMD's Ryzen AI Software, which brings onnxruntime-vitisai."
    ),
    "CoreMLExecutionProvider": Provider(
        "CoreML", None, "It exists only on Apple's systems: install onnxruntime on macOS."
    ),
}

_ALLOW_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"
_VULKAN_REMEDY = (
    "Install libvulkan1 and your GPU's Vulkan driver; without a GPU, lavapipe from Mesa 25 or "
    "later computes in software."
)
# The options that decide whether a QNN backend starts.
_QNN_SETUP_KEYS = (
    "backend_path",
    "soc_model",
    "htp_arch",
    "device_id",
    "op_packages",
    "skip_qnn_version_check",
)

_registering = threading.Lock()
_registered: set[str] = set()


class Adapter(NamedTuple):
    """What the provider computes on. `software` marks an emulator or a software renderer."""

    name: str | None
    software: bool


class _UnavailableError(EngineError):
    """A provider that cannot run here. `rest` completes "The ... provider"."""

    def __init__(self, provider: str, rest: str) -> None:
        super().__init__(f"The {PROVIDERS[provider].short_name} provider {rest}", unavailable=True)


def attach(session_options: Any, provider: str, provider_options: Mapping[str, str]) -> Adapter:
    """Append `provider`, given by its long name. After an error, nothing has been appended."""
    devices = _find_plugin_devices(provider)
    options = dict(provider_options)
    adapter = Adapter(None, software=False)
    if provider == QNN:
        devices, adapter = _prepare_qnn(devices, options)
    elif provider == WEBGPU:
        adapter = _find_webgpu_adapter(devices, options)
    elif provider == OPENVINO:
        devices, adapter = _prepare_openvino(devices, options)
    _append(session_options, provider, devices, options)
    return adapter


def check_starts(provider: str, provider_options: Mapping[str, str]) -> Adapter:
    """Attach `provider` and create a session on it, as a test of this machine."""
    session_options = make_settings(ERROR, {})
    adapter = attach(session_options, provider, provider_options)
    if provider != QNN:  # `attach` has tried that one.
        try:
            session = _make_trial_session(session_options, "float32")
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            remedy = _VULKAN_REMEDY if provider == WEBGPU else PROVIDERS[provider].remedy
            raise _UnavailableError(
                provider, f"does not start: {_extract_reason(error)}. {remedy}"
            ) from error
        if provider not in session.get_providers():
            raise _UnavailableError(provider, "does not start. ONNX Runtime's log has the reason.")
    return adapter


def _make_trial_session(session_options: Any, dtype: str) -> Any:
    """The smallest session that shows whether a provider works."""
    model = pkgutil.get_data(__name__, f"trials/{dtype}.onnx")
    return import_onnxruntime().InferenceSession(model, session_options, enable_fallback=False)


def _append(
    session_options: Any, provider: str, devices: list[Any], options: dict[str, str]
) -> None:
    try:
        if devices:
            session_options.add_provider_for_devices(devices[:1], options)
        else:
            session_options.add_provider(provider, options)
    except Exception as error:
        raise EngineError(
            f"ONNX Runtime refused the {PROVIDERS[provider].short_name} provider: "
            f"{_extract_reason(error)}. Check its options against its documentation."
        ) from error


def _extract_reason(error: Exception) -> str:
    """ONNX Runtime's message, without the codes and C++ names that precede it."""
    return " ".join(str(error).rpartition(" : ")[2].split())[-300:].rstrip(".")


def _find_plugin_devices(provider: str) -> list[Any]:
    """The devices of a plugin, which is registered if need be; none for a built-in provider."""
    with _registering:
        if devices := _list_devices(provider):
            return devices
        is_built_in = provider in import_onnxruntime().get_available_providers()
        if is_built_in and provider not in _registered:
            return []
        _, plugin, remedy = PROVIDERS[provider]
        if plugin is None or importlib.util.find_spec(plugin) is None:
            raise _UnavailableError(provider, f"is not in the installed ONNX Runtime. {remedy}")
        _register(provider, plugin)
        if provider == WEBGPU and not _list_devices(WEBGPU):
            _register_for_any_adapter(plugin)
        if devices := _list_devices(provider):
            return devices
        if provider == QNN:
            require_driver()
            remedy = "It needs a Snapdragon with its NPU driver, or x86-64 for the emulator."
        elif provider == WEBGPU:
            remedy = f"Install or update the GPU's driver, and leave {_ALLOW_SOFTWARE} unset."
        raise _UnavailableError(provider, f"is installed, but finds no device here. {remedy}")


def _list_devices(provider: str) -> list[Any]:
    return [
        device
        for device in import_onnxruntime().get_ep_devices()
        if device.ep_name == provider and "library_path" in device.ep_metadata
    ]


def _register(provider: str, plugin: str) -> None:
    onnxruntime = import_onnxruntime()
    try:
        if provider in _registered:
            onnxruntime.unregister_execution_provider_library(provider)
            _registered.remove(provider)
        library = shorten_folder(importlib.import_module(plugin).get_library_path())
        onnxruntime.register_execution_provider_library(provider, library)
    except Exception as error:
        where = " in a folder whose path is ASCII" if "Unicode" in str(error) else ""
        raise _UnavailableError(
            provider,
            f"cannot be loaded from {plugin}: {_extract_reason(error)}. "
            f"Reinstall that package{where}.",
        ) from error
    _registered.add(provider)


def _register_for_any_adapter(plugin: str) -> None:
    """Register WebGPU again, told not to hide an adapter that is not a PCI GPU."""
    if sys.platform == "linux" and _ALLOW_SOFTWARE not in os.environ and _require_vulkan_adapters():
        os.environ[_ALLOW_SOFTWARE] = "1"
        try:
            _register(WEBGPU, plugin)
        finally:
            del os.environ[_ALLOW_SOFTWARE]


def _require_vulkan_adapters() -> tuple[vulkan.VulkanAdapter, ...]:
    try:
        adapters = vulkan.list_adapters()
    except OSError:
        raise _UnavailableError(WEBGPU, f"cannot load libvulkan.so.1. {_VULKAN_REMEDY}") from None
    if not adapters:
        raise _UnavailableError(WEBGPU, f"finds no Vulkan adapter. {_VULKAN_REMEDY}")
    return adapters


def _find_webgpu_adapter(devices: list[Any], options: Mapping[str, str]) -> Adapter:
    if sys.platform == "linux":
        low_power = options.get("powerPreference") == "low-power"
        chosen = vulkan.choose_adapter(_require_vulkan_adapters(), low_power)
        return Adapter(chosen.name, chosen.software)
    # The provider picks its GPU itself, so with several, all that is known is the candidates.
    names = [d.device.metadata.get("Description") or d.device.vendor for d in devices]
    software = bool(devices) and all(device.device.type.name == "CPU" for device in devices)
    return Adapter(" or ".join(dict.fromkeys(names)) or None, software)


def _prepare_openvino(devices: list[Any], options: dict[str, str]) -> tuple[list[Any], Adapter]:
    wanted = options.get("device_type")
    if devices and wanted:
        # The plugin is given a device in place of this option.
        offered = [device.ep_metadata.get("ov_device") for device in devices]
        if wanted not in offered:
            raise _UnavailableError(OPENVINO, f"has no device {wanted!r}. Choose one of {offered}.")
        devices = [devices[offered.index(options.pop("device_type"))]]
    name = devices[0].ep_metadata.get("ov_device") if devices else wanted
    return devices, Adapter(name, software=False)


def _prepare_qnn(devices: list[Any], options: dict[str, str]) -> tuple[list[Any], Adapter]:
    """Complete `options` with the paths of the libraries, and see that the backend starts."""
    backend = options.pop("backend_type", "htp")
    named = options.get("backend_path") or os.environ.get(f"QAIRT_{backend.upper()}_LIBRARY")
    library = shorten_folder(_find_qnn_library(named or name_library(backend.title())))
    options["backend_path"] = library
    announce_folder(library)
    stem = Path(library).name.lower().removeprefix("lib").partition(".")[0]
    hardware = {"qnnhtp": "NPU", "qnngpu": "GPU"}.get(stem)
    matching = [device for device in devices if device.device.type.name == hardware]
    if stem == "qnngpu" and not (is_arm() or matching):
        raise _UnavailableError(
            QNN, "runs its gpu backend only on Adreno. Use the WebGPU provider."
        )
    shares_memory = options.get("enable_htp_shared_memory_allocator") == "1"
    if shares_memory and sys.platform != "win32" and not can_load("libcdsprpc.so"):
        raise _UnavailableError(
            QNN,
            "needs libcdsprpc.so for enable_htp_shared_memory_allocator, and only a Snapdragon's "
            "NPU driver has it. Leave that option out here.",
        )

    records = stem in ("qnnsaver", "qnnir")
    if "qnn_saver_path" in options:
        options["qnn_saver_path"], records = _find_qnn_library(options["qnn_saver_path"]), True
    if options.get("dump_qnn_ir_dlc") == "1":
        ir_library = options.get("qnn_ir_backend_path") or name_library("Ir")
        options["qnn_ir_backend_path"] = shorten_folder(_find_qnn_library(ir_library))
        records = True
    devices = matching or devices
    # A recording backend would write files, and a list of chips is only ever compiled for.
    if not records and "," not in options.get("soc_model", "") + options.get("htp_arch", ""):
        setup = tuple((key, options[key]) for key in _QNN_SETUP_KEYS if key in options)
        _try_qnn(hardware, setup)
    emulated = stem == "qnnhtp" and not (is_arm() or matching)
    return devices, Adapter(Path(library).name, software=emulated or records)


def _find_qnn_library(name: str) -> str:
    """Find a library: a path as it is, and a bare name in the wheel, the SDK and the system."""
    if Path(name).name != name:
        if not Path(name).is_file():
            raise _UnavailableError(
                QNN, f"cannot find the library {Path(name).absolute()}. Correct the path."
            )
        return str(Path(name).absolute())
    sought = []
    if importlib.util.find_spec("onnxruntime_qnn") is not None:
        folder = Path(importlib.import_module("onnxruntime_qnn").LIB_DIR_FULL_PATH)
        if (folder / name).is_file():
            return str(folder / name)
        sought.append(str(folder))
    candidates = [name]
    if root := os.environ.get("QAIRT_SDK_ROOT"):
        folders = list_sdk_folders(Path(root).absolute())
        candidates[:0] = (str(folder / name) for folder in folders)
        sought += map(str, folders)
    for candidate in candidates:
        if can_load(candidate):
            return candidate
    raise _UnavailableError(
        QNN,
        f"cannot find the library {name}, which was sought in "
        + " and ".join([*sought, "the system's library path"])
        + ". It comes with Qualcomm's QAIRT SDK: set QAIRT_SDK_ROOT to the SDK's folder, or give "
        "the library's path.",
    )


@functools.cache
def _try_qnn(hardware: str | None, setup: tuple[tuple[str, str], ...]) -> None:
    """Offer a backend one node, since one that fails to start raises nothing and takes none."""
    devices = _list_devices(QNN)
    devices = [device for device in devices if device.device.type.name == hardware] or devices
    failure = None
    # Some chips have no floating point, and some backends little else.
    for dtype in ("int32", "float32") if hardware == "NPU" else ("float32", "int32"):
        session_options = make_settings(ERROR, RECORD_ASSIGNMENT)
        _append(session_options, QNN, devices, dict(setup))
        try:
            parts = _make_trial_session(session_options, dtype).get_provider_graph_assignment_info()
        except Exception as error:  # noqa: BLE001
            failure = error
            continue
        if any(part.ep_name == QNN for part in parts):
            return
    if hardware == "NPU":
        require_driver()
    given = ", ".join(f"{key}={value}" for key, value in setup)
    raise _UnavailableError(
        QNN,
        f"does not start with {given}, so everything would run on the CPU. Check those values "
        "and, on a device, the NPU's driver. ONNX Runtime's log has the reason; a model call shows "
        "it with log_level='error'.",
    ) from failure
