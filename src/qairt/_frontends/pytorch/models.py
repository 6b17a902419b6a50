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
from qairt._frontends.pytorch.examples import Call, Parameters, make_call, map_leaves
from qairt._frontends.pytorch.exporting import explain_failure, translate, verify
from qairt._frontends.pytorch.modules import Flat, copy_for_export, name_outputs, read_parameters

_CHECK_THE_SAMPLE = "Check the names, shapes and types of its `samples` or input_tensor_config."
_MAKE_EXPORTABLE = (
    "torch.export must be able to trace it: no Python branch or loop may depend on a tensor's "
    "values, and an open size is read as x.shape[0], not len(x). Use torch.where or torch.cond, "
    "or convert a part of the module."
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
    forms = [{name: (x.dtype, x.shape) for name, x in each.items()} for each in call.trials]
    return forms, call.arguments, call.by_position, call.open_axes


def _run_trials(flat: Flat, call: Call, origin: str) -> list[dict[str, torch.Tensor]]:
    with explain_failure(f"call {origin}", _CHECK_THE_SAMPLE), torch.no_grad():
        return [name_outputs(flat.run(*(x.clone() for x in t.values()))) for t in call.trials]


def _verify_trials(
    model: ir.Model, call: Call, results: Sequence[dict[str, torch.Tensor]], origin: str
) -> ir.Model:
    complete_model(model, origin)
    for trial, expected in zip(call.trials, results, strict=True):
        verify(model, [*trial.values()], [*expected.values()], origin)
    return model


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
        self._expected = _run_trials(self._flat, call, self.origin)
        axes = [dict.fromkeys(call.open_axes.get(name, ()), Dim.DYNAMIC) for name in call.tensors]
        with explain_failure(f"export {self.origin}", _MAKE_EXPORTABLE), torch.no_grad():
            shapes = {"tensors": tuple(axes)} if call.open_axes else None
            self._program = torch.export.export(
                self._flat, self._copy_inputs(), dynamic_shapes=shapes, strict=False
            )

    def _copy_inputs(self) -> tuple[torch.Tensor, ...]:
        """Copy the example. An open axis needs two elements, or PyTorch takes it for fixed."""
        copies = []
        for name, tensor in self._call.tensors.items():
            for axis in self._call.open_axes.get(name, ()):
                if tensor.shape[axis] < 2:
                    tensor = tensor.repeat_interleave(2, axis)
            copies.append(tensor.clone())
        return tuple(copies)

    @functools.cached_property
    def content_key(self) -> tuple[str, ...]:
        program = _digest_program(self._program)
        return _make_key(program, _describe_call(self._call), list(self._expected[0]))

    def read(self) -> ir.Model:
        model, call = translate(self._program, self.origin), self._call
        graph, outputs = model.graph, [*self._expected[0]]
        naming.name_graph(graph, naming.find_exported_module, [*call.tensors], outputs)
        naming.name_sizes(graph, call.open_axes)
        for value, name in zip(graph.inputs, call.tensors, strict=True):
            axes = call.open_axes.get(name, {})
            value.shape = ir.Shape([axes.get(i, n) for i, n in enumerate(call.tensors[name].shape)])
        return _verify_trials(model, call, self._expected, self.origin)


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
        # It may write into its inputs.
        arguments, keywords = map_leaves(_copy_tensor, program.example_inputs)
        with explain_failure(f"call {self.origin}", "Export it again."), torch.no_grad():
            expected = name_outputs(program.module()(*arguments, **keywords))
        specs = program.graph_signature.input_specs
        inputs = [s.arg.name for s in specs if s.target is None and type(s.arg) is TensorArgument]
        naming.name_graph(model.graph, naming.find_exported_module, inputs, [*expected])
        naming.name_sizes(model.graph, {})
        complete_model(model, self.origin)
        verify(
            model, list(_list_tensors(program.example_inputs)), [*expected.values()], self.origin
        )
        return model


def _copy_tensor(_: str, leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf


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
        call, flat = self._call, Flat(self._module, self._call)
        expected = _run_trials(flat, call, self.origin)
        remedy = "Pass the module that it was made from, or a .pt2 of that."
        with explain_failure(f"export {self.origin}", remedy), torch.no_grad():
            # The exporter takes neither settings nor dicts. A trace of the call has them folded in.
            inputs = tuple(x.clone() for x in call.tensors.values())
            torch.onnx.export(
                torch.jit.trace(flat, inputs, check_trace=False),
                inputs,
                file := io.BytesIO(),
                input_names=[*call.tensors],
                dynamic_axes=call.open_axes,
                opset_version=_SCRIPT_OPSET,
                dynamo=False,
            )
        model = ir.from_proto(onnx.load_from_string(file.getvalue()))
        # It drops an input that nothing reads.
        kept = {value.name: value for value in model.graph.inputs}
        model.graph.inputs.clear()
        for name, x in call.tensors.items():
            shape = [call.open_axes.get(name, {}).get(i, n) for i, n in enumerate(x.shape)]
            model.graph.inputs.append(kept.get(name) or ir.val(name, ir.tensor(x).dtype, shape))
        naming.name_graph(model.graph, naming.find_scripted_module, [*call.tensors], [*expected[0]])
        return _verify_trials(model, call, expected, self.origin)


class ScriptFile(Script):
    """A file that `torch.jit.save` wrote."""

    def __init__(self, path: Path, examples: Examples) -> None:
        self.name, self.origin = path.stem, repr(str(path))
        self._open(path.read_bytes(), examples)
