import contextlib
import importlib
import logging
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from qairt._core.errors import ArgumentError
from qairt.api._placement import find_target
from qairt.api.configs.device import (
    Device,
    DeviceCredentials,
    DeviceInterface,
    DevicePlatformType,
    RemoteDeviceIdentifier,
    log_device_output,
    split_adb_target,
    split_login_identifier,
)
from qairt.api.tools import parse_device

SECRET = "hunter2"
names = st.from_regex(r"[A-Za-z0-9][\w.-]{0,12}", fullmatch=True).filter(str.isascii)
hosts = names | st.ip_addresses().map(str)
ports = st.none() | st.integers(1, 65535)
identifier_like = st.text(alphabet="ab1.:@[]/ \n²", max_size=16) | st.text()


def server_text(host, port):
    return (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("a1234bc", ("a1234bc", None, None)),
        ("a:5555", ("a", None, 5555)),
        ("a1234bc@lab", ("a1234bc", "lab", None)),
        ("a1234bc@lab:5037", ("a1234bc", "lab", 5037)),
        ("10.0.0.7:5555@lab:5037", ("10.0.0.7:5555", "lab", 5037)),
        ("a@b@[::1]:9", ("a@b", "::1", 9)),
    ],
)
def test_adb_identifiers_split(text, parts):
    assert split_adb_target(text) == parts


@pytest.mark.parametrize("text", ["", " ", "@host", "a@", "a:x", "a:0", "a@h:65536", ":1", None])
def test_bad_adb_identifiers_are_refused(text):
    with pytest.raises(ValueError, match=r"serial\[@host\]\[:port\]"):
        split_adb_target(text)


@pytest.mark.parametrize("text", ["host", "@host", ":pw@host", "u@", "u@h:x", "u@-oProxy", "u@h h"])
def test_bad_logins_are_refused(text):
    with pytest.raises(ValueError, match=r"username\[:password\]@hostname"):
        split_login_identifier(text)


@given(names, hosts, ports)
def test_adb_parts_survive_the_text_form(serial, host, port):
    assert split_adb_target(f"{serial}@{server_text(host, port)}") == (serial, host, port)


@given(names, st.none() | st.text(min_size=1), hosts, ports)
def test_login_parts_survive_the_text_form(user, password, host, port):
    text = f"{user}{'' if password is None else ':' + password}@{server_text(host, port)}"
    assert split_login_identifier(text) == (user, password, host, port)
    device = Device(type="QNX", identifier=text)
    assert device.identifier == f"{user}@{server_text(host, port)}"
    assert device.credentials.password == password


@given(identifier_like, st.sampled_from(DevicePlatformType))
def test_any_text_is_a_device_or_a_value_error(text, platform):
    with contextlib.suppress(ValidationError):
        device = Device(type=platform, identifier=text)
        assert Device(**device.model_dump()).info.model_dump() == device.info.model_dump()
    with contextlib.suppress(ArgumentError):
        assert parse_device(text).info.transport in ("adb", "ssh")


@pytest.mark.parametrize(
    ("platform", "identifier", "transport"),
    [
        ("ANDROID", None, "adb"),
        ("ANDROID", "10.0.0.7:5555@lab", "adb"),
        ("LINUX_EMBEDDED", "serial@lab:5037", "adb"),
        ("LINUX_EMBEDDED", "10.0.0.7:5555@lab", "adb"),
        ("LINUX_EMBEDDED", "root:1234@board", "ssh"),
        ("LINUX_EMBEDDED", "ssh://board", "ssh"),
        ("WOS", RemoteDeviceIdentifier(hostname="laptop"), "ssh"),
        ("X86_64_LINUX", "me@server", "ssh"),
        ("X86_64_LINUX", None, "local"),
    ],
)
def test_type_and_identifier_choose_the_transport(platform, identifier, transport):
    assert Device(type=platform, identifier=identifier).info.transport == transport


@pytest.mark.parametrize("platform", ["QNX", "LINUX_EMBEDDED", "WOS"])
def test_a_password_shows_nowhere(platform):
    device = Device(type=platform, identifier="root@board", credentials={"username": "root"})
    device.identifier = f"root:{SECRET}@board:2222"
    shown = [device, device.info, device.model_dump(), device.model_dump_json(), dict(device)]
    assert SECRET not in repr([*shown, find_target(device).label, str(device)])
    assert pickle.loads(pickle.dumps(device)).credentials.password == SECRET


@pytest.mark.parametrize(
    "fields",
    [
        {"type": "QNX", "identifier": f"root:{SECRET}@board:port"},
        {"type": "QNX", "identifier": f"root:{SECRET}"},
        {"type": "ANDROID", "identifier": f"root:{SECRET}@board"},
        {"type": "no such type", "identifier": f"root:{SECRET}@board"},
        {"identifier": f"root:{SECRET}@board"},
        {"type": "QNX", "identifier": f"root:{SECRET}@board", "host": "x"},
        {"type": "QNX", "identifier": f"root:{SECRET}@board", "credentials": {"password": "other"}},
        {"type": "QNX", "credentials": {"password": SECRET}},
        {"type": "QNX", "identifier": "board", "credentials": {"password": [SECRET]}},
    ],
)
def test_a_password_shows_in_no_validation_error(fields):
    with pytest.raises(ValidationError) as caught:
        Device(**fields)
    error = caught.value
    assert SECRET not in f"{error} {error!r} {error.errors()} {error.json()} {error.__context__}"


def test_credentials_given_to_one_device_are_not_changed():
    credentials = DeviceCredentials(key_file="key")
    Device(type="QNX", identifier=f"root:{SECRET}@board", credentials=credentials)
    assert credentials == DeviceCredentials(key_file="key")


def test_equal_devices_share_a_target_and_this_machine_is_the_local_one():
    first, second = (Device(type="QNX", identifier="root@board") for _ in range(2))
    assert find_target(first) is find_target(second)
    assert find_target(Device(type="X86_64_LINUX")).is_local
    for platform in ("WOS", "X86_64_WINDOWS_MSVC", "QNX"):
        with pytest.raises(ArgumentError, match="is this machine, which is Linux"):
            find_target(Device(type=platform))


@pytest.mark.parametrize(
    ("text", "platform", "transport", "label"),
    [
        ("a1234bc", "ANDROID", "adb", "a1234bc"),
        ("10.0.0.7:5555", "ANDROID", "adb", "10.0.0.7:5555"),
        ("android", "ANDROID", "adb", "adb"),
        ("android:a1@lab:5037", "ANDROID", "adb", "a1@lab:5037"),
        ("linux:a1234bc", "LINUX_EMBEDDED", "adb", "a1234bc"),
        ("root@board:2222", "LINUX_EMBEDDED", "ssh", "root@board:2222"),
        ("ssh://board", "LINUX_EMBEDDED", "ssh", "board"),
        (f"qnx:root:{SECRET}@car", "QNX", "ssh", "root@car"),
        ("wos:me@laptop", "WOS", "ssh", "me@laptop"),
    ],
)
def test_the_device_flag(text, platform, transport, label):
    device = parse_device(text)
    assert (device.type.name, device.info.transport) == (platform, transport)
    assert find_target(device).label == label


@pytest.mark.parametrize(
    "variable", ["ANDROID_ADB_SERVER_PORT=x", "QAIRT_DEVICE_TIMEOUT=0", "QAIRT_DEVICE_TIMEOUT=nan"]
)
def test_a_bad_variable_is_named(variable, monkeypatch):
    name, value = variable.split("=")
    monkeypatch.setenv(name, value)
    with pytest.raises(ArgumentError, match=f"{name} is '{value}'"):
        find_target(Device(type="ANDROID"))


def test_log_device_output_logs_lines_and_survives_a_lost_device(caplog):
    class Recorded:
        def get_log(self, **kwargs):
            return f"100%s\n{kwargs}".encode()

    logger = logging.getLogger("test")
    with caplog.at_level(logging.DEBUG, "test"):
        log_device_output(None, logger)
        log_device_output(Recorded(), logger, max_lines=2)
        log_device_output(Device(type="ANDROID"), logger)
    assert caplog.messages[:2] == ["100%s", "{'max_lines': 2}"]
    assert "log could not be read: No adb server answers" in caplog.messages[2]
    assert isinstance(Device(type="ANDROID"), DeviceInterface)


@pytest.mark.parametrize(
    ("module", "names", "ours"),
    [
        ("modules.api", "OpPackageIdentifier ProfilingLevel ProfilingOption", "_profiling"),
        ("modules.api.definitions.common", "ProfilingData", "_profiling"),
        (
            "utilities.devices.api.device_definitions",
            "DeviceCredentials DeviceInfo DevicePlatformType RemoteDeviceIdentifier SocDetails",
            "device",
        ),
        ("utilities.devices.api.device_interface", "DeviceInterface", "device"),
    ],
)
def test_qualcomms_import_paths_give_our_types(module, names, ours):
    theirs = importlib.import_module(f"qti.aisw.tools.core.{module}")
    ours = importlib.import_module(f"qairt.api.configs.{ours}")
    assert all(getattr(theirs, name) is getattr(ours, name) for name in names.split())
