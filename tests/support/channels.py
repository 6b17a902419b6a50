"""A stand-in for a worker's stream."""

import contextlib
import io

from qairt._targets.interface import Channel


class ScriptedChannel(Channel):
    """Gives these bytes, whatever it is asked."""

    def __init__(self, replies):
        self._replies = io.BytesIO(replies)

    def write(self, pieces):
        pass

    def read_into(self, buffer):
        return self._replies.readinto(buffer)

    def limit_time(self, seconds):
        return contextlib.nullcontext()

    def take_log(self):
        return ""

    def close(self):
        return "was stopped"
