"""Run models on Qualcomm's Hexagon NPU: convert, quantize, compile, execute, profile."""

import importlib as _importlib
import os as _os
import typing as _typing

from qairt._core.errors import AccuracyError, AccuracyWarning, QairtError, QairtWarning
from qairt._version import __version__

# ONNX Runtime reads this once, when it loads.
_os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if _typing.TYPE_CHECKING:
    from qairt import providers
    from qairt._core.preprocess import ImagePreprocess
    from qairt.api._check import check
    from qairt.api._compare import compare
    from qairt.api._compile import compile
    from qairt.api._convert import convert
    from qairt.api._estimate import estimate
    from qairt.api._load import load
    from qairt.api.compiled_model import CompiledModel
    from qairt.api.compiler.config import CompileConfig, TuneConfig
    from qairt.api.configs.common import BackendType, ExecutionResult
    from qairt.api.configs.device import Device, DevicePlatformType, RemoteDeviceIdentifier
    from qairt.api.converter.converter_config import CalibrationConfig
    from qairt.api.executor.execution_config import ExecutionConfig
    from qairt.api.language_model import LanguageModel
    from qairt.api.model import Model
    from qairt.api.profiler.profiler import Profiler

    __sdk_version__: str

__dev_version__ = __version__

__all__ = [
    "AccuracyError",
    "AccuracyWarning",
    "BackendType",
    "CalibrationConfig",
    "CompileConfig",
    "CompiledModel",
    "Device",
    "DevicePlatformType",
    "ExecutionConfig",
    "ExecutionResult",
    "ImagePreprocess",
    "LanguageModel",
    "Model",
    "Profiler",
    "QairtError",
    "QairtWarning",
    "RemoteDeviceIdentifier",
    "TuneConfig",
    "__dev_version__",
    "__sdk_version__",
    "__version__",
    "check",
    "compare",
    "compile",
    "convert",
    "estimate",
    "load",
    "providers",
]

# Each is imported when first used, which keeps `import qairt` and the command line quick.
_MODULES = {
    "BackendType": "configs.common",
    "CalibrationConfig": "converter.converter_config",
    "CompileConfig": "compiler.config",
    "CompiledModel": "compiled_model",
    "Device": "configs.device",
    "DevicePlatformType": "configs.device",
    "ExecutionConfig": "executor.execution_config",
    "ExecutionResult": "configs.common",
    "ImagePreprocess": "converter.converter_config",
    "LanguageModel": "language_model",
    "Model": "model",
    "Profiler": "profiler.profiler",
    "RemoteDeviceIdentifier": "configs.device",
    "TuneConfig": "compiler.config",
    "check": "_check",
    "compare": "_compare",
    "compile": "_compile",
    "convert": "_convert",
    "estimate": "_estimate",
    "load": "_load",
}


def _import_lazily(name: str) -> object:
    if name in _MODULES:
        value = getattr(_importlib.import_module(f"qairt.api.{_MODULES[name]}"), name)
    elif name in ("api", "providers"):
        value = _importlib.import_module(f"qairt.{name}")
    elif name == "__sdk_version__":
        wheel = _importlib.import_module("qairt._targets.libraries").find_wheel()
        value = wheel.sdk_version if wheel else "0.0.0"
    else:
        raise AttributeError(f"module 'qairt' has no attribute {name!r}")
    globals()[name] = value
    return value


if not _typing.TYPE_CHECKING:
    # Hidden from type checkers, which would otherwise accept any misspelt name.
    __getattr__ = _import_lazily


def __dir__() -> list[str]:
    return __all__
