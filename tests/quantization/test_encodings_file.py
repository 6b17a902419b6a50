import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qairt._core.errors import ArgumentError
from qairt._formats.encodings import Width, parse_encodings, read_encodings


def old(bits=8, scale=0.5, offset=-128, **more):
    return {"bitwidth": bits, "dtype": "int", "scale": scale, "offset": offset, **more}


def new(name, bits=8, scale=(0.5,), offset=(-128,), **more):
    entry = {"name": name, "bw": bits, "dtype": "INT", "enc_type": "PER_TENSOR"}
    return entry | {"scale": list(scale), "offset": list(offset), **more}


def plain(encodings):
    return {n: e and (e.bits, e.scale.tolist(), e.offset.tolist()) for n, e in encodings.items()}


OLD = {
    "version": "0.6.1",
    "activation_encodings": {"x": [old(16, 0.25, -3)], "y": [{"bitwidth": 16, "dtype": "float"}]},
    "param_encodings": {"w": [old(), old(scale=2)]},
}
NEW = {
    "version": "1.0.0",
    "activation_encodings": [
        new("x", 16, [0.25], [-3.0]),
        {"name": "y", "bw": 16, "dtype": "FLOAT"},
    ],
    "param_encodings": [new("w", 8, [0.5, 2], [-128, -128], enc_type="PER_CHANNEL")],
}


@pytest.mark.parametrize("document", [OLD, NEW])
@pytest.mark.parametrize("text_encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_both_versions_give_the_same_encodings(tmp_path, document, text_encoding):
    path = tmp_path / "model.encodings"
    path.write_text(json.dumps(document, indent=2), encoding=text_encoding, newline="\r\n")
    assert plain(read_encodings(path).entries) == {
        "x": (16, [0.25], [-3]),
        "y": None,
        "w": (8, [0.5, 2], [-128, -128]),
    }


def test_min_and_max_alone_give_an_encoding():
    entries = {
        "a": [{"bitwidth": "8", "min": -1, "max": "1.55"}],
        "s": [{"bitwidth": 8, "min": -1, "max": 1.27, "is_symmetric": "True"}],
    }
    found = parse_encodings({"activation_encodings": entries}, "file").entries
    assert found["a"].range == pytest.approx((-1, 1.55))
    assert found["s"].range == pytest.approx((-1.28, 1.27))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([new("x", offset=[128])], "'x' has offset 128.*negative of ONNX's zero point"),
        ([new("x", offset=[-1.5])], "'x' has offset -1.5"),
        ([new("x", scale=[0])], "'x' has scale 0"),
        ([new("x", scale=["0,5"])], "'x' has scale '0,5'"),
        ([new("x", scale=[1, 2])], "2 scales but 1 offsets"),
        ([new("x", bits=7)], "'x' has bit width 7"),
        ([new("x", enc_type="LPBQ")], "'x' has no 'block_size'"),
        ([new("x"), new("x")], "lists 'x' twice"),
        ([{"bw": 8}], r'activation_encodings\[0\] has no "name"'),
        ({"x": [old(8), old(16)]}, "bit width 8 and 16"),
        ({"x": [{"bitwidth": 8, "Scale": 0.5}]}, "'x' has no 'scale'"),
        ([], "has nothing under activation_encodings"),
    ],
)
def test_a_bad_entry_is_named(entries, message):
    with pytest.raises(ArgumentError, match=message):
        parse_encodings({"activation_encodings": entries}, "file")


def test_a_later_version_is_refused():
    with pytest.raises(ArgumentError, match=r"version '3\.0\.0'.*0\.6\.1 to 2\.1\.0"):
        parse_encodings({"version": "3.0.0", "encodings": []}, "file")


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
anything = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3), max_leaves=4)
fields = st.sampled_from(["bw", "scale", "offset", "min", "max", "dtype", "enc_type", "is_sym"])


@given(st.dictionaries(fields, anything, max_size=3), st.sets(fields, max_size=2))
def test_any_entry_gives_a_usable_encoding_or_our_error(changes, removed):
    entry = {k: v for k, v in (new("x", min=-1, max=1) | changes).items() if k not in removed}
    try:
        encoding = parse_encodings({"param_encodings": [entry]}, "file").entries["x"]
    except ArgumentError:
        return
    if isinstance(encoding, Width):
        assert not entry.keys() & {"scale", "offset", "min", "max"}
        return
    low, high = encoding.range
    assert np.isfinite([low, high]).all()
    assert low <= 0 <= high
