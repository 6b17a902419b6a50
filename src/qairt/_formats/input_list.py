"""qnn-net-run's input lists: a line per inference, with a file for each input."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qairt._core.errors import ArgumentError, QairtError, cite, format_count, suggest
from qairt._core.tensors import Array, TensorSpec, Values
from qairt._formats.input_files import read_input_file
from qairt._formats.text import find_file, read_lines

_QUOTED = r""""[^"]*+"|'[^']*+'|“[^“”]*+”|‘[^‘’]*+’"""  # noqa: RUF001
_SEPARATORS = (r"\s", r"\t", ",", ";")
# A quote opens only where an entry or its path begins: elsewhere it is part of a file's name.
_ENTRIES = [
    re.compile(rf"(?:(?:(?<![^\s{separator}])|(?<=:=))(?:{_QUOTED})|[^{separator}])++")
    for separator in _SEPARATORS
]
_COMMENT = re.compile(rf"({_QUOTED})|\s#(?:\s.*)?$")
_BEFORE_NAME = re.compile(r"[\s,;](?=[^\s,;]+:=)")


class Batch(NamedTuple):
    """The inputs of one inference."""

    arrays: dict[str, Array]
    lines: int
    """How many lines of the list were joined along dimension 0."""
    slots: int = 1
    """How many lines the batch has room for. The room that is left holds zeros."""


class _Line(NamedTuple):
    """The arrays of one line, and how many such lines fill a batch."""

    place: str
    arrays: dict[str, Array]
    slots: int


def sanitize(name: str) -> str:
    """A tensor's or graph's name as Qualcomm's tools write it, which is also safe in a path."""
    word = re.sub(r"\W+", "_", name, flags=re.ASCII)
    return word if re.match(r"[A-Za-z_]", word) else f"_{word}"


def read_input_list(
    path: str | os.PathLike[str], inputs: Sequence[TensorSpec], native: Mapping[str, np.dtype[Any]]
) -> Iterator[Batch]:
    """Read a list lazily. Raw files are float32, unless `native` has their input's dtype."""
    lines = _read_lines(Path(path), inputs, native)
    first = next(lines, None)
    if first is None:
        raise ArgumentError(
            f"The input list {path} names no files. Expected a line for each inference, "
            f"with a file for {cite(spec.name for spec in inputs)}."
        )
    for line in itertools.chain([first], lines):
        if line.slots == 1:
            yield Batch(line.arrays, 1)
        else:
            yield _join([line, *itertools.islice(lines, line.slots - 1)])


def _read_lines(
    path: Path, inputs: Sequence[TensorSpec], native: Mapping[str, np.dtype[Any]]
) -> Iterator[_Line]:
    usual_order: Sequence[TensorSpec] | None = None
    for number, raw_text in enumerate(read_lines(path), start=1):
        text = raw_text.strip()
        if not text or text[0] in "#%":
            continue
        place = f"{path}, line {number}"
        try:
            entries = _split_entries(text, inputs)
            order = _match_inputs([name for name, _ in entries], usual_order or inputs)
            usual_order = usual_order or order
            arrays = {
                spec.name: read_input_file(
                    find_file(file, path.parent), spec, native.get(spec.name)
                )
                for spec, (_, file) in zip(order, entries, strict=True)
            }
            slots = _count_slots(arrays, inputs)
        except QairtError as error:
            raise type(error)(f"{place}: {error}") from None
        yield _Line(place, {spec.name: arrays[spec.name] for spec in inputs}, slots)


def _split_entries(text: str, inputs: Sequence[TensorSpec]) -> list[tuple[str | None, str]]:
    """A line's names and paths. Spaces part them, unless only another reading fits the graph."""
    text = _COMMENT.sub(lambda found: found[1] or "", text)
    text = ":=".join(part.strip() for part in text.split(":="))
    readings = [pattern.findall(text) for pattern in _ENTRIES] + [_BEFORE_NAME.split(text)]
    for reading in readings:
        entries = [entry for part in reading if (entry := part.strip().strip(",;").strip())]
        if len(entries) == len(inputs) and all(entry.count(":=") < 2 for entry in entries):
            return [_split_name(entry) for entry in entries]
    raise ArgumentError(
        f"found {format_count(len(readings[0]), 'file')}, and expected {len(inputs)}, for "
        f"{cite(spec.name for spec in inputs)}. Give one for each input, as `path` or "
        "`name:=path`, and put quotes around a path that has spaces."
    )


def _split_name(entry: str) -> tuple[str | None, str]:
    name, _, path = _unquote(entry).rpartition(":=")
    return _unquote(name) or None, _unquote(path)


def _unquote(text: str) -> str:
    return text[1:-1] if re.fullmatch(_QUOTED, text) else text


def _match_inputs(names: Sequence[str | None], order: Sequence[TensorSpec]) -> Sequence[TensorSpec]:
    """The input that each entry is for: by name if all have one, and else by position."""
    if not any(names):
        return order
    named = [_find_input(name, order) if name else None for name in names]
    if all(named):
        found = [spec for spec in named if spec]
        if missing := [spec.name for spec in order if spec not in found]:
            raise ArgumentError(
                f"one input is named twice, and {cite(missing)} not at all. Name each once."
            )
        return found
    for spec, expected in zip(named, order, strict=True):
        if spec not in (None, expected):
            raise ArgumentError(
                f"only some files have a name, so their order decides, and {expected.name!r} "
                "has another input's name in its place. Write every entry as `name:=path`."
            )
    return order


def _find_input(name: str, inputs: Sequence[TensorSpec]) -> TensorSpec:
    matches = [spec for spec in inputs if spec.name == name] or [
        spec for spec in inputs if sanitize(spec.name) == sanitize(name)
    ]
    if len(matches) != 1:
        names = [spec.name for spec in matches or inputs]
        raise ArgumentError(f"the graph has no input {name!r}. {suggest(name, names)}")
    return matches[0]


def _count_slots(arrays: Values, inputs: Sequence[TensorSpec]) -> int:
    """How many lines like this one fill the inputs."""
    shares = {
        spec.name: spec.shape[0] // len(arrays[spec.name])
        if spec.shape and isinstance(spec.shape[0], int) and spec.shape[0] > 1
        else 1
        for spec in inputs
    }
    if len(set(shares.values())) > 1:
        parts = ", ".join(f"1/{share} of {name!r}" for name, share in shares.items())
        raise ArgumentError(
            f"the files fill different parts of their inputs ({parts}), so lines cannot be joined "
            "into a batch. Give files that hold the same number of samples."
        )
    return next(iter(shares.values()), 1)


def _join(lines: Sequence[_Line]) -> Batch:
    first, arrays = lines[0], {}
    for name, model in first.arrays.items():
        parts = [line.arrays[name] for line in lines]
        for line, part in zip(lines, parts, strict=True):
            if part.shape != model.shape:
                raise ArgumentError(
                    f"{line.place}: the file for {name!r} has {part.nbytes:,} bytes, and the one "
                    f"that began its batch has {model.nbytes:,}. Give files of one size."
                )
        arrays[name] = np.concatenate(parts + [np.zeros_like(model)] * (first.slots - len(lines)))
    return Batch(arrays, len(lines), first.slots)
