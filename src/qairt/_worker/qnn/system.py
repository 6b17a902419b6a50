"""QNN's System library, which reads context binaries and DLCs."""

import contextlib
import ctypes
import functools
import mmap
import os
import re
import sys
from collections.abc import Iterator
from ctypes import byref, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

from ..._protocol.messages import Description, EngineError, GraphDescription, ProfileEvent
from ..._protocol.shared_memory import get_address
from . import abi, log

_SLOTS = {
    "contextCreate": 0,
    "getMetaData": 2,
    "contextFree": 3,
    "logCreate": 5,
    "dlcCreateFromBinary": 9,
    "dlcComposeGraphs": 10,
    "dlcFree": 12,
    "dlcGetRecordsByType": 17,
    "dlcReadRecordDataMemoryMapped": 19,
}
_HTP_RECORD = 7
# The minor version of the System API in SDK 2.51, where the two slots for records were confirmed.
_RECORDS_SINCE = 15


@contextlib.contextmanager
def map_binary(path: str, mapped: bool) -> Iterator[tuple[int, int]]:
    """The address and size of a file's bytes."""
    with _map_file(path, mapped) as memory:
        yield get_address(memory), len(memory)


def _map_file(path: str, mapped: bool) -> mmap.mmap:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - pathlib is slow to import.
        size = os.fstat(file.fileno()).st_size
        if not size:
            raise EngineError("the file is empty")
        # Anonymous memory, unlike the heap's, goes back to the system at once.
        memory = mmap.mmap(file.fileno() if mapped else -1, size, access=mmap.ACCESS_COPY)
        while not mapped and file.tell() < size:
            with memoryview(memory)[file.tell() :] as rest:
                if not file.readinto(rest):
                    raise EngineError("the file shrank while it was read")
    return memory


class OpenDlc(NamedTuple):
    """A DLC's handle, and the mapped file that the library reads through it."""

    handle: c_void_p
    memory: mmap.mmap

    def release_pages(self) -> None:
        """Give back the memory of what has been read. A later read fetches it again."""
        if sys.platform != "win32":
            self.memory.madvise(mmap.MADV_DONTNEED)


def describe_graph(graph: abi.GraphInfo) -> GraphDescription:
    settings, spill_fill_bytes = {}, 0
    if graph.version >= 3 and graph.settings and graph.settings_size >= 40:
        spill_fill_bytes = abi.read("Q", graph.settings + 8)
        settings = {
            "vtcm_mb": abi.read("I", graph.settings + 16) >> 20,
            "optimization_level": abi.read("I", graph.settings + 20),
            "hvx_threads": abi.read("Q", graph.settings + 32),
        }
    inputs = tuple(map(abi.read_tensor, graph.inputs[: graph.input_count]))
    outputs = tuple(map(abi.read_tensor, graph.outputs[: graph.output_count]))
    name = abi.decode(graph.name)
    return GraphDescription(name, inputs, outputs, settings, spill_fill_bytes=spill_fill_bytes)


class Context(NamedTuple):
    """A QNN context whose graphs are ready to run."""

    handle: c_void_p
    graphs: list[GraphDescription]
    graph_handles: dict[str, c_void_p]
    events: list[ProfileEvent]


class System:
    """A loaded System library."""

    def __init__(self, path: str) -> None:
        self._provider = abi.Provider(path, "QnnSystemInterface_getProviders", table_offset=32)

    def find_function(self, name: str) -> int:
        address: int = abi.read("Q", self._provider.table + 8 * _SLOTS[name])
        if not address:
            raise EngineError(f"{self._provider.path} is too old to have {name}", unavailable=True)
        return address

    def call(self, name: str, *arguments: object) -> None:
        self.check(name, abi.wrap_function(self.find_function(name), len(arguments))(*arguments))

    @staticmethod
    def check(name: str, status: int) -> None:
        if status:
            code = status & 0xFFFF
            raise EngineError(f"{name} failed with QNN error {code}{log.take_errors()}", code)

    @functools.cached_property
    def _log(self) -> c_void_p:
        handle = c_void_p()
        self.call("logCreate", log.callback, log.ERROR, byref(handle))
        return handle

    @contextlib.contextmanager
    def open_dlc(self, path: str) -> Iterator[OpenDlc]:
        """Map the file here: the library would keep its pages, and refuse some Windows paths."""
        dlc = c_void_p()
        log.errors.clear()
        with _map_file(path, mapped=True) as memory:
            self.call(
                "dlcCreateFromBinary", self._log, get_address(memory), len(memory), byref(dlc)
            )
            try:
                yield OpenDlc(dlc, memory)
            finally:
                self.call("dlcFree", dlc)

    def describe(self, address: int, size: int) -> Description:
        """A context binary's backend, SDK, chips and graphs."""
        try:
            return self._describe_one(address, size)
        except EngineError:
            described = self._describe_records(address, size)
            if len(described) < 2:
                raise
        others = tuple((each.soc_model or 0, each.arch or 0) for each in described[1:])
        return described[0]._replace(other_chips=others)

    def _describe_records(self, address: int, size: int) -> list[Description]:
        """Describe what is in a binary for several chips: a DLC with a record for each."""
        dlc, records, count = c_void_p(), ctypes.POINTER(c_void_p)(), c_uint32()
        described = []
        # An older library's table of functions may end before these.
        if abi.read("I", self._provider.address + 20) < _RECORDS_SINCE:
            return []
        with contextlib.ExitStack() as stack, contextlib.suppress(EngineError):
            self.call("dlcCreateFromBinary", self._log, address, size, byref(dlc))
            stack.callback(self.call, "dlcFree", dlc)
            self.call("dlcGetRecordsByType", dlc, _HTP_RECORD, 0, byref(records), byref(count))
            for record in records[: count.value]:
                data, length = c_void_p(), c_uint64()
                self.call("dlcReadRecordDataMemoryMapped", record, byref(data), byref(length))
                described.append(self._describe_one(data.value or 0, length.value))
        return described

    def _describe_one(self, address: int, size: int) -> Description:
        context, info = c_void_p(), c_void_p()
        log.errors.clear()
        self.call("contextCreate", byref(context))
        try:
            self.call("getMetaData", context, address, size, byref(info))
            return _describe_binary(info.value or 0)
        finally:
            self.call("contextFree", context)


load_system = functools.cache(System)


def _describe_binary(info: int) -> Description:
    version, body = abi.read("I", info), info + 8
    count_offset = 88 if version >= 3 else 112
    graphs = ctypes.cast(abi.read("Q", body + count_offset + 8), ctypes.POINTER(abi.GraphInfo))
    build = abi.decode(ctypes.c_char_p(abi.read("Q", body + 8)).value)
    sdk_version = found[0] if (found := re.search(r"\d+\.\d+\.\d+", build)) else None
    backend_id, soc_model, arch = abi.read("I", body), None, None
    if version >= 3:
        soc_model = abi.read("I", body + 128) or None
        if backend_id == abi.HTP_BACKEND_ID and abi.read("I", body + 112) >= 8:
            arch = abi.read("I", abi.read("Q", body + 120) + 4) or None
    described = tuple(map(describe_graph, graphs[: abi.read("I", body + count_offset)]))
    return Description(described, backend_id, sdk_version, soc_model, arch)
