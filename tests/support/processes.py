"""Runs test code in a process of its own, and finds our workers."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
_PRELUDE = "import numpy as np, qairt\n"
# The start of a script in which `session(path)` is stock ONNX Runtime on the emulated SM8650.
STOCK = """
    import sys, onnxruntime as ort, onnxruntime_qnn as qnn
    ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    def session(path, entries={}, **options):
        settings = ort.SessionOptions()
        for key, value in entries.items():
            settings.add_session_config_entry(key, value)
        devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME]
        options = {"backend_path": qnn.get_qnn_htp_path(), "soc_model": "57"} | options
        settings.add_provider_for_devices(devices, options)
        return ort.InferenceSession(path, settings)
"""


def start_python(code, *arguments, cwd=None, launcher=(), **environment):
    """`numpy` and `qairt` are imported, and `tests.support` can be."""
    return subprocess.Popen(
        [*launcher, sys.executable, "-c", _PRELUDE + textwrap.dedent(code), *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(ROOT)} | {k: str(v) for k, v in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finished(process):
    stdout, stderr = process.communicate(timeout=400)
    assert process.returncode == 0, stderr
    return subprocess.CompletedProcess(process.args, 0, stdout, stderr)


def run_python(code, *arguments, **options):
    return finished(start_python(code, *arguments, **options))


def workers_of(pid=None):
    found = []
    for child in psutil.Process(pid).children():
        with contextlib.suppress(psutil.Error):
            if any("qairt_worker" in part for part in child.cmdline()):
                found.append(child)
    return found


def worker_behind(model):
    """The process in which a model that has run on HTP is loaded."""
    (session,) = model._judged.executor.loader.pool.sessions.values()
    return psutil.Process(session._worker._channel._process.pid)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
