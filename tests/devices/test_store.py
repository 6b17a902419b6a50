"""Deployment, through this machine's own sh."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from qairt._core.errors import ArgumentError, DeviceError
from qairt._targets.remote.local import LocalTransport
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
def store(wire, tmp_path):
    return Store(wire, str(tmp_path / 'it\'s "a" $(folder) `x`'))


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
    assert [path.name for path in Path(store.root).rglob("*")] == ["tmp"]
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


def test_a_link_in_place_of_the_folder_is_refused(store, wire, tmp_path):
    store.remove_all()
    Path(store.root).symlink_to(tmp_path)
    with pytest.raises(DeviceError, match="is a link, or belongs to another user"):
        Store(wire, str(Path(store.root).parent))


def test_a_folder_that_would_split_a_search_path_is_refused(wire, tmp_path):
    with pytest.raises(DeviceError, match="search paths are split"):
        Store(wire, str(tmp_path / "a;b"))
