import contextlib
import logging
import multiprocessing
import os
import subprocess
import traceback

import paramiko
import pytest

import qairt
from qairt._core.errors import DeviceError
from qairt._targets.remote.address import SshAddress
from qairt._targets.remote.powershell import PowerShell
from qairt._targets.remote.ssh import SshTransport
from qairt.api._placement import find_target
from qairt.api.configs.device import DeviceCredentials
from tests.devices.rig.device import CHIPSET, LOGIN

pytestmark = pytest.mark.usefixtures("unmet")


def chipset(identifier=LOGIN, **credentials):
    login = DeviceCredentials(**credentials) if credentials else None
    return qairt.Device(type="X86_64_LINUX", identifier=identifier, credentials=login).get_chipset()


def keygen(*arguments):
    subprocess.run(["ssh-keygen", "-q", *arguments], check=True, capture_output=True)


@pytest.fixture
def key(rig):
    return rig.folder / "user_key"


@pytest.fixture
def known_hosts(rig):
    return rig.folder / ".ssh" / "known_hosts"


def test_a_wrong_password_is_refused_unseen_and_the_right_one_works(rig, caplog):
    with caplog.at_level(logging.DEBUG), pytest.raises(DeviceError) as caught:
        chipset(LOGIN.replace("@", ":not-it@"))
    assert "refused the login of 'rig' with the password" in str(caught.value)
    assert "not-it" not in "".join(traceback.format_exception_only(caught.value)) + caplog.text
    assert chipset(LOGIN.replace("@", f":{rig.password}@")) == CHIPSET


def test_the_agent_is_asked(rig, key, monkeypatch):
    with pytest.raises(DeviceError, match="refused the login of 'rig' with any key of ssh-agent"):
        chipset()
    monkeypatch.setenv("SSH_AUTH_SOCK", str(rig.folder / "agent"))
    command = ["ssh-agent", "-D", "-a", os.environ["SSH_AUTH_SOCK"]]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as agent:
        try:
            agent.stdout.readline()
            subprocess.run(["ssh-add", "-q", key], check=True)
            assert chipset() == CHIPSET
        finally:
            agent.terminate()


def test_a_password_unlocks_a_key(key, tmp_path):
    locked = tmp_path / "locked"
    locked.touch(0o600)
    locked.write_bytes(key.read_bytes())
    keygen("-p", "-a", "1", "-N", "pass phrase", "-f", locked)
    assert chipset(key_file=locked, password="pass phrase") == CHIPSET
    with pytest.raises(DeviceError, match="does not exist"):
        chipset(key_file=tmp_path / "absent")


@pytest.mark.parametrize("host", ["board", "behind", "proxied"])
def test_ssh_config_gives_host_port_user_key_and_jumps(rig, key, host):
    (rig.folder / ".ssh" / "config").write_text(
        "Host behind\n ProxyJump board\n"
        "Host proxied\n ProxyCommand ssh -F /dev/null -o BatchMode=yes "
        f"-o UserKnownHostsFile={rig.folder}/known_hosts -i {key} -W %h:%p ssh://{LOGIN}\n"
        "Host board behind proxied\n"
        f" HostName 127.0.0.1\n Port 12222\n User rig\n IdentityFile {key}\n"
    )
    assert chipset(host) == CHIPSET


def test_a_changed_host_key_is_refused_until_it_is_recorded(rig, key, known_hosts):
    right = known_hosts.read_text()
    known_hosts.write_text(f"[127.0.0.1]:12222 {key.with_suffix('.pub').read_text()}")
    with pytest.raises(DeviceError, match=r"has changed.*ssh-keygen -R '\[127.0.0.1\]:12222'"):
        chipset(key_file=key)
    known_hosts.write_text(f"@revoked {right}{right}")
    with pytest.raises(DeviceError, match="revoked"):
        chipset(key_file=key)
    known_hosts.write_text(right)
    keygen("-H", "-f", known_hosts)
    known_hosts.write_text(f"@cert-authority * ssh-rsa AAAA\nnonsense\n{known_hosts.read_text()}")
    assert chipset(key_file=key) == CHIPSET


def test_an_unknown_host_key_needs_a_decision(rig, key, known_hosts):
    known_hosts.unlink()
    with pytest.raises(DeviceError, match=r"is not in .*`ssh -p 12222 rig@127.0.0.1`"):
        chipset(key_file=key)
    assert chipset(key_file=key, check_host_key=False) == CHIPSET
    assert not known_hosts.exists()
    known_hosts.with_name("config").write_text("StrictHostKeyChecking accept-new\n")
    assert chipset(key_file=key) == CHIPSET
    assert paramiko.HostKeys(str(known_hosts)).lookup("[127.0.0.1]:12222")


def test_a_closed_port_is_explained():
    with pytest.raises(DeviceError, match=r"Cannot reach rig@127\.0\.0\.1:12223 over ssh"):
        chipset("rig@127.0.0.1:12223")


def test_a_logins_greeting_is_skipped(rig, conv, x):
    greeting = rig.folder / "home" / ".ssh" / "rc"
    greeting.parent.mkdir(exist_ok=True)
    greeting.write_text("echo Welcome to the board\n")
    try:
        assert conv(x, device=rig.with_python).run.device == LOGIN
    finally:
        greeting.unlink()


def test_more_commands_than_one_connection_allows(rig):
    transport = find_target(rig.with_python).device.transport
    with contextlib.ExitStack() as running:
        for _ in range(11):
            running.enter_context(contextlib.closing(transport.start("cat")))
        assert transport.run("echo also").output == b"also\n"


def test_a_forked_child_logs_in_for_itself(rig):
    transport = find_target(rig.with_python).device.transport
    transport.run("")
    child = multiprocessing.get_context("fork").Process(target=transport.run, args=["", 30])
    child.start()
    child.join()
    assert (child.exitcode, transport.run("echo parent").output) == (0, b"parent\n")


def test_files_for_windows_travel_by_sftp(rig, key):
    transport = SshTransport(
        SshAddress("127.0.0.1", 12222, "rig", None, str(key)), PowerShell(), 60
    )
    content, path = os.urandom(2_000_000), str(rig.scratch / "by sftp")
    transport.upload([content], path)
    assert b"".join(transport.download(path, len(content))) == content
    with pytest.raises(DeviceError, match="Could not read"):
        list(transport.download(f"{path} absent", 10))
    small = rig.folder / "data" / "small" / "large"
    with pytest.raises(DeviceError, match="Could not write"):
        transport.upload([content], str(small))
    small.unlink()


def test_qnx_is_asked_for_its_release(rig):
    rig.stand_in("uname", "case $1 in -s) echo QNX;; -r) echo 7.1.0;; *) echo SA8295P_ADP;; esac")
    assert "has no lib/aarch64-qnx710 or" in find_target(rig.without_python).describe()["libraries"]
