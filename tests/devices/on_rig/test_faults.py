"""Each fault gives an error that says what happened, and a later call works."""

import contextlib
import shutil

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

import qairt
from qairt._core.errors import DeviceError, ExecutionError, WorkerLostError
from qairt.api._placement import find_target
from tests.support import graphs

# Waiting for ever is the failure that these tests look for.
pytestmark = pytest.mark.timeout(240)


@contextlib.contextmanager
def frozen(processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


@pytest.fixture
def call(rig, conv, x):
    """A call by the worker that must give the local result."""
    expected = conv(x)["y"]

    def call(**options):
        assert_array_equal(conv(x, device=rig.with_python, **options)["y"], expected)

    return call


def test_a_killed_worker(rig, call):
    call()
    rig.kill(rig.workers())
    with pytest.raises(WorkerLostError, match=f"worker on {rig.label} was killed by SIGKILL"):
        call()
    call()


def test_a_worker_that_died_idle_does_not_fail_the_next_model(rig, call, conv):
    call()
    conv.destroy()
    rig.kill(rig.workers())
    call()


def test_a_hung_worker_is_ended_at_the_timeout(rig, call):
    call()
    workers = rig.workers()
    with frozen(workers):
        with pytest.raises(WorkerLostError, match=r"within the timeout of 0\.5 s"):
            call(timeout=0.5)
        assert psutil.wait_procs(workers, timeout=1)[0]
    call()


def test_a_dropped_connection(rig, call):
    call()
    with rig.disconnected(), pytest.raises(WorkerLostError, match=r"connection dropped\. Check"):
        call()
    call()


def test_a_hung_device_needs_no_timeout(rig, call):
    call()
    transport = find_target(rig.with_python).device.transport
    with pytest.MonkeyPatch.context() as patch, frozen(rig.daemons()):
        patch.setattr(transport, "timeout", 0.5)
        with pytest.raises(WorkerLostError, match=r"unreachable.*QAIRT_DEVICE_TIMEOUT"):
            call()
        with pytest.raises(DeviceError, match=r"did not (answer|list)"):
            call()
    call()


def test_a_slow_command_on_a_live_device_is_waited_for(rig, monkeypatch):
    transport = find_target(rig.with_python).device.transport
    transport.run("")
    probes = []
    monkeypatch.setattr(transport, "is_alive", lambda: probes.append(1) or True)
    process = transport.start("sleep 1; echo done")
    monkeypatch.setattr(transport, "timeout", 0.3)
    assert (process.read(None), bool(probes)) == (b"done\n", True)
    process.close()


@pytest.mark.parametrize("fault", ["dropped", "hung"])
def test_an_interrupted_transfer_never_passes_for_a_whole_one(rig, fault, monkeypatch):
    device, content = find_target(rig.with_python).device, fault.encode() * 5_000_000
    store, upload = device.store(), device.transport.upload

    def interrupted(chunks, path):
        def halves():
            yield content[:1_000_000]
            faults.enter_context(
                rig.disconnected() if fault == "dropped" else frozen(rig.daemons())
            )
            yield content[1_000_000:]

        patch.setattr(device.transport, "timeout", 2)
        upload(halves(), path)

    with contextlib.ExitStack() as faults, monkeypatch.context() as patch:
        patch.setattr(device.transport, "upload", interrupted)
        with pytest.raises(DeviceError, match=f"Lost contact with {rig.label}"):
            store.deploy({"big": content})
    path = store.deploy({"big": content})["big"]
    assert b"".join(device.transport.download(path, len(content))) == content
    assert not list(rig.scratch.glob("*/*/tmp/*"))


def test_a_full_disk(rig, call, monkeypatch):
    small = rig.folder / "data" / "small"
    monkeypatch.setenv("QAIRT_DEVICE_DIR", rig.on_device(small))
    monkeypatch.setenv("QAIRT_DEVICE_PYTHON", rig.full_python)
    (small / "filler").write_bytes(bytes(shutil.disk_usage(small).free))
    with pytest.raises(DeviceError, match=r"(?s)No space left.*`qairt devices clean`"):
        call()
    (small / "filler").unlink()
    call()


def test_chatter_from_the_device_does_not_block_a_command(rig):
    transport = find_target(rig.with_python).device.transport
    reply = transport.run("head -c 5000000 /dev/zero | tr '\\0' x >&2; echo done")
    assert reply.output == b"done\n"
    assert 0 < len(reply.errors) <= 64 << 10


def test_a_known_failure_comes_with_the_devices_log(rig, conv, x, fake_tool):
    fake_tool(
        "echo '[ ERROR ] Failed to load skel, error: 4000'; echo 'failed: 14001' >&2; exit 11"
    )
    for reader in ("logcat", "slog2info"):
        rig.stand_in(reader, "echo 'E adsprpc: open failed, 0x80000406'; echo 'I Camera: on'")
    with pytest.raises(ExecutionError, match="exited with status 11") as caught:
        conv(x, device=rig.without_python)
    message = str(caught.value)
    assert caught.value.code == 14001
    assert "could not load its skeleton library, libQnnHtpV73Skel.so" in message
    assert "E adsprpc: open failed" in message
    assert "Camera" not in message


def test_a_workers_failure_comes_with_the_devices_log(rig, conv, x, tmp_path):
    conv(x, device=rig.with_python, verify="off")
    conv.destroy()
    rig.stand_in("dmesg", "echo fastrpc: a relevant line")
    conv.save(tmp_path / "conv.bin")
    content = (tmp_path / "conv.bin").read_bytes()
    [copy] = [file for file in rig.scratch.rglob("model.bin") if file.read_bytes() == content]
    copy.write_bytes(np.random.default_rng(0).bytes(len(content)))
    try:
        with pytest.raises(ExecutionError, match="fastrpc: a relevant line"):
            conv(x, device=rig.with_python, verify="off")
    finally:
        copy.unlink()


@pytest.mark.filterwarnings("ignore:Latencies include")
@pytest.mark.parametrize(
    ("size", "message"), [(100, "has 100 bytes, not 576"), (9_000_000, "more than the 576 bytes")]
)
def test_an_output_of_the_wrong_size_is_refused(rig, conv, x, fake_tool, size, message):
    fake_tool(f"mkdir -p output/Result_0; head -c {size} /dev/zero >output/Result_0/y.raw")
    with pytest.raises(DeviceError, match=message):
        conv(x, device=rig.without_python)


def test_a_hung_tool_is_ended_at_the_timeout(rig, conv, x, fake_tool):
    fake_tool("trap '' HUP; sleep 987")
    with pytest.raises(WorkerLostError, match="did not finish within 1 s"):
        conv(x, device=rig.without_python, timeout=0.5)
    sleepers = rig.processes(lambda process: process.cmdline() == ["sleep", "987"])
    assert not psutil.wait_procs(sleepers, timeout=10)[1]


def test_a_lost_devices_work_moves_to_the_others(rig, conv):
    inputs = [graphs.normal(1, 3, 8, 8, seed=seed) for seed in range(40)]
    expected = conv(inputs)["y"]
    devices = [rig.with_python, qairt.Device(type="X86_64_LINUX")]
    conv(inputs[0], device=rig.with_python)
    with contextlib.ExitStack() as faults:

        def unplugging():
            yield from inputs[:20]
            faults.enter_context(rig.disconnected())
            rig.stand_in("python3", "exit 1")
            yield from inputs[20:]

        with pytest.warns(UserWarning, match=rig.label):
            results = list(conv.map(unplugging(), devices=devices))
    assert_array_equal([result["y"] for result in results], expected)
    assert {result.run.device for result in results} == {rig.label, None}
    assert results[-1].run.device is None
