import csv
import itertools
import json

import pytest

from qairt._core.errors import ArgumentError, UnsupportedError
from qairt._core.source_map import Node, NodeOrigin, SourceMap
from qairt._protocol.messages import ProfileEvent
from qairt._runtime.record import GraphProfile, ProfilingData
from qairt.api.common.backends.common import tuner
from qairt.api.profiler.profiler import Profiler
from qairt.api.profiler.report import EventType, OpTraceReport, ProfilingReport, ReportGenerator

FORMULA = "=cmd|\x1b[2J"
SOURCE_MAP = SourceMap(
    source=tuple(
        Node(n, op, (), ()) for n, op in [("conv", "Conv"), ("bn", "BN"), (FORMULA, "Erf")]
    ),
    graph=(Node("T", "Transpose", (), ()),),
    origins={
        "T": NodeOrigin(("conv",), inserted=True),
        "conv_1": NodeOrigin(("conv", "bn")),
        "poly": NodeOrigin((FORMULA,)),
        "tanh": NodeOrigin((FORMULA,)),
    },
)
CYCLES = {"Input": 50, "T": 150, "conv_1": 500, "poly": 100, "tanh": 200}


def profile(seconds=(0.1, 0.01, 0.02, 0.03), cycles=CYCLES, source_map=SOURCE_MAP, option=None):
    graph = GraphProfile("g", source_map=source_map)
    for index, taken in enumerate(seconds):
        factor = 1 if index else 3
        events = [ProfileEvent("node", factor * n, "cycles", node) for node, n in cycles.items()]
        graph.add(taken, [ProfileEvent("Accelerator time", factor * 1000, "cycles"), *events])
    return ProfilingData(
        "execute", "m", "detailed", option, "HTP", "SM8650", True, load_seconds=2, graphs=[graph]
    )


def test_load_first_run_and_steady_state_are_apart():
    data = ProfilingReport(profile()).data
    (graph,) = data["graphs"]
    assert (data["load_seconds"], graph["first_seconds"], graph["inferences"]) == (2, 0.1, 4)
    assert graph["steady_seconds"] == pytest.approx(
        {"mean": 0.02, "min": 0.01, "median": 0.02, "p90": 0.028, "p99": 0.0298, "max": 0.03}
    )
    assert graph["counters"] == [
        {"name": "Accelerator time", "unit": "cycles", "first": 3000, "steady": 1000}
    ]


def test_costs_are_by_source_node():
    nodes = ProfilingReport(profile()).data["graphs"][0]["nodes"]
    assert [(n["kind"], n["nodes"], n["op_types"], n["first"], n["share"]) for n in nodes] == [
        ("support", [], [], 150, 0.05),
        ("inserted", ["conv"], ["Transpose"], 450, 0.15),
        ("fused", ["conv", "bn"], ["Conv", "BN"], 1500, 0.5),
        ("node", [FORMULA], ["Erf"], 900, 0.3),
    ]


def test_a_binary_without_a_source_map_reports_its_own_nodes():
    nodes = ProfilingReport(profile(source_map=None)).data["graphs"][0]["nodes"]
    assert {node["nodes"][0]: node["steady"] for node in nodes} == CYCLES


def test_the_table():
    table = ProfilingReport(profile()).table(top=3)
    rows = [" ".join(line.split()) for line in table.splitlines()[-4:]]
    assert rows == [
        "conv + bn (fused) Conv+BN 1,500 500 50.0%",
        r"=cmd|\x1b[2J Erf 900 300 30.0%",
        "(inserted for conv) Transpose 450 150 15.0%",
        "(1 more) 150 50 5.0%",
    ]


def test_one_inference_has_no_steady_state():
    report = ProfilingReport(profile(seconds=[0.1]))
    assert report.data["graphs"][0]["steady_seconds"] is None
    assert "set num_inferences" in str(report)


@pytest.mark.parametrize("name", ["r.json", "r.csv", "r.txt", "r.trace.json"])
def test_every_format_says_that_it_is_emulated(tmp_path, name):
    data = profile()
    emulated = ProfilingReport(data).dump(tmp_path / name).read_text()
    data.emulated = False
    assert "emulated" in emulated
    assert ProfilingReport(data).dump(tmp_path / name).read_text() != emulated


def test_a_name_stays_text_in_csv(tmp_path):
    with ProfilingReport(profile()).dump(tmp_path / "r.csv").open(newline="") as file:
        rows = {(row["kind"], row["name"]): row for row in csv.DictReader(file)}
    assert rows["node", f"'{FORMULA}"]["steady"] == "300"
    assert rows["latency", "median"]["steady"] == "20000"
    assert rows["load", "total"]["first"] == "2000000"


def test_the_traces_slices_nest_and_never_overlap(tmp_path):
    path = ProfilingReport(profile()).dump(tmp_path / "r.trace.json")
    slices = [e for e in json.loads(path.read_text())["traceEvents"] if e["ph"] == "X"]
    assert [e["name"] for e in slices if e["cat"] in ("stage", "inference")] == [
        "load",
        "first run",
        "steady state (mean of 3)",
    ]
    for run, *nodes in (slices[1:6], slices[6:]):
        edges = [edge for node in nodes for edge in (node["ts"], node["ts"] + node["dur"])]
        edges = [run["ts"], *edges, run["ts"] + run["dur"]]
        assert all(a <= b for a, b in itertools.pairwise(edges))
        assert nodes[2]["dur"] == pytest.approx(run["dur"] / 2, rel=1e-3)


def test_a_profile_that_cannot_be_had_is_an_error(tmp_path):
    with pytest.raises(UnsupportedError, match="compile it again with profiling_level"):
        ProfilingReport(profile(cycles={}))
    with pytest.raises(UnsupportedError, match="holds no inference"):
        ProfilingReport(profile(seconds=()))
    with pytest.raises(ArgumentError, match="with a profiling_level"):
        ProfilingReport(None)
    with pytest.raises(ArgumentError, match="captured nothing"):
        Profiler().generate_reports()
    with pytest.raises(ArgumentError, match="does not tell a report's format"):
        ProfilingReport(profile()).dump(tmp_path / "r.xlsx")


@pytest.mark.parametrize(
    ("context", "message"),
    [
        ({"levl": "basic"}, "Did you mean 'level'"),
        ({"level": "detailled"}, "Did you mean 'detailed'"),
        ({"level": "basic", "option": "optrace"}, "needs the level 'detailed'"),
        ("detailed", "Expected a dict"),
    ],
)
def test_a_wrong_context(context, message):
    with pytest.raises(ArgumentError, match=message):
        Profiler(context)


def test_events_and_report_generators():
    profiler = Profiler({"option": "OpTrace"}, event_name_prefix="try 1/")
    assert profiler.context == {"level": "detailed", "option": "optrace"}
    profiler.capture_function_event("note", "mine", 5)
    profiler.capture_function_event("m", "EXECUTE", profile(option="optrace"))
    assert [event.name for event in profiler.get_events(EventType.EXECUTE)] == ["try 1/m"]
    assert isinstance(profiler.generate_report(), OpTraceReport)
    assert {"traceEvents", "graphs", "header"} <= profiler.generate_report().data.keys()
    with pytest.raises(ArgumentError, match="report_generator"):
        profiler.generate_report(0)
    with pytest.raises(ArgumentError, match="no event 2"):
        profiler.get_event(2)

    class Names(ReportGenerator):
        def generate_report(self, event):
            return event.name

    own = Profiler(report_generator=Names())
    own.capture_function_event("note", "mine", 5)
    assert own.generate_reports() == ["note"]


def test_the_tuners_score():
    profiler = Profiler()
    with pytest.raises(ArgumentError, match="captured no call"):
        tuner.get_report_details(profiler, "latency")
    profiler.capture_function_event("m", "execute", profile())
    score, report = tuner.get_report_details(profiler, tuner.Criteria.LATENCY)
    assert (score, type(report)) == (20_000, OpTraceReport)
    with pytest.raises(UnsupportedError, match="memory traffic of .* is unknown"):
        tuner.get_report_details(profiler, tuner.Criteria.BANDWIDTH)
    assert tuner.Criteria.is_valid_criteria("LATENCY")
    assert not tuner.Criteria.is_valid_criteria("power")
