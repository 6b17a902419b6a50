"""State that stays with the engine between the steps of a stream."""

import numpy as np
import pytest

import qairt
from qairt._core.errors import ArgumentError, WorkerLostError
from qairt._protocol import frames
from tests.support.graphs import parse
from tests.support.processes import is_gone, wait_until, worker_behind

WIDTH = 1024
STATE = {"after": "before"}
# The state is large beside the other tensors, and small enough to go through the pipe.
ACCUMULATOR = f"""
g (float[1,1] x, float[1,{WIDTH}] before) => (float[1,1] y, float[1,{WIDTH}] after)
{{ after = Add(x, before)  y = ReduceMax(after) }}"""
STATE_BYTES = 4 * WIDTH
LEFT_OUT = {"optional_output_tensor_names": []}


def ones(count):
    return [np.ones((1, 1), np.float32)] * count


def accumulator(**fields):
    optional = [{"name": "after", "optional": True}]
    return qairt.convert(parse(ACCUMULATOR), output_tensor_config=optional, **fields)


def sums_of(results):
    return [round(result["y"].item()) for result in results]


@pytest.fixture
def traffic(monkeypatch):
    """The bytes that go to workers and come from them."""
    counts, encode, read = {"sent": 0, "received": 0}, frames.encode, frames.FrameReader.read

    def counted_encode(*given):
        counts["sent"] += sum(map(len, pieces := encode(*given)))
        return pieces

    def counted_read(*given):
        message, blobs = read(*given)
        counts["received"] += sum(map(len, blobs))
        return message, blobs

    monkeypatch.setattr(frames, "encode", counted_encode)
    monkeypatch.setattr(frames.FrameReader, "read", counted_read)
    return counts


@pytest.mark.parametrize(
    ("fields", "comes_back"),
    [
        ({}, True),
        ({"verify": "off"}, True),
        (LEFT_OUT, True),
        (LEFT_OUT | {"verify": "off"}, False),
    ],
)
def test_state_is_never_sent_again_and_comes_back_only_if_used(traffic, fields, comes_back):
    with accumulator() as model:
        results = model.map(ones(4), state=STATE, backend="HTP", **fields)
        assert sums_of([next(results), next(results)]) == [1, 2]
        traffic.update(sent=0, received=0)
        third = next(results)
        assert 0 < traffic["sent"] < STATE_BYTES / 4
        assert (traffic["received"] > STATE_BYTES) == comes_back
        assert ("after" in third) == ("optional_output_tensor_names" not in fields)
        assert sums_of([third, *results]) == [3, 4]


@pytest.mark.parametrize("fields", [{}, LEFT_OUT | {"verify": "off"}])
def test_an_item_sets_the_state_and_two_streams_keep_their_own(fields):
    reset = {"x": ones(1)[0], "before": np.full((1, WIDTH), 10, np.float32)}
    with accumulator() as model:
        first = model.map([*ones(2), reset, *ones(1)], state=STATE, backend="HTP", **fields)
        second = model.map(ones(4), state=STATE, backend="HTP", **fields)
        pairs = [sums_of(pair) for pair in zip(first, second, strict=True)]
    assert pairs == [[1, 1], [2, 2], [11, 3], [12, 4]]


def test_a_stream_goes_on_from_the_hosts_copy_after_its_model_was_unloaded():
    model = accumulator()
    results = model.map(ones(4), state=STATE, backend="HTP")
    assert sums_of([next(results), next(results)]) == [1, 2]
    model.destroy()
    assert sums_of(results) == [3, 4]


@pytest.mark.parametrize("has_copy", [True, False])
def test_a_stream_never_goes_on_from_other_state_in_a_new_worker(has_copy):
    fields = {"backend": "HTP", "verify": "off", **({} if has_copy else LEFT_OUT)}
    with accumulator() as model:
        results = model.map(ones(4), state=STATE, **fields)
        assert sums_of([next(results), next(results)]) == [1, 2]
        (worker := worker_behind(model)).kill()
        wait_until(lambda: is_gone(worker))
        # Another call meets the loss first, and a third starts a new worker.
        inputs = {"x": ones(1)[0], "before": np.zeros((1, WIDTH), np.float32)}
        with pytest.raises(WorkerLostError):
            model(inputs, **fields)
        assert sums_of([model(inputs, **fields)]) == [1]
        if has_copy:
            assert sums_of(results) == [3, 4]
        else:
            with pytest.raises(WorkerLostError, match="state"):
                next(results)


@pytest.mark.parametrize(("native", "method"), [(False, "min-max"), (True, "percentile")])
def test_quantized_state_stays_in_its_integers(traffic, native, method):
    config = qairt.CalibrationConfig(
        dataset=ones(8), state=STATE, act_precision=16, act_calibration_method=method
    )
    with accumulator(calibration_config=config) as model:
        (before,) = (tensor for tensor in model.input_tensors if tensor.name == "before")
        results = model.map(ones(5), state=STATE, backend="HTP", use_native_output_data=native)
        next(results), next(results)
        traffic.update(sent=0)
        after = next(results)["after"]
        assert 0 < traffic["sent"] < WIDTH
    encoding = before.quantization
    assert after.dtype == (np.uint16 if native else np.float32)
    real = (after.astype(np.float64) + encoding.offset) * encoding.scale if native else after
    np.testing.assert_allclose(real, 3, atol=0.01)


@pytest.mark.parametrize("backend", ["CPU", "HTP"])
def test_native_state_on_two_scales_is_converted_on_the_host(backend):
    samples = [{"x": ones(1)[0], "before": np.full((1, WIDTH), v, np.float32)} for v in (0, 7)]
    config = qairt.CalibrationConfig(dataset=samples, act_precision=16)
    with accumulator(calibration_config=config) as model:
        results = model.map(
            ones(4), state=STATE, backend=backend, native_input_tensor_names=["before"]
        )
        assert sums_of(results) == [1, 2, 3, 4]


# `a` and `b` can stay in buffers. The host checks the int64 `n` against its limits.
THREE_STATES = """
g (float[1,4] x, float[1,4] a, float[1,4] b, int64[1] n)
  => (float[1,4] y, float[1,4] a2, float[1,4] b2, int64[1] n2) <int64[1] one = {1}>
{ a2 = Add(x, b)  b2 = Sub(a, x)  n2 = Add(n, one)  c = Cast<to=1>(n2)  y = Mul(a2, c) }"""
DELAY_LINE = """
g (float[1,4] x, float[1,4] a, float[1,4] b) => (float[1,4] y, float[1,4] x, float[1,4] a)
{ y = Add(x, b) }"""


@pytest.mark.parametrize("saving", [{}, LEFT_OUT | {"verify": "off"}], ids=["returned", "left out"])
@pytest.mark.parametrize(
    ("graph", "state", "fields"),
    [
        (THREE_STATES, {"a2": "a", "b2": "b", "n2": "n"}, {}),
        (THREE_STATES, {"a2": "b", "b2": "a", "n2": "n"}, {"num_inferences": 7}),
        (THREE_STATES, {"a2": "a", "b2": "b", "n2": "n"}, {"profiling_level": "basic"}),
        (DELAY_LINE, {"x": "a", "a": "b"}, {"keep_num_outputs": 4}),
        (DELAY_LINE, {"x": "a", "a": "b"}, {"batch_multiplier": 2}),
    ],
    ids=["partly held", "repeated", "profiled", "inputs as outputs", "multiplied"],
)
def test_several_states_give_what_the_cpu_gives(graph, state, fields, saving):
    shape = (fields.get("batch_multiplier", 1), 4)
    items = [{"x": np.full(shape, step, np.float32)} for step in range(1, 6)]
    items[2]["b"] = np.full(shape, 10, np.float32)
    optional = [{"name": name, "optional": True} for name in state]
    with qairt.convert(parse(graph), output_tensor_config=optional) as model:
        expected = [result["y"] for result in model.map(items, state=state, **fields)]
        results = model.map(items, state=state, backend="HTP", **fields, **saving)
        np.testing.assert_allclose([result["y"] for result in results], expected, atol=0.05)


@pytest.mark.parametrize("fields", [{}, LEFT_OUT | {"verify": "off"}])
def test_state_of_another_shape_is_refused_though_the_npu_holds_both_alike(fields):
    graph = """g (float[1,1] x, float[1] before) => (float[1,1] y, float after)
    { y = Add(x, before)  after = ReduceSum<keepdims=0>(y) }"""
    optional = [{"name": "after", "optional": True}]
    with qairt.convert(parse(graph), output_tensor_config=optional) as model:
        results = model.map(ones(2), state=STATE, backend="HTP", **fields)
        with pytest.raises(ArgumentError, match=r"'before' of 'g' has the shape \[\]"):
            list(results)
