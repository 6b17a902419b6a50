"""~/.ssh/config, as OpenSSH's own `ssh -G` reads it."""

import shutil
import socket

import pytest

from qairt._core.errors import DeviceError
from qairt._targets.remote.address import SshAddress
from qairt._targets.remote.proxy_command import start_proxy
from qairt._targets.remote.ssh_config import read_settings
from tests.devices.rig.device import write_script
from tests.support.rigs import require_rig

SSH = shutil.which("ssh")


@pytest.fixture
def config(tmp_path, monkeypatch):
    """ssh finds its folder by the account, so it is pointed at this file."""
    require_rig(SSH, "ssh")
    file = tmp_path / ".ssh" / "config"
    file.parent.mkdir()
    write_script(tmp_path / "bin" / "ssh", f'exec {SSH} -F {file} "$@"')
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    return file


def test_comments_tokens_matches_and_includes_are_read(config, tmp_path):
    (tmp_path / "my boards").write_text("Host board\n HostName 192.0.2.1 # the lab's\n Port 2222\n")
    config.write_text(
        f'Include "{tmp_path}/my boards"\n'
        "Match user admin\n IdentityFile %d/keys/%r-%h\n ProxyCommand nc %h %p 100%%\n"
        'Host *\n User everyone\n UserKnownHostsFile "/a folder/known" /other\n'
    )
    plain, admin = (read_settings(SshAddress("board", None, user)) for user in (None, "admin"))
    assert (plain.host, plain.port, plain.user) == ("192.0.2.1", 2222, "everyone")
    assert (plain.proxy_command, admin.proxy_command) == (None, "nc 192.0.2.1 2222 100%")
    assert admin.key_files == (tmp_path / "keys" / "admin-192.0.2.1",)
    assert list(map(str, plain.known_hosts[:2])) == ["/a folder/known", "/other"]


def test_a_faulty_line_is_named(config):
    config.write_text("Host board\n Prot 22\n")
    with pytest.raises(DeviceError, match=r"line 2: Bad configuration option: prot"):
        read_settings(SshAddress("board"))


def test_a_username_never_becomes_a_command(config):
    config.write_text("ProxyCommand ssh -W %h:%p %r@gate\n")
    with pytest.raises(DeviceError, match=r"cannot go into the ProxyCommand|invalid characters"):
        read_settings(SshAddress("board", None, "a*b"))


def test_without_ssh_a_config_is_never_passed_over(config, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert read_settings(SshAddress("board", 23, "me"))[:3] == ("board", 23, "me")
    config.touch()
    with pytest.raises(DeviceError, match="needs OpenSSH's `ssh`"):
        read_settings(SshAddress("board"))


def test_a_proxy_command_is_a_socket_that_ends_with_it():
    with start_proxy("head -c 5") as proxy:
        proxy.settimeout(60)
        proxy.sendall(b"a\0\r\nb")
        assert (proxy.recv(5, socket.MSG_WAITALL), proxy.recv(1)) == (b"a\0\r\nb", b"")
