import os
import socket

import pytest

# These tests run only inside a rig's namespaces, where test_rigs.py starts them.
collect_ignore = [] if "QAIRT_TEST_RIG" in os.environ else ["on_rig"]


@pytest.fixture(autouse=True)
def _no_real_devices(monkeypatch, tmp_path):
    """Outside a rig, the user's adb server, ssh keys and agent are out of reach."""
    if "QAIRT_TEST_RIG" in os.environ:
        yield
        return
    for name in (
        "ANDROID_SERIAL",
        "ANDROID_ADB_SERVER_ADDRESS",
        "ADB_SERVER_SOCKET",
        "SSH_AUTH_SOCK",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        monkeypatch.setenv("ANDROID_ADB_SERVER_PORT", str(silent.getsockname()[1]))
        yield
