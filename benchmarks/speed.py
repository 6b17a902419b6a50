"""Measures open-qairt beside stock ONNX Runtime, and prints the table of docs/performance.md.

    python -m benchmarks.speed [--only TEXT] [--rounds 5] [--size]

Each round measures both sides, in fresh processes and in alternating order. A cell is the median
over the rounds, with the least and the greatest value.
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
    shown_as: str
    """"sooner" is stock / ours; "ratio" is ours / stock; "more" is ours - stock."""
    together: bool = False
    """Both sides alternate within one process, which a small difference needs."""
    in_process: bool = False


def _each(title: str, measure: str, models: tuple[str, ...], *rest: object) -> list[Row]:
    return [Row(f"{title}, {model}", measure, model, *rest) for model in models]


ROWS = [
    *_each("CPU, many inputs", "cpu_throughput", CPU_MODELS, "ms", "sooner", True),
    Row("Warm CPU call, tiny graph", "cpu_call", "tiny", "us", "more", True),
    Row("Warm CPU call, resnet18", "cpu_call", "resnet18", "ms", "ratio", True),
    Row("Warm HTP call, tiny graph, in process", "htp_call", "tiny", "us", "more", True, True),
    Row("Warm HTP call, tiny graph, worker", "htp_call", "tiny", "us", "more", True),
    Row("Warm HTP call, resnet18", "htp_call", "resnet18", "ms", "ratio", True),
    *_each("Verified HTP call", "verified_call", ("tiny", *HTP_MODELS), "ms", "ratio", True),
    Row("Quantize 1 M values", "quantizing", "quantize", "us", "sooner", True),
    Row("Dequantize 1 M values", "quantizing", "dequantize", "us", "sooner", True),
    *_each("HTP ready, warm cache", "ready_warm", HTP_MODELS, "ms", "sooner"),
    *_each("HTP ready, warm cache, with imports", "ready_with_imports", HTP_MODELS, "ms", "sooner"),
    *_each("Cold convert and compile", "compiled_cold", HTP_MODELS, "ms", "ratio"),
    Row("import qairt", "starting", "import", "ms", "ratio"),
    Row("qairt --help", "starting", "help", "ms", "ratio"),
    *_each("Emulator, many inputs", "htp_throughput", HTP_MODELS, "ms", "sooner", True),
    *_each("Peak memory on HTP", "peak_memory", HTP_MODELS, "MB", "ratio"),
]
_PER_UNIT = {"us": 1e6, "ms": 1e3, "MB": 1 / 2**20}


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


def result_of(row: Row, ours: float, stock: float) -> str:
    if row.shown_as == "more":
        return f"{ours - stock:+.1f} {row.unit}"
    return f"{stock / ours:.2f}x sooner" if row.shown_as == "sooner" else f"{ours / stock:.2f}x"


def cell(values: list[float], unit: str) -> str:
    median, least, most = (
        f"{f(values):.3g}" if max(values) < 1000 else f"{f(values):.0f}"
        for f in (statistics.median, min, max)
    )
    return f"{median} {unit} ({least}-{most})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="only the rows with this in their title")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--size", action="store_true", help="also a model of over 2 GB")
    arguments = parser.parse_args()

    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}\n")
    print("| Measure | open-qairt | Stock | Result |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as cache:
        for row in (row for row in ROWS if arguments.only.lower() in row.title.lower()):
            values = rounds_of(row, arguments.rounds, cache)
            ours, stock = (statistics.median(values[side]) for side in ("ours", "stock"))
            cells = [row.title, *(cell(each, row.unit) for each in values.values())]
            print(f"| {' | '.join(cells)} | {result_of(row, ours, stock)} |", flush=True)
    if arguments.size:
        subprocess.run([sys.executable, "-m", "benchmarks.size"], check=True)


if __name__ == "__main__":
    main()
