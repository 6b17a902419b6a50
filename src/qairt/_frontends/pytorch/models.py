"""The front ends for a module, an exported program and TorchScript."""

import functools
import io
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import TensorArgument

from qairt._core.digests import digest_bytes, digest_file
from qairt._core.errors import ArgumentError
from qairt._frontends.interface import Examples, Frontend
from qairt._frontends.onnx_reader import complete_model
from qairt._frontends.pytorch import naming
from qairt._frontends.pytorch.examples import Call, Parameters, make_call
from qairt._frontends.pytorch.exporting import explain_failure, translate, verify
from qairt._frontends.pytorch.modules import Flat, copy_for_export, name_outputs, read_parameters

_CHECK_THE_SAMPLE = "Check the names, shapes and types of its `samples` or input_tensor_config."
_MAKE_EXPORTABLE = (
    "torch.export must be able to trace it: no Python branch or loop may depend on a tensor's "
    "values. Use torch.where or torch.cond there, or convert a part of the module."
)
_SCRIPT_OPSET = 20


def open_object(model: torch.nn.Module | ExportedProgram, examples: Examples) -> Frontend:
    if isinstance(model, ExportedProgram):
        return Program(model)
    return (
        Script(model, examples)
        if isinstance(model, torch.jit.ScriptModule)
        else Module(model, examples)
    )


def _make_key(*parts: object) -> tuple[str, ...]:
    return (digest_bytes(repr((torch.__version__, version("onnxscript"), parts)).encode()),)


def _digest_tensors(tensors: Sequence[object]) -> Iterator[object]:
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor):
            data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
            yield tensor.dtype, tensor.shape, digest_bytes(data)


def _digest_program(program: ExportedProgram) -> object:
    """Describe what a program computes. Its trace has taken in all the code that it ran."""
    graphs = [part for part in program.graph_module.modules() if hasattr(part, "graph")]
    nodes = [node for part in graphs for node in part.graph.nodes]
    scopes = [[path for path, _ in n.meta.get("nn_module_stack", {}).values()] for n in nodes]
    shapes = [str(getattr(node.meta.get("val"), "shape", "")) for node in nodes]
    weights = [*program.state_dict.values(), *program.constants.values()]
    code = [part.code for part in graphs]
    return code, scopes, shapes, str(program.graph_signature), list(_digest_tensors(weights))


def _describe_call(call: Call) -> object:
    forms = {name: (tensor.dtype, tensor.shape) for name, tensor in call.tensors.items()}
    return forms, call.settings, call.open_axes


class Module(Frontend):
    """A module in memory. It is traced each time: only that shows whether its code changed."""

    size = 0

    def __init__(self, module: torch.nn.Module, examples: Examples) -> None:
        self.name = type(module).__name__
        self.origin = f"the module {self.name}"
        self._call = call = make_call(examples, read_parameters(module), self.origin)
        self.samples = call.samples
        with explain_failure(f"copy {self.origin}", "Pass torch.export.export(module, inputs)."):
            self._flat = Flat(copy_for_export(module), call)
        with explain_failure(f"call {self.origin}", _CHECK_THE_SAMPLE), torch.no_grad():
            self._expected = name_outputs(self._flat.run(*self._copy_inputs()))
        axes = [dict.fromkeys(call.open_axes.get(name, ()), Dim.DYNAMIC) for name in call.tensors]
        with explain_failure(f"export {self.origin}", _MAKE_EXPORTABLE), torch.no_grad():
            shapes = {"tensors": tuple(axes)} if call.open_axes else None
            self._program = torch.export.export(
                self._flat, self._copy_inputs(at_least=2), dynamic_shapes=shapes, strict=False
            )

    def _copy_inputs(self, at_least: int = 0) -> tuple[torch.Tensor, ...]:
        """Copy the example. An open axis needs two elements, or PyTorch takes it for fixed."""
        copies = []
        for name, tensor in self._call.tensors.items():
            for axis in self._call.open_axes.get(name, ()):
                if tensor.shape[axis] < at_least:
                    tensor = tensor.repeat_interleave(at_least, axis)
            copies.append(tensor.clone())
        return tuple(copies)

    @functools.cached_property
    def content_key(self) -> tuple[str, ...]:
        program = _digest_program(self._program)
        return _make_key(program, _describe_call(self._call), list(self._expected))

    def read(self) -> ir.Model:
        model, call = translate(self._program, self.origin), self._call
        graph = model.graph
        naming.name_graph(graph, naming.find_exported_module, [*call.tensors], [*self._expected])
        for value, name in zip(graph.inputs, call.tensors, strict=True):
            axes = call.open_axes.get(name, {})
            value.shape = ir.Shape([axes.get(i, n) for i, n in enumerate(call.tensors[name].shape)])
        complete_model(model, self.origin)
        verify(model, self._copy_inputs(), [*self._expected.values()], self.origin)
        return model


class Program(Frontend):
    """What `torch.export.export` gives. It has its own shapes and its own example."""

    name, origin, size = "model", "the exported program", 0

    def __init__(self, program: ExportedProgram) -> None:
        self._given = program

    def _load(self) -> ExportedProgram:
        return self._given

    @property
    def content_key(self) -> tuple[str, ...]:
        return _make_key(_digest_program(self._given), str(self._given.call_spec))

    def read(self) -> ir.Model:
        program = self._load()
        if program.example_inputs is None:
            raise ArgumentError(
                f"{self.origin} has lost its example inputs, with which it is verified. Export it "
                "again, and leave `example_inputs` as it is."
            )
        model = translate(program, self.origin)
        arguments, keywords = program.example_inputs
        with explain_failure(f"call {self.origin}", "Export it again."), torch.no_grad():
            expected = name_outputs(program.module()(*arguments, **keywords))
        specs = program.graph_signature.input_specs
        inputs = [s.arg.name for s in specs if s.target is None and type(s.arg) is TensorArgument]
        naming.name_graph(model.graph, naming.find_exported_module, inputs, [*expected])
        complete_model(model, self.origin)
        verify(model, list(_list_tensors([arguments, keywords])), [*expected.values()], self.origin)
        return model


def _list_tensors(item: Any) -> Iterator[torch.Tensor]:
    if isinstance(item, torch.Tensor):
        yield item
    elif isinstance(item, dict | list | tuple):
        for each in item.values() if isinstance(item, dict) else item:
            yield from _list_tensors(each)


class ProgramFile(Program):
    """A .pt2 file, which is opened only if the cache cannot answer."""

    def __init__(self, path: Path) -> None:
        self._path, self.name, self.origin = path, path.stem, repr(str(path))
        self.size = path.stat().st_size

    def _load(self) -> ExportedProgram:
        remedy = "Copy it again, or save it again with this release of PyTorch."
        with explain_failure(f"read {self.origin}", remedy), self._path.open("rb") as file:
            return torch.export.load(file)

    @property
    def content_key(self) -> tuple[str, ...]:
        return _make_key(digest_file(self._path))


class Script(Frontend):
    """A TorchScript module, which only PyTorch's older exporter reads."""

    def __init__(self, module: torch.jit.ScriptModule, examples: Examples) -> None:
        self.name = getattr(module, "original_name", "model")
        self.origin = f"the TorchScript module {self.name}"
        with explain_failure(f"copy {self.origin}", "Pass the module that it was made from."):
            torch.jit.save(module, saved := io.BytesIO())
        self._open(saved.getvalue(), examples)

    def _open(self, data: bytes, examples: Examples) -> None:
        self.size, self._digest = len(data), digest_bytes(data)
        with explain_failure(f"read {self.origin}", "Copy or save it again."):
            self._module = torch.jit.load(io.BytesIO(data), map_location="cpu").float().eval()
            arguments = self._module.forward.schema.arguments[1:]
        names = tuple(argument.name for argument in arguments)
        required = sum(not argument.has_default_value() for argument in arguments)
        self._call = make_call(examples, Parameters(names, names, required), self.origin)
        self.samples = self._call.samples

    @property
    def content_key(self) -> tuple[str, ...]:
        return _make_key(self._digest, _describe_call(self._call))

    def read(self) -> ir.Model:
        call = self._call
        given = {**call.tensors, **call.settings}
        if not call.by_position:
            taken = self._module.forward.schema.arguments[1:]
            given = {a.name: given.get(a.name, a.default_value) for a in taken}
        inputs = {name: value for name, value in given.items() if name in call.tensors}
        with explain_failure(f"call {self.origin}", _CHECK_THE_SAMPLE), torch.no_grad():
            copies = (x.clone() if isinstance(x, torch.Tensor) else x for x in given.values())
            expected = name_outputs(self._module(*copies))
        remedy = "Pass the module that it was made from, or a .pt2 of that."
        with explain_failure(f"export {self.origin}", remedy):
            torch.onnx.export(
                self._module,
                tuple(given.values()),
                file := io.BytesIO(),
                input_names=[name for name, value in given.items() if value is not None],
                dynamic_axes=call.open_axes,
                opset_version=_SCRIPT_OPSET,
                dynamo=False,
            )
        model = ir.from_proto(onnx.load_from_string(file.getvalue()))
        # That exporter makes an input of a setting, and drops one that nothing reads.
        for value in list(model.graph.inputs):
            if value.name not in inputs:
                model.graph.inputs.remove(value)
                value.const_value = ir.tensor(given[value.name or ""], value.dtype, value.name)
                model.graph.register_initializer(value)
        names = [value.name or "" for value in model.graph.inputs]
        naming.name_graph(model.graph, naming.find_scripted_module, names, [*expected])
        complete_model(model, self.origin)
        verify(model, [inputs[name] for name in names], [*expected.values()], self.origin)
        return model


class ScriptFile(Script):
    """A file that `torch.jit.save` wrote."""

    def __init__(self, path: Path, examples: Examples) -> None:
        self.name, self.origin = path.stem, repr(str(path))
        self._open(path.read_bytes(), examples)
