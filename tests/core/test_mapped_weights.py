"""Weights that are written through a mapping are never taken for the earlier ones."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import qairt
from tests.support.graphs import parse

IN_MEMORY = Path("/dev/shm")


@pytest.mark.parametrize("parent", [None, *[IN_MEMORY] * IN_MEMORY.is_dir()], ids=str)
def test_each_conversion_sees_the_latest_weights(cache_dir, parent):
    ones = np.ones(2048, np.float32)
    source = parse("g (float[2048] x) => (float[2048] y) { y = Mul(x, w) }", w=ones)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        path, data = Path(folder, "model.onnx"), Path(folder, "weights")
        onnx.save(source, path, save_as_external_data=True, location=data.name)
        weights = np.memmap(data, np.float32, "r+")
        weights[:] = 2
        if sys.platform == "linux":
            os.utime(data, (1, 1))  # Only an old file's digest is remembered.
        first = qairt.convert(path)(ones, backend="CPU")["y"]
        weights[:] = 3
        second = qairt.convert(path)(ones, backend="CPU")["y"]
        del weights
    assert (set(first), set(second)) == ({2}, {3})
