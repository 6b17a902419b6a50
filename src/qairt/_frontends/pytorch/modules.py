"""A private copy of a user's module, which takes and gives flat tensors."""

import copy
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from qairt._core.errors import ArgumentError
from qairt._frontends.pytorch.examples import Call, Parameters

INNER = "qairt_module"
"""The name under which `Flat` holds the user's module."""


def read_parameters(module: torch.nn.Module) -> Parameters:
    found = inspect.signature(module.forward).parameters.values()
    positional = [p for p in found if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return Parameters(
        tuple(p.name for p in positional),
        tuple(p.name for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)),
        sum(p.default is p.empty for p in positional),
        any(p.kind is p.VAR_KEYWORD for p in found),
    )


def copy_for_export(module: torch.nn.Module) -> torch.nn.Module:
    """Copy a module into evaluation mode, in float32 on the CPU."""
    # Deep copying stops at a computed tensor, such as the weight under `weight_norm`.
    held = (value for part in module.modules() for value in vars(part).values())
    memo = {id(x): x.detach() for x in held if isinstance(x, torch.Tensor) and not x.is_leaf}
    own = copy.deepcopy(module, memo).cpu().float()
    own.eval()
    return own


class Flat(torch.nn.Module):  # type: ignore[misc]
    """A module that makes one `Call` of another, and lists the tensors that come back."""

    def __init__(self, module: torch.nn.Module, call: Call) -> None:
        super().__init__()
        self.add_module(INNER, module)
        self.training = False
        # Transformers' language models would otherwise return a cache, which is no tensor.
        is_script = isinstance(module, torch.jit.ScriptModule)
        if not is_script and "use_cache" in read_parameters(module).keywords:
            call = call._replace(
                arguments=call.arguments | {"use_cache": call.arguments.get("use_cache", False)}
            )
        self._apply_call = call.apply

    def run(self, *tensors: torch.Tensor) -> Any:
        return self._apply_call(self.get_submodule(INNER), tensors)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(name_outputs(self.run(*tensors)).values())


def name_outputs(result: Any) -> dict[str, torch.Tensor]:
    """Name a module's results after their keys or fields, or else `output` and their positions."""
    if not (found := dict(_flatten(result, ""))):
        raise ArgumentError("The module returns no tensor. Have its `forward` return its results.")
    return found


def _flatten(item: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(item, torch.Tensor):
        yield name or "output", item
        return
    if hasattr(item, "_asdict"):
        item = item._asdict()
    elif dataclasses.is_dataclass(item) and not isinstance(item, Mapping):
        item = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    if isinstance(item, Mapping):
        for key, value in item.items():
            yield from _flatten(value, f"{name}_{key}" if name else str(key))
    elif isinstance(item, list | tuple):
        for index, value in enumerate(item):
            yield from _flatten(value, f"{name or 'output'}_{index}")
    elif item is not None:
        raise ArgumentError(
            f"The module returns a {type(item).__name__} as {name or 'output'!r}, and a model's "
            "outputs are tensors. Wrap it in a module that returns only those."
        )
