"""Runs random graphs on the NPU, and counts those that differ from ONNX Runtime's CPU.

python -m scripts.differential --count 2000
python -m scripts.differential --precision w8a8 --seed 17 --count 1 --shrink
"""

import argparse
import collections
import sys
import textwrap
import time

from tests.differential.graphs import generate
from tests.differential.trial import PRECISIONS, VERDICTS, Trials, describe

_MOST_REFUSED = 0.01


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=200, help="graphs for each precision")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--large", action="store_true", help="axes up to 70 long, and not 16")
    parser.add_argument("--show", action="store_true", help="print each graph that is not right")
    parser.add_argument("--shrink", action="store_true", help="print its smallest such part")
    return parser.parse_args()


def run_precision(trials: Trials, precision: str, arguments: argparse.Namespace) -> bool:
    """Print each failure and the counts. Returns whether the counts are acceptable."""
    counts: collections.Counter[str] = collections.Counter()
    start = time.monotonic()
    for seed in range(arguments.seed, arguments.seed + arguments.count):
        graph = generate(seed, fit_fp16=precision == "float", large=arguments.large)
        verdict, detail = trials.run(*graph, precision)
        counts[verdict] += 1
        if verdict != "right":
            print(f"{precision}, seed {seed}: {verdict}. {detail}", flush=True)
            if arguments.shrink:
                graph = trials.shrink(*graph, precision)
            if arguments.shrink or arguments.show:
                print(textwrap.indent(describe(*graph), "    "), flush=True)
    tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS)
    print(f"{precision}: {tally}, in {time.monotonic() - start:.0f} s", flush=True)
    faults = counts.total() - counts["right"] - counts["refused"]
    return not faults and counts["refused"] < _MOST_REFUSED * arguments.count


def main() -> int:
    arguments = parse_arguments()
    with Trials() as trials:
        passed = [run_precision(trials, each, arguments) for each in arguments.precision]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
