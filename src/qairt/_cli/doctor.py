"""`qairt doctor`."""

import math
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from qairt._cli import options, output
from qairt._core.atomic import write_atomically
from qairt._core.errors import ArgumentError
from qairt.api import tools

_REPORT = Path("qairt-self-test.json")


def command(
    device: options.Device = None,
    self_test: Annotated[
        bool, Option("--self-test", help="Try each repair, precision and option on the NPU.")
    ] = False,
    only: Annotated[
        list[str] | None, Option(metavar="CASE", help="Run only this case of the self-test.")
    ] = None,
    report: Annotated[
        Path | None, Option(metavar="FILE", help=f"For the self-test's report; {_REPORT}.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show versions and libraries, and run a small model on the CPU and on the NPU."""
    place = None if device is None else tools.parse_device(device)
    if self_test:
        with output.show_spinner("Running the self-test") as describe:
            found = tools.self_test(place, only or (), lambda case: describe(f"Running {case}"))
        output.print_json(found) if as_json else _print_self_test(found)
        write_atomically(report or _REPORT, output.format_json(found) + "\n")
        if not as_json:
            print(f"Wrote {report or _REPORT}, without names, addresses or folders.")
        raise typer.Exit(0 if found["passed"] else 1)
    if only or report:
        raise ArgumentError("--only and --report belong to the self-test. Add --self-test.")
    with output.show_spinner("Running a small model"):
        found = tools.diagnose(place)
    passed = all(outcome.startswith("passed") for outcome in found["self_test"].values())
    output.print_json(found | {"passed": passed}) if as_json else _print_sections(found)
    raise typer.Exit(0 if passed else 1)


def _print_sections(report: dict[str, Any]) -> None:
    for section, facts in report.items():
        if isinstance(facts, dict):
            print({"self_test": "Self-test"}.get(section, section.replace("_", " ").capitalize()))
            output.print_facts({f"  {name}": value or "not found" for name, value in facts.items()})


def _print_self_test(report: dict[str, Any]) -> None:
    _print_sections(report)
    if not (cases := report["cases"]):
        print("\nThe cases were not run, since the first model failed.")
        return
    columns = {
        "To CPU": [_format_ratio(case["cpu_db"]) for case in cases],
        "To emulator": [_format_ratio(case["emulator_db"]) for case in cases],
        "Emulated" if report["emulated"] else "Measured": [
            _format_time(case["seconds"]) for case in cases
        ],
        "Estimated": [_format_time(case["estimated_seconds"]) for case in cases],
    }
    figures = {name: column for name, column in columns.items() if any(column)}
    names, statuses = ([case[key] for case in cases] for key in ("name", "status"))
    print()
    rows = zip(names, statuses, *figures.values(), strict=True)
    output.print_table(["Case", "Result", *figures], rows, right=figures)
    print()
    for case in cases:
        if case["reason"]:
            print(output.escape(f"{case['name']}: {case['reason']}"))
    if report["emulated"]:
        print("This was the emulator. Its times are not a device's.")
    if models := sorted({case["simulated_as"] for case in cases} - {None}):
        print(f"Estimates are the compiler's, as {' and '.join(models)}, for the NPU's work alone.")
    elif not report["emulated"]:
        print(
            "For estimates and the emulator's results, run this from an x86 machine, with --device."
        )
    print(", ".join(f"{count} {status}" for status, count in Counter(statuses).items()) + ".")


def _format_ratio(decibels: float | None) -> str:
    return "" if decibels is None else "equal" if decibels == math.inf else f"{decibels:.0f} dB"


def _format_time(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:,.3f} ms"
