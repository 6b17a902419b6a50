import gc
import os
import shutil

import onnx
import pytest
from numpy.testing import assert_array_equal

import qairt
from qairt._core import cache, digests
from tests.support.graphs import conv
from tests.support.rigs import only_on_linux


def entry_of(key, size=10, builds=None):
    def build(folder):
        (builds if builds is not None else []).append(key)
        (folder / "data").write_bytes(bytes(size))
        return {"key": key}

    return cache.find_or_build(key, build)


def test_the_key_follows_content_and_options_not_the_path(cache_dir, tmp_path):
    def key(proto, name="a.onnx", **fields):
        onnx.save(proto, tmp_path / name)
        return qairt.convert(tmp_path / name, **fields)._model.key

    first = key(conv())
    assert key(conv(), "b.onnx") == first
    assert len({first, key(conv(seed=2)), key(conv(), batch=2)}) == 3


@only_on_linux
def test_a_digest_is_remembered_until_the_file_changes(cache_dir, tmp_path, monkeypatch):
    computed, compute = [], digests.compute_digest
    monkeypatch.setattr(
        digests, "compute_digest", lambda path: computed.append(path) or compute(path)
    )
    path, seen = tmp_path / "file", []
    for content in (b"one", b"two"):
        path.unlink(missing_ok=True)
        (tmp_path / content.decode()).write_bytes(content)
        os.utime((tmp_path / content.decode()).rename(path), (1, 1 + len(seen)))
        seen += [digests.digest_file(path), digests.digest_file(path)]
    assert seen == [digests.digest_bytes(b"one")] * 2 + [digests.digest_bytes(b"two")] * 2
    assert len(computed) == 2


@pytest.mark.parametrize("file", ["model.bin", "entry"])
@pytest.mark.parametrize("damage", ["flip", "remove"])
def test_a_damaged_entry_is_rebuilt(cache_dir, x, file, damage):
    with qairt.compile(qairt.convert(conv())) as compiled:
        expected, path = compiled(x, verify="off")["y"], compiled._artifact.entry.folder / file
    # On Windows, no file that a model holds can be changed.
    del compiled
    gc.collect()
    good = path.read_bytes()
    path.unlink()
    if damage == "flip":
        path.write_bytes(bytes(byte ^ (index % 97 == 96) for index, byte in enumerate(good)))
    assert_array_equal(qairt.compile(qairt.convert(conv()))(x, verify="off")["y"], expected)


def test_a_copied_cache_still_hits(cache_dir, tmp_path, monkeypatch):
    builds = []
    entry_of("a", builds=builds)
    monkeypatch.setenv("QAIRT_CACHE_DIR", str(shutil.copytree(cache_dir, tmp_path / "copy")))
    assert (entry_of("a", builds=builds).facts, builds) == ({"key": "a"}, ["a"])


def test_the_cache_is_bounded_and_spares_entries_in_use(cache_dir, monkeypatch):
    monkeypatch.setenv("QAIRT_CACHE_MAX_GB", "0.00035")
    held = entry_of("held", 100_000)
    for age, key in enumerate(["old", "new"], start=1):
        os.utime(entry_of(key, 100_000).folder, (age, age))
    os.utime(held.folder, (0, 0))
    gc.collect()
    entry_of("newest", 100_000)
    assert sorted(path.name for path in (cache_dir / "entries").iterdir()) == [
        "held",
        "new",
        "newest",
    ]


def test_a_failed_build_leaves_nothing(cache_dir):
    with pytest.raises(ZeroDivisionError):
        cache.find_or_build("key", lambda folder: (folder / "half").touch() or 1 / 0)
    assert list((cache_dir / "entries").iterdir()) == []


def test_the_log_level_is_no_part_of_a_key(cache_dir):
    model = qairt.convert(conv())
    qairt.compile(model, config=qairt.CompileConfig(backend="HTP"))
    entries = set((cache_dir / "entries").iterdir())
    qairt.compile(model, config=qairt.CompileConfig(backend="HTP", log_level="error"))
    assert set((cache_dir / "entries").iterdir()) == entries
