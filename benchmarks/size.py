"""Takes a model with over 2 GB of external weights through each stage, and reports peak memory.

    python -m benchmarks.size [--gigabytes 2.2] [--stages convert quantize cpu htp]

The model is a stack of 4096 x 4096 MatMuls. Each stage has a fresh process, whose peak resident
size counts together with its workers'. It exits with 1 if a stage fails or passes three times the
model's size; on HTP a failure is only reported.
"""

import argparse
import math
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.memory import run_watched

WIDTH = 4096
LAYER_BYTES = WIDTH * WIDTH * 4
STAGES = ("convert", "cpu", "quantize", "htp")
MOST_TIMES_THE_SIZE = 3


def write_model(folder: Path, layers: int) -> None:
    import onnx

    from tests.support.graphs import parse

    body = " ".join(f"t{i + 1} = MatMul(t{i}, w{i})" for i in range(layers))
    model = parse(f"stack (float[1,{WIDTH}] t0) => (float[1,{WIDTH}] t{layers}) {{ {body} }}")
    chance = np.random.default_rng(0)
    expected = chance.standard_normal((1, WIDTH), np.float32)
    np.save(folder / "input.npy", expected)
    with (folder / "stack.data").open("wb") as data:
        for index in range(layers):
            weights = (chance.random((WIDTH, WIDTH), np.float32) - 0.5) * math.sqrt(12 / WIDTH)
            tensor = model.graph.initializer.add(name=f"w{index}", dims=weights.shape)
            tensor.data_type, tensor.data_location = onnx.TensorProto.FLOAT, tensor.EXTERNAL
            for key, value in {
                "location": "stack.data",
                "offset": data.tell(),
                "length": LAYER_BYTES,
            }.items():
                tensor.external_data.add(key=key, value=str(value))
            data.write(weights.data)
            expected = expected @ weights
    np.save(folder / "expected.npy", expected)
    (folder / "stack.onnx").write_bytes(model.SerializeToString())


def run_stage(stage: str, folder: Path) -> str:
    import qairt
    from tests.support.graphs import sqnr_db

    x = np.load(folder / "input.npy")
    calibration = qairt.CalibrationConfig(dataset=[x, -x]) if stage == "quantize" else None
    model = qairt.convert(folder / "stack.onnx", calibration_config=calibration)
    if stage == "convert":
        return "converted"
    ((_, y),) = model(x, backend="HTP" if stage == "htp" else "CPU", verify="off")
    return f"{sqnr_db(np.load(folder / 'expected.npy'), y):.0f} dB"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=2.2)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--in-folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.in_folder:
        print(run_stage(arguments.stages[0], arguments.in_folder))
        return 0

    layers = math.ceil(arguments.gigabytes * 1e9 / LAYER_BYTES)
    size, all_met = layers * LAYER_BYTES, True
    print(f"\n| {size / 1e9:.2f} GB model | Peak memory | Times its size | Time | Outcome |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), layers)
        environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "QAIRT_CACHE_DIR": folder}
        for stage in arguments.stages:
            command = [
                sys.executable,
                "-m",
                "benchmarks.size",
                "--in-folder",
                folder,
                "--stages",
                stage,
            ]
            start = time.perf_counter()
            done, peak = run_watched(command, environment)
            if done.returncode:
                print(f"| {stage} | | | | failed: {done.stderr.strip()[-600:]!r} |", flush=True)
                all_met &= stage == "htp"
                continue
            ratio, seconds = peak / size, time.perf_counter() - start
            all_met &= stage == "htp" or ratio <= MOST_TIMES_THE_SIZE
            figures = f"{peak / 1e9:.2f} GB | {ratio:.2f} | {seconds:.0f} s"
            print(f"| {stage} | {figures} | {done.stdout.strip()} |", flush=True)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
