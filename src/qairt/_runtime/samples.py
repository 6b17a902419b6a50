"""Reads a set of samples, for calibration or comparison, one checked sample at a time."""

import contextlib
import itertools
import os
import re
import zipfile
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qairt._compiler.source import Source
from qairt._core.errors import ArgumentError, cite
from qairt._core.tensors import Array, GraphSpec, TensorSpec, Values, copy_values
from qairt._formats.input_files import read_input_file
from qairt._formats.pictures import IMAGE_SUFFIXES
from qairt._protocol.scratch import make_scratch_folder
from qairt._runtime.inputs import Signature
from qairt._runtime.state import require_state_names

_SAMPLE_SUFFIXES = IMAGE_SUFFIXES | {".npy", ".npz", ".raw", ".bin"}


class Sample(NamedTuple):
    """One set of the model's inputs."""

    label: str
    """How a message names it: `sample 3`, or `sample 3 (photos/cat.npy)`."""
    inputs: dict[str, Array]


def read_samples(dataset: Any, spec: GraphSpec, state: Mapping[str, str]) -> Iterator[Sample]:
    """Read a data set. The first sample has every input: state that it lacks starts at zero."""
    form = Signature(spec)
    require_state_names(state, spec)
    data = form.drop(state.values())
    count = 0
    for file, item in _list_items(dataset, data):
        where = f" ({file})" if file else ""
        try:
            named = data.name_inputs(_read_file(file, data) if file else item)
            given = form.drop(set(state.values()) - named.keys())
            for arrays in _unstack(named, spec):
                inputs = given.check(arrays)
                zeros = {} if count else _make_zero_state(spec, inputs)
                yield Sample(f"sample {count}{where}", inputs | zeros)
                count += 1
        except ArgumentError as error:
            raise ArgumentError(f"Cannot use sample {count}{where}: {error}") from None
    if not count:
        raise ArgumentError(
            f"The data for {spec.name!r} has no samples. Give at least one; a generator that "
            "has been read before is empty."
        )


def add_samples(source: Source, dataset: Any) -> Source:
    """Give a source typical inputs, on which repairs and checks measure ranges."""
    return source.with_samples(
        [copy_values(s.inputs) for s in read_samples(dataset, source.spec, {})]
    )


def prepare_files(dataset: Any, prepare: Callable[[Path], Any]) -> Iterator[Any]:
    """Give what a user's function makes of each file that a data set names, or has in a folder."""
    for item in dataset if isinstance(dataset, list | tuple) else [dataset]:
        if not _is_path(item):
            raise ArgumentError(
                f"`preprocess` is a function of a file's path, but the dataset has a "
                f"{type(item).__name__}. Give a folder or a list of paths."
            )
        yield from map(
            prepare, _list_files(Path(item), None) if Path(item).is_dir() else [Path(item)]
        )


def require_batch(spec: GraphSpec, size: int) -> None:
    for tensor in spec.inputs if size > 1 else spec.inputs[:1]:
        own = (tensor.shape or (1 if tensor.shape == () else None,))[0]
        if isinstance(own, int) and own != size:
            raise ArgumentError(
                f"batch_size is {size}, but {spec.name!r} takes {tensor}. Convert it with "
                f"batch={size}, or leave batch_size out."
            )


def join_samples(dataset: Any, most: int | None, spec: GraphSpec, size: int) -> Iterator[Values]:
    """Join samples into batches. The last is filled up with its own samples again."""
    inputs = (replace(t, shape=t.shape and (1, *t.shape[1:])) for t in spec.inputs)
    singles = read_samples(dataset, replace(spec, inputs=tuple(inputs)), {})
    rows = (sample.inputs for sample in itertools.islice(singles, most))
    while group := list(map(copy_values, itertools.islice(rows, size))):
        filled = list(itertools.islice(itertools.cycle(group), size))
        yield {name: np.concatenate([row[name] for row in filled]) for name in group[0]}


@contextlib.contextmanager
def make_rereadable(
    dataset: Any, read: Callable[[], Iterator[Sample]]
) -> Iterator[Callable[[], Iterator[Sample]]]:
    """Let `read` be called again. Data that may not repeat itself waits on disk meanwhile."""
    if isinstance(dataset, str | os.PathLike | np.ndarray | Mapping | list | tuple):
        yield read
        return
    with make_scratch_folder() as folder:
        index = []
        for number, (label, inputs) in enumerate(read()):
            np.savez(Path(folder, f"{number}.npz"), *inputs.values())
            index.append((label, tuple(inputs)))

        def read_again() -> Iterator[Sample]:
            for number, (label, names) in enumerate(index):
                arrays = _read_npz(Path(folder, f"{number}.npz")).values()
                yield Sample(label, dict(zip(names, arrays, strict=True)))

        yield read_again


def _make_zero_state(spec: GraphSpec, given: Values) -> dict[str, Array]:
    missing = [tensor for tensor in spec.inputs if tensor.name not in given]
    if unknown := [tensor.name for tensor in missing if not tensor.is_fixed]:
        raise ArgumentError(
            f"the state {cite(unknown)} has open dimensions, so it cannot start at zero. Give "
            "it in the first sample, or fix its shape when converting."
        )
    return {tensor.name: np.zeros(tensor.fixed_shape, tensor.dtype) for tensor in missing}


def _list_items(dataset: Any, form: Signature) -> Iterator[tuple[Path | None, Any]]:
    """Give each item, or else the file that holds it."""
    are_paths = isinstance(dataset, list | tuple) and all(map(_is_path, dataset))
    several = are_paths or (form.is_several(dataset) and not _is_path(dataset))
    for item in dataset if several else [dataset]:
        if not _is_path(item):
            yield None, item
        elif Path(item).is_dir():
            yield from ((file, None) for file in _list_files(Path(item)))
        elif Path(item).suffix.lower() in _SAMPLE_SUFFIXES:
            yield Path(item), None
        else:
            yield from ((None, line) for line in form.iterate(item))


def _is_path(item: object) -> bool:
    return isinstance(item, str | os.PathLike)


def _list_files(folder: Path, suffixes: Container[str] | None = _SAMPLE_SUFFIXES) -> list[Path]:
    """List the samples in natural order, so that frame10 of a stream follows frame9."""
    files = [
        path
        for path in folder.iterdir()
        if (path.is_file() if suffixes is None else path.suffix.lower() in suffixes)
        and not path.name.startswith(".")
    ]
    if not files:
        raise ArgumentError(
            f"The folder '{folder}' has no .npy, .npz, .raw, .bin or image file. Put one for each "
            "sample directly in it."
        )
    return sorted(files, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), path.name))


def _read_file(path: Path, form: Signature) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return _read_npz(path)
    if len(form.tensors) != 1:
        raise ArgumentError(
            f"it holds one array, and the inputs are {cite(t.name for t in form.tensors)}. Use "
            ".npz files with those names, or an input list."
        )
    (tensor,) = form.tensors
    if suffix == ".npy":
        stack = read_input_file(path, replace(tensor, shape=None))
        if tensor.accepts(stack.shape) or _count_stacked(stack, tensor):
            return stack
    is_float = tensor.dtype.kind == "f"
    return read_input_file(path, replace(tensor, quantization=None) if is_float else tensor)


def _read_npz(path: Path) -> dict[str, Array]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    except (OSError, EOFError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise ArgumentError(
            f"it is not an .npz file of numbers ({error}). Write it with `numpy.savez`."
        ) from None


def _count_stacked(array: Any, tensor: TensorSpec) -> int:
    """Count the samples along the first axis of a stack; 0 if the array is not one."""
    shape = tuple(getattr(array, "shape", ()))
    if not shape or tensor.accepts(shape):
        return 0
    return shape[0] if tensor.accepts(shape[1:]) or tensor.accepts((1, *shape[1:])) else 0


def _unstack(arrays: dict[str, Any], spec: GraphSpec) -> Iterator[dict[str, Any]]:
    tensors = {tensor.name: tensor for tensor in spec.inputs}
    counts = {
        name in tensors and _count_stacked(array, tensors[name]) for name, array in arrays.items()
    }
    if len(counts) != 1 or 0 in counts:
        yield arrays
        return
    for index in range(counts.pop()):
        yield {
            name: array[index] if tensors[name].accepts(array.shape[1:]) else array[index][None]
            for name, array in arrays.items()
        }
