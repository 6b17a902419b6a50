"""What import-linter cannot check of the code's shape."""

import ast
import sys
from pathlib import Path

import numpy as np
import pytest

import qairt
from qairt._core.backends import BACKENDS
from tests.support.graphs import parse

PACKAGE = Path(qairt.__file__).parent


def walk(folder):
    for path in sorted(folder.rglob("*.py")):
        yield from ((path.name, node) for node in ast.walk(ast.parse(path.read_bytes())))


@pytest.mark.parametrize("size", [4, 50_000], ids=["pipe", "shared memory"])
@pytest.mark.parametrize("backend", ["CPU", "HTP"])
def test_a_warm_call_runs_code_of_at_most_eight_files(backend, size):
    graph = f"g (float[1,{size}] x, int64[1] i) => (float[1,1] y) {{ y = Gather<axis=1>(x, i) }}"
    model = qairt.convert(parse(graph))
    inputs, files = {"x": np.ones((1, size), np.float32), "i": np.zeros(1, np.int64)}, set()
    with qairt.compile(model) if backend == "HTP" else model as called:
        called(inputs, verify="first")
        sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
        try:
            result = called(inputs, verify="first")
        finally:
            sys.setprofile(None)
    assert result.run.backend == backend
    ours = sorted(str(f.relative_to(PACKAGE)) for f in files if f.is_relative_to(PACKAGE))
    assert 0 < len(ours) <= 8, ours


def test_the_command_line_imports_nothing_private_from_the_api():
    imported = [
        f"{node.module}.{name.name}"
        for _, node in walk(PACKAGE / "_cli")
        if isinstance(node, ast.ImportFrom) and node.module.startswith(("qairt.api", "qairt.prov"))
        for name in node.names
    ]
    assert imported
    assert [name for name in imported if "._" in name] == []


def test_nothing_is_compared_with_the_name_of_a_backend():
    # In that file, "CPU" is ONNX Runtime's word for a kind of hardware.
    found = [
        f"{file}:{node.lineno}"
        for file, node in walk(PACKAGE)
        if isinstance(node, ast.Compare) and file != "ort_providers.py"
        for side in (node.left, *node.comparators)
        for part in getattr(side, "elts", [side])
        if isinstance(part, ast.Constant) and part.value in BACKENDS
    ]
    assert found == []
