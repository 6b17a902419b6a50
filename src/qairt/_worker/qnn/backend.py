"""A loaded QNN backend library, with its log, backend and device handles."""

import atexit
import contextlib
import ctypes
from collections.abc import Callable, Iterator
from ctypes import byref, c_char_p, c_void_p

from ..._protocol.messages import EngineError, Npu
from ..._protocol.options import EngineOptions
from ..npu_driver import announce_folder, require_driver, require_snapdragon
from ..windows_paths import shorten_folder
from . import abi, configs, log

SLOTS = {
    "backendCreate": 1,
    "backendGetBuildId": 4,
    "backendRegisterOpPackage": 5,
    "backendFree": 8,
    "contextCreate": 9,
    "contextGetBinarySize": 11,
    "contextGetBinary": 12,
    "contextCreateFromBinary": 13,
    "contextFree": 14,
    "graphCreate": 15,
    "graphAddNode": 18,
    "graphFinalize": 19,
    "graphRetrieve": 20,
    "graphExecute": 21,
    "tensorCreateGraphTensor": 24,
    "logCreate": 25,
    "logSetLogLevel": 26,
    "logFree": 27,
    "profileCreate": 28,
    "profileSetConfig": 29,
    "profileGetEvents": 30,
    "profileGetSubEvents": 31,
    "profileGetEventData": 32,
    "profileFree": 34,
    "memRegister": 35,
    "memDeRegister": 36,
    "deviceGetPlatformInfo": 37,
    "deviceGetInfrastructure": 39,
    "deviceCreate": 40,
    "deviceFree": 43,
    "errorGetMessage": 48,
}
_NOT_SUPPORTED = 1000
# Saver and Ir.
_RECORDER_IDS = (2, 9)
_LPAI_ID = 12

_backends: dict[tuple[object, ...], "Backend"] = {}
_soc_models: dict[str, int | None] = {}


def _load_provider(library: str) -> abi.Provider:
    library = shorten_folder(library)
    announce_folder(library)
    return abi.Provider(library, "QnnInterface_getProviders", table_offset=40)


def read_build_id(library: str) -> bytes:
    build_id = c_char_p()
    if get_build_id := _load_provider(library).get_function(SLOTS["backendGetBuildId"], 1):
        get_build_id(byref(build_id))
    return build_id.value or b""


def probe_npu(library: str) -> Npu:
    """Ask an HTP library which chip it runs on. That needs neither a stub nor the driver."""
    platform = c_void_p()
    if get_info := _load_provider(library).get_function(SLOTS["deviceGetPlatformInfo"], 2):
        get_info(None, byref(platform))
    # Its count of devices and the first of them, which points at what only an HTP has.
    if platform.value and abi.read("I", platform.value + 8):
        own = abi.read("Q", abi.read("Q", platform.value + 16) + 32)
        if own and (soc_model := abi.read("I", own + 16)):
            return Npu(soc_model, arch=abi.read("I", own + 24), vtcm_mb=abi.read("Q", own + 8))
    require_snapdragon()
    raise EngineError("Qualcomm's HTP library finds no NPU that it knows.", unavailable=True)


class Backend:
    """A backend library with its log, backend and device handles."""

    @classmethod
    def get_shared(cls, library: str, soc_model: int | None, options: EngineOptions) -> "Backend":
        """The one instance for these settings; it lasts as long as the process."""
        if _soc_models.setdefault(library, soc_model) != soc_model:
            raise EngineError(
                f"this process has already run as soc_model {_soc_models[library]}, and QNN keeps "
                f"that setting, so it cannot run as {soc_model}. Unset QAIRT_IN_PROCESS, which "
                "gives each chip a process of its own"
            )
        key = (library, *options.backend_settings)
        if key not in _backends:
            _backends[key] = cls(library, soc_model, options)
        _backends[key].set_log_level(options.log_level)
        return _backends[key]

    def __init__(self, library: str, soc_model: int | None, options: EngineOptions) -> None:
        self.provider = _load_provider(library)
        backend_id: int = abi.read("I", self.provider.address)
        self.is_htp = backend_id == abi.HTP_BACKEND_ID
        self.finalizes_loaded_graphs = backend_id == _LPAI_ID
        self.only_records = backend_id in _RECORDER_IDS
        self._functions: dict[str, Callable[..., int]] = {}
        self._log_level = log.to_qnn_level(options.log_level)
        log.forward_from = options.log_level
        self.spill_groups: dict[int, int] = {}
        """The first context of each group that shares a spill-fill buffer, by the buffer's MB."""
        greeting = ""
        try:
            self.log = self.create("logCreate", log.callback, self._log_level)
            greeting = log.take_errors()
            self._start(soc_model, options)
        except EngineError as error:
            if self.is_htp:
                require_driver(greeting + error.message)
            raise

    def _start(self, soc_model: int | None, options: EngineOptions) -> None:
        # At exit the library would call back into an interpreter that is gone.
        atexit.register(self.try_call, "logFree", self.log)
        try:
            settings = configs.configure_backend(options)
            self.handle = self.create("backendCreate", self.log, settings.array)
        except EngineError as error:
            if options.platform_options is None:
                raise
            message = f"platform_options {options.platform_options!r} were refused: {error}"
            raise EngineError(message, error.code) from None
        atexit.register(self.try_call, "backendFree", self.handle)

        self.device = c_void_p()
        if self.is_htp:
            settings = configs.configure_device(soc_model, options)
            self.device = self.create("deviceCreate", self.log, settings.array)
            atexit.register(self.try_call, "deviceFree", self.device)
        for package in options.op_packages:
            self.call(
                "backendRegisterOpPackage",
                self.handle,
                package.path.encode(),
                package.interface_provider.encode(),
                package.target.encode() if package.target else None,
                about=f"op package {package.path!r}",
            )

    def set_log_level(self, python_level: int | None) -> None:
        if log.forward_from == python_level and self._log_level == log.to_qnn_level(python_level):
            return
        log.forward_from, self._log_level = python_level, log.to_qnn_level(python_level)
        self.try_call("logSetLogLevel", self.log, self._log_level)

    @contextlib.contextmanager
    def log_traffic(self) -> Iterator[None]:
        """Have the library log enough to fill `log.traffic`."""
        log.traffic.clear()
        self.try_call("logSetLogLevel", self.log, max(self._log_level, log.INFO))
        try:
            yield
        finally:
            self.try_call("logSetLogLevel", self.log, self._log_level)

    def get_function(self, name: str, arguments: int) -> Callable[..., int]:
        if name not in self._functions:
            found = self.provider.get_function(SLOTS[name], arguments)
            self._functions[name] = found or (lambda *_: _NOT_SUPPORTED)
        return self._functions[name]

    def try_call(self, name: str, *arguments: object) -> int:
        return self.get_function(name, len(arguments))(*arguments)

    def call(self, name: str, *arguments: object, about: str = "") -> None:
        log.errors.clear()
        status = self.try_call(name, *arguments)
        if status:
            raise self.make_error(f"{name} of {about}" if about else name, status)

    def create(self, name: str, *arguments: object, about: str = "") -> c_void_p:
        """Call a function whose last argument receives a handle."""
        handle = c_void_p()
        self.call(name, *arguments, byref(handle), about=about)
        return handle

    def make_error(self, action: str, status: int) -> EngineError:
        code, details, meaning = status & 0xFFFF, log.take_errors(), c_char_p()
        self.try_call("errorGetMessage", ctypes.c_void_p(status), byref(meaning))
        explained = f" ({abi.decode(meaning.value).strip().rstrip('.')})" if meaning.value else ""
        return EngineError(f"{action} failed with QNN error {code}{explained}{details}", code)
