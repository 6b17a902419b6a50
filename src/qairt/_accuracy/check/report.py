"""What `check` found, as data and as text."""

import collections
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from qairt._core.errors import cite, format_count
from qairt._core.findings import AppliedRepair, Rejection, group_rejections

_WIDTH = 100
_SEVERITIES = ("error", "warning", "limit")


class Risk(NamedTuple):
    """A way in which the model may give wrong numbers, or not run, after all repairs."""

    kind: str
    severity: Literal["error", "warning", "limit"]
    """An error is certain, or was seen on the samples. A warning depends on the data. A limit is
    one that every call enforces, so it cannot lead to a wrong number."""
    subject: str
    """The source node or the input that it concerns."""
    description: str
    remedy: str = ""


@dataclass(frozen=True)
class CheckReport:
    """Whether a model will run wholly and rightly on a chip's NPU. `str` gives the full report."""

    model: str
    chipset: str
    quantized: bool
    rejected: tuple[Rejection, ...] = ()
    risks: tuple[Risk, ...] = ()
    repairs: tuple[AppliedRepair, ...] = ()
    notes: tuple[str, ...] = ()
    """What the check had to assume, and what it could not see."""

    @property
    def ok(self) -> bool:
        """Whether no node is rejected, and no risk is an error."""
        return not self.rejected and all(risk.severity != "error" for risk in self.risks)

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """Give the report as plain values, with rejected nodes grouped."""
        return {
            "model": self.model,
            "chipset": self.chipset,
            "quantized": self.quantized,
            "ok": self.ok,
            "rejected": [
                {"op_type": op_type, "nodes": nodes, "reason": reason, "remedy": remedy}
                for (op_type, reason, remedy), nodes in group_rejections(self.rejected).items()
            ],
            "risks": [risk._asdict() for risk in self.risks],
            "repairs": [repair._asdict() for repair in self.repairs],
            "notes": list(self.notes),
        }

    @property
    def _verdict(self) -> str:
        counts = {"rejected node": len(self.rejected)} | {
            severity: sum(risk.severity == severity for risk in self.risks)
            for severity in _SEVERITIES
        }
        found = [format_count(n, what) for what, n in counts.items() if n]
        return ", ".join(["runs wholly on the NPU" if self.ok else "not ready for the NPU", *found])

    def _format_rejected(self) -> Iterator[str]:
        for (op_type, reason, remedy), nodes in group_rejections(self.rejected).items():
            yield from _format_entry(f"{op_type} {cite(nodes, most=4)}", reason, remedy)

    def _format_risks(self) -> Iterator[str]:
        subjects = collections.defaultdict(list)
        for risk in sorted(self.risks, key=lambda risk: _SEVERITIES.index(risk.severity)):
            subjects[risk._replace(subject="")].append(risk.subject)
        for risk, names in subjects.items():
            title = f"{risk.severity}, {risk.kind}: {cite(names, most=4)}"
            yield from _format_entry(title, risk.description, risk.remedy)

    def _format_repairs(self) -> Iterator[str]:
        nodes: dict[tuple[str, str], dict[str, None]] = collections.defaultdict(dict)
        for repair, node, description in self.repairs:
            nodes[repair, description][node] = None
        for (repair, description), names in nodes.items():
            yield from _format_entry(f"{repair}: {cite(names, most=2)}", description)

    def __str__(self) -> str:
        sections = {
            "Rejected": self._format_rejected(),
            "Risks": self._format_risks(),
            "Repairs": self._format_repairs(),
            "Notes": (_wrap(note, "  - ", "    ") for note in self.notes),
        }
        kind = "quantized" if self.quantized else "float"
        blocks = [f"{self.model!r} ({kind}) on {self.chipset}: {self._verdict}"]
        for title, entries in sections.items():
            if lines := list(entries):
                blocks.append("\n".join([title, *lines]))
        return "\n\n".join(blocks)

    def __repr__(self) -> str:
        return f"<CheckReport of {self.model!r} on {self.chipset}: {self._verdict}>"


def _wrap(text: str, first: str, later: str) -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _format_entry(title: str, explanation: str, remedy: str = "") -> Iterator[str]:
    yield _wrap(title, "  ", "      ")
    for text in filter(None, [explanation, remedy and f"Remedy: {remedy}"]):
        yield _wrap(f"{text[0].upper()}{text[1:].rstrip('.')}.", "    ", "    ")
