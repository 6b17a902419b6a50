"""Text, JSON and YAML files, read as people and their editors save them.

Limits: `MAX_BYTES` to a file, `MAX_LINE_LENGTH` to a line of a list, and `MAX_DEPTH` levels of
nesting. YAML aliases may add `MAX_ALIASED_VALUES` values.
"""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from qairt._core.errors import ArgumentError

MAX_BYTES = 256 * 2**20
MAX_LINE_LENGTH = 2**20
MAX_DEPTH = 64
MAX_ALIASED_VALUES = 100_000

_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"
_WRONG_FILE = "Check that it is the file you meant"


def read_text(path: str | os.PathLike[str]) -> str:
    """Read UTF-8, or UTF-16 with a byte order mark, as text with `\\n` line ends."""
    import webencodings

    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            limit = f"{MAX_BYTES // 2**20} MB, the limit for a text file"
            raise ArgumentError(f"{path} is larger than {limit}. {_WRONG_FILE}.")
        text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ArgumentError(
            f"{path} is not UTF-8 text: line {line} has the byte {error.object[error.start]:#04x}, "
            f"as in a Windows code page or binary data. {_WRONG_FILE}, and save it as UTF-8."
        ) from None
    if "\0" in text:
        raise ArgumentError(
            f"{path} is not UTF-8 text: it has zero bytes, as in binary data, UTF-32, or UTF-16 "
            f"without a byte order mark. {_WRONG_FILE}, and save it as UTF-8."
        )
    # Files joined with Windows' `copy a+b` have marks in the middle, and Ctrl-Z at the end.
    text = text.replace("\ufeff", "").removesuffix("\x1a")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: str | os.PathLike[str]) -> Iterator[str]:
    """Read a file's lines, without their ends."""
    for line in read_text(path).removesuffix("\n").split("\n"):
        if len(line) > MAX_LINE_LENGTH:
            limit = f"{MAX_LINE_LENGTH:,} characters"
            raise ArgumentError(f"{path} has a line of more than {limit}. {_WRONG_FILE}.")
        yield line


def read_config(path: str | os.PathLike[str]) -> Any:
    """Read a JSON or YAML file. JSON may have comments and trailing commas."""
    text = read_text(path)
    if not text.strip():
        raise ArgumentError(f"{path} is empty. Expected JSON or YAML.")
    suffix = Path(path).suffix.lower()
    looks_like_json = text.lstrip().startswith(("{", "[", "//", "/*"))
    is_json = suffix == ".json" or (looks_like_json and suffix not in (".yaml", ".yml"))
    try:
        return _parse_json(text) if is_json else _parse_yaml(text)
    except (ValueError, RecursionError) as error:
        reason = _TOO_DEEP if isinstance(error, RecursionError) else error
        raise ArgumentError(
            f"{path} is not valid {'JSON' if is_json else 'YAML'}: {reason}. Correct the file."
        ) from None


def find_file(written: str, folder: Path) -> Path:
    """Find a file that is named in a file of `folder`, perhaps on Windows.

    The working directory comes first, as in Qualcomm's tools.
    """
    for spelling in (written, written.replace("\\", "/")):
        expanded = os.path.expanduser(spelling)  # noqa: PTH111 (Path's raises for an unknown user)
        for candidate in (Path(expanded), folder / expanded):
            if os.path.isfile(candidate):  # noqa: PTH113 (Path's raises for an overlong name)
                return candidate
    places = " or ".join(dict.fromkeys(str(place.absolute()) for place in (Path(), folder)))
    where = "" if Path(written).is_absolute() else f" in {places}"
    several = " Its spaces were read as part of one path." if len(written.split()) > 1 else ""
    raise ArgumentError(f"there is no file {written!r:.200}{where}.{several} Correct the path.")


def _parse_json(text: str) -> Any:
    import rapidjson

    class Decoder(rapidjson.Decoder):
        """Collects each object as pairs, so that a repeated key shows."""

        def start_object(self) -> list[tuple[str, Any]]:
            return []

        def end_object(self, pairs: Any) -> dict[str, Any]:
            return _refuse_repeats(pairs)

    def list_children(value: Any) -> Iterable[Any]:
        return value.values() if type(value) is dict else value if type(value) is list else ()

    try:
        content = Decoder(parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS)(text)
    except rapidjson.JSONDecodeError as error:
        # It says "Parse error at offset 7: ...", and counts bytes.
        place, _, problem = str(error).partition(": ")
        before = text.encode()[: int(place.split()[-1])].decode(errors="ignore")
        line, column = before.count("\n") + 1, len(before) - before.rfind("\n")
        found = text[len(before) :].partition("\n")[0][:30]
        raise ValueError(
            f"{problem.rstrip('.').lower()} at line {line}, column {column}, found {found!r}"
        ) from None
    _require_bounded(content, list_children, len(text))
    return content


def _parse_yaml(text: str) -> Any:
    import yaml

    def list_children(node: Any) -> Iterable[Any]:
        if isinstance(node, yaml.MappingNode):
            _refuse_repeats((k.value, v) for k, v in node.value if isinstance(k, yaml.ScalarNode))
            return itertools.chain.from_iterable(node.value)
        return node.value if isinstance(node, yaml.SequenceNode) else ()

    try:
        # Aliases are counted on the nodes, before any is expanded.
        root = yaml.compose(text, yaml.SafeLoader)
        _require_bounded(root, list_children, len(text) + MAX_ALIASED_VALUES)
        return root and yaml.SafeLoader("").construct_document(root)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise ValueError(f"{error.problem}{place}") from None
    # PyYAML lets these escape when a value does not suit its explicit tag.
    except (yaml.YAMLError, LookupError, AttributeError, TypeError) as error:
        raise ValueError(str(error).partition("\n")[0]) from None


def _refuse_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} appears twice in one object")
        mapping[key] = value
    return mapping


def _require_bounded(root: Any, list_children: Callable[[Any], Iterable[Any]], room: int) -> None:
    level = [root]
    for _ in range(MAX_DEPTH + 1):
        children = itertools.chain.from_iterable(map(list_children, level))
        if not (level := list(itertools.islice(children, room + 1))):
            return
        if (room := room - len(level)) < 0:
            raise ValueError(f"its aliases expand to more than {MAX_ALIASED_VALUES:,} values")
    raise ValueError(_TOO_DEEP)
