"""Text, JSON and YAML files, read as people and their editors save them.

Limits: `MOST_BYTES` to a file that is read whole, `MOST_LINE_LENGTH` to a line of one that is not,
and `MOST_DEPTH` levels of nesting. YAML aliases may add `MOST_ALIASED_VALUES` values.
"""

import codecs
import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from qairt._core.errors import ArgumentError

MOST_BYTES = 256 * 2**20
MOST_LINE_LENGTH = 2**20
MOST_DEPTH = 64
MOST_ALIASED_VALUES = 100_000

_TOO_DEEP = f"it is nested more than {MOST_DEPTH} levels deep"
_TOO_MANY = f"its aliases expand to more than {MOST_ALIASED_VALUES:,} values"
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_JSON_STRING = r'("(?:[^"\\\n]++|\\.)*+"?)'
_JSON_COMMENT = re.compile(_JSON_STRING + r"|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_JSON_TRAILING_COMMA = re.compile(_JSON_STRING + r"|,(?=\s*+[]}])")


def read_text(path: str | os.PathLike[str]) -> str:
    """A file's text with `\\n` line ends, from UTF-8, UTF-16, UTF-32 or Windows-1252."""
    with _opened(path) as file:
        text = file.read(MOST_BYTES + 1)
    if len(text) > MOST_BYTES:
        raise ArgumentError(
            f"{path} is larger than {MOST_BYTES // 2**20} MB, the limit for a text file. "
            "Check that it is the file you meant."
        )
    return _repaired(text, path)


def read_lines(path: str | os.PathLike[str]) -> Iterator[str]:
    """The lines of `read_text`, without their ends, lazily and however many there are."""
    with _opened(path) as file:
        while line := file.readline(MOST_LINE_LENGTH + 1):
            text = _repaired(line, path)
            if len(line) > MOST_LINE_LENGTH:
                raise ArgumentError(
                    f"{path} has a line of more than {MOST_LINE_LENGTH:,} characters. "
                    "Check that it is the file you meant."
                )
            yield text.removesuffix("\n")


def read_config(path: str | os.PathLike[str]) -> Any:
    """The content of a JSON or YAML file. JSON may have comments and trailing commas."""
    text = read_text(path)
    if not text.strip():
        raise ArgumentError(f"{path} is empty. Expected JSON or YAML.")
    suffix = Path(path).suffix.lower()
    looks_like_json = text.lstrip().startswith(("{", "[", "//", "/*"))
    is_json = suffix == ".json" or (looks_like_json and suffix not in (".yaml", ".yml"))
    try:
        content = _parse_json(text) if is_json else _parse_yaml(text)
        _require_bounded(content, most_values=len(text) + MOST_ALIASED_VALUES)
    except (ValueError, RecursionError) as error:
        reason = _TOO_DEEP if isinstance(error, RecursionError) else error
        raise ArgumentError(
            f"{path} is not valid {'JSON' if is_json else 'YAML'}: {reason}. Correct the file."
        ) from None
    return content


def find_file(written: str, folder: Path) -> Path:
    """A file that is named in a file of `folder`, perhaps on Windows.

    The working directory comes first, as in Qualcomm's tools.
    """
    for spelling in (written, written.replace("\\", "/")):
        expanded = os.path.expanduser(spelling)  # noqa: PTH111 (Path's raises for an unknown user)
        for candidate in (Path(expanded), folder / expanded):
            if os.path.isfile(candidate):  # noqa: PTH113 (Path's raises for an overlong name)
                return candidate
    places = " or ".join(dict.fromkeys(str(place.absolute()) for place in (Path(), folder)))
    where = "" if Path(written).is_absolute() else f" in {places}"
    several = " Its spaces were read as part of one path." * (len(written.split()) > 1)
    raise ArgumentError(f"there is no file {written!r:.200}{where}.{several} Correct the path.")


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[TextIO]:
    try:
        with Path(path).open("rb") as binary:
            encoding = _encoding_of(binary.peek(4)[:4])
            with io.TextIOWrapper(binary, encoding, errors="surrogateescape") as file:
                yield file
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise _not_text(path) from None


def _encoding_of(start: bytes) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of its ASCII characters.
    match [byte == 0 for byte in start]:
        case [False, True, False, True]:
            return "utf-16-le"
        case [True, False, True, False]:
            return "utf-16-be"
    return "utf-8-sig"


def _repaired(text: str, path: str | os.PathLike[str]) -> str:
    if "\0" in text:
        raise _not_text(path)
    # Windows' `copy a+b` ends its result with Ctrl-Z.
    text = text.removesuffix("\x1a")
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        text = text.encode(errors="surrogateescape").decode("cp1252", errors="replace")
    # Files joined with `cat` or `copy` have marks in the middle.
    return text.replace("\ufeff", "")


def _not_text(path: str | os.PathLike[str]) -> ArgumentError:
    return ArgumentError(
        f"{path} holds binary data, and text was expected. Check that it is the file you meant, "
        "and save it as UTF-8."
    )


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError:
        pass
    for extra in (_JSON_COMMENT, _JSON_TRAILING_COMMA):
        # Blanks of the same size keep the positions in error messages right.
        text = extra.sub(lambda found: found[1] or re.sub(r"[^\n]", " ", found[0]), text)
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        found = text[error.pos :].partition("\n")[0][:30]
        raise ValueError(
            f"{error.msg.removesuffix(' at').lower()} at line {error.lineno}, column {error.colno}"
            + (f", found {found!r}" if found else "")
        ) from None


def _parse_yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        def flatten_mapping(self, node: yaml.MappingNode) -> None:
            own = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
            if id(node) not in flattened:
                flattened.add(id(node))
                _without_repeats((key.value, None) for key in own)
            super().flatten_mapping(node)
            if len(node.value) > len(own) + MOST_ALIASED_VALUES:
                raise ValueError(_TOO_MANY)

    flattened: set[int] = set()
    try:
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise ValueError(f"{error.problem}{place}") from None
    # PyYAML lets these escape when a value does not suit its explicit tag.
    except (yaml.YAMLError, LookupError, AttributeError, TypeError) as error:
        raise ValueError(str(error).partition("\n")[0]) from None


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} appears twice in one object")
        mapping[key] = value
    return mapping


def _require_bounded(content: Any, most_values: int) -> None:
    level = [content]
    for _ in range(MOST_DEPTH + 1):
        containers = [value for value in level if isinstance(value, dict | list | tuple)]
        if not containers:
            return
        most_values -= sum(map(len, containers))
        if most_values < 0:
            raise ValueError(_TOO_MANY)
        level = [v for c in containers for v in (c.values() if isinstance(c, dict) else c)]
    raise ValueError(_TOO_DEEP)
