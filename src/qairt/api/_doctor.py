"""What `qairt doctor` finds: versions, libraries and the outcome of a self-test."""

import os
import platform
from importlib import metadata
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from qairt._compiler.compilation import compile_sources
from qairt._compiler.request import CompileOptions
from qairt._core.backends import BACKENDS, CPU, HTP, BackendSpec
from qairt._core.chips import Chip
from qairt._core.digests import find_cache_folder
from qairt._core.errors import CompileError, QairtError, UnsupportedError
from qairt._protocol.platforms import is_arm
from qairt._targets import libraries
from qairt._targets.chip_names import name_chip, read_own_names
from qairt._targets.local import LOCAL
from qairt.api._convert import convert
from qairt.api._placement import find_target

if TYPE_CHECKING:
    from qairt.api.configs.device import Device

_PACKAGES = ("open-qairt", "onnxruntime", "onnxruntime-qnn", "onnx", "numpy", "pydantic")
_SELF_TEST = """
<ir_version: 10, opset_import: ["": 21]>
self_test (float[1, 2, 4, 4] x) => (float[1, 2, 4, 4] y)
<float[2, 2, 1, 1] w = {1, 0.5, -0.5, 1}, float s = {0.0625}, uint8 z = {128}> {
  %s
}"""
_FLOAT = "c = Conv(x, w)  y = Tanh(c)"
_QUANTIZED = """q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  a = Add(d, d)
  r = QuantizeLinear(a, s, z)  y = DequantizeLinear(r, s, z)"""
_TOLERANCE = 0.07


def examine_machine(device: "Device | None") -> dict[str, dict[str, Any]]:
    wheel = libraries.find_wheel()
    report: dict[str, dict[str, Any]] = {
        "versions": {name: _find_version(name) for name in _PACKAGES}
        | {"QNN SDK": wheel and wheel.sdk_version, "Python": platform.python_version()},
        "machine": {
            "system": f"{platform.system()} {platform.machine()}",
            "NPU": _describe_own_npu(),
            "cache": str(find_cache_folder()),
            "QAIRT_SDK_ROOT": os.environ.get("QAIRT_SDK_ROOT"),
        },
        "libraries": {name: _find_library(spec) for name, spec in BACKENDS.items() if spec != CPU},
    }
    target: Any = find_target(device)
    if target.is_device:
        report["device"] = target.describe()
    on_cpu, on_htp = _run_self_test(CPU, None), _run_self_test(HTP, device)
    return report | {"self_test": {CPU.name: on_cpu, HTP.name: on_htp}}


def has_floats(chip: Chip) -> bool:
    """Tell whether a chip has floating point, by the table or else by trying to compile."""
    if chip.fp16 is not None:
        return chip.fp16
    try:
        compile_sources([convert(_parse(_FLOAT))._model], CompileOptions(chip))
    except (CompileError, UnsupportedError):
        return False
    return True


def _parse(body: str) -> onnx.ModelProto:
    return onnx.parser.parse_model(_SELF_TEST % body)


def _describe_own_npu() -> str:
    if not is_arm():
        return "none; HTP is emulated"
    try:
        return str(LOCAL.find_default_chip())
    except QairtError:
        return f"unknown ({name_chip(read_own_names()) or 'no chip is named'})"


def _find_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _find_library(backend: BackendSpec) -> str | None:
    try:
        return str(libraries.find_backend_library(backend))
    except QairtError:
        return None


def _run_self_test(backend: BackendSpec, device: "Device | None") -> str:
    x = (np.arange(32, dtype=np.float32).reshape(1, 2, 4, 4) - 16) / 8
    try:
        chip = find_target(device).find_facts(backend).chip if backend.per_chip else None
        floats = chip is None or has_floats(chip)
        with convert(_parse(_FLOAT if floats else _QUANTIZED)) as model:
            result = model(x, backend=backend.name, device=device, verify="off")
    except QairtError as failure:
        return f"failed: {failure}"
    expected = np.tanh(np.einsum("oi,nihw->nohw", [[1, 0.5], [-0.5, 1]], x)) if floats else 2 * x
    error, run = float(np.abs(result["y"] - expected).max()), result.run
    where = " ".join(filter(None, [run.chipset, "emulated" if run.emulated else "", run.device]))
    verdict = "passed" if error <= _TOLERANCE else "failed"
    return f"{verdict}: largest error {error:.1e}{f' ({where})' if where else ''}"
