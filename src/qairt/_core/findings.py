"""What compilation has to say about a model's nodes, and verification about its results."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from qairt._core.errors import CompileError, cite, format_count

_MAX_GROUPS = 12


class Rejection(NamedTuple):
    """A node that cannot run on the NPU."""

    node: str
    op_type: str
    reason: str
    remedy: str = ""


class AppliedRepair(NamedTuple):
    """One rewrite: the pass that made it, the node it concerns and what it did."""

    repair: str
    node: str
    description: str


class InputLimit(NamedTuple):
    """The range of an input within which the compiled graph is right, and why."""

    low: float
    high: float
    reason: str


class Verification(NamedTuple):
    """Whether a result was compared with its reference, and what came of it."""

    status: Literal["passed", "failed", "skipped"]
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.status}: {self.reason}" if self.reason else self.status


NO_RESULT = Verification("skipped", "there was no result to verify")


def find_least_sure(verdicts: Sequence[Verification]) -> Verification:
    """Give the verdict on several results together, which have passed only if each has."""
    return min(verdicts, key=lambda verdict: ("failed", "skipped", "passed").index(verdict.status))


def group_rejections(rejected: Iterable[Rejection]) -> dict[tuple[str, str, str], list[str]]:
    """Group node names by operator, reason and remedy."""
    groups: dict[tuple[str, str, str], list[str]] = {}
    for node, op_type, reason, remedy in rejected:
        groups.setdefault((op_type, reason, remedy), []).append(node)
    return groups


def make_placement_error(
    model: str, place: str, rejected: Sequence[Rejection], parameter_inputs: Sequence[str] = ()
) -> CompileError:
    groups = list(group_rejections(rejected).items())
    lines = [
        f"  {op_type} {cite(nodes, most=4)}: "
        + " ".join(f"{t.strip().rstrip('.')}." for t in texts if t.strip())
        for (op_type, *texts), nodes in groups[:_MAX_GROUPS]
    ]
    if len(groups) > _MAX_GROUPS:
        lines.append(f"  and {len(groups) - _MAX_GROUPS} more kinds, which `qairt check` lists.")
    if parameter_inputs:
        lines.append(
            "These inputs only choose sizes, axes or branches, so constant_inputs can fix them: "
            f"{cite(parameter_inputs)}."
        )
    count = format_count(len(rejected), "node")
    return CompileError(
        f"{count} of {model!r} cannot run on {place}:\n" + "\n".join(lines) + "\nChange the model, "
        "or pass allow_cpu_fallback=True to run these nodes on the CPU."
    )
