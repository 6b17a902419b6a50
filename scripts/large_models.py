"""Run large exported models wholly on the NPU, and compare them with the CPU.

    python scripts/large_models_export.py build/large-models
    python scripts/large_models.py build/large-models

Prints a Markdown table. The exit status is 1 unless every model runs with no CPU fallback, passes
verification and reaches 30 dB. The emulator takes minutes for each.
"""

import argparse
import collections
import sys
from pathlib import Path

import numpy as np

import qairt
from qairt._accuracy.compare.tally import Tally

TARGET_DB = 30


def row_of(path, soc_details):
    """The table's cells for one model, and whether it meets the target."""
    inputs = dict(np.load(path.with_suffix(".npz")))
    with qairt.convert(path) as model:
        repairs = qairt.check(model, soc_details=soc_details).repairs
        expected = model(inputs)["output"]
        result = model(inputs, backend="HTP", soc_details=soc_details)
    (tally := Tally()).add(expected, result["output"])
    accuracy = tally.measure(joined=False)
    counts = collections.Counter(repair.repair for repair in repairs)
    cells = [
        f"{accuracy.sqnr_db:.1f}",
        f"{accuracy.worst_slice.sqnr_db:.1f}" if accuracy.worst_slice else "",
        result.run.verified.status,
        ", ".join(f"{name} ({count})" for name, count in counts.items()) or "none",
    ]
    is_good = not result.run.cpu_nodes and result.run.verified.status == "passed"
    return cells, is_good and accuracy.sqnr_db >= TARGET_DB


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where large_models_export.py wrote the models")
    parser.add_argument("--only", default="*", help="a pattern of names, such as 'distilbert.*'")
    parser.add_argument("--soc", default="chipset:SM8650")
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.glob(f"{arguments.only}.onnx"))
    if not paths:
        parser.error(f"{arguments.folder} has no model named {arguments.only}.onnx")

    print("| Model | Exporter | SQNR, dB | Worst slice, dB | Verification | Repairs |")
    print("|---|---|---|---|---|---|")
    failures = 0
    for path in paths:
        try:
            cells, is_good = row_of(path, arguments.soc)
        except qairt.QairtError as error:
            print(error, file=sys.stderr)
            cells, is_good = ["", "", "did not run", ""], False
        failures += not is_good
        print("|", " | ".join([*path.stem.split(".", 1), *cells]), "|", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
