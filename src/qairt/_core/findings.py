"""What compilation has to say about a model's nodes, and verification about its results."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from qairt._core.errors import CompileError, cite, format_count

_MAX_GROUPS = 12
ON_THE_CPU = "and the rest would run on the CPU."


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


class PlacementError(CompileError):
    """Some nodes cannot run where they were asked to."""

    rejected: Sequence[Rejection] = ()
    advice = ""


def make_placement_error(
    model: str,
    place: str,
    rejected: Sequence[Rejection],
    advice: str = "Change the model, or pass allow_cpu_fallback=True to run them on the CPU.",
) -> PlacementError:
    groups = list(group_rejections(rejected).items())
    lines = [f"{format_count(len(rejected), 'node')} of {model!r} cannot run on {place}:"]
    for (op_type, *texts), nodes in groups[:_MAX_GROUPS]:
        sentences = (f"{text.strip().rstrip('.')}." for text in texts if text.strip())
        lines.append(f"  {op_type} {cite(nodes, most=4)}: {' '.join(sentences)}")
    if len(groups) > _MAX_GROUPS:
        lines.append(f"  and {len(groups) - _MAX_GROUPS} more kinds, which `qairt check` lists.")
    error = PlacementError("\n".join([*lines, advice]))
    error.rejected, error.advice = rejected, advice
    return error


@contextlib.contextmanager
def add_to_refusal(how: str) -> Iterator[None]:
    """Say how to fall back, where a refusal offers an option that the caller does not have."""
    try:
        yield
    except PlacementError as error:
        error.args = (str(error).replace(ON_THE_CPU, f"{ON_THE_CPU} {how}"),)
        raise


def format_share(share: float) -> str:
    """Give a share in percent, with 0% and 100% only where they are exact."""
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 0.001), 0.999):.1%}"
