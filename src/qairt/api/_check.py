"""`qairt.check`."""

import os
from typing import TYPE_CHECKING

from qairt._accuracy.check.report import CheckReport
from qairt._compiler.source import Source
from qairt._core.chips import resolve_chip
from qairt._core.errors import ArgumentError
from qairt.api._convert import convert
from qairt.api._runnable import Runnable
from qairt.api.configs._soc import SocDetails, chip_of, one_soc
from qairt.api.configs.common import ExecutionInputData
from qairt.api.converter._dataset import with_samples
from qairt.api.model import Model

if TYPE_CHECKING:
    import onnx


def check(
    model: "str | os.PathLike[str] | onnx.ModelProto | Model",
    *,
    soc_details: str | SocDetails | None = None,
    samples: ExecutionInputData | None = None,
) -> CheckReport:
    """Say which nodes the NPU would reject, what may go numerically wrong, and what is repaired.

    Nothing is compiled or run on the NPU. With `samples`, or those that a `Model` was converted
    with, open dimensions take their sizes and the range of every tensor is measured on the CPU.
    """
    from qairt._accuracy.check.checker import check_source

    chip = resolve_chip() if soc_details is None else chip_of(one_soc(soc_details))
    source = (model if isinstance(model, Runnable) else convert(model))._runner.model
    if not isinstance(source, Source):
        raise ArgumentError(
            f"{source.name!r} is already lowered or compiled, and `check` reads ONNX. Pass the "
            "model that it was made from."
        )
    if samples is not None:
        source = with_samples(source, samples)
    return check_source(source, chip)
