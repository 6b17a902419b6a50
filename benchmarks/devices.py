"""What a remote call and a stream's step cost over adb and ssh on loopback.

    sudo .ci/rigs/devices.sh && sudo python -m benchmarks.devices [--calls N]

The device is the test rig: a real adbd or sshd, with the HTP emulator behind it. USB and real
networks add their own round trip.
"""

import argparse
import itertools
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import qairt
from tests.devices.rig.device import CHIPSET, LOGIN, Rig
from tests.devices.rig.launch import is_available, run_in_rig
from tests.support import graphs, real_models

BY_CALLS = "through the host, by calls"
LARGE_STATE = """
cache (float[1,512] x, float[512,512] state) => (float[1,512] y, float[512,512] stateN)
{ stateN = Max(state, x)  y = MatMul(x, state) }"""
X = np.ones(4, np.float32)


def median_ms(function, repeats):
    function()
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds) * 1e3


def bytes_sent(binary, rig):
    """What this process deploys in order to run a binary."""
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    logging.getLogger("qairt.device").addHandler(handler)
    logging.getLogger("qairt.device").setLevel(logging.INFO)
    with qairt.load(binary) as compiled:
        compiled(X, device=rig.with_python, verify="off")
    return sum(record.args[1] for record in records)


def bare_push_run_pull(rig, file):
    """The stock programs, with `cp` for an inference: no script built on them can be faster."""
    remote = rig.on_device(rig.scratch)
    copy = f"cp {remote}/in.raw {remote}/out.raw"
    if rig.kind == "adb":
        commands = [
            ["adb", "push", file, f"{remote}/in.raw"],
            ["adb", "shell", copy],
            ["adb", "pull", f"{remote}/out.raw", file],
        ]
    else:
        host, port = LOGIN.split(":")
        login = ["-F", "/dev/null", "-i", rig.folder / "user_key", "-o", f"Port={port}"]
        login += ["-o", f"UserKnownHostsFile={rig.folder / 'known_hosts'}"]
        commands = [
            ["scp", *login, file, f"{host}:{remote}/in.raw"],
            ["ssh", *login, host, copy],
            ["scp", *login, f"{host}:{remote}/out.raw", file],
        ]
    for command in commands:
        subprocess.run(command, check=True, capture_output=True)


def measure(rig, folder, calls):
    os.environ["QAIRT_DEVICE_DIR"] = rig.on_device(rig.scratch)
    os.environ["QAIRT_CACHE_DIR"] = str(folder / "cache")
    model = qairt.convert(graphs.parse("tiny (float[4] x) => (float[4] y) { y = Relu(x) }"))
    compiled = qairt.compile(model, config=qairt.CompileConfig(backend="HTP", soc_details=CHIPSET))
    compiled.save(folder / "tiny.bin")
    X.tofile(folder / "x.raw")

    count = [sys.executable, "-m", "benchmarks.devices", "--bytes-sent", folder / "tiny.bin"]
    first, second = (int(subprocess.check_output(count)) for _ in range(2))
    local = median_ms(lambda: compiled(X, verify="off"), calls)
    worker = median_ms(lambda: compiled(X, device=rig.with_python, verify="off"), calls)
    floor = median_ms(lambda: bare_push_run_pull(rig, folder / "x.raw"), 5)

    print(f"over {rig.kind} (medians)")
    print(f"  local call                          {local:9.3f} ms")
    print(f"  warm remote call                    {worker:9.3f} ms")
    print(f"    added                             {worker - local:9.3f} ms")
    print(f"  push, cp, pull by stock programs    {floor:9.3f} ms")
    print(f"    times the warm call               {floor / worker:9.0f}")
    print(f"  bytes sent by a first process       {first:9d}")
    print(f"  bytes sent by a second process      {second:9d}")
    for name, (streaming, item, state) in streaming_models().items():
        print(f"  a step of {name}, less the engine's time")
        times = time_streams(streaming, item, state, rig.with_python, calls // 10)
        for way, ms in times.items():
            print(f"    {way:34}{ms:9.3f} ms  {times[BY_CALLS] / ms:5.2f}x sooner")


def streaming_models():
    """Each has an item without the state, and the state's output and input."""
    shapes = [{"name": "input", "shape": (1, 576)}, {"name": "state", "shape": (2, 1, 128)}]
    optional = [{"name": "stateN", "optional": True}]
    vad = qairt.convert(
        real_models.silero_vad(),
        constant_inputs={"sr": 16000},
        input_tensor_config=shapes,
        output_tensor_config=optional,
    )
    cache = qairt.convert(graphs.parse(LARGE_STATE), output_tensor_config=optional)
    frame = np.random.default_rng(0).normal(0, 0.1, (1, 576)).astype(np.float32)
    return {
        "Silero VAD (1 kB of state)": (vad, {"input": frame}, ("stateN", "state")),
        "a 1 MB state": (cache, {"x": np.ones((1, 512), np.float32)}, ("stateN", "state")),
    }


def time_streams(model, item, state, device, steps):
    """Milliseconds by way of feeding the state back. The ways take turns, step by step."""
    output, input_ = state
    fields = {"backend": "HTP", "device": device, "verify": "off"}

    def by_calls():
        (tensor,) = (tensor for tensor in model.input_tensors if tensor.name == input_)
        carried = np.zeros(tensor.shape, tensor.dtype)
        while True:
            yield (result := model(item | {input_: carried}, **fields))
            carried = result[output]

    def by_map(**more):
        return model.map(itertools.repeat(item), state=dict([state]), **fields, **more)

    ways = {
        BY_CALLS: by_calls(),
        "state=": by_map(),
        "state=, left out of the results": by_map(optional_output_tensor_names=[]),
    }
    seconds = {way: [] for way in ways}
    for _, (way, results) in itertools.product(range(steps), ways.items()):
        started = time.perf_counter()
        result = next(results)
        seconds[way].append(time.perf_counter() - started - result.run.latency.first)
    return {way: statistics.median(each) * 1e3 for way, each in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=2000)
    parser.add_argument("--bytes-sent", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.bytes_sent:
        print(bytes_sent(arguments.bytes_sent, Rig()))
    elif "QAIRT_TEST_RIG" in os.environ:
        with tempfile.TemporaryDirectory() as folder:
            measure(Rig(), Path(folder), arguments.calls)
    elif not (is_available("adb") and is_available("ssh")):
        sys.exit("The rigs need root, and .ci/rigs/devices.sh to have been run.")
    else:
        command = [sys.executable, "-m", "benchmarks.devices", *sys.argv[1:]]
        # The rig has no network to fetch it over.
        real_models.silero_vad()
        data = {"QAIRT_TEST_DATA": str(real_models.FOLDER)}
        sys.exit(max(run_in_rig(kind, command, env=data).returncode for kind in ("adb", "ssh")))


if __name__ == "__main__":
    main()
