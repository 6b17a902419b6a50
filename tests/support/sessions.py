"""Opens sessions below the public API."""

import numpy as np

import qairt
from qairt._compiler.storage.files import load_native
from qairt._core.backends import CPU
from qairt._core.tensors import GraphSpec, TensorSpec
from qairt._protocol.options import EngineOptions, FileFormat
from qairt._targets.interface import Program
from qairt._targets.local import LOCAL
from tests.support.graphs import parse


def accumulator_program(engine, folder, size=2):
    """`after = x + before` and `y = -after`, as a file for "QNN" or "ORT"."""
    tensor = f"float[1,{size}]"
    proto = parse(
        f"sum ({tensor} x, {tensor} before) => ({tensor} after, {tensor} y)"
        "{ after = Add(x, before)  y = Neg(after) }"
    )
    return program_of(proto, engine, folder)


def program_of(proto, engine, folder):
    if engine == "QNN":
        qairt.compile(qairt.convert(proto)).save(folder / "model.bin")
        artifact = load_native(folder / "model.bin", FileFormat.BINARY)
        manifest = artifact.manifest
        graphs = tuple(graph.native for graph in manifest.graphs)
        return Program(artifact.format, artifact.path, manifest.backend, graphs, manifest.chip)

    def spec_of(value):
        shape = tuple(size.dim_param or size.dim_value for size in value.type.tensor_type.shape.dim)
        return TensorSpec(value.name, shape, np.dtype(np.float32))

    (path := folder / "model.onnx").write_bytes(proto.SerializeToString())
    sides = (tuple(map(spec_of, side)) for side in (proto.graph.input, proto.graph.output))
    return Program(FileFormat.ONNX, path, CPU, (GraphSpec(proto.graph.name, *sides),))


def open_session(program, target=LOCAL, **options):
    # A log can be captured only from a worker, so this keeps ONNX Runtime out of the process.
    return target.open(program, EngineOptions(log_level=40, **options), None)


def step(session, program, x, before, after, fetch=False):
    """Run the accumulator into the buffer `after`, and return its outputs by name."""
    (graph,) = program.graphs
    names = [tensor.name for tensor in graph.outputs]
    inputs = [{"x": x, "before": before}[tensor.name] for tensor in graph.inputs]
    inference = session.run_with_buffers(graph.name, inputs, {names.index("after"): after}, fetch)
    return dict(zip(names, inference.outputs, strict=True))
