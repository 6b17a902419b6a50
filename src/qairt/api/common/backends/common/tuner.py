"""Scores a profiled run, so that a search over compile options can rank its candidates."""

from collections.abc import Sequence

from qairt._core.errors import ArgumentError, UnsupportedError
from qairt.api._base import ConfigEnum
from qairt.api.compiled_model import CompiledModel
from qairt.api.model import Model
from qairt.api.profiler.profiler import Profiler
from qairt.api.profiler.report import EventType, OpTraceReport

__all__ = ["Criteria", "get_graph_names", "get_report_details"]


class Criteria(ConfigEnum):
    """What a search minimizes."""

    BANDWIDTH = "bandwidth"
    LATENCY = "latency"

    @staticmethod
    def is_valid_criteria(criteria: str) -> bool:
        return Criteria._missing_(criteria) is not None


def get_graph_names(model: Model | CompiledModel | Sequence[Model]) -> list[str]:
    """List the names that `HtpGraphConfig` takes for a model, or for several compiled together."""
    models = model if isinstance(model, Sequence) else [model]
    return [name for one in models for name in one.graph_names]


def get_report_details(profiler: Profiler, criteria: Criteria | str) -> tuple[int, OpTraceReport]:
    """Give the score of the profiler's last call, with its report. Raises if there is no call.

    Latency is the median of the steady state in microseconds, and bandwidth the bytes to and from
    main memory that the compiler planned. Both are summed over the graphs.
    """
    criteria = Criteria._parse(criteria, "criteria")
    calls = [event.data for event in profiler.get_events(EventType.EXECUTE)]
    if not calls:
        raise ArgumentError(
            "The profiler has captured no call, so there is no score. Call the model inside "
            "`with Profiler(...) as profiler:`."
        )
    report = OpTraceReport(calls[-1])
    if criteria is Criteria.LATENCY:
        return round(sum(graph.latency.median for graph in calls[-1].graphs) * 1e6), report
    traffic = [graph.ddr_bytes for graph in calls[-1].graphs if graph.ddr_bytes is not None]
    if not traffic:
        raise UnsupportedError(
            f"The memory traffic of {calls[-1].model!r} is unknown: HTP's compiler tells it only "
            "as it compiles. Compile the model for HTP with open-qairt, or use Criteria.LATENCY."
        )
    return sum(traffic), report
