"""What CompileConfig and ExecutionConfig have in common."""

import logging
import os
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator

from qairt._core.errors import suggest
from qairt.api._base import AISWBaseModel
from qairt.api.configs._backend import parse_backend
from qairt.api.configs._profiling import OpPackageIdentifier
from qairt.api.configs._soc import SocDetails, get_soc_details
from qairt.api.configs.common import BackendType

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
    if value is None:
        return None
    parse_log_level(str(value))
    return str(value)


def _check_soc_spec(value: str | SocDetails | None) -> str | SocDetails | None:
    if isinstance(value, str):
        get_soc_details(value)
    return value


def _split_commas(value: object) -> object:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


Backend = Annotated[BackendType | str, AfterValidator(parse_backend)]
LogLevel = Annotated[str | None, BeforeValidator(_check_log_level)]
OpPackages = Annotated[list[OpPackageIdentifier] | None, BeforeValidator(_split_commas)]
SocSpec = Annotated[str | SocDetails | None, AfterValidator(_check_soc_spec)]


class BackendConfig(AISWBaseModel):
    """A config whose backend options also exist as backend-extension JSON."""

    @classmethod
    def from_backend_extensions(cls, path: str | os.PathLike[str], **fields: Any) -> Self:
        """Read a `--config_file`, or a backend's own JSON. `fields` win over the file."""
        from qairt.api._backend_json import read_config_file

        return read_config_file(cls, path, fields)

    def to_backend_extensions(self) -> dict[str, Any]:
        """Give the backend's own JSON for these options, as Qualcomm's tools read it."""
        from qairt.api._backend_json import write_backend_json

        return write_backend_json(self)
