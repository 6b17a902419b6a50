"""Which providers work on this machine. Each is really started, in a process that may crash."""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from qairt._protocol.messages import EngineError
from qairt._protocol.scratch import make_scratch_folder
from qairt._worker.ort_providers import PROVIDERS, check_starts

_SECONDS_TO_START = 120
_SCRIPT = f"from {__name__} import write_answers; write_answers()"


class Availability(NamedTuple):
    """Whether one provider works here."""

    name: str
    long_name: str
    available: bool
    adapter: str | None = None
    emulated: bool = False
    reason: str | None = None


def list_providers() -> list[Availability]:
    """Start each provider, and say what it runs on or why it cannot run. This takes seconds."""
    found: list[Availability] = []
    while remaining := list(PROVIDERS)[len(found) :]:
        answers, ending = _ask_a_process(remaining)
        found += answers
        if len(answers) < len(remaining):
            reason = f"A test of it {ending}. Reinstall its package and its driver."
            found.append(_mark_missing(remaining[len(answers)], reason))
    return found


def _ask_a_process(names: list[str]) -> tuple[list[Availability], str]:
    # Answers go through a file because native libraries write to standard output.
    with make_scratch_folder() as folder:
        answers = Path(folder, "answers")
        answers.touch()
        command = [sys.executable, "-P", "-c", _SCRIPT, str(answers), *names]
        try:
            status = subprocess.run(
                command, capture_output=True, timeout=_SECONDS_TO_START, check=False
            ).returncode
            ending = f"ended its process with status {status}"
        except subprocess.TimeoutExpired:
            ending = f"hung for {_SECONDS_TO_START} s"
        lines = answers.read_text(encoding="utf-8").splitlines()
    return [Availability(*json.loads(line)) for line in lines], ending


def _mark_missing(name: str, reason: str) -> Availability:
    return Availability(PROVIDERS[name].short_name, name, available=False, reason=reason)


def _test(name: str) -> Availability:
    try:
        adapter = check_starts(name, {})
    except EngineError as error:
        return _mark_missing(name, str(error))
    return Availability(PROVIDERS[name].short_name, name, True, adapter.name, adapter.software)


def write_answers() -> None:
    """Test the providers that this process's arguments name, after the file for the answers."""
    for provider in sys.argv[2:]:
        answer = _test(provider)
        with Path(sys.argv[1]).open("a", encoding="utf-8") as file:
            print(json.dumps(answer), file=file)
