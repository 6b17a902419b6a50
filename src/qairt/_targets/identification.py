"""Settles which NPU a piece of hardware has: by its name, else by asking QNN. It never guesses."""

from collections.abc import Callable

from qairt._core.chips import Chip, find_chip_by_soc_model
from qairt._core.errors import ExecutionError, UnsupportedError
from qairt._protocol.messages import Npu, Probe
from qairt._targets.interface import TargetFacts
from qairt._targets.worker import Worker

_PROBING_SECONDS = 120.0


def probe_chip(worker: Worker, library: str) -> Chip:
    """Have a worker ask an HTP library for its chip, and then end."""
    try:
        npu, _ = worker.request(Probe(library), Npu, "ask QNN for it", timeout=_PROBING_SECONDS)
    finally:
        worker.stop()
    known = find_chip_by_soc_model(npu.soc_model)
    if known is not None and known.arch == npu.arch:
        return known
    return Chip(f"soc_model {npu.soc_model}", npu.soc_model, npu.arch, npu.vtcm_mb or None)


def identify_chip(
    facts: TargetFacts, place: str, name: str | None, probe: Callable[[], Chip] | None = None
) -> TargetFacts:
    """Complete the facts of hardware that calls its chip `name`."""
    if facts.chip is not None and facts.chip.arch is not None:
        return facts
    found = f"it calls its chip {name!r}" if name else "it names no chip"
    refusal = f"The NPU of {place} is unknown: {found}."
    if probe is not None:
        try:
            return facts._replace(chip=probe())
        except (ExecutionError, UnsupportedError) as error:
            refusal += f" {error}"
    remedy = (
        "If it has an HTP, name the chip with soc_details: one from `qairt chips`, or one with the "
        "same architecture and no more VTCM."
    )
    return facts._replace(unknown_chip=f"{refusal}\n{remedy}")
