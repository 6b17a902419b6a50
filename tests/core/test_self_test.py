"""`qairt doctor --self-test`: its cases, its verdicts and its report."""

import json

import pytest

import qairt
from qairt._compiler.legalize.registry import list_repair_names
from qairt._compiler.lower.lowering import assess
from qairt._compiler.request import CompileOptions
from qairt._core.chips import require_chip
from qairt._targets.worker_session import WorkerSession
from qairt.api import tools
from qairt.api._self_test.cases import CASES, REPAIRS
from qairt.api._self_test.privacy import scrub
from qairt.api._self_test.runner import Bench

BY_NAME = {case.name: case for case in CASES}
# The others only repeat a larger model.
QUICK = [
    name for name, case in BY_NAME.items() if "56,56" not in case.text and "512" not in case.text
]


def test_each_repair_has_a_case_that_needs_it():
    assert sorted(case.name for case in REPAIRS) == sorted(list_repair_names())
    bench = Bench(None, require_chip("SM8650"), emulated=True)
    for case in REPAIRS:
        source = bench._convert(case)[0]._model
        applied = assess(source, CompileOptions(bench.chip, **case.compile))[0]
        assert case.name in {each.repair for each in applied}


def test_the_emulator_passes_and_is_not_taken_for_a_device(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chosen = [f"--only={name}" for name in (*QUICK[len(REPAIRS) :], "fuse-norms", "burst")]
    printed = run("doctor", "--self-test", *chosen)
    assert "Emulated" in printed and "Measured" not in printed  # noqa: PT018
    text = (tmp_path / "qairt-self-test.json").read_text()
    report = json.loads(text)
    cases = {case["name"]: case for case in report["cases"]}
    assert (report["passed"], report["emulated"], len(cases)) == (True, True, len(chosen))
    assert [name for name, case in cases.items() if case["status"] != "passed"] == [
        "shared-buffers",
        "shared-spill-fill",
    ]
    assert all(case["cpu_db"] > 30 and case["estimated_seconds"] > 0 for case in cases.values())
    assert str(tmp_path.parent) not in text


def test_a_chip_without_floats_gets_the_cases_quantized():
    bench = Bench(None, require_chip("QCS6490"), emulated=True)
    state, wide = bench.run(BY_NAME["state"]), bench.run(BY_NAME["w16a16"])
    assert (state.status, state.quantized, wide.status) == ("passed", True, "skipped")


def test_a_wrong_npu_is_found_out(monkeypatch):
    run = WorkerSession.run

    def negate(*arguments):
        inference = run(*arguments)
        inference.outputs = [-output for output in inference.outputs]
        return inference

    monkeypatch.setattr(WorkerSession, "run", negate)
    outcome = Bench(None, require_chip("SM8650"), emulated=False).run(BY_NAME["fp16"])
    assert (outcome.status, outcome.reason[:12]) == ("differs", "From the CPU")
    assert outcome.cpu_db < 0


def test_on_hardware_an_option_without_effect_fails():
    outcome = Bench(None, require_chip("SM8650"), emulated=False).run(BY_NAME["shared-buffers"])
    assert (outcome.status, outcome.reason[:36]) == (
        "failed",
        "memory_custom_config was not applied",
    )


def test_where_nothing_runs_the_report_says_why_once(monkeypatch, tmp_path):
    monkeypatch.setenv("QAIRT_HTP_LIBRARY", str(tmp_path / "private" / "libQnnHtp.so"))
    report = tools.self_test()
    assert (report["passed"], report["cases"]) == (False, [])
    assert "'.../libQnnHtp.so', which is not a file" in report["first_run"]["HTP"]


def test_mistakes_on_the_command_line(run):
    with pytest.raises(qairt.QairtError, match="Did you mean 'state'"):
        tools.self_test(only=["stat"])
    assert "Add --self-test" in run("doctor", "--only", "state", status=1)


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("the worker on ada@lab-7:22 was killed", "the worker on <hidden>:22 was killed"),
        ("bob@example.org and Ada's pass.word!", "<hidden> and <hidden>'s <hidden>!"),
        ("10.1.2.3, [fe80::1] and 00:1a:2b:3c:4d:5e", "<hidden>, [<hidden>] and <hidden>"),
        (r"in C:\Users\Jo Doe\Secret\QnnHtp.dll.", "in .../QnnHtp.dll."),
        ("'/srv/acme/models/a.bin' or ~/work/b", "'.../a.bin' or .../b"),
        ("failed.\nThe log of x ends with:\n  kitchen-pi kernel: hello", "failed."),
        (
            "SDK 2.51.0 at 12:30:45, /dev/fastrpc-cdsp, lib/lpai-v*/signed, qnn::Graph, adapter",
            None,
        ),
    ],
)
def test_a_report_tells_nothing_of_who_or_where(text, left):
    assert scrub(text, ["ada", "lab-7", "pass.word", "ada@lab-7"]) == (left or text)
