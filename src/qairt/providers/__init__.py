"""ONNX Runtime's execution providers, added with checked options and no silent fallback."""

from typing import TYPE_CHECKING

from qairt._core.errors import ArgumentError, UnsupportedError
from qairt._protocol.messages import EngineError
from qairt._worker.ort_providers import attach
from qairt.api._providers.options import QnnOptions, XnnpackOptions
from qairt.api._providers.resolve import Options, resolve_provider
from qairt.providers._availability import list_providers
from qairt.providers._conversion import to_execution_config, to_qnn_options

if TYPE_CHECKING:
    import onnxruntime

__all__ = [
    "QnnOptions",
    "XnnpackOptions",
    "append_execution_provider",
    "list_providers",
    "to_execution_config",
    "to_qnn_options",
]


def append_execution_provider(
    session_options: "onnxruntime.SessionOptions",
    provider_name: str,
    provider_options: Options = None,
) -> None:
    """Add a provider, below those already added in priority. A plugin is found and registered.

    Create the session without `providers=`, which would replace this. It runs in your process,
    so a crash in a provider's library ends it.

    Raises a `QairtError`, and leaves `session_options` as they were, if an option is wrong or the
    provider cannot run here.
    """
    name, options = resolve_provider(provider_name, provider_options)

    import onnxruntime

    if not isinstance(session_options, onnxruntime.SessionOptions):
        raise ArgumentError(
            f"session_options is a {type(session_options).__name__}. "
            "Expected an onnxruntime.SessionOptions."
        )
    try:
        attach(session_options, name, options)
    except EngineError as error:
        kind = UnsupportedError if error.unavailable else ArgumentError
        raise kind(str(error)) from error.__cause__
