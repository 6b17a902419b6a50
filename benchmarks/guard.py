"""What the guard costs on a device, and how many calls it saves from being verified.

    python -m benchmarks.guard [--count 100]

The emulator stands in for the device. Its time is not used: the watches' cost is the compiler's
estimate of cycles, with and without them, and the host's cost is measured apart from any run.
"""

import argparse
import functools
import statistics
import timeit
from dataclasses import replace

import qairt
from qairt._accuracy.judge import Judge
from qairt._compiler.compilation import compile_sources
from qairt._targets.local import LOCAL
from scripts.false_alarms import ROWS

# The compiler simulates this chip, and gives no estimate for most others.
ESTIMATED_AS = "chipset:SA8775"
CYCLES = "Simulated (Accelerator exec cycles)"


def estimate_watch_cost(model):
    """The number of watches, and the share of the cycles that they add."""
    config = qairt.CompileConfig(backend="HTP", soc_details=ESTIMATED_AS, profiling_level="basic")
    plain = qairt.compile(model, config=config)._artifact
    watched = compile_sources(list(plain.sources.values()), replace(plain.options, watch=True))
    before, after = (
        next(event.value for event in each.compile_events if CYCLES in event.name)
        for each in (plain, watched)
    )
    proof = watched.get_range_proof(model.name)
    return len(proof.peaks) + len(proof.floors), after / before - 1


def time_guarded_calls(model, inputs, state):
    """The number of calls, and the host's seconds for each that the guard admitted."""
    admitted, judge = [], Judge.judge

    def judge_and_keep(*given):
        verdict = judge(*given)
        if verdict.status == "skipped":
            admitted.append(functools.partial(judge, *given))
        return verdict

    Judge.judge, LOCAL.is_device = judge_and_keep, True
    try:
        calls = sum(1 for _ in model.map(iter(inputs), state=state, backend="HTP"))
    finally:
        Judge.judge, LOCAL.is_device = judge, False
    # The emulator's threads would compete for the host's cores, as a device's do not.
    LOCAL.stop_workers()
    return calls, [timeit.timeit(again, number=20) / 20 for again in admitted]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--only", default="", help="a part of a row's name")
    flags = parser.parse_args()
    print("| Model | Watches | Estimated cycles added | Host, µs a call | Calls verified |")
    print("|---|---|---|---|---|")
    for name, (load, bits) in ROWS.items():
        if bits is None and flags.only in name:
            model, inputs, state = load(flags.count, bits)
            watches, share = estimate_watch_cost(model)
            calls, seconds = time_guarded_calls(model, inputs, state)
            host = f"{statistics.median(seconds) * 1e6:.0f}" if seconds else ""
            verified = f"{calls - len(seconds)} of {calls}"
            print(f"| {name} | {watches} | {share:.1%} | {host} | {verified} |", flush=True)


if __name__ == "__main__":
    main()
