import pytest

from qairt._core.errors import DeviceError
from qairt._targets.remote.ssh_config import read_settings


@pytest.fixture
def folder(tmp_path):
    (tmp_path / ".ssh" / "my boards").mkdir(parents=True)
    return tmp_path / ".ssh"


def test_included_files_apply_in_their_place(folder):
    (folder / "config").write_text(
        'Include "my boards/*" absent\nUser everyone\nHost other\n Include ~/.ssh/others\n'
    )
    (folder / "my boards" / "a").write_text("Host board\n HostName 192.0.2.1\nHost car\n User qnx")
    (folder / "others").write_text("Host *\n Port 2222\n")
    assert read_settings("board") == {"hostname": "192.0.2.1", "user": "everyone"}
    assert read_settings("car")["user"] == "qnx"
    assert read_settings("other")["port"] == "2222"


def test_a_file_that_includes_itself_is_an_error(folder):
    (folder / "config").write_text("Include config\n")
    with pytest.raises(DeviceError, match="Include leads in a circle"):
        read_settings("board")
