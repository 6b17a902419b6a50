import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

import qairt
from qairt._core.errors import ArgumentError, UnsupportedError
from qairt._core.tensors import Quantization, TensorSpec
from qairt._formats.input_list import read_input_list, sanitize
from tests.support.graphs import normal

in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
A, B = normal(1, 4, seed=1), normal(1, 4, seed=2)


def spec(shape, dtype="float32", name="x", **more):
    return TensorSpec(name, shape, np.dtype(dtype), **more)


PAIR = (spec((1, 4), name="in/a:0"), spec((1, 4), name="b"))


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("data", "my data", "it's"):
        Path(folder).mkdir()
        A.tofile(f"{folder}/a.raw")
        B.tofile(f"{folder}/b.raw")


def read(text, *inputs, encoding="utf-8", path="list.txt", **native):
    Path(path).write_bytes(text.encode(encoding))
    return list(read_input_list(path, inputs, {n: np.dtype(t) for n, t in native.items()}))


def read_one(array, tensor, name="x.raw", **native):
    np.save(name, array) if name.endswith(".npy") else array.tofile(name)
    return read(name, tensor, **native)[0].arrays["x"]


def assert_pairs(batches, count=1):
    assert len(batches) == count
    for batch in batches:
        assert list(batch.arrays) == ["in/a:0", "b"]
        np.testing.assert_array_equal(list(batch.arrays.values()), [A, B], strict=True)


@pytest.mark.parametrize(
    "text",
    [
        "data/a.raw data/b.raw",
        "#layer\n%y z\n\n \t\n  data/a.raw \t data/b.raw  \r\n\n",
        "b:=data/b.raw in/a:0:=data/a.raw",
        "b := data/b.raw in_a_0 := data/a.raw",
        "data/a.raw b:=data/b.raw",
        "\"my data/a.raw\" 'my data/b.raw'",
        'b:="my data/b.raw" "in_a_0:=my data/a.raw"',
        "b:=my data/b.raw in_a_0:=my data/a.raw",
        "my data/a.raw\tmy data/b.raw",
        "“my data/a.raw” “my data/b.raw”",
        "it's/a.raw it's/b.raw",
        r".\data\a.raw data\\b.raw",
        "data/a.raw, data/b.raw",
        "data/a.raw;data/b.raw",
        "data/a.raw data/b.raw # the first",
    ],
)
def test_a_list_as_people_write_it(text):
    assert_pairs(read(text, *PAIR))


@in_one_folder
@given(
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    end=st.sampled_from(["\n", "\r\n", " \t\r\n\r\n", "\r"]),
    gap=st.text(" \t\xa0", min_size=1, max_size=3),
    quote=st.sampled_from("\"'"),
    folder=st.sampled_from(["data/", "my data/", "my data\\"]),
    named=st.booleans(),
)
def test_any_mix_of_habits(encoding, end, gap, quote, folder, named):
    a, b = (f"{quote}{folder}{name}.raw{quote}" for name in "ab")
    line = f"b:={b}{gap}in/a:0:={a}" if named else f"{a}{gap}{b}"
    assert_pairs(read(f"#y{end}{line}{end}{line}{end}", *PAIR, encoding=encoding), count=2)


@in_one_folder
@given(st.lists(st.sampled_from([*" \t\n\"'\\#%,;~\0", ":=", "b", "data/a.raw", "data"])))
def test_any_text_is_read_or_refused_by_name(parts):
    try:
        batches = read("".join(parts), *PAIR)
    except ArgumentError as error:
        assert "list.txt" in str(error)  # noqa: PT017
    else:
        assert all(np.array_equal(batch.arrays["b"], A) for batch in batches)


@given(st.text())
def test_a_sanitized_name_is_one_plain_word(name):
    assert sanitize(name).isidentifier()
    assert sanitize(name).isascii()


def test_sanitizing_follows_qualcomms_rule():
    assert [sanitize(n) for n in ("a//b:0", "495", "../x")] == ["a_b_0", "_495", "_x"]


def test_the_first_lines_names_order_later_lines():
    assert_pairs(read("b:=data/b.raw in_a_0:=data/a.raw\ndata/b.raw data/a.raw", *PAIR), count=2)


def test_paths_start_at_the_working_directory_and_then_at_the_list():
    B.tofile("a.raw")
    batches = read("a.raw\nb.raw\nmy data/a.raw", spec((1, 4)), path="data/list.txt")
    np.testing.assert_array_equal([batch.arrays["x"] for batch in batches], [B, B, A])


def test_lines_are_read_as_they_are_needed():
    Path("list.txt").write_text("data/a.raw\nabsent.raw")
    batches = read_input_list("list.txt", [spec((1, 4))], {})
    np.testing.assert_array_equal(next(batches).arrays["x"], A)
    with pytest.raises(ArgumentError, match=r"line 2: there is no file 'absent\.raw'"):
        next(batches)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# only a header", "names no files"),
        ("\ndata/a.raw", "line 2: found 1 file, and expected 2, for 'in/a:0', 'b'"),
        ("in_a:=data/a.raw b:=data/b.raw", "no input 'in_a'. Did you mean 'in/a:0'"),
        ("b:=data/a.raw b:=data/b.raw", "named twice, and 'in/a:0' not at all"),
        ("b:=data/b.raw data/a.raw", "only some files have a name"),
    ],
)
def test_faults_of_a_list(text, message):
    with pytest.raises(ArgumentError, match=message):
        read(text, *PAIR)


def test_small_files_are_joined_and_the_last_batch_is_padded():
    full, short = read("data/a.raw\ndata/b.raw\ndata/b.raw\ndata/a.raw", spec((3, 4)))
    np.testing.assert_array_equal(full.arrays["x"], np.concatenate([A, B, B]))
    np.testing.assert_array_equal(short.arrays["x"], np.concatenate([A, np.zeros((2, 4))]))
    assert [(batch.lines, batch.slots) for batch in (full, short)] == [(3, 3), (1, 3)]


def test_files_that_cannot_be_joined():
    normal(2, 4).tofile("two.raw")
    with pytest.raises(ArgumentError, match=r"line 2: .* 32 bytes, .* has 16"):
        read("data/a.raw\ntwo.raw", spec((4, 4)))
    with pytest.raises(ArgumentError, match="1/4 of 'x', 1/2 of 'y'"):
        read("data/a.raw two.raw", spec((4, 4)), spec((4, 4), name="y"))


PIXELS = np.random.default_rng(0).integers(0, 256, (4, 3, 8, 8), np.uint8)


@pytest.mark.parametrize(
    ("data", "shape", "message"),
    [
        (PIXELS[0], (1, 3, 8, 8), "has 192 bytes, .* needs 768 as float32. .* holds uint8"),
        (PIXELS[0] / 255, (1, 3, 8, 8), "has 1,536 bytes, .* needs 768 .* float64"),
        (PIXELS[0] / 255, ("N", 3, 8, 8), "float64"),
        (PIXELS[0] / 255, (2, 3, 8, 8), "float64"),
        (PIXELS[0] / 255, (4, 3, 8, 8), "float64"),
        (PIXELS[0] / 255, (1, "length"), "float64"),
        (normal(3, 8, 8).astype(float), (1, "length"), "float64"),
        (normal(3, 8, 8).astype(float), (2, 3, 8, 8), "float64"),
        (PIXELS, (4, 3, 8, 8), "has 768 bytes, .* needs 3,072 .* uint8"),
        (PIXELS[0], (4, 3, 8, 8), "holds uint8"),
        (PIXELS[0].astype(float), (2, 3, 8, 8), "float64"),
        (normal(3, 8, 8).astype(np.float16), (1, 3, 8, 8), "holds float16"),
        (normal(3, 3, 8, 8), (1, 3, 8, 8), "If it holds 3 inputs, split it"),
        (normal(100), (1, 3, 8, 8), "another shape, or was cut short"),
        (normal(0), (1, 3, 8, 8), "It is empty"),
        (normal(8), (1, "h", "w"), "cannot tell the open dimensions"),
    ],
)
def test_a_file_of_the_wrong_size_never_passes_for_other_samples(data, shape, message):
    with pytest.raises(ArgumentError, match=rf"list\.txt, line 1: .*{message}"):
        read_one(data, spec(shape))


def test_an_npy_header_in_a_raw_file():
    with Path("x.raw").open("wb") as file:
        np.save(file, normal(1, 32))
    with pytest.raises(ArgumentError, match=r"has 256 bytes, .* needs 256 .* \.npy header"):
        read("x.raw", spec((2, 32)))


def test_masks_and_open_lengths_are_not_taken_for_another_type():
    mask = np.float32([[0, -np.inf, np.finfo(np.float32).min, -1e9, 1]])
    np.testing.assert_array_equal(read_one(mask, spec(("batch", "length"))), mask, strict=True)


@in_one_folder
@given(st.integers(0, 99), st.sampled_from([1e-9, 1e-3, 1, 255, 1e9]), st.sampled_from([1, 2, 4]))
def test_float32_at_any_usual_scale_is_taken(seed, scale, rows):
    data = np.maximum(normal(rows, 64, seed=seed) * scale, 0 if seed % 2 else -np.inf)
    np.testing.assert_array_equal(read_one(data, spec((4, 64)))[:rows], data)


def test_raw_files_are_float32_unless_native():
    ids, tensor = np.array([[101, 7592]]), spec((1, 2), "int64")
    np.testing.assert_array_equal(read_one(ids.astype("f4"), tensor), ids, strict=True)
    np.testing.assert_array_equal(read_one(ids, tensor, x="int64"), ids, strict=True)
    for wrong in (ids, ids.astype("i4")):
        with pytest.raises(ArgumentError, match="use_native_input_data"):
            read_one(wrong, tensor)
    assert read_one(A, spec((1, 4), "float16")).dtype == np.float16
    with pytest.raises(ArgumentError, match="holds 70000"):
        read_one(np.float32([7e4]), spec((1,), "float16"))


@pytest.mark.parametrize("stored", [A, A[0], A.astype(">f4"), np.asfortranarray(A)])
def test_npy_entries(stored):
    np.testing.assert_array_equal(read_one(stored, spec((1, 4)), "x.npy"), A, strict=True)


def test_faults_of_npy_entries():
    with pytest.raises(ArgumentError, match=r"\[8, 8, 3\].*Transpose it"):
        read_one(normal(8, 8, 3), spec((1, 3, 8, 8)), "x.npy")
    with pytest.raises(ArgumentError, match=r"not an \.npy file of numbers"):
        read_one(np.array([{}]), spec((1,)), "x.npy")


def test_images_take_the_inputs_layout_size_and_type():
    pixels = PIXELS[0].transpose(1, 2, 0)
    Image.fromarray(pixels).save("x.PNG")

    def image(tensor, **native):
        tensor = replace(tensor, preprocess=qairt.ImagePreprocess())
        return read("x.PNG", tensor, **native)[0].arrays["x"]

    np.testing.assert_allclose(image(spec((1, 3, "h", "w"))), PIXELS[:1] / 255, rtol=1e-6)
    np.testing.assert_array_equal(image(spec((1, 8, 8, 3), "uint8")), pixels[None], strict=True)
    assert image(spec((1, 1, 4, 6))).shape == (1, 1, 4, 6)
    quantized = spec((1, 3, 8, 8), quantization=Quantization(1 / 255, -10, np.dtype("uint16")))
    np.testing.assert_array_equal(image(quantized, x="uint16"), PIXELS[:1].astype(int) + 10)
    with pytest.raises(ArgumentError, match="not NCHW or NHWC"):
        image(spec((1, 4)))
    Path("x.PNG").write_bytes(b"not an image")
    with pytest.raises(ArgumentError, match="line 1: cannot read"):
        image(spec((1, 3, 8, 8)))


def test_images_need_their_extra(monkeypatch):
    Path("x.jpg").touch()
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(UnsupportedError, match=r"open-qairt\[images\]"):
        read("x.jpg", spec((1, 3, 8, 8), "uint8"))
