"""Buffers that the CPU and a real HTP share, which saves the driver a copy of each tensor."""

import contextlib
import ctypes
import struct
import sys
from ctypes import byref, c_int, c_uint32, c_void_p

from ..._protocol.messages import EngineError
from . import abi
from .backend import Backend

LIBRARY = "libcdsprpc.dll" if sys.platform == "win32" else "libcdsprpc.so"
_SYSTEM_HEAP, _DEFAULT_FLAGS = 25, 1
_ION, _MEMORY_HANDLE = 1, 1


class RpcMemory:
    """Allocates memory that the NPU shares. All of it is freed when `stack` closes."""

    def __init__(self, backend: Backend, context: c_void_p, stack: contextlib.ExitStack) -> None:
        try:
            self._driver = ctypes.CDLL(LIBRARY)
        except OSError:
            raise EngineError(f"there is no {LIBRARY}, the driver of a real NPU") from None
        self._driver.rpcmem_alloc.restype = c_void_p
        self._driver.rpcmem_alloc.argtypes = (c_int, c_uint32, c_int)
        self._driver.rpcmem_to_fd.argtypes = self._driver.rpcmem_free.argtypes = (c_void_p,)
        self._backend, self._context, self._stack = backend, context, stack

    def bind(self, tensor: abi.Tensor) -> int:
        """Point the tensor at a new shared buffer, and return the buffer's address."""
        address: int = self._driver.rpcmem_alloc(_SYSTEM_HEAP, _DEFAULT_FLAGS, tensor.size)
        if not address:
            raise EngineError(f"rpcmem_alloc has no room for {tensor.size} bytes")
        self._stack.callback(self._driver.rpcmem_free, address)
        dimensions = ctypes.cast(tensor.dimensions, c_void_p).value
        descriptor = struct.pack(
            "<QQQIIi28x",
            *(tensor.rank, dimensions, 0, tensor.data_type, _ION),
            self._driver.rpcmem_to_fd(address),
        )
        handle = self._backend.create("memRegister", self._context, descriptor, 1)
        self._stack.callback(self._backend.try_call, "memDeRegister", byref(handle), 1)
        tensor.memory_type, tensor.data = _MEMORY_HANDLE, handle.value
        return address
