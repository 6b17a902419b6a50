"""Builds a DLC's graphs in a backend.

The System library does the building by calling a table of functions. It is handed a copy of the
backend's table in which a few are ours: to name and configure the graphs, to turn intermediate
tensors into outputs, and to note the nodes. With no backend, the graphs are only read.
"""

import ctypes
import itertools
import math
import platform
import sys
from collections.abc import Callable, Collection, Mapping
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_uint32, c_uint64, c_void_p
from typing import Any

from ..._protocol.messages import EngineError, GraphDescription, NodeInfo
from ..._protocol.options import GraphOptions
from . import abi, configs
from .backend import SLOTS, Backend
from .system import OpenDlc, System, describe_graph

_HEADER_WORDS = 5
# No function past this slot is called while composing, and every SDK with DLCs has this many.
_USED_SLOTS = 55
_SPARE_SLOTS = 145
_HAS_CAPABILITY = 0
_GRAPH_INFO_VERSION = 1


class _ProviderCopy(ctypes.Structure):
    """A backend's table of functions, with room for any SDK's size of it."""

    _fields_ = (("words", c_uint64 * (_HEADER_WORDS + _USED_SLOTS + _SPARE_SLOTS)),)


_CreateGraph = CFUNCTYPE(c_uint64, c_void_p, c_char_p, c_void_p, POINTER(c_void_p))
_CreateTensor = CFUNCTYPE(c_uint64, c_void_p, POINTER(abi.Tensor))
_AddNode = CFUNCTYPE(c_uint64, c_void_p, abi.OpConfig)
_Constant = CFUNCTYPE(c_uint64)


class Composer:
    """Builds the graphs of one DLC. Afterwards `handles` has each graph's, by its name."""

    def __init__(
        self,
        backend: Backend | None,
        name: str | None = None,
        settings: Mapping[str, GraphOptions] | None = None,
        exposed: Collection[str] = (),
    ) -> None:
        self._backend = backend
        self._name = name
        self._settings = settings or {}
        self._exposed = frozenset(exposed)
        self._tensor_ids = itertools.count(1)
        self._kept: list[object] = []
        self.handles: dict[str, c_void_p] = {}
        self._nodes: dict[str, list[NodeInfo]] = {}
        self.elements = 0
        """Of all the tensors that nodes compute."""

    def compose(self, system: System, dlc: OpenDlc, context: c_void_p) -> list[GraphDescription]:
        table = self._build_table()
        cells = (c_uint64 * (_SPARE_SLOTS + 1))()
        addresses = [ctypes.addressof(cells) + 8 * index for index in range(len(cells))]
        # On x86-64 Unix the table goes on the stack, with the two result pointers right after it,
        # and its size differs between SDKs. So each spare slot points at a cell, and the two cells
        # that get written are the results. Elsewhere the table goes by reference.
        if sys.platform != "win32" and platform.machine() == "x86_64":
            table.words[-_SPARE_SLOTS:] = addresses[:_SPARE_SLOTS]
        signature = (c_void_p,) * 5 + (_ProviderCopy, c_uint32, c_void_p, c_void_p)
        compose = CFUNCTYPE(c_uint64, *signature)(system.find_function("dlcComposeGraphs"))
        backend = self._backend.handle if self._backend else c_void_p(1)
        status = compose(
            dlc.handle, None, 0, backend, context, table, _GRAPH_INFO_VERSION, *addresses[-2:]
        )
        system.check("dlcComposeGraphs", status)
        # The NPU's compiler has its own copy of the weights by now.
        dlc.release_pages()

        written = [cell for cell in cells if cell]
        if len(written) != 2 or written[1] != len(self.handles):
            raise EngineError("the DLC holds no graph that this SDK can compose")
        infos = ctypes.cast(written[0], POINTER(abi.GraphInfo))
        return [
            describe_graph(infos[index])._replace(name=name, nodes=tuple(nodes))
            for index, (name, nodes) in enumerate(self._nodes.items())
        ]

    def _build_table(self) -> _ProviderCopy:
        table = _ProviderCopy()
        ours: dict[int, Any] = {}
        if self._backend is None:
            ours = dict.fromkeys(range(_USED_SLOTS), _Constant(lambda: 0))
            ours[_HAS_CAPABILITY] = _Constant(lambda: 1)
        else:
            size = 8 * (_HEADER_WORDS + _USED_SLOTS)
            ctypes.memmove(byref(table), self._backend.provider.address, size)
        ours[SLOTS["graphCreate"]] = _CreateGraph(self._create_graph)
        ours[SLOTS["tensorCreateGraphTensor"]] = _CreateTensor(self._create_tensor)
        ours[SLOTS["graphAddNode"]] = _AddNode(self._add_node)
        for slot, function in ours.items():
            table.words[_HEADER_WORDS + slot] = ctypes.cast(function, c_void_p).value
        self._kept.append(ours)
        return table

    def _create_graph(self, context: int, stored_name: bytes, _configs: int, handle: Any) -> int:
        name = self._name or abi.decode(stored_name)
        status, handle[0] = 0, len(self.handles) + 1
        if self._backend is not None:
            settings = configs.configure_graph(self._settings.get(name, GraphOptions(name)))
            self._kept.append(settings)
            status = self._backend.try_call(
                "graphCreate", context, name.encode(), settings.array, handle
            )
        self.handles[name] = c_void_p(handle[0])
        self._current = self._nodes[name] = []
        return status

    def _expose(self, tensor: abi.Tensor) -> None:
        if tensor.type == abi.INTERMEDIATE and abi.decode(tensor.name) in self._exposed:
            tensor.type = abi.OUTPUT

    def _create_tensor(self, graph: int, tensor: Any) -> int:
        self._expose(tensor.contents)
        if self._backend is None:
            tensor.contents.id = next(self._tensor_ids)
            return 0
        return self._backend.try_call("tensorCreateGraphTensor", graph, tensor)

    def _add_node(self, graph: int, node: abi.OpConfig) -> int:
        inputs = [node.inputs[index] for index in range(node.input_count)]
        outputs = [node.outputs[index] for index in range(node.output_count)]
        for tensor in (*inputs, *outputs):
            self._expose(tensor)
        self.elements += sum(math.prod(tensor.dimensions[: tensor.rank]) for tensor in outputs)
        self._current.append(
            (
                abi.decode(node.name),
                abi.decode(node.type),
                tuple(abi.decode(tensor.name) for tensor in inputs if tensor.type != abi.STATIC),
                tuple(abi.decode(tensor.name) for tensor in outputs),
            )
        )
        if self._backend is None:
            return 0
        address = abi.read("Q", self._backend.provider.table + 8 * SLOTS["graphAddNode"])
        add_node: Callable[..., int] = _AddNode(address)
        return add_node(graph, node)
