"""The example call with which a module is exported, from the user's samples or declared inputs."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from qairt._core.errors import ArgumentError, cite, suggest
from qairt._core.tensors import TensorSpec, to_numpy
from qairt._frontends.interface import Examples


class Parameters(NamedTuple):
    """The names that a `forward` takes."""

    positional: tuple[str, ...]
    keywords: tuple[str, ...]
    """All that may be passed by name."""
    required: int
    takes_any: bool = False


class Call(NamedTuple):
    """One call of a module. Its tensors become the model's inputs, and its settings constants."""

    tensors: dict[str, torch.Tensor]
    settings: dict[str, Any]
    by_position: bool
    open_axes: dict[str, dict[int, str]]
    """By input, the names of the axes whose sizes differ among the samples."""
    samples: list[dict[str, Any]] | None
    """All the samples by the inputs' names, if they were given in memory."""


def make_call(examples: Examples, parameters: Parameters, origin: str) -> Call:
    items = _list_items(examples.samples, parameters)
    is_given = bool(items)
    if not (items or examples.declared):
        items = _list_items(examples.dataset, parameters)
    if not items:
        if not examples.declared or not all(tensor.is_fixed for tensor in examples.declared):
            raise ArgumentError(
                f"{origin} is exported by calling it, so it needs an example of its inputs "
                f"({cite(parameters.positional[: max(parameters.required, 1)])}). Pass `samples` "
                "as tensors or arrays, or give every input's shape in input_tensor_config."
            )
        tensors = {tensor.name: _make_up(tensor) for tensor in examples.declared}
        by_position = not tensors.keys() <= set(parameters.keywords)
        return Call(_resize(tensors, examples.batch), {}, by_position, {}, None)

    by_position = not isinstance(items[0], Mapping)
    named = [_name(item, parameters, origin) for item in items]
    settings = {name: value for name, value in named[0].items() if not hasattr(value, "shape")}
    if unfit := [n for n, v in settings.items() if not isinstance(v, int | float | str | None)]:
        raise ArgumentError(
            f"The sample for {origin} has a {type(settings[unfit[0]]).__name__} for {unfit[0]!r}. "
            "Expected a tensor, an array or a plain setting: wrap the module in one that takes "
            "each tensor as an argument of its own."
        )
    samples = [{n: to_numpy(v) for n, v in each.items() if n not in settings} for each in named]
    declared = {tensor.name: tensor for tensor in examples.declared}
    tensors = {
        name: _to_models_form(torch.from_numpy(array.copy()), declared.get(name))
        for name, array in samples[0].items()
    }
    open_axes = _find_open_axes(samples, tensors, declared)
    if settings and by_position:
        by_position = not named[0].keys() <= set(parameters.keywords)
    call = Call(_resize(tensors, examples.batch), settings, by_position, open_axes, samples)
    return call if is_given else call._replace(samples=None)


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


def _make_up(tensor: TensorSpec) -> torch.Tensor:
    """Draw an input. Integers are 0 or 1, which is a valid index and a valid mask."""
    generator = np.random.default_rng(0)
    is_float = tensor.dtype.kind == "f"
    shape = tensor.fixed_shape
    drawn = generator.standard_normal(shape) if is_float else generator.integers(0, 2, shape)
    return _to_models_form(torch.from_numpy(np.asarray(drawn, tensor.dtype)), tensor)


def _to_models_form(given: torch.Tensor, declared: TensorSpec | None) -> torch.Tensor:
    """Undo what conversion will add: PyTorch computes on floats, with the channels first."""
    is_pixels = declared is not None and declared.dtype == np.uint8
    if given.is_floating_point() or is_pixels:
        given = given.float()
    if declared is not None and declared.layout in ("NFC", "NHWC", "NDHWC"):
        given = given.movedim(-1, 1).contiguous()
    return given


def _resize(tensors: dict[str, torch.Tensor], batch: int | None) -> dict[str, torch.Tensor]:
    if batch is None:
        return tensors
    return {n: x[torch.arange(batch) % len(x)] if x.ndim else x for n, x in tensors.items()}


def _find_open_axes(
    samples: Sequence[Mapping[str, Any]],
    tensors: Mapping[str, torch.Tensor],
    declared: Mapping[str, TensorSpec],
) -> dict[str, dict[int, str]]:
    """Name the axes that vary. Those that vary alike share a name."""
    names: dict[tuple[int, ...], str] = {}
    found: dict[str, dict[int, str]] = {}
    for name in tensors:
        arrays = (torch.from_numpy(np.empty(s[name].shape, bool)) for s in samples if name in s)
        shapes = [_to_models_form(each, declared.get(name)).shape for each in arrays]
        for axis, sizes in enumerate(zip(*shapes, strict=False)):
            if len(set(sizes)) > 1:
                found.setdefault(name, {})[axis] = names.setdefault(sizes, f"{name}_{axis}")
    return found
