"""The parts of QNN's C interface that are used here, for 64-bit platforms.

The layouts and numbers are those of Qualcomm's public C API reference, each confirmed by its
effect on the libraries in `onnxruntime-qnn`.
"""

import ctypes
import math
import os
import struct
import sys
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_float, c_int32, c_uint32, c_uint64, c_void_p
from typing import Any

from ..._protocol.messages import EngineError, TensorInfo

HTP_BACKEND_ID = 6
INPUT, OUTPUT, INTERMEDIATE, STATIC, OPTIONAL_OUTPUT = 0, 1, 3, 4, 12
_UNDEFINED = 0x7FFFFFFF

_KINDS = {0: "int", 1: "uint", 2: "float", 3: "int", 4: "uint"}
_FIXED_POINT_KINDS = (3, 4)
_BOOL = 0x508


class Tensor(ctypes.Structure):
    """Qnn_Tensor_t."""

    _fields_ = (
        ("version", c_uint64),
        ("id", c_uint32),
        ("name", c_char_p),
        ("type", c_uint32),
        ("format", c_uint32),
        ("data_type", c_uint64),
        ("definition", c_uint32),
        ("encoding", c_uint32),
        ("scale", c_float),
        ("offset", c_int32),
        ("other_encodings", c_uint64 * 3),
        ("rank", c_uint32),
        ("dimensions", ctypes.POINTER(c_uint32)),
        ("memory_type", c_uint32),
        ("data", c_void_p),
        ("size", c_uint32),
        ("later_versions", c_uint64 * 3),
    )


class OpConfig(ctypes.Structure):
    """Qnn_OpConfig_t."""

    _fields_ = (
        ("version", c_uint32),
        ("name", c_char_p),
        ("package", c_char_p),
        ("type", c_char_p),
        ("parameter_count", c_uint32),
        ("parameters", c_void_p),
        ("input_count", c_uint32),
        ("inputs", ctypes.POINTER(Tensor)),
        ("output_count", c_uint32),
        ("outputs", ctypes.POINTER(Tensor)),
    )


class GraphInfo(ctypes.Structure):
    """QnnSystemContext_GraphInfo_t."""

    _fields_ = (
        ("version", c_uint32),
        ("name", c_char_p),
        ("input_count", c_uint32),
        ("inputs", ctypes.POINTER(Tensor)),
        ("output_count", c_uint32),
        ("outputs", ctypes.POINTER(Tensor)),
        ("updatable_count", c_uint32),
        ("updatable", c_void_p),
        ("settings_size", c_uint32),
        ("settings", c_void_p),
        ("later_versions", c_uint64),
    )


def read_tensor(tensor: Tensor) -> TensorInfo:
    name, data_type = decode(tensor.name), tensor.data_type & 0xFFFFFFFF
    # The high byte is the kind, and the low one the bit count written as if it were decimal.
    kind, bits = data_type >> 8, f"{data_type & 0xFF:x}"
    quantized = kind in _FIXED_POINT_KINDS
    if data_type != _BOOL and (kind not in _KINDS or bits not in ("8", "16", "32", "64")):
        raise EngineError(f"tensor {name!r} has the unsupported QNN data type {data_type:#x}")
    if quantized and tensor.encoding != 0:
        raise EngineError(f"tensor {name!r} has no single scale and offset")
    return TensorInfo(
        tensor.id,
        name,
        data_type,
        "bool" if data_type == _BOOL else _KINDS[kind] + bits,
        tuple(tensor.dimensions[: tensor.rank]),
        tensor.scale if quantized else None,
        tensor.offset if quantized else 0,
        tensor.type == OPTIONAL_OUTPUT,
    )


def write_tensor(tensor: Tensor, info: TensorInfo, tensor_type: int) -> None:
    tensor.version, tensor.id, tensor.name = 1, info.id, info.name.encode()
    tensor.type = OPTIONAL_OUTPUT if info.optional else tensor_type
    tensor.data_type = info.data_type
    tensor.rank, tensor.dimensions = len(info.shape), (c_uint32 * len(info.shape))(*info.shape)
    tensor.size = math.prod(info.shape) * max(int(f"{info.data_type & 0xFF:x}") // 8, 1)
    if info.scale is None:
        tensor.definition = tensor.encoding = _UNDEFINED
    else:
        tensor.definition, tensor.scale, tensor.offset = 1, info.scale, info.offset


def decode(value: bytes | None) -> str:
    return (value or b"").decode(errors="replace")


def read(layout: str, address: int) -> Any:
    """One value, in `struct` notation, from native memory."""
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))[0]


class Configs:
    """A NULL-terminated array of (option, value) configs; it keeps alive what it points to."""

    def __init__(self) -> None:
        self._kept: list[object] = []
        self._addresses: list[int] = []

    def __bool__(self) -> bool:
        return bool(self._addresses)

    def keep(self, data: bytes) -> int:
        # Zeroed room to spare, since the structs are unions that grow with each SDK.
        buffer = ctypes.create_string_buffer(data, len(data) + 256)
        self._kept.append(buffer)
        return ctypes.addressof(buffer)

    def add(self, option: int, layout: str, *values: float) -> None:
        self.add_packed(struct.pack(f"<Q{layout}", option, *values))

    def add_packed(self, data: bytes) -> None:
        self._addresses.append(self.keep(data))

    def add_custom(self, option: int, layout: str, *values: float) -> None:
        """A backend's own option, which the generic option 0 points at."""
        self.add(0, "Q", self.keep(struct.pack(f"<Q{layout}", option, *values)))

    def keep_pointers(self, addresses: Sequence[int]) -> int:
        return self.keep(struct.pack(f"<{len(addresses)}Q", *addresses))

    @property
    def array(self) -> int | None:
        return self.keep_pointers(self._addresses) if self._addresses else None


def wrap_function(address: int, arguments: int) -> Callable[..., int]:
    """Wrap a C function. Handles, pointers and integers all travel in 64-bit registers."""
    return ctypes.CFUNCTYPE(c_uint64, *[c_void_p] * arguments)(address)


class Provider:
    """A library's table of functions."""

    def __init__(self, path: str, symbol: str, table_offset: int) -> None:
        self.path = path
        providers, count = ctypes.POINTER(c_void_p)(), c_uint32()
        try:
            self._library = _load_quietly(path)
            getattr(self._library, symbol)(ctypes.byref(providers), ctypes.byref(count))
        except (OSError, AttributeError) as error:
            message = f"{path} cannot be loaded as a QNN library: {error}"
            raise EngineError(message, unavailable=True) from None
        if not count.value:
            raise EngineError(f"{path} offers no QNN interface", unavailable=True)
        self.address: int = providers[0]
        self.table = self.address + table_offset

    def get_function(self, slot: int, arguments: int) -> Callable[..., int] | None:
        address = read("Q", self.table + 8 * slot)
        return wrap_function(address, arguments) if address else None


def _load_quietly(path: str) -> ctypes.CDLL:
    """Load a library without the line that the emulator prints."""
    if sys.platform == "win32":
        return ctypes.CDLL(path)
    stdout, null = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(null, 1)
        return ctypes.CDLL(path)
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(stdout, 1)
        os.close(stdout)
        os.close(null)
