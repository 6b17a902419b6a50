"""Each of ONNX's operator cases keeps the verdict that verdicts.txt gives it.

After a change that is meant to alter a verdict, or with a release of onnx that has other cases, run
this, review the difference, and bring the counts in the manual up to date:

    python benchmarks/operators.py --side qairt --write tests/operators/verdicts.txt
    python benchmarks/operators.py --quantized --write tests/operators/verdicts_quantized.txt
"""

import collections
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STORED = Path(__file__).with_name("verdicts.txt")
QUANTIZED = STORED.with_name("verdicts_quantized.txt")


def read_verdicts(path):
    return dict(line.split() for line in path.read_text().splitlines())


def run_cases(folder, *flags):
    found = folder / "verdicts.txt"
    command = [sys.executable, ROOT / "benchmarks/operators.py", "--side=qairt", "--write", found]
    run = subprocess.run([*command, *flags], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return read_verdicts(found)


def test_every_case_keeps_its_verdict(tmp_path):
    assert run_cases(tmp_path) == read_verdicts(STORED)


def test_a_sample_of_the_quantized_cases_keeps_its_verdicts(tmp_path):
    found = run_cases(tmp_path, "--quantized", "--sample=80")
    assert len(found) == 80
    assert found.items() <= read_verdicts(QUANTIZED).items()


@pytest.mark.parametrize(("stored", "page"), [(STORED, "operators"), (QUANTIZED, "quantizing")])
def test_the_manual_gives_the_stored_counts(stored, page):
    counts = collections.Counter(read_verdicts(stored).values())
    manual = (ROOT / f"docs/{page}.md").read_text(encoding="utf-8")
    assert f"| {counts.total():,} cases |" in manual
    assert f"| Right, all on the NPU | {counts['RIGHT']} |" in manual
    assert f"| Right, but the NPU only copies | {counts['COPIES']} |" in manual
    assert f"| Refused with a reason | {counts['REFUSED']} |" in manual
