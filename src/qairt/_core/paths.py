"""Checks the paths that users give."""

import os
from collections.abc import Sequence
from pathlib import Path

from qairt._core.errors import ArgumentError, suggest

_ENDINGS = {
    "report": (".json", ".csv", ".txt", ".trace", ".trace.json"),
    "comparison": (".htm", ".html", ".json"),
}


def as_path(path: object, expected: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"Expected {expected}, but got a {type(path).__name__}.")
    text = os.fsdecode(path)
    if "\0" in text:
        raise ArgumentError(f"Expected {expected}, but {text[:80]!r} has a NUL character.")
    # Path.expanduser raises for a name such as ~draft.onnx.
    return Path(os.path.expanduser(text))  # noqa: PTH111


def require_readable(path: Path) -> Path:
    try:
        if path.is_dir():
            raise ArgumentError(f"{str(path)!r} is a folder. Give the path of the model's file.")
        if not path.is_file():
            siblings = [file.name for file in path.parent.glob("*") if file.suffix == path.suffix]
            hint = suggest(path.name, siblings) if siblings else "Check the path."
            raise ArgumentError(f"There is no file {str(path)!r}. {hint}")
        path.open("rb").close()
    except OSError as error:
        raise ArgumentError(f"Cannot read {str(path)!r}: {error.strerror}.") from None
    return path


def require_ending(path: str | os.PathLike[str], what: str) -> str:
    """Give the ending that tells in which format to save a report or a comparison."""
    endings = _ENDINGS[what]
    if found := [ending for ending in endings if Path(path).name.lower().endswith(ending)]:
        return max(found, key=len)
    raise ArgumentError(
        f"The name {path} does not tell a {what}'s format. End it with "
        f"{', '.join(endings[:-1])} or {endings[-1]}."
    )


def choose_destination(path: object, name: str, suffixes: Sequence[str], advice: str) -> Path:
    """Give the file to save to. In a folder it is `<name>` with the first suffix."""
    target = as_path(path, "a path to save to")
    if target.is_dir() or not target.suffix or str(path).endswith(("/", os.sep)):
        # The name of a graph comes from a file, and must not lead out of the folder.
        stem = "".join("_" if c in '/\\:*?"<>|' or c < " " else c for c in name)
        return target / f"{stem}{suffixes[0]}"
    if target.suffix.lower() not in suffixes:
        raise ArgumentError(
            f"Cannot save {name!r} as {target.suffix!r}. Expected {' or '.join(suffixes)}. {advice}"
        )
    return target
