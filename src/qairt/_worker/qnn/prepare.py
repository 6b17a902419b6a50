"""Finalizes the graphs of DLCs in one context, and serializes it as a context binary."""

import contextlib
import mmap
import os
from collections.abc import Iterator, Sequence
from ctypes import byref, c_uint64, c_void_p
from pathlib import Path

from ..._protocol.messages import Compile, Describe, Description, Dlc, ProfileEvent
from ..._protocol.options import EngineOptions, FileFormat
from ..._protocol.shared_memory import get_address
from . import configs, log
from .backend import Backend
from .compose import Composer
from .profiling import Profile
from .system import Context, System, load_system, map_binary


def describe_file(request: Describe) -> Description:
    system, path = load_system(request.system), request.path
    if request.format is FileFormat.BINARY:
        with map_binary(path, mapped=True) as binary:
            return system.describe(*binary)
    composer = Composer(None)
    with system.open_dlc(path) as dlc:
        graphs = composer.compose(system, dlc, c_void_p(1))
    return Description(tuple(graphs), elements=composer.elements)


@contextlib.contextmanager
def finalize(
    dlcs: Sequence[Dlc],
    backend: Backend,
    system: System,
    options: EngineOptions,
    with_costs: bool = False,
) -> Iterator[Context]:
    # The compiler simulates a graph only for a profile. A basic one leaves the binary as it is.
    profiled = options._replace(profiling_level=options.profiling_level or "basic")
    settings = {graph.name: graph for graph in options.graphs}
    with contextlib.ExitStack() as stack:
        # The context refers to the DLCs' weights, so they are opened first and freed last.
        handles = [stack.enter_context(system.open_dlc(dlc.path)) for dlc in dlcs]
        context_settings = configs.configure_context(options)
        context = backend.create(
            "contextCreate", backend.handle, backend.device, context_settings.array
        )
        stack.callback(backend.try_call, "contextFree", context, None)
        result = Context(context, [], {}, [])
        for dlc, handle in zip(dlcs, handles, strict=True):
            composer = Composer(backend, dlc.graph_name, settings, dlc.exposed)
            for graph in composer.compose(system, handle, context):
                name = graph.name
                with (
                    Profile(backend, profiled if with_costs else options) as profile,
                    backend.log_traffic() if with_costs else contextlib.nullcontext(),
                    _leave_cwd(options.optrace),
                ):
                    arguments = (composer.handles[name], profile.handle, None)
                    backend.call("graphFinalize", *arguments, about=f"graph {name!r}")
                    events = profile.read_events()
                result.events.extend(events if options.profiling_level else ())
                traffic = (ProfileEvent(*pair, "bytes") for pair in log.traffic.items())
                result.graphs.append(
                    graph._replace(costs=(*traffic, *events) if with_costs else ())
                )
            result.graph_handles.update(composer.handles)
        yield result


def compile_binary(request: Compile) -> Description:
    """Write the binary, and describe it with its graphs' nodes and the profile's events."""
    dlcs, libraries, soc_model, options, path = request
    backend = Backend.get_shared(libraries.backend, soc_model, options)
    system = load_system(libraries.system)
    with finalize(dlcs, backend, system, options, backend.is_htp) as result:
        size, written = c_uint64(), c_uint64()
        backend.call("contextGetBinarySize", result.handle, byref(size))
        with mmap.mmap(-1, max(size.value, 1), access=mmap.ACCESS_COPY) as memory:
            address = get_address(memory)
            backend.call("contextGetBinary", result.handle, address, size.value, byref(written))
            described = system.describe(address, written.value)
            with memoryview(memory)[: written.value] as binary, Path(path).open("wb") as file:
                file.write(binary)
    built = {graph.name: graph for graph in result.graphs}
    graphs = tuple(
        graph._replace(nodes=built[graph.name].nodes, costs=built[graph.name].costs)
        for graph in described.graphs
    )
    return described._replace(graphs=graphs, events=tuple(result.events))


@contextlib.contextmanager
def _leave_cwd(needed: bool) -> Iterator[None]:
    """Work in a scratch folder: with optrace, finalizing drops a file where it runs."""
    if not needed:
        yield
        return
    from ..._protocol.scratch import make_scratch_folder

    previous = Path.cwd()
    with make_scratch_folder() as folder:
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(previous)
