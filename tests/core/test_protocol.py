import contextlib
import io
import json
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qairt._core.errors import ExecutionError, WorkerLostError
from qairt._protocol import frames as protocol
from qairt._protocol import messages
from qairt._protocol.messages import VERSION, Done, Failure
from qairt._protocol.options import EngineOptions, FileFormat, GraphOptions, OpPackage
from qairt._protocol.shared_memory import SharedMemory
from qairt._targets.process import ProcessChannel
from qairt._targets.worker import Worker
from tests.support.channels import ScriptedChannel
from tests.support.processes import ROOT

SHAPES = st.lists(st.integers(0, 9), max_size=3).map(tuple)
TENSORS = st.builds(messages.Tensor, st.text(), st.text(), SHAPES, st.integers())
MESSAGES = (
    st.builds(Failure, st.text(), st.none() | st.integers(), st.booleans())
    | st.builds(
        messages.RunResult, st.lists(st.none() | TENSORS, max_size=2).map(tuple), st.just(())
    )
    | st.just(Done())
)
BLOBS = st.lists(st.binary(max_size=20) | st.integers(65_000, 66_000).map(bytes), max_size=3)
FRAMES = st.tuples(MESSAGES, BLOBS)


def reader_of(data, step=1 << 30):
    stream = io.BytesIO(data)
    return protocol.FrameReader(lambda buffer: stream.readinto(buffer[:step]))


def frame_of(header, version=VERSION):
    """Written from docs/protocol.md, as another implementation would."""
    text = json.dumps(header).encode()
    return b"QRT" + struct.pack("<BII", version, len(text), 0) + text


@given(st.lists(FRAMES, max_size=3), st.sampled_from([7, 4096, 1 << 20]))
def test_frames_survive_any_division_of_the_stream(frames, step):
    reader = reader_of(
        b"".join(piece for frame in frames for piece in protocol.encode(*frame)), step
    )
    assert [reader.read() for _ in frames] == frames
    with pytest.raises(EOFError):
        reader.read()


@given(st.integers(0, 41), st.binary(min_size=1, max_size=8))
def test_a_damaged_frame_is_refused_or_stays_within_bounds(position, noise):
    (frame,) = protocol.encode(messages.Transfer(7), [b"tensor"])
    damaged = frame[:position] + noise + frame[position + len(noise) :]
    try:
        message, blobs = reader_of(damaged).read(max_blob_bytes=100)
    except (protocol.ProtocolError, EOFError):
        return
    assert isinstance(message, messages.Message)
    assert sum(map(len, blobs)) <= 100


def test_records_come_back_with_their_types():
    options = EngineOptions(
        op_packages=(OpPackage("a.so", "provider"),),
        graphs=(GraphOptions("g", vtcm_mb=0, dlbc=False),),
        provider_options=(("key", "value"),),
        host_cores=(0, 2),
    )
    sent = messages.Load(1, FileFormat.DLC, "m.dlc", options, messages.Libraries("b", "s"))
    received, _ = reader_of(*protocol.encode(sent)).read()
    assert repr(received) == repr(sent)


@pytest.mark.parametrize(
    ("reply", "problem", "version"),
    [
        (frame_of({"type": "Done"}, VERSION + 1), "it speaks another version", VERSION + 1),
        (frame_of({"type": "Shrug"}), "unknown message 'Shrug'", VERSION),
        (frame_of([]), "unknown message None", VERSION),
        (frame_of({"type": "Done", "more": 1}), "Done has no field 'more'", VERSION),
        (frame_of({"type": "Failure"}), "malformed.*'message'", VERSION),
        (frame_of({"type": "Failure", "message": 3}), "found 3 where str was expected", VERSION),
        (frame_of({"type": "Log", "lines": [[10]]}), "malformed", VERSION),
        (frame_of({"type": "Log", "lines": []}) * 2, "sent Log where Done was expected", VERSION),
        (b"".join(protocol.encode(Done(), [b"x"])), "1 bytes where at most 0", VERSION),
        (b"Welcome to the board\n", "Welcome to the board", "named none"),
    ],
)
def test_a_reply_outside_the_protocol_names_both_versions(reply, problem, version):
    worker = Worker(lambda: ScriptedChannel(reply), "the board")
    expected = f"on the board.*{problem}.*version {VERSION}, and the worker {version}. Restart"
    with pytest.raises(WorkerLostError, match=expected):
        worker.request(messages.Free(()), Done, "unload")


@pytest.mark.parametrize(
    ("request_", "problem"),
    [
        (frame_of({"type": "Free", "numbers": []}, VERSION + 1), "another version"),
        (frame_of({"type": "Dance"}), "unknown message 'Dance'"),
        (frame_of({"type": "Free", "numbers": "all"}), "found 'all' where tuple was expected"),
        (frame_of({"type": "Done"}), "the reply Done"),
    ],
)
def test_a_worker_answers_what_it_cannot_read_in_its_own_version(request_, problem):
    with contextlib.closing(ProcessChannel()) as channel:
        channel.write([request_])
        reply, _ = protocol.FrameReader(channel.read_into).read()
    assert reply.unreadable
    assert problem in reply.message
    worker = Worker(lambda: ScriptedChannel(*protocol.encode(reply)))
    with pytest.raises(WorkerLostError, match=f"could not read the request.*{problem}"):
        worker.request(messages.Free(()), Done, "unload")


def test_a_worker_checks_the_size_of_a_buffer_itself():
    worker = Worker(ProcessChannel)
    worker.request(messages.Allocate(1, 8), Done, "allocate")
    with pytest.raises(ExecutionError, match="buffer of 8 bytes was given for a tensor of 9"):
        worker.request(messages.Transfer(1), Done, "write", [bytes(9)])
    worker.stop()


def test_the_specification_has_every_message_and_field():
    page = (ROOT / "docs/protocol.md").read_text(encoding="utf-8")
    assert f"This is version {VERSION}" in page
    records = [kind for kind in vars(messages).values() if hasattr(kind, "_fields")]
    for kind in set(records) - {EngineOptions}:
        (row,) = [line for line in page.splitlines() if line.startswith(f"| `{kind.__name__}` |")]
        assert [field for field in kind._fields if f"`{field}`" not in row] == []


def test_a_login_banner_is_quoted():
    with pytest.raises(protocol.ProtocolError, match="Welcome to the board"):
        reader_of(b"Welcome to the board\n").read()


def test_memory_is_shared_under_a_python_from_conda(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    hosts = SharedMemory(4096)
    workers = SharedMemory(4096, hosts.name)
    hosts.view[:6] = b"tensor"
    assert workers.view[:6] == b"tensor"
