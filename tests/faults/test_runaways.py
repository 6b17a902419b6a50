"""A compilation past its limit of time or memory is stopped, and an honest one is not."""

import subprocess
import sys

import pytest

import qairt
from qairt._compiler.lower.budget import Budget, ModelSize
from qairt._core.errors import CompileError
from qairt._targets.watchdog import watch
from tests.support.graphs import conv, normal, on_cpu, parse, sqnr_db


def slow_to_compile():
    layers = " ".join(f"t{i + 1} = Conv<pads=[1,1,1,1]>(t{i}, w)" for i in range(40))
    return parse(
        f"slow (float[1,32,720,1280] t0) => (float[1,32,720,1280] t40) {{ {layers} }}",
        w=normal(32, 32, 3, 3) / 17,
    )


@pytest.mark.parametrize(
    ("variable", "limit", "unit"),
    [("QAIRT_COMPILE_TIMEOUT", "0.5", "s"), ("QAIRT_COMPILE_MAX_GB", "0.02", "GB of memory")],
)
def test_a_compilation_is_stopped_at_its_limit_and_the_next_one_works(
    cache_dir, monkeypatch, variable, limit, unit
):
    with monkeypatch.context() as patch:
        patch.setenv(variable, limit)
        with pytest.raises(CompileError, match=f"'slow'.*limit of {limit} {unit}.*{variable}"):
            qairt.compile(qairt.convert(slow_to_compile()), backend="HTP")
    inputs = {"x": normal(1, 3, 8, 8)}
    result = qairt.convert(conv())(inputs, backend="HTP")
    assert sqnr_db(on_cpu(conv(), inputs)["y"], result["y"]) > 50


@pytest.mark.parametrize("text", ["soon", "0", "-1", "nan"])
def test_a_limit_must_be_a_positive_number(cache_dir, monkeypatch, text):
    monkeypatch.setenv("QAIRT_COMPILE_TIMEOUT", text)
    with pytest.raises(ValueError, match=f"QAIRT_COMPILE_TIMEOUT is '{text}'.*seconds"):
        qairt.compile(qairt.convert(conv()), backend="HTP")


def test_the_limits_grow_with_the_model():
    small = Budget("compile", lambda: ModelSize(1000, 2, 1000))
    with pytest.raises(CompileError, match="QAIRT_COMPILE_TIMEOUT"):
        small.check(600, 0)
    with pytest.raises(CompileError, match="QAIRT_COMPILE_MAX_GB"):
        small.check(0, 10**10)
    for size in (ModelSize(2 * 10**9), ModelSize(nodes=10**4), ModelSize(elements=10**9)):
        Budget("compile", lambda size=size: size).check(600, 10**10)


def test_both_steps_measure_the_model_that_they_compile(cache_dir, monkeypatch):
    sizes = []

    def measure_at_once(action, measure):
        sizes.append(measure())
        return Budget(action, measure)

    monkeypatch.setattr("qairt._compiler.lower.toolchain.Budget", measure_at_once)
    qairt.compile(qairt.convert(conv()), backend="HTP")
    assert len(sizes) == 2
    for size in sizes:
        assert size.stored_bytes >= 4 * 3 * 3 * 3 * 2
        assert size.nodes >= 2
        assert size.elements >= 2 * 4 * 6 * 6


def test_a_process_that_does_nothing_runs_out_of_time_too(monkeypatch):
    monkeypatch.setenv("QAIRT_COMPILE_TIMEOUT", "0.5")
    with subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]) as process:
        limits = Budget("compile", ModelSize)
        with pytest.raises(CompileError, match=r"limit of 0.5 s"), watch(process, limits.check):
            process.wait()
        assert process.returncode != 0
