"""`qairt.compare`."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from qairt._accuracy.compare.comparison import Comparison
from qairt._backends.options import RunOptions
from qairt._compiler.conversion import convert_model
from qairt._compiler.request import ConvertOptions
from qairt._compiler.source import Source
from qairt._core.backends import HTP
from qairt._core.errors import ArgumentError
from qairt._frontends.interface import Examples
from qairt._frontends.selection import select_frontend
from qairt._runtime.samples import read_samples
from qairt.api._load import load
from qairt.api._placement import place_stream
from qairt.api._runnable import Runnable
from qairt.api.compiled_model import CompiledModel
from qairt.api.configs._soc import find_one_chip
from qairt.api.model import Model

if TYPE_CHECKING:
    from qairt._frontends.interface import Convertible
    from qairt.api.configs.device import Device


def compare(
    model: "Model | Convertible",
    samples: Any,
    *,
    compiled: CompiledModel | Model | str | os.PathLike[str] | None = None,
    state: Mapping[str, str] | None = None,
    soc_details: Any = None,
    device: "Device | None" = None,
    executor: Any = None,
    progress: bool = False,
) -> Comparison:
    """Set HTP, and a quantized model on the CPU, against float on the CPU, layer by layer.

    Args:
        model: What `convert` takes or gives, best in float.
        samples: Inputs, in any form that a calibration dataset takes.
        compiled: A binary or a quantized model made from `model`, which runs in its place.
        state: `{"output": "input"}`, to treat the samples as one stream.
        soc_details: The chip to emulate; by default SM8650.
        device: Where HTP runs.
        executor: A `concurrent.futures.Executor` or a Dask client that shares the emulator's runs.
        progress: Whether to show a bar on a terminal.

    Returns:
        Each output's and each layer's error. A wrong result is reported there, not raised.

    Raises:
        QairtError: The samples or `compiled` do not fit the model, or it cannot run on HTP.
    """
    from qairt._accuracy.compare.driver import compare_models

    if isinstance(model, Runnable):
        source = model._model
    else:
        frontend = select_frontend(model, Examples(dataset=samples))
        source, samples = convert_model(frontend, ConvertOptions()), frontend.samples or samples
    if not isinstance(source, Source):
        raise ArgumentError(
            f"{source.name!r} holds no ONNX graph to run on the CPU. Pass the model that it was "
            "made from, and this one as `compiled`."
        )
    if state and executor is not None:
        raise ArgumentError(
            "With `state`, each inference needs the one before, so an executor cannot share the "
            "work. Leave it out."
        )
    if compiled is not None and not isinstance(compiled, Runnable):
        compiled = load(compiled)
    chip = None if soc_details is None else find_one_chip(soc_details)
    options, (target,) = place_stream(RunOptions(HTP, chip), device, None, executor)
    inputs = (sample.inputs for sample in read_samples(samples, source.spec, state or {}))
    tested = source if compiled is None else compiled._model
    return compare_models(source, tested, inputs, state or {}, options, target, progress)
