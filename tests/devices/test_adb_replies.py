"""The adb client against a scripted server, for what a healthy adbd never says."""

import contextlib
import io
import re
import socket
import socketserver
import struct
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import qairt
from qairt._cli.main import main
from qairt._core.errors import ArgumentError, DeviceError, UnsupportedError
from qairt._targets.remote import adb_protocol as wire
from qairt._targets.remote.adb_exec import ExecStream
from qairt.api._placement import find_target
from qairt.api.configs.device import Device
from tests.support import graphs


def text_reply(status, text):
    return b"%s%04x%s" % (status, len(text), text.encode())


def output(text):
    lines = wire.make_shell_packet(wire.STDOUT, b"qairt-started:1\n" + text)
    return b"OKAY" + lines + wire.make_shell_packet(wire.EXIT, b"\0")


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        while size := self.rfile.read(4):
            request = self.rfile.read(int(size, 16)).decode()
            self.server.requests.append(request)
            if request == "host:devices-l":
                self.wfile.write(text_reply(b"OKAY", self.server.listing))
            elif request.endswith(":features"):
                self.wfile.write(text_reply(b"OKAY", "cmd,shell_v2"))
            elif request.startswith("host:transport:"):
                self.wfile.write(b"OKAY")
            else:
                with contextlib.suppress(OSError):
                    self.wfile.write(self.server.reply)
                    self.rfile.read()
                return


@pytest.fixture
def start_server():
    with contextlib.ExitStack() as stack:

        def start(listing, host="127.0.0.1"):
            server = stack.enter_context(socketserver.ThreadingTCPServer((host, 0), Handler))
            server.daemon_threads, server.port = True, server.server_address[1]
            server.listing, server.requests, server.reply = listing, [], output(b"chip=SM8650\n")
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start


@pytest.fixture
def server(start_server, monkeypatch):
    server = start_server("abc   device usb:1-1 product:p model:Pixel_9 transport_id:1\n")
    monkeypatch.setenv("ANDROID_ADB_SERVER_PORT", str(server.port))
    monkeypatch.setenv("QAIRT_DEVICE_TIMEOUT", "5")
    return server


def android(identifier=None):
    return Device(type="ANDROID", identifier=identifier)


def test_the_only_device_is_chosen_and_named(server):
    assert android().get_chipset() == "SM8650"
    assert find_target(android()).device.label == "abc"


def test_several_devices_are_listed_until_one_is_named(server, monkeypatch):
    server.listing = "abc device\ndef device\n"
    with pytest.raises(DeviceError, match=r"several devices: 'abc', 'def'.*ANDROID_SERIAL"):
        android().get_chipset()
    monkeypatch.setenv("ANDROID_SERIAL", "def")
    android().get_chipset()
    android("abc").get_chipset()
    chosen = [request for request in server.requests if request.startswith("host:transport")]
    assert chosen == ["host:transport:def", "host:transport:abc"]


@pytest.mark.parametrize(
    ("listing", "message"),
    [
        ("", "sees no device 'abc'; the server at .* has none"),
        ("abc  unauthorized usb:1-1\n", "unauthorized. Unlock it and accept"),
        ("abc  offline\n", "offline. Plug it in again"),
        ("abc  no permissions (user in plugdev group); see [x] usb:1\n", "udev rule"),
        ("abc  recovery\n", "recovery. Boot it normally"),
    ],
)
def test_a_device_that_is_not_ready_is_explained_and_later_works(server, listing, message):
    server.listing = listing
    with pytest.raises(DeviceError, match=message):
        android("abc").get_chipset()
    server.listing = "abc device\n"
    assert android("abc").get_chipset() == "SM8650"


def test_a_port_is_the_servers_unless_a_serial_includes_it(server, start_server):
    other = start_server("abc device\nphone device\n")
    server.listing = f"phone:{other.port} device\n"
    android(f"phone:{other.port}").get_chipset()
    assert f"host:transport:phone:{other.port}" in server.requests
    assert not other.requests
    android(f"abc:{other.port}").get_chipset()
    android(f"phone@127.0.0.1:{other.port}").get_chipset()
    assert {"host:transport:abc", "host:transport:phone"} <= set(other.requests)


def test_an_address_that_is_not_connected_is_not_taken_for_a_server(server, start_server):
    other = start_server("")
    with pytest.raises(DeviceError, match=f"Run `adb connect 127.0.0.1:{other.port}`"):
        android(f"127.0.0.1:{other.port}").get_chipset()
    assert not other.requests


def test_qairt_devices_lists_every_state(start_server, capsys):
    other = start_server("abc device model:Pixel_9\ndef unauthorized usb:1\n")
    with pytest.raises(SystemExit, match="0"):
        main(["devices", "--server", f"127.0.0.1:{other.port}"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert rows == [["abc", "device", "Pixel_9", "SM8650"], ["def", "unauthorized"]]


@pytest.mark.parametrize("socket_form", ["tcp:{}", "tcp:localhost:{}", None])
def test_adbs_other_variables_locate_the_server(server, start_server, monkeypatch, socket_form):
    other = start_server("abc device\n", "127.0.0.1" if socket_form else "127.0.0.2")
    monkeypatch.setenv("ANDROID_ADB_SERVER_ADDRESS", "127.0.0.2")
    if socket_form:
        monkeypatch.setenv("ADB_SERVER_SOCKET", socket_form.format(other.port))
    else:
        monkeypatch.setenv("ANDROID_ADB_SERVER_PORT", str(other.port))
    android("abc").get_chipset()
    assert (server.requests, "host:transport:abc" in other.requests) == ([], True)


def test_a_server_that_is_not_on_tcp_is_refused(monkeypatch):
    monkeypatch.setenv("ADB_SERVER_SOCKET", "localabstract:adb")
    with pytest.raises(ArgumentError, match="Give tcp:HOST:PORT"):
        android("abc").get_chipset()


def test_a_phone_whose_chip_is_unknown_is_not_taken_for_another(server, tmp_path, monkeypatch):
    (tmp_path / "lib" / "aarch64-android").mkdir(parents=True)
    monkeypatch.setenv("QAIRT_SDK_ROOT", str(tmp_path))
    server.reply = output(b"machine=aarch64\nchip=\nchip=Snapdragon\nchip=lahaina\n")
    with pytest.raises(UnsupportedError, match=r"NPU of abc is unknown: .* 'lahaina'"):
        qairt.convert(graphs.conv())(
            graphs.normal(1, 3, 8, 8), backend="HTP", device=android("abc")
        )


def test_no_server_is_an_error_and_none_is_started():
    with pytest.raises(DeviceError, match=r"No adb server answers .*`adb start-server`"):
        android("abc").get_chipset()


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (text_reply(b"FAIL", "closed"), "refused to open .shell"),
        (b"HTTP/1.1 400", "answered b'HTTP'"),
        (b"OKAY" + struct.pack("<BI", wire.STDOUT, 2**32 - 1), "malformed packet"),
        (
            output(b"")[:-6] + wire.make_shell_packet(wire.STDOUT, b"x" * 600_000) * 2,
            "sent more than",
        ),
        (b"OKAY" + wire.make_shell_packet(wire.EXIT, b"\1"), "did not run a shell command"),
    ],
    ids=["refused", "not adb", "huge packet", "endless output", "no shell"],
)
def test_bad_replies_are_errors(server, reply, message):
    server.reply = reply
    with pytest.raises(DeviceError, match=message):
        android("abc").get_chipset()


def test_a_devices_text_cannot_drive_the_terminal(server):
    server.reply = output(b"chip=\x1b[2Jodd\x07\n")
    assert android("abc").get_chipset() == "[2Jodd"


def test_a_pulled_file_is_bounded(server):
    server.reply = b"OKAY" + (struct.pack("<4sI", b"DATA", 4096) + bytes(4096)) * 3
    with pytest.raises(DeviceError, match="more than the 5,000 bytes expected of /x"):
        list(find_target(android("abc")).device.transport.download("/x", 5000))


@contextlib.contextmanager
def connection_that_received(data):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)
        yield wire.Connection(ours)


words = st.sampled_from([b"OKAY", b"FAIL", b"DATA", b"DONE", b"0002", b"\2\0\0\0", b"\xff" * 4])
replies = st.lists(words | st.binary(max_size=6), max_size=8).map(b"".join)
packets = st.lists(st.tuples(st.sampled_from([wire.STDOUT, wire.STDERR]), st.binary()), max_size=6)


@given(replies)
def test_any_reply_is_understood_or_refused(reply):
    for read, accepted in [
        (lambda connection: connection.request("host:version"), (b"OKAY",)),
        (lambda connection: connection.push([b"x"], "/x", 0), (b"OKAY",)),
        (lambda connection: list(connection.pull("/x")), (b"DATA", b"DONE")),
    ]:
        with (
            connection_that_received(reply) as connection,
            contextlib.suppress(ConnectionError, wire.RefusedError),
        ):
            read(connection)
            assert reply.startswith(accepted)


class Pieces:
    """A socket that has received the output of a command in pieces."""

    def __init__(self, service, printed, step):
        mark = re.search(r"~[0-9a-f]{16}", service)[0].encode()
        self.socket, self._data, self._step = self, io.BytesIO(printed + mark + b"7 oh\nno"), step

    def settimeout(self, seconds):
        pass

    def send(self, data):
        return len(data)

    def recv(self, size):
        return self._data.read(self._step)


@given(
    st.lists(st.sampled_from([b"~", b"~0", b"\n"]) | st.binary()), st.integers(1, 40), st.booleans()
)
def test_without_shell_v2_the_status_is_found_however_it_arrives(parts, step, is_dialogue):
    printed = b"".join(parts)
    stream = ExecStream(lambda service: Pieces(service, printed, step), "true")
    if is_dialogue:
        stream.send(b"request", 1)
    taken = b"".join(iter(lambda: stream.receive(60), b""))
    assert (stream.status, stream.errors) == (7, b"oh\nno")
    assert taken.startswith(printed) if is_dialogue else taken == printed


@given(packets, st.integers(1, 9))
def test_shell_packets_are_whole_however_they_arrive(sent, step):
    stream = b"".join(wire.make_shell_packet(*packet) for packet in sent)
    received, taken = bytearray(), []
    for start in range(0, len(stream), step):
        received += stream[start : start + step]
        while packet := wire.take_shell_packet(received):
            taken.append(packet)
    assert (taken, received) == (sent, b"")


@given(
    st.from_regex(r"[\w.:-]{1,30}( \(2\))?", fullmatch=True),
    st.sampled_from(["device", "offline", "unauthorized", "no permissions"]),
    st.text(),
)
def test_a_listed_device_is_found_among_any_other_lines(serial, state, noise):
    listing = f"{noise}\n{serial:22} {state} usb:1 model:M device:d\n"
    assert wire.parse_devices(listing)[-1] == (serial, state, "M")
