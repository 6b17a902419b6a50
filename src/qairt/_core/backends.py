"""What each of QNN's backends is like: the facts that the layers below `_backends` go by."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BackendSpec:
    """A backend's name and traits. An execution provider has a name alone."""

    name: str
    qnn_id: int = 0
    compiles_ahead: bool = False
    """It loads context binaries. The others prepare a graph where it runs."""
    per_chip: bool = False
    """Its compiler builds for one chip's Hexagon, under the HTP options."""
    narrow: bool = False
    """It computes floats in fp16, and int64 in 32 bits."""
    saturates: bool = False
    """An overflow gives its largest number rather than an infinity, and so goes unseen."""
    in_npu: bool = False
    """It is a part of a chip that `soc_details` can name."""
    on_dsp: bool = False
    """A device needs a stub and a skeleton for it, and its x86 library is an emulator."""
    in_wheel: bool = False
    """Its library comes with onnxruntime-qnn."""
    needs_adreno: bool = False

    @property
    def library_stem(self) -> str:
        """The middle of its library's name, such as `HtpMcp` in libQnnHtpMcp.so."""
        return self.name.title().replace("_", "")

    def __str__(self) -> str:
        return self.name


CPU = BackendSpec("CPU", 3)
GPU = BackendSpec("GPU", 4, in_wheel=True, needs_adreno=True)
HTP = BackendSpec(
    "HTP", 6, compiles_ahead=True, per_chip=True, narrow=True, saturates=True, in_npu=True,
    on_dsp=True, in_wheel=True,
)  # fmt: skip
AIC = BackendSpec("AIC", 8, compiles_ahead=True, saturates=True)
HTP_MCP = BackendSpec("HTP_MCP", 11, compiles_ahead=True, saturates=True, in_npu=True)
LPAI = BackendSpec("LPAI", 12, compiles_ahead=True, saturates=True, in_npu=True, on_dsp=True)

BACKENDS = {backend.name: backend for backend in (CPU, GPU, HTP, AIC, HTP_MCP, LPAI)}
