"""Fuzzes the parsers with atheris. A finding is any exception that a parser does not promise.

    .venv/bin/uv pip install --python .venv atheris
    .venv/bin/python -m scripts.fuzz [--seconds 30] [TARGET ...]

Each target starts from a valid example. Inputs that fail are written to build/fuzz/.
"""

import argparse
import contextlib
import io
import json
import socket
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import atheris
import numpy as np
from pydantic import ValidationError

with atheris.instrument_imports(include=["qairt"]):
    import qairt
    from qairt._core.tensors import TensorSpec
    from qairt._formats import manifest
    from qairt._formats.encodings import read_encodings
    from qairt._formats.input_list import read_input_list
    from qairt._protocol import frames, messages
    from qairt._targets.remote import adb_protocol
    from qairt.api._backend_json import read_config_fields
    from qairt.api.configs.device import soc_details_from_str, split_adb_target

ROOT = Path(__file__).parents[1]
SCRATCH = tempfile.TemporaryDirectory()


def as_file(data: bytes, name: str) -> Path:
    (path := Path(SCRATCH.name, name)).write_bytes(data)
    return path


def input_list(data: bytes) -> None:
    as_file(bytes(16), "a.raw")
    inputs = [TensorSpec(name, (1, 4), np.dtype(np.float32)) for name in ("x", "y")]
    # With no separator in it, a path cannot leave the scratch folder.
    list(read_input_list(as_file(data.replace(b"/", b"").replace(b"\\", b""), "list"), inputs, {}))


def soc_spec(data: bytes) -> None:
    soc_details_from_str(data.decode(errors="replace"))


def identifier(data: bytes) -> None:
    text = data.decode(errors="replace")
    for platform in qairt.DevicePlatformType:
        with contextlib.suppress(ValidationError):
            repr(qairt.Device(type=platform, identifier=text).info)
    split_adb_target(text)


def backend_json(data: bytes) -> None:
    read_config_fields(as_file(data.replace(b"/", b""), "config.json"))


def encodings(data: bytes) -> None:
    read_encodings(as_file(data, "model.encodings"))


def manifests(data: bytes) -> None:
    text = data.decode(errors="replace")
    # Sealed again, or no change would get past the checksum.
    with contextlib.suppress(ValueError, TypeError, AttributeError, RecursionError):
        fields = json.loads(text)
        fields.pop("manifest_sha256", None)
        text = json.dumps(fields | {"manifest_sha256": manifest._digest(fields)})
    manifest.Manifest.from_text(text, "fuzzed")


def worker_frames(data: bytes) -> None:
    reader = frames.FrameReader(io.BytesIO(data).readinto)
    with contextlib.suppress(frames.ProtocolError, EOFError):
        while True:
            reader.read(max_blob_bytes=1 << 16)


def adb_replies(data: bytes) -> None:
    adb_protocol.parse_devices(data.decode(errors="replace"))
    with contextlib.suppress(ConnectionError):
        received = bytearray(data)
        while adb_protocol.take_shell_packet(received):
            pass
    for read in (lambda c: (c.request("host:devices"), c.read_text()), lambda c: list(c.pull("f"))):
        ours, theirs = socket.socketpair()
        with ours, theirs, contextlib.suppress(ConnectionError, adb_protocol.RefusedError):
            theirs.sendall(data)
            theirs.shutdown(socket.SHUT_WR)
            read(adb_protocol.Connection(ours))


_ENCODING = {"bitwidth": 8, "dtype": "int", "is_symmetric": "False", "offset": -3, "scale": 0.1}
EXAMPLES = {
    input_list: [b"%out\nx:=a.raw y:=a.raw\r\n'a.raw'\ta.raw # note\n"],
    soc_spec: [b"chipset:SM8550;dsp_arch:v73;soc_model:43|57;cores:1"],
    identifier: [b"user:secret@host:22", b"a1234bc@[::1]:5037"],
    backend_json: [
        b'{"graphs": [{"graph_names": ["g"], "O": 3.0, "vtcm_mb": "8"}], "memory": {},'
        b' "devices": [{"soc_id": 43, "cores": [{"perf_profile": "burst"}]}]}',
        b"context_configs:\n  context_priority: high\ncontext: [{weight_sharing_enabled: true}]\n",
    ],
    encodings: [
        json.dumps({"version": "0.6.1", "activation_encodings": {"x": [_ENCODING]}}).encode(),
        b'{"version": "1.0.0", "activation_encodings": [], "param_encodings": [{"name": "w",'
        b' "bw": 8, "dtype": "INT", "enc_type": "PER_CHANNEL", "scale": [0.1, 0.2],'
        b' "offset": [-128, -128]}]}',
    ],
    manifests: [(ROOT / "tests/release/stored/format_1.bin.json").read_bytes()],
    worker_frames: frames.encode(
        messages.RunResult((messages.Tensor("y", "uint8", (4,), 4), None)), [b"data"]
    ),
    adb_replies: [b"OKAY0014serial device model:M\n", b"DATA\2\0\0\0hiDONE\0\0\0\0"],
}
TARGETS = {target.__name__: target for target in EXAMPLES}


def fuzz(name: str, seconds: int) -> None:
    def attempt(data: bytes) -> None:
        with contextlib.suppress(qairt.QairtError):
            TARGETS[name](data)

    warnings.simplefilter("ignore", qairt.QairtWarning)
    corpus = ROOT / "build" / "fuzz" / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, example in enumerate(EXAMPLES[TARGETS[name]]):
        (corpus / f"example-{number}").write_bytes(example)
    limits = [f"-max_total_time={seconds}", "-timeout=10", "-max_len=8192", "-verbosity=0"]
    atheris.Setup([name, str(corpus), f"-artifact_prefix={corpus}-", *limits], attempt)
    atheris.Fuzz()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=30, help="for each target")
    arguments = parser.parse_args()
    if len(arguments.targets) == 1:
        fuzz(arguments.targets[0], arguments.seconds)
    # atheris ends the process, so each target gets its own.
    command = [sys.executable, "-m", "scripts.fuzz", f"--seconds={arguments.seconds}"]
    statuses = {
        name: subprocess.run([*command, name], check=False).returncode
        for name in arguments.targets or TARGETS
    }
    print("Findings in:", [name for name, status in statuses.items() if status] or "none")
    return max(statuses.values())


if __name__ == "__main__":
    sys.exit(main())
