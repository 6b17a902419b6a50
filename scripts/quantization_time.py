"""Measures how the time to quantize grows with the number of nodes. From the project's root:

    python -m scripts.quantization_time

It exits with status 1 if 3,000 nodes take more than four times as long as 1,000.
"""

import os
import sys
import tempfile
import time

import numpy as np

import qairt
from tests.support.graphs import normal, parse

MOST_GROWTH = 4


def build_chain(nodes):
    """MatMul, Add, Tanh and Reshape in turn, each with a constant of its own."""
    steps, constants = [], {}
    for index in range(nodes):
        op_type, constant = [
            ("MatMul", normal(16, 16, seed=index) / 4),
            ("Add", normal(16, seed=index)),
            ("Tanh", None),
            ("Reshape", np.int64([1, 4, 16] if index % 8 == 3 else [4, 16])),
        ][index % 4]
        if constant is not None:
            constants[f"c{index}"] = constant
        operand = "" if constant is None else f", c{index}"
        steps.append(f"t{index + 1} = {op_type}(t{index}{operand})")
    signature = f"(float[4,16] t0) => (float[?,?{',?' * (nodes % 8 == 4)}] t{nodes})"
    return parse(f"chain {signature} {{ {' '.join(steps)} }}", **constants)


def time_quantizing(nodes):
    """The best of three conversions with four samples, each into an empty cache."""
    model, times = build_chain(nodes), []
    config = qairt.CalibrationConfig(dataset=[normal(4, 16, seed=seed) for seed in range(4)])
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            os.environ["QAIRT_CACHE_DIR"] = cache
            start = time.perf_counter()
            qairt.convert(model, calibration_config=config)
            times.append(time.perf_counter() - start)
    return min(times)


def main():
    seconds = {}
    for nodes in (100, 1000, 3000):
        seconds[nodes] = time_quantizing(nodes)
        print(f"{nodes} nodes: {seconds[nodes]:.2f} s", flush=True)
    growth = seconds[3000] / seconds[1000]
    print(f"3,000 nodes take {growth:.1f} times as long as 1,000")
    return int(growth > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
