"""Deployment, through this machine's own sh."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from qairt._core.errors import ArgumentError, DeviceError
from qairt._targets.remote.local import LocalTransport
from qairt._targets.remote.pins import Pins
from qairt._targets.remote.posix import PosixShell
from qairt._targets.remote.store import Store
from tests.devices.rig.device import write_script


class Wire(LocalTransport):
    """Notes what is sent, and can spoil it."""

    def __init__(self):
        super().__init__("the board", PosixShell(""), timeout=30)
        self.sent, self.spoil = [], lambda data: data

    def upload(self, chunks, path):
        self.sent.append(Path(path).name)
        super().upload([self.spoil(b"".join(chunks))], path)


@pytest.fixture
def wire():
    return Wire()


@pytest.fixture
def open_store(wire):
    """Each has pins of its own, as each process does."""
    with contextlib.ExitStack() as stack:

        def open_in(parent, limit=1 << 30):
            stack.callback((pins := Pins(wire)).release)
            return Store(wire, str(parent), pins, limit)

        yield open_in


@pytest.fixture
def store(open_store, tmp_path):
    return open_store(tmp_path / 'it\'s "a" $(folder) `x`')


def test_content_is_sent_once_even_into_another_set(store, wire):
    files = {"a b;$(c)'": b"first", "-n": b"", ".hidden": b"third"}
    paths = store.deploy(files)
    assert {name: Path(path).read_bytes() for name, path in paths.items()} == files
    assert store.deploy(files) == paths
    larger = store.deploy(files | {"more": b"more"})
    assert Path(larger[".hidden"]).read_bytes() == b"third"
    assert sorted(wire.sent) == sorted([*files, "more"])
    assert Path(store.root).stat().st_mode & 0o777 == 0o700


def test_a_changed_file_is_sent_again(store, tmp_path):
    file = tmp_path / "model"
    for content in (b"one", b"other"):
        file.write_bytes(content)
        assert Path(store.deploy({"m": file})["m"]).read_bytes() == content


@pytest.mark.parametrize("has_sha256sum", [True, False])
@pytest.mark.parametrize("spoil", [lambda data: data[:-1], bytes.upper], ids=["cut", "changed"])
def test_a_broken_transfer_leaves_nothing(store, wire, spoil, has_sha256sum, tmp_path, monkeypatch):
    if not has_sha256sum:
        write_script(tmp_path / "bin" / "sha256sum", "exit 127")
        monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:/usr/bin:/bin")
    wire.spoil = spoil
    with pytest.raises(DeviceError, match="m arrived damaged on the board"):
        store.deploy({"m": b"weights"})
    assert [path.name for path in Path(store.root).glob("[!p]*/**")] == ["tmp"]
    assert not list(Path(store.root).rglob("m"))
    wire.spoil = bytes
    assert Path(store.deploy({"m": b"weights"})["m"]).read_bytes() == b"weights"


def test_a_set_that_lost_its_data_is_replaced(store):
    files = {"a": b"12", "b": b"34"}
    Path(store.deploy(files)["b"]).write_bytes(b"")
    assert Path(store.deploy(files)["b"]).read_bytes() == b"34"
    for path in store.deploy(files).values():
        Path(path).unlink()
    assert Path(store.deploy(files)["b"]).read_bytes() == b"34"


def test_rivals_end_with_one_whole_set(store):
    with ThreadPoolExecutor(4) as pool:
        [path] = {paths["m"] for paths in pool.map(store.deploy, [{"m": b"weights"}] * 4)}
    assert list(Path(store.root).rglob("m")) == [Path(path)]


@pytest.mark.parametrize("name", ["../m", "..", "a\\b", "a\nb"])
def test_a_name_cannot_leave_its_folder(store, name):
    with pytest.raises(ArgumentError, match="cannot be sent"):
        store.deploy({name: b"x"})


def test_a_link_in_place_of_the_folder_is_refused(store, open_store, tmp_path):
    store.clean()
    Path(store.root).symlink_to(tmp_path)
    with pytest.raises(DeviceError, match="is a link, or belongs to another user"):
        open_store(Path(store.root).parent)


def test_a_folder_that_would_split_a_search_path_is_refused(open_store, tmp_path):
    with pytest.raises(DeviceError, match="search paths are split"):
        open_store(tmp_path / "a;b")


def send(store, name):
    """Deploy 100 kB, and give the path that pins it."""
    return store.deploy({name: name.encode() * 100_000})[name]


def stored(store):
    return "".join(sorted(path.name for path in Path(store.root).glob("*/[a-z]")))


def test_the_sets_longest_unused_make_room_but_never_one_in_use(open_store, tmp_path):
    ours, theirs = open_store(tmp_path, limit=470_000), open_store(tmp_path)
    in_use = [send(theirs, "a"), send(ours, "b")]
    for age, path in enumerate([*in_use, *(Path(str(send(ours, name))) for name in "cd")]):
        os.utime(Path(path).parent, (age, age))
    send(ours, "c")
    send(ours, "e")
    assert stored(ours) == "abce"
    in_use.clear()
    theirs._pins.release()
    send(ours, "f")
    assert stored(ours) == "bcef"


def test_a_set_that_is_larger_than_the_limit_is_still_sent(open_store, tmp_path):
    store = open_store(tmp_path, limit=1)
    send(store, "a")
    assert (Path(send(store, "b")).stat().st_size, stored(store)) == (100_000, "b")


def test_pins_outlive_a_lost_holder(open_store, tmp_path):
    store = open_store(tmp_path, limit=1)
    kept = send(store, "a")
    os.kill(store._pins._holder.id, 9)
    store._pins._holder.read(None)
    send(store, "b")
    assert Path(kept).exists()


def test_a_pin_that_comes_after_the_choice_still_saves_its_set(open_store, tmp_path):
    ours, theirs = open_store(tmp_path), open_store(tmp_path)
    path = send(theirs, "a")
    ours._evict([Path(path).parent.name])
    assert stored(ours) == "a"


def test_eviction_and_cleaning_spare_what_others_use_and_what_is_not_ours(open_store, tmp_path):
    ours, theirs = open_store(tmp_path, limit=1), open_store(tmp_path)
    Path(ours.root, "backup").mkdir()
    kept = send(theirs, "a"), send(ours, "b")
    assert [round(size, -5) for size in ours.clean()] == [100_000, 100_000]
    assert (stored(ours), Path(ours.root, "backup").exists()) == ("a", True)
    assert Path(kept[0]).exists()
    theirs._pins.release()
    ours.clean()
    assert list(tmp_path.glob("qairt-device-*")) == []
