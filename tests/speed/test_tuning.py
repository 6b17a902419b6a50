import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import onnx
import pytest

import qairt
from qairt._targets.local import LocalTarget
from qairt._tuning import accuracy, search, timing
from qairt.api.common.backends.htp.config import HtpGraphConfig
from tests.speed import graphs

GRAPH = graphs.stem(64, kernel=3)
HERE = qairt.Device(type=qairt.DevicePlatformType.X86_64_LINUX)


def tune(chip="SA8775", tune=True, **fields):
    config = qairt.CompileConfig(backend="HTP", soc_details=chip, tune=tune, **fields)
    return qairt.compile(GRAPH.convert(), config=config)


def test_tuning_finds_what_the_default_leaves_and_remembers_it(monkeypatch):
    compiled, default = tune("SM8650"), tune("SM8650", tune=False)
    tuning = compiled.tuning
    assert (default.tuning, default.rewrites, compiled.rewrites) == (None, [], ["pack-pixels"])
    assert (tuning.finished, tuning.measured, [*tuning.kept.latencies]) == (
        True,
        False,
        ["SA8775", "SA8797"],
    )
    assert qairt.estimate(compiled).latency == tuning.kept.latencies["SA8775"]
    assert qairt.estimate(default).latency >= tuning.speedup * qairt.estimate(compiled).latency
    assert tuning.speedup > 1.1
    assert compiled(GRAPH.sample).run.verified.status == "passed"
    monkeypatch.setattr(search._Search, "run", None)
    assert tune("SM8650").tuning == tuning


def test_a_gain_by_one_timing_model_alone_is_not_kept(monkeypatch, cache_dir):
    def estimate(_sources, options, _chips):
        is_default = not options.engine.graphs
        return timing.Timing({"a": 1.0, "b": 1.0} if is_default else {"a": 0.1, "b": 1.01})

    monkeypatch.setattr(timing, "_estimate", estimate)
    tuning = tune("SM8650").tuning
    assert (len(tuning.trials), tuning.kept.describe(), tuning.speedup) == (2, "the default", 1)


def test_a_less_accurate_binary_is_not_kept(monkeypatch, cache_dir):
    run = accuracy._run

    def spoil_rewritten(model, graph, source, target):
        is_rewritten = graph and model.get_graph(graph).rewrites
        return {
            n: y * (1.01 if is_rewritten else 1)
            for n, y in run(model, graph, source, target).items()
        }

    monkeypatch.setattr(accuracy, "_run", spoil_rewritten)
    compiled = tune()
    assert compiled.rewrites == []
    assert " dB, for " in str(compiled.tuning)


def test_what_the_user_set_is_kept_and_the_time_is_too():
    level = [HtpGraphConfig(name="graph", optimization_type=2)]
    compiled = tune(graph_custom_configs=level, rewrites={"pack-pixels": False})
    assert [trial.describe() for trial in compiled.tuning.trials] == ["the default"]
    hurried = tune(tune=qairt.TuneConfig(seconds=1e-6)).tuning
    assert (len(hurried.trials), hurried.finished) == (1, False)
    assert "when the time ran out" in str(hurried)


def use_cache(folder):
    os.environ["QAIRT_CACHE_DIR"] = folder


def test_workers_with_another_cache_share_the_trials(cache_dir, tmp_path):
    spawn, far = multiprocessing.get_context("spawn"), tmp_path / "far"
    with ProcessPoolExecutor(1, spawn, use_cache, [str(far)]) as pool:
        tuning = tune(tune=qairt.TuneConfig(executor=pool)).tuning
    assert tuning.kept.rewrites == {"pack-pixels": True}
    assert len(list(far.glob("entries/*"))) > len(tuning.trials)


def test_a_dask_cluster_shares_the_trials(cache_dir):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.Client(n_workers=1, threads_per_worker=1, **local) as client,
        distributed.get_task_stream(client) as tasks,
    ):
        tuning = tune(tune=qairt.TuneConfig(executor=client)).tuning
    assert (tuning.kept.rewrites, len(tasks.data)) == ({"pack-pixels": True}, len(tuning.trials))


def test_a_device_ranks_by_its_own_time_and_the_emulator_never_does(monkeypatch, cache_dir):
    with pytest.raises(ValueError, match="has no NPU, and the emulator's time is not a device's"):
        tune("SM8650", qairt.TuneConfig(device=HERE))
    facts = LocalTarget.find_facts
    monkeypatch.setattr(
        LocalTarget, "find_facts", lambda *given: facts(*given)._replace(emulated=False)
    )
    monkeypatch.setattr(timing, "_INFERENCES", 2)
    tuning = tune("SM8650", qairt.TuneConfig(device=HERE)).tuning
    assert (tuning.measured, [*tuning.kept.latencies]) == (True, ["this machine"])
    assert {"pack-pixels": True} in [trial.rewrites for trial in tuning.trials]


def test_the_command_tunes(tmp_path, run):
    onnx.save(GRAPH.make_proto(), path := tmp_path / "stem.onnx")
    command = ["compile", str(path), "-o", str(tmp_path), "--chip", "SA8775", "--json"]
    facts = json.loads(run(*command, "--tune", "--tune-seconds", "60"))
    assert facts["estimate"]["latency"] == facts["tuning"]["kept"]["latencies"]["SA8775"]
    assert facts["rewrites"] == ["pack-pixels"]
    assert "Add --tune" in run(*command, "--tune-seconds", "60", status=1)
