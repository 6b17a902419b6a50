import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qairt._protocol import frames as protocol
from qairt._protocol.shared_memory import SharedMemory

VALUES = st.recursive(
    st.none() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3)
)
BLOBS = st.lists(st.binary(max_size=20) | st.integers(65_000, 66_000).map(bytes), max_size=3)
FRAMES = st.tuples(st.dictionaries(st.text(), VALUES, max_size=3), BLOBS)


def reader_of(data, step=1 << 30):
    stream = io.BytesIO(data)
    return protocol.FrameReader(lambda buffer: stream.readinto(buffer[:step]))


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
    (frame,) = protocol.encode({"op": "run", "id": 7}, [b"tensor"])
    damaged = frame[:position] + noise + frame[position + len(noise) :]
    try:
        header, blobs = reader_of(damaged).read(most_blob_bytes=100)
    except (protocol.ProtocolError, EOFError):
        return
    assert isinstance(header, dict)
    assert sum(map(len, blobs)) <= 100


def test_a_login_banner_is_quoted():
    with pytest.raises(protocol.ProtocolError, match="Welcome to the board"):
        reader_of(b"Welcome to the board\n").read()


def test_memory_is_shared_under_a_python_from_conda(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    hosts = SharedMemory(4096)
    workers = SharedMemory(4096, hosts.name)
    hosts.view[:6] = b"tensor"
    assert workers.view[:6] == b"tensor"
