"""Kills, full disks, forks and crowds leave nothing half-done and nothing behind."""

import contextlib
import gc
import shutil
import signal
import subprocess

import numpy as np
import onnx
import psutil
import pytest
from numpy.testing import assert_array_equal

import qairt
from tests.support.graphs import normal, slow_on_the_emulator
from tests.support.processes import (
    finished,
    is_gone,
    run_python,
    start_python,
    wait_until,
    worker_behind,
    workers_of,
)
from tests.support.rigs import require_rig

X = normal(1, 3, 8, 8)


@pytest.fixture
def scratch(tmp_path):
    """The TMPDIR of the processes that a test starts. It must end up empty."""
    (folder := tmp_path / "scratch").mkdir()
    yield folder
    assert list(folder.iterdir()) == []


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def unfinished(cache_dir):
    return [path.name for path in (cache_dir / "entries").iterdir() if "." in path.name]


def test_a_kill_during_save_leaves_the_old_files_whole(saved, tmp_path, scratch):
    folder = shutil.copytree(saved, tmp_path / "out")
    script = """
        import os, shutil, sys
        def half_then_die(source, target, *_):
            target.write(source.read(9000)), target.flush(), os.kill(os.getpid(), 9)
        model = qairt.load(sys.argv[1])
        shutil.copyfileobj = half_then_die
        model.save(sys.argv[2])
    """
    process = start_python(script, saved / "conv.bin", folder / "conv.bin", TMPDIR=scratch)
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert contents(folder) == contents(saved)


def test_a_kill_during_a_cache_write_is_swept_up(saved, cache_dir, scratch):
    script = """
        import os, sys
        from qairt._core import cache
        if sys.argv[2] == "die":
            cache._compute_checksum = lambda path: os.kill(os.getpid(), 9)
        print(qairt.load(sys.argv[1])(np.ones((1, 3, 8, 8))).run.backend)
    """
    start_python(script, saved / "conv.bin", "die", TMPDIR=scratch).communicate()
    assert unfinished(cache_dir)
    assert run_python(script, saved / "conv.bin", "live", TMPDIR=scratch).stdout == "HTP\n"
    assert unfinished(cache_dir) == []


def with_mounts(script, *arguments, **options):
    """Runs Python in a mount namespace of its own, where `mount(...)` affects nobody else."""
    can_mount = (
        subprocess.run(["unshare", "-rm", "true"], check=False).returncode == 0
        if shutil.which("unshare")
        else False
    )
    require_rig(can_mount, "unshare with user namespaces")
    prelude = """
        import os, subprocess, sys, warnings
        def mount(*arguments):
            subprocess.run(["mount", *arguments], check=True)
        def attempt(action):
            try:
                action()
            except qairt.QairtError as error:
                print(error)
    """
    return run_python(prelude + script, *arguments, launcher=["unshare", "-rm"], **options).stdout


def test_a_full_disk_is_explained_and_loses_nothing(saved, tmp_path, scratch):
    (tmp_path / "small").mkdir()
    script = """
        mount("-t", "tmpfs", "-o", "size=32k", "none", "small")
        open("small/m.bin", "w").write("precious")
        model = qairt.load(sys.argv[1] + "/conv.bin")
        attempt(lambda: model.save("small/m.bin"))
        assert (os.listdir("small"), open("small/m.bin").read()) == (["m.bin"], "precious")
        source = qairt.load(sys.argv[1] + "/conv.onnx")
        os.environ["QAIRT_CACHE_DIR"] = "small/cache"
        attempt(lambda: qairt.load(sys.argv[1] + "/conv.bin"))
        attempt(lambda: qairt.compile(source))
        assert os.listdir("small/cache/entries") == []
    """
    printed = with_mounts(script, saved, cwd=tmp_path, TMPDIR=scratch)
    assert printed.count("No space left on device") == 3
    assert printed.count("QAIRT_CACHE_DIR") == 2


def test_a_read_only_cache_still_hits_and_warns_on_a_miss(saved, cache_dir, scratch):
    qairt.load(saved / "conv.bin")
    script = """
        mount("--bind", "-o", "ro", *[os.environ["QAIRT_CACHE_DIR"]] * 2)
        for name in ("conv.bin", "conv.dlc"):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                qairt.load(f"{sys.argv[1]}/{name}")(np.ones((1, 3, 8, 8)), verify="off")
            print([str(warning.message).count("is not writable") for warning in caught])
    """
    assert with_mounts(script, saved, TMPDIR=scratch).split() == ["[]", "[1]"]


def test_eight_processes_compile_one_model_once(saved, cache_dir, scratch):
    script = """
        import sys
        compiled = qairt.compile(qairt.convert(sys.argv[1]))
        print("qairt._compiler.lower.lowering" in sys.modules)
        print(compiled(np.ones((1, 3, 8, 8)), verify="off")["y"].tobytes().hex())
    """
    crowd = [start_python(script, saved / "conv.onnx", TMPDIR=scratch) for _ in range(8)]
    compiled, results = zip(*(finished(process).stdout.split() for process in crowd), strict=True)
    assert (compiled.count("True"), len(set(results)), unfinished(cache_dir)) == (1, 1, [])


def test_models_work_in_a_forked_child_and_in_its_parent(saved, scratch):
    script = """
        import os, sys
        models = [qairt.load(f"{sys.argv[1]}/conv.{suffix}") for suffix in ("bin", "onnx")]
        x = np.ones((1, 3, 8, 8))
        before = [model(x)["y"] for model in models]
        child = os.fork()
        if child:
            assert os.waitpid(child, 0)[1] == 0
        assert np.array_equal([model(x)["y"] for model in models], before)
        print("same")
    """
    assert run_python(script, saved, TMPDIR=scratch).stdout == "same\nsame\n"


def busy_worker(process, cpu_seconds):
    def busiest():
        return next(
            (w for w in workers_of(process.pid) if sum(w.cpu_times()[:2]) > cpu_seconds), None
        )

    return wait_until(busiest)


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slow")
    onnx.save(slow_on_the_emulator(), folder / "slow.onnx")
    qairt.compile(qairt.convert(folder / "slow.onnx")).save(folder)
    return folder


@pytest.mark.parametrize(
    "action",
    [
        "qairt.compile(qairt.convert('slow.onnx', batch=32))",
        "qairt.load('slow.bin')(np.ones((1, 64, 128, 128)))",
    ],
)
def test_ctrl_c_stops_the_worker_and_the_next_call_works(saved, slow, cache_dir, scratch, action):
    script = f"""
        import signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            {action}
        except KeyboardInterrupt:
            print(qairt.load(sys.argv[1])(np.ones((1, 3, 8, 8))).run.backend)
    """
    process = start_python(script, saved / "conv.bin", cwd=slow, TMPDIR=scratch)
    worker = busy_worker(process, 0.5)
    process.send_signal(signal.SIGINT)
    assert finished(process).stdout == "HTP\n"
    assert is_gone(worker)
    assert unfinished(cache_dir) == []


def test_ctrl_c_does_not_wait_for_the_streams_of_a_map(saved):
    script = """
        import psutil, signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def inputs():
            for worker in psutil.Process().children():
                worker.suspend()
                print(worker.pid, flush=True)
            yield np.ones((1, 3, 8, 8))
            signal.alarm(1)
            yield np.ones((1, 3, 8, 8))
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        try:
            list(qairt.load(sys.argv[1]).map(inputs(), streams=2))
        except KeyboardInterrupt:
            pass
    """
    process = start_python(script, saved / "conv.bin")
    workers = [psutil.Process(int(process.stdout.readline())) for _ in range(2)]
    try:
        assert process.wait(60) == 0
    finally:
        process.kill()
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()
        process.communicate()


def test_no_worker_outlives_a_killed_parent(slow, scratch):
    script = "qairt.load('slow.bin')(np.ones((1, 64, 128, 128)), num_inferences=1000)"
    process = start_python(script, cwd=slow, TMPDIR=scratch)
    worker = busy_worker(process, 0.5)
    shared = [region.path for region in worker.memory_maps() if "qairt" in region.path[:14]]
    assert [path.startswith("/memfd:") for path in shared] == [True]
    process.kill()
    process.communicate()
    wait_until(lambda: is_gone(worker), seconds=5)


def test_an_idle_worker_ends(saved, monkeypatch):
    monkeypatch.setattr("qairt._targets.worker.IDLE_SECONDS", 0.01)
    with qairt.load(saved / "conv.bin") as model:
        model(X, soc_details="chipset:SM8850")
        worker = worker_behind(model)
    wait_until(lambda: is_gone(worker))
    assert model(X, soc_details="chipset:SM8850").run.chipset == "SM8850"


@pytest.mark.parametrize(("name", "ending"), [("conv.bin", "destroy"), ("conv.onnx", "drop")])
def test_a_thousand_cycles_keep_memory_and_handles_flat(saved, name, ending):
    keeper, expected = qairt.load(saved / "conv.bin"), qairt.load(saved / name)(X)["y"]
    keeper(X)
    processes, usage = [psutil.Process(), worker_behind(keeper)], []
    for cycle in range(1, 1001):
        model = qairt.load(saved / name)
        assert_array_equal(model(X)["y"], expected)
        if ending == "destroy":
            model.destroy()
        if cycle in (200, 1000):
            gc.collect()
            usage.append([(p.memory_info().rss / 2**20, p.num_fds()) for p in processes])
    assert (np.diff(usage, axis=0) <= [8, 0]).all(), usage


def test_without_qualcomms_wheel_the_cpu_works_and_htp_says_what_is_missing(saved, cache_dir):
    script = """
        import sys
        sys.modules["onnxruntime_qnn"] = None
        model, x = qairt.convert(sys.argv[1] + "/conv.onnx"), np.ones((1, 3, 8, 8))
        print(model(x).run.backend, qairt.__sdk_version__)
        bare = lambda: qairt.load(sys.argv[1] + "/conv.bin")(x)
        for action in (lambda: model(x, backend="HTP"), lambda: qairt.compile(model), bare):
            try:
                action()
            except qairt.QairtError as error:
                print(error)
    """
    first, *errors = run_python(script, saved).stdout.splitlines()
    assert first == "CPU 0.0.0"
    assert ["onnxruntime-qnn, which is not installed" in error for error in errors] == [True] * 3
