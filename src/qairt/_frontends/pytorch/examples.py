"""The example call with which a module is exported, from the user's samples or declared inputs."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from qairt._core.errors import ArgumentError, cite, suggest
from qairt._core.tensors import Array, TensorSpec, to_numpy
from qairt._frontends.interface import Examples

_MOST_SHAPES = 4


class Parameters(NamedTuple):
    """The names that a `forward` takes."""

    positional: tuple[str, ...]
    keywords: tuple[str, ...]
    """All that may be passed by name."""
    required: int
    takes_any: bool = False


@dataclass(frozen=True)
class _Slot:
    """The place of an input among a call's arguments."""

    name: str


class Call(NamedTuple):
    """One call of a module. Its tensors become the model's inputs, and its settings constants."""

    trials: list[dict[str, torch.Tensor]]
    """The inputs: the example, then samples of other shapes."""
    arguments: dict[str, Any]
    """By parameter, a slot, a setting, or a list, tuple or dict of those."""
    by_position: int
    """How many of them are passed without their names."""
    open_axes: dict[str, dict[int, str]]
    """By input, the names of the axes whose sizes differ among the samples."""
    samples: list[dict[str, Array]] | None
    """All the samples by the inputs' names, if they were given in memory."""

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return self.trials[0]

    def apply(self, function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> Any:
        named = dict(zip(self.tensors, tensors, strict=True))

        def fill(_: str, leaf: Any) -> Any:
            return named[leaf.name] if isinstance(leaf, _Slot) else leaf

        pairs = [(name, map_leaves(fill, item, name)) for name, item in self.arguments.items()]
        count = self.by_position
        return function(*(value for _, value in pairs[:count]), **dict(pairs[count:]))


def map_leaves(change: Callable[[str, Any], Any], item: Any, name: str = "") -> Any:
    """Rebuild nested lists, tuples and dicts. `change` gets each leaf's name, such as `hx_0`."""
    if isinstance(item, Mapping):
        return {key: map_leaves(change, each, f"{name}_{key}") for key, each in item.items()}
    if isinstance(item, list | tuple):
        parts = (map_leaves(change, each, f"{name}_{index}") for index, each in enumerate(item))
        return getattr(item, "_make", type(item))(parts)
    return change(name, item)


def make_call(examples: Examples, parameters: Parameters, origin: str) -> Call:
    data = examples.samples
    if data is None and not examples.declared:
        data = examples.dataset
    # Calibration data may be large, and is read again.
    is_partial = isinstance(data, DataLoader) and data is not examples.samples
    if isinstance(data, DataLoader):
        data = list(itertools.islice(data, 1 if is_partial else None))
    declared = {tensor.name: tensor for tensor in examples.declared}
    if items := _list_items(data, parameters):
        named = [_name(item, parameters, origin) for item in items]
        by_position = not isinstance(items[0], Mapping)
    elif declared and all(tensor.is_fixed for tensor in examples.declared):
        named = [{name: _make_up(tensor) for name, tensor in declared.items()}]
        by_position = not declared.keys() <= set(parameters.keywords)
    else:
        raise ArgumentError(
            f"{origin} is exported by calling it, so it needs an example of its inputs "
            f"({cite(parameters.positional[: max(parameters.required, 1)])}). Pass `samples` as "
            "tensors or arrays, or give every input's shape in input_tensor_config."
        )
    constants = examples.constants
    fixed = _name({n: constants[n] for n in constants if n in parameters.keywords}, parameters, "")
    calls = [_take_tensors(each | fixed, origin) for each in named]
    arguments, arrays = calls[0][0], [own for _, own in calls]
    for number, (other, _) in enumerate(calls):
        if differing := [n for n in arguments | other if arguments.get(n) != other.get(n)]:
            raise ArgumentError(
                f"Sample {number} for {origin} differs from the first in {cite(differing)}. A "
                "model has one set of inputs and settings: make them alike, or pass a tensor there."
            )
    by_shapes: dict[object, dict[str, Array]] = {}
    for each in arrays:
        by_shapes.setdefault(tuple(each[name].shape for name in arrays[0]), each)
    trials = [
        {n: _to_models_form(each[n], declared.get(n)) for n in arrays[0]}
        for each in by_shapes.values()
    ]
    open_axes = _find_open_axes(trials)
    # A branch on a size shows at the extremes.
    others = sorted(trials[1:], key=lambda each: sum(x.numel() for x in each.values()))
    del others[_MOST_SHAPES // 2 : -_MOST_SHAPES // 2]
    trials = [_resize(each, examples.batch, constants) for each in (trials[0], *others)]
    samples = [{n: x for n, x in each.items() if n not in constants} for each in arrays]
    count = len(named[0]) * by_position
    return Call(trials, arguments, count, open_axes, samples if items and not is_partial else None)


def _take_tensors(given: dict[str, Any], origin: str) -> tuple[dict[str, Any], dict[str, Array]]:
    """Give a call's arguments with slots for its tensors, and those by name."""
    arrays = {}

    def take(name: str, leaf: Any) -> Any:
        if hasattr(leaf, "shape"):
            arrays[name] = to_numpy(leaf)
            return _Slot(name)
        if isinstance(leaf, int | float | str | None):
            return leaf
        raise ArgumentError(
            f"The sample for {origin} has a {type(leaf).__name__} for {name!r}. Expected a tensor, "
            "an array or a plain setting: wrap the module in one that takes each tensor as an "
            "argument of its own."
        )

    return {name: map_leaves(take, item, name) for name, item in given.items()}, arrays


def _list_items(samples: Any, parameters: Parameters) -> Sequence[Any]:
    """List the samples that are in memory. A tuple is one call's arguments, as in PyTorch."""
    if isinstance(samples, Mapping | np.ndarray | torch.Tensor):
        return [samples]
    if not isinstance(samples, list | tuple) or not samples:
        return []
    if isinstance(samples[0], str | os.PathLike):
        return []
    is_flat = hasattr(samples[0], "shape")
    is_one_call = parameters.required > 1 or isinstance(samples, tuple)
    return [samples] if is_flat and is_one_call else samples


def _name(item: Any, parameters: Parameters, origin: str) -> dict[str, Any]:
    known = parameters.keywords
    if not isinstance(item, Mapping):
        values = item if isinstance(item, list | tuple) else [item]
        names = [*parameters.positional, *(f"input_{index}" for index in range(len(values)))]
        return dict(zip(names, values, strict=False))
    if not parameters.takes_any and (unknown := [name for name in item if name not in known]):
        raise ArgumentError(
            f"The sample has {unknown[0]!r}, which the `forward` of {origin} does not take. "
            f"{suggest(unknown[0], known)}"
        )
    return {name: item[name] for name in (*known, *item) if name in item}


def _make_up(tensor: TensorSpec) -> Array:
    """Draw an input. Integers are 0 or 1, which is a valid index and a valid mask."""
    generator = np.random.default_rng(0)
    is_float = tensor.dtype.kind == "f"
    shape = tensor.fixed_shape
    drawn = generator.standard_normal(shape) if is_float else generator.integers(0, 2, shape)
    return np.asarray(drawn, tensor.dtype)


def _to_models_form(array: Array, declared: TensorSpec | None) -> torch.Tensor:
    """Undo what conversion will add: PyTorch computes on floats, with the channels first."""
    given = torch.from_numpy(array.copy())
    is_pixels = declared is not None and declared.dtype == np.uint8
    if given.is_floating_point() or is_pixels:
        given = given.float()
    if declared is not None and declared.layout in ("NFC", "NHWC", "NDHWC"):
        given = given.movedim(-1, 1).contiguous()
    return given


def _resize(
    tensors: dict[str, torch.Tensor], batch: int | None, constants: Mapping[str, Array]
) -> dict[str, torch.Tensor]:
    return {
        name: x[torch.arange(batch) % len(x)] if batch and x.ndim and name not in constants else x
        for name, x in tensors.items()
    }


def _find_open_axes(trials: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, dict[int, str]]:
    """Name the axes that vary. Those that vary alike share a name."""
    names: dict[tuple[int, ...], str] = {}
    found: dict[str, dict[int, str]] = {}
    for name in trials[0]:
        for axis, sizes in enumerate(zip(*(each[name].shape for each in trials), strict=False)):
            if len(set(sizes)) > 1:
                found.setdefault(name, {})[axis] = names.setdefault(sizes, f"{name}_{axis}")
    return found
