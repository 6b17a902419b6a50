"""`qairt doctor`."""

import os
import platform
from collections.abc import Callable
from typing import Any

import typer

from qairt._cli import options
from qairt._core.backends import BACKENDS
from qairt._core.errors import QairtError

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


def command(device: options.Device = None, as_json: options.Json = False) -> None:
    """Show versions and libraries, and run a small model on the CPU and on the NPU."""
    from qairt._cli import loading, output
    from qairt._core.digests import cache_folder
    from qairt._protocol.platforms import is_arm
    from qairt._targets import libraries
    from qairt._targets.chip_names import own_chip
    from qairt.api._runnable import target_of

    wheel, chip = libraries.installed_wheel(), own_chip()
    remote = loading.open_device(device)
    report: dict[str, dict[str, Any]] = {
        "versions": {name: _version_of(name) for name in _PACKAGES}
        | {"QNN SDK": wheel and wheel.sdk_version, "Python": platform.python_version()},
        "machine": {
            "system": f"{platform.system()} {platform.machine()}",
            "NPU": str(chip or "unknown") if is_arm() else "none; HTP is emulated",
            "cache": str(cache_folder()),
            "QAIRT_SDK_ROOT": os.environ.get("QAIRT_SDK_ROOT"),
        },
        "libraries": {
            backend: _library_of(backend) for backend in ("HTP", "GPU", "AIC", "HTP_MCP", "LPAI")
        },
    }
    target: Any = target_of(remote)
    if target is not None:
        report["device"], chip = target.describe(), target.device.survey.chip
    with output.working("Running the self-test"):
        floats = chip is None or chip.fp16 is not False
        report["self_test"] = {
            "CPU": _outcome(lambda: _self_test("CPU", None, floats=True)),
            "HTP": _outcome(lambda: _self_test("HTP", remote, floats)),
        }
    passed = all(outcome.startswith("passed") for outcome in report["self_test"].values())
    if as_json:
        output.print_json(report | {"passed": passed})
    else:
        for section, facts in report.items():
            print(f"{section.replace('_', '-').capitalize()}")
            output.print_facts({f"  {name}": value or "not found" for name, value in facts.items()})
    raise typer.Exit(0 if passed else 1)


def _version_of(package: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _library_of(backend: str) -> str | None:
    from qairt._targets.libraries import backend_library

    try:
        return str(backend_library(BACKENDS[backend]))
    except QairtError:
        return None


def _outcome(test: Callable[[], str]) -> str:
    try:
        return test()
    except QairtError as error:
        return f"failed: {error}"


def _self_test(backend: str, device: Any, floats: bool) -> str:
    import numpy as np
    import onnx

    import qairt

    x = (np.arange(32, dtype=np.float32).reshape(1, 2, 4, 4) - 16) / 8
    expected = np.tanh(np.einsum("oi,nihw->nohw", [[1, 0.5], [-0.5, 1]], x)) if floats else 2 * x
    graph = onnx.parser.parse_model(_SELF_TEST % (_FLOAT if floats else _QUANTIZED))
    with qairt.convert(graph) as model:
        result = model(x, backend=backend, device=device, verify="off")
    error, run = float(np.abs(result["y"] - expected).max()), result.run
    where = " ".join(filter(None, [run.chipset, "emulated" * run.emulated, run.device]))
    verdict = "passed" if error <= _TOLERANCE else "failed"
    return f"{verdict}: largest error {error:.1e}{f' ({where})' * bool(where)}"
