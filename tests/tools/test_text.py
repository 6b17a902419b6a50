import codecs
import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from qairt._core.errors import ArgumentError
from qairt._formats import text
from qairt._formats.text import read_config, read_lines, read_text

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16"]
WORDS = st.text(st.characters(exclude_categories=["C"]), max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | WORDS | st.sampled_from(["//", "/*", ",]", '"']),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")

    def save(content, name="config.json"):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return folder / name

    return save


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_any_encoding_and_line_end_reads_alike(saved, encoding, end):
    path = saved(f"one{end}café{end}".encode(encoding))
    assert read_text(path) == "one\ncafé\n"
    assert list(read_lines(path)) == ["one", "café"]


@pytest.mark.parametrize(
    ("encoding", "cause"),
    [
        ("cp1252", "line 2 has the byte 0xe9, as in a Windows code page"),
        ("cp850", "line 2 has the byte 0x82, as in a Windows code page"),
        ("utf-32", "zero bytes.*UTF-32"),
    ],
)
def test_an_encoding_that_would_be_a_guess_is_refused(saved, encoding, cause):
    with pytest.raises(ArgumentError, match=f"config.json is not UTF-8.*{cause}.*save it as UTF-8"):
        read_text(saved("one\r\ncafé\r\n".encode(encoding)))


def test_files_joined_with_their_marks(saved):
    assert read_text(saved(2 * (codecs.BOM_UTF8 + b"a\n"))) == "a\na\n"


@given(VALUES)
def test_json_with_comments_and_trailing_commas(saved, value):
    written = f'// note\n{{"value": /* "why" */ [{json.dumps(value)},],\n}}'
    assert read_config(saved(written)) == {"value": [value]}


@given(VALUES)
def test_yaml_round_trip(saved, value):
    assert read_config(saved(yaml.safe_dump({"value": value}), "c.yaml")) == {"value": value}


@given(
    st.binary(max_size=30) | st.text('{}[]",:-&*!<? \n/a1', max_size=30),
    st.sampled_from(["c.json", "c.yaml", "c"]),
)
def test_anything_is_read_or_refused_by_name(saved, content, name):
    path = saved(content, name)
    try:
        read_config(path)
    except ArgumentError as error:
        assert str(path) in str(error)  # noqa: PT017


MERGING = "k0: &k0 {a: 1}\n" + "\n".join(
    f"k{n + 1}: &k{n + 1} {{<<: [*k{n}, *k{n}]}}" for n in range(25)
)
DOUBLING = "k0: &k0 1\n" + "\n".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]" for n in range(40))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.json", '// note\n{"a": 1\n "b": 2}', "at line 3, column 2, found '\"b\": 2}'"),
        ("c.json", '{"a": 1, "a": 2}', "'a' appears twice"),
        ("c.json", '{"é": "C:\\data",}', "invalid escape character in string at line 1, column 10"),
        ("c.json", '{"a": 1}'.encode("utf-16-le"), "UTF-16 without a byte order mark"),
        ("c.yaml", MERGING, "aliases expand"),
        ("c.json", " \n", "is empty"),
        ("c.json", b"\x7fELF\x02\x01\x01\x00", "binary data"),
        ("c.json", "[" * 100 + "]" * 100, "more than 64 levels"),
        ("c.json", "[" * 100_000, "more than 64 levels"),
        ("c.yaml", "a: 1\na: 2", "'a' appears twice"),
        ("c.yaml", "a:\n\t- 1", "at line 2, column 1"),
        ("c.yaml", "a: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("c.yaml", "&a [*a]", "more than 64 levels"),
        ("c.yaml", DOUBLING, "aliases expand"),
    ],
    ids=range(14),
)
def test_faults_are_named(saved, name, content, message):
    with pytest.raises(ArgumentError, match=message):
        read_config(saved(content, name))


def test_a_yaml_merge_may_be_overridden(saved):
    content = "a: &a {x: 1}\nb: &b {<<: *a, x: 2}\nc: {<<: *b}"
    assert read_config(saved(content, "c.yaml"))["c"] == {"x": 2}


def test_size_limits(saved, monkeypatch):
    monkeypatch.setattr(text, "MAX_BYTES", 10)
    monkeypatch.setattr(text, "MAX_LINE_LENGTH", 5)
    with pytest.raises(ArgumentError, match="the limit for a text file"):
        read_text(saved("a\n" * 6))
    with pytest.raises(ArgumentError, match="a line of more than 5"):
        list(read_lines(saved("a" * 6)))


def test_a_missing_file(tmp_path):
    with pytest.raises(ArgumentError, match=r"Cannot read .*absent"):
        read_text(tmp_path / "absent")


def test_the_end_mark_that_windows_copy_adds_is_no_text(tmp_path):
    (tmp_path / "joined.txt").write_bytes(b"a.raw\r\nb.raw\x1a")
    assert list(read_lines(tmp_path / "joined.txt")) == ["a.raw", "b.raw"]
