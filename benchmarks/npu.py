"""Qualcomm's estimate of device time for real models, beside stock ONNX Runtime's, with accuracy.

    python -m benchmarks.npu [--only TEXT] [--tune-seconds 300]

Times are the compiler's estimate, in microseconds, and not measured. * marks one that leaves nodes
out. Accuracy is the SQNR on the emulator against the float model, on an input outside calibration.
"""

import argparse
import itertools
import statistics
import tempfile
from pathlib import Path

import qairt
from benchmarks import npu_stock as stock
from benchmarks.npu_models import SUBJECTS
from qairt._compiler.simulation import TIMED_CHIPS
from tests.support.graphs import on_cpu, sqnr_db

SIDES = ("Stock", "Stock, level 3", "No rewrites", "Default", "Tuned")


def measure(subject, bits, chip, seconds, file):
    """Give each side's seconds, whether they leave nodes out, and its output if it ran."""
    inputs, fields = subject.prepare(subject.held_out), {"define_symbol": list(subject.symbols)}
    if bits:
        # Plain rounding, so that each tensor has as many bits as it has in stock's graph.
        fields["calibration_config"] = qairt.CalibrationConfig(
            dataset=subject.list_calibration(), act_precision=bits, algorithms=[]
        )
    model = qairt.convert(subject.fetch(), samples=subject.list_calibration()[:1], **fields)
    yield stock.call_apart(stock.estimate, file, chip.soc_model, {}, inputs)
    yield stock.call_apart(stock.estimate, file, chip.soc_model, stock.BEST_OPTIONS)
    for changes in ({"rewrites": False}, {}, {"tune": qairt.TuneConfig(seconds=seconds)}):
        config = qairt.CompileConfig(backend="HTP", soc_details=chip.name, **changes)
        with qairt.compile(model, config=config) as compiled:
            estimate, output = qairt.estimate(compiled), None
            if "rewrites" not in changes:
                ((_, output),) = compiled(inputs, verify="off")
        yield estimate.latency, bool(estimate.untimed_steps), output


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="rows with this text, such as 'MiniLM fp16'")
    parser.add_argument("--tune-seconds", type=float, default=300)
    arguments, gains = parser.parse_args(), []
    print(f"| Model | Chip | {' | '.join(SIDES)} | dB: stock, default, tuned |")
    print(f"|---|---|{'---:|' * (len(SIDES) + 1)}")
    for (model, subject), is_quantized in itertools.product(SUBJECTS.items(), (False, True)):
        bits = subject.activation_bits if is_quantized else None
        name = f"{model} {f'w8a{bits}' if bits else 'fp16'}"
        if arguments.only not in name:
            continue
        inputs = subject.prepare(subject.held_out)
        (expected,) = on_cpu(subject.fetch(), inputs).values()
        # What a transformer gives for padding is never used.
        kept = inputs["attention_mask"] == 1 if "attention_mask" in inputs else ...
        with tempfile.TemporaryDirectory() as folder:
            file, samples = str(Path(folder, "stock.onnx")), subject.list_calibration()
            stock.call_apart(stock.prepare, subject.fetch(), subject.symbols, samples, bits, file)
            for chip in TIMED_CHIPS:
                found = list(measure(subject, bits, chip, arguments.tune_seconds, file))
                times = (f"{s * 1e6:,.0f}{'*' * is_low}" for s, is_low, _ in found)
                outputs = (y for _, _, y in found if y is not None)
                decibels = ", ".join(f"{sqnr_db(expected[kept], y[kept]):.1f}" for y in outputs)
                print(f"| {name} | {chip.name} | {' | '.join(times)} | {decibels} |", flush=True)
                plain, best, unrewritten, default, tuned = (seconds for seconds, _, _ in found)
                peers = (plain, min(plain, best), min(plain, unrewritten))
                gains.append([peer / ours for peer in peers for ours in (default, tuned)])
    labels = ("stock", "stock's better level", "the faster of stock and no rewrites")
    columns = iter(zip(*gains, strict=True))
    for label in labels:
        default, tuned = next(columns), next(columns)
        means = map(statistics.geometric_mean, (default, tuned))
        print("Against {}: {:.2f}x by default, {:.2f}x tuned".format(label, *means), end="; ")
        print(f"at the least, {min(default):.2f}x and {min(tuned):.2f}x")


if __name__ == "__main__":
    main()
