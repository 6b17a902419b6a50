"""What the failures that devices are known for mean, and what to do about each."""

import re
from typing import NamedTuple

from qairt._targets.remote.logs import LogQuery

RELEVANT_LINES = LogQuery(re.compile(r"(?i)qnn|fastrpc|[ac]dsprpc|skel"), max_lines=10)

_CODE = re.compile(
    r"(?i)(?:err|fail)[^\n]{0,200}?(?<![\w./-])(1007|1011|5000|5005|14001)(?![\w/]|\.\d)"
)
_BY_TEXT = {
    # First, since the skeleton cannot be loaded then either.
    r"(?i)lib[ac]dsprpc\.(?:so|dll)[^\n]{0,80}(?:not found|cannot open|no such file)": (
        "The device's FastRPC driver library is missing or unusable. Install the board's fastrpc "
        "package, and give this user access to /dev/fastrpc-*."
    ),
    r"(?i)lpaiskel[^\n]{0,120}(?:fail|error|0x8000)|(?:fail|error)[^\n]{0,120}lpaiskel": (
        "The audio DSP could not load libQnnLpaiSkel.so. It takes only a signed one, from root: "
        "sign the SDK's with the Hexagon SDK, and put it into lib/lpai-v*/signed."
    ),
    r"(?i)(?:failed|unable) to load skel|skel[^\n]{0,80}(?:not found|no such file)|0x80000406": (
        "The NPU could not load its skeleton library, {skeleton}. It must be for this chip, from "
        "the same SDK as the stub, and in a folder of ADSP_LIBRARY_PATH (which is split at ';'). "
        "With QAIRT_SDK_ROOT or `qairt fetch-runtime`, a matching set is sent."
    ),
    r"GLIBC(?:XX)?_[\d.]+' not found": (
        "These libraries need a newer C library than the device has. Set QAIRT_SDK_ROOT to an SDK "
        "with a build for its system, or update the system."
    ),
    r"(?i)exec format error|not executable: 64-bit|wrong ELF class": (
        "These files are for another processor than the device's. Check the device's type."
    ),
    r"(?i)failed to map segment|qnn-net-run: (?:can't execute: )?permission denied": (
        "The folder on the device does not allow programs to run. Set QAIRT_DEVICE_DIR to one on a "
        "file system that is not mounted noexec."
    ),
    r"(?i)no space left": (
        "The device's disk is full. Free space with `qairt devices clean`, or set QAIRT_DEVICE_DIR "
        "to another folder on the device."
    ),
}
_LOST_THE_NPU = (
    "This error means that QNN lost contact with the NPU, as when its subsystem crashes and "
    "restarts. What was loaded is gone, and must be loaded again. The device's log has the cause."
)
_BY_CODE = {
    1007: _LOST_THE_NPU,
    1011: _LOST_THE_NPU,
    5000: (
        "Error 5000 means that the device's QNN cannot read this binary: it is for another chip, "
        "or from a newer SDK. Compile it again for this device's chip, with "
        "CompileConfig(sdk_root=...) if the device's SDK is older."
    ),
    5005: (
        "Error 5005 means that the binary asks for what this NPU does not have, most often more "
        "VTCM or another architecture. Compile it again for this device's chip, without "
        "vtcm_size_in_mb."
    ),
    14001: (
        "Error 14001 means that QNN could not open the NPU: {skeleton} was not found or does not "
        "match, the chip is not the one named, or this user may not open /dev/fastrpc-*. The log "
        "tells which."
    ),
}


class Diagnosis(NamedTuple):
    """QNN's error code, and what the failure means if it is a known one."""

    code: int | None
    explanation: str | None


def diagnose(text: str, code: int | None, arch: int | None) -> Diagnosis:
    """Recognize a failure by its code, or by all that the failing program said."""
    if code is None and (mentioned := _CODE.search(text)):
        code = int(mentioned[1])
    known = (meaning for pattern, meaning in _BY_TEXT.items() if re.search(pattern, text))
    explanation = next(known, _BY_CODE.get(code or 0))
    skeleton = f"libQnnHtpV{arch or '*'}Skel.so"
    return Diagnosis(code, explanation and explanation.format(skeleton=skeleton))
