"""A ProxyCommand as a socket. paramiko's own waits on pipes, which Windows cannot do."""

import contextlib
import socket
import subprocess
import sys
import threading

from qairt._targets.remote.transport import CHUNK_BYTES


def start_proxy(command: str) -> socket.socket:
    """Give a socket that leads through the command, which ends when the socket is closed."""
    child = subprocess.Popen(
        command if sys.platform == "win32" else ["/bin/sh", "-c", f"exec {command}"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
    )
    ours, theirs = socket.socketpair()

    def send() -> None:
        assert child.stdin is not None
        with contextlib.suppress(OSError), theirs, child.stdin:
            while data := theirs.recv(CHUNK_BYTES):
                while data:
                    data = data[child.stdin.write(data) :]
        child.kill()
        child.wait()

    def receive() -> None:
        assert child.stdout is not None
        with contextlib.suppress(OSError), child.stdout:
            while data := child.stdout.read(CHUNK_BYTES):
                theirs.sendall(data)
            theirs.shutdown(socket.SHUT_WR)

    for pump in (send, receive):
        threading.Thread(target=pump, daemon=True).start()
    return ours
