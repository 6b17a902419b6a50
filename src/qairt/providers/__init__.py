"""ONNX Runtime's execution providers, added with checked options and no silent fallback."""

from qairt.api._providers.options import QnnOptions, XnnpackOptions
from qairt.providers._append import append_execution_provider
from qairt.providers._availability import list_providers
from qairt.providers._conversion import to_execution_config, to_qnn_options

__all__ = [
    "QnnOptions",
    "XnnpackOptions",
    "append_execution_provider",
    "list_providers",
    "to_execution_config",
    "to_qnn_options",
]
