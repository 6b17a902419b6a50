"""`qairt doctor`."""

import typer

from qairt._cli import options, output
from qairt.api import tools


def command(device: options.Device = None, as_json: options.Json = False) -> None:
    """Show versions and libraries, and run a small model on the CPU and on the NPU."""
    with output.show_spinner("Running the self-test"):
        report = tools.diagnose(None if device is None else tools.parse_device(device))
    passed = all(outcome.startswith("passed") for outcome in report["self_test"].values())
    if as_json:
        output.print_json(report | {"passed": passed})
    else:
        for section, facts in report.items():
            print(f"{section.replace('_', '-').capitalize()}")
            output.print_facts({f"  {name}": value or "not found" for name, value in facts.items()})
    raise typer.Exit(0 if passed else 1)
