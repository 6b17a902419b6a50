"""Measures open-qairt beside stock ONNX Runtime, and prints the table of docs/performance.md.

    python -m benchmarks.speed [--only TEXT] [--rounds 5] [--size]

Each round measures both sides, in fresh processes and in alternating order. A cell is the median
over the rounds, with the least and the greatest value. It exits with 1 if a target is missed.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from typing import NamedTuple

CPU_MODELS = ("minilm", "resnet18", "magika", "silero_vad")
HTP_MODELS = ("minilm", "resnet18")


class Row(NamedTuple):
    title: str
    measure: str
    """A function of `speed_measures`."""
    argument: str
    unit: str
    target: str
    """"3x sooner" is stock / ours; "2x at most" is ours / stock; "15 more" is ours - stock."""
    together: bool = False
    """Both sides alternate within one process, which a small difference needs."""
    in_process: bool = False


def _each(title: str, measure: str, models: tuple[str, ...], *rest: object) -> list[Row]:
    return [Row(f"{title}, {model}", measure, model, *rest) for model in models]


ROWS = [
    *_each("CPU, many inputs", "cpu_throughput", CPU_MODELS, "ms", "0.97x sooner", True),
    Row("Warm CPU call, tiny graph", "cpu_call", "tiny", "us", "15 more", True),
    Row("Warm CPU call, resnet18", "cpu_call", "resnet18", "ms", "1.05x at most", True),
    Row("Warm HTP call, tiny graph, in process", "htp_call", "tiny", "us", "0 more", True, True),
    Row("Warm HTP call, tiny graph, worker", "htp_call", "tiny", "us", "100 more", True),
    Row("Warm HTP call, resnet18", "htp_call", "resnet18", "ms", "1.05x at most", True),
    *_each("Verified HTP call", "verified_call", ("tiny", *HTP_MODELS), "ms", "", True),
    Row("Quantize 1 M values", "quantizing", "quantize", "us", "2x sooner", True),
    Row("Dequantize 1 M values", "quantizing", "dequantize", "us", "2x sooner", True),
    *_each("HTP ready, warm cache", "ready_warm", HTP_MODELS, "ms", "5x sooner"),
    *_each("HTP ready, warm cache, with imports", "ready_with_imports", HTP_MODELS, "ms", ""),
    *_each("Cold convert and compile", "compiled_cold", HTP_MODELS, "ms", "2x at most"),
    Row("import qairt", "starting", "import", "ms", "1.5x at most"),
    Row("qairt --help", "starting", "help", "ms", "1.5x at most"),
    *_each("Emulator, many inputs", "htp_throughput", HTP_MODELS, "ms", "1.3x sooner", True),
    *_each("Peak memory on HTP", "peak_memory", HTP_MODELS, "MB", "1x at most"),
]
_PER_UNIT = {"us": 1e6, "ms": 1e3, "MB": 1 / 2**20}
_CPU_MEAN_TARGET = 1.4


def measured(row: Row, sides: list[str], cache: str) -> dict[str, float]:
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "QAIRT_CACHE_DIR": cache}
    environment["QAIRT_IN_PROCESS"] = str(int(row.in_process))
    command = [sys.executable, "-m", "benchmarks.speed_measures", row.measure, row.argument, *sides]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{row.title} failed:\n{done.stderr[-3000:]}")
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{")))


def rounds_of(row: Row, rounds: int, cache: str) -> dict[str, list[float]]:
    values: dict[str, list[float]] = {"ours": [], "stock": []}
    measured(row, ["ours"], cache)  # Fills the cache, and lets the streams be chosen.
    for number in range(rounds):
        order = ["ours", "stock"][:: -1 if number % 2 else 1]
        for sides in [order] if row.together else [[side] for side in order]:
            for side, value in measured(row, sides, cache).items():
                values[side].append(value * _PER_UNIT[row.unit])
    return values


def judged(row: Row, ours: float, stock: float) -> tuple[str, bool]:
    number, kind = (row.target or "0x sooner").split(maxsplit=1)
    limit = float(number.removesuffix("x"))
    if kind == "more":
        return f"{ours - stock:+.1f} {row.unit}", ours - stock <= limit
    if kind == "sooner":
        return f"{stock / ours:.2f}x sooner", stock / ours >= limit
    return f"{ours / stock:.2f}x", ours / stock <= limit


def cell(values: list[float], unit: str) -> str:
    median, least, most = (
        f"{f(values):.3g}" if max(values) < 1000 else f"{f(values):.0f}"
        for f in (statistics.median, min, max)
    )
    return f"{median} {unit} ({least}-{most})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="only the rows with this in their title")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--size", action="store_true", help="also a model of over 2 GB")
    arguments = parser.parse_args()

    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}\n")
    print("| Measure | open-qairt | Stock | Result | Target |\n|---|---|---|---|---|")
    all_met, cpu_ratios = True, []
    with tempfile.TemporaryDirectory() as cache:
        for row in (row for row in ROWS if arguments.only.lower() in row.title.lower()):
            values = rounds_of(row, arguments.rounds, cache)
            ours, stock = (statistics.median(values[side]) for side in ("ours", "stock"))
            result, met = judged(row, ours, stock)
            cells = [row.title, *(cell(each, row.unit) for each in values.values()), result]
            target = row.target.replace(" more", f" {row.unit} more")
            print(f"| {' | '.join(cells)} | {target}{'' if met else ', **missed**'} |", flush=True)
            all_met &= met
            cpu_ratios += [stock / ours] * (row.measure == "cpu_throughput")
    if len(cpu_ratios) == len(CPU_MODELS):
        mean = statistics.geometric_mean(cpu_ratios)
        all_met &= (met := mean >= _CPU_MEAN_TARGET)
        target = f"{_CPU_MEAN_TARGET}x sooner{'' if met else ', **missed**'}"
        print(f"| CPU, many inputs, geometric mean | | | {mean:.2f}x sooner | {target} |")
    if arguments.size:
        all_met &= (
            subprocess.run([sys.executable, "-m", "benchmarks.size"], check=False).returncode == 0
        )
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
