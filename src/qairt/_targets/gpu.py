"""What `backend="GPU"` means: QNN's library on Adreno, and WebGPU on any other GPU."""

from typing import Literal

from qairt._core.chips import Chip
from qairt._protocol.platforms import is_arm
from qairt._targets.chip_names import is_snapdragon


def choose_gpu_engine(chip: Chip | None, local: bool) -> Literal["qnn", "webgpu"]:
    """Choose the GPU's engine. `chip` is the target's own, never one that is only emulated."""
    if not local:
        return "webgpu" if chip is None else "qnn"
    # Off Arm, libQnnGpu starts only in tuning mode, which opens a network connection.
    if not is_arm():
        return "webgpu"
    return "qnn" if chip is not None or is_snapdragon() else "webgpu"
