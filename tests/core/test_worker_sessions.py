"""Sessions in a worker: their buffers, their warm path, and replies that cannot be trusted."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import qairt
from qairt._core.errors import ExecutionError, WorkerLostError
from qairt._core.tensors import TensorSpec
from qairt._protocol import frames
from qairt._protocol.messages import LoadResult, RunResult, Tensor
from qairt._targets.interface import Chain
from qairt._targets.local import LocalTarget
from qairt._targets.worker import Worker
from tests.support.channels import ScriptedChannel
from tests.support.graphs import parse
from tests.support.sessions import accumulator_program, open_session, program_of, step

SMALL, LARGE = 2, 8192


@pytest.fixture(scope="module", params=["QNN", "ORT"])
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def programs(engine, tmp_path_factory):
    sizes = (SMALL, LARGE)
    return {n: accumulator_program(engine, tmp_path_factory.mktemp("sum"), n) for n in sizes}


def start(program, **options):
    """A session, an input of ones, and two buffers."""
    session, tensor = open_session(program, **options), program.graphs[0].inputs[0]
    ones = np.ones(tensor.shape, np.float32)
    return session, ones, session.allocate(tensor), session.allocate(tensor)


def process_of(session):
    return psutil.Process(session._worker._channel._process.pid)


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("fetch", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_state_stays_in_buffers(programs, size, fetch, in_place):
    session, ones, before, after = start(programs[size])
    assert session.has_buffers
    assert_array_equal(before.read(), 0 * ones)
    before.write(10 * ones)
    after = before if in_place else after
    for total in (11, 12, 13):
        outputs = step(session, programs[size], ones, before, after, fetch)
        assert_allclose(outputs["y"], -total * ones, 2e-3)
        assert_allclose(outputs["after"], total * ones if fetch else [], 2e-3)
        before, after = after, before
    assert_allclose(before.read(), 13 * ones, 2e-3)


def test_neither_a_bound_input_nor_an_unfetched_output_travels(programs, monkeypatch):
    session, ones, before, after = start(programs[SMALL])
    sizes, request = [], Worker.request

    def counting(self, message, expected, action, blobs=(), *arguments, **keywords):
        reply, data = request(self, message, expected, action, blobs, *arguments, **keywords)
        sizes.append((sum(map(len, blobs)), sum(map(len, data[1:]))))
        return reply, data

    monkeypatch.setattr(Worker, "request", counting)
    step(session, programs[SMALL], ones, before, after)
    assert sizes[-1] == (ones.nbytes, ones.nbytes)


@pytest.mark.parametrize("change", [{"shape": (1, 3)}, {"dtype": np.dtype(np.int32)}])
def test_a_buffer_must_fit_its_tensor(programs, change):
    session, ones, good, _ = start(program := programs[SMALL])
    bad = session.allocate(replace(program.graphs[0].inputs[0], **change))
    for use in (
        lambda: step(session, program, ones, bad, good),
        lambda: step(session, program, ones, good, bad),
        lambda: bad.write(ones),
    ):
        with pytest.raises(ExecutionError, match="of its own size and dtype"):
            use()


def test_the_worker_checks_an_output_of_open_shape(tmp_path):
    proto = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
    session = open_session(program := program_of(proto, "ORT", tmp_path))
    buffer = session.allocate(replace(program.graphs[0].outputs[0], shape=(2,)))
    with pytest.raises(ExecutionError, match="buffer of 8 bytes was given for a tensor of 12"):
        session.run_with_buffers("g", [np.ones(3, np.float32)], {0: buffer}, False)
    buffer.write(np.float32([1, 2]))
    session.run_with_buffers("g", [buffer], {0: buffer}, False)
    assert_array_equal(buffer.read(), [-1, -2])


def test_a_buffer_of_another_worker_is_refused(programs):
    session, ones, own, _ = start(programs[SMALL])
    _, _, foreign, _ = start(programs[SMALL], stream=1)
    with pytest.raises(ExecutionError, match="buffer of another worker"):
        step(session, programs[SMALL], ones, foreign, own)


@pytest.mark.parametrize("ending", ["killed", "closed"])
def test_lost_state_is_never_replaced(programs, ending):
    session, ones, before, after = start(program := programs[SMALL])
    step(session, program, ones, before, after)
    if ending == "killed":
        process_of(session).kill()
    else:
        session.close()
    uses = [
        lambda: step(session, program, ones, after, before),
        after.read,
        lambda: after.write(ones),
    ]
    for use in uses:
        with pytest.raises(WorkerLostError, match="state in its buffers is gone. Start again"):
            use()
    # The session itself goes on, in a worker that has other buffers.
    new = [session.allocate(program.graphs[0].inputs[0]) for _ in range(2)]
    assert_allclose(step(session, program, ones, *new)["y"], -ones, 2e-3)
    assert [buffer.is_lost for buffer in (before, after, *new)] == [True, True, False, False]
    with pytest.raises(WorkerLostError, match="is gone"):
        step(session, program, ones, after, new[0])


def test_a_buffer_is_freed_with_its_last_reference(programs):
    session, _, kept, _ = start(programs[SMALL])
    large = session.allocate(replace(kept.tensor, shape=(25 << 20,)))
    held = process_of(session).memory_info().vms
    del large
    kept.read()
    assert held - process_of(session).memory_info().vms > 90 << 20


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_warm_run_crosses_three_files(tmp_path, size):
    session, ones, _, _ = start(program := accumulator_program("QNN", tmp_path, size))
    name, files = program.graphs[0].name, set()
    session.run(name, [ones, ones])
    sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
    try:
        session.run(name, [ones, ones])
    finally:
        sys.setprofile(None)
    ours = {file.name for file in files if Path(qairt.__file__).parent in file.parents}
    for_ctrl_c = {"process.py"} if sys.platform == "win32" else set()
    assert ours == {"worker_session.py", "worker.py", "frames.py"} | for_ctrl_c


GOOD = Tensor("y", "float32", (1, SMALL), 8)


@pytest.mark.parametrize(
    ("outputs", "blobs"),
    [
        ((GOOD,), [bytes(8)]),
        ((GOOD, None), [bytes(8)]),
        ((GOOD, GOOD), [bytes(8), bytes(4)]),
        ((GOOD, GOOD._replace(offset=0)), [bytes(8)]),
        ((GOOD, GOOD._replace(dtype="object", shape=(1,))), [bytes(8)] * 2),
        ((GOOD, GOOD._replace(shape=(1 << 40,))), [bytes(8)] * 2),
    ],
)
def test_outputs_that_do_not_fit_are_refused(programs, outputs, blobs):
    replies = [
        *frames.encode(LoadResult(0.0, {})),
        *frames.encode(RunResult(outputs), [bytes(8), *blobs]),
    ]
    target = LocalTarget()
    target.start_worker = lambda _: ScriptedChannel(b"".join(replies))
    session, ones = open_session(programs[SMALL], target), np.ones((1, SMALL), np.float32)
    with pytest.raises(WorkerLostError, match="outputs that do not fit"):
        session.run(programs[SMALL].graphs[0].name, [ones, ones])


@pytest.mark.parametrize(
    ("axis", "count", "width"), [(0, 2, 6), (1, 1, 6), (2, 1, 6), (2, 3, 6), (1, 2, 501)]
)
def test_positions_are_copied_between_buffers_along_any_axis(programs, axis, count, width):
    session, shape = open_session(programs[SMALL]), [4, 5, width]
    source = np.arange(20 * width, dtype=np.uint16).reshape(shape) * 501
    shape[axis] += 3
    expected = np.zeros(shape, np.uint16)
    buffers = [session.allocate(TensorSpec("x", a.shape, a.dtype)) for a in (source, expected)]
    run = session.plan_chain(Chain(buffers[:1], (), buffers, [(*buffers, axis)]))
    read, before = run([source], (1, 4, count)).outputs
    expected.swapaxes(0, axis)[4 : 4 + count] = source.swapaxes(0, axis)[1 : 1 + count]
    with pytest.raises(ExecutionError, match="outside a buffer"):
        run([source], (0, shape[axis], 1))
    assert_array_equal(run([source * 0], (0, 0, 0)).outputs[1], expected)
    assert_array_equal(read, source)
    assert not before.any()
