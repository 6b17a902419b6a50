"""Commands on an adbd without shell v2, which has one stream for all and no exit status.

The device's shell therefore ends the output with a mark, the status and the standard error.
"""

import re
import secrets
import time
from collections.abc import Callable
from shlex import quote

from qairt._targets.remote.adb_protocol import Connection
from qairt._targets.remote.transport import Stream

_MAX_ENDING_BYTES = 64 << 10


class ExecStream(Stream):
    """A command in adb's service `exec`."""

    def __init__(self, open_service: Callable[[str], Connection], command_line: str) -> None:
        super().__init__()
        mark = f"~{secrets.token_hex(8)}"
        script = f'{{ e=$( ({command_line}) 2>&1 >&3 3>&-); printf %s "{mark}$? $e"; }} 3>&1'
        self._socket = open_service(f"exec:sh -c {quote(script)}").socket
        self._mark, self._received = mark.encode(), bytearray()
        self._given = 0
        """How much of `_received` has been handed on."""
        self._is_dialogue = False

    def send(self, data: bytes, seconds: float) -> int:
        self._is_dialogue = True
        self._socket.settimeout(seconds)
        return self._socket.send(data)

    def end_input(self) -> None:
        """Do nothing: only closing the whole stream would."""

    def receive(self, seconds: float) -> bytes:
        deadline = time.monotonic() + seconds
        while not (data := self._take_output()):
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            self._socket.settimeout(left)
            if not (more := self._socket.recv(1 << 16)):
                self._read_ending()
                break
            self._received += more
        return data

    def _take_output(self) -> bytes:
        received, size = self._received, len(self._received)
        if (mark := received.find(self._mark)) >= 0:
            end = mark
            del received[mark + _MAX_ENDING_BYTES :]
        else:
            starts = range(max(size - len(self._mark), 0), size)
            mark = next((at for at in starts if self._mark.startswith(received[at:])), size)
            # What may start the mark is held back, unless the device waits for an answer to it.
            end = size if self._is_dialogue else mark
        data = bytes(received[self._given : end])
        self._given = max(end, self._given) - mark
        del received[:mark]
        return data

    def _read_ending(self) -> None:
        if ending := re.match(rb"(?s)%s([0-9]{1,3}) (.*)" % self._mark, bytes(self._received)):
            self.status = int(ending[1])
            self.keep_errors(ending[2])
        self._received.clear()

    def close(self) -> None:
        self._socket.close()
