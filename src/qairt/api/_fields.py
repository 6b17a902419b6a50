"""What CompileConfig and ExecutionConfig have in common."""

import logging
import os
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from qairt._core.errors import suggest
from qairt.api._base import AISWBaseModel
from qairt.api.common.backends.htp.config import HtpContextConfig, HtpDeviceConfig
from qairt.api.common.backends.htp_mcp.config import HtpMcpContextConfig, HtpMcpDeviceConfig
from qairt.api.configs._profiling import OpPackageIdentifier, ProfilingLevel, ProfilingOption
from qairt.api.configs._soc import SocDetails, get_soc_details

_OTHER_LEVELS = {"VERBOSE": logging.DEBUG, "TRACE": 5, "DISABLED": 51}


def parse_log_level(level: str) -> int:
    levels = logging.getLevelNamesMapping() | _OTHER_LEVELS
    name = level.strip().upper()
    if name.isascii() and name.isdigit() and len(name) < 4:
        return int(name)
    if name not in levels:
        known = (known.lower() for known in levels)
        raise ValueError(f"Unknown log level {level!r}. {suggest(level, known)}")
    return levels[name]


def _check_log_level(value: object) -> object:
    parse_log_level(str(value))
    return str(value)


def _check_soc_spec(value: str | SocDetails | None) -> str | SocDetails | None:
    if isinstance(value, str):
        get_soc_details(value)
    return value


def _split_commas(value: object) -> object:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


class BackendConfig(AISWBaseModel):
    """The options that compiling and running share. The backend's also exist as its JSON."""

    soc_details: Annotated[str | SocDetails | None, AfterValidator(_check_soc_spec)] = None
    """The chip to compile for, or to emulate."""
    device_custom_configs: list[HtpDeviceConfig] | list[HtpMcpDeviceConfig] | None = None
    """A CompileConfig fills them in from `soc_details`, unless they are given."""
    context_custom_configs: list[HtpContextConfig] | list[HtpMcpContextConfig] | None = None
    op_packages: Annotated[list[OpPackageIdentifier] | None, BeforeValidator(_split_commas)] = None
    log_level: Annotated[str, BeforeValidator(_check_log_level)] | None = None
    profiling_level: ProfilingLevel | None = None
    """A compilation is profiled too, and prepares the binary for a profile of that level."""
    profiling_option: ProfilingOption | None = None
    debug: bool | None = None
    """Give every layer's output. A binary keeps them only if it was compiled with this."""
    set_output_tensors: list[str] | None = None
    allow_cpu_fallback: bool = False

    @model_validator(mode="after")
    def _check_outputs(self) -> Self:
        if self.debug and self.set_output_tensors:
            raise ValueError("debug and set_output_tensors exclude each other. Give one of them.")
        return self

    @classmethod
    def from_backend_extensions(cls, path: str | os.PathLike[str], **fields: Any) -> Self:
        """Read a `--config_file`, or a backend's own JSON. `fields` win over the file."""
        from qairt.api._backend_json import read_config_file

        return read_config_file(cls, path, fields)

    def to_backend_extensions(self) -> dict[str, Any]:
        """Give the backend's own JSON for these options, as Qualcomm's tools read it."""
        from qairt.api._backend_json import write_backend_json

        return write_backend_json(self)
