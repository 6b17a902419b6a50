"""The QNN engine: a context binary or a DLC, loaded in any backend and ready to run."""

import contextlib
import ctypes
from collections.abc import Sequence
from ctypes import byref, c_void_p
from time import perf_counter

from ..._protocol.messages import (
    Dlc,
    EngineError,
    GraphDescription,
    Load,
    LoadResult,
    ProfileEvent,
    Tensor,
)
from ..._protocol.options import FileFormat
from . import abi, configs, log, power
from .backend import Backend
from .profiling import Profile
from .system import Context, System, load_system, map_binary

# What the emulator says of a graph once it has loaded another that asks for other VTCM.
_VTCM_WAS_MOVED = "match allocated VTCM pointer"


class _Graph:
    """A graph's tensors, described once; a run only points them at its data."""

    def __init__(self, handle: c_void_p, described: GraphDescription, multiplier: int) -> None:
        infos = described.inputs + described.outputs
        self.input_count = count = len(described.inputs)
        self._array = (abi.Tensor * len(infos))()
        self.tensors: list[abi.Tensor] = list(self._array)
        forms = []
        for index, (tensor, info) in enumerate(zip(self.tensors, infos, strict=True)):
            shape = info.shape and (info.shape[0] * multiplier, *info.shape[1:])
            tensor_type = abi.INPUT if index < count else abi.OUTPUT
            abi.write_tensor(tensor, info._replace(shape=shape), tensor_type)
            forms.append(Tensor(info.name, info.dtype, shape, tensor.size))
        self.sizes = [form.size for form in forms]
        self.outputs = tuple(forms[count:])
        self.shared_buffers: list[int] = []
        self.addresses: list[int] = []
        """Where the tensors point."""
        inputs = ctypes.addressof(self._array)
        outputs = inputs + count * ctypes.sizeof(abi.Tensor)
        self.arguments = (handle, inputs, count, outputs, len(infos) - count)


def _require_room_to_spill(graphs: Sequence[GraphDescription], shared_mb: int) -> None:
    needed_mb = -(-max((graph.spill_fill_bytes for graph in graphs), default=0) >> 20)
    if 0 < shared_mb < needed_mb:
        raise EngineError(
            f"shared_spill_fill_mb is {shared_mb}, but this model needs {needed_mb}. Give all the "
            "models that share the buffer the largest need among them."
        )


class QnnProgram:
    """A context binary or a DLC, loaded in a backend and ready to run."""

    def __init__(self, request: Load) -> None:
        self._request = request
        self._load()

    def _load(self) -> None:
        start, request = perf_counter(), self._request
        self._options = options = request.options
        if (libraries := request.libraries) is None:
            raise EngineError(f"a {request.format.name} file needs QNN's libraries")
        self._backend = Backend.get_shared(libraries.backend, request.soc_model, options)
        self._execute = self._backend.get_function("graphExecute", 7)
        self._unapplied: dict[str, str] = {}
        if self._backend.only_records:
            reason = f"{libraries.backend} only records calls, so the outputs mean nothing"
            self._unapplied["backend"] = reason
        load = self._load_binary if request.format is FileFormat.BINARY else self._load_dlc
        with contextlib.ExitStack() as stack:
            loaded = load(request.path, load_system(libraries.system), stack)
            self.graphs = {
                graph.name: _Graph(
                    loaded.graph_handles[graph.name], graph, options.batch_multiplier
                )
                for graph in loaded.graphs
            }
            self._vote_for_power(stack)
            if options.shared_buffers:
                self._share_buffers(loaded.handle, stack)
            self._resources = stack.pop_all()
        self.report = LoadResult(perf_counter() - start, self._unapplied, tuple(loaded.events))

    def run(
        self, name: str, addresses: Sequence[int], sizes: list[int]
    ) -> tuple[float, Sequence[ProfileEvent]]:
        """Run a graph on the addresses of its inputs and then its outputs."""
        try:
            return self._run(name, addresses, sizes)
        except EngineError as error:
            if _VTCM_WAS_MOVED not in str(error):
                raise
        self.close()
        self._load()
        return self._run(name, addresses, sizes)

    def _run(
        self, name: str, addresses: Sequence[int], sizes: list[int]
    ) -> tuple[float, Sequence[ProfileEvent]]:
        graph, backend = self.graphs[name], self._backend
        # The backend trusts the buffers, and would overrun a short one.
        if sizes != graph.sizes:
            raise EngineError(f"graph {name!r} has tensors of {graph.sizes} bytes, not {sizes}")
        if graph.shared_buffers:
            for index in range(graph.input_count):
                ctypes.memmove(graph.shared_buffers[index], addresses[index], sizes[index])
        elif addresses != graph.addresses:
            for tensor, address in zip(graph.tensors, addresses, strict=True):
                tensor.data = address
            graph.addresses = list(addresses)
        backend.set_log_level(self._options.log_level)
        if self._options.profiling_level is None:
            seconds, events = self._execute_timed(name, graph, None), []
        else:
            with Profile(backend, self._options) as profile:
                seconds = self._execute_timed(name, graph, profile.handle)
                events = profile.read_events()
        for index in range(graph.input_count, len(graph.shared_buffers)):
            ctypes.memmove(addresses[index], graph.shared_buffers[index], sizes[index])
        return seconds, events

    def close(self) -> None:
        self._resources.close()

    def _execute_timed(self, name: str, graph: _Graph, profile: c_void_p | None) -> float:
        log.errors.clear()
        start = perf_counter()
        status = self._execute(*graph.arguments, profile, None)
        seconds = perf_counter() - start
        if status:
            raise self._backend.make_error(f"graphExecute of graph {name!r}", status)
        return seconds

    def _load_dlc(self, path: str, system: System, stack: contextlib.ExitStack) -> Context:
        from . import prepare

        for hint in configs.list_context_hints(self._options):
            self._unapplied[hint] = "it applies to a context binary, and this backend runs a DLC"
        dlcs = [Dlc(path)]
        return stack.enter_context(prepare.finalize(dlcs, self._backend, system, self._options))

    def _load_binary(self, path: str, system: System, stack: contextlib.ExitStack) -> Context:
        backend, options = self._backend, self._options
        with contextlib.ExitStack() as file, Profile(backend, options) as profile:
            binary = file.enter_context(map_binary(path, options.use_mmap))
            stored = system.describe(*binary).graphs
            _require_room_to_spill(stored, options.shared_spill_fill_mb)
            context = self._create_context(binary, profile)
            if options.persistent_binary or options.memory_limit_hint:
                stack.enter_context(file.pop_all())
            stack.callback(backend.try_call, "contextFree", context, None)
            self._lead_spill_group(context, stack)
            events = profile.read_events()
        graphs = [g for g in stored if g.name in (options.enable_graphs or [g.name])]
        handles = {
            graph.name: backend.create("graphRetrieve", context, graph.name.encode())
            for graph in graphs
        }
        for name, handle in handles.items() if backend.finalizes_loaded_graphs else ():
            backend.call("graphFinalize", handle, None, None, about=f"graph {name!r}")
        return Context(context, graphs, handles, events)

    def _lead_spill_group(self, context: c_void_p, stack: contextlib.ExitStack) -> None:
        """Let later contexts share this one's buffer, if it is the first, while it lives."""
        groups, size = self._backend.spill_groups, self._options.shared_spill_fill_mb
        if size and size not in groups and configs.SHARED_SPILL_FILL not in self._unapplied:
            groups[size] = context.value or 0
            stack.callback(groups.pop, size)

    def _create_context(self, binary: tuple[int, int], profile: Profile) -> c_void_p:
        backend = self._backend
        group = backend.spill_groups.get(self._options.shared_spill_fill_mb, 0)

        def load(hints: Sequence[str]) -> c_void_p:
            context, settings = c_void_p(), configs.configure_context(self._options, hints, group)
            backend.call(
                "contextCreateFromBinary",
                *(backend.handle, backend.device, settings.array, *binary),
                *(byref(context), profile.handle),
            )
            return context

        hints = list(configs.list_context_hints(self._options))
        try:
            return load(hints)
        except EngineError:
            if not hints:
                raise
        # A backend refuses the whole load over one hint, without saying which.
        for hint in hints:
            try:
                backend.try_call("contextFree", load([hint]), None)
            except EngineError as error:
                self._unapplied[hint] = f"the backend refused it with QNN error {error.code}"
        return load([hint for hint in hints if hint not in self._unapplied])

    def _vote_for_power(self, stack: contextlib.ExitStack) -> None:
        if not power.wants_vote(self._options):
            return
        if not self._backend.is_htp:
            self._unapplied["perf_profile"] = "only the HTP backend takes power settings"
            return
        try:
            stack.callback(power.PowerVote(self._backend, self._options).close)
        except EngineError as error:
            self._unapplied["perf_profile"] = str(error)

    def _share_buffers(self, context: c_void_p, stack: contextlib.ExitStack) -> None:
        from .rpc_memory import RpcMemory

        try:
            memory = RpcMemory(self._backend, context, stack)
            for graph in self.graphs.values():
                graph.shared_buffers = [memory.bind(tensor) for tensor in graph.tensors]
        except EngineError as error:
            self._unapplied["memory_custom_config"] = str(error)
            for graph in self.graphs.values():
                graph.shared_buffers = []
                for tensor in graph.tensors:
                    tensor.memory_type = 0
