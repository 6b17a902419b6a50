"""`qairt.check`."""

from typing import TYPE_CHECKING

from qairt._accuracy.check.report import CheckReport
from qairt._compiler.source import Source
from qairt._core.errors import ArgumentError
from qairt._runtime.samples import add_samples
from qairt._targets.local import LOCAL
from qairt.api._convert import convert
from qairt.api._runnable import Runnable
from qairt.api.configs._soc import SocDetails, find_one_chip
from qairt.api.configs.common import ExecutionInputData
from qairt.api.model import Model

if TYPE_CHECKING:
    from qairt._frontends.interface import Convertible


def check(
    model: "Model | Convertible",
    *,
    soc_details: str | SocDetails | None = None,
    samples: ExecutionInputData | None = None,
) -> CheckReport:
    """Say which nodes the NPU would reject, what may go numerically wrong, and what is repaired.

    Args:
        model: What `convert` takes or gives. It is compiled, but not run on the NPU.
        soc_details: The chip; by default SM8650, or on a Snapdragon its own.
        samples: Typical inputs, if the `Model` has none. Open dimensions take their sizes, and the
            range of every tensor is measured on them.

    Returns:
        The findings. Its `ok` says whether the model is ready.

    Raises:
        QairtError: The model cannot be read, or is already compiled.
    """
    from qairt._accuracy.check.checker import check_source

    chip = LOCAL.find_default_chip() if soc_details is None else find_one_chip(soc_details)
    source = (model if isinstance(model, Runnable) else convert(model, samples=samples))._model
    if not isinstance(source, Source):
        raise ArgumentError(
            f"{source.name!r} is already lowered or compiled, and `check` reads ONNX. Pass the "
            "model that it was made from."
        )
    if samples is not None and isinstance(model, Runnable):
        source = add_samples(source, samples)
    return check_source(source, chip)
