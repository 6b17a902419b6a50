"""`qairt.estimate`."""

import os
from typing import TYPE_CHECKING

from qairt._compiler.artifact import Artifact
from qairt._compiler.simulation import estimate_artifact
from qairt._core.costs import Estimate
from qairt._core.errors import ArgumentError
from qairt.api._compile import compile
from qairt.api._convert import convert
from qairt.api._load import load
from qairt.api._runnable import Runnable
from qairt.api.compiled_model import CompiledModel
from qairt.api.compiler.config import CompileConfig
from qairt.api.configs._soc import SocDetails, find_one_chip
from qairt.api.model import Model

if TYPE_CHECKING:
    from qairt._frontends.interface import Convertible


def estimate(
    model: "Model | CompiledModel | Convertible",
    *,
    soc_details: str | SocDetails | None = None,
    config: CompileConfig | None = None,
) -> Estimate:
    """Give Qualcomm's estimate of a model's time and memory traffic on a chip. It needs no device.

    Args:
        model: A path, a `Model`, or what `compile` gave.
        soc_details: The chip; by default that of `config`, or else SM8650.
        config: How to compile a model that is not compiled yet.

    Returns:
        The estimate. Its `simulated_as` names the chip whose timing model gave the latency.

    Raises:
        QairtError: The model cannot be compiled, or is a binary that holds no estimate.
    """
    if not isinstance(model, Runnable):
        model = load(model) if isinstance(model, str | os.PathLike) else convert(model)
    if isinstance(model, CompiledModel):
        artifact = model._artifact
        chip = soc_details and find_one_chip(soc_details)
        if config is not None or (chip and chip.name != model.chipset):
            raise ArgumentError(
                f"{model.name!r} is already compiled for {model.chipset}, so no other chip or "
                "config applies. Pass the model that it was made from."
            )
        return estimate_artifact(
            artifact, list(artifact.sources.values()) if artifact.recipe else []
        )
    assert isinstance(model, Model)
    if soc_details is not None:
        if isinstance(config, CompileConfig) and config.soc_details is not None:
            raise ArgumentError("Both `soc_details` and `config` name a chip. Give it only once.")
        config = CompileConfig(backend="HTP") if config is None else config.model_copy()
        config.soc_details = soc_details
    given, artifact = model._model, compile(model, config=config)._artifact
    return estimate_artifact(
        artifact, [given] if isinstance(given, Artifact) else [*artifact.sources.values()]
    )
