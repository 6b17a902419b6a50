"""Saves a bundle as a folder, and loads one again.

The folder's binaries run anywhere. `device/` in it is a whole second bundle, whose graphs share
their weights: it takes half the memory, but the emulator cannot load it.
"""

import contextlib
import dataclasses
import functools
import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qairt._compiler.artifact import Artifact
from qairt._compiler.storage.files import load_native
from qairt._core.atomic import copy_into, replace_atomically
from qairt._core.cache import find_or_build, make_key
from qairt._core.digests import compute_digest, digest_bytes, digest_file
from qairt._core.errors import ArgumentError, QairtError, UnsupportedError, cite
from qairt._formats.text import read_config
from qairt._language.architecture import Architecture
from qairt._language.bundle import TABLES, Bundle, Description
from qairt._language.genie import make_genie_files
from qairt._language.layout import Layout
from qairt._language.text import Conventions
from qairt._protocol.options import FileFormat

DESCRIPTION_FILE = "language_model.json"
_FORMAT, _VERSION = "open-qairt language model", 1
_FOR_DEVICES = "device"
_COPY_AGAIN = "Copy the folder again, or build and save the model again."
_Files = dict[str, Path | bytes]


def save_bundle(bundle: Bundle, folder: Path, variants: Sequence[Sequence[Artifact]]) -> None:
    """Write one set of binaries to the folder, and any second to `device/` in it."""
    files: dict[Path, Path | bytes] = {}
    earlier: set[Path] = set()
    for place, binaries in zip((folder, folder / _FOR_DEVICES), [*variants, ()], strict=False):
        earlier |= _list_saved(place)
        own = _list_files(bundle, binaries) if binaries else {}
        files |= {place / name: content for name, content in own.items()}
    if taken := [path for path in files if path.exists() and path not in earlier]:
        raise ArgumentError(
            f"Cannot save to {str(folder)!r}: it has {cite((p.name for p in taken), most=3)}, "
            "which no saved language model accounts for. Nothing was changed; choose a new folder."
        )
    # All are written in full before any takes its place.
    with contextlib.ExitStack() as stack:
        for path, content in files.items():
            file = stack.enter_context(replace_atomically(path))
            if isinstance(content, Path):
                copy_into(file, content)
            else:
                file.write(content)
            file.flush()
    for stale in earlier - files.keys():
        stale.unlink(missing_ok=True)


def _name_binaries(layout: Layout) -> list[str]:
    return [f"part_{part + 1}_of_{len(layout.parts)}.bin" for part in layout.parts]


def _list_files(bundle: Bundle, binaries: Sequence[Artifact]) -> _Files:
    names = _name_binaries(bundle.description.layout)
    files: _Files = {name: bundle.tables.folder / name for name in TABLES}
    for name, binary in zip(names, binaries, strict=True):
        manifest = dataclasses.replace(binary.manifest, sha256=digest_file(binary.path))
        files |= {name: binary.path, f"{name}.json": manifest.to_text().encode()}
    for name, content in make_genie_files(bundle, binaries[0], names).items():
        files[name] = _to_json(content)
    digests = {
        name: digest_file(content) if isinstance(content, Path) else digest_bytes(content)
        for name, content in files.items()
    }
    fields = {"format": _FORMAT, "format_version": _VERSION}
    fields |= dataclasses.asdict(bundle.description) | {"files": digests}
    fields["layout"] = bundle.description.layout._asdict()
    # The first to be opened is the last to take its place.
    return {DESCRIPTION_FILE: _to_json(fields | {"sha256": _digest(fields)}), **files}


def _list_saved(folder: Path) -> set[Path]:
    """List the files that an earlier save wrote here."""
    with contextlib.suppress(QairtError):
        names = (DESCRIPTION_FILE, *_read_fields(folder)["files"])
        return {path for path in folder.iterdir() if path.name in names}
    return set()


def load_bundle(folder: Path) -> Bundle:
    fields = _read_fields(folder)
    description = _make_description(fields, folder)

    def copy_tables(copy: Path) -> dict[str, Any]:
        for name in TABLES:
            shutil.copyfile(folder / name, copy / name)
            _require_digest(folder / name, compute_digest(copy / name), fields)
        return {}

    def load_binaries(place: Path, listed: Mapping[str, Any]) -> list[Artifact]:
        names = _name_binaries(description.layout)
        _require_files(place, [*names, *(f"{name}.json" for name in names)], listed)
        return [load_native(place / name, FileFormat.BINARY) for name in names]

    _require_files(folder, TABLES, fields)
    tables = find_or_build(make_key("tables", [fields["files"][n] for n in TABLES]), copy_tables)
    own = load_binaries(folder, fields)

    @functools.cache
    def find_binaries(shares_weights: bool) -> Sequence[Artifact]:
        inner = folder / _FOR_DEVICES
        if not shares_weights or not (inner / DESCRIPTION_FILE).exists():
            return own
        if _make_description(listed := _read_fields(inner), inner) != description:
            raise ArgumentError(
                f"{inner} holds another model than the folder around it. {_COPY_AGAIN}"
            )
        return load_binaries(inner, listed)

    assert own[0].chip is not None
    return Bundle(description, own[0].chip, tables, find_binaries)


def _read_fields(folder: Path) -> dict[str, Any]:
    path = folder / DESCRIPTION_FILE
    if not path.is_file():
        raise ArgumentError(
            f"There is no {DESCRIPTION_FILE} in {str(folder)!r}. Expected a folder that "
            "`LanguageModel.save` wrote. For Hugging Face's files, use `LanguageModel.build`."
        )
    fields = read_config(path)
    if not isinstance(fields, dict) or fields.get("format") != _FORMAT:
        raise ArgumentError(f"Damaged file: {path} describes no language model. {_COPY_AGAIN}")
    if fields.get("format_version") != _VERSION:
        raise UnsupportedError(
            f"{path} has format version {fields.get('format_version')!r:.20}, and this open-qairt "
            f"reads up to {_VERSION}. Upgrade open-qairt."
        )
    if fields.pop("sha256", None) != _digest(fields) or "files" not in fields:
        raise ArgumentError(f"Damaged file: {path} does not match its own checksum. {_COPY_AGAIN}")
    return fields


def _make_description(fields: Mapping[str, Any], folder: Path) -> Description:
    def freeze(record: Mapping[str, Any]) -> dict[str, Any]:
        return {k: tuple(v) if isinstance(v, list) else v for k, v in record.items()}

    try:
        return Description(
            fields["name"],
            fields["precision"],
            Architecture(**freeze(fields["architecture"])),
            Layout(**freeze(fields["layout"])),
            Conventions(**freeze(fields["conventions"])),
            tuple(fields["probe"]),
        )
    except (LookupError, TypeError, AttributeError) as error:
        raise ArgumentError(
            f"Damaged file: {folder / DESCRIPTION_FILE} is incomplete ({error}). {_COPY_AGAIN}"
        ) from None


def _require_files(folder: Path, names: Sequence[str], fields: Mapping[str, Any]) -> None:
    for path in (folder / name for name in names):
        if not path.is_file():
            raise ArgumentError(f"The saved model {str(folder)!r} lacks {path.name}. {_COPY_AGAIN}")
        _require_digest(path, digest_file(path), fields)


def _require_digest(path: Path, digest: str, fields: Mapping[str, Any]) -> None:
    if digest != fields["files"].get(path.name):
        raise ArgumentError(
            f"Damaged file: {path} does not match the checksum in {DESCRIPTION_FILE}. {_COPY_AGAIN}"
        )


def _to_json(content: object) -> bytes:
    return f"{json.dumps(content, indent=2)}\n".encode()


def _digest(fields: Mapping[str, Any]) -> str:
    return digest_bytes(json.dumps(fields, sort_keys=True).encode())
