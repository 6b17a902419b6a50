"""What differs on Windows: workers, shared memory, open files, paths, the console and Ctrl-C."""

import contextlib
import gc
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
from numpy.testing import assert_array_equal

import qairt
from qairt._core import cache
from qairt._core.errors import WorkerLostError
from qairt._targets.libraries import find_wheel
from qairt._targets.remote.proxy_command import start_proxy
from tests.support.graphs import conv, normal, parse
from tests.support.processes import (
    ROOT,
    finished,
    run_python,
    start_python,
    wait_until,
    worker_behind,
)

X = normal(1, 3, 8, 8)
# No code page has all of these.
FOREIGN = "José Иван 模型"
OTHER_BUILDS = shutil.ignore_patterns("arm64*")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    onnx.save(conv(), folder / "conv.onnx")
    qairt.compile(qairt.convert(folder / "conv.onnx")).save(folder)
    return folder


def test_large_tensors_take_shared_memory_and_arrive_whole():
    graph = parse("g (int32[65536] x) => (int32[65536] y) { y = Add(x, x) }")
    # A stream in text mode would change these bytes.
    x = np.resize(np.int32([0x0A, 0x0D0A, 0x1A]), 65536)
    with qairt.compile(qairt.convert(graph)) as compiled:
        assert_array_equal(compiled(x)["y"], 2 * x)
        (session,) = compiled._judged.executor.loader.pool.sessions.values()
        assert session._worker._memory.size > 2 * x.nbytes - 1


def test_a_killed_or_hung_worker_is_replaced(saved):
    with qairt.load(saved / "conv.bin") as model:
        expected = model(X)["y"]
        worker_behind(model).kill()
        with pytest.raises(WorkerLostError, match="exited with status"):
            model(X)
        assert_array_equal(model(X)["y"], expected)
        worker_behind(model).suspend()
        with pytest.raises(WorkerLostError, match="within the timeout"):
            model(X, timeout=1)
        assert_array_equal(model(X)["y"], expected)


def test_no_worker_outlives_a_killed_parent(saved):
    script = """
        import sys, time
        from tests.support.processes import worker_behind
        model = qairt.load(sys.argv[1])
        model(np.ones((1, 3, 8, 8)))
        print(worker_behind(model).pid, flush=True)
        time.sleep(300)
    """
    with start_python(script, saved / "conv.bin") as process:
        worker = psutil.Process(int(process.stdout.readline()))
        process.kill()
        wait_until(lambda: not worker.is_running(), seconds=30)


def test_ctrl_c_stops_a_call_that_waits_and_the_next_one_works(saved):
    script = """if True:
        import ctypes, sys, threading, numpy as np, qairt
        from tests.support.processes import worker_behind
        model, x = qairt.load(sys.argv[1]), np.ones((1, 3, 8, 8))
        model(x)
        worker_behind(model).suspend()
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
        threading.Timer(2, ctypes.windll.kernel32.GenerateConsoleCtrlEvent, (0, 0)).start()
        try:
            model(x)
        except KeyboardInterrupt:
            print(model(x).run.backend)
    """
    # It gets a console of its own, so that the key reaches nobody else.
    done = subprocess.run(
        [sys.executable, "-c", script, saved / "conv.bin"],
        creationflags=subprocess.CREATE_NO_WINDOW,
        cwd=ROOT,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert done.stdout == "HTP\n", done.stderr


def test_several_processes_compile_one_model_once(saved, cache_dir):
    script = """
        import sys
        compiled = qairt.compile(qairt.convert(sys.argv[1]))
        print("qairt._compiler.lower.lowering" in sys.modules)
        print(compiled(np.ones((1, 3, 8, 8)), verify="off")["y"].tobytes().hex())
    """
    crowd = [start_python(script, saved / "conv.onnx") for _ in range(3)]
    compiled, results = zip(*(finished(process).stdout.split() for process in crowd), strict=True)
    assert (compiled.count("True"), len(set(results))) == (1, 1)


def test_the_cache_spares_an_entry_that_is_in_use(cache_dir, monkeypatch):
    def entry_of(key):
        return cache.find_or_build(key, lambda folder: {"size": (folder / "data").write_text(key)})

    monkeypatch.setenv("QAIRT_CACHE_MAX_GB", "0")
    held = entry_of("held")
    entry_of("dropped")
    gc.collect()
    entry_of("newest")
    assert sorted(path.name for path in held._folder.parent.iterdir()) == ["held", "newest"]


def test_a_model_is_saved_over_the_file_that_it_runs_from(saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "out")
    for name in ("conv.bin", "conv.onnx"):
        with qairt.load(folder / name) as model:
            expected = model(X, use_mmap=True)["y"]
            model.save(folder / name)
            assert_array_equal(qairt.load(folder / name)(X, use_mmap=True)["y"], expected)


@pytest.mark.parametrize("name", ["conv.bin", "conv.bin.json"])
def test_a_save_over_a_file_that_is_open_elsewhere_says_so_and_loses_nothing(saved, tmp_path, name):
    folder = shutil.copytree(saved, tmp_path / "out")
    other = qairt.compile(qairt.convert(conv(seed=2)))
    with (folder / name).open("rb"), pytest.raises(qairt.QairtError, match="open in a program"):
        other.save(folder / "conv.bin")
    assert {p.name: p.read_bytes() for p in folder.iterdir()} == {
        p.name: p.read_bytes() for p in saved.iterdir()
    }


@pytest.mark.parametrize("name", [FOREIGN, "long" * 18], ids=["foreign", "long"])
def test_the_whole_job_works_in_any_folder(tmp_path, name):
    (folder := tmp_path / name).mkdir()
    onnx.save(conv(), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    for file in list(filter(Path.is_file, tmp_path.iterdir())):
        file.rename(folder / file.name.replace("m.onnx", "модель.onnx"))
    script = """
        import pathlib, sys
        folder, x = pathlib.Path(sys.argv[1]), np.ones((1, 3, 8, 8))
        model = qairt.convert(folder / "модель.onnx")
        qairt.compile(qairt.load(model.save(folder / "ü.dlc"))).save(folder / "ü.bin")
        assert np.allclose(qairt.load(folder / "ü.bin")(x)["y"], model(x)["y"], atol=0.02)
        model(x, profiling_level="detailed")
        print(model(x, backend="HTP", profiling_level="detailed").run.verified.status)
    """
    shutil.copytree(find_wheel().folder.parents[1], folder / "onnxruntime_qnn", ignore=OTHER_BUILDS)
    folders = {"QAIRT_CACHE_DIR": folder / "cache", "QAIRT_TMP_DIR": folder / "tmp"}
    done = run_python(script, folder, PYTHONPATH=folder, **folders)
    assert done.stdout == "passed\n"


def test_commands_print_any_name_in_any_code_page(tmp_path):
    graph = parse("g (float[4] x) => (float[4] y) { y = Relu(x) }")
    graph.graph.output[0].name = graph.graph.node[0].output[0] = FOREIGN
    onnx.save(graph, tmp_path / "m.onnx")

    def command(*words):
        env = {k: v for k, v in os.environ.items() if k not in ("PYTHONUTF8", "PYTHONIOENCODING")}
        line = [sys.executable, "-m", "qairt", *words, "m.onnx"]
        pipes = {"stdin": subprocess.DEVNULL, "capture_output": True}
        return subprocess.run(line, cwd=tmp_path, env=env, check=True, **pipes).stdout

    assert FOREIGN.encode("cp1252", "backslashreplace") in command("inspect")
    assert FOREIGN in str(json.loads(command("run", "--json")))
    assert b"Relu" in command("profile", "--backend", "HTP", "--runs", "1")


def test_a_proxy_command_carries_bytes():
    echo = "import sys; sys.stdout.buffer.write(sys.stdin.buffer.read(5))"
    with contextlib.closing(
        start_proxy(subprocess.list2cmdline([sys.executable, "-c", echo]))
    ) as it:
        it.settimeout(60)
        it.sendall(b"a\x1a\r\nb")
        assert b"".join(iter(lambda: it.recv(9), b"")) == b"a\x1a\r\nb"
