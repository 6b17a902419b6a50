"""Opens what the shared flags name: models, devices, clusters and inputs."""

import contextlib
import json
import re
import zipfile
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

import qairt
from qairt._cli.options import Conversion
from qairt._core.errors import (
    AccuracyError,
    ArgumentError,
    CompileError,
    DeviceError,
    ExecutionError,
    UnsupportedError,
    cite,
    suggest,
)
from qairt._core.paths import require_readable
from qairt._core.preprocess import ImagePreprocess
from qairt._core.random_inputs import make_random_inputs
from qairt._core.tensors import Array, GraphSpec, TensorSpec
from qairt.api import tools

_LIST_SUFFIXES = (".txt", ".list", ".lst")


def parse_pairs(flag: str, texts: Sequence[str] | None) -> dict[str, str]:
    """Parse the NAME=VALUE arguments of a flag."""
    pairs: dict[str, str] = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not (name and equals and value):
            raise ArgumentError(f"{flag} takes NAME=VALUE, but got {text!r}.")
        if pairs.setdefault(name, value) != value:
            raise ArgumentError(f"{flag} gives {name!r} both {pairs[name]} and {value}. Keep one.")
    return pairs


def make_conversion_fields(flags: Conversion) -> dict[str, Any]:
    """Give the keywords of `qairt.convert` for the flags."""
    shapes = parse_pairs("--shape", flags.shapes)
    constants = parse_pairs("--constant", flags.constants)
    fields = {
        "define_symbol": list(parse_pairs("--dim", flags.dimensions).items()),
        "input_tensor_config": [{"name": name, "shape": shape} for name, shape in shapes.items()],
        "constant_inputs": {name: _parse_constant(name, text) for name, text in constants.items()},
        "batch": flags.batch,
        "start_at": flags.start_at,
        "end_at": flags.end_at,
        "preprocess": _make_preprocess(flags),
        "fold_preprocess": flags.fold_preprocess or None,
    }
    return {name: value for name, value in fields.items() if value or value == 0}


def _make_preprocess(flags: Conversion) -> ImagePreprocess | None:
    fields: dict[str, Any] = {"channels": flags.bgr and "BGR", "resize": flags.resize}
    for name in ("mean", "std", "scale"):
        text = getattr(flags, name) or ""
        try:
            fields[name] = [float(Fraction(n)) for n in re.findall(r"[^\s,()\[\]]+", text)]
        except (ValueError, ZeroDivisionError):
            raise ArgumentError(
                f"--{name} is {text!r}. Expected numbers such as 0.5 or 1/255, joined by commas."
            ) from None
    given = {name: value for name, value in fields.items() if value}
    return ImagePreprocess(**given) if given else None


def _parse_constant(name: str, text: str) -> Any:
    try:
        return json.loads(text.lower())
    except ValueError:
        raise ArgumentError(
            f"--constant {name}={text} is not a number, true, false or a list such as [0,1]."
        ) from None


def open_model(path: Path, conversion: Conversion) -> "qairt.Model | qairt.CompiledModel":
    """Load a file, or convert it as the flags say."""
    if (fields := make_conversion_fields(conversion)).keys() <= {"preprocess"}:
        return qairt.load(path, **fields)
    if path.suffix.lower() in (".bin", ".dlc"):
        raise ArgumentError(
            "--dim, --shape, --constant, --batch, --start-at, --end-at and --fold-preprocess "
            f"apply to a source, but {str(path)!r} is fixed. Leave them out."
        )
    return qairt.convert(path, **fields)


def _list_inputs(path: Path, flags: Conversion) -> Sequence[TensorSpec]:
    if path.suffix.lower() in (".bin", ".dlc"):
        return ()
    if tools.is_torchscript(path):
        # It has no inputs until it is given shapes.
        return pick_graph(open_model(path, flags), None).inputs
    return pick_graph(qairt.load(path), None).inputs


def share_conversion(paths: Sequence[Path], flags: Conversion) -> list[Conversion]:
    """Give each model the --dim, --shape and --constant that name something of its own."""
    if len(paths) < 2 or not (flags.dimensions or flags.shapes or flags.constants):
        return [flags] * len(paths)
    tensors = [_list_inputs(path, flags) for path in paths]
    inputs = [{tensor.name for tensor in own} for own in tensors]
    sizes = [{s for t in own for s in t.shape or () if isinstance(s, str)} for own in tensors]

    def share(flag: str, texts: Sequence[str] | None, known: list[set[str]]) -> list[list[str]]:
        pairs, every = parse_pairs(flag, texts), sorted(set().union(*known))
        if unknown := [name for name in pairs if name not in every]:
            hint = suggest(unknown[0], every) if every else "Leave it out."
            raise ArgumentError(f"{flag} names {unknown[0]!r}, which no model's input has. {hint}")
        return [[f"{n}={value}" for n, value in pairs.items() if n in own] for own in known]

    shared = zip(
        share("--dim", flags.dimensions, sizes),
        share("--shape", flags.shapes, inputs),
        share("--constant", flags.constants, inputs),
        strict=True,
    )
    return [flags._replace(dimensions=d, shapes=s, constants=c) for d, s, c in shared]


def open_device(text: str | None) -> "qairt.Device | None":
    return None if text is None else tools.parse_device(text)


@contextlib.contextmanager
def open_cluster(address: str | None) -> Iterator[Any]:
    """Give a Dask client, or None without an address."""
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise UnsupportedError(
            "--cluster needs Dask: install open-qairt's [cluster] extra."
        ) from None
    try:
        client = Client(address, timeout=15, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise DeviceError(
            f"Cannot reach a Dask scheduler at {address!r}: {error}. Start one with "
            "`dask scheduler`, and give the address that it prints."
        ) from error
    with client:
        yield client


def read_config_fields(
    config: "type[qairt.CompileConfig | qairt.ExecutionConfig]", path: Path, backend: str | None
) -> dict[str, Any]:
    """Give the fields of a config that --config sets."""
    read = config.from_backend_extensions(path, backend=backend)
    return {name: getattr(read, name) for name in read.model_fields_set}


def make_placement_fields(
    model: object, backend: str | None, chip: str | None, on_device: bool, config: Path | None
) -> dict[str, Any]:
    """Say where to run. A chip or a device implies HTP, unless the model is compiled."""
    if backend is None and (chip or on_device) and not isinstance(model, qairt.CompiledModel):
        backend = "HTP"
    fields = {} if config is None else read_config_fields(qairt.ExecutionConfig, config, backend)
    return fields | {"backend": backend, "soc_details": chip}


def pick_graph(model: "qairt.Model | qairt.CompiledModel", name: str | None) -> GraphSpec:
    graphs = model.graphs
    if name is None and len(graphs) > 1:
        raise ArgumentError(f"{model.name!r} has the graphs {cite(graphs)}. Pick one with --graph.")
    if name is not None and name not in graphs:
        raise ArgumentError(f"{model.name!r} has no graph {name!r}. {suggest(name, graphs)}")
    return graphs[name or next(iter(graphs))]


@contextlib.contextmanager
def blame_random_inputs(given: Sequence[str] | None, graph: GraphSpec) -> Iterator[None]:
    """Say of an error that random inputs may have caused it, unless inputs were `given`."""
    try:
        yield
    except (AccuracyError, CompileError, ExecutionError) as error:
        is_open = not all(tensor.is_fixed for tensor in graph.inputs)
        if not given and (is_open or isinstance(error, AccuracyError)):
            sizes = ", with 1 for each open dimension" if is_open else ""
            flag = " or --shape" if is_open else ""
            error.args = (
                f"{error}\nThe inputs were random{sizes}, which may not suit this model. "
                f"Give --input{flag}.",
            )
        raise


def read_inputs(texts: Sequence[str] | None, graph: GraphSpec) -> list[dict[str, Array]] | Path:
    """Read --input as each inference's inputs, or as an input list. Without it, make some up."""
    if not texts:
        return [make_random_inputs(graph)]
    if len(texts) == 1 and Path(texts[0]).suffix.lower() in _LIST_SUFFIXES:
        return require_readable(Path(texts[0]))
    tensors = {tensor.name: tensor for tensor in graph.inputs}
    inferences: list[dict[str, Array]] = [{}]
    for text in texts:
        name, equals, file = text.partition("=")
        if not equals or Path(text).exists():
            name, file = "", text
        name = name.removesuffix(":")
        if name and name not in tensors:
            raise ArgumentError(
                f"--input names {name!r}, which is no input. {suggest(name, tensors)}"
            )
        path = require_readable(Path(file))
        first = next(iter(tensors), "")
        if path.suffix.lower() == ".npz":
            arrays = _read_archive(path, name or (first if len(tensors) == 1 else None))
        else:
            name = name or next((n for n in tensors if n not in inferences[-1]), first)
            arrays = {name: tools.read_input(path, tensors[name])}
        if arrays.keys() & inferences[-1].keys():
            inferences.append({})
        inferences[-1] |= arrays
    return inferences


def _read_archive(path: Path, only_input: str | None) -> dict[str, Array]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
    except (ValueError, TypeError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise ArgumentError(
            f"{str(path)!r} is not an .npz file of plain arrays ({error}). Write it with "
            "numpy.savez(path, **inputs)."
        ) from None
    return {only_input: arrays["arr_0"]} if only_input and list(arrays) == ["arr_0"] else arrays


def make_dataset(texts: Sequence[str], graph: GraphSpec) -> Any:
    """Turn --input into a data set. Paths that hold whole samples are read one at a time."""
    paths = [Path(text) for text in texts]
    are_samples = (
        len(paths) == 1 or len(graph.inputs) == 1 or all(p.suffix == ".npz" for p in paths)
    )
    if are_samples and all(path.exists() for path in paths):
        return paths
    return read_inputs(texts, graph)
