import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import qairt
from tests.quantization.helpers import accuracy, quantize
from tests.support.graphs import normal, parse

DATA = [{"x": normal(16, 48, seed=seed)} for seed in range(4)]


def chain():
    """Eight layers, of which the middle two pass a small signal on a large offset."""
    steps = ["x", "a", "b", "c", "raised", "lowered", "d", "e", "y"]
    operations = {"raised": "Add({}, offset)", "lowered": "Sub({}, offset)"}
    body = " ".join(
        f"{name} = {operations.get(name, 'MatMul({}, w_' + name + ')').format(before)}"
        for before, name in itertools.pairwise(steps)
    )
    weights = {f"w_{name}": np.linalg.qr(normal(48, 48, seed=ord(name)))[0] for name in "abcdey"}
    return parse(
        f"chain (float[16,48] x) => (float[16,48] y) {{ {body} }}",
        offset=np.float32(300),
        **weights,
    )


def test_only_the_layers_that_need_it_are_widened():
    model = quantize(chain(), DATA, target_sqnr_db=28)
    report = model.quantization_report
    assert {name: entry["precision"] for name, entry in report["widened"].items()} == {
        "Add_raised": "a16",
        "Sub_lowered": "a16",
    }
    assert report["target"]["before_db"] < 15
    assert report["target"]["reached_db"] == pytest.approx(accuracy(chain(), model, DATA), abs=0.5)
    assert accuracy(chain(), model, DATA, backend="HTP", soc_details="chipset:QCS6490") > 28


def test_a_target_that_is_already_met_widens_nothing():
    report = quantize(chain(), DATA, target_sqnr_db=3).quantization_report
    assert report["target"]["met"]
    assert report["widened"] == {}


@pytest.mark.parametrize(("weights", "target", "widest"), [(4, 24, "w8"), (8, 42, "w16")])
def test_weights_are_widened_when_activations_are_not_enough(weights, target, widest):
    model = quantize(chain(), DATA, weights_precision=weights, target_sqnr_db=target)
    widened = model.quantization_report["widened"].values()
    assert {e["precision"].split("a")[0] for e in widened if e["op_type"] == "MatMul"} >= {widest}
    assert accuracy(chain(), model, DATA) > target - 0.5


def test_a_target_out_of_reach_gives_the_best_model_and_a_warning():
    with pytest.warns(qairt.AccuracyWarning, match=r"120 dB is out of reach: the best is \d+"):
        model = quantize(chain(), DATA, target_sqnr_db=120)
    target = model.quantization_report["target"]
    assert not target["met"]
    on_npu = accuracy(chain(), model, DATA, backend="HTP", verify="off")
    assert (target["measured_on"], target["reached_db"]) == ("HTP", pytest.approx(on_npu, abs=0.1))
    assert on_npu > 40


def test_a_target_that_only_the_cpu_would_reach_is_not_called_met():
    with pytest.warns(qairt.AccuracyWarning, match="out of reach"):
        model = quantize(chain(), DATA, target_sqnr_db=50)
    assert accuracy(chain(), model, DATA) > 50
    assert not model.quantization_report["target"]["met"]


def test_the_target_holds_on_the_npu_for_other_data():
    def draw(seeds):
        return [{"x": normal(16, 48, seed=seed) * (1 + seed % 3)} for seed in seeds]

    model = quantize(chain(), draw(range(16)), target_sqnr_db=30)
    assert accuracy(chain(), model, draw(range(50, 80)), backend="HTP", verify="off") > 30
    assert len(model.quantization_report["widened"]) < model.quantization_report["layers"]


def test_of_two_layers_that_add_as_much_noise_the_quicker_is_widened():
    rotations = {f"w{n}": np.linalg.qr(normal(n, n))[0] for n in (16, 256)}
    branches = parse(
        "two (float[256,256] a, float[16,16] b) => (float[16,16] y) <int64[2] s = {0, 0}, "
        "int64[2] e = {16, 16}> { large = MatMul(a, w256)  part = Slice(large, s, e) "
        "small = MatMul(b, w16)  y = Add(part, small) }",
        **rotations,
    )
    data = [{"a": normal(256, 256, seed=n), "b": normal(16, 16, seed=n + 9)} for n in range(32)]
    base = accuracy(branches, quantize(branches, data), data)
    report = quantize(branches, data, target_sqnr_db=base + 0.5).quantization_report
    assert "MatMul_small" in report["widened"]
    assert "MatMul_large" not in report["widened"]


def test_without_an_npu_the_target_is_measured_on_the_cpu_and_says_so(monkeypatch):
    def refuse(*_):
        raise qairt.QairtError("HTP is not installed.")

    monkeypatch.setattr("qairt._quantization.npu.run_on_npu", refuse)
    with pytest.warns(qairt.AccuracyWarning, match="measured on the CPU.*not installed"):
        target = quantize(chain(), DATA, target_sqnr_db=27).quantization_report["target"]
    assert (target["met"], target["measured_on"]) == (True, "CPU")


def test_a_process_pool_finds_the_same_layers(cache_dir):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        model = quantize(chain(), DATA, target_sqnr_db=28, executor=pool)
    assert list(model.quantization_report["widened"]) == ["Add_raised", "Sub_lowered"]


def test_a_dask_cluster_shares_the_search(cache_dir):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.Client(n_workers=2, threads_per_worker=1, **local) as client,
        distributed.get_task_stream(client) as tasks,
    ):
        model = quantize(chain(), DATA, target_sqnr_db=28, executor=client)
    assert list(model.quantization_report["widened"]) == ["Add_raised", "Sub_lowered"]
    assert len(tasks.data) == 2
