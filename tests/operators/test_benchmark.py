"""Each of ONNX's operator cases keeps the verdict that verdicts.txt gives it.

After a change that is meant to alter a verdict, or with a release of onnx that has other cases, run
this, review the difference, and bring the counts in docs/operators.md up to date:

    python benchmarks/operators.py --side qairt --write tests/operators/verdicts.txt
"""

import collections
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
STORED = Path(__file__).with_name("verdicts.txt")


def read_verdicts(path):
    return dict(line.split() for line in path.read_text().splitlines())


def test_every_case_keeps_its_verdict(tmp_path):
    found = tmp_path / "verdicts.txt"
    command = [sys.executable, ROOT / "benchmarks/operators.py", "--side=qairt", "--write", found]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert read_verdicts(found) == read_verdicts(STORED)


def test_the_manual_gives_the_stored_counts():
    counts = collections.Counter(read_verdicts(STORED).values())
    manual = (ROOT / "docs/operators.md").read_text(encoding="utf-8")
    assert f"| {counts.total():,} cases |" in manual
    assert f"| Right, all on the NPU | {counts['RIGHT']} |" in manual
    assert f"| Right, but the NPU only copies | {counts['COPIES']} |" in manual
    assert f"| Refused with a reason | {counts['REFUSED']} |" in manual
