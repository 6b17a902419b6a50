"""Keeps the inputs that a model once got wrong, as samples for its later compilations."""

from pathlib import Path
from typing import Any

import numpy as np

from qairt._compiler.source import Source, make_arrays_key
from qairt._core.cache import Entry, find_entry, find_or_build, make_key
from qairt._core.tensors import Array, Values

MAX_LEARNT = 8
_FILE = "sample.npz"


def add_learnt_samples(source: Source) -> Source:
    keys = source.entry.note(_name_note(source)) or ()
    entries = filter(None, map(find_entry, keys))
    return source.with_learnt([_read(entry) for entry in entries])


def remember_learnt_samples(source: Source) -> None:
    source.entry.set_note(_name_note(source), [_store(sample) for sample in source.learnt])


def _name_note(source: Source) -> str:
    return f"learnt {source.with_learnt(()).samples_key}"


def _store(sample: Values) -> str:
    def build(folder: Path) -> dict[str, Any]:
        np.savez(folder / _FILE, *sample.values())
        # It is the user's data, in a cache that others may share.
        (folder / _FILE).chmod(0o600)
        return {"names": list(sample)}

    find_or_build(key := make_key("sample", make_arrays_key(sample)), build)
    return key


def _read(entry: Entry) -> dict[str, Array]:
    with np.load(entry.folder / _FILE, allow_pickle=False) as archive:
        return dict(zip(entry.facts["names"], archive.values(), strict=True))
