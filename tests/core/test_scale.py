"""`map` across streams, executors and a Dask cluster."""

import io
import itertools
import multiprocessing
import os
import pickle
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import PurePath

import numpy as np
import pytest
from distributed import Client, LocalCluster

import qairt
from qairt._cli.main import main
from qairt._runtime import tuning
from qairt._targets import executor as executor_target
from tests.support.graphs import parse
from tests.support.processes import ROOT


@pytest.fixture
def negate():
    with qairt.convert(parse("negate (float[1,4] x) => (float[1,4] y) { y = Neg(x) }")) as model:
        yield model


def numbered(count=None):
    return (np.full((1, 4), n, np.float32) for n in itertools.islice(itertools.count(), count))


def numbers_in(results):
    return [round(-result["y"][0, 0]) for result in results]


def test_streams_keep_the_order(negate, backend):
    assert numbers_in(negate.map(numbered(200), backend=backend, streams=3)) == list(range(200))
    listed = negate(list(numbered(20)), backend=backend, streams=3)
    assert [round(-y[0, 0]) for y in listed["y"]] == list(range(20))
    workers = {
        s._worker for s in negate._judged.executor.loader.pool.sessions.values() if s.isolated
    }
    assert len(workers) >= 3 if backend == "HTP" else not workers


def test_each_emulator_gets_cores_of_its_own(negate):
    cores = sorted(os.sched_getaffinity(0))
    list(negate.map(numbered(4), backend="HTP", streams=2))
    sessions = negate._judged.executor.loader.pool.sessions.values()
    given = [sorted(os.sched_getaffinity(s._worker._channel._process.pid)) for s in sessions]
    assert given == ([cores, cores[::2], cores[1::2]] if len(cores) > 1 else [cores] * 2)


def test_an_endless_input_is_read_only_a_little_ahead(negate):
    source = numbered()
    assert numbers_in(itertools.islice(negate.map(source, streams=2), 1000)) == list(range(1000))
    assert next(source)[0, 0] < 1000 + 5 * 64


@pytest.mark.parametrize("streams", [1, 2])
def test_the_results_before_a_bad_item_all_arrive(negate, streams):
    seen = []
    with pytest.raises(ValueError, match="Item 50 of the inputs"):
        seen.extend(negate.map(itertools.chain(numbered(50), [np.zeros(3)]), streams=streams))
    assert numbers_in(seen) == list(range(50))


@pytest.mark.parametrize(("seconds_each", "best"), [({1: 4, 2: 2, 4: 3}, 2), ({1: 1, 2: 2}, 1)])
def test_the_number_of_streams_is_measured_and_remembered(
    cache_dir, monkeypatch, seconds_each, best
):
    clock, tried, run_tuned = [0.0], [], tuning.run_tuned

    def on_a_made_up_clock(plan, inputs, run_with):
        def ticking(streams, items):
            tried.append(streams)
            for step in run_with(streams, items):
                clock[0] += seconds_each[streams]
                yield step

        return run_tuned(plan, inputs, ticking)

    monkeypatch.setattr(tuning, "count_usable_cores", lambda: 4)
    monkeypatch.setattr(tuning, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(tuning, "run_tuned", on_a_made_up_clock)
    for expected in (set(seconds_each), {best}):
        tried.clear()
        model = qairt.convert(parse("negate (float[1,4] x) => (float[1,4] y) { y = Neg(x) }"))
        assert numbers_in(model.map(list(numbered(2000)))) == list(range(2000))
        assert (set(tried), tried[-1]) == (expected, best)


def test_any_executor_works(negate, backend):
    spawning = multiprocessing.get_context("spawn")
    for executor in (ThreadPoolExecutor(2), ProcessPoolExecutor(1, spawning)):
        with executor:
            results = list(negate.map(numbered(30), backend=backend, executor=executor))
        assert numbers_in(results) == list(range(30))
        assert results[0].run.device == f"a {type(executor).__name__}"


def test_wrong_ways_to_spread_are_explained(negate):
    with pytest.raises(ValueError, match="executor is a str"):
        negate.map([], executor="tcp://scheduler")
    with pytest.raises(ValueError, match="devices is empty"):
        negate.map([], devices=[])
    with pytest.raises(ValueError, match="each say where to run"):
        negate.map([], devices=[], executor=object())


def use_a_cache_of_its_own(folder):
    os.environ["QAIRT_CACHE_DIR"] = f"{folder}/{os.getpid()}"


def test_a_dask_cluster_loses_nothing_with_a_worker(negate, tmp_path, monkeypatch, capsys):
    sent, files = [], executor_target._ExecutorSession._gather_files
    monkeypatch.setattr(
        executor_target._ExecutorSession,
        "_gather_files",
        lambda s: sent.append(files(s)) or sent[-1],
    )
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        local_directory=tmp_path,
    )
    with cluster, Client(cluster, set_as_default=False) as client:
        client.run(use_a_cache_of_its_own, tmp_path)
        pids, compiled = list(client.run(os.getpid).values()), qairt.compile(negate)
        results = compiled.map(numbered(120), executor=client)
        seen = list(itertools.islice(results, 60))
        assert len({future.key for future in sent}) == 1
        assert 1 <= len(list(tmp_path.glob("*/entries/sent-*"))) <= 2
        os.kill(pids[0], signal.SIGKILL)
        seen += results
        assert numbers_in(seen) == list(range(120))
        assert (seen[-1].run.device, seen[-1].run.verified.status) == ("a Dask cluster", "passed")

        with pytest.raises(SystemExit, match="0"):
            main(["run", str(compiled.save(tmp_path)), "--cluster", cluster.scheduler_address])
        assert "on a Dask cluster" in capsys.readouterr().out


def counting(count):
    buffer = np.zeros((1, 4), np.float32)
    for number in range(count):
        buffer[:] = number
        yield buffer


ACCUMULATOR = (
    "g (float[1,4] x, float[1,4] s) => (float[1,4] y, float[1,4] n) { n = Add(x, s)  y = Relu(n) }"
)


@pytest.mark.parametrize("fields", [{}, {"streams": 2}])
def test_an_iterator_repeats_from_its_first_item(backend, fields):
    model = qairt.convert(parse("g (float[N,4] x) => (float[N,4] y) { y = Relu(x) }"))
    results = model.map(counting(3), backend=backend, duration=60, num_inferences=5, **fields)
    assert [round(result["y"].max()) for result in results] == [0, 1, 2, 0, 1]


def test_a_long_iterator_is_not_kept_for_repeating():
    model = qairt.convert(parse("g (float[1,4] x) => (float[1,4] y) { y = Relu(x) }"))
    assert model(counting(5000), num_inferences=5000, keep_num_outputs=0).run.inferences == 5000
    with pytest.raises(ValueError, match="too long to repeat"):
        model(counting(5000), num_inferences=5001, keep_num_outputs=0)


def test_state_goes_on_through_a_repeated_iterator_and_can_be_given_in_a_list():
    model, ones = qairt.convert(parse(ACCUMULATOR)), np.ones((1, 4), np.float32)
    results = model.map(counting(3), state={"n": "s"}, num_inferences=5)
    assert [result["y"].max() for result in results] == [0, 1, 3, 3, 4]
    results = model.map([[ones, 10 * ones], [ones]], state={"n": "s"})
    assert [result["y"].max() for result in results] == [11, 12]


def test_state_that_cannot_be_fed_back_is_explained():
    model = qairt.convert(parse(ACCUMULATOR))
    with pytest.raises(ValueError, match="two outputs into one input"):
        model.map(counting(1), state={"n": "s", "y": "s"})
    with ThreadPoolExecutor(1) as threads, pytest.raises(ValueError, match="no executor"):
        model.map(counting(1), state={"n": "s"}, executor=threads)


def test_a_closed_executor_and_a_lone_device_are_explained(model, x):
    with ThreadPoolExecutor(1) as threads:
        results = model.map([x], executor=threads)
    with pytest.raises(qairt.QairtError, match="Keep it open until the last result"):
        list(results)
    with pytest.raises(ValueError, match="devices is a Device"):
        model.map([x], devices=qairt.Device(type="x86_64_linux"))


def test_no_path_travels_to_an_executor(model, x):
    """Windows cannot unpickle a path of Linux, nor Linux one of Windows."""

    class Watchful(pickle.Pickler):
        def reducer_override(self, value):
            assert not isinstance(value, PurePath)
            return NotImplemented

    class Elsewhere(ThreadPoolExecutor):
        def submit(self, *task):
            Watchful(io.BytesIO()).dump(task)
            return super().submit(*task)

    with Elsewhere(1) as executor:
        [result] = model.map([x], executor=executor)
    assert np.array_equal(result["y"], model(x)["y"])
