"""The models of one node that ship as files, since onnx is slow to import and a device lacks it.

Run this file to write them again.
"""

from pathlib import Path

import onnx
import pytest

import qairt
from qairt._targets.bundle import build_zipapp
from tests.support.processes import run_python

PACKAGE = Path(qairt.__file__).parent
MODELS = {
    f"_worker/trials/{dtype}.onnx": f"({kind}[2,2] x) => ({kind}[2,2] y) {{ y = Transpose(x) }}"
    for dtype, kind in (("float32", "float"), ("int32", "int32"))
} | {
    f"_core/kernels/{op}_{stored}.onnx": (
        f"({a}[] x, float[] scale, {stored}[] zero) => ({b}[] y) {{ y = {op}(x, scale, zero) }}"
    )
    for stored in ("uint8", "int8", "uint16", "int16")
    for op, a, b in (
        ("QuantizeLinear", "float", stored),
        ("DequantizeLinear", stored, "float"),
    )
}


def build(name):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {MODELS[name]}')


@pytest.mark.parametrize("name", MODELS)
def test_a_file_holds_the_model_written_here(name):
    assert onnx.printer.to_text(onnx.load(PACKAGE / name)) == onnx.printer.to_text(build(name))


def test_the_worker_that_is_sent_to_a_device_finds_its_trials(tmp_path):
    (tmp_path / "worker.pyz").write_bytes(build_zipapp())
    script = """
        import sys
        sys.path.append(sys.argv[1])
        from qairt_worker._worker.ort_providers import QNN, check_starts
        print(check_starts(QNN, {}).name)
    """
    assert "QnnHtp" in run_python(script, tmp_path / "worker.pyz").stdout


if __name__ == "__main__":
    for name in MODELS:
        onnx.save(build(name), PACKAGE / name)
