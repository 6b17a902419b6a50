import tracemalloc

import numpy as np
import pytest

import qairt
from tests.quantization.helpers import accumulator, images, quantize, two_layers
from tests.support.graphs import normal, parse, sqnr_db

ARRAYS = [sample["x"] for sample in images()]


def folder_of(path, suffix):
    for index, array in enumerate(ARRAYS):
        name = path / f"{index}{suffix}"
        if suffix == ".raw":
            array.tofile(name)
        elif suffix == ".npz":
            np.savez(name, x=array)
        else:
            np.save(name, array)
    (path / ".DS_Store").write_bytes(b"\0")
    return path


def input_list(path):
    folder_of(path, ".raw")
    (path / "list.txt").write_text("".join(f"x:={path / f'{i}.raw'}\n" for i in range(4)))
    return path / "list.txt"


FORMS = {
    "arrays": lambda _: ARRAYS,
    "generator": lambda _: (array for array in ARRAYS),
    "stacked": lambda _: np.concatenate(ARRAYS),
    "stacked by name": lambda _: {"x": np.stack(ARRAYS)},
    "input list": input_list,
    "npy folder": lambda path: str(folder_of(path, ".npy")),
    "npz folder": lambda path: folder_of(path, ".npz"),
    "raw folder": lambda path: folder_of(path, ".raw"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_the_same_model(tmp_path, monkeypatch, form):
    expected = quantize(two_layers(), images(), act_calibration_method="mse").quantization_report
    (tmp_path / "data").mkdir()
    monkeypatch.setenv("QAIRT_CACHE_DIR", str(tmp_path / "cache"))
    found = quantize(two_layers(), FORMS[form](tmp_path / "data"), act_calibration_method="mse")
    assert found.quantization_report == expected
    assert expected["samples"] == 4


def test_num_of_samples_ends_an_endless_stream():
    def endless():
        while True:
            yield ARRAYS[0]

    assert quantize(two_layers(), endless(), num_of_samples=3).quantization_report["samples"] == 3


def test_the_cache_goes_by_the_content_of_the_data(tmp_path, monkeypatch):
    def scale():
        return quantize(two_layers(), tmp_path).quantization_report["tensors"]["x"]["scale"]

    np.save(tmp_path / "a.npy", ARRAYS[0])
    first = scale()
    np.save(tmp_path / "a.npy", ARRAYS[0] * 2)
    assert scale() == pytest.approx(2 * first)
    monkeypatch.setattr("qairt._quantization.quantizer.quantize", None)
    np.save(tmp_path / "a.npy", ARRAYS[0])
    assert scale() == first


def with_value(value):
    array = ARRAYS[0].copy()
    array[0, 1, 2, 3] = value
    return array


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (None, "needs a dataset"),
        ([], "has no samples"),
        (iter([]), "has no samples"),
        ([*ARRAYS[:2], with_value(np.nan)], r"sample 2.*'x'.*nan at \[0, 1, 2, 3\]"),
        ([ARRAYS[0], with_value(np.inf)], r"sample 1.*'x'.*inf"),
        ([ARRAYS[0], with_value(-np.inf)], r"sample 1.*'x'.*inf"),
        ([ARRAYS[0], normal(1, 8, 8, 3)], r"sample 1.*\[1, 8, 8, 3\]"),
        ([{"x": ARRAYS[0]}, {"image": ARRAYS[0]}], "sample 1.*'image'"),
        ("nowhere", "nowhere"),
    ],
)
def test_bad_data_is_an_error_that_names_the_sample(dataset, message):
    with pytest.raises(qairt.QairtError, match=message):
        quantize(two_layers(), dataset)


def test_a_bad_file_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"has no \.npy"):
        quantize(two_layers(), tmp_path)
    np.save(folder_of(tmp_path, ".npy") / "2.npy", with_value(np.nan))
    with pytest.raises(ValueError, match=r"sample 2 \(.*2\.npy\)"):
        quantize(two_layers(), tmp_path)


def test_a_nan_inside_the_model_names_the_sample_and_the_tensor():
    source = parse("g (float[2] x) => (float[2] y) { root = Sqrt(x)  y = Neg(root) }")
    with pytest.raises(ValueError, match=r"sample 1.*'root' holds NaN"):
        quantize(source, [np.float32([1, 2]), np.float32([1, -2])])


def test_a_sample_on_which_the_model_fails_is_named():
    source = parse("g (int64[1] x) => (float[1,4] y) { y = Gather(table, x) }", table=normal(5, 4))
    with pytest.raises(ValueError, match="fails on calibration sample 1"):
        quantize(source, [np.int64([4]), np.int64([5])])


def test_a_sample_that_fails_while_a_mask_is_measured_is_named():
    source = parse(
        "g (int64[1] x) => (float[1,4] y) { g = Gather(table, x)  s = Add(g, m)  y = Softmax(s) }",
        table=normal(5, 4),
        m=np.float32([0, 0, 0, -1e9]),
    )
    with pytest.raises(ValueError, match="fails on sample 1"):
        quantize(source, [np.int64([4]), np.int64([5])])


def test_state_is_fed_back_so_that_its_range_is_seen():
    frames = [{"x": np.abs(normal(1, 8, seed=seed))} for seed in range(30)]
    state = {"after": "before"}
    model = quantize(accumulator(), frames, state=state, act_precision=16)
    frames[0]["before"] = np.zeros((1, 8), np.float32)
    *_, last = model.map(frames, state=state, backend="HTP")
    assert sqnr_db(sum(frame["x"] for frame in frames), last["after"]) > 50
    with pytest.raises(ValueError, match=r"'afterr'.*Did you mean 'after'"):
        quantize(accumulator(), frames, state={"afterr": "before"})


def test_memory_does_not_grow_with_the_dataset(monkeypatch):
    monkeypatch.setattr("qairt._quantization.holdout._MOST_BYTES", 2 << 20)
    source = parse("g (float[1,65536] x) => (float[1,65536] y) { y = Neg(x) }")
    quantize(source, normal(1, 65536))
    stream = (normal(1, 65536, seed=seed) for seed in range(160))
    tracemalloc.start()
    try:
        quantize(source, stream, act_calibration_method="percentile")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 160 * 65536 * 4 / 4
