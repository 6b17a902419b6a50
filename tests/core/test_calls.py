import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_allclose, assert_array_equal

import qairt
from qairt._core.fixed_point import dequantize, quantize
from qairt._core.tensors import Quantization, cast_keeping_values
from qairt._protocol.messages import Run
from qairt._targets.local import LOCAL
from qairt._targets.worker import Worker
from tests.support.graphs import conv, normal, on_cpu, parse, sqnr_db, two_heads
from tests.support.processes import run_python, worker_behind
from tests.support.rigs import only_on_linux

A, B = np.ones((1, 4), np.float32), np.full((1, 4), 3, np.float32)


def accumulator():
    return parse(
        "sum (float[1,2] x, float[1,2] before) => (float[1,2] y, float[1,2] after)"
        "{ after = Add(x, before)  y = Neg(after) }"
    )


def test_every_form_for_one_input(model, backend, x):
    model.initialize(backend=backend)
    y = model(x)["y"]
    assert model(x).run.backend == backend
    for one in ({"x": x}, {"x": x.tolist()}, x.astype(np.float64), np.asfortranarray(x)):
        assert_array_equal(model(one).data["y"], y)
    for several in ([x], (x, x), [{"x": x}], iter([x, x, x])):
        result = model(several)
        assert len(result.data) == len(result["y"]) == result.run.inferences
        assert_array_equal(result.data[-1]["y"], y)
    model.destroy()
    assert model(x).run.backend == "CPU"


def test_every_form_for_two_inputs(backend):
    model = qairt.convert(two_heads())
    for one in ([B, A], (B, A), {"a": A, "b": B}):
        result = model(one, backend=backend)
        assert [(name, round(array[0, 0])) for name, array in result] == [("total", 7), ("gap", 2)]
    several = model([{"a": A, "b": B}, [A, B]], backend=backend)
    assert [round(gap[0, 0]) for gap in several["gap"]] == [2, -2]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"X": normal(1, 3, 8, 8)}, "no input 'X'; it takes 'x'. Did you mean 'x'"),
        ({"x": normal(1, 3, 8, 8), "z": 1}, "no input 'z'"),
        ({}, r"no value for 'x'; it takes 'x' float32\[1, 3, 8, 8\]"),
        (normal(1, 8, 8, 3), r"\[1, 8, 8, 3\], but.*\[1, 3, 8, 8\].*NHWC.*transpose\(0, 3, 1, 2\)"),
        (normal(8, 8, 3), r"array\[None\]\.transpose"),
        (normal(3, 8, 8), r"array\[None\]"),
        (normal(2, 3, 8, 8), "larger batch"),
        (np.full((1, 3, 8, 8), 2**24 + 1), "dtype int64, but the model takes float32.*16777217"),
        (np.full((1, 3, 8, 8), 1e300), "cannot hold its value"),
        (np.zeros((1, 3, 8, 8), complex), "dtype complex128"),
        (None, "NoneType"),
        ([], "are empty"),
        ([normal(1, 3, 8, 8), normal(2)], "Item 1 of the inputs"),
    ],
)
def test_wrong_inputs_are_explained(model, backend, inputs, message):
    with pytest.raises(qairt.QairtError, match=message) as caught:
        model(inputs, backend=backend)
    assert isinstance(caught.value, ValueError)


def test_too_few_arrays_are_explained():
    with pytest.raises(ValueError, match="takes 2 inputs, 'b', 'a', but got 1"):
        qairt.convert(two_heads())(A)


NUMBERS = st.sampled_from("? u1 i1 i4 u8 i8 f2 f4".split()).map(np.dtype)


@given(arrays.arrays(NUMBERS, 3), NUMBERS)
def test_a_cast_is_made_exactly_when_it_keeps_every_value(array, dtype):
    with np.errstate(all="ignore"):
        pairs = zip(array.tolist(), array.astype(dtype).tolist(), strict=True)
    if all(old == new or (old != old and new != new) for old, new in pairs):
        assert cast_keeping_values(array, dtype, "x").dtype == dtype
    else:
        with pytest.raises(ValueError, match="cannot hold"):
            cast_keeping_values(array, dtype, "x")


@pytest.mark.parametrize("size", [1, 1000, 100_000])
@pytest.mark.parametrize(("dtype", "offset"), [("uint8", -100), ("int8", 3), ("uint16", -30000)])
def test_host_quantization_follows_the_definition(size, dtype, offset):
    encoding, limits = Quantization(1 / 64, offset, np.dtype(dtype)), np.iinfo(dtype)
    real = normal(size) * 3
    real[0] = np.inf
    expected = np.clip(np.rint(real * 64.0) - offset, limits.min, limits.max)
    stored = quantize(real, encoding)
    assert stored.dtype == dtype
    assert_array_equal(stored, expected)
    assert_array_equal(dequantize(stored, encoding), (expected + offset) / 64)


@pytest.mark.parametrize("side", [8, 128])
def test_inputs_stay_and_outputs_are_never_overwritten(backend, side):
    model = qairt.convert(
        parse(f"g (float[{side},{side}] x) => (float[{side},{side}] y) {{ y = Neg(x) }}")
    )
    x = np.rint(normal(side, side) * 10)
    x.flags.writeable = False
    first = model(x, backend=backend)["y"]
    model(x + 1, backend=backend)
    assert_allclose(first, -x, rtol=2e-3)
    assert first.flags.writeable


def test_large_outputs_of_onnx_runtimes_worker_come_by_shared_memory(monkeypatch):
    model = qairt.convert(
        parse("""g (float[2] x, int64[1] n) => (float[N] y, float total, float[M] none)
            <int64[1] zero = {0}>
            { y = Tile(x, n)  total = ReduceSum<keepdims=0>(y)  none = Slice(x, zero, zero) }""")
    )
    piped, request = [], Worker.request

    def counting(self, header, *arguments, **keywords):
        reply, blobs = request(self, header, *arguments, **keywords)
        piped.extend([sum(map(len, blobs[1:]))] if isinstance(header, Run) else [])
        return reply, blobs

    monkeypatch.setattr(Worker, "request", counting)
    LOCAL.stop_workers()  # A running one may have room left from other models.
    calls = [(1, 5000), (2, 5000), (3, 4000), (4, 300_000), (5, 300_000)]
    # A log can be captured only from a worker.
    results = [
        model({"x": np.float32([x, -x]), "n": np.array([n])}, log_level="error") for x, n in calls
    ]
    assert piped == [40_004, 0, 0, 2_400_004, 0]
    for (x, n), result in zip(calls, results, strict=True):
        assert_array_equal(result["y"], [x, -x] * n)
        assert (result["total"].shape, result["none"].shape) == ((), (0,))


def test_scalars_keep_their_rank(backend):
    y = qairt.convert(parse("g (float x) => (float y) { y = Neg(x) }"))(2.0, backend=backend)["y"]
    assert (y.shape, round(float(y), 2)) == ((), -2)


def test_open_shapes_are_specialized_and_the_third_warns():
    model = qairt.convert(conv("N"))
    for batch in (1, 2, 1):
        x = normal(batch, 3, 8, 8)
        result = model(x, backend="HTP")
        assert sqnr_db(on_cpu(conv("N"), {"x": x})["y"], result["y"]) > 55
        assert (result.run.backend, result.run.verified.status) == ("HTP", "passed")
    with pytest.warns(qairt.QairtWarning, match="each new one compiles again") as caught:
        model(normal(3, 3, 8, 8), backend="HTP")
    assert caught[0].filename == __file__


def test_map_is_lazy_and_in_order(model, backend):
    taken = []
    endless = (taken.append(seed) or normal(1, 3, 8, 8, seed=seed) for seed in itertools.count())
    for seed, result in enumerate(itertools.islice(model.map(endless, backend=backend), 4)):
        assert taken == list(range(seed + 1))
        assert_array_equal(result["y"], model(normal(1, 3, 8, 8, seed=seed), backend=backend)["y"])
        assert result.run.inferences == 1


def test_state_starts_at_zeros_and_can_be_set(backend):
    model, one = qairt.convert(accumulator()), np.ones((1, 2))
    items = [one, {"x": one}, {"x": one, "before": 10 * one}, one]
    totals = []
    for result in model.map(items, state={"after": "before"}, backend=backend):
        totals.append(round(result["after"][0, 0]))
        result["after"][:] = 0
    assert totals == [1, 2, 11, 12]


def test_wrong_state_is_explained():
    model = qairt.convert(accumulator())
    with pytest.raises(ValueError, match="'before' is not an output"):
        model.map([], state={"before": "after"})
    with pytest.raises(ValueError, match="cannot overlap"):
        model.map([], state={"after": "before"}, streams=2)


def test_eight_threads_share_one_model(backend):
    model = qairt.convert(parse("g (float[N,64] x) => (float[N,64] y) { y = Abs(x) }"))
    together = threading.Barrier(8)

    def call(number):
        together.wait()
        x = np.full((128, 64), -number, np.float32)
        return {round(float(model(x, backend=backend)["y"].mean())) for _ in range(5)}

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(call, range(8))) == [{number} for number in range(8)]


def test_a_worker_that_dies_gives_an_error_and_the_next_call_works(compiled, x):
    before = compiled(x)["y"]
    worker_behind(compiled).kill()
    with pytest.raises(
        qairt.QairtError, match=r"(killed by SIGKILL|with status 15)\. The next call starts"
    ):
        compiled(x)
    assert_array_equal(compiled(x)["y"], before)


@only_on_linux
@pytest.mark.parametrize("in_process", ["0", "1"])
def test_success_prints_and_leaves_nothing_and_a_hit_imports_no_onnx(
    tmp_path, cache_dir, in_process
):
    onnx.save(conv(), tmp_path / "conv.onnx")
    (tmp_path / "cwd").mkdir()
    script = """
        import sys
        compiled = qairt.compile(qairt.convert(sys.argv[1]))
        compiled(np.ones((1, 3, 8, 8)), verify="off")
        assert "onnxruntime" not in sys.modules
        assert compiled(np.ones((1, 3, 8, 8))).run.verified.status == "passed"
        assert ("onnx" in sys.modules) == (sys.argv[2] == "cold")
        assert ("libQnnHtp" in open("/proc/self/maps").read()) == (sys.argv[3] == "1")
    """
    for cache in ("cold", "warm"):
        arguments = (tmp_path / "conv.onnx", cache, in_process)
        done = run_python(script, *arguments, cwd=tmp_path / "cwd", QAIRT_IN_PROCESS=in_process)
        assert (done.stdout, done.stderr, list((tmp_path / "cwd").iterdir())) == ("", "", [])


def test_in_process_refuses_a_second_chip(compiled, tmp_path):
    script = """
        import sys
        model, x = qairt.load(sys.argv[1]), np.ones((1, 3, 8, 8))
        model(x)
        try:
            model(x, soc_details="chipset:SM8750")
        except qairt.QairtError as error:
            print(error)
    """
    assert (
        "Unset QAIRT_IN_PROCESS"
        in run_python(script, compiled.save(tmp_path), QAIRT_IN_PROCESS=1).stdout
    )


def test_a_result_can_be_pickled_and_a_model_says_why_not(model, x):
    result = pickle.loads(pickle.dumps(model(x)))
    assert (result["y"].shape, result.run.backend, result.run.unapplied) == (
        (1, 4, 6, 6),
        "CPU",
        {},
    )
    with pytest.raises(TypeError, match="Save it and pass the path"):
        pickle.dumps(model)


def test_inputs_that_disagree_on_a_dimension_are_named():
    model = qairt.convert(
        parse("g (float[N,4] a, float[N,4] b) => (float[N,4] y) { y = Add(a, b) }")
    )
    with pytest.raises(ValueError, match=r"'N' of 'g' is 2 in the input 'a', but 3 in 'b'"):
        model([normal(2, 4), normal(3, 4)])


def test_odd_arguments_get_errors_of_ours(model, x):
    for call in (
        lambda: model(x, graph_names=5),
        lambda: model(np.zeros(x.shape, "V4")),
        lambda: qairt.convert("~no_such_user.onnx"),
        lambda: qairt.convert(conv(), constant_inputs={"x": [[1], [1, 2]]}),
    ):
        with pytest.raises(qairt.QairtError):
            call()
    with pytest.raises(ValueError, match=r"names 'conf'.*Did you mean 'conv'"):
        model({"conv": x, "conf": x}, graph_names=["conv"])


def test_a_queue_depth_without_a_queue_is_listed_and_warns_once(model, x):
    context = {"async_execute_queue_depth": 2}
    with pytest.warns(qairt.QairtWarning, match="synchronous=False") as caught:
        runs = [model(x, context_execute_custom_config=context).run for _ in range(2)]
    assert len(caught) == 1
    assert list(runs[1].unapplied) == ["async_execute_queue_depth"]
