"""`qairt-net-run`, also `qairt net-run`: qnn-net-run's command line."""

import signal
import sys
from collections.abc import Sequence

import typer

from qairt._cli.main import print_plainly
from qairt.api import tools


def command(context: typer.Context) -> None:
    """Run input lists through a model, with qnn-net-run's flags and output folder."""
    _run(context.args, "qairt net-run")


def main() -> None:
    with print_plainly():
        _run(sys.argv[1:], "qairt-net-run")


def _run(arguments: Sequence[str], program: str) -> None:
    # A run that is told to stop still completes its metadata and its profile log.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        tools.net_run(arguments, program)
    finally:
        signal.signal(signal.SIGTERM, previous)
