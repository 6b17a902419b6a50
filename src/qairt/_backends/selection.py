"""Chooses the backend for a call."""

from qairt._backends.htp import HtpBackend
from qairt._backends.interface import Backend
from qairt._backends.options import RunOptions
from qairt._backends.ort import CpuBackend, ProviderBackend
from qairt._backends.qnn_provider import QnnProviderBackend
from qairt._backends.sdk import SdkBackend
from qairt._backends.webgpu import WebGpuBackend
from qairt._compiler.artifact import AnyModel, Artifact
from qairt._core.backends import CPU, HTP, BackendSpec
from qairt._core.errors import ArgumentError
from qairt._targets.interface import Target

# The first that takes a call gets it, so the particular come before the general.
_BACKENDS = (QnnProviderBackend, WebGpuBackend, ProviderBackend, CpuBackend, HtpBackend, SdkBackend)


def select_backend(model: AnyModel, options: RunOptions, target: Target) -> Backend:
    """Give the backend that the options ask for, or else the model's own."""
    spec = options.backend or model.backend
    if isinstance(model, Artifact):
        _require_artifact_fits(model, spec, options)
    _require_options_fit(spec, options)
    candidates = (backend(spec, options, target) for backend in _BACKENDS)
    return next(backend for backend in candidates if backend.takes(model))


def _require_artifact_fits(model: Artifact, spec: BackendSpec, options: RunOptions) -> None:
    if options.engine.provider is not None:
        raise ArgumentError(
            f"An execution provider runs ONNX, but {model.name!r} is already lowered to QNN. "
            "Leave `provider` out, or call the model that `qairt.convert` gives."
        )
    if model.is_compiled and spec != model.backend:
        raise ArgumentError(
            f"{model.name!r} is compiled for {model.backend} and cannot run on {spec}. Leave "
            f"`backend` out, or call the uncompiled model with backend={spec.name!r}."
        )


def _require_options_fit(spec: BackendSpec, options: RunOptions) -> None:
    if options.htp_configs and (not spec.per_chip or options.engine.provider):
        where = "an execution provider" if options.engine.provider else f"backend {spec}"
        raise ArgumentError(
            f"{' and '.join(options.htp_configs)} configure the HTP backend, but this call runs on "
            f"{where}. Pass backend='HTP', or leave that out."
        )
    if options.chip is not None and not spec.compiles_ahead:
        raise ArgumentError(
            f"soc_details names the NPU to emulate, but this call runs on {spec}. Pass "
            "backend='HTP', or leave soc_details out."
        )
    for package in options.engine.op_packages:
        if spec == CPU and package.target == HTP.name:
            raise ArgumentError(
                f"Op package {package.path!r} is for HTP, but this call runs on the CPU. Pass "
                "backend='HTP', or the package's CPU build."
            )
